"""UCX's own benchmark, `ucx_perftest`, as a side of the shared-memory round trip."""

import contextlib
import csv
import os
import subprocess
from collections.abc import Iterator

from . import install
from .results import Report
from .running import Conditions, Run, SideFailed, next_line, output_of, started

WARMUP_ROUND_TRIPS, ROUND_TRIPS = 200_000, 500_000
# `ucx_perftest` takes its percentile from this many round trips at the end.
SAMPLES = 2048


def _percentile_ns(size: int, rank: int) -> float:
    """A run gives one percentile, of half a round trip, in microseconds."""
    far_cpu, near_cpu = sorted(os.sched_getaffinity(0))[:2]
    perftest = ["env", "UCX_TLS=sm", "stdbuf", "-oL", install.UCX_PERFTEST]
    with started([*perftest, "-c", far_cpu], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        if "Waiting for connection" not in (line := next_line(server.stdout, 0)):
            raise SideFailed(f"the server did not start: {line.strip()}")
        test = ["-t", "tag_lat", "-s", size, "-w", WARMUP_ROUND_TRIPS, "-n", ROUND_TRIPS, "-R", rank]
        output = output_of([*perftest, "127.0.0.1", "-c", near_cpu, *test, "-f", "-v"])
    try:
        (row,) = csv.DictReader(output.splitlines())
        return round(2e3 * float(row[f"{rank}.0_percentile_lat"]))
    except (KeyError, ValueError):
        raise SideFailed(f"it printed no percentile: {output.strip()}") from None


@contextlib.contextmanager
def round_trip(side: str, conditions: Conditions) -> Iterator[Run]:
    if not install.UCX_PERFTEST.exists():
        raise SideFailed("UCX is not installed: put micromamba on the PATH, and leave out --no-build")

    def run(_placement: str) -> Report:
        return {"records": SAMPLES} | {f"p{rank}_ns": _percentile_ns(conditions.case.size, rank) for rank in (50, 99)}

    yield run
