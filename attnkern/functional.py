"""The public calls. docs/api.md gives their exact meaning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from attnkern._core.checks import Kind as _Kind
from attnkern._core.checks import Window as _Window
from attnkern._core.checks import check
from attnkern._core.interventions import Compose, GroupMap
from attnkern._core.stats import AttentionStats, check_names, check_read
from attnkern.backends import repeat as _repeat
from attnkern.backends.dispatch import run, run_partial, run_read
from attnkern.backends.plan import repeats

__all__ = ["attention", "attention_stats", "attention_weights", "counterfactuals"]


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
    window: _Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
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
        mask_threshold: by default -1e4 is a mask, and a position bias such as ALiBi is not, however low it falls.
            With `-math.inf` no finite entry is a mask, as in SDPA.
        window: `(left, right)`: how many keys before and after its diagonal a query may see. `None` is no limit.
        softcap: `c`, to turn each `x = scale · q·k` into `c · tanh(x / c)`.
        sinks: `[H]`: one more logit in each head's softmax, which has no value.

    Returns:
        `[B, H, T, Dv]`.
    """
    _require_value(value)
    settings = (
        dropout_p, is_causal, scale, enable_gqa, causal_align, mask_threshold,
        compose, (counterfactual,), backend, window, softcap, sinks,
    )  # fmt: skip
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
    window: _Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """One output of `attention` for each entry of `kinds`, in order, from shared scores.

    An entry is a name, a `Counterfactual`, or `None` for plain attention. Dropout drops the same positions in all.
    """
    _require_value(value)
    if isinstance(kinds, str) or not isinstance(kinds, Sequence):
        raise TypeError(f"kinds must be a list of names, Counterfactuals or None, not {kinds!r}")
    if len(kinds) == 0:
        raise ValueError("kinds is empty")
    settings = (
        dropout_p, is_causal, scale, enable_gqa, causal_align, mask_threshold,
        compose, kinds, backend, window, softcap, sinks,
    )  # fmt: skip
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
    window: _Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The weights `[B, H, T, S]` that `attention` applies to the values, before dropout."""
    settings = (
        0.0, is_causal, scale, enable_gqa, causal_align, mask_threshold,
        compose, (counterfactual,), backend, window, softcap, sinks,
    )  # fmt: skip
    return _attend((query, key, None, attn_mask, bias), compose, settings)[0]


def attention_stats(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    *,
    stats: Sequence[str],
    value: Tensor | None = None,
    groups: Tensor | None = None,
    num_groups: int | None = None,
    at: Tensor | None = None,
    top_k: int | None = None,
    query_groups: Tensor | None = None,
    num_query_groups: int | None = None,
    key_weights: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    counterfactual: _Kind = None,
    backend: str = "auto",
    mask_threshold: float | None = None,
    window: _Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> AttentionStats:
    """Statistics of the softmax, without storing it: after a map on the scores, and before any other change.

    Args:
        stats: any of `"lse"`, `"entropy"`, `"top_key"`, `"top_weight"`, `"top_keys"`, `"top_weights"`, `"mass"`,
            `"pooled"`, `"weight_at"` and `"received"`.
        value: if it is given, `output` is what `attention` returns.
        groups: for `mass` and `pooled`, each key's group: integer or bool `[B or 1, S]`.
        num_groups: the largest group plus 1 by default, which on a card takes a wait to find.
        at: for `weight_at`, each query's key: integers `[B or 1, T]`, with -1 for none.
        top_k: for `top_keys` and `top_weights`, how many, up to 32.
        query_groups: for `pooled`, each query's group: integer or bool `[B or 1, T]`.
        num_query_groups: as `num_groups`, for them.
        key_weights: `[B or 1, H or 1, S]`, 0 or more. It multiplies each weight before `top_keys`, `top_weights`,
            `mass` and `pooled` are taken.
    """
    inputs: tuple[Any, ...] = query, key, value, attn_mask, bias
    settings: tuple[Any, ...] = (
        dropout_p, is_causal, scale, enable_gqa, causal_align, mask_threshold,
        compose, (counterfactual,), backend, window, softcap, sinks,
    )  # fmt: skip
    map_ = compose.map if type(compose) is Compose else None
    of_map = (map_.table, map_.queries, map_.keys) if type(map_) is GroupMap else (map_, None, None)
    tensors, counts = (*inputs, *of_map, groups, at, query_groups, key_weights), (num_groups, num_query_groups)
    signature = None
    if not is_compiling():
        signature = _repeat.recognise(tensors, (*settings, stats, top_k, counts))
        if repeat := repeats.get(signature):
            try:
                return repeat(tensors)
            except _repeat.LabelOutOfRange:
                pass

    names = check_names(stats)
    call, backend, _, lead, partial = check(*inputs, *settings)
    wanted = check_read(call, names, groups, num_groups, at, top_k, query_groups, num_query_groups, key_weights)
    found, eager = run_read(call, partial, wanted, backend)
    named = dict(zip(AttentionStats._fields, found, strict=True))
    unasked = [name for name, x in named.items() if x is not None and name not in (*names, "output")]
    if signature is not None and eager is not None and lead is None:
        _repeat.remember_read(signature, tensors, call, wanted, eager, mask_threshold is None, counts, unasked)
    return AttentionStats(*(None if name in unasked else _led_by(lead, x) for name, x in named.items()))


def _led_by(lead: Sequence[int] | None, x: Any) -> Any:
    return x if lead is None or x is None else x.reshape(*lead, *x.shape[2:])


def _attend(inputs: tuple[Any, ...], compose: Compose | None, settings: tuple[Any, ...]) -> Sequence[Tensor]:
    """`inputs` and `settings` are the arguments of `check`. They are also what a repeated call is recognised by."""
    map_ = compose.map if type(compose) is Compose else None
    tensors = (*inputs, map_.table, map_.queries, map_.keys) if type(map_) is GroupMap else (*inputs, map_)
    signature = None
    if not is_compiling():
        signature = _repeat.recognise(tensors, settings)
        if repeat := repeats.get(signature):
            try:
                return repeat(tensors)
            except _repeat.LabelOutOfRange:
                pass

    call, backend, seeds, lead, partial = check(*inputs, *settings)
    outputs, eager = run(call, backend) if partial is None else (run_partial(call, partial, backend), None)
    if lead is not None:
        return [_led_by(lead, output) for output in outputs]
    if signature is not None and eager is not None:
        _repeat.remember(signature, tensors, call, seeds, eager, by_default=settings[5] is None)
    return outputs


def _require_value(value: object) -> None:
    if value is None:
        raise TypeError("value must be a tensor, not None; attention_weights() gives the weights alone")
