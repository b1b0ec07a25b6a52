"""`torch.nn.MultiheadAttention` on the fused kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnkern._core.checks import Window
from attnkern._core.interventions import Compose, Counterfactual
from attnkern._core.stats import AttentionStats
from attnkern.functional import attention, attention_stats, attention_weights
from attnkern.nn._masks import additive, allowed_keys, check_mask


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its constructor, state dict and masks, plus the keywords that edit it.

    Unlike in torch's, a query with no allowed key attends to nothing instead of giving NaN, a float mask entry at or
    below -9,000 forbids its key, the returned weights are those before dropout, `is_causal=True` needs no `attn_mask`,
    and `torch.jit.script` is not supported. Torch's encoder layer never bypasses it.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        )
        self.block_fast_path()

    def block_fast_path(self) -> None:
        """In eval mode, torch's encoder layer reads its attention's weights and calls it only if it has a hook."""
        self.register_forward_pre_hook(_do_nothing)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        compose: Compose | None = None,
        counterfactual: str | Counterfactual | None = None,
        window: Window = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `need_weights`, the weights. Asking for them costs a second pass and `[B, H, T, S]`.

        Args:
            query: `[T, B, E]`, `[B, T, E]` if `batch_first`, or `[T, E]`. `key` and `value` are laid out alike.
            key_padding_mask: `[B, S]`. `True` forbids a key, as in torch's module; floats are added to the scores.
            attn_mask: `[T, S]` or `[B * H, T, S]`, with the same meaning.
            is_causal: a promise that `attn_mask`, if given, is the causal mask.
            compose: its map is batch first whatever `batch_first` says, and has a column for each key that
                `add_bias_kv` and `add_zero_attn` append.
            counterfactual: on its heads and rows, it takes the place of what an enclosing `attnkern.intervene` asks.
            window: as in `attnkern.attention`, and so are `softcap` and `sinks`.
        """
        lengths = None
        if query.is_nested or key.is_nested or value.is_nested:
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError("nested tensors carry their own lengths, and take no mask")
            layout = query.layout
            query, key, value, key_padding_mask, lengths = self._from_nested(query, key, value)
        batched = query.dim() == 3
        q, k, v, mask, options = self._operands(
            query, key, value, key_padding_mask, attn_mask, is_causal, need_weights, window
        )
        options |= {"attn_mask": mask, "softcap": softcap, "sinks": sinks}
        dropout_p = self.dropout if self.training else 0.0
        blocks, found = getattr(self, "_attnkern_blocks", None), None  # set by attnkern.intervene and attnkern.record
        if blocks is not None:
            kind = ("self" if query is key else "cross") + (" nested" if lengths is not None else "")
            found = blocks.attend_in_module(
                self, (q, k, v, options), (compose, counterfactual), dropout_p, need_weights, kind
            )
        if found is None:
            options |= {"compose": compose, "counterfactual": counterfactual}
            found = (
                attention(q, k, v, dropout_p=dropout_p, **options),
                attention_weights(q, k, **options) if need_weights else None,
            )
        mixed, weights = found

        mixed = mixed.transpose(1, 2) if self.batch_first or not batched else mixed.permute(2, 0, 1, 3)
        output = F.linear(mixed.flatten(2), self.out_proj.weight, self.out_proj.bias)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if lengths is not None:
            rows = [sentence[:length] for sentence, length in zip(output, lengths, strict=True)]
            return torch.nested.as_nested_tensor(rows, layout=layout), weights
        if batched:
            return output, weights
        return output[0], None if weights is None else weights[0]

    def attention_stats(
        self,
        query: Tensor,
        key: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        window: Window = None,
        **options: Any,
    ) -> AttentionStats:
        """`attnkern.attention_stats` with these `options`, for `forward`'s inputs. The results are batch first."""
        value = key if self.kdim == self.vdim else key.new_zeros(*key.shape[:-1], self.vdim)
        q, k, _, mask, own = self._operands(query, key, value, key_padding_mask, attn_mask, is_causal, True, window)
        return attention_stats(q, k, mask, **own, **options)

    def _operands(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        need_weights: bool,
        window: Window,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]]:
        """The kernels' query, key, value and mask, and the keywords that say the rest of what is masked."""
        if window is not None and (self.bias_k is not None or self.add_zero_attn):
            raise ValueError("a window would forbid the keys that add_bias_kv and add_zero_attn append; use attn_mask")
        self._check_inputs(query, key, value)
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))

        if is_causal and attn_mask is None and (self.bias_k is not None or self.add_zero_attn):
            # The kernels' causal rule would also forbid the appended keys, which come last.
            attn_mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
            is_causal = False
        # Torch takes the promise only here. Elsewhere it reads the mask, which may then hold more, such as ALiBi.
        causal = is_causal and (attn_mask is None or (key_padding_mask is None and not need_weights))
        mask, bias = self._masks(key_padding_mask, attn_mask, causal, q, k, query.dim() == 3)
        k, v, mask, bias = self._append_keys(k, v, mask, bias)
        return q, k, v, mask, {"is_causal": causal, "bias": bias, "window": window}

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = 0 if self.batch_first else 1
        if query.dim() not in (2, 3) or key.dim() != query.dim() or value.dim() != query.dim():
            fault = "must all be 3-D, or all 2-D"
        elif (query.shape[-1], key.shape[-1], value.shape[-1]) != (self.embed_dim, self.kdim, self.vdim):
            fault = f"must be {self.embed_dim}, {self.kdim} and {self.vdim} wide"
        elif key.shape[:-1] != value.shape[:-1]:
            fault = "must have as many values as keys"
        elif query.dim() == 3 and query.shape[batch] != key.shape[batch]:
            fault = f"must have one batch size, on axis {batch} since batch_first={self.batch_first}"
        else:
            return
        found = ", ".join(f"{list(x.shape)}" for x in (query, key, value))
        raise ValueError(f"query, key and value {fault}; got {found}")

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Inputs that are one tensor share one matrix product."""
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if weight is not None and query is key and key is value:
            return F.linear(query, weight, bias).chunk(3, -1)
        if weight is not None and key is value:
            weights = weight.split([width, 2 * width])
            biases = (None, None) if bias is None else bias.split([width, 2 * width])
            return F.linear(query, weights[0], biases[0]), *F.linear(key, weights[1], biases[1]).chunk(2, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is None else weight.chunk(3)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        return tuple(F.linear(x, w, b) for x, w, b in zip((query, key, value), weights, biases, strict=True))

    def _split_heads(self, x: Tensor) -> Tensor:
        """A `[B, H, length, D]` view."""
        x = x.unflatten(-1, (self.num_heads, self.head_dim))
        if x.dim() == 3:
            return x.transpose(0, 1).unsqueeze(0)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)

    def _masks(
        self, padding: Tensor | None, pairs: Tensor | None, causal: bool, q: Tensor, k: Tensor, batched: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The kernels' `attn_mask` and `bias`. Keeping the two masks apart avoids a `[B, T, S]` sum of them."""
        batch, heads, rows, _ = q.shape
        keys = k.shape[2]
        if padding is not None:
            check_mask("key_padding_mask", padding, [(batch, keys) if batched else (keys,)])
            padding = allowed_keys(padding).view(batch, 1, 1, keys)
        if pairs is not None:
            check_mask("attn_mask", pairs, [(rows, keys), (batch * heads, rows, keys)])
        if pairs is None or causal:
            return padding, None
        pairs = pairs[None, None] if pairs.dim() == 2 else pairs.unflatten(0, (batch, heads))
        return (allowed_keys(pairs), None) if padding is None else (padding, additive(pairs, q.dtype))

    def _append_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Add the learned key and the zero key, which no mask forbids."""
        keys = k.shape[2]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, extra.to(x.dtype).view(1, self.num_heads, 1, -1).expand(x.shape[0], -1, -1, -1)], 2)
                for x, extra in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if added := k.shape[2] - keys:
            mask = None if mask is None else F.pad(mask, (0, added), value=mask.dtype == torch.bool)
            bias = None if bias is None else F.pad(bias, (0, added))
        return k, v, mask, bias

    def _from_nested(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
        """Padded query, key and value, the padding mask and the queries' lengths."""
        if not self.batch_first or not all(x.is_nested for x in inputs):
            raise ValueError("nested tensors need batch_first=True, and query, key and value must all be nested")
        lengths = [[len(sentence) for sentence in x.unbind()] for x in inputs]
        if lengths[1] != lengths[2]:
            raise ValueError(f"key and value must have the same lengths; got {lengths[1]} and {lengths[2]}")
        padded = {id(x): x for x in inputs}
        padded = {name: nn.utils.rnn.pad_sequence(list(x.unbind()), batch_first=True) for name, x in padded.items()}
        query, key, value = (padded[id(x)] for x in inputs)
        padding = torch.arange(key.shape[1]) >= torch.tensor(lengths[1])[:, None]
        return query, key, value, padding.to(key.device), lengths[0]


def _do_nothing(module: nn.Module, args: tuple[Any, ...]) -> None:
    return None
