"""The function that every attention module of a patched model calls."""

import contextlib
from typing import Any

from torch import Tensor, nn

from attnkern._core.call import Packed
from attnkern._patching import running, scopes
from attnkern._patching.operands import Operands
from attnkern._patching.positions import Span
from attnkern._patching.weight_gradients import on_the_path
from attnkern.functional import attention
from attnkern.hf import _families, _injection, _keywords, _masks, _passes, _weights


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _masks.CompactMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The entry in `AttentionInterface`: the output `[B, T, H, Dv]`, and the weights if they were asked for."""
    config = getattr(module, "config", None)
    _families.check_config(config)
    _keywords.check(module, kwargs, _families.served_keyword(config))

    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    mask = _masks.read(attention_mask, bool(is_causal), query.shape[2])
    if _keywords.says_packed(kwargs) and _keywords.reads_text(config):
        mask = _masks.keep_apart(mask, query, key, kwargs)
    if position_bias is not None and position_bias.dim() == 3:
        position_bias = position_bias.unsqueeze(0)
    blocks, query = scopes.active_blocks(module, query)
    options: dict[str, Any] = {
        "attn_mask": mask.attn_mask if mask.first_keys is None else Packed(mask.first_keys, mask.attn_mask),
        "is_causal": mask.is_causal,
        "window": mask.window,
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "scale": scaling,
        "enable_gqa": True,
        "causal_align": mask.causal_align,
        "bias": position_bias,
    }
    compose = _injection.composition(module, kwargs)
    call = Operands(query, key, value, options, () if compose is None else (compose,))
    if blocks is None:
        output = attention(query, key, value, dropout_p=dropout, compose=compose, **options)
    else:
        seqlen_q, seqlen_k = query.shape[2], key.shape[2]
        span = _passes.locate(module, seqlen_q, seqlen_k) if blocks.need_positions else Span(0, 0, seqlen_k, False)
        output, call = running.attend(blocks, call, span, dropout, has_beams=True)

    weights = None
    asked = kwargs.get("output_attentions")
    if asked or _weights.are_being_collected(module):
        with contextlib.nullcontext() if asked else _weights.outside_checkpoints(module):
            output, weights = on_the_path(output, call.weights(), value)
    return output.transpose(1, 2).contiguous(), weights
