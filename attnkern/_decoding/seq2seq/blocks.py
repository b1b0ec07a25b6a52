"""The blocks of a Transformer on packed tokens, and the encoder. Attribution keeps what each block computed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnkern._decoding.packing import Packing, by_head
from attnkern._decoding.seq2seq.network import Attention, FeedForward, Stack
from attnkern.functional import attention, attention_weights


class AttentionPass(NamedTuple):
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


class FeedForwardPass(NamedTuple):
    """Likewise for a feed-forward block."""

    parts: FeedForward
    entry: Tensor
    inner: list[Tensor]  # each [P, units], before the activation
    hidden: Tensor  # after it
    total: Tensor


class StackPass(NamedTuple):
    """Likewise for the encoder or the decoder."""

    input: Tensor  # the source's embeddings, or the encoder's output
    blocks: Sequence[AttentionPass | FeedForwardPass]  # empty unless the input takes a gradient
    last: Tensor  # before the stack's final norm


def attend(
    parts: Attention, x: Tensor, packing: Packing, memory: tuple[Tensor, Packing] | None = None, **options: Any
) -> tuple[Tensor, AttentionPass]:
    """Self-attention, or cross-attention to `memory`. `options` go to `attention`."""
    normed = parts.before(x)
    keys, key_packing = memory or (normed, packing)
    q = by_head(packing.pad(parts.query(normed)), parts.heads)
    k, v = (by_head(key_packing.pad(part(keys)), parts.heads) for part in (parts.key, parts.value))
    options["scale"] = parts.scale
    mixed = packing.pack(attention(q, k, v, **options))
    total = x + parts.output(mixed)
    return parts.after(total), AttentionPass(parts, memory is not None, x, q, k, v, options, mixed, total)


def feed_forward(parts: FeedForward, x: Tensor) -> tuple[Tensor, FeedForwardPass]:
    inner = parts.widen(x)
    hidden = parts.activate(inner)
    total = x + parts.output(hidden)
    return parts.after(total), FeedForwardPass(parts, x, inner, hidden, total)


def encode(stack: Stack, ids: Tensor, words: Tensor, packing: Packing, backend: str) -> StackPass:
    """From the sources' packed ids `[N]` and their token embeddings `[N, width]`."""
    padded = packing.pad(ids[:, None])[..., 0]
    x = packing.pack(stack.place(packing.pad(words), padded, 0))
    options = {"attn_mask": packing.mask[:, None, None], "bias": stack.bias(0, padded.shape[1]), "backend": backend}
    blocks: list[AttentionPass | FeedForwardPass] = []
    for layer in stack.layers:
        x, self_attn = attend(layer.self_attn, x, packing, None, **options)
        x, mlp = feed_forward(layer.feed_forward, x)
        if words.requires_grad:
            blocks += [self_attn, mlp]
    return StackPass(words, blocks, x)
