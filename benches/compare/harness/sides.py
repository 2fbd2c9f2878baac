"""How each side is started. A side opens for one case, and yields a function that makes one run.

That function is told the placement of the CPUs, and returns the run's report.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import install, network, placement, plan, settings
from .results import Report
from .running import Command, Conditions, Run, SideFailed, java, next_line, output_of, run_once, started, warm_jvm

LINK_ADDRESS = f"tcp://{network.FAR_HOST}:7400"
# The warm-up and length of a short run that only chooses a setting or a rate.
TRIAL_SECONDS = (0.05, 0.1)
SPARSE_PER_SECOND = 100
# The time in which a neighbour fills up, or reaches its full speed.
SETTLE_SECONDS, SETTLE_ROUND_TRIPS = 0.05, 12

TIDEGATE_FLAGS: dict[str, list[object]] = {
    "tidegate": [],
    "tidegate-spin": ["--wait", "spin"],
    "tidegate-shared": ["--shared"],
    "tidegate-uring": ["--driver", "uring"],
    "tidegate-poll": ["--driver", "poll"],
    "tidegate-4x4": ["--producers", 4, "--consumers", 4],
    "tidegate-64-peers": ["--peers", 64],
    "tidegate-tls": ["--encrypt"],
    "tidegate-4-connections": ["--connections", 4],
    "tidegate-beside-bulk": ["--beside-bulk"],
    "tidegate-sparse": ["--rate", SPARSE_PER_SECOND],
}


def _syscalls_per_mib(command: Command, warmup_seconds: float | None, seconds: float) -> float | None:
    """From a run of its own. None if perf may not count.

    With no warm-up, the whole run counts. With one, the program tells perf when to count.
    """
    with tempfile.TemporaryDirectory() as directory:
        counts, control = Path(directory, "counts"), Path(directory, "control")
        count = ["perf", "stat", "-x,", "-e", "raw_syscalls:sys_enter", "-o", str(counts)]
        if not shutil.which("perf") or subprocess.run([*count, "true"], capture_output=True).returncode != 0:
            return None
        if warmup_seconds is not None:
            os.mkfifo(control)
            count, command = [*count, "--delay=-1", f"--control=fifo:{control}"], [*command, "--perf-control", control]
        report = run_once([*count, *command], warmup_seconds or 0, seconds)
        calls = re.search(r"^(\d+),", counts.read_text(), re.MULTILINE)
    return int(calls[1]) * settings.MIB / (report["records"] * report["size"]) if calls else None


def _tidegate_flags(side: str, conditions: Conditions) -> list[object]:
    transport = conditions.case.transport
    if side.startswith("tidegate-load-"):
        flat_out = ["perf", "throughput", "--json", "--pin", "--transport", transport, "--size", conditions.case.size]
        peak = run_once([install.TIDEGATE, *flat_out], *TRIAL_SECONDS)["records_per_second"]
        return ["--rate", round(peak * int(side.removeprefix("tidegate-load-")) / 100)]
    return [*TIDEGATE_FLAGS[side]]


@contextlib.contextmanager
def _secret() -> Iterator[list[str]]:
    """Yields the flags that give a node a new secret."""
    with tempfile.NamedTemporaryFile("w") as secret:
        print(secrets.token_hex(), file=secret, flush=True)
        yield ["--secret-file", secret.name]


@contextlib.contextmanager
def _tidegate_server(namespace: str, encrypted: bool) -> Iterator[list[str]]:
    """Serves on the far side of the link, and yields the flags that reach it."""
    with _secret() as secret:
        shared = secret if encrypted else [*secret, "--no-encrypt"]
        serve = [install.TIDEGATE, "perf", "serve", "--listen", LINK_ADDRESS, *shared]
        with started([*network.entering(namespace), *serve], stderr=subprocess.PIPE) as server:
            if "listening on" not in (line := next_line(server.stderr, 0)):
                raise SideFailed(f"the server did not start: {line.strip()}")
            yield ["--connect", LINK_ADDRESS, *shared]


@contextlib.contextmanager
def tidegate(side: str, conditions: Conditions) -> Iterator[Run]:
    case = conditions.case
    command = [install.TIDEGATE, "perf", case.test, "--json", "--size", case.size, "--channels", case.channels]
    command += ["--peers", case.peers] if case.peers > 1 else []
    seconds = conditions.seconds

    def run(_placement: str) -> Report:
        with contextlib.ExitStack() as stack:
            flags = _tidegate_flags(side, conditions)
            if conditions.far_namespace:
                flags += stack.enter_context(_tidegate_server(conditions.far_namespace, "--encrypt" in flags))
            else:
                flags += ["--transport", case.transport, "--pin"]
                flags += stack.enter_context(_secret()) if "--encrypt" in flags else []
            report = run_once([*command, *flags], conditions.warmup_seconds, seconds)
            if side in plan.DRIVER_SIDES and (case.test, case.peers) == ("throughput", 1):
                report["syscalls_per_mib"] = _syscalls_per_mib([*command, *flags], None, seconds)
            return report

    yield run


@contextlib.contextmanager
def native(side: str, conditions: Conditions) -> Iterator[Run]:
    """Runs on the best of the side's candidate settings, which is found once for each placement."""
    case = conditions.case
    command = [install.NATIVE, side.removesuffix("-polled"), case.test, "--size", case.size]
    command += ["--pause", case.pause_seconds] if case.pause_seconds else []
    command += ["--subscribers", case.subscribers]
    if conditions.far_namespace:
        command += ["--listen", network.NEAR_HOST, "--far-namespace", conditions.far_namespace]
    candidates = settings.candidates(side, case)
    best: dict[str, list[str]] = {}

    def merit(flags: list[str]) -> float:
        report = run_once([*command, *flags], *TRIAL_SECONDS)
        return -report["p50_ns"] if case.test == "latency" else report["records_per_second"]

    def run(placed: str) -> Report:
        flags = candidates[0] if len(candidates) == 1 else best.get(placed) or max(candidates, key=merit)
        if placed not in best and placement.probe() == placed:
            best[placed] = flags
        return run_once([*command, *flags], *conditions.stretched()) | {"settings": " ".join(flags)}

    yield run


