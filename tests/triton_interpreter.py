"""Mends for Triton's interpreter. Import this after TRITON_INTERPRET has been set; it does nothing without it."""

import dataclasses
import importlib.util
import os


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


def _truncate_tf32_factors(interpreter):
    """It ignores TF32. A card drops the low 13 bits of each float32 factor."""
    dot = interpreter.InterpreterBuilder.create_dot

    def truncated(x):
        return interpreter.TensorHandle((x.data.view("int32") & -(1 << 13)).view("float32"), x.dtype)

    def patched(self, a, b, total, precision, *rest):
        if precision.name == "TF32" and a.data.dtype == "float32":
            a, b = truncated(a), truncated(b)
        return dot(self, a, b, total, precision, *rest)

    interpreter.InterpreterBuilder.create_dot = patched


if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from triton.runtime import interpreter

    _mend_loop_bounds(interpreter)
    _patch_language_once_a_launch(interpreter)
    _truncate_tf32_factors(interpreter)
    # It computes an overflow check for each integer operation, and then ignores the result.
    _builder = interpreter.interpreter_builder
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
