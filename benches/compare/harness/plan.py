"""What is measured. A section is a list of cases, and the sides of one case take turns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

TRANSPORTS = ("shm", "tcp")
SIZES = (8, 64, 1024, 32768)
CHANNELS = (1, 10, 100, 1000, 10000)
MOST_FLINK_CHANNELS = 1000
DRIVER_SIZES = (64, 32768)
LOAD_PERCENTS = (10, 50, 90)
# In a shorter run, one pause of the machine decides the p99.
PACED_SECONDS = 5

THROUGHPUT_SIDES = {
    "shm": ("tidegate", "flink", "aeron", "iceoryx2", "rtrb", "ring"),
    "tcp": ("tidegate", "flink", "socket"),
}
LATENCY_SIDES = {
    "shm": ("tidegate-spin", "tidegate", "flink", "aeron", "ucx", "iceoryx2", "rtrb", "ring"),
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
    "drivers/256-connections-cold": "The same, just after the start",
}
# Registering buffers and growing windows take a while.
DRIVER_WARMUP_SECONDS = 1
SPARSE_PAUSE_SECONDS = 0.01
# Long enough to take in a heartbeat.
IDLE_SECONDS = 3
ORDINARY_SIDES = ("tidegate-blocking", "tidegate-reserve", "tidegate-async", "tidegate-stream", "socket")
KEYED_SIDES = ("tidegate-blocking", "socket")
ORDINARY_WORK = {"8": "8 B", "64": "64 B", "1024": "1 KiB", "keyed": "Keyed, 16 to 264 B"}

# A side's name ends with what is beside its healthy channel.
GATE_NEIGHBOURS = ("", "-idle-100", "-stalled-10", "-stalled-200")
# For each round trip, the numbers of stopped gates.
STOPPED_GATES = {0: (1, 10), 1: (1, 10), 20: (1, 10, 30)}
ROUND_TRIPS_MS = (0, 1, 20)
LONG_ROUND_TRIP_MS = 80
LARGE_BUDGET_MIB = 1024
# For each number of siblings, how many are stalled: none, half and all.
STALLED_SIBLINGS = {3: (0, 2, 3), 1999: (0, 1000, 1999)}
BROADCAST_CONSUMERS = 1000
ADDED_CHANNELS = 2000
SHARED_SIZES = (64, 1024)
SUBSCRIBERS = 8
STALLED_SUBSCRIBERS = 100
# Between two bursts of a stored partition's writer, which waits for no reader.
LIVE_PAUSE_SECONDS = 0.005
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
    # A run lasts at least this long, whatever the command line says.
    least_seconds: float = 0
    least_warmup_seconds: float = 0
    # Between an answer and the next question, or between two bursts.
    pause_seconds: float = 0
    # Readers that each get all records.
    subscribers: int = 1


# Cases to run, each with the names of the sides to run.
Chosen = list[tuple[Case, list[str]]]


def _channel_cases(transport: str) -> Iterator[Case]:
    for size, channels in [*((64, count) for count in CHANNELS), *([(8, 1000)] if transport == "shm" else [])]:
        sides = ("tidegate", "flink") if channels <= MOST_FLINK_CHANNELS else ("tidegate",)
        group = f"channels/{transport}-{size}"
        yield Case(f"{group}x{channels}", "throughput", transport, sides, size, channels, group)


def gates_case(round_trip_ms: int) -> str:
    return f"neighbours/gates-{round_trip_ms}ms" if round_trip_ms else "neighbours/gates-loopback"


def _beside_gates(round_trip_ms: int) -> tuple[str, ...]:
    neighbours = [*GATE_NEIGHBOURS, *(f"-stopped-{count}" for count in STOPPED_GATES[round_trip_ms])]
    return tuple(system + beside for system in ("tidegate", "flink") for beside in neighbours)


def _neighbour_cases() -> Iterator[Case]:
    for ms in (*ROUND_TRIPS_MS, LONG_ROUND_TRIP_MS):
        sides = (
            _beside_gates(ms) if ms in ROUND_TRIPS_MS else ("tidegate", f"tidegate-budget-{LARGE_BUDGET_MIB}", "flink")
        )
        yield Case(gates_case(ms), "throughput", "tcp", (*sides, "socket"), 32768, round_trip_ms=ms)
    for transport in TRANSPORTS:
        for siblings, counts in STALLED_SIBLINGS.items():
            sides = tuple(f"tidegate-stalled-{count}" for count in counts)
            yield Case(f"neighbours/siblings-{transport}-{siblings}", "throughput", transport, sides, 64, siblings + 1)
        yield Case(f"neighbours/capacity-{transport}", "capacity", transport, ("tidegate", "tidegate-watermarks"), 100)
    yield Case("neighbours/round-trip", "latency", "link", ("tidegate", "tidegate-own-socket"))


def _driver_cases() -> Iterator[Case]:
    warm = Case("", "throughput", "tcp", DRIVER_SIDES, least_warmup_seconds=DRIVER_WARMUP_SECONDS)
    for size in DRIVER_SIZES:
        yield replace(warm, name=f"drivers/{size}", size=size)
    yield replace(warm, name="drivers/64-peers", peers=64)
    yield replace(warm, name="drivers/256-connections", test="connections")
    yield Case("drivers/256-connections-cold", "connections", "tcp", DRIVER_SIDES)


def _conversation_cases() -> Iterator[Case]:
    sides = ("tidegate", "socket", "tidegate-tls", "rustls")
    yield Case("conversation/quick", "latency", "tcp", (*sides, "tidegate-beside-sleeper"))
    yield Case("conversation/sparse", "latency", "tcp", sides, least_seconds=1, pause_seconds=SPARSE_PAUSE_SECONDS)
    yield Case("conversation/idle", "idle", "tcp", ("tidegate",), least_seconds=IDLE_SECONDS)


def _shared_cases() -> Iterator[Case]:
    both = ("tidegate", "tidegate-broadcast")
    for size in SHARED_SIZES:
        one = Case("", "throughput", "shm", (*both, "tidegate-in-place", "aeron", "iceoryx2"), size)
        many = replace(one, subscribers=SUBSCRIBERS)
        yield replace(one, name=f"shared/{size}x1")
        yield replace(many, name=f"shared/{size}x{SUBSCRIBERS}")
        yield replace(many, name=f"shared/remote-{size}", transport="tcp", sides=both)
    yield Case("shared/round-trip", "latency", "shm", ("tidegate-shared", "tidegate", "aeron", "iceoryx2"))
    yield Case("shared/stalled", "throughput", "shm", ("tidegate", f"tidegate-stalled-{STALLED_SUBSCRIBERS}"))
    sides = ("tidegate-stored", "tidegate-broadcast")
    yield Case("shared/stored", "throughput", "shm", sides, pause_seconds=LIVE_PAUSE_SECONDS, subscribers=SUBSCRIBERS)


def _ordinary_case(transport: str, work: str) -> Case:
    name = f"ordinary/{transport}-{work}"
    # The side "tidegate" is `tidegate perf`, as in `sizes`.
    perf = ("tidegate",) if name == "ordinary/shm-64" else ()
    return Case(name, "throughput", transport, KEYED_SIDES if work == "keyed" else (*ORDINARY_SIDES, *perf))


CASES = [
    *(Case(f"sizes/{t}-{size}", "throughput", t, THROUGHPUT_SIDES[t], size) for t in TRANSPORTS for size in SIZES),
    *(case for t in TRANSPORTS for case in _channel_cases(t)),
    *(Case(f"latency/{t}", "latency", t, LATENCY_SIDES[t]) for t in TRANSPORTS),
    *(Case(f"paced/{t}", "latency", t, PACED_SIDES, least_seconds=PACED_SECONDS) for t in TRANSPORTS),
    *(Case(f"processes/{t}", "throughput", t, PROCESS_SIDES) for t in TRANSPORTS),
    Case("link/throughput", "throughput", "link", ("tidegate", "socket"), 32768),
    Case("link/latency", "latency", "link", ("tidegate", "tidegate-beside-bulk")),
    *_driver_cases(),
    *_conversation_cases(),
    Case("network/tls", "throughput", "tcp", ("tidegate-tls", "flink-tls", "rustls"), 32768),
    *(Case(f"network/{data}", "lines", "link", ("tidegate", "tidegate-lz4")) for data in ("logs", "noise")),
    Case("network/flows", "throughput", "flows", ("tidegate", "tidegate-4-connections", "socket"), 32768, 4),
    *(_ordinary_case(t, work) for t in TRANSPORTS for work in ORDINARY_WORK),
    *_neighbour_cases(),
    Case("costs/instructions", "instructions", "shm", ("tidegate",)),
    Case("costs/broadcast", "broadcast", "shm", tuple(f"tidegate-consumers-{n}" for n in (1, BROADCAST_CONSUMERS))),
    Case("costs/added-channels", "added", "shm", tuple(f"tidegate-idle-{n}" for n in (0, ADDED_CHANNELS))),
    *_shared_cases(),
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
    Case("python/loader", "throughput", "shm", ("tidegate", "queue", "python-ring")),
    Case("python/shuffle", "throughput", "shm", ("tidegate", "pyarrow-flight")),
    Case("python/round-trip", "latency", "shm", ("tidegate", "iceoryx2")),
    *(Case(f"command/{form}", "throughput", "shm", ("tidegate", "cat")) for form in ("lines", "raw")),
]


def section_of(case_name: str) -> str:
    return case_name.split("/")[0]
