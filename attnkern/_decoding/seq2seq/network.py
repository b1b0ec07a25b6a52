"""An encoder-decoder Transformer as a list of parts, so that a study can run them in its own order.

The parts are the Hugging Face model's own modules. Nothing is copied, and nothing in the model is changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from attnkern._core.errors import InputError
from attnkern._decoding.products import faster
from attnkern._decoding.twins import is_altered

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Attention:
    """An attention block without the attention. Its parts act on the last axis alone."""

    before: Step  # the norm of a pre-norm model
    query: Step
    key: Step
    value: Step
    output: Step
    after: Step  # the norm of a post-norm model
    heads: int
    scale: float

    def finish(self, residual: Tensor, mixed: Tensor) -> Tensor:
        return self.after(residual + self.output(mixed))


@dataclass(frozen=True)
class FeedForward:
    """A feed-forward block with its norm and residual."""

    before: Step
    inputs: tuple[Step, ...]  # a second one is the linear half of a gate
    activation: Step
    output: Step
    after: Step

    def __call__(self, x: Tensor) -> Tensor:
        return self.after(x + self.output(self.activate(self.widen(x))))

    def widen(self, x: Tensor) -> list[Tensor]:
        normed = self.before(x)
        return [part(normed) for part in self.inputs]

    def activate(self, inner: Sequence[Tensor]) -> Tensor:
        hidden = self.activation(inner[0])
        if len(inner) == 2:
            hidden = hidden * inner[1]
        weight = getattr(self.output, "weight", None)  # a 16-bit T5 keeps this one in float32
        return hidden.to(weight.dtype) if isinstance(weight, Tensor) and weight.is_floating_point() else hidden


@dataclass(frozen=True)
class Layer:
    self_attn: Attention
    cross: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True)
class Stack:
    words: Step  # ids [B, T] to their scaled embeddings [B, T, width]
    place: Callable[[Tensor, Tensor, int], Tensor]  # adds positions, given those, the ids and the position of the first
    bias: Callable[[int, int], Tensor | None]  # [1, H, count, first + count], for `count` queries from `first` on
    layers: list[Layer]
    final: Step

    def embed(self, ids: Tensor, first: int) -> Tensor:
        return self.place(self.words(ids), ids, first)


@dataclass(frozen=True)
class Network:
    encoder: Stack
    decoder: Stack
    output_weight: Tensor  # [vocabulary, width]
    output_bias: Tensor | None  # [vocabulary]
    positions: int | None  # the longest sequence that it can embed


def check_family(config: Any) -> None:
    if config.model_type not in _FAMILIES:
        raise InputError(
            f"this is a {config.model_type!r} model. attnkern needs an encoder-decoder that generates text: "
            "Marian, T5, mT5, BART, mBART, M2M100 or NLLB."
        )


def take_apart(model: Any) -> Network:
    check_family(model.config)
    if not (hasattr(model, "lm_head") and model.config.is_encoder_decoder):
        raise InputError(f"a {type(model).__name__} cannot translate. Load the model with AutoModelForSeq2SeqLM.")
    return _FAMILIES[model.config.model_type](model)


def same(x: Tensor) -> Tensor:
    return x


def with_faster_products(network: Network) -> Network:
    """The same network, with `products.linear` in place of each linear layer that is nothing more."""

    def attention(block: Attention) -> Attention:
        query, key, value, output = map(faster, (block.query, block.key, block.value, block.output))
        return replace(block, query=query, key=key, value=value, output=output)

    def layer(parts: Layer) -> Layer:
        feed = parts.feed_forward
        feed = replace(feed, inputs=tuple(map(faster, feed.inputs)), output=faster(feed.output))
        return Layer(attention(parts.self_attn), parts.cross and attention(parts.cross), feed)

    encoder, decoder = (replace(x, layers=list(map(layer, x.layers))) for x in (network.encoder, network.decoder))
    return replace(network, encoder=encoder, decoder=decoder)


def _output_layer(head: Any) -> tuple[Tensor, Tensor | None]:
    """Its weight and bias. Those of an adapted or quantised layer are read from what it makes of unit vectors."""
    if type(head) is nn.Linear and type(head.weight) is nn.Parameter:
        return head.weight, head.bias
    width, like = head.in_features, next(x for x in head.parameters() if x.is_floating_point())
    with torch.no_grad():
        outputs = head(torch.eye(width + 1, width, dtype=like.dtype, device=like.device))  # the last row is zeros
    return (outputs[:-1] - outputs[-1]).T.contiguous(), outputs[-1] if outputs[-1].any() else None


def _t5_feed_forward(block: Any) -> FeedForward:
    dense: Any = getattr(block, "DenseReluDense", None)
    if any(not type(part).__module__.startswith("transformers.") or is_altered(part) for part in (block, dense)):
        return FeedForward(same, (same,), same, lambda x: block(x) - x, same)  # its parts may not be all of it
    inputs = (dense.wi,) if hasattr(dense, "wi") else (dense.wi_0, dense.wi_1)
    return FeedForward(block.layer_norm, inputs, dense.act, dense.wo, same)


def _t5(model: Any) -> Network:
    def attention(norm: nn.Module, parts: Any) -> Attention:
        return Attention(norm, parts.q, parts.k, parts.v, parts.o, same, parts.n_heads, 1.0)

    def layer(parts: Any) -> Layer:
        cross = attention(parts[1].layer_norm, parts[1].EncDecAttention) if len(parts) == 3 else None
        return Layer(attention(parts[0].layer_norm, parts[0].SelfAttention), cross, _t5_feed_forward(parts[-1]))

    def stack(parts: Any, gain: float) -> Stack:
        relative = parts.block[0].layer[0].SelfAttention
        return Stack(
            words=parts.embed_tokens,
            place=lambda words, ids, first: words,
            bias=lambda first, count: relative.compute_bias(count, first + count, past_seen_tokens=first).contiguous(),
            layers=[layer(block.layer) for block in parts.block],
            final=lambda x: parts.final_layer_norm(x) * gain,
        )

    config = model.config
    gain = config.d_model**-0.5 if config.model_type == "t5" and config.scale_decoder_outputs else 1.0
    return Network(stack(model.encoder, 1.0), stack(model.decoder, gain), *_output_layer(model.lm_head), None)


def _bart(model: Any) -> Network:
    """BART and its descendants, which differ in where they normalise and how they embed."""
    family = model.config.model_type

    def around(norm: Step) -> tuple[Step, Step]:
        return (norm, same) if family in ("mbart", "m2m_100") else (same, norm)

    def attention(norm: nn.Module, parts: Any) -> Attention:
        before, after = around(norm)
        projections = parts.q_proj, parts.k_proj, parts.v_proj, parts.out_proj
        return Attention(before, *projections, after, parts.num_heads, parts.scaling)

    def layer(parts: Any) -> Layer:
        before, after = around(parts.final_layer_norm)
        return Layer(
            attention(parts.self_attn_layer_norm, parts.self_attn),
            attention(parts.encoder_attn_layer_norm, parts.encoder_attn) if hasattr(parts, "encoder_attn") else None,
            FeedForward(before, (parts.fc1,), parts.activation_fn, parts.fc2, after),
        )

    def stack(parts: Any) -> Stack:
        def scaled(ids: Tensor) -> Tensor:
            words = parts.embed_tokens(ids)
            return words * parts.embed_scale if family == "marian" else words  # the others scale inside embed_tokens

        def place(words: Tensor, ids: Tensor, first: int) -> Tensor:
            if family == "marian":
                return words + parts.embed_positions(ids.shape, first)
            if family == "m2m_100":
                return words + parts.embed_positions(ids, words, first)
            return parts.layernorm_embedding(words + parts.embed_positions(ids, first))

        layers = [layer(block) for block in parts.layers]
        return Stack(scaled, place, lambda first, count: None, layers, getattr(parts, "layer_norm", same))

    weight, bias = _output_layer(model.lm_head)
    if (final := getattr(model, "final_logits_bias", None)) is not None and final.any():
        bias = final[0] if bias is None else bias + final[0]
    return Network(
        stack(model.model.encoder),
        stack(model.model.decoder),
        weight,
        bias,
        model.config.max_position_embeddings,
    )


_FAMILIES = {"t5": _t5, "mt5": _t5, "marian": _bart, "bart": _bart, "mbart": _bart, "m2m_100": _bart}
