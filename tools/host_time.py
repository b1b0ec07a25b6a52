"""The host's time for a call of the `triton` backend, beside that of a bare Triton launch. No kernel runs."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl

import attnkern
from tools.stub_driver import StubDriver

_CALLS, _ROUNDS = 200, 41
_BATCH, _HEADS, _WIDTH = 2, 8, 64


@triton.jit
def _bare(query, key, value, output, a, b, c, d, e, f, scale, size: tl.constexpr):
    tl.store(output, tl.load(query))


def _heads(length: int, learned: bool = False) -> torch.Tensor:
    """Laid out as a model's projections are."""
    return torch.empty(_BATCH, length, _HEADS, _WIDTH, dtype=torch.bfloat16).transpose(1, 2).requires_grad_(learned)


def _in_turn(steps: list[Callable[[], object]]) -> Callable[[], object]:
    turns = itertools.cycle(steps)
    return lambda: next(turns)()


def _decoding(first: int) -> Callable[[], object]:
    """Each call has one key more than the last, with its padding mask."""
    query, cache = _heads(1), torch.empty(_BATCH * _HEADS * (first + _CALLS) * _WIDTH, dtype=torch.bfloat16)

    def step(keys: int) -> Callable[[], object]:
        key = cache[: _BATCH * _HEADS * keys * _WIDTH].view(_BATCH, _HEADS, keys, _WIDTH)
        mask = torch.ones(_BATCH, 1, 1, keys, dtype=torch.bool)
        return lambda: attnkern.attention(query, key, key, mask, backend="triton")

    return _in_turn([step(first + i) for i in range(_CALLS)])


def _multiplying(length: int, trains: bool) -> Callable[[], object]:
    inputs, grad = [_heads(length, trains) for _ in range(3)], _heads(length)
    mask = torch.ones(_BATCH, 1, 1, length, dtype=torch.bool)
    compose = attnkern.Compose(torch.empty(_BATCH, length, length), "multiply")
    if not trains:
        return lambda: attnkern.attention(*inputs, mask, compose=compose, backend="triton")
    return lambda: torch.autograd.grad(
        attnkern.attention(*inputs, mask, compose=compose, backend="triton"), inputs, grad
    )


class _Idle(torch.autograd.Function):
    """What torch itself charges for a backward pass that is written in Python."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _idling() -> Callable[[], object]:
    inputs, grad = [_heads(32, learned=True) for _ in range(3)], _heads(32)
    return lambda: torch.autograd.grad(_Idle.apply(*inputs), inputs, grad)


def _microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6


def measure() -> Iterator[tuple[str, str, float, float]]:
    """The measure, the case, and the median microseconds of the call and of the bare launch, timed in turns."""
    driver, x = StubDriver(), _heads(32)
    cases = [
        ("host_forward", "plain", 1, lambda: attnkern.attention(x, x, x, backend="triton")),
        ("host_forward", "one query with a growing cache", 1, _decoding(20)),
        ("host_forward", "one query with a growing cache that is split", 2, _decoding(4000)),
        ("host_forward", "multiply with a mask", 1, _multiplying(32, trains=False)),
        ("host_backward", "multiply with a mask", 3, _multiplying(32, trains=True)),
        (
            "host_backward", "multiply with a mask and changing lengths", 3,
            _in_turn([_multiplying(length, trains=True) for length in range(17, 57)]),
        ),
        ("host_autograd", "a function that only allocates", 0, _idling()),
    ]  # fmt: skip

    def bare() -> None:
        _bare[(1,)](x, x, x, torch.empty_like(x), 3, 3, 3, 3, 3, 3, 1.0, 4)

    bare()
    for name, case, launches, call in cases:
        before = driver.launches
        _microseconds(call)  # compiles and plans
        if driver.launches - before != launches * _CALLS:
            raise RuntimeError(f"{case}: {driver.launches - before} launches in {_CALLS} calls, not {launches} in each")
        rounds = [(_microseconds(call), _microseconds(bare)) for _ in range(_ROUNDS)]
        yield name, case, *map(statistics.median, zip(*rounds, strict=True))
