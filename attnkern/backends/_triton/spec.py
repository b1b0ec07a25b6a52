"""The compile-time half of a launch: which steps a kernel holds, and on what tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import OPS, UNLIMITED, Call
from attnkern._core.kinds import TABLE, Kind
from attnkern._core.stats import Read
from attnkern._core.tf32 import allows_tf32
from attnkern.backends._triton import card, tiling
from attnkern.backends._triton.arguments import (
    WORD,
    alignment,
    fixed_row,
    has_edits,
    is_far,
    reach,
    scales_late,
    shifts,
    varies,
)

FAST_GROUPS = 32  # a power of two, as the next is, so that one signature lies on one side
_MOST_LISTED = 2**20  # positions; a list has 16 bits for the number of a tile
_NO_TILE = ("shared", "selected", "gathered")  # reaches whose loads take no room for each score


class Spec(NamedTuple):
    """Fields only: Triton's disk cache would not notice a change in the code of a property."""

    head_dim: int
    value_dim: int  # 0 when the outputs are the weights
    mask: str  # these three are "" when absent, and else a reach of `memory.py`
    bias: str
    map: str
    grad: str  # the same for the gradient of the weights, when those are the outputs
    table: bool  # whether the map is a table between groups, whose reaches `look_up` explains
    shifts: bool  # whether that is added to the scores
    float_mask: bool
    has_terms: bool  # whether anything in the interior may make a score -inf
    late_scale: bool  # whether the scale waits for the exponent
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
    reading: bool  # whether this is a reading pass, or its backward pass. The next seven say what that reads.
    entropy: bool
    top_weight: bool
    weight_at: bool
    groups: int  # how many masses a program holds
    many_groups: bool  # whether there are more than that
    key_weights: bool
    pools: bool
    packed: bool  # whether a tile holds all the query heads of a key head
    precision: str
    loops: int  # 2 if interior tiles have a loop of their own, and 3 if the clean ones among them have another
    listed: bool  # whether those loops follow a `TileList`. The next two say what it has looked at, beside `key_mask`.
    lists_mask: bool
    lists_labels: bool
    skips_knocked_out: bool
    branches: bool  # whether tiles of one label and mixed ones share a loop, which keeps the order of plain attention
    folds: bool  # whether the shift of a tile of one label joins the maximum, and so costs nothing for each score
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
    softmax: bool
    top: bool
    counts: bool
    mixed: int  # these four are sums of the values, and are 0 or 1
    moved: int
    mapped: int
    summed: int
    scales_stats: bool  # whether the backward pass scales early although this launch scales late


def classify(call: Call, kernel: str, grad: Tensor | None = None, read: Read | None = None) -> tiling.Work:
    """`kernel` is "forward", "weights", "queries", "keys", "term" or "table"; or "merge", which ends a split.

    In `statistics.py`, the kernel that owns keys is "sums". The others take the tiles of "table" and "term".
    """
    query, kinds = call.query, [TABLE[code] for code in call.kinds]
    moves = "" if not any(kind.derangement for kind in kinds) else "strided" if differs_by_row(call) else "shared"
    packed = kernel == "forward" and _packs(call, moves)
    matrices = [x for x in (query, call.key, call.value, None if call.value is None else grad) if x is not None]
    reaches = zip(_reaches(call, grad, kernel, packed), (call.mask, call.bias, call.map, grad), strict=True)
    terms = [(name, x.element_size()) for name, x in reaches if name and x is not None]
    group = query.shape[1] // call.key.shape[1]
    return tiling.Work(
        arithmetic=_arithmetic(query.dtype),
        width=max(x.shape[3] for x in matrices),
        aligned=all(map(_loads_whole, matrices)),
        fixed_rows=query.shape[2] <= tiling.SHORT or all(map(fixed_row, matrices)),
        length=tiling.length_class(query.shape[2], group if packed else 1),
        terms=tuple(term for term in terms if term[0] not in _NO_TILE),
        causal=is_causal(call),
        padded=_reach(call.mask, packed) == "shared",
        dropout=call.dropout_seeds is not None,
        compose="" if call.map is None else f"{OPS[call.op]}-{'weights' if call.on_weights else 'scores'}",
        kinds=tuple(kind.name for kind in kinds),
        top=any(kind.top for kind in kinds),
        moves=moves,
        grouped=group > 1,
        packed=packed,
        extras=_extras(call, kernel, read),
    )


