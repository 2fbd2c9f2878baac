import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "name", ["writes", "event_loop", "checkpoints", "stages", "channels", "stored", "misuse", "forks"]
)
def test_program(build, new_address, tmp_path, name):
    subprocess.run([build(HERE / f"{name}.c"), new_address()], cwd=tmp_path, check=True, timeout=60)


def test_a_secret_means_tls_unless_that_is_turned_off(build):
    subprocess.run([build(HERE / "secrets.c")], check=True, timeout=60)


@pytest.mark.parametrize("how", [{}, {"static": True}, {"compiler": "c++ -std=c++11 -x c++"}], ids=str)
def test_the_page_prints_what_it_shows(build, tmp_path, how):
    [(code, output)] = re.findall(
        r"```c\n(.*?)```\n\n```text\n(.*?)```", (HERE / "../../../docs/c.md").read_text(), re.S
    )
    (source := tmp_path / "example.c").write_text(code)
    assert subprocess.check_output([build(source, **how)], text=True, timeout=60) == output


def test_the_shared_library_has_a_version_and_exports_what_the_header_declares(prefix):
    library = prefix / "lib/libtidegate.so"
    assert "[libtidegate.so.0]" in subprocess.check_output(["readelf", "-d", library], text=True)
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()
    assert set(exported) == set(re.findall(r"(\w+)\(", (prefix / "include/tidegate.h").read_text()))
