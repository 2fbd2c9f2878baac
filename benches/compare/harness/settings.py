"""Each peer's best settings. docs/performance.md says what was tried."""

KIB, MIB = 1 << 10, 1 << 20


def _sizes(buffer_bytes, batch_bytes=256 * KIB):
    return [f"--buffer-bytes={buffer_bytes}", f"--batch-bytes={batch_bytes}"]


def candidates(side, case):
    """Options for `tidegate-compare`. The best depends on the machine, so each is tried there."""
    yielding = "--pauses=0"
    if side.startswith("socket"):
        polling = ["--busy-poll"] if side == "socket-polled" else []
        if case.test == "latency" or case.transport == "link":
            return [polling]
        return [_sizes(4 * MIB, batch) for batch in (128 * KIB, 256 * KIB, MIB)]
    if case.test == "latency":
        small = _sizes(4 * KIB)
        return [["--pauses=1"], [yielding], _sizes(256 * KIB)] if side == "aeron" else [small, [*small, yielding]]
    if side == "aeron":
        terms = [[*_sizes(term), yielding] for term in (MIB, 4 * MIB, 16 * MIB)]
        return [*terms, [*_sizes(4 * MIB, 64 * case.size), yielding]]
    if side == "iceoryx2":
        queues = [min(records * case.size, 4 * MIB) for records in (32, 1024)]
        return [[*_sizes(queue), f"--pauses={pauses}"] for queue in queues for pauses in (1, 256)]
    rings = [_sizes(MIB, 64 * KIB), _sizes(4 * MIB), _sizes(16 * MIB)]
    if side == "rtrb":
        return [*([*ring, "--pauses=256"] for ring in rings), [*_sizes(4 * MIB), "--pauses=1"]]
    return [*rings, [*_sizes(4 * MIB), "--streaming"]]


def flink(case):
    """The options of the JVM, and the system properties of FlinkExchangeBench."""
    jvm = ["-Xmx512m", "-XX:MaxDirectMemorySize=2g", "-XX:+UseSerialGC", "-Xmn16m"]
    return jvm, {"segment": 32 * KIB, "buffers": 2 * case.channels + 64}
