"""The signature of a call: all that its checks and its launch plan depend on. Calls that share one share a plan.

Lengths change from step to step, so it holds only what follows. csrc/cpu/signature.h computes it.

- Every setting, and whether gradients are being recorded.
- Each tensor's device, dtype and rank, and whether it takes a gradient.
- The heads and widths of query, key and value, and whether their heads lie inside their rows.
- Of every other size: the power of two that it rounds up to, and which sizes equal it. Of the number of keys, also
  whether it is a multiple of 8.
- Of strides: which are 0, whether the last is 1, how the rows are aligned, and whether one head reaches `FAR`.
- The stride between rows that are as wide as a head, unless the sentences lie inside the rows.
"""

import torch
from torch import Tensor, is_grad_enabled  # by name, since a lookup in `torch` is slow enough to count here

try:
    from attnkern.backends._cpu_kernels import extremes as extremes_on_cpu
    from attnkern.backends._cpu_kernels import signature as _compute
except ImportError:  # _select reports it, and each call is planned anew
    _compute = extremes_on_cpu = None  # type: ignore[assignment]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Elements. A buffer that we allocate can be four times as large for another call, and still has 32-bit offsets.
FAR = 2**29


def signature(tensors: tuple[object, ...], settings: object, records: tuple[type, ...] = ()) -> bytes | None:
    """`None` for what it cannot describe, such as an empty tensor or a subclass. Nothing need have been checked.

    `tensors` start with query, key, value, mask, bias and map. `settings` may hold built-in values, and instances of
    `records` whose attributes are such values, or tensors from the map on.
    """
    return _compute and _compute(tensors, settings, is_grad_enabled(), PLAIN_TYPES, records, FAR)  # type: ignore[truthy-function]