def specify(call: Call, kernel: str, grad: Tensor | None = None, read: Read | None = None) -> Spec:
    work, device = classify(call, kernel, grad, read), call.query.device
    keeps_order = kernel == "forward" and 0 in call.kinds
    tiles = tiling.choose(
        "keys" if kernel == "sums" else kernel, device, classify(_leader(call), kernel) if keeps_order else work
    )
    head_dim, value_dim = call.query.shape[3], 0 if call.value is None else call.value.shape[3]
    op, _, on = work.compose.partition("-")
    mask, bias, map_, grad_reach = _reaches(call, grad, kernel, work.packed)
    float_mask = call.mask is not None and call.mask.is_floating_point()
    kind, asked = TABLE[call.kinds[0]], read or Read()
    num_groups = asked.num_groups if "mass" in work.extras else 0
    levels = not (kind.softmax_output or kind.derangement)
    # The rows' sums can be read off results that are linear in the softmax. In float32 that would round differently
    # from the products which they must cancel, by enough to show, so there they are recomputed too.
    is_linear = value_dim > 0 and not (levels and kind.score_gradient) and (on != "weights" or op == "multiply")
    is_linear = is_linear if read is None else asked.row_groups is None
    lists = tiles.loops == 2 and kernel in ("forward", "queries", "keys") and _may_list(call, work)
    lists_mask = lists and mask not in ("", "shared") and not varies(call.mask, 1)
    lists_labels = lists and call.key_groups is not None and on == "scores"
    spreads = lists_labels and call.map is not None and call.map.shape[3 if kernel == "keys" else 2] <= FAST_GROUPS
    branches = kernel == "forward" and not work.top
    has_clean = lists_mask or (lists and call.key_mask is not None) or (lists_labels and not branches)
    # What is rebuilt from the rows' statistics in float32, or compared with the maximum, needs the rounded sum.
    is_exact = work.arithmetic != "half" or asked.top or rebuilds(asked)
    return Spec(
        head_dim=head_dim,
        value_dim=value_dim,
        mask=mask,
        bias=bias,
        map="spread" if spreads else map_,
        grad=grad_reach,
        table=call.key_groups is not None,
        shifts=shifts(call),
        float_mask=float_mask,
        has_terms=mask not in ("", "shared") or float_mask or bool(bias or on == "scores") or "key_mask" in work.extras,
        late_scale=scales_late(call),
        edits=has_edits(call),
        softcap="" if not call.softcap else "fast" if work.arithmetic == "half" and read is None else "exact",
        causal=work.causal
        or (kernel in ("forward", "merge") and call.query.shape[2] <= tiling.FEW),  # one variant for both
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
        sums_from_results=is_linear and work.arithmetic == "half",
        reading=read is not None,
        entropy="entropy" in work.extras,
        top_weight="top_weight" in work.extras,
        weight_at="weight_at" in work.extras,
        groups=num_groups and group_chunk(num_groups),
        many_groups=num_groups > FAST_GROUPS,
        key_weights=kernel not in ("forward", "merge") and asked.key_weights is not None,
        pools=kernel not in ("forward", "merge") and asked.row_groups is not None,
        packed=work.packed,
        precision="tf32" if work.arithmetic == "half" else work.arithmetic,  # it applies to float32 factors only
        loops=tiles.loops + has_clean,
        listed=has_clean or lists_labels or (lists and branches and num_groups > 0),
        lists_mask=lists_mask,
        lists_labels=lists_labels,
        skips_knocked_out=lists_labels and (kernel == "forward" or not levels),
        branches=branches,
        folds=lists_labels and shifts(call) and not is_exact and (branches or (kernel == "queries" and read is None)),
        block_m=tiles.block_m,
        block_n=tiles.block_n,
        key_chunk=_chunk(head_dim, tiles.chunk),
        value_chunk=_chunk(value_dim, tiles.chunk),
        warps=tiles.warps,
        stages=tiles.stages,
        apart=tiles.apart,
        merges=card.capability(device) == 90,
    )


def _leader(call: Call) -> Call:
    """The call whose tiles a plain output takes, so that its order of sums does not depend on what else is launched.

    A table may leave some rows of a head alone, so it has no say.
    """
    return call.plain() if call.key_groups is None else call.plain().without_map()


