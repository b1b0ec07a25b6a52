"""The teacher's forward pass with the target forced, on a batch of pairs whose tokens are packed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from attnkern._studies.seq2seq.network import Attention, FeedForward
from attnkern._studies.seq2seq.packing import Packing, by_head
from attnkern._studies.transfer import upload
from attnkern.attribution._teacher import Teacher
from attnkern.attribution._tokens import Pair
from attnkern.functional import attention, attention_weights

_MOST_LOGITS = 2**23


class Attended(NamedTuple):
    """What an attention block computed. P counts the batch's tokens on the side of the queries."""

    parts: Attention
    crosses: bool
    entry: Tensor  # [P, width]
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, H, S, D]
    value: Tensor  # [B, H, S, D]
    options: dict[str, Any]
    mixed: Tensor  # [P, H * D]
    total: Tensor  # [P, width]: with the residual, and before the norm of a post-norm model

    def weights(self) -> Tensor:
        return attention_weights(self.query, self.key, **self.options)


class Fed(NamedTuple):
    """Likewise for a feed-forward block."""

    parts: FeedForward
    entry: Tensor
    inner: list[Tensor]  # each [P, units], before the activation
    hidden: Tensor  # after it
    total: Tensor


class Trace(NamedTuple):
    """The latest pass through a stack."""

    input: Tensor  # the source's embeddings, or the encoder's output
    blocks: list[Attended | Fed]  # empty unless the input takes a gradient
    last: Tensor  # before the stack's final norm


class Batch:
    encoded: Trace
    decoded: Trace

    def __init__(self, teacher: Teacher, pairs: Sequence[Pair], backend: str) -> None:
        self.teacher, self.network, self.pairs, self.backend = teacher, teacher.network, pairs, backend
        self.source_lengths = [len(pair.source) for pair in pairs]
        self.target_lengths = [len(pair.target) for pair in pairs]
        self.sources = Packing.of_lengths(self.source_lengths, teacher.device)
        self.targets = Packing.of_lengths(self.target_lengths, teacher.device)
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
        blocks: list[Attended | Fed] = []
        for layer in stack.layers:
            x = self._attend(layer.own, x, packing, blocks, attn_mask=self.mask, bias=bias)
            x = _feed(layer.feed_forward, x, blocks)
            if not words.requires_grad:
                blocks.clear()
        self.encoded = Trace(words, blocks, x)
        return stack.final(x)

    def decode(self, memory: Tensor, visit: Callable[[Attended, Fed], None] | None = None) -> Tensor:
        """What the output layer reads, `[P, width]`. `visit` sees the last two blocks of each layer."""
        stack, packing = self.network.decoder, self.targets
        shifted = self._flat([[self.teacher.rules.start, *pair.target[:-1]] for pair in self.pairs])
        ids = packing.pad(shifted[:, None])[..., 0]
        x = packing.pack(stack.embed(ids, 0))
        bias = stack.bias(0, ids.shape[1])
        blocks: list[Any] = []
        for layer in stack.layers:
            assert layer.cross is not None
            # No mask is needed, as a target's padding comes after all of its tokens.
            x = self._attend(layer.own, x, packing, blocks, is_causal=True, bias=bias)
            x = self._attend(layer.cross, x, packing, blocks, memory, attn_mask=self.mask)
            x = _feed(layer.feed_forward, x, blocks)
            if visit is not None:
                visit(*blocks[-2:])
            if not memory.requires_grad:
                blocks.clear()
        self.decoded = Trace(memory, blocks, x)
        return stack.final(x)

    def logits(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """In parts of bounded size: the logits `[p, vocabulary]`, and the target tokens `[p, 1]`."""
        weight, bias = self.network.output_weight, self.network.output_bias
        size = max(1, _MOST_LOGITS // len(weight))
        wanted = self._flat([pair.target for pair in self.pairs])[:, None]
        return zip((F.linear(x, weight, bias) for x in states.split(size)), wanted.split(size), strict=True)

    def _attend(
        self,
        parts: Attention,
        x: Tensor,
        packing: Packing,
        blocks: list[Attended | Fed],
        memory: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        normed = parts.before(x)
        keys, key_packing = (normed, packing) if memory is None else (memory, self.sources)
        q = by_head(packing.pad(parts.query(normed)), parts.heads)
        k, v = (by_head(key_packing.pad(part(keys)), parts.heads) for part in (parts.key, parts.value))
        options |= {"scale": parts.scale, "backend": self.backend}
        mixed = packing.pack(attention(q, k, v, **options))
        total = x + parts.output(mixed)
        blocks.append(Attended(parts, memory is not None, x, q, k, v, options, mixed, total))
        return parts.after(total)

    def _flat(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        return upload([token for sequence in sequences for token in sequence], self.teacher.device)


def _feed(parts: FeedForward, x: Tensor, blocks: list[Attended | Fed]) -> Tensor:
    inner = parts.widen(x)
    hidden = parts.activate(inner)
    total = x + parts.output(hidden)
    blocks.append(Fed(parts, x, inner, hidden, total))
    return parts.after(total)
