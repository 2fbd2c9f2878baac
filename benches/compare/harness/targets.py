"""The targets, each a ratio of two medians from one case."""

from dataclasses import dataclass

from . import network, plan, units

RATE = "records_per_second"


def copied_share(run):
    return run["copied_bytes"] / (run["records"] * run["size"])


def link_share(run):
    return run["bytes_per_second"] / network.LINK_BYTES_PER_SECOND


@dataclass(frozen=True)
class Target:
    """`ours` over `theirs`, each a (case, side, key), is at least or at most `bound`."""

    title: str
    against: str
    ours: tuple
    theirs: tuple | None
    bound: float
    at_least: bool

    def ratio(self, results):
        ours = results.spread(*self.ours)
        if not ours or not self.theirs:
            return ours and ours.median
        theirs = results.spread(*self.theirs)
        return ours.median / theirs.median if theirs and theirs.median else None

    def verdict(self, results):
        ratio = self.ratio(results)
        if ratio is None:
            return "not measured"
        return "met" if (ratio >= self.bound if self.at_least else ratio <= self.bound) else "short"


def _versus(title, case, key, bounds, side="tidegate"):
    for peer, bound in bounds.items():
        yield Target(title, units.label(peer), (case, side, key), (case, peer, key), bound, at_least=key == RATE)


def _size(transport, size, **bounds):
    return _versus(f"{transport}, {units.size(size)}", f"sizes/{transport}-{size}", RATE, bounds)


def _channels(transport, size, **bounds):
    title = f"{transport}, 1,000 channels, {units.size(size)}"
    return _versus(title, f"channels/{transport}-{size}x1000", RATE, bounds)


def _memory(transport):
    title = f"{transport}, memory at 1,000 channels"
    return _versus(title, f"channels/{transport}-64x1000", "memory_bytes", {"flink": 1 / 3})


def _growth(transport):
    """What ten times the channels may cost. A rate's ratio is upside down, to give a record's cost."""
    for few, many in zip(plan.CHANNELS, plan.CHANNELS[1:]):
        small, large = ((f"channels/{transport}-64x{count}", "tidegate") for count in (few, many))
        title = f"{transport}, {few:,} to {many:,} channels"
        yield Target(title, "Set-up time", (*large, "setup_ns"), (*small, "setup_ns"), 10, at_least=False)
        yield Target(title, "Memory", (*large, "memory_bytes"), (*small, "memory_bytes"), 10, at_least=False)
        yield Target(title, "Cost of a record", (*small, RATE), (*large, RATE), 3, at_least=False)


def _copied(size):
    ours = (f"sizes/tcp-{size}", "tidegate", copied_share)
    return Target(f"tcp, {units.size(size)}, bytes copied", "The payload", ours, None, 0.1, at_least=False)


MAIN = [
    *_size("shm", 8, flink=10, aeron=3),
    *_size("shm", 64, flink=4, aeron=2),
    *_size("shm", 1024, flink=1.25, aeron=1.25),
    *_size("shm", 32768, flink=4, aeron=1.4, ring=0.75),
    *_channels("shm", 8, flink=5),
    *_channels("shm", 64, flink=8),
    *_versus("shm round trip, spinning, p50", "latency/shm", "p50_ns", {"aeron": 0.8}, "tidegate-spin"),
    *_versus("shm round trip, spinning, p99", "latency/shm", "p99_ns", {"aeron": 1}, "tidegate-spin"),
    *_versus("shm round trip, default wait, p50", "latency/shm", "p50_ns", {"flink": 0.05}),
    *_size("tcp", 8, flink=4),
    *_size("tcp", 64, flink=2.5),
    *_size("tcp", 1024, flink=2.5, socket=0.7),
    *_size("tcp", 32768, flink=2.5, socket=0.7),
    *_channels("tcp", 64, flink=4),
    *_versus("tcp round trip, spinning, p50", "latency/tcp", "p50_ns", {"socket-polled": 1.4}, "tidegate-spin"),
    *_versus("tcp round trip, default wait, p50", "latency/tcp", "p50_ns", {"flink": 0.5}),
    *_memory("shm"),
    *_memory("tcp"),
    Target("1 Gbit/s link, 32 KiB", "The link", ("link/throughput", "tidegate", link_share), None, 0.9, at_least=True),
    *map(_copied, plan.DRIVER_SIZES),
]
GROWTH = [target for transport in plan.TRANSPORTS for target in _growth(transport)]


def as_json(results):
    return [
        {
            "case": target.title,
            "against": target.against,
            "at_least" if target.at_least else "at_most": target.bound,
            "ratio": target.ratio(results),
            "placement": results.placement(target.ours[0]),
            "verdict": target.verdict(results),
        }
        for target in MAIN + GROWTH
    ]
