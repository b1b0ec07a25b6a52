"""Does attention explain a translation? Swap it for a counterfactual at each step, and see which tokens survive."""

from attnkern.probing._probe import probe
from attnkern.probing._result import ProbeResult

__all__ = ["ProbeResult", "probe"]