@contextlib.contextmanager
def flink(side: str, conditions: Conditions) -> Iterator[Run]:
    """One JVM for the case."""
    case = conditions.case
    jvm, properties = settings.flink(case)
    properties |= {"test": case.test, "remote": case.transport == "tcp", "size": case.size, "channels": case.channels}
    with tempfile.TemporaryDirectory() as directory:
        if side == "flink-tls":
            properties["keystore"] = keystore = f"{directory}/keystore"
            generate = "keytool -genkeypair -keyalg EC -dname CN=localhost -storepass compare -keystore".split()
            subprocess.run([*generate, keystore], check=True, capture_output=True)
        with warm_jvm(java("FlinkExchangeBench", jvm, properties), conditions) as run:
            yield lambda _placement: run()


def _neighbours_of(side: str) -> dict[str, int]:
    """{"idle": 100} for "flink-idle-100"."""
    return {kind: int(count) for kind, count in re.findall(r"-([a-z]+)-(\d+)", side)}


def _settle_seconds(case: plan.Case) -> float:
    return max(SETTLE_SECONDS, SETTLE_ROUND_TRIPS * case.round_trip_ms / 1e3)


@contextlib.contextmanager
def flink_beside(side: str, conditions: Conditions) -> Iterator[Run]:
    """A producing and a consuming JVM, which all of Flink's sides of the case share."""
    if "flink" not in conditions.shared:
        jvm, properties = settings.flink_beside_neighbours(conditions.case)
        properties["settle"] = _settle_seconds(conditions.case)
        namespace = conditions.far_namespace
        hosts = (network.NEAR_HOST, network.FAR_HOST) if namespace else ("127.0.0.1",) * 2
        near, far = (java("FlinkNeighboursBench", jvm, properties | {"host": host}) for host in hosts)
        command = [*near, *(network.entering(namespace) if namespace else []), *far]
        conditions.shared["flink"] = conditions.stack.enter_context(warm_jvm(command, conditions, 0, 0, 0))
    counts = [_neighbours_of(side).get(kind, 0) for kind in ("idle", "stalled", "stopped")]
    yield lambda _placement: conditions.shared["flink"](*counts)


