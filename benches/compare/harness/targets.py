"""The targets, each a ratio of two medians from one case, or a count."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import network, plan, units
from .placement import FAR
from .results import Key, Report, Results

# A case, a side, and what to take from its reports.
Figure = tuple[str, str, Key]

RATE, BYTE_RATE, CPU = "records_per_second", "bytes_per_second", "cpu_ns_per_record"


def copied_share(run: Report) -> float:
    return run["copied_bytes"] / (run["records"] * run["size"])


def wire_share(run: Report) -> float:
    return run["received_bytes"] / (run["records"] * run["size"])


def registered_share(run: Report) -> float:
    return run["fixed_read_bytes"] / run["received_bytes"]


def achieved_share(run: Report) -> float:
    return run[RATE] / run["rate"]


def record_ns(run: Report) -> float:
    return 1e9 / run[RATE]


def link_share(run: Report) -> float:
    return run["bytes_per_second"] / network.LINK_BYTES_PER_SECOND


@dataclass(frozen=True)
class Target:
    """`ours` over `theirs`, each a (case, side, key), is at least or at most `bound`."""

    title: str
    against: str
    ours: Figure
    theirs: Figure | None
    bound: float
    at_least: bool
    # Takes the place of `bound` for runs with the CPUs far apart.
    far_bound: float | None = None
    # What follows the ratio and the bound in a table.
    suffix: str = "x"

    def bound_for(self, results: Results) -> float:
        return self.far_bound if self.far_bound and results.was_placed(self.ours[0], FAR) else self.bound

    def ratio(self, results: Results) -> float | None:
        ours = results.spread(*self.ours)
        if not ours or not self.theirs:
            return ours.median if ours else None
        theirs = results.spread(*self.theirs)
        return ours.median / theirs.median if theirs and theirs.median else None

    def verdict(self, results: Results) -> str:
        ratio = self.ratio(results)
        if ratio is None:
            return "not measured"
        bound = self.bound_for(results)
        return "met" if (ratio >= bound if self.at_least else ratio <= bound) else "short"


def _versus(title: str, case: str, key: str, bounds: dict[str, float], side: str = "tidegate") -> Iterator[Target]:
    for peer, bound in bounds.items():
        yield Target(
            title, units.label(peer), (case, side, key), (case, peer, key), bound, at_least=key in (RATE, BYTE_RATE)
        )


def _size(transport: str, size: int, **bounds: float) -> Iterator[Target]:
    return _versus(f"{transport}, {units.size(size)}", f"sizes/{transport}-{size}", RATE, bounds)


def _channels(transport: str, size: int, **bounds: float) -> Iterator[Target]:
    title = f"{transport}, 1,000 channels, {units.size(size)}"
    return _versus(title, f"channels/{transport}-{size}x1000", RATE, bounds)


def _memory(transport: str) -> Iterator[Target]:
    title = f"{transport}, memory at 1,000 channels"
    return _versus(title, f"channels/{transport}-64x1000", "memory_bytes", {"flink": 1 / 3})


def _growth(transport: str) -> Iterator[Target]:
    """What ten times the channels may cost. A rate's ratio is upside down, to give a record's cost."""
    for few, many in itertools.pairwise(plan.CHANNELS):
        small, large = ((f"channels/{transport}-64x{count}", "tidegate") for count in (few, many))
        title = f"{transport}, {few:,} to {many:,} channels"
        yield Target(title, "Set-up time", (*large, "setup_ns"), (*small, "setup_ns"), 10, at_least=False)
        yield Target(title, "Memory", (*large, "memory_bytes"), (*small, "memory_bytes"), 10, at_least=False)
        yield Target(title, "Cost of a record", (*small, RATE), (*large, RATE), 3, at_least=False)


def _copied(size: int) -> Target:
    ours = (f"sizes/tcp-{size}", "tidegate", copied_share)
    return Target(f"tcp, {units.size(size)}, bytes copied", "The payload", ours, None, 0.1, at_least=False)


def _beside_gates(round_trip_ms: int, side: str, other: str, bound: float) -> Target:
    case, title = plan.gates_case(round_trip_ms), f"{units.link(round_trip_ms)}, {units.neighbours(side)}"
    against = "Itself, alone" if other == "tidegate" else units.label(other)
    return Target(title, against, (case, side, BYTE_RATE), (case, other, BYTE_RATE), bound, at_least=True)


def _neighbours() -> Iterator[Target]:
    for ms in filter(None, plan.ROUND_TRIPS_MS):
        yield _beside_gates(ms, "tidegate", "socket", 0.85)
    yield _beside_gates(plan.LONG_ROUND_TRIP_MS, f"tidegate-budget-{plan.LARGE_BUDGET_MIB}", "socket", 0.85)
    for ms in plan.ROUND_TRIPS_MS:
        for side in ("tidegate-idle-100", "tidegate-stalled-10", "tidegate-stopped-1", "tidegate-stopped-10"):
            yield _beside_gates(ms, side, "socket", 0.7) if ms else _beside_gates(ms, side, "tidegate", 0.8)
        yield _beside_gates(ms, "tidegate-stalled-200", "tidegate", 0.25)
    yield _beside_gates(20, "tidegate-stopped-30", "socket", 0.5)
    for transport in plan.TRANSPORTS:
        for siblings, counts in plan.STALLED_SIBLINGS.items():
            case = f"neighbours/siblings-{transport}-{siblings}"
            alone, *beside = ((case, f"tidegate-stalled-{count}", BYTE_RATE) for count in counts)
            for count, ours in zip(counts[1:], beside, strict=True):
                title = f"{transport}, {count:,} of {siblings:,} siblings stalled"
                yield Target(title, "Itself, alone", ours, alone, 0.5, at_least=True)
    for transport in plan.TRANSPORTS:
        ours, plain = ((f"neighbours/capacity-{transport}", s, "records") for s in ("tidegate-watermarks", "tidegate"))
        title = f"{transport}, a watermark every ten records"
        yield Target(title, "The queue without", ours, plain, 0.5, at_least=True)
    ours, socket = (("neighbours/round-trip", side, "p50_ns") for side in ("tidegate", "tidegate-own-socket"))
    title = "1 Gbit/s link, round trip beside a saturating channel, p50"
    yield Target(title, "A socket", ours, socket, 1.2, at_least=False)


def _drivers() -> Iterator[Target]:
    uring, poll = plan.DRIVER_SIDES
    for case, title in plan.DRIVER_CASES.items():
        yield from _versus(title, case, RATE, {poll: 1.05 if "connections" in case else 0.95}, uring)
    for size in (1024, 32768):
        yield from _versus(f"One channel on defaults, {units.size(size)}", f"sizes/tcp-{size}", RATE, {"socket": 0.8})
    peers = ("drivers/64-peers", uring)
    yield Target("64 peers, read into registered buffers", "All reads", (*peers, registered_share), None, 0.9, True)
    yield Target("64 peers, bytes copied", "The payload", (*peers, copied_share), None, 0.05, at_least=False)


def _conversations() -> Iterator[Target]:
    quick, sparse, tls = "conversation/quick", "conversation/sparse", "tidegate-tls"
    yield from _versus("Back to back, p50", quick, "p50_ns", {"socket": 0.75})
    yield from _versus("Back to back, p99", quick, "p99_ns", {"socket": 1})
    yield from _versus("A record every 10 ms, p50", sparse, "p50_ns", {"socket": 1.25})
    yield from _versus("TLS, back to back, p50", quick, "p50_ns", {"rustls": 1}, tls)
    yield from _versus("TLS, a record every 10 ms, p50", sparse, "p50_ns", {"rustls": 1.25}, tls)
    # Twice a round trip through both I/O threads, which is 1.5 times a socket's.
    yield from _versus("Beside a gate that sleeps, p50", quick, "p50_ns", {"socket": 3}, "tidegate-beside-sleeper")
    idle = ("conversation/idle", "tidegate", "cpu_percent")
    yield Target("Fallen silent, CPU time of both nodes", "One core", idle, None, 0.1, at_least=False, suffix="%")


def _ratio(
    title: str, against: str, case: str, other: str, bound: float, key: str = BYTE_RATE, side: str = "tidegate"
) -> Target:
    return Target(title, against, (case, side, key), (case, other, key), bound, at_least=key == BYTE_RATE)


def _against_itself(title: str, against: str, case: str, side: str, bound: float) -> Target:
    return _ratio(title, against, case, "tidegate", bound, side=side)


def _paced(transport: str) -> Iterator[Target]:
    for percent in plan.LOAD_PERCENTS:
        case, side = f"paced/{transport}", f"tidegate-load-{percent}"
        title = f"{transport}, {units.label(side)}, achieved"
        yield Target(title, "The offered rate", (case, side, achieved_share), None, 0.99, at_least=True)


def _ordinary(transport: str) -> Iterator[Target]:
    for work, name in plan.ORDINARY_WORK.items():
        ours, sockets = ((f"ordinary/{transport}-{work}", side, RATE) for side in plan.KEYED_SIDES)
        title = f"{transport}, {name.replace('Keyed', 'keyed')}, {units.label(ours[1])}"
        yield Target(title, "Buffered sockets", ours, sockets, 1, at_least=True)
    for side, bound in (("tidegate-async", 0.8), ("tidegate-stream", 0.35)):
        title = f"{transport}, 64 B, {units.label(side)}"
        yield from _versus(title, f"ordinary/{transport}-64", RATE, {"tidegate-blocking": bound}, side)


def _shared() -> Iterator[Target]:
    broadcast = "tidegate-broadcast"
    for size, count in itertools.product(plan.SHARED_SIZES, (1, plan.SUBSCRIBERS)):
        title, case = f"{count} local subscriber{'s' * (count > 1)}, {units.size(size)}", f"shared/{size}x{count}"
        yield from _versus(title, case, RATE, {broadcast: 0.85})
        yield from _versus(f"{title}, filled in place", case, RATE, {"aeron": 1, "iceoryx2": 1}, "tidegate-in-place")
    title, case, side = "A subscriber's round trip, p50", "shared/round-trip", "tidegate-shared"
    yield _ratio(title, "An ordinary channel", case, "tidegate", 1.15, "p50_ns", side)
    yield from _versus(title, case, "p50_ns", {"aeron": 1.15, "iceoryx2": 1}, side)
    for size in plan.SHARED_SIZES:
        title, case = f"{plan.SUBSCRIBERS} subscribers on one remote node, {units.size(size)}", f"shared/remote-{size}"
        yield Target(f"{title}, bytes on the wire", "The payload", (case, "tidegate", wire_share), None, 1.1, False)
        yield from _versus(f"{title}, CPU", case, CPU, {broadcast: 0.6})
    title, case = f"Beside {plan.STALLED_SUBSCRIBERS} subscribers that stall", "shared/stalled"
    side = f"tidegate-stalled-{plan.STALLED_SUBSCRIBERS}"
    yield Target(title, "Itself, alone", (case, side, RATE), (case, "tidegate", RATE), 0.8, at_least=True)
    yield Target(f"{title}, memory", "The budget", (case, side, "budget_share"), None, 1, at_least=False)
    title, case, side = f"{plan.SUBSCRIBERS} live readers of a stored partition", "shared/stored", "tidegate-stored"
    yield Target(f"{title}, bytes copied", "The payload", (case, side, copied_share), None, 0, at_least=False)
    # Half of what version 0.1.0 took, which under another load was three times a broadcast's CPU.
    yield from _versus(f"{title}, CPU", case, CPU, {broadcast: 1.5}, side)
    # Nine tenths of what version 0.1.0 reached beside rtrb, with the CPUs near and far apart.
    for size, bound, far_bound in ((64, 0.93, 1.12), (1024, 0.86, 0.79)):
        title = f"Neither shared nor stored, {units.size(size)}"
        yield from (replace(t, far_bound=far_bound) for t in _versus(title, f"sizes/shm-{size}", RATE, {"rtrb": bound}))


def _instructions(title: str, key: str, bound: int) -> Target:
    return Target(title, "A count", ("costs/instructions", "tidegate", key), None, bound, at_least=False, suffix="")


def _cost(title: str, against: str, case: str, bound: float) -> Target:
    """A record's cost on the second side of a case, over that on the first."""
    few, many = ((case, side, record_ns) for side in next(c.sides for c in plan.CASES if c.name == case))
    return Target(title, against, many, few, bound, at_least=False)


