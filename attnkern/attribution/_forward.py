"""The teacher's forward pass with the target forced, on a batch of pairs whose tokens are packed."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern.attribution._teacher import Teacher
from attnkern.attribution._tokens import Pair
from attnkern.functional import attention
from attnkern.hf._network import Attention, Layer
from attnkern.hf._packing import Packing, by_head, length_mask

_MOST_LOGITS = 2**23


class Crossing(NamedTuple):
    """One decoder layer as its cross-attention saw it. P counts the batch's target tokens."""

    layer: Layer
    entry: Tensor  # [P, width]
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, H, S, D]
    value: Tensor  # [B, H, S, D]
    mixed: Tensor  # [P, H * D]
    exit: Tensor  # [P, width]: the layer's output


class Batch:
    def __init__(self, teacher: Teacher, pairs: Sequence[Pair], backend: str) -> None:
        self.teacher, self.network, self.pairs, self.backend = teacher, teacher.network, pairs, backend
        self.source_lengths = [len(pair.source) for pair in pairs]
        self.target_lengths = [len(pair.target) for pair in pairs]
        self.sources = Packing(length_mask(self.source_lengths, teacher.device))
        self.targets = Packing(length_mask(self.target_lengths, teacher.device))
        self.mask = self.sources.mask[:, None, None]
        self._source_ids = self._flat([pair.source for pair in pairs])

    def words(self) -> Tensor:
        """The sources' token embeddings `[N, width]`, which the gradients are taken at."""
        return self.network.encoder.words(self._source_ids)

    def baseline(self) -> Tensor:
        return self.network.encoder.words(self._flat([self.teacher.baseline(pair.source) for pair in self.pairs]))

    def encode(self, words: Tensor) -> Tensor:
        """The encoder's output `[N, width]`."""
        stack, packing = self.network.encoder, self.sources
        ids = packing.pad(self._source_ids[:, None])[..., 0]
        x = packing.pack(stack.place(packing.pad(words), ids, 0))
        bias = stack.bias(0, ids.shape[1])
        for layer in stack.layers:
            x = layer.feed_forward(self._attend_to_self(layer.own, x, packing, self.mask, bias))
        return stack.final(x)

    def decode(self, memory: Tensor, visit: Callable[[Crossing], None] | None = None) -> Tensor:
        """What the output layer reads, `[P, width]`."""
        stack, packing = self.network.decoder, self.targets
        shifted = self._flat([[self.teacher.rules.start, *pair.target[:-1]] for pair in self.pairs])
        ids = packing.pad(shifted[:, None])[..., 0]
        x = packing.pack(stack.embed(ids, 0))
        bias = stack.bias(0, ids.shape[1])
        for layer in stack.layers:
            cross = layer.cross
            assert cross is not None
            entry = self._attend_to_self(layer.own, x, packing, None, bias)
            q = by_head(packing.pad(cross.query(cross.before(entry))), cross.heads)
            k, v = (by_head(self.sources.pad(part(memory)), cross.heads) for part in (cross.key, cross.value))
            mixed = packing.pack(attention(q, k, v, self.mask, scale=cross.scale, backend=self.backend))
            x = layer.feed_forward(cross.finish(entry, mixed))
            if visit is not None:
                visit(Crossing(layer, entry, q, k, v, mixed, x))
        return stack.final(x)

    def logits(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """In parts of bounded size: the logits `[p, vocabulary]`, and the target tokens `[p, 1]`."""
        weight, bias = self.network.output_weight, self.network.output_bias
        size = max(1, _MOST_LOGITS // len(weight))
        wanted = self._flat([pair.target for pair in self.pairs])[:, None]
        return zip((F.linear(x, weight, bias) for x in states.split(size)), wanted.split(size), strict=True)

    def _attend_to_self(
        self, block: Attention, x: Tensor, packing: Packing, mask: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """Causal where there is no mask: a target's padding comes after all of its tokens."""
        normed = block.before(x)
        q, k, v = (by_head(packing.pad(part(normed)), block.heads) for part in (block.query, block.key, block.value))
        mixed = attention(q, k, v, mask, is_causal=mask is None, scale=block.scale, bias=bias, backend=self.backend)
        return block.finish(x, packing.pack(mixed))

    def _flat(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor([token for sequence in sequences for token in sequence], device=self.teacher.device)
