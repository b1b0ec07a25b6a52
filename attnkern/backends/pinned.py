"""Pin a call to its launch plan, for the later layers of one forward pass.

They bring their own query, key and value. All else is the very same: masks, maps, labels and settings. So they need
no checks, and nothing is copied or looked at.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends._eager import launches
from attnkern.backends.repeat import recognise


class Pin:
    """Inside `with Pin() as pin`, it sees the launches that record no gradient."""

    def __enter__(self) -> "Pin":
        self._seen: list[Any] = []
        self._token = launches.set(self._seen)
        return self

    def __exit__(self, *error: object) -> None:
        launches.reset(self._token)

    def repeat(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Callable[..., Any] | None:
        """If just one launch made `output` of these: a function that does the same for others of their lengths.

        That gives the output, or the statistics with it. It gives `None` for tensors of another dtype or layout.
        """
        if len(self._seen) != 1:
            return None
        ((eager, call, wanted, made),) = self._seen
        layout, rest = recognise((query, key, value), ()), call[3:]
        if (
            layout is None
            or made is not output
            or any(x is not y for x, y in zip(call, (query, key, value), strict=False))
        ):
            return None

        def repeat(*tensors: Tensor) -> Any:
            if recognise(tensors, ()) != layout:
                return None
            again = tuple.__new__(Call, tensors + rest)
            return eager.plan.forward(again, False)[0][0] if wanted is None else eager(again, wanted)

        return repeat
