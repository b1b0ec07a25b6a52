"""The probe's peer: a batched, cached loop over the steps, on T5's own forward pass and plain PyTorch."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, EncoderDecoderCache

from attnkern._core.hashing import derangement
from attnkern._decoding.output import argmax
from attnkern._decoding.packing import batches
from attnkern._decoding.rules import Rules
from attnkern.probing._engine import PAPER_KINDS, sentence_seed


class Decisions(NamedTuple):
    tokens: list[int]
    winners: dict[str, list[int]]


class _Change(NamedTuple):
    modules: Collection[torch.nn.Module]
    kinds: Sequence[str | None]  # one for each equal part of the batch
    allowed: Tensor  # [B, 1, 1, S]
    order: Tensor  # [B, 1, 1, S]: the derangement


def changed_weights(kind: str | None, scores: Tensor, allowed: Tensor, order: Tensor) -> Tensor:
    """A kind's weights on the `allowed` keys. `order` is their derangement."""
    n = allowed.sum(-1, keepdim=True)
    scores = scores.masked_fill(~allowed, -torch.inf)
    match kind:
        case None:
            return scores.softmax(-1)
        case "random_permute":
            return scores.softmax(-1).gather(-1, order.expand_as(scores))
        case "uniform":
            return (allowed / n).expand_as(scores)
        case "zero_out_max":
            return scores.scatter(-1, scores.argmax(-1, keepdim=True), -torch.inf).softmax(-1)
        case "zero_out":
            return torch.zeros_like(scores)
        case "last_state":
            return (allowed & (allowed.cumsum(-1) == n)).to(scores.dtype).expand_as(scores)
        case "only_max":
            return torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)
        case "keep_max_uniform":
            peak, top = scores.softmax(-1).max(-1, keepdim=True)
            return (allowed * (1 - peak) / (n - 1)).scatter(-1, top, peak)
    raise AssertionError(kind)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, position_bias: Tensor,
    change: _Change | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if change is None or module not in change.modules:
        bias = position_bias if mask is None else position_bias + mask
        return scaled_dot_product_attention(query, key, value, bias, scale=1.0).transpose(1, 2), None
    parts = zip(change.kinds, (query @ key.mT).chunk(len(change.kinds)), strict=True)
    weights = torch.cat([changed_weights(kind, scores, change.allowed, change.order) for kind, scores in parts])
    return (weights @ value).transpose(1, 2), None


AttentionInterface.register("stepwise", _attend)
AttentionMaskInterface.register("stepwise", AttentionMaskInterface()["eager"])


@torch.no_grad()
def step_by_step(
    model: Any, sources: list[list[int]], rules: Rules, layers: Sequence[int], size: int, *,
    drop_finished: bool, stack_kinds: bool,
) -> list[Decisions]:  # fmt: skip
    """With `stack_kinds` a step is one forward pass over eight copies of the batch, and otherwise eight passes."""
    for part in (model, model.encoder, model.decoder):
        part.config._attn_implementation = "stepwise"
    results = [Decisions([], {kind: [] for kind in PAPER_KINDS}) for _ in sources]
    for batch in batches([len(source) for source in sources], size, 2**62):
        chosen = [sources[index] for index in batch], [results[index] for index in batch]
        _one_batch(model, *chosen, rules, layers, drop_finished, stack_kinds)
    return results


def _one_batch(
    model: Any, sources: list[list[int]], results: list[Decisions], rules: Rules, layers: Sequence[int],
    drop_finished: bool, stack_kinds: bool,
) -> None:  # fmt: skip
    device = model.device
    ids = pad_sequence([torch.tensor(source) for source in sources], batch_first=True, padding_value=-1).to(device)
    mask = ids >= 0
    memory = model.encoder(input_ids=ids.clamp(min=0), attention_mask=mask).last_hidden_state
    order = derangement(torch.tensor([sentence_seed(0, x) for x in sources], device=device), mask[:, None, None])
    modules = {model.decoder.block[layer].layer[1].EncDecAttention for layer in layers}
    kinds = [*PAPER_KINDS, None]  # the original comes last, so that its keys and values stay in the cache
    passes = [kinds] if stack_kinds else [[kind] for kind in kinds]
    copies = len(passes[0])
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens = torch.full((len(sources), 1), rules.start, device=device)

    def forward(count: int, change: _Change | None) -> Tensor:
        # Once the cache has the source's keys and values, only the shape of the encoder's output is read.
        states = memory if count == 1 else memory[:1].expand(count * len(tokens), -1, -1)
        inputs = {"decoder_input_ids": tokens.repeat(count, 1), "attention_mask": mask.repeat(count, 1), keyword: cache}
        return argmax(model(encoder_outputs=(states,), use_cache=True, change=change, **inputs).logits[:, 0])

    def keep_steps(count: int) -> None:
        for layer in cache.self_attention_cache.layers:
            layer.keys, layer.values = layer.keys[:, :, :count], layer.values[:, :, :count]

    if stack_kinds:  # project the source once, then copy it
        forward(1, None)
        cache.batch_select_indices(torch.arange(len(sources), device=device).repeat(copies))
        keep_steps(0)

    running = [True] * len(sources)
    for step in range(rules.max_new_tokens):
        winners = []
        for part in passes:
            keep_steps(step)
            winners.append(forward(copies, _Change(modules, part, mask[:, None, None], order)))
        if stack_kinds:
            for layer in cache.self_attention_cache.layers:
                for states in (layer.keys, layer.values):
                    newest = states[:, :, -1].unflatten(0, (copies, -1))
                    newest[:-1] = newest[-1]
        table = torch.cat(winners).view(len(kinds), -1)
        tokens = table[-1][:, None]
        for row, (*changed, token) in enumerate(table.T.tolist()):
            if running[row]:
                results[row].tokens.append(token)
                for kind, winner in zip(PAPER_KINDS, changed, strict=True):
                    results[row].winners[kind].append(winner)
                running[row] = token not in rules.ends
        if not any(running):
            return
        if drop_finished and not all(running):
            keep = torch.tensor(running, device=device)
            cache.batch_select_indices(keep.repeat(copies).nonzero()[:, 0])
            memory, mask, order, tokens = memory[keep], mask[keep], order[keep], tokens[keep]
            results = [result for result, live in zip(results, running, strict=True) if live]
            running = [True] * len(results)