def _far_end_flags(conditions: Conditions) -> list[str]:
    """Puts the producing node of a program in `benches/src/bin` on the far side of the link."""
    hosts = ["--near-host", network.NEAR_HOST, "--far-host", network.FAR_HOST]
    return ["--far-namespace", conditions.far_namespace, *hosts] if conditions.far_namespace else []


@contextlib.contextmanager
def tidegate_beside(side: str, conditions: Conditions) -> Iterator[Run]:
    case = conditions.case
    warmup_seconds, seconds = conditions.stretched()
    command: list[object]
    if case.test == "latency":
        command = ["round-trip", *(["--socket"] if side == "tidegate-own-socket" else [])]
    elif case.test == "capacity":
        command = ["capacity", *(["--watermark-every", 10] if side == "tidegate-watermarks" else [])]
    elif case.test in ("broadcast", "added"):
        command = [case.test]
    else:
        command = ["siblings", "--siblings", case.channels - 1] if case.channels > 1 else ["gates"]
    for kind, count in _neighbours_of(side).items():
        command += ["--budget-mib" if kind == "budget" else f"--{kind}", count]
    command += ["--settle", _settle_seconds(case)]
    command += ["--shm"] if case.transport == "shm" else []
    command += _far_end_flags(conditions)
    yield lambda _placement: run_once([install.NEIGHBOURS, *command], warmup_seconds, seconds)


@contextlib.contextmanager
def tidegate_conversation(side: str, conditions: Conditions) -> Iterator[Run]:
    flags = [side.replace("tidegate", "-", 1)] if side != "tidegate" else []
    case = conditions.case
    test = ["idle"] if case.test == "idle" else ["conversation", "--pause", case.pause_seconds]
    command = [install.NEIGHBOURS, *test, *flags]
    yield lambda _placement: run_once(command, *conditions.stretched())


@contextlib.contextmanager
def instructions(side: str, conditions: Conditions) -> Iterator[Run]:
    yield lambda _placement: json.loads(output_of([install.INSTRUCTIONS]))


@contextlib.contextmanager
def tidegate_lines(side: str, conditions: Conditions) -> Iterator[Run]:
    command = [install.NETWORK, "lines", *_far_end_flags(conditions)]
    command += ["--noise"] if conditions.case.name.endswith("noise") else []
    command += ["--lz4"] if side == "tidegate-lz4" else []
    yield lambda _placement: run_once(command, *conditions.stretched())


@contextlib.contextmanager
def tidegate_connections(side: str, conditions: Conditions) -> Iterator[Run]:
    command = [install.NETWORK, "connections", *(["--poll"] if side == "tidegate-poll" else [])]
    times = conditions.stretched()
    yield lambda _placement: run_once(command, *times) | {"syscalls_per_mib": _syscalls_per_mib(command, *times)}


@contextlib.contextmanager
def ordinary(side: str, conditions: Conditions) -> Iterator[Run]:
    work = re.split("[-/]", conditions.case.name)[-1]
    command = [
        install.ORDINARY,
        side.removeprefix("tidegate-"),
        *(["--keyed"] if work == "keyed" else ["--size", work]),
    ]
    command += ["--shm"] if conditions.case.transport == "shm" else []
    yield lambda _placement: run_once(command, *conditions.stretched())
