"""Whether the two CPUs share a cache right now. `benches/placement` has the probe, and the reason for it."""

import subprocess

from . import install

NEAR, FAR, MIXED = "near", "far", "mixed"


def probe() -> str:
    """NEAR or FAR, or MIXED if the machine is too busy to tell."""
    return subprocess.run([install.PLACEMENT], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
