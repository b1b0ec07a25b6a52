"""The public calls. docs/api.md gives their exact meaning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from attnkern._core.checks import Kind as _Kind
from attnkern._core.checks import check
from attnkern._core.interventions import Compose
from attnkern.backends import repeat as _repeat
from attnkern.backends import steep
from attnkern.backends.dispatch import run
from attnkern.backends.plan import repeats

__all__ = ["attention", "attention_weights", "counterfactuals"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    counterfactual: _Kind = None,
    backend: str = "auto",
    mask_threshold: float | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with a map composed in or the weights swapped.

    Args:
        query: `[B, H, T, D]`, or any other rank that SDPA takes.
        key: `[B, Hk, S, D]`.
        value: `[B, Hk, S, Dv]`.
        attn_mask: broadcastable to `[B, H, T, S]`. `False`, or a float at or below `mask_threshold`, forbids a key;
            other floats are added to the scores. A row with no allowed key gives zeros.
        dropout_p: the chance that a weight is dropped. It follows torch's seed.
        is_causal: forbid later keys. May be combined with a mask.
        scale: multiplies `q·k`; `1 / sqrt(D)` by default.
        enable_gqa: let `Hk` be a divisor of `H`.
        causal_align: `"top_left"`, or `"bottom_right"` where the last query sees every key, as with a cache.
        bias: 4-D and broadcastable to `[B, H, T, S]`. It acts like a second float mask.
        compose: a map to combine with the scores or the weights.
        counterfactual: the name of a counterfactual, or a `Counterfactual` with its heads and seed.
        backend: `"auto"`, `"triton"`, `"cuda"`, `"cpu"` or `"reference"`.
        mask_threshold: -9,000 by default, so that -1e4 is a mask. With `-math.inf` no finite entry is, as in SDPA.

    Returns:
        `[B, H, T, Dv]`.
    """
    _require_value(value)
    settings = (
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        causal_align,
        mask_threshold,
        compose,
        (counterfactual,),
        backend,
    )
    return _attend((query, key, value, attn_mask, bias), compose, settings)[0]


def counterfactuals(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    kinds: Sequence[_Kind],
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    backend: str = "auto",
    mask_threshold: float | None = None,
) -> tuple[Tensor, ...]:
    """One output of `attention` for each entry of `kinds`, in order, from shared scores.

    An entry is a name, a `Counterfactual`, or `None` for plain attention. Dropout drops the same positions in all.
    """
    _require_value(value)
    if isinstance(kinds, str) or not isinstance(kinds, Sequence):
        raise TypeError(f"kinds must be a list of names, Counterfactuals or None, not {kinds!r}")
    if len(kinds) == 0:
        raise ValueError("kinds is empty")
    settings = (dropout_p, is_causal, scale, enable_gqa, causal_align, mask_threshold, compose, kinds, backend)
    return tuple(_attend((query, key, value, attn_mask, bias), compose, settings))


def attention_weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    counterfactual: _Kind = None,
    backend: str = "auto",
    mask_threshold: float | None = None,
) -> Tensor:
    """The weights `[B, H, T, S]` that `attention` applies to the values, before dropout."""
    settings = (0.0, is_causal, scale, enable_gqa, causal_align, mask_threshold, compose, (counterfactual,), backend)
    return _attend((query, key, None, attn_mask, bias), compose, settings)[0]


def _attend(inputs: tuple[Any, ...], compose: Compose | None, settings: tuple[Any, ...]) -> Sequence[Tensor]:
    """`inputs` and `settings` are the arguments of `check`. They are also what a repeated call is recognised by."""
    tensors = (*inputs, compose.map if type(compose) is Compose else None)
    key = None
    if not is_compiling():
        key = _repeat.recognise(tensors, settings)
        if repeat := repeats.get(key):
            return repeat(tensors)

    call, backend, seeds, lead = check(*inputs, *settings)
    watched = steep.warn_of_a_steep_term(call)
    outputs, eager = run(call, backend)
    if lead is not None:
        return [output.reshape(*lead, *output.shape[2:]) for output in outputs]
    if key is not None and eager is not None and not watched:
        _repeat.remember(key, tensors, call, seeds, eager)
    return outputs


def _require_value(value: object) -> None:
    if value is None:
        raise TypeError("value must be a tensor, not None; attention_weights() gives the weights alone")
