"""Chooses the program for a side, and starts those of `shared`, `stored`, `c`, `python` and `command`."""

import contextlib
import random
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

from . import install, plan, settings, sides, ucx
from .results import Report
from .running import GRACE_SECONDS, Conditions, Run, SideFailed, java, run_once, started, warm_jvm

Opener = Callable[[str, Conditions], contextlib.AbstractContextManager[Run]]
# Below the checkout, because the temporary directory may not be on a disk.
DISK = install.HERE / "target"
COMMAND_BYTES = 10**9


@contextlib.contextmanager
def _shared(side: str, conditions: Conditions) -> Iterator[Run]:
    case, way = conditions.case, side.removeprefix("tidegate").removeprefix("-") or "shared"
    flags: list[object] = ["shared", "--stalled", way.split("-")[1]] if way.startswith("stalled") else [way]
    flags += ["--size", case.size, "--readers", case.subscribers, "--pause", case.pause_seconds]
    flags += ["--shm"] if case.transport == "shm" else []
    with tempfile.TemporaryDirectory(dir=DISK) as folder:
        yield lambda _placement: run_once(["env", f"TMPDIR={folder}", install.SHARED, *flags], *conditions.stretched())


@contextlib.contextmanager
def _stored(side: str, conditions: Conditions) -> Iterator[Run]:
    case = conditions.case
    with tempfile.TemporaryDirectory(dir=DISK) as folder:
        if side == "flink":
            properties = {"size": case.size, "channels": case.channels, "java.io.tmpdir": folder}
            with warm_jvm(java("FlinkStoredBench", settings.flink(case)[0], properties), conditions) as run:
                yield lambda _placement: run()
            return
        test = ("plain-" if side == "plain" else "") + ("round-trip" if case.test == "latency" else case.test)
        command = [
            "env",
            f"TMPDIR={folder}",
            install.STORED,
            test,
            "--size",
            case.size,
            "--subpartitions",
            case.channels,
        ]
        yield lambda _placement: run_once(command, *conditions.stretched())


@contextlib.contextmanager
def _c(side: str, conditions: Conditions) -> Iterator[Run]:
    yield lambda _placement: run_once([install.C_ORDINARY, conditions.case.size], *conditions.stretched())


@contextlib.contextmanager
def _python(side: str, conditions: Conditions) -> Iterator[Run]:
    case = conditions.case
    payload = case.size if case.test == "latency" else case.name.removeprefix("python/")
    script, *arguments = (
        ("jobs.py", payload, side) if payload in ("loader", "shuffle") else ("compare.py", side, case.test, payload)
    )
    # NumPy must start no thread pool before the program forks.
    command = [
        "env",
        "OPENBLAS_NUM_THREADS=1",
        install.PYTHON,
        install.ADAPTERS / f"python/benches/{script}",
        *arguments,
    ]
    yield lambda _placement: run_once(command, *conditions.stretched())


@contextlib.contextmanager
def _command(side: str, conditions: Conditions) -> Iterator[Run]:
    """From a cached file of lines of 50 to 150 bytes, to /dev/null."""
    lengths = random.Random(0).choices(range(50, 151), k=10_000)
    block = b"".join(b"x" * (length - 1) + b"\n" for length in lengths)
    blocks = COMMAND_BYTES // len(block)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.writelines([block] * blocks)
        file.flush()
        program, form = shlex.quote(str(install.TIDEGATE)), conditions.case.name.removeprefix("command/")
        send = f"{program} send --listen shm://compare --format {form} {file.name}"
        ours = f"{send} & {program} recv shm://compare && wait $!"

        def run(_placement: str) -> Report:
            start, script = time.monotonic(), f"cat {file.name} | cat" if side == "cat" else ours
            with started(["sh", "-c", script], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
                errors = process.communicate(timeout=GRACE_SECONDS)[1]
            seconds = time.monotonic() - start
            if process.returncode != 0:
                raise SideFailed(errors)
            return {"records": blocks * len(lengths), "seconds": seconds, "bytes_per_second": file.tell() / seconds}

        yield run


def _opener(side: str, case: plan.Case) -> Opener:
    match plan.section_of(case.name), side.split("-")[0]:
        case ("stored" | "python" | "command") as section, _:
            return {"stored": _stored, "python": _python, "command": _command}[section]
        case "shared", "tidegate" if case.test == "throughput":
            return _shared
        case "c", "tidegate":
            return _c if side == "tidegate-c" else sides.ordinary
        case "ordinary", _:
            return sides.tidegate if side == "tidegate" else sides.ordinary
        case "costs", _:
            return sides.instructions if case.test == "instructions" else sides.tidegate_beside
        case "neighbours", "tidegate":
            return sides.tidegate_beside
        case "conversation", "tidegate":
            return sides.tidegate_conversation
        case "neighbours", "flink":
            return sides.flink_beside
        case _, "tidegate":
            return {"lines": sides.tidegate_lines, "connections": sides.tidegate_connections}.get(
                case.test, sides.tidegate
            )
        case _, "flink":
            return sides.flink
        case _, "ucx":
            return ucx.round_trip
    return sides.native


def open_side(side: str, conditions: Conditions) -> contextlib.AbstractContextManager[Run]:
    return _opener(side, conditions.case)(side, conditions)
