from collections.abc import Callable, Sequence

from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.kinds import Kind
from attnkern._core.stats import Read, Readings

def signature(
    tensors: tuple[object, ...],
    settings: object,
    recording: bool,
    tensor_types: tuple[type, ...],
    records: tuple[type, ...],
    far: int,
    /,
) -> bytes | None: ...
def extremes(labels: Tensor, /) -> tuple[int, int]: ...
def instruction_sets() -> list[str]: ...

class Passes:
    def __init__(
        self, call: Call, kinds: tuple[Kind, ...], instruction_set: int, threads: Callable[[], int], /
    ) -> None: ...
    def forward(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None, /) -> None: ...
    def backward(
        self, call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Tensor | None, into: Gradients, /
    ) -> None: ...
    def read(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings, /) -> None: ...
    def read_backward(self, call: Call, wanted: Read, /, *tensors: object) -> None: ...
