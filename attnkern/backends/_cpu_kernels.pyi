from collections.abc import Callable

from torch import Tensor

from attnkern.backends._native import View

def forward(problem: tuple[object, ...], outputs: list[View], instruction_set: int, threads: int, /) -> None: ...
def backward(
    problem: tuple[object, ...], grads: list[View], into: list[View], instruction_set: int, threads: int, /
) -> None: ...
def signature(
    tensors: tuple[object, ...],
    settings: object,
    recording: bool,
    tensor_types: tuple[type, ...],
    strided: object,
    record: type | None,
    /,
) -> bytes | None: ...
def instruction_sets() -> list[str]: ...

class Prepared:
    def __init__(
        self,
        problem: tuple[object, ...],
        grads: list[View],
        results: list[View],
        shapes: list[tuple[int, ...] | None],
        seeds: Tensor | None,
        instruction_set: int,
        threads: Callable[[], int],
        /,
    ) -> None: ...
    def run(self, inputs: tuple[Tensor | None, ...], /) -> list[Tensor | None]: ...
