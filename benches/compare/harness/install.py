"""Installs and builds the sides. All of it lands under target/, apart from Debian's packages."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent.parent
REPOSITORY = HERE.parent.parent
VENV = HERE / "target/venv"
PYTHON = VENV / "bin/python"
NATIVE = HERE / "target/release/tidegate-compare"
RELAY = HERE / "target/release/relay"
UCX_PERFTEST = HERE / "target/ucx/bin/ucx_perftest"
INSTRUCTIONS = REPOSITORY / "target/release/instructions"
NEIGHBOURS = REPOSITORY / "target/release/neighbours"
NETWORK = REPOSITORY / "target/release/network"
ORDINARY = REPOSITORY / "target/release/ordinary"
PLACEMENT = REPOSITORY / "target/release/placement"
SHARED = REPOSITORY / "target/release/shared"
STORED = REPOSITORY / "target/release/stored"
C_PREFIX = HERE / "target/c"
C_ORDINARY = C_PREFIX / "ordinary"
ADAPTERS = REPOSITORY / "adapters"
TIDEGATE = REPOSITORY / "target/release/tidegate"
FLINK_CLASSES = HERE / "target/flink-classes"

DEBIAN_PACKAGES = ["g++", "make", "pkg-config", "libclang-dev", "libbsd-dev", "uuid-dev", "iproute2", "valgrind"]
UCX_VERSION = "1.22.0"


def flink_class_path() -> str:
    jar = next(VENV.glob("lib/*/site-packages/pyflink/lib/flink-dist-*.jar"))
    return f"{jar}:{FLINK_CLASSES}"


def _run(*command: str | Path, **options: Any) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, **options)


def _if_changed(stamp: Path, sources: list[Path], step: Callable[[], None]) -> None:
    if not stamp.exists() or any(source.stat().st_mtime > stamp.stat().st_mtime for source in sources):
        step()
        stamp.touch()


def _system_packages() -> None:
    if not shutil.which("dpkg-query"):
        return

    def installed(package: str) -> bool:
        query = ["dpkg-query", "-W", "-f=${db:Status-Status}", package]
        return subprocess.run(query, capture_output=True, text=True).stdout == "installed"

    missing = [package for package in DEBIAN_PACKAGES if not installed(package)]
    missing += [] if shutil.which("javac") else ["default-jdk-headless"]
    if missing:
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        _run(*apt, "update")
        _run(*apt, "install", "-y", *missing)


def _python_packages() -> None:
    _run(sys.executable, "-m", "venv", VENV)
    _run(PYTHON, "-m", "pip", "install", "-q", "-r", HERE / "requirements.txt")


def _ucx() -> None:
    """Without micromamba, UCX's side fails and says so, and the others are still measured."""
    if not UCX_PERFTEST.exists() and shutil.which("micromamba"):
        channel = ["--override-channels", "-c", "conda-forge"]
        _run("micromamba", "create", "-q", "-y", "-p", UCX_PERFTEST.parents[1], *channel, f"ucx={UCX_VERSION}")


def _cargo_build(directory: Path, *arguments: str, **environment: str) -> None:
    # Flags from the environment would replace the peers' target-cpu, or give Tidegate one.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("RUSTFLAGS")}
    command = ["cargo", "build", "--release", "--target-dir", "target", *arguments]
    _run(*command, cwd=directory, env=inherited | environment)


def _c_program() -> None:
    _run(ADAPTERS / "c/install", C_PREFIX)
    flags = [
        "-O3",
        f"-I{C_PREFIX}/include",
        f"-L{C_PREFIX}/lib",
        f"-Wl,-rpath,{C_PREFIX}/lib",
        "-ltidegate",
        "-pthread",
    ]
    _run("cc", ADAPTERS / "c/benches/ordinary.c", "-o", C_ORDINARY, *flags)


def install(with_tidegate: bool, sections: set[str]) -> None:
    """Does whatever is not done yet."""
    _system_packages()
    _if_changed(VENV / "installed", [HERE / "requirements.txt"], _python_packages)
    java = sorted(HERE.glob("flink/*.java"))
    javac = ["javac", "-proc:none", "-XDignore.symbol.file", "-cp", flink_class_path(), "-d", str(FLINK_CLASSES)]
    _if_changed(FLINK_CLASSES / "compiled", java, lambda: _run(*javac, *java))
    _cargo_build(HERE, "--locked", PATH=f"{VENV / 'bin'}:{os.environ['PATH']}")
    ours = ["-p", "tidegate-tools", "-p", "tidegate-benches"] if with_tidegate else []
    _cargo_build(REPOSITORY, "-p", "tidegate-placement", *ours)
    if "latency" in sections:
        _ucx()
    if "c" in sections:
        _c_program()
    if "python" in sections:
        _run(PYTHON, "-m", "pip", "install", "-q", "--force-reinstall", ADAPTERS / "python")
