"""Plain eager attention with room for edits, to compare `intervene` and `record` with. It uses nothing of attnkern.

It is run on whole sequences, without a cache, so a row or a column is simply a position.
"""

import contextlib

import torch
import transformers as tf
from transformers.masking_utils import eager_mask

NAME = "eager_with_edits"


def unchanged(layer, x):
    return x


class Seen(dict):
    def __init__(self):
        self.outputs = {}  # by layer: the latest output, and the values of each head


@contextlib.contextmanager
def edited(model, modules, scores=unchanged, weights=unchanged, outputs=unchanged):
    """`scores(layer, x)` and `weights(layer, x)` change `[B, H, T, S]` in `modules`, a list by layer.
    `outputs(layer, x)` changes their heads' outputs, `[B, H, T, Dv]`.

    Yields a dict from layer to its latest softmax and the weights that were applied.
    """
    seen = Seen()

    def attend(module, query, key, value, attention_mask, scaling=None, softcap=None, s_aux=None, **kwargs):
        layer = modules.index(module) if module in modules else None
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        x = query @ key.mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
        x = x if softcap is None else softcap * torch.tanh(x / softcap)
        x = x if kwargs.get("position_bias") is None else x + kwargs["position_bias"]
        x = x if layer is None else scores(layer, x)
        x = x if attention_mask is None else x.masked_fill(attention_mask < 0, -torch.inf)
        sinks = x.new_full((x.shape[1],), -1e30) if s_aux is None else s_aux
        softmax = torch.cat([x, sinks[:, None, None].expand(*x.shape[:3], 1)], -1).softmax(-1)[..., :-1].nan_to_num()
        applied = softmax if layer is None else weights(layer, softmax.clone())
        output = applied @ value
        if layer is not None:
            output = outputs(layer, output)
            seen[layer], seen.outputs[layer] = (softmax, applied), (output, value)
        return output.transpose(1, 2).contiguous(), None

    tf.AttentionInterface.register(NAME, attend)
    tf.AttentionMaskInterface.register(NAME, eager_mask)
    configs = {id(x.config): x.config for x in model.modules() if hasattr(x, "config")}.values()
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation = NAME
        yield seen
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation = name


def entropy(p):
    return -(p * p.clamp(min=1e-30).log()).sum(-1)


def padded(x, length, fill=0):
    """The first `length` columns of flags or labels."""
    return torch.nn.functional.pad(x, (0, length - x.shape[1]), value=fill)


def knocked_out(x, queries, keys, heads=slice(None)):
    cut = padded(queries, x.shape[2])[:, None, :, None] & padded(keys, x.shape[3])[:, None, None, :]
    x = x.clone()
    x[:, heads] = x[:, heads].masked_fill(cut, -torch.inf)
    return x
