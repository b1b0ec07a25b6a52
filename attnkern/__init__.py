"""Fused attention that can be changed inside the kernel."""

import importlib
from types import ModuleType

from attnkern import nn
from attnkern._interventions import Compose, Counterfactual
from attnkern._models import intervene, patch
from attnkern.functional import attention, attention_weights, counterfactuals

__version__ = "0.1.0"
__all__ = [
    "Compose",
    "Counterfactual",
    "attention",
    "attention_weights",
    "counterfactuals",
    "intervene",
    "nn",
    "patch",
]


def __getattr__(name: str) -> ModuleType:
    if name == "hf":  # on first use, since importing transformers takes seconds
        return importlib.import_module("attnkern.hf")
    raise AttributeError(f"module 'attnkern' has no attribute {name!r}")
