"""Figures and names as the tables and charts print them."""

from .results import Results, Spread

LABELS = {
    "tidegate": "Tidegate",
    "tidegate-spin": "Tidegate, spinning",
    "tidegate-uring": "io_uring",
    "tidegate-poll": "Polling",
    "tidegate-4x4": "4 producers by 4 consumers",
    "tidegate-64-peers": "64 producers, 1 consumer",
    "tidegate-beside-bulk": "Tidegate, beside a saturating channel",
    "tidegate-beside-sleeper": "Tidegate, beside a gate that sleeps",
    "tidegate-sparse": "A record every 10 ms",
    "tidegate-tls": "Tidegate with TLS",
    "tidegate-lz4": "Tidegate with LZ4",
    "tidegate-4-connections": "Tidegate, 4 connections",
    "tidegate-blocking": "`write` and `next`",
    "tidegate-reserve": "`reserve` and `next`",
    "tidegate-async": "`write_async` and `next_async`",
    "tidegate-stream": "`into_stream`",
    "tidegate-broadcast": "`broadcast`",
    "tidegate-c": "Tidegate from C",
    "tidegate-in-place": "Tidegate, filled in place",
    "pyzmq": "pyzmq",
    "flight": "Flight",
    "pyarrow-flight": "pyarrow and Flight",
    "queue": "`multiprocessing.Queue`",
    "python-ring": "A ring on `shared_memory`",
    "iceoryx2-wait": "iceoryx2, sleeping",
    "flink": "Flink",
    "flink-tls": "Flink with SSL",
    "rustls": "Bare rustls stream",
    "aeron": "Aeron",
    "ucx": "UCX",
    "iceoryx2": "iceoryx2",
    "rtrb": "rtrb",
    "ring": "Bare ring",
    "socket": "Bare socket",
    "socket-polled": "Bare socket, busy-polled",
}

# Each percentile, and the samples that a run needs before it says anything.
PERCENTILES = {
    "p50_ns": ("p50", 2),
    "p90_ns": ("p90", 10),
    "p99_ns": ("p99", 100),
    "p999_ns": ("p99.9", 1000),
    "p9999_ns": ("p99.99", 10000),
}


def label(side: str) -> str:
    return LABELS.get(side) or f"{side.removeprefix('tidegate-load-')}% of the peak"


def link(round_trip_ms: int) -> str:
    return f"{round_trip_ms} ms" if round_trip_ms else "Loopback"


def neighbours(side: str) -> str:
    """What a side's name says is beside its healthy channel."""
    match side.split("-")[1:]:
        case ["budget", mib]:
            return f"alone, with a budget of {int(mib):,} MiB"
        case [kind, count]:
            return f"beside {count} {kind} gate{'' if count == '1' else 's'}"
    return "alone"


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:.10f}".rstrip("0").rstrip(".")


def size(size_bytes: int) -> str:
    return f"{size_bytes} B" if size_bytes < 1024 else f"{size_bytes // 1024} KiB"


def percentile(results: Results, case_name: str, side: str, key: str) -> Spread | None:
    """None where the runs had too few samples."""
    samples = results.spread(case_name, side, "records")
    return results.spread(case_name, side, key) if samples and samples.median >= PERCENTILES[key][1] else None
