"""Before a variant of a kernel is trusted on a card, a small call of that very variant has to match the reference.

A prepared pass fixes its variants, and takes lengths and strides at run time. So the small call goes through the same
prepared pass, with random tensors that are laid out as the real ones are. The reference runs in float64 on the CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from attnkern._core.call import MASK_THRESHOLD, TERMS, UNLIMITED, Call, Gradients
from attnkern._core.kinds import TABLE
from attnkern._core.stats import COLUMNS, Read, Readings
from attnkern._core.tf32 import allows_tf32
from attnkern.backends import _buffers, _by_reference, tuned
from attnkern.backends._triton import card, passes, tiling
from attnkern.backends._triton.arguments import fixed_row, shifts, varies
from attnkern.backends._triton.backward import Backward
from attnkern.backends._triton.launch import Untried, trial
from attnkern.backends._triton.score_mod import ROW_SUM
from attnkern.backends._triton.spec import differs_by_row, is_causal
from attnkern.backends.accuracy import largest
from attnkern.backends.select import Miscompiled

SIDE = 128  # no tile is longer, unless it was tuned
_MOST_GROUPS = 45  # more than one chunk
# The error that passes, in epsilons of the result's dtype times its largest entry. The accuracy rule is tighter, but
# this looks for a wrong program, and a false alarm would cost the user the kernel.
_HALF_EPSILONS, _FLOAT32_EPSILONS = 8, 512

Launches = Callable[..., None]


class Proven:
    """A pass that is prepared for each setting of TF32, which is no part of a signature, and proves its variants."""

    def __init__(self, prepare: Callable[..., Launches], call: Call, *others: Any) -> None:
        self._prepare, self._is_float32 = prepare, call.query.dtype == torch.float32
        self._prepared = {self._is_float32 and allows_tf32(): prepare(call, *others)}

    def __call__(self, *args: Any) -> None:
        tf32 = self._is_float32 and allows_tf32()
        launches = self._prepared.get(tf32) or self._prepared.setdefault(tf32, self._prepare(*args))
        untried: Any = None
        while True:
            try:
                return launches(*args)
            except Untried as error:
                if error.args[0] is untried:
                    raise Miscompiled(f"no small call could check {error.args[0].kernel.__name__}") from None
                untried = error.args[0]
            card.aside(args[0].query.device, functools.partial(_prove, launches, args))
            for x in args:  # the pass starts again, and adds to these
                for gradient in x[-len(TERMS) :] if isinstance(x, Gradients) else ():
                    if gradient is not None:
                        gradient.zero_()


def _prove(launches: Launches, args: tuple[Any, ...]) -> None:
    """Record a verdict on each variant that the small calls launch. A miss is blamed on pipelining first."""
    call = args[0]
    reads_top = any(TABLE[kind].top for kind in call.kinds) or (isinstance(args[1], Read) and args[1].top)
    while True:
        with trial() as untried:
            # Two scores may be all but equal, so a call that depends on the top key gets a second draw.
            is_right = all(
                any(_matches(launches, args, _Small(call, keys, seed)) for seed in range(1 + reads_top))
                for keys in _key_counts(call)
            )
        pipelined = [variant for variant in untried.values() if variant.pipelined]
        for variant in untried.values() if is_right else pipelined or untried.values():
            tuned.record_verdict(call.query.device, variant.digest, is_right)
        if is_right or not pipelined:
            return


def _key_counts(call: Call) -> list[int]:
    """Several tiles and part of one, and for few queries also enough to be split if the real call may be."""
    rows, keys = call.query.shape[2], call.key.shape[2]
    counts = [2 * SIDE if rows <= tiling.SHORT else 5 * SIDE]
    if rows <= tiling.FEW and keys > passes.SPLITS_ABOVE:
        counts.append(passes.SPLITS_ABOVE + 2 * SIDE)
    return [count + keys % 16 for count in counts]  # which keeps the alignment of rows that are as long


class _Small:
    """Draws a small call like a real one. No number comes from torch's global generator."""

    def __init__(self, real: Call, keys: int, seed: int) -> None:
        self._generator, self._device, self._keys = torch.Generator().manual_seed(seed), real.query.device, keys
        batch, self._heads, rows, width = real.query.shape
        self._batch, has_derangement = min(batch, 2 if self._heads <= 4 else 1), real.permute_seeds is not None
        self._rows = 3 * SIDE + 21 if rows > tiling.SHORT else SIDE // 2 + 13 if rows > tiling.FEW else 11
        if (
            rows <= tiling.FEW and keys > passes.SPLITS_ABOVE + SIDE
        ):  # with no more programs than the real call, it splits too
            self._rows = rows
        elif has_derangement:  # which, with several rows, may take a table for each
            self._rows = min(rows, 3) if rows == 1 or differs_by_row(real) else self._rows
        table = (1, 1) if real.key_groups is None or real.map is None else real.map.shape[2:]
        query_groups, key_groups = (min(size, _MOST_GROUPS) for size in table)
        window = keys - SIDE // 2 if rows <= tiling.SHORT else 2 * SIDE + 30
        self.call = real._replace(
            query=self.matrix(real.query, self._rows),
            key=self.matrix(real.key, keys),
            value=self.matrix(real.value, keys),
            mask=self._mask(real.mask),
            bias=self.term(real.bias),
            map=self.term(real.map) if real.key_groups is None else self._table(real, query_groups, key_groups),
            permute_seeds=self._seeds(real.permute_seeds),
            dropout_seeds=self._seeds(real.dropout_seeds),
            query_groups=self.labels(real.query_groups, 2, query_groups),
            key_groups=self.labels(real.key_groups, 3, key_groups),
            key_mask=self.labels(real.key_mask, 3, 2),
            first_keys=self.labels(real.first_keys, 2, 3, spacing=SIDE // 3),
            scale=1.25 * width**-0.5,
            softcap=real.softcap and 5.0,
            mask_threshold=MASK_THRESHOLD,
            left=UNLIMITED if real.left == UNLIMITED else window,
            right=min(real.right, 5) if is_causal(real) else UNLIMITED,
        )

    def read(self, real: Read) -> Read:
        count, rows = min(real.num_groups or real.pooled_columns, _MOST_GROUPS), min(real.pooled_rows, _MOST_GROUPS)
        key_weights = real.key_weights
        if key_weights is not None:
            key_weights = self.normal((min(len(key_weights), self._batch), key_weights.shape[1], 1, self._keys)).abs()
        return real._replace(
            groups=self.labels(real.groups, 3, count),
            at=self.labels(real.at, 2, SIDE),
            row_groups=self.labels(real.row_groups, 2, rows),
            sinks=None if real.sinks is None else self.normal(real.sinks.shape),
            key_weights=key_weights,
            num_groups=real.num_groups and count,
            pooled_rows=rows,
            pooled_columns=real.pooled_columns and count,
        )

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(dtype).to(self._device)

    def matrix(self, real: Tensor | None, length: int) -> Any:
        if real is None:
            return None
        _, heads, _, width = real.shape
        padded = -(-width // 16) * 16
        row = fixed_row(real) or padded
        head = padded if row >= heads * padded else -(-length * row // 16) * 16 + padded
        sequence = -(-(heads * head + length * row) // 16) * 16
        storage = self.normal([self._batch * sequence], real.dtype)
        return storage.as_strided((self._batch, heads, length, width), (sequence, head, row, 1))

    def term(
        self, real: Tensor | None, fill: Callable[[Tensor], Tensor] = lambda x: x, sizes: Sequence[int] = ()
    ) -> Any:
        """It broadcasts along the same axes, and its rows start at the same places within a word."""
        if real is None:
            return None
        whole = (self._batch, self._heads, *(sizes or (self._rows, self._keys)))
        shape = [size if own > 1 else 1 for size, own in zip(whole, real.shape, strict=True)]
        batch, heads, rows, keys = (size if varies(real, axis) else 1 for axis, size in enumerate(shape))
        row = -(-keys // 16) * 16 + real.stride(2) % 16
        head = -(-rows * row // 16) * 16
        x = torch.zeros(batch * heads * head, dtype=real.dtype, device=self._device)
        x = x.as_strided((batch, heads, rows, keys), (heads * head, head, row, 1))
        return x.copy_(fill(torch.randn(x.shape, generator=self._generator, dtype=torch.float32))).expand(shape)

    def _mask(self, real: Tensor | None) -> Any:
        """Padding at the end. With a row axis, also a tile of holes and one that is wholly forbidden."""

        def fill(x: Tensor) -> Tensor:
            tile = torch.arange(x.shape[3]) // SIDE
            allowed = torch.arange(x.shape[3]) < self._keys - 19
            if x.shape[2] > 1:
                allowed = allowed & (tile != 2) & ((tile != 0) | (x > -0.5))
            if real is not None and real.is_floating_point():
                return torch.where(allowed, x * (tile == 0), -torch.inf)
            return allowed

        return self.term(real, fill)

    def _table(self, real: Call, *groups: int) -> Any:
        def fill(x: Tensor) -> Tensor:
            if shifts(real) and x.shape[3] > 1:
                x[..., -1, -1] = -torch.inf
            return x

        return self.term(real.map, fill, groups)

    def labels(self, real: Tensor | None, axis: int, count: int, spacing: int = 1) -> Any:
        """Scattered in the first tile, and one for each tile after it."""
        if real is None:
            return None
        length = (self._rows, self._keys)[axis - 2]
        tile = torch.arange(length) // SIDE
        scattered = torch.randint(count, (self._batch if real.shape[0] > 1 else 1, length), generator=self._generator)
        x = (torch.where(tile == 0, scattered, (count - tile) % count) * spacing).to(real.dtype).to(self._device)
        return x[:, None, :, None] if axis == 2 else x[:, None, None, :]

    def _seeds(self, real: Tensor | None) -> Any:
        if real is None:
            return None
        return torch.randint(2**40, (*real.shape[:-1], self._batch), generator=self._generator).to(self._device)

    def gradient(self, real: Tensor | None) -> Any:
        """Of the output."""
        return self.term(real) if self.call.value is None else self.matrix(real, self._rows)

    def gradients(self, real: Gradients) -> Gradients:
        return _buffers.gradient_maker(self.call, [x is not None for x in real])(self.call)


def _matches(launches: Launches, real: tuple[Any, ...], small: _Small) -> bool:
    """Make the pass on the small call. A backward pass first takes a forward one, which is checked with it."""
    call, stats = small.call, _buffers.stats(small.call, passes.STATS).zero_()
    if isinstance(launches, passes.Forward | Backward):
        outputs = _buffers.output_maker(call)(call)
        if isinstance(launches, passes.Forward):
            return _compare(launches, _by_reference.forward, (call, outputs, None if real[2] is None else stats), 1)
        passes.Forward(call, outputs, stats)(call, outputs, stats)
        grads = [small.gradient(real[1][0]).expand_as(outputs[0])]
        return _compare(launches, _by_reference.backward, (call, grads, outputs, stats, small.gradients(real[4])), 4)

    wanted = small.read(real[1])
    output, readings = (
        None if call.value is None else _buffers.output_maker(call)(call)[0],
        _buffers.readings(call, wanted),
    )
    forward = (call, wanted, output, stats, readings)
    if isinstance(launches, passes.ReadForward):
        return _compare(launches, _by_reference.read, forward, 2, 4)
    passes.ReadForward(*forward)(*forward)
    given = real[-1]
    grad_pooled = None if given.pooled is None else small.normal(readings.pooled.shape)
    more = _buffers.read_gradients(call, grad_pooled, given.sinks is not None, given.key_weights is not None)
    grads = [small.gradient(real[2]), small.normal(readings.rows.shape)]
    grads[1][..., ROW_SUM.value] /= readings.rows[..., ROW_SUM.value]
    saved = (output, stats, readings.rows, readings.top_key)
    return _compare(
        launches, _by_reference.read_backward, (call, wanted, *grads, *saved, small.gradients(real[-2]), more), 8, 9
    )


def _compare(launches: Launches, reference: Launches, args: tuple[Any, ...], *results: int) -> bool:
    """`results` are the places of the arguments that the pass writes."""
    exact = tree_map_only(Tensor, _on_cpu, args)
    launches(*args)
    reference(*exact)
    query = args[0].query
    rounds = query.dtype != torch.float32 or allows_tf32()
    least = _HALF_EPSILONS * torch.finfo(torch.bfloat16 if query.dtype == torch.bfloat16 else torch.float16).eps
    for place in results:
        ours, theirs = tree_map_only(Tensor, _on_cpu, args[place]), exact[place]
        is_precise = not rounds or (isinstance(ours, Readings) and query.dtype != torch.float32)
        tolerance = _FLOAT32_EPSILONS * torch.finfo(torch.float32).eps if is_precise else least
        for x, y in zip(tree_leaves(_comparable(ours)), tree_leaves(_comparable(theirs)), strict=True):
            if x is not None and not _is_close(x, y, tolerance):
                return False
    return True


def _on_cpu(x: Tensor) -> Tensor:
    return x.detach().cpu().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _comparable(result: Any) -> Any:
    """A kernel may divide the log-sum-exp between its two parts as it likes."""
    if not isinstance(result, Readings):
        return result
    row_max, row_sum, *others = result.rows.split([1] * len(COLUMNS) + [result.rows.shape[3] - len(COLUMNS)], 3)
    return [(row_max + row_sum.log()).nan_to_num(torch.nan, torch.inf, 0.0), *others, *result[1:]]


def _is_close(x: Tensor, exact: Tensor, tolerance: float) -> bool:
    if not x.is_floating_point():  # keys, of which a few may have all but equal weights
        return (x != exact).sum().item() <= x.numel() // 100
    return largest(x - exact) <= tolerance * max(largest(exact), 1.0)
