"""Keywords that a model's `forward` takes without complaint, and that must not then be ignored."""

from typing import Any

from torch import nn

from attnkern.hf._families import UNSERVED

# Those of `attnkern.attention`, and the call that does the same to a model.
_MISPLACED = {
    "counterfactual": "call it inside `with attnkern.intervene(model, counterfactual, site):`",
    "compose": "call attnkern.inject(model), and pass attribution=",
}


def check(module: nn.Module, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name in UNSERVED and keywords[name] is not None:
            raise NotImplementedError(
                f"attnkern cannot serve {type(module).__name__}: it needs {UNSERVED[name]} ({name}=)"
            )
        if name in _MISPLACED and keywords[name] is not None:
            raise TypeError(f"a Hugging Face model would ignore {name}=; {_MISPLACED[name]}")


def says_packed(keywords: dict[str, Any]) -> bool:
    return keywords.get("cu_seq_lens_q") is not None or keywords.get("seq_idx") is not None
