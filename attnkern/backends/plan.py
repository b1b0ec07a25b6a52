"""Launch plans. Every fused pass, on any device and from any route, runs through the plan of its signature."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers
from attnkern.backends._protocol import Backward, Forward
from attnkern.backends._signature import signature
from attnkern.backends.select import load

_MOST_ENTRIES = 4096

Entry = TypeVar("Entry")


class Cache(dict[bytes | None, Entry]):
    """By signature. It starts afresh when it is full."""

    def keep(self, key: bytes | None, entry: Entry) -> Entry:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        if key is not None:
            self[key] = entry
        return entry


class Plan:
    """What a backend has prepared for the calls with one signature. It holds no tensor."""

    def __init__(self, call: Call, backend: str) -> None:
        self.backend, self.fused = backend, load(backend)
        self._outputs = _buffers.output_maker(call)
        self._forwards: dict[bool, Forward] = {}
        self._backwards: Cache[Backward] = Cache()
        self._reads: Cache[Callable[..., None]] = Cache()

    def forward(self, call: Call, keep_stats: bool) -> tuple[list[Tensor], Any]:
        """The outputs, and the statistics or `None`."""
        outputs = self._outputs(call)
        stats = _buffers.stats(call, self.fused.STATS) if keep_stats else None
        run = self._forwards.get(keep_stats)
        if run is None:
            run = self._forwards[keep_stats] = self.fused.prepare_forward(call, outputs, stats)
        run(call, outputs, stats)
        return outputs, stats

    def backward(
        self, call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients
    ) -> None:
        """It has a signature of its own, since gradients come in any layout, and so may tensors that were saved."""
        key = signature((*call.tensors, *grads, *outputs, stats, *into), None)
        run = self._backwards.get(key)
        if run is None:
            run = self._backwards.keep(key, self.fused.prepare_backward(call, grads, outputs, stats, into))
        run(call, grads, outputs, stats, into)

    def read(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        self._run(self.fused.prepare_read, call, wanted, output, stats, readings)

    def read_backward(self, call: Call, wanted: Read, *tensors: Any) -> None:
        """`ReadBackward` lists the arguments."""
        self._run(self.fused.prepare_read_backward, call, wanted, *tensors)

    def _run(self, prepare: Callable[..., Callable[..., None]], call: Call, wanted: Read, *rest: Any) -> None:
        flat = [x for entry in rest for x in (entry if isinstance(entry, tuple) else (entry,))]
        tensors = [x if x is not None and x.numel() > 0 else None for x in flat]
        key = signature((*call.tensors, *wanted.tensors, *tensors), wanted.settings)
        run = self._reads.get(key) or self._reads.keep(key, prepare(call, wanted, *rest))
        run(call, wanted, *rest)


plans: Cache[Plan] = Cache()
# From the signature of a public call's own arguments. `repeat.py` fills it.
repeats: Cache[Any] = Cache()


def plan_for(call: Call, backend: str) -> Plan:
    key = signature(call.tensors, (backend, *call.settings))
    return plans.get(key) or plans.keep(key, Plan(call, backend))


def forget() -> None:
    """For when something that plans depend on has changed, such as the tuned tiles."""
    plans.clear()
    repeats.clear()