MAIN = [
    *_size("shm", 8, flink=15, aeron=3),
    *_size("shm", 64, flink=12, aeron=2, ring=0.6),
    *_size("shm", 1024, flink=1.25),
    *(replace(target, far_bound=1.3) for target in _size("shm", 1024, aeron=2)),
    *_size("shm", 1024, ring=0.8),
    *_size("shm", 32768, flink=4, aeron=2, ring=0.9),
    *_channels("shm", 8, flink=10),
    *_channels("shm", 64, flink=10),
    *_versus("shm round trip, spinning, p50", "latency/shm", "p50_ns", {"aeron": 1}, "tidegate-spin"),
    *_versus("shm round trip, spinning, p99", "latency/shm", "p99_ns", {"aeron": 1}, "tidegate-spin"),
    *_versus("shm round trip, spinning, p99.9", "latency/shm", "p999_ns", {"aeron": 1.5}, "tidegate-spin"),
    *_versus("shm round trip, default wait, p50", "latency/shm", "p50_ns", {"flink": 0.05, "aeron": 1}),
    *_versus("shm round trip, default wait, p99", "latency/shm", "p99_ns", {"aeron": 1}),
    *_size("tcp", 8, flink=6),
    *_size("tcp", 64, flink=4),
    *_size("tcp", 1024, flink=2.5, socket=0.95),
    *_size("tcp", 32768, flink=2.5, socket=0.95),
    *_channels("tcp", 64, flink=4),
    *_versus("tcp round trip, spinning, p50", "latency/tcp", "p50_ns", {"socket-polled": 1.2}, "tidegate-spin"),
    *_versus("tcp round trip, default wait, p50", "latency/tcp", "p50_ns", {"flink": 0.4, "socket": 0.75}),
    *_memory("shm"),
    *_memory("tcp"),
    Target("1 Gbit/s link, 32 KiB", "The link", ("link/throughput", "tidegate", link_share), None, 0.9, at_least=True),
    *map(_copied, plan.DRIVER_SIZES),
]
GROWTH = [target for transport in plan.TRANSPORTS for target in _growth(transport)]
PACED = [target for transport in plan.TRANSPORTS for target in _paced(transport)]
NEIGHBOURS = list(_neighbours())
DRIVERS = list(_drivers())
CONVERSATIONS = list(_conversations())
NETWORK = [
    *_versus("TLS, 32 KiB", "network/tls", BYTE_RATE, {"rustls": 0.8, "flink-tls": 2}, "tidegate-tls"),
    _against_itself("LZ4, log lines", "Itself, uncompressed", "network/logs", "tidegate-lz4", 2.5),
    _against_itself("LZ4, noise", "Itself, uncompressed", "network/noise", "tidegate-lz4", 0.95),
    _against_itself("4 connections", "Itself, on one", "network/flows", "tidegate-4-connections", 3),
]
ORDINARY = [
    *(target for transport in plan.TRANSPORTS for target in _ordinary(transport)),
    Target(
        "shm, 64 B, `reserve` and `next`",
        "`tidegate perf`",
        ("ordinary/shm-64", "tidegate-reserve", RATE),
        ("ordinary/shm-64", "tidegate", RATE),
        0.7,
        at_least=True,
    ),
]
COSTS = [
    _instructions("Instructions to read, write, flush and find the gate empty", "instructions", 500),
    _instructions("Of those, before the answer", "before_answer", 300),
    _cost(f"A broadcast to {plan.BROADCAST_CONSUMERS:,} consumers", "To one", "costs/broadcast", 10),
    _cost(f"A read beside {plan.ADDED_CHANNELS:,} added idle channels", "Beside none", "costs/added-channels", 2),
]
SHARED = list(_shared())
STORED = [
    *(
        _ratio(
            f"Write, then read: {units.size(size)}, {count:,} subpartition{'s' * (count > 1)}",
            "Flink",
            f"stored/{size}x{count}",
            "flink",
            bound,
        )
        for size, bound in zip(plan.STORED_SIZES, (3, 1.5), strict=True)
        for count in plan.STORED_SUBPARTITIONS
    ),
    _ratio("Writing 1 KiB records, until durable", "Plain writes", "stored/write", "plain", 0.7),
    _ratio("A live consumer's round trip, p50", "No store", "stored/round-trip", "plain", 2, "p50_ns"),
]
LANGUAGES = [
    *_versus("Python, 64 B", "python/64", RATE, {"pyzmq": 3}),
    *_versus("Python, 1 KiB", "python/1024", RATE, {"pyzmq": 3}),
    *_versus("Python, 1 MiB arrays, copied in", "python/array", BYTE_RATE, {"iceoryx2": 1, "iceoryx2-wait": 1}),
    *_versus(
        "Python, 1 MiB arrays, filled in place",
        "python/array",
        BYTE_RATE,
        {"iceoryx2": 1.3, "iceoryx2-wait": 1.3},
        "tidegate-in-place",
    ),
    *_versus("Python, Arrow batches", "python/arrow", BYTE_RATE, {"flight": 3}),
    *_versus("Python, a dict with a 19 MB array", "python/loader", BYTE_RATE, {"queue": 5, "python-ring": 0.8}),
    Target(
        "Python, a dict with a 19 MB array, bytes copied",
        "The payload",
        ("python/loader", "tidegate", copied_share),
        None,
        0,
        at_least=False,
    ),
    *_versus("Python, a keyed Arrow shuffle to 8", "python/shuffle", RATE, {"pyarrow-flight": 3}),
    *_versus("Python, 64 B round trip, p50", "python/round-trip", "p50_ns", {"iceoryx2": 1 / 3}),
    *_versus("C, 64 B", "c/64", RATE, {"tidegate-blocking": 0.7, "aeron": 1.5}, "tidegate-c"),
]
COMMAND = [
    _ratio(f"1 GB through `send` and `recv`, {form}", "`cat` into `cat`", f"command/{form}", "cat", bound, "seconds")
    for form, bound in (("lines", 1.2), ("raw", 0.8))
]
ALL = MAIN + GROWTH + PACED + NEIGHBOURS + COSTS + DRIVERS + CONVERSATIONS + NETWORK + ORDINARY
ALL += SHARED + STORED + LANGUAGES + COMMAND


def as_json(results: Results) -> list[dict[str, object]]:
    return [
        {
            "case": target.title,
            "against": target.against,
            "at_least" if target.at_least else "at_most": target.bound_for(results),
            "ratio": target.ratio(results),
            "placement": results.placement(target.ours[0]),
            "verdict": target.verdict(results),
        }
        for target in ALL
    ]
