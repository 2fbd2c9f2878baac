"""How each side is started. A side opens for one case, and yields a function that makes one run.

That function is told the placement of the CPUs, and returns the run's report.
"""

import contextlib
import json
import os
import re
import secrets
import select
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass

from . import install, network, placement, plan, settings

# A run that takes this much longer than asked has hung.
GRACE_SECONDS = 30
LINK_ADDRESS = f"tcp://{network.FAR_HOST}:7400"
# The warm-up and length of a short run that only chooses a setting or a rate.
TRIAL_SECONDS = (0.05, 0.1)
SPARSE_PER_SECOND = 100
# A sparse stream gives so few samples that its runs are this many times longer.
SPARSE_STRETCH = 3

TIDEGATE_FLAGS = {
    "tidegate": [],
    "tidegate-spin": ["--wait", "spin"],
    "tidegate-uring": ["--driver", "uring"],
    "tidegate-poll": ["--driver", "poll"],
    "tidegate-4x4": ["--producers", 4, "--consumers", 4],
    "tidegate-64-peers": ["--peers", 64],
    "tidegate-beside-bulk": ["--beside-bulk"],
    "tidegate-sparse": ["--rate", SPARSE_PER_SECOND],
}


class SideFailed(Exception):
    """One side cannot be measured. The others go on."""


@dataclass(frozen=True)
class Conditions:
    """What the sides of one case have in common."""

    case: plan.Case
    seconds: float
    warmup_seconds: float
    flink_warmup_seconds: float
    far_namespace: str | None


@contextlib.contextmanager
def _process(command, **options):
    """A process in a group of its own, all of which is ended on the way out."""
    with subprocess.Popen([str(part) for part in command], text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _run_once(command, warmup_seconds, seconds):
    command = [*command, "--warmup", warmup_seconds, "--seconds", seconds]
    with _process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=warmup_seconds + seconds + GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            raise SideFailed("the run did not end") from None
    if process.returncode != 0:
        raise SideFailed(f"exit status {process.returncode}: {errors.strip()}")
    return json.loads(output)


def _next_line(stream, seconds):
    """Empty if none comes in time."""
    return stream.readline() if select.select([stream], [], [], seconds + GRACE_SECONDS)[0] else ""


def _syscalls_per_mib(command, seconds):
    """From a run of its own, with no warm-up, so that all its bytes count. None if perf may not count."""
    with tempfile.NamedTemporaryFile("r") as counts:
        count = ["perf", "stat", "-x,", "-e", "raw_syscalls:sys_enter", "-o", counts.name]
        if not shutil.which("perf") or subprocess.run([*count, "true"], capture_output=True).returncode != 0:
            return None
        report = _run_once([*count, *command], 0, seconds)
        calls = re.search(r"^(\d+),", counts.read(), re.MULTILINE)
    return calls and int(calls[1]) * settings.MIB / (report["records"] * report["size"])


def _tidegate_flags(side, conditions):
    transport = conditions.case.transport
    if side.startswith("tidegate-load-"):
        flat_out = ["perf", "throughput", "--json", "--pin", "--transport", transport, "--size", conditions.case.size]
        peak = _run_once([install.TIDEGATE, *flat_out], *TRIAL_SECONDS)["records_per_second"]
        return ["--rate", round(peak * int(side.removeprefix("tidegate-load-")) / 100)]
    caller_driven = ["--caller-driven"] if (side, transport) == ("tidegate-spin", "tcp") else []
    return TIDEGATE_FLAGS[side] + caller_driven


@contextlib.contextmanager
def _tidegate_server(namespace):
    """Serves on the far side of the link, and yields the flags that reach it."""
    with tempfile.NamedTemporaryFile("w") as secret:
        print(secrets.token_hex(), file=secret, flush=True)
        shared = ["--secret-file", secret.name]
        serve = [install.TIDEGATE, "perf", "serve", "--listen", LINK_ADDRESS, *shared]
        with _process([*network.entering(namespace), *serve], stderr=subprocess.PIPE) as server:
            if "listening on" not in (line := _next_line(server.stderr, 0)):
                raise SideFailed(f"the server did not start: {line.strip()}")
            yield ["--connect", LINK_ADDRESS, *shared]


@contextlib.contextmanager
def _tidegate(side, conditions):
    case = conditions.case
    command = [install.TIDEGATE, "perf", case.test, "--json", "--size", case.size, "--channels", case.channels]
    seconds = conditions.seconds * (SPARSE_STRETCH if side == "tidegate-sparse" else 1)

    def run(_placement):
        with contextlib.ExitStack() as stack:
            flags = _tidegate_flags(side, conditions)
            if conditions.far_namespace:
                flags += stack.enter_context(_tidegate_server(conditions.far_namespace))
            else:
                flags += ["--transport", case.transport, "--pin"]
            report = _run_once(command + flags, conditions.warmup_seconds, seconds)
            if side in plan.DRIVER_SIDES:
                report["syscalls_per_mib"] = _syscalls_per_mib(command + flags, seconds)
            return report

    yield run


@contextlib.contextmanager
def _native(side, conditions):
    """Runs on the best of the side's candidate settings, which is found once for each placement."""
    case = conditions.case
    command = [install.NATIVE, side.removesuffix("-polled"), case.test, "--size", case.size]
    if conditions.far_namespace:
        command += ["--listen", network.NEAR_HOST, "--far-namespace", conditions.far_namespace]
    candidates, best = settings.candidates(side, case), {}

    def merit(flags):
        report = _run_once(command + flags, *TRIAL_SECONDS)
        return -report["p50_ns"] if case.test == "latency" else report["records_per_second"]

    def run(placed):
        flags = candidates[0] if len(candidates) == 1 else best.get(placed) or max(candidates, key=merit)
        if placed not in best and placement.probe() == placed:
            best[placed] = flags
        return _run_once(command + flags, conditions.warmup_seconds, conditions.seconds) | {"settings": " ".join(flags)}

    yield run


@contextlib.contextmanager
def _flink(side, conditions):
    """One JVM for the case: warmed once, and stopped while the other sides run."""
    case = conditions.case
    jvm, properties = settings.flink(case)
    properties |= {"test": case.test, "remote": case.transport == "tcp", "size": case.size, "channels": case.channels}
    command = ["java", *jvm, *(f"-D{name}={value}" for name, value in properties.items())]
    command += ["-cp", install.flink_class_path(), "FlinkExchangeBench"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile("w+") as log, _process(command, stderr=log, **pipes) as process:

        def answer(seconds):
            if not (line := _next_line(process.stdout, seconds)):
                log.seek(0)
                raise SideFailed(f"the JVM did not answer: {log.read().strip()}")
            return line

        def run(_placement, warmup_seconds=conditions.warmup_seconds):
            process.send_signal(signal.SIGCONT)
            # A JVM that has died is reported by `answer`, with its last words.
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{warmup_seconds} {conditions.seconds}\n".encode())
            report = json.loads(answer(warmup_seconds + conditions.seconds))
            process.send_signal(signal.SIGSTOP)
            return report

        answer(0)
        run(None, max(0, conditions.flink_warmup_seconds - conditions.seconds))
        yield run


def open_side(side, conditions):
    opener = {"tidegate": _tidegate, "flink": _flink}.get(side.split("-")[0], _native)
    return opener(side, conditions)
