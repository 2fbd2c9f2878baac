"""Each peer's best settings. docs/performance.md says what was tried."""

KIB, MIB = 1 << 10, 1 << 20


def native(side, case):
    """The options of `tidegate-compare`."""
    return {}


def flink(case):
    """The options of the JVM, and the system properties of FlinkExchangeBench."""
    jvm = ["-Xmx512m", "-XX:MaxDirectMemorySize=2g"]
    return jvm, {"segment": 32 * KIB, "buffers": 2 * case.channels + 64}
