"""Mends for Triton's interpreter. Import this after TRITON_INTERPRET has been set; it does nothing without it."""

import dataclasses
import importlib.util
import os
import sys

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tests import tf32


def _mend_loop_bounds(interpreter):
    """Triton 3.6 calls `int()` on an array of one element, which numpy 2.4 refuses. Run-time loop bounds need it."""
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def _patch_language_once_a_launch(interpreter):
    """The interpreter patches all of `triton.language` again for each inner call, which is most of its time."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    done = set()

    def patched(fn):
        module = fn.__globals__["__name__"]
        if module not in done:
            done.add(module)
            return patch(fn)
        return None

    def launched(self, *args, **kwargs):
        done.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patched, launched


def _emulate_tensor_cores(interpreter):
    """It ignores TF32. A card drops the low 13 bits of each float32 factor, and rounds its running sum towards zero."""
    dot = interpreter.InterpreterBuilder.create_dot

    def patched(self, a, b, total, precision, *rest):
        if a.data.dtype != "float32" or precision.name == "IEEE":
            return dot(self, a, b, total, precision, *rest)
        products = {"TF32": tf32.tensor_core_product, "TF32x3": tf32.three_products, "BF16x6": tf32.six_products}
        product = products[precision.name]
        return interpreter.TensorHandle(product(a.data, b.data, total.data), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = patched


def _compute_bfloat16(interpreter):
    """It keeps bfloat16 as 16-bit integers, multiplies those as integers, and converts to it by cutting bits off."""
    builder, tl = interpreter.InterpreterBuilder, interpreter.tl
    dot, cast = builder.create_dot, builder.cast_impl

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def converted(self, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(x), dtype)
        rounded = torch.tensor(widened(x).data, dtype=torch.float32, device="cpu").bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def multiplied(self, a, b, total, precision, *rest):
        if a.dtype.scalar == tl.bfloat16:
            a, b, precision = widened(a), widened(b), type(precision).IEEE
        return dot(self, a, b, total, precision, *rest)

    builder.cast_impl, builder.create_dot = converted, multiplied
    interpreter.computes_bfloat16 = True  # the backend refuses bfloat16 in an interpreter without this


def _check_bounds(interpreter):
    """Every address must lie within a tensor of the launch. A term's load may take the rest of a 16-byte word."""
    builder, launch = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    load, store = builder.create_masked_load, builder.create_masked_store
    extents = []

    def launched(self, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        last = [sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) for x in tensors]
        extents[:] = [(x.data_ptr(), x.data_ptr() + n * x.element_size()) for x, n in zip(tensors, last, strict=True)]
        if any(not x.is_cpu for x in tensors):  # it works on copies of those
            extents[:] = [(0, 2**64)]
        return launch(self, *args, **kwargs)

    def check(pointers, mask, slack, action):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            if not any(first & ~slack <= low and high <= last | slack for first, last in extents):
                raise IndexError(f"a {action} is out of bounds")

    def checked_load(self, pointers, mask, *rest, **options):
        check(pointers, mask, 15 if _is_loading_a_term() else 0, "load")
        return load(self, pointers, mask, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest, **options):
        check(pointers, mask, 0, "store")
        return store(self, pointers, value, mask, *rest, **options)

    interpreter.GridExecutor.__call__ = launched
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store


def _is_loading_a_term():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("attnkern."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in ("load_term", "_load_unaligned")


if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from triton.runtime import interpreter

    _mend_loop_bounds(interpreter)
    _patch_language_once_a_launch(interpreter)
    _emulate_tensor_cores(interpreter)
    _compute_bfloat16(interpreter)
    _check_bounds(interpreter)
    # It computes an overflow check for each integer operation, and then ignores the result.
    _builder = interpreter.interpreter_builder
    _builder.options = dataclasses.replace(
        _builder.options,
        sanitize_overflow=False,
        allowed_dot_input_precisions=(*_builder.options.allowed_dot_input_precisions, "bf16x6"),
    )
