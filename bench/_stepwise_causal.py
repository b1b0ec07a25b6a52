"""The probe's peer on a decoder-only model: a cached loop with all kinds in one batch, in plain PyTorch.

Each prompt runs once. Its keys and values are then copied for each kind, and a step is one forward pass.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from attnkern._core.hashing import derangement
from attnkern._decoding.output import argmax
from attnkern._decoding.tokens import Encoded
from attnkern.probing._engine import PAPER_KINDS, sentence_seed
from bench._stepwise import Decisions, changed_weights

_COPIES = len(PAPER_KINDS) + 1  # of the batch: one for each kind, and last the original


class _Sentences(NamedTuple):
    """Where they lie in the padded prompts."""

    columns: slice  # that hold them all
    flags: Tensor  # [B, 1, 1, those columns]
    order: Tensor  # likewise: the derangement


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scaling: float,
    sentences: _Sentences | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if sentences is None:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None
    # The heads of a group become the rows of one product, so that their keys and values need not be repeated.
    scores = query.reshape(*key.shape[:2], -1, key.shape[3]) @ key.mT * scaling + mask
    weights = scores.softmax(-1)
    columns, flags, order = sentences
    parts = (x[..., columns].chunk(_COPIES)[:-1] for x in (scores, weights))
    for kind, part_scores, part in zip(PAPER_KINDS, *parts, strict=True):
        total = (part * flags).sum(-1, keepdim=True)
        part.copy_(torch.where(flags, total * changed_weights(kind, part_scores, flags, order), part))
    return (weights @ value).reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register("stepwise_causal", _attend)
AttentionMaskInterface.register("stepwise_causal", AttentionMaskInterface()["eager"])


@torch.no_grad()
def stacked_loop(model: Any, prompts: Sequence[Encoded], steps: int) -> list[Decisions]:
    """Changes the weights on each prompt's sentence, in all layers and heads, for `steps` tokens."""
    model.config._attn_implementation = "stepwise_causal"
    rows = [torch.tensor([prompt.ids, [x in prompt.sentence for x in range(len(prompt.ids))]]).T for prompt in prompts]
    ids, flagged = (
        pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device).unbind(2)
    )
    mask, used = ids >= 0, (flagged == 1).any(0).nonzero()
    columns = slice(int(used[0]), int(used[-1]) + 1)
    flags = flagged[:, None, None, columns] == 1
    seeds = torch.tensor([sentence_seed(0, prompt.ids) for prompt in prompts], device=model.device)
    sentences = _Sentences(columns, flags, derangement(seeds, flags))

    cache, positions = DynamicCache(), (mask.cumsum(1) - 1).clamp(min=0)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    forward = functools.partial(model, use_cache=True, logits_to_keep=1, **{keyword: cache})
    forward(ids[:, :-1].clamp(min=0), attention_mask=mask[:, :-1], position_ids=positions[:, :-1])
    cache.batch_select_indices(torch.arange(len(prompts), device=model.device).repeat(_COPIES))

    tokens, positions, mask = ids[:, -1:], positions[:, -1:].repeat(_COPIES, 1), mask.repeat(_COPIES, 1)
    winners = []
    for step in range(steps):
        inputs = {"attention_mask": F.pad(mask, (0, step), value=True), "position_ids": positions + step}
        logits = forward(tokens.repeat(_COPIES, 1), sentences=sentences, **inputs).logits[:, 0]
        winners.append(argmax(logits).view(_COPIES, -1))
        tokens = winners[-1][-1, :, None]
        for layer in cache.layers:  # every copy goes on from the original's step
            for states in (layer.keys, layer.values):
                newest = states[:, :, -1].unflatten(0, (_COPIES, -1))
                newest[:-1] = newest[-1]
    by_prompt = torch.stack(winners).permute(2, 1, 0).tolist()
    return [Decisions(original, dict(zip(PAPER_KINDS, changed, strict=True))) for *changed, original in by_prompt]
