"""Whether the two CPUs share a cache right now.

A hypervisor moves virtual CPUs between cores that share an L3 cache and cores that do not, for
seconds at a time. That changes a shared-memory figure severalfold, so figures are only compared
within one placement.
"""

import json
import subprocess

from . import install

NEAR, FAR, MIXED = "near", "far", "mixed"
# A round trip of two cache lines takes less than this through a shared L3, and more across two.
THRESHOLD_NS = 250
# Above this, the probe itself was kept off its CPU.
DISTURBED_NS = 5000
PROBE_ATTEMPTS = 3


def probe() -> str:
    """NEAR or FAR, or MIXED if the machine is too busy to tell."""
    command = [str(install.NATIVE), "ring", "latency", "--warmup", "0.001", "--seconds", "0.002"]
    for _ in range(PROBE_ATTEMPTS):
        round_trip_ns = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["p50_ns"]
        if 0 < round_trip_ns < DISTURBED_NS:
            return NEAR if round_trip_ns < THRESHOLD_NS else FAR
    return MIXED
