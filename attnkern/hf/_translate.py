"""The original pass: greedy translation, keeping the states that the counterfactuals start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkern.functional import attention
from attnkern.hf._network import Attention, Network
from attnkern.hf._output import OutputLayer
from attnkern.hf._packing import Packing, by_head, length_mask
from attnkern.hf._rules import Rules

_FIRST_CAPACITY = 32


@dataclass(frozen=True)
class Trace:
    """One translation of T tokens from a source of S. The states cover the first changed layer and those above."""

    source: Sequence[int]
    tokens: list[int]
    banned: list[list[int]]  # at each step
    entry: Tensor  # [T, width]: what enters the first changed cross-attention block
    own: Tensor  # [T, layers above the first changed, 2, inner]: self-attention's keys and values
    cross: Tensor  # [S, layers from the first changed, 2, inner]


def encode(network: Network, sources: Sequence[Sequence[int]], backend: str) -> tuple[Tensor, Packing]:
    """The encoder's packed output."""
    stack = network.encoder
    device = network.output_weight.device
    packing = Packing(length_mask([len(source) for source in sources], device))
    ids = packing.pad(torch.tensor([token for source in sources for token in source], device=device)[:, None])[..., 0]
    bias = stack.bias(0, ids.shape[1])
    x = packing.pack(stack.embed(ids, 0))
    for layer in stack.layers:
        own = layer.own
        normed = own.before(x)
        q, k, v = (by_head(packing.pad(part(normed)), own.heads) for part in (own.query, own.key, own.value))
        mixed = attention(q, k, v, packing.mask[:, None, None], scale=own.scale, bias=bias, backend=backend)
        x = layer.feed_forward(own.finish(x, packing.pack(mixed)))
    return stack.final(x), packing


class Decoder:
    """Cached decoding. The unfinished sentences fill the first `live` rows of every buffer."""

    def __init__(self, network: Network, sources: Sequence[Sequence[int]], first_changed: int, backend: str) -> None:
        self._stack = network.decoder
        self._first_changed = first_changed
        self._backend = backend
        self.live = len(sources)
        self.steps = 0

        memory, packing = encode(network, sources, backend)
        self._mask = packing.mask
        blocks = [layer.cross for layer in self._stack.layers if layer.cross is not None]
        inner = blocks[0].key(memory[:1]).shape[1]
        self._cross = memory.new_zeros(self.live, len(blocks), 2, self._mask.shape[1], inner)
        for index, block in enumerate(blocks):
            packing.pad(block.key(memory), into=self._cross[:, index, 0])
            packing.pad(block.value(memory), into=self._cross[:, index, 1])
        self._own = memory.new_empty(self.live, len(blocks), 2, _FIRST_CAPACITY, inner)
        # At least float32, because T5 in float16 keeps its residual stream in that.
        wide = torch.promote_types(memory.dtype, torch.float32)
        self._entry = memory.new_empty(self.live, _FIRST_CAPACITY, memory.shape[1], dtype=wide)
        self._entry_dtype = wide

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The last layer's output `[live, width]`, given each sentence's latest token."""
        live, now = self.live, self.steps
        if now == self._entry.shape[1]:
            self._own, self._entry = (torch.cat([x[:live], x[:live]], -2) for x in (self._own, self._entry))
        x = self._stack.embed(torch.tensor(tokens, device=self._mask.device)[:, None], now)[:, 0]
        bias = self._stack.bias(now, 1)
        for index, layer in enumerate(self._stack.layers):
            assert layer.cross is not None
            cache = self._own[:live, index, :, : now + 1]
            normed = layer.own.before(x)
            cache[:, 0, now] = layer.own.key(normed)
            cache[:, 1, now] = layer.own.value(normed)
            x = layer.own.finish(x, self._attend(layer.own, normed, cache, None, bias))
            if index == self._first_changed:
                self._entry[:live, now], self._entry_dtype = x, x.dtype
            mask = self._mask[:live, None, None]
            mixed = self._attend(layer.cross, layer.cross.before(x), self._cross[:live, index], mask, None)
            x = layer.feed_forward(layer.cross.finish(x, mixed))
        self.steps += 1
        return x

    def retire(self, row: int, source_length: int) -> tuple[Tensor, Tensor, Tensor]:
        """A finished sentence's `entry`, `own` and `cross`. The last live sentence moves into its row."""
        first = self._first_changed
        states = (
            self._entry[row, : self.steps].to(self._entry_dtype, copy=True),
            self._own[row, first + 1 :, :, : self.steps].movedim(2, 0).clone(),
            self._cross[row, first:, :, :source_length].movedim(2, 0).clone(),
        )
        self.live -= 1
        if row != self.live:
            for buffer in (self._entry, self._own, self._cross, self._mask):
                buffer[row] = buffer[self.live]
        return states

    def _attend(self, block: Attention, x: Tensor, cache: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
        q, k, v = (by_head(part, block.heads) for part in (block.query(x)[:, None], cache[:, 0], cache[:, 1]))
        return attention(q, k, v, mask, scale=block.scale, bias=bias, backend=self._backend).flatten(1)


def translate(
    decoder: Decoder, output: OutputLayer, rules: Rules, sources: Sequence[Sequence[int]]
) -> Iterator[tuple[int, Trace]]:
    """Each sentence's index and trace, as it finishes."""
    tokens: list[list[int]] = [[] for _ in sources]
    bans: list[list[list[int]]] = [[] for _ in sources]
    live = list(range(len(sources)))  # the sentence in each of the decoder's rows
    while live:
        forced = rules.forced(decoder.steps)
        states = decoder.step([tokens[index][-1] if tokens[index] else rules.start for index in live])
        banned = [rules.banned(sources[index], tokens[index]) for index in live]
        winners = output.winners(states, banned) if forced is None else [forced] * len(live)
        for row in reversed(range(len(live))):  # backwards, so that a row which moves has been dealt with
            index = live[row]
            tokens[index].append(winners[row])
            bans[index].append(banned[row])
            if winners[row] in rules.ends or decoder.steps == rules.max_new_tokens:
                kept = decoder.retire(row, len(sources[index]))
                live[row] = live[-1]
                live.pop()
                yield index, Trace(sources[index], tokens[index], bans[index], *kept)
