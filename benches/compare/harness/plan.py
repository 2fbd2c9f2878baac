"""What is measured. A section is a list of cases, and the sides of one case take turns."""

from collections.abc import Iterator
from dataclasses import dataclass

TRANSPORTS = ("shm", "tcp")
SIZES = (8, 64, 1024, 32768)
CHANNELS = (1, 10, 100, 1000, 10000)
MOST_FLINK_CHANNELS = 1000
DRIVER_SIZES = (64, 32768)
LOAD_PERCENTS = (10, 50, 90)

THROUGHPUT_SIDES = {
    "shm": ("tidegate", "flink", "aeron", "iceoryx2", "rtrb", "ring"),
    "tcp": ("tidegate", "flink", "socket"),
}
LATENCY_SIDES = {
    "shm": ("tidegate-spin", "tidegate", "flink", "aeron", "iceoryx2", "rtrb", "ring"),
    "tcp": ("tidegate-spin", "tidegate", "flink", "socket-polled", "socket"),
}
PACED_SIDES = (*(f"tidegate-load-{percent}" for percent in LOAD_PERCENTS), "tidegate-sparse")
PROCESS_SIDES = ("tidegate-4x4", "tidegate-64-peers")
DRIVER_SIDES = ("tidegate-uring", "tidegate-poll")
# The cases of the `drivers` section that measure throughput, and their titles.
DRIVER_CASES = {
    "drivers/64": "One channel, 64 B",
    "drivers/32768": "One channel, 32 KiB",
    "drivers/64-peers": "64 peers into one gate, 64 B",
    "drivers/256-connections": "256 connections, a flush after each 64 B",
}
ORDINARY_SIDES = ("tidegate-blocking", "tidegate-async", "tidegate-stream", "socket")
KEYED_SIDES = ("tidegate-blocking", "socket")
ORDINARY_WORK = {"8": "8 B", "64": "64 B", "1024": "1 KiB", "keyed": "Keyed, 16 to 264 B"}

# A side's name ends with what is beside its healthy channel.
GATE_NEIGHBOURS = ("", "-idle-100", "-stalled-10", "-stalled-200")
STOPPED_NEIGHBOURS = ("-stopped-1", "-stopped-10")
ROUND_TRIPS_MS = (0, 1, 20)
LONG_ROUND_TRIP_MS = 80
LARGE_BUDGET_MIB = 1024
# For each number of siblings, how many are stalled: none, half and all.
STALLED_SIBLINGS = {3: (0, 2, 3), 1999: (0, 1000, 1999)}
STORED_SIZES = (64, 1024)
STORED_SUBPARTITIONS = (1, 1000)


@dataclass(frozen=True)
class Case:
    name: str
    test: str
    # "shm", "tcp" on loopback, "link" of 1 Gbit/s in all, or "flows" of 1 Gbit/s each.
    transport: str
    sides: tuple[str, ...]
    size: int = 64
    channels: int = 1
    # Cases that are compared with each other share a group, and all their sides take turns.
    group: str | None = None
    # What a relay adds to the link's round trip.
    round_trip_ms: int = 0
    # Producer processes, each with channels of its own to the one gate.
    peers: int = 1


# Cases to run, each with the names of the sides to run.
Chosen = list[tuple[Case, list[str]]]


def _channel_cases(transport: str) -> Iterator[Case]:
    for size, channels in [*((64, count) for count in CHANNELS), *([(8, 1000)] if transport == "shm" else [])]:
        sides = ("tidegate", "flink") if channels <= MOST_FLINK_CHANNELS else ("tidegate",)
        group = f"channels/{transport}-{size}"
        yield Case(f"{group}x{channels}", "throughput", transport, sides, size, channels, group)


def gates_case(round_trip_ms: int) -> str:
    return f"neighbours/gates-{round_trip_ms}ms" if round_trip_ms else "neighbours/gates-loopback"