def has_room(call: Call, read: Read) -> bool:
    """Whether the statistics fit in the registers of the tiles that the output takes without them."""
    works = (classify(_leader(call), "forward", read=x) for x in (read, None))
    with_them, without = (tiling.from_table("forward", card.capability(call.query.device), x) for x in works)
    return with_them._replace(stages=without.stages) == without


def _may_list(call: Call, work: tiling.Work) -> bool:
    rows, keys = call.query.shape[2], call.key.shape[2]
    return not work.moves and not work.packed and rows > tiling.FEW and max(rows, keys) <= _MOST_LISTED


def sums_mass_later(read: Read) -> bool:
    """Whether `mass` is left to a pass over the finished weights."""
    return read.num_groups > FAST_GROUPS or (read.num_groups > 0 and read.key_weights is not None)


def rebuilds(read: Read) -> bool:
    """Whether a reading pass goes over the finished weights."""
    return read.received or read.top_k > 0 or read.row_groups is not None or sums_mass_later(read)


@functools.cache
def needs(spec: Spec, kinds: tuple[Kind, ...], scales_stats: bool) -> Needs:
    values, top = spec.value_dim > 0, any(kind.top for kind in kinds)
    return Needs(
        kinds=tuple(kind.name for kind in kinds),
        scores_of=tuple(kind.scores for kind in kinds),
        count_of=tuple(kind.counts for kind in kinds),
        softmax=top or (spec.softmax and any(kind.scores for kind in kinds)),
        top=top,
        counts=any(kind.counts for kind in kinds),
        mixed=int(values and any(kind.softmax_output for kind in kinds)),
        moved=int(values and any(kind.derangement for kind in kinds)),
        mapped=int(values and TABLE[0] in kinds and spec.on == "weights" and spec.op != "multiply"),
        summed=int(values and any(kind.value_sum for kind in kinds)),
        scales_stats=scales_stats,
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


def _map_reach(call: Call, kernel: str, packed: bool) -> str:
    if call.map is None or call.key_groups is None:
        return _reach(call.map, packed)
    return "selected" if call.map.shape[2 if kernel in ("keys", "sums") else 3] <= 2 else "gathered"


def group_chunk(groups: int) -> int:
    return _chunk(groups, FAST_GROUPS)


def _extras(call: Call, kernel: str, read: Read | None) -> tuple[str, ...]:
    asked, is_forward = read or Read(), kernel in ("forward", "merge")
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
        "mass": asked.num_groups > 0 and not (is_forward and sums_mass_later(asked)),
        "many_groups": not is_forward and (sums_mass_later(asked) or asked.row_groups is not None),
    }
    return tuple(name for name, is_used in used.items() if is_used)


def _packs(call: Call, moves: str) -> bool:
    """Few queries of grouped heads share a tile, unless a derangement would give them different values to load."""
    if call.query.shape[1] == call.key.shape[1] or call.query.shape[2] > tiling.FEW:
        return False
    return not moves or (moves == "shared" and not differs_by_head(call))


def _reaches(call: Call, grad: Tensor | None, kernel: str, packed: bool) -> tuple[str, str, str, str]:
    """Of the mask, the bias and the map. Where the outputs are the weights, their gradient is a fourth term."""
    of_grad = _reach(grad if call.value is None else None, packed)
    return _reach(call.mask, packed), _reach(call.bias, packed), _map_reach(call, kernel, packed), of_grad


def _reach(term: Tensor | None, packed: bool) -> str:
    return "strided" if packed and (varies(term, 1) or varies(term, 2)) else reach(term)


def _loads_whole(x: Tensor) -> bool:
    """Whether one instruction loads a word of it, and needs few registers for the addresses."""
    return alignment(x) * x.element_size() == WORD and x.shape[3] * x.element_size() % WORD == 0 and not is_far(x)


def _arithmetic(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    if allows_tf32():
        return "tf32"
    return "ieee" if card.INTERPRETED and not card.interprets_bfloat16() else "bf16x6"


def _chunk(width: int, most: int) -> int:
    """A power of two, and at least the 16 that a matrix product needs."""
    return min(most, 1 << max(4, (width - 1).bit_length()))
