import os
import subprocess
import uuid
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where the libraries are installed."""
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run([HERE.parent / "install", prefix, "debug"], check=True)
    return prefix


@pytest.fixture
def build(prefix, tmp_path):
    """Compiles a program under AddressSanitizer, with the flags that pkg-config gives."""

    def build(source, compiler="cc -std=c99", static=False):
        query = ["pkg-config", "--cflags", "--libs", "tidegate"]
        environment = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        flags = subprocess.check_output(query, env=environment, text=True)
        flags = flags.replace("-ltidegate", "-l:libtidegate.a") if static else f"{flags} -Wl,-rpath,{prefix}/lib"
        checks = "-g -Wall -Wextra -Wpedantic -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
        program = tmp_path / source.stem
        subprocess.run([*compiler.split(), *checks.split(), source, "-o", program, *flags.split()], check=True)
        return program

    return build


@pytest.fixture(params=["shm", "tcp"])
def new_address(request):
    return lambda: f"shm://test-{uuid.uuid4().hex}" if request.param == "shm" else "tcp://127.0.0.1:0"
