"""The original pass: greedy translation, keeping the states that the counterfactuals start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from attnkern._decoding.output import TokenChooser
from attnkern._decoding.packing import Packing, by_head
from attnkern._decoding.rules import Bans, Rules
from attnkern._decoding.seq2seq.blocks import encode
from attnkern._decoding.seq2seq.network import Attention, Network
from attnkern._decoding.transfer import upload
from attnkern.functional import attention

_FIRST_CAPACITY = 32

States = TypeVar("States", covariant=True)


@dataclass(frozen=True)
class Trace(Generic[States]):
    """One translation. Each list has an entry for each of its tokens."""

    source: Sequence[int]
    tokens: list[int]
    chosen: list[int]  # by the model. It differs from `tokens` only where a reference is forced.
    logprobs: list[float]  # of `tokens`
    banned: list[list[int]]
    states: States


class Stepper(Protocol[States]):
    """A decoder whose unfinished sentences are its first rows."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """What the output layer takes, given each unfinished sentence's latest token."""

    def retire(self, row: int, source_length: int) -> States:
        """What is kept of a finished sentence. The last unfinished one moves into its row."""


class DecoderCache(NamedTuple):
    """Of T tokens from a source of S. It covers the first changed layer and those above."""

    entries: list[Tensor]  # for each layer, [T, width]: what enters its cross-attention block
    self_attn: Tensor  # [T, layers above the first changed, 2, inner]: self-attention's keys and values
    cross: Tensor  # [S, layers, 2, inner]


class Decoder:
    """Cached decoding. The unfinished sentences fill the first `live` rows of every buffer."""

    def __init__(self, network: Network, sources: Sequence[Sequence[int]], first_changed: int, backend: str) -> None:
        self._stack = network.decoder
        self._first_changed = first_changed
        self._backend = backend
        self.live = len(sources)
        self.steps = 0

        packing = Packing.of_lengths([len(source) for source in sources], network.output_weight.device)
        ids, encoder = upload([token for source in sources for token in source], packing.mask.device), network.encoder
        memory = encoder.final(encode(encoder, ids, encoder.words(ids), packing, backend).last)
        self._mask = packing.mask
        blocks = [layer.cross for layer in self._stack.layers if layer.cross is not None]
        inner = blocks[0].key(memory[:1]).shape[1]
        self._cross = memory.new_zeros(self.live, len(blocks), 2, self._mask.shape[1], inner)
        for index, block in enumerate(blocks):
            packing.pad(block.key(memory), into=self._cross[:, index, 0])
            packing.pad(block.value(memory), into=self._cross[:, index, 1])
        self._self_attn = memory.new_empty(self.live, len(blocks), 2, _FIRST_CAPACITY, inner)
        # At least float32, because T5 in float16 keeps its residual stream in that.
        wide = torch.promote_types(memory.dtype, torch.float32)
        kept = len(blocks) - first_changed
        self._entry = memory.new_empty(self.live, kept, _FIRST_CAPACITY, memory.shape[1], dtype=wide)
        self._entry_dtypes = [wide] * kept

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The last layer's output `[live, width]`, given each sentence's latest token."""
        live, now = self.live, self.steps
        if now == self._entry.shape[2]:
            self._self_attn, self._entry = (torch.cat([x[:live], x[:live]], -2) for x in (self._self_attn, self._entry))
        x = self._stack.embed(upload(tokens, self._mask.device)[:, None], now)[:, 0]
        bias = self._stack.bias(now, 1)
        for index, layer in enumerate(self._stack.layers):
            assert layer.cross is not None
            cache = self._self_attn[:live, index, :, : now + 1]
            normed = layer.self_attn.before(x)
            cache[:, 0, now] = layer.self_attn.key(normed)
            cache[:, 1, now] = layer.self_attn.value(normed)
            x = layer.self_attn.finish(x, self._attend(layer.self_attn, normed, cache, None, bias))
            if (place := index - self._first_changed) >= 0:
                self._entry[:live, place, now], self._entry_dtypes[place] = x, x.dtype
            mask = self._mask[:live, None, None]
            mixed = self._attend(layer.cross, layer.cross.before(x), self._cross[:live, index], mask, None)
            x = layer.feed_forward(layer.cross.finish(x, mixed))
        self.steps += 1
        return x

    def retire(self, row: int, source_length: int) -> DecoderCache:
        first, entries = self._first_changed, self._entry[row, :, : self.steps]
        states = DecoderCache(
            [entry.to(dtype, copy=True) for entry, dtype in zip(entries, self._entry_dtypes, strict=True)],
            self._self_attn[row, first + 1 :, :, : self.steps].movedim(2, 0).clone(),
            self._cross[row, first:, :, :source_length].movedim(2, 0).clone(),
        )
        self.live -= 1
        if row != self.live:
            for buffer in (self._entry, self._self_attn, self._cross, self._mask):
                buffer[row] = buffer[self.live]
        return states

    def _attend(self, block: Attention, x: Tensor, cache: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
        q, k, v = (by_head(part, block.heads) for part in (block.query(x)[:, None], cache[:, 0], cache[:, 1]))
        return attention(q, k, v, mask, scale=block.scale, bias=bias, backend=self._backend).flatten(1)


def translate(
    decoder: Stepper[States],
    output: TokenChooser,
    rules: Rules,
    sources: Sequence[Sequence[int]],
    references: Sequence[Sequence[int]] | None = None,
) -> Iterator[tuple[int, Trace[States]]]:
    """Each sentence's index and trace, as it finishes. A reference is followed in place of the model's choices."""
    tokens: list[list[int]] = [[] for _ in sources]
    chosen: list[list[int]] = [[] for _ in sources]
    logprobs: list[list[float]] = [[] for _ in sources]
    bans: list[list[list[int]]] = [[] for _ in sources]
    banning = [Bans(rules, source, output.vocabulary) for source in sources]
    live = list(range(len(sources)))  # the sentence in each of the decoder's rows
    for step in range(rules.max_new_tokens):
        states = decoder.step([tokens[index][-1] if step else rules.start for index in live])
        banned = [banning[index].after(tokens[index]) for index in live]
        if (forced := rules.forced(step)) is None:
            given = None if references is None else [references[index][step] for index in live]
            winners, scores = output.choose(states, banned, given)
        else:
            given, winners, scores = None, [forced] * len(live), [0.0] * len(live)
        for row in reversed(range(len(live))):  # backwards, so that a row which moves has been dealt with
            index = live[row]
            tokens[index].append((given or winners)[row])
            chosen[index].append(winners[row])
            logprobs[index].append(scores[row])
            bans[index].append(banned[row])
            ended = rules.has_ended(tokens[index]) if references is None else step + 1 == len(references[index])
            if ended or step + 1 == rules.max_new_tokens:
                kept = decoder.retire(row, len(sources[index]))
                live[row] = live[-1]
                live.pop()
                yield index, Trace(sources[index], tokens[index], chosen[index], logprobs[index], bans[index], kept)
        if not live:
            return
