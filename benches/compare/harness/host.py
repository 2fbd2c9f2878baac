"""The facts that a figure depends on: the machine, and the versions of the sides."""

import datetime
import os
import platform
import re
import subprocess
from pathlib import Path

from . import install


def _output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=install.REPOSITORY, capture_output=True, text=True).stdout.strip()


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else "unknown"


def describe() -> dict[str, str]:
    def crate(name: str) -> str:
        return _find(rf'name = "{name}"\nversion = "(.*)"', (install.HERE / "Cargo.lock").read_text())

    cpu = _output("env", "LC_ALL=C", "lscpu")
    model, family, cache = (_find(rf"^\s*{name}:\s*(.*)", cpu) for name in ("Model name", "CPU family", "L3.*"))
    kind = "virtual CPUs" if "Hypervisor vendor" in cpu else "CPUs"
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    changed = _output("git", "status", "--porcelain", "--", ".", ":!docs", ":!README.md")
    return {
        "date": datetime.date.today().isoformat(),
        "commit": _output("git", "rev-parse", "--short", "HEAD") + (" with changes" if changed else ""),
        "machine": f"{len(os.sched_getaffinity(0))} {kind}, {model} (family {family}), "
        f"L3 {cache.split(' (')[0]}, {memory_gib:.0f} GiB, Linux {platform.release().split('-')[0]}",
        "versions": ", ".join(
            [
                " ".join(_output("rustc", "--version").split()[:2]),
                " ".join(_output("java", "--version").split()[:2]),
                "Flink " + _find(r"flink-dist-(.*)\.jar", install.flink_class_path()),
                "Aeron " + _output(install.NATIVE, "--version").split()[-1],
                "UCX " + install.UCX_VERSION,
                "iceoryx2 " + crate("iceoryx2"),
                "rtrb " + crate("rtrb"),
            ]
        ),
    }
