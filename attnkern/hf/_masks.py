"""Masks, from transformers' description of them to the kernels' arguments.

`build` runs once a stack and `read` once an attention. What travels between them says what it means:

    None                  no padding; causal if the module is
    int8  [B, 1, 1, S]    padding, and the causal rule aligned bottom-right
    bool or float, 4-D    the whole truth, as for eager attention; a user's own 4-D mask is of this kind
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from attnkern.hf import _families


def build(**request: Any) -> Tensor | None:
    """The entry in `AttentionMaskInterface`."""
    config = request.get("config")
    _families.check_config(config)
    if not _families.is_tested(config):
        # Such a model may slice its mask or add to it, so it gets the very mask of its eager attention.
        return masking_utils.eager_mask(**request)

    rule = request.get("mask_function", masking_utils.causal_mask_function)
    rows, keys = request["q_length"], request["kv_length"]
    first_row, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    causal = rule is masking_utils.causal_mask_function
    if causal:
        # A static cache has unwritten keys after the last query, and counts its tokens in a tensor.
        compact = not isinstance(first_row, Tensor) and first_row + rows == first_key + keys
    else:
        compact = rule is masking_utils.bidirectional_mask_function  # packed sequences and windows are other rules
    if not compact:
        return masking_utils.sdpa_mask(
            **{**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        )

    padding = request.get("attention_mask")
    if padding is None:
        return None
    if padding.dim() != 2:
        raise ValueError(f"attention_mask must be [B, S] or 4-D, not {list(padding.shape)}")
    if padding.shape[1] < first_key + keys:
        padding = F.pad(padding, (0, first_key + keys - padding.shape[1]))
    return padding[:, None, None, first_key : first_key + keys].to(torch.int8 if causal else torch.bool)


def read(mask: Tensor | None, module_is_causal: bool, rows: int) -> tuple[Tensor | None, bool]:
    """The kernels' `attn_mask` and `is_causal`."""
    causal = module_is_causal if mask is None else mask.dtype == torch.int8
    if mask is not None and causal:
        mask = mask.bool()
    if causal and rows > 1:  # a lone query is the last one, and sees every key
        return mask, True
    return mask, False
