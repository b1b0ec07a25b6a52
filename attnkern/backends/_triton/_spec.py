"""The compile-time half of a launch: which steps a kernel holds, and on what tiles."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import OPS, UNLIMITED, Call
from attnkern._core.kinds import TABLE, Kind
from attnkern._core.stats import Read
from attnkern._core.tf32 import allows_tf32
from attnkern.backends._triton import _device, _tiles
from attnkern.backends._triton._arguments import WORD, alignment, fixed_row, has_edits, is_far, reach, varies

FAST_GROUPS = 32  # a power of two, as the next is, so that one signature lies on one side
SPREADS_ABOVE = 128  # queries and keys; on fewer, a launch that spreads a table costs more than it gains
_LOADS_LIKE = {"selected": "shared", "spread": "aligned", "gathered": "strided"}  # a table, and a dense term


class Spec(NamedTuple):
    """Fields only: Triton's disk cache would not notice a change in the code of a property."""

    head_dim: int
    value_dim: int  # 0 when the outputs are the weights
    mask: str  # these three are "" when absent, and else a reach of `_terms.py`
    bias: str
    map: str
    grad: str  # the same for the gradient of the weights, when those are the outputs
    table: bool  # whether the map is a table between groups, whose reach `_groups.py` explains
    float_mask: bool
    late_scale: bool  # whether the scale commutes with all that changes the scores, and with their maximum
    edits: bool  # whether `Inputs.edits` is given
    softcap: str  # "", "fast", or "exact" where a result is float32
    causal: bool  # whether a row's keys end near its diagonal
    window: bool  # whether they start near it
    first_keys: bool
    key_mask: bool
    dropout: bool
    op: str
    on: str  # "scores", "weights", or "" without a map
    softmax: bool  # whether any head's weights have a derivative in the scores
    moves: str  # the reach of the derangement's table: "", "shared" or "strided"
    kind_gradient: bool  # these three describe the weights of a call with one kind
    drops_top: bool
    levels: bool  # they are `Stats.level`, but for one key
    sums_from_results: bool  # whether backward finds a row's `delta` without a pass over its tiles
    reading: bool  # whether this is a reading pass, or its backward pass. The next five say what that reads.
    entropy: bool
    top_weight: bool
    weight_at: bool
    groups: int  # how many masses a program holds
    many_groups: bool  # whether there are more than that
    packed: bool  # whether a tile holds all the query heads of a key head
    precision: str
    loops: int  # 2 if interior tiles have a loop of their own
    block_m: int  # a tile is `block_m` queries by `block_n` keys
    block_n: int
    key_chunk: int  # the columns of a query or key that one program holds
    value_chunk: int
    warps: int
    stages: int
    apart: bool
    merges: bool  # whether one load serves a tile and its transpose. Before Hopper, that load would be waited for.


class Needs(NamedTuple):
    """What the outputs of a forward launch need between them. The compiler leaves out the rest."""

    kinds: tuple[str, ...]
    scores_of: tuple[bool, ...]  # for each output, from the table of kinds
    count_of: tuple[bool, ...]
    derangement_of: tuple[bool, ...]
    softmax: bool
    top: bool
    counts: bool
    mixed: int  # these four are sums of the values, and are 0 or 1
    moved: int
    mapped: int
    summed: int


