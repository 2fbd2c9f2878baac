"""Runs the programs of the sides, and reads their reports."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from . import install, plan
from .results import Report

# A program and its arguments, each of which is passed as its text.
Command = Sequence[object]
Run = Callable[[str], Report]

# A run that takes this much longer than asked has hung.
GRACE_SECONDS = 30
# TCP needs this many round trips to reach its speed, and a run this many to even out its bursts.
WARMUP_ROUND_TRIPS, RUN_ROUND_TRIPS = 20, 15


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
    # Ends with the case's group, and holds what several of its sides use.
    stack: contextlib.ExitStack
    shared: dict[str, Callable[..., Report]]

    def stretched(self) -> tuple[float, float]:
        """The warm-up and the length of a run, in seconds. A link with delay may need more of each."""
        round_trip_seconds = self.case.round_trip_ms / 1e3
        return (
            max(self.warmup_seconds, WARMUP_ROUND_TRIPS * round_trip_seconds),
            max(self.seconds, RUN_ROUND_TRIPS * round_trip_seconds),
        )


@contextlib.contextmanager
def started(command: Command, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """A process in a group of its own, all of which is ended on the way out."""
    with subprocess.Popen([str(part) for part in command], text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(command: Command, seconds: float = 0) -> str:
    """What a program prints that should end after about `seconds`."""
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=seconds + GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            raise SideFailed("the run did not end") from None
    if process.returncode != 0:
        raise SideFailed(f"exit status {process.returncode}: {errors.strip()}")
    return output


def run_once(command: Command, warmup_seconds: float, seconds: float) -> Report:
    command = [*command, "--warmup", warmup_seconds, "--seconds", seconds]
    return json.loads(output_of(command, warmup_seconds + seconds))


def next_line(stream: IO[str] | None, seconds: float) -> str:
    """Empty if none comes in time."""
    assert stream
    return stream.readline() if select.select([stream], [], [], seconds + GRACE_SECONDS)[0] else ""


def java(main_class: str, jvm: list[str], properties: dict[str, object]) -> list[str]:
    defines = (f"-D{name}={value}" for name, value in properties.items())
    return ["java", *jvm, *defines, "-cp", install.flink_class_path(), main_class]


@contextlib.contextmanager
def warm_jvm(command: list[str], conditions: Conditions, *first_request: int) -> Iterator[Callable[..., Report]]:
    """Warmed once, and stopped while the other sides run. Yields a function that asks it for one run."""
    warmup_seconds, seconds = conditions.stretched()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile("w+") as log, started(command, stderr=log, **pipes) as process:

        def answer(seconds: float) -> str:
            if not (line := next_line(process.stdout, seconds)):
                log.seek(0)
                raise SideFailed(f"the JVM did not answer: {log.read().strip()}")
            return line

        def run(*request: int, warmup_seconds: float = warmup_seconds) -> Report:
            # A JVM that has died is reported by `answer`, with its last words.
            with contextlib.suppress(BrokenPipeError, ProcessLookupError):
                os.killpg(process.pid, signal.SIGCONT)
                line = " ".join(map(str, (warmup_seconds, seconds, *request)))
                assert process.stdin
                os.write(process.stdin.fileno(), f"{line}\n".encode())
            report = json.loads(answer(warmup_seconds + seconds))
            os.killpg(process.pid, signal.SIGSTOP)
            return report

        answer(0)
        run(*first_request, warmup_seconds=max(0, conditions.flink_warmup_seconds - seconds))
        yield run