def _neighbour_cases() -> Iterator[Case]:
    beside_gates = (
        *(f"tidegate{beside}" for beside in GATE_NEIGHBOURS + STOPPED_NEIGHBOURS),
        *(f"flink{beside}" for beside in GATE_NEIGHBOURS),
    )
    for ms in (*ROUND_TRIPS_MS, LONG_ROUND_TRIP_MS):
        sides = beside_gates if ms in ROUND_TRIPS_MS else ("tidegate", f"tidegate-budget-{LARGE_BUDGET_MIB}", "flink")
        yield Case(gates_case(ms), "throughput", "tcp", (*sides, "socket"), 32768, round_trip_ms=ms)
    for transport in TRANSPORTS:
        for siblings, counts in STALLED_SIBLINGS.items():
            sides = tuple(f"tidegate-stalled-{count}" for count in counts)
            yield Case(f"neighbours/siblings-{transport}-{siblings}", "throughput", transport, sides, 64, siblings + 1)
        yield Case(f"neighbours/capacity-{transport}", "capacity", transport, ("tidegate", "tidegate-watermarks"), 100)
    yield Case("neighbours/round-trip", "latency", "link", ("tidegate", "tidegate-own-socket"))


CASES = [
    *(Case(f"sizes/{t}-{size}", "throughput", t, THROUGHPUT_SIDES[t], size) for t in TRANSPORTS for size in SIZES),
    *(case for t in TRANSPORTS for case in _channel_cases(t)),
    *(Case(f"latency/{t}", "latency", t, LATENCY_SIDES[t]) for t in TRANSPORTS),
    *(Case(f"paced/{t}", "latency", t, PACED_SIDES) for t in TRANSPORTS),
    *(Case(f"processes/{t}", "throughput", t, PROCESS_SIDES) for t in TRANSPORTS),
    Case("link/throughput", "throughput", "link", ("tidegate", "socket"), 32768),
    Case("link/latency", "latency", "link", ("tidegate", "tidegate-beside-bulk")),
    *(Case(f"drivers/{size}", "throughput", "tcp", DRIVER_SIDES, size) for size in DRIVER_SIZES),
    Case("drivers/64-peers", "throughput", "tcp", DRIVER_SIDES, peers=64),
    Case("drivers/256-connections", "connections", "tcp", DRIVER_SIDES),
    Case("drivers/latency", "latency", "tcp", DRIVER_SIDES),
    Case("network/tls", "throughput", "tcp", ("tidegate-tls", "flink-tls", "rustls"), 32768),
    *(Case(f"network/{data}", "lines", "link", ("tidegate", "tidegate-lz4")) for data in ("logs", "noise")),
    Case("network/flows", "throughput", "flows", ("tidegate", "tidegate-4-connections", "socket"), 32768, 4),
    *(
        Case(f"ordinary/{t}-{work}", "throughput", t, KEYED_SIDES if work == "keyed" else ORDINARY_SIDES)
        for t in TRANSPORTS
        for work in ORDINARY_WORK
    ),
    *_neighbour_cases(),
    *(
        Case(f"stored/{size}x{count}", "shuffle", "shm", ("tidegate", "flink"), size, count)
        for size in STORED_SIZES
        for count in STORED_SUBPARTITIONS
    ),
    Case("stored/write", "write", "shm", ("tidegate", "plain"), 1024),
    Case("stored/round-trip", "latency", "shm", ("tidegate", "plain")),
    Case("c/64", "throughput", "shm", ("tidegate-c", "tidegate-blocking", "aeron")),
    *(Case(f"python/{size}", "throughput", "shm", ("tidegate", "pyzmq")) for size in (64, 1024)),
    Case("python/array", "throughput", "shm", ("tidegate", "tidegate-in-place", "iceoryx2", "iceoryx2-wait")),
    Case("python/arrow", "throughput", "shm", ("tidegate", "flight")),
    Case("python/round-trip", "latency", "shm", ("tidegate", "iceoryx2")),
    *(Case(f"command/{form}", "throughput", "shm", ("tidegate", "cat")) for form in ("lines", "raw")),
]


def section_of(case_name: str) -> str:
    return case_name.split("/")[0]