def classify(call: Call, kernel: str, grad: Tensor | None = None, read: Read | None = None) -> _tiles.Work:
    """`kernel` is "forward", "weights", "queries", "keys", "term" or "table"; or "merge", which ends a split."""
    query, kinds = call.query, [TABLE[code] for code in call.kinds]
    moves = "" if not any(kind.derangement for kind in kinds) else "strided" if differs_by_row(call) else "shared"
    packed = kernel == "forward" and _packs(call, moves)
    matrices = [x for x in (query, call.key, call.value, None if call.value is None else grad) if x is not None]
    reaches = zip(_reaches(call, grad, packed), (call.mask, call.bias, call.map, grad), strict=True)
    terms = [(_LOADS_LIKE.get(name, name), x.element_size()) for name, x in reaches if name and x is not None]
    group = query.shape[1] // call.key.shape[1]
    return _tiles.Work(
        arithmetic=_arithmetic(query.dtype),
        width=max(x.shape[3] for x in matrices),
        aligned=all(map(_loads_whole, matrices)),
        fixed_rows=query.shape[2] <= _tiles.SHORT or all(map(fixed_row, matrices)),
        length=_tiles.length_class(query.shape[2], group if packed else 1),
        terms=tuple(term for term in terms if term[0] != "shared"),
        causal=is_causal(call),
        padded=_reach(call.mask, packed) == "shared",
        dropout=call.dropout_seeds is not None,
        compose="" if call.map is None else f"{OPS[call.op]}-{'weights' if call.on_weights else 'scores'}",
        kinds=tuple(kind.name for kind in kinds),
        top=any(kind.top for kind in kinds),
        moves=moves,
        grouped=group > 1,
        packed=packed,
        extras=_extras(call, read),
    )


def specify(call: Call, kernel: str, grad: Tensor | None = None, read: Read | None = None) -> Spec:
    work, device = classify(call, kernel, grad, read), call.query.device
    tiles = _tiles.choose(kernel, device, work)
    head_dim, value_dim = call.query.shape[3], 0 if call.value is None else call.value.shape[3]
    op, _, on = work.compose.partition("-")
    mask, bias, map_, grad_reach = _reaches(call, grad, work.packed)
    float_mask = call.mask is not None and call.mask.is_floating_point()
    adds = float_mask or call.bias is not None or (on == "scores" and op != "multiply")
    kind, num_groups = TABLE[call.kinds[0]], 0 if read is None else read.num_groups
    levels = not (kind.softmax_output or kind.derangement)
    # The rows' sums can be read off results that are linear in the softmax. In float32 that would round differently
    # from the products which they must cancel, by enough to show, so there they are recomputed too.
    is_linear = value_dim > 0 and not (levels and kind.score_gradient) and (on != "weights" or op == "multiply")
    return Spec(
        head_dim=head_dim,
        value_dim=value_dim,
        mask=mask,
        bias=bias,
        map=map_,
        grad=grad_reach,
        table=call.key_groups is not None,
        float_mask=float_mask,
        late_scale=not adds and 1e-30 < (call.softcap or call.scale) < 1e30,
        edits=has_edits(call),
        softcap="" if not call.softcap else "fast" if work.arithmetic == "half" and read is None else "exact",
        causal=work.causal,
        window="window" in work.extras,
        first_keys="first_keys" in work.extras,
        key_mask="key_mask" in work.extras,
        dropout=work.dropout,
        op=op,
        on=on,
        softmax=not (call.is_flat or (call.is_replaced and call.on_weights)),
        moves=work.moves,
        kind_gradient=kind.score_gradient,
        drops_top=kind.top and kind.softmax_output,
        levels=levels,
        sums_from_results=(is_linear or read is not None) and work.arithmetic == "half",
        reading=read is not None,
        entropy="entropy" in work.extras,
        top_weight="top_weight" in work.extras,
        weight_at="weight_at" in work.extras,
        groups=num_groups and group_chunk(num_groups),
        many_groups=num_groups > FAST_GROUPS,
        packed=work.packed,
        precision="tf32" if work.arithmetic == "half" else work.arithmetic,  # it applies to float32 factors only
        loops=tiles.loops,
        block_m=tiles.block_m,
        block_n=tiles.block_n,
        key_chunk=_chunk(head_dim, tiles.chunk),
        value_chunk=_chunk(value_dim, tiles.chunk),
        warps=tiles.warps,
        stages=tiles.stages,
        apart=tiles.apart,
        merges=_device.capability(device) == 90,
    )


