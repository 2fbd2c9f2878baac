"""Each peer's best settings. docs/performance.md says what was tried."""

import os

from .plan import Case

KIB, MIB = 1 << 10, 1 << 20


def _sizes(buffer_bytes: int, batch_bytes: int = 256 * KIB) -> list[str]:
    return [f"--buffer-bytes={buffer_bytes}", f"--batch-bytes={batch_bytes}"]


def candidates(side: str, case: Case) -> list[list[str]]:
    """Options for `tidegate-compare`. The best depends on the machine, so each is tried there."""
    if side == "socket-polled":
        return [["--busy-poll"], ["--busy-poll", "--readiness"]]
    if side == "socket":
        if case.test == "latency" or case.transport != "tcp" or case.round_trip_ms:
            return [[]]
        return [_sizes(4 * MIB, batch) for batch in (128 * KIB, 256 * KIB, MIB)]
    if side == "rustls":
        if case.test == "latency":
            return [[]]
        batches = [_sizes(4 * MIB, batch) for batch in (64 * KIB, 256 * KIB)]
        return [[*batch, f"--read-ahead-bytes={ahead}"] for batch in batches for ahead in (0, 128 * KIB)]
    if case.test == "latency":
        if side == "aeron":
            return [_sizes(4 * MIB), _sizes(256 * KIB), [*_sizes(4 * MIB), "--yield"]]
        return [[*_sizes(4 * KIB), f"--pauses={pauses}"] for pauses in (0, 1)]
    # Subscribers that share a CPU must yield it.
    if case.subscribers > 1 and side == "aeron":
        drivers = [[], ["--driver-yields"]]
        return [[*_sizes(term), "--yield", *driver] for term in (4 * MIB, 16 * MIB) for driver in drivers]
    if case.subscribers > 1:
        return [[*_sizes(records * case.size), "--yield"] for records in (256, 1024, 4096)]
    if side == "aeron":
        idles = [[], ["--driver-yields"], ["--pauses=512"], ["--pauses=512", "--driver-yields"]]
        terms = [_sizes(16 * MIB), _sizes(4 * MIB, 256 * case.size), *([*_sizes(4 * MIB), *idle] for idle in idles)]
        return [[*term, "--yield"] for term in terms]
    if side == "iceoryx2":
        queues = [min(records * case.size, 4 * MIB) for records in (32, 1024)]
        return [[*_sizes(queue), f"--pauses={pauses}"] for queue in queues for pauses in (1, 256)]
    rings = [_sizes(MIB, 64 * KIB), _sizes(4 * MIB), _sizes(16 * MIB)]
    if side == "rtrb":
        return [*([*ring, "--pauses=256"] for ring in rings), [*_sizes(4 * MIB), "--pauses=1"]]
    return [*rings, *([*_sizes(4 * MIB), flag] for flag in ("--pauses=256", "--streaming"))]


def flink(case: Case) -> tuple[list[str], dict[str, object]]:
    """The options of the JVM, and the system properties of FlinkExchangeBench."""
    jvm = ["-Xmx512m", "-XX:MaxDirectMemorySize=2g", "-XX:+UseSerialGC", "-Xmn16m"]
    properties: dict[str, object] = {"segment": 32 * KIB, "buffers": 2 * case.channels + 64}
    # Larger buffers than the default are faster. With many channels they would inflate Flink's memory.
    if case.test == "throughput" and case.channels <= 10:
        properties["segment"] = MIB if (case.transport, case.size) == ("shm", 32 * KIB) else 256 * KIB
    # Netty's threads do better where the kernel may move the writer and the reader out of their way.
    if case.transport == "shm":
        properties["cpus"] = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    return jvm, properties


def flink_beside_neighbours(case: Case) -> tuple[list[str], dict[str, object]]:
    """As `flink`, for FlinkNeighboursBench. The pool has all ten buffers of each of 200 gates and their partitions."""
    jvm, properties = flink(case)
    return jvm, {"size": case.size, "segment": properties["segment"], "buffers": 2100}
