from collections.abc import Sequence

from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.kinds import Kind
from attnkern._core.stats import Read, Readings

def load_kernels() -> None: ...

class Forward:
    def __init__(self, call: Call, kinds: tuple[Kind, ...], /) -> None: ...
    def launch(self, call: Call, outputs: Sequence[Tensor], stream: int, /) -> None: ...
    def read(self, call: Call, wanted: Read, output: Tensor | None, readings: Readings, stream: int, /) -> None: ...
