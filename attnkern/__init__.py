"""Fused attention that can be changed inside the kernel.

Each name is imported on first use: torch and transformers take seconds to load, and `attnkern --help` needs neither.
"""

import importlib
from typing import TYPE_CHECKING

from attnkern._core.version import VERSION

__version__ = VERSION
__all__ = [
    "AttentionLog",
    "AttentionStats",
    "Compose",
    "Counterfactual",
    "GroupMap",
    "Output",
    "Scan",
    "attention",
    "attention_stats",
    "attention_weights",
    "counterfactuals",
    "emphasize",
    "inject",
    "intervene",
    "knockout",
    "nn",
    "output_projection",
    "patch",
    "record",
    "scan",
    "span_labels",
    "token_flags",
    "token_labels",
]

_HOMES = {
    "AttentionLog": "_models",
    "AttentionStats": "_core.stats",
    "Compose": "_core.interventions",
    "Counterfactual": "_core.interventions",
    "GroupMap": "_core.interventions",
    "Output": "_core.interventions",
    "Scan": "_models",
    "attention": "functional",
    "attention_stats": "functional",
    "attention_weights": "functional",
    "counterfactuals": "functional",
    "emphasize": "_core.group_edits",
    "inject": "_models",
    "intervene": "_models",
    "knockout": "_core.group_edits",
    "output_projection": "_models",
    "patch": "_models",
    "record": "_models",
    "scan": "_models",
    "span_labels": "_tokens",
    "token_flags": "_tokens",
    "token_labels": "_tokens",
}
_SUBMODULES = ("attribution", "functional", "hf", "nn", "probing", "report", "student", "viewing")

if TYPE_CHECKING:
    from attnkern import hf as hf
    from attnkern import nn
    from attnkern._core.group_edits import emphasize, knockout
    from attnkern._core.interventions import Compose, Counterfactual, GroupMap, Output
    from attnkern._core.stats import AttentionStats
    from attnkern._models import AttentionLog, Scan, inject, intervene, output_projection, patch, record, scan
    from attnkern._tokens import span_labels, token_flags, token_labels
    from attnkern.functional import attention, attention_stats, attention_weights, counterfactuals
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"attnkern.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'attnkern' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"attnkern.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
