"""Masks, from transformers' description of them to the kernels' arguments.

`build` runs once a stack and `read` once an attention. What travels between them says what it means:

    None                    no padding; causal if the module is
    bool [B, 1, 1, 1, S]    padding, and the causal rule aligned bottom-right. No mask of a user's has five axes
    4-D                     the whole truth, as for eager attention; a user's own 4-D mask is of this kind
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

    padding = request.get("attention_mask")
    if padding is not None and padding.dim() == 5 and padding.shape[1:4] == (1, 1, 1):
        return padding  # `generate` builds the mask for a static cache, and the model then asks for it again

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

    if padding is None:
        return None
    if padding.dim() != 2:
        raise ValueError(f"attention_mask must be [B, S] or 4-D, not {list(padding.shape)}")
    if padding.shape[1] < first_key + keys:
        padding = F.pad(padding, (0, first_key + keys - padding.shape[1]))
    padding = padding[:, None, None, first_key : first_key + keys].bool()
    return padding[:, None] if causal else padding


def read(mask: Tensor | None, module_is_causal: bool, rows: int) -> tuple[Tensor | None, bool]:
    """The kernels' `attn_mask` and `is_causal`."""
    causal = module_is_causal if mask is None else mask.dim() == 5
    if mask is not None and causal:
        mask = mask[:, 0]
    elif mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        _require(((mask == 0) | (mask == 1)).all(), "an integer attention_mask must hold only 0 and 1")
        mask = mask.bool()
    if causal and rows > 1:  # a lone query is the last one, and sees every key
        return mask, True
    return mask, False


def keep_apart(mask: Tensor | None, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> Tensor | None:
    """`mask`, with each of the sequences that `DataCollatorWithFlattening` has packed into a row kept to itself.

    Transformers finds them by `position_ids`, but only without a cache, and only in some families.
    """
    batch, rows = query.shape[0], query.shape[2]
    ends, numbers = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    if key.shape[2] != rows:
        raise ValueError(
            f"packed sequences need a key for each query, not {key.shape[2]} for {rows}: "
            "cu_seq_lens_q and seq_idx go with no filled or static cache, and with no cross-attention"
        )
    if ends is not None:
        ends = torch.as_tensor(ends)
        fits = ends[-1] <= rows if batch == 1 else ends[-1] == batch * rows  # one row may end in padding
        _require(fits & (ends[0] == 0), "cu_seq_lens_q must run from 0 to the number of tokens in the batch")
        if (key_ends := keywords.get("cu_seq_lens_k")) is not None:
            key_ends = torch.as_tensor(key_ends, device=ends.device)
            same = (key_ends == ends).all() if key_ends.shape == ends.shape else torch.tensor(False)
            _require(same, "cu_seq_lens_k must equal cu_seq_lens_q")
        tokens = torch.arange(batch * rows, device=query.device).view(batch, rows)
        numbers = torch.bucketize(tokens, ends.to(query.device, non_blocking=ends.is_cpu), right=True)
    if numbers is None or numbers.shape != (batch, rows):
        raise ValueError(f"seq_idx must number the sequence of each token, as [{batch}, {rows}]")
    together = numbers[:, None, :, None] == numbers[:, None, None, :]
    if mask is None:
        return together
    return mask & together if mask.dtype == torch.bool else torch.where(together, mask, -torch.inf)


def _require(condition: Tensor, message: str) -> None:
    """A check of a tensor's values that neither waits for a GPU nor breaks a graph."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
