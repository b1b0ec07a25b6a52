"""Fused attention that can be changed inside the kernel."""

from attnkern._interventions import Compose, Counterfactual
from attnkern.functional import attention, attention_weights, counterfactuals

__version__ = "0.1.0"
__all__ = ["Compose", "Counterfactual", "attention", "attention_weights", "counterfactuals"]