@functools.cache
def needs(spec: Spec, kinds: tuple[Kind, ...], on_some_heads: tuple[bool, ...]) -> Needs:
    values, top = spec.value_dim > 0, any(kind.top for kind in kinds)
    # The heads that a kind leaves alone need the plain output. A derangement gives that itself: their keys stay put.
    plain = TABLE[0] in kinds or any(
        some and (not kind.derangement or spec.on == "weights") for kind, some in zip(kinds, on_some_heads, strict=True)
    )
    return Needs(
        kinds=tuple(kind.name for kind in kinds),
        scores_of=tuple(kind.scores for kind in kinds),
        count_of=tuple(kind.counts for kind in kinds),
        derangement_of=tuple(kind.derangement for kind in kinds),
        softmax=spec.softmax or top,
        top=top,
        counts=any(kind.counts for kind in kinds),
        mixed=int(values and (plain or any(kind.softmax_output for kind in kinds))),
        moved=int(values and any(kind.derangement for kind in kinds)),
        mapped=int(values and plain and spec.on == "weights" and spec.op != "multiply"),
        summed=int(values and any(kind.value_sum for kind in kinds)),
    )


def is_causal(call: Call) -> bool:
    """Whether some row's diagonal comes before the last key, in a call that limits its right side.

    In cached decoding none does. The width of the side is left out, so that one signature has one answer.
    """
    return call.right != UNLIMITED and call.diagonal - call.right < call.key.shape[2] - 1


def differs_by_row(call: Call) -> bool:
    """Whether two rows may have different allowed keys."""
    has_ends = is_causal(call) or call.left != UNLIMITED or call.first_keys is not None
    return (has_ends and call.query.shape[2] > 1) or varies(call.mask, 2) or varies(call.bias, 2)


def differs_by_head(call: Call) -> bool:
    return varies(call.mask, 1) or varies(call.bias, 1)


def map_reach(call: Call, packed: bool = False) -> str:
    if call.map is None or call.key_groups is None:
        return _reach(call.map, packed)
    most_groups = max(call.map.shape[2:])
    if most_groups <= 2:
        return "selected"
    is_long = min(call.query.shape[2], call.key.shape[2]) > SPREADS_ABOVE
    return "spread" if is_long and most_groups <= FAST_GROUPS else "gathered"


def group_chunk(groups: int) -> int:
    return _chunk(groups, FAST_GROUPS)


def _extras(call: Call, read: Read | None) -> tuple[str, ...]:
    asked = read or Read()
    used = {
        "window": call.left != UNLIMITED,
        "first_keys": call.first_keys is not None,
        "key_mask": call.key_mask is not None,
        "softcap": call.softcap > 0,
        "table": call.key_groups is not None,
        "reading": read is not None,
        "entropy": asked.entropy,
        "top_weight": asked.top,
        "weight_at": asked.at is not None,
        "mass": asked.num_groups > 0,
        "many_groups": asked.num_groups > FAST_GROUPS,
    }
    return tuple(name for name, is_used in used.items() if is_used)


def _packs(call: Call, moves: str) -> bool:
    """Few queries of grouped heads share a tile, unless a derangement would give them different values to load."""
    if call.query.shape[1] == call.key.shape[1] or call.query.shape[2] > _tiles.FEW:
        return False
    permuted: Sequence[int] = [
        flag for i, code in enumerate(call.kinds) if TABLE[code].derangement for flag in call.heads_of(i)
    ]
    return not moves or (moves == "shared" and all(permuted) and not differs_by_head(call))


def _reaches(call: Call, grad: Tensor | None, packed: bool) -> tuple[str, str, str, str]:
    """Of the mask, the bias and the map. Where the outputs are the weights, their gradient is a fourth term."""
    of_grad = _reach(grad if call.value is None else None, packed)
    return _reach(call.mask, packed), _reach(call.bias, packed), map_reach(call, packed), of_grad


def _reach(term: Tensor | None, packed: bool) -> str:
    return "strided" if packed and (varies(term, 1) or varies(term, 2)) else reach(term)


def _loads_whole(x: Tensor) -> bool:
    """Whether one instruction loads a word of it, and needs few registers for the addresses."""
    return alignment(x) * x.element_size() == WORD and x.shape[3] * x.element_size() % WORD == 0 and not is_far(x)


def _arithmetic(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    return "tf32" if allows_tf32() else "ieee"


def _chunk(width: int, most: int) -> int:
    """A power of two, and at least the 16 that a matrix product needs."""
    return min(most, 1 << max(4, (width - 1).bit_length()))
