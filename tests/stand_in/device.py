"""A device named "card" that stands in for a GPU: it refuses what CUDA refuses, and lists the waits that CUDA has.

The arithmetic is the CPU's, so it says nothing about a GPU's kernels or speed. `install` changes torch for the rest of
the process.
"""

import ctypes
import sys
import traceback
import types

import torch
from torch.utils._pytree import tree_map_only

from tests.stand_in.build import ROOT, library

DEVICE = "card"

waits = []  # the cause and the place of each, so far

# CUDA's autocast rules, for the operators that the studies use.
_LOW_PRECISION = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm")
_FLOAT32 = ("layer_norm", "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "exp", "log", "rsqrt")

_registrations = []  # each lasts as long as its object


def install():
    native = ctypes.PyDLL(library())
    native.install(_on_wait)
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _Module(DEVICE))

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _registrations.extend([aten, everything])
    # As with CUDA, `module.to(device)` then moves each parameter in place, and tied weights stay tied.
    aten.impl("_has_compatible_shallow_copy_type", lambda x, other: True, "AutogradPrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_LOW_PRECISION, *_FLOAT32):
        aten.impl(name, _autocast(name), "AutocastPrivateUse1")
    serve_attention()


def serve_attention():
    """Give the device a GPU's route through attnkern, with the cpu kernel where the Triton kernels would be.

    This is all that the stand-in knows of `attnkern.backends`.
    """
    from attnkern.backends import _cpu, select

    triton = types.ModuleType("attnkern.backends._triton")
    triton.STATS, triton.JOINT_BACKWARD = 1, False
    triton.prepare_forward, triton.prepare_backward = _cpu.prepare_forward, _cpu.prepare_backward
    triton.refusal = lambda device, dtype: None
    sys.modules[triton.__name__] = triton
    resolve = select.resolve

    def resolve_as_gpu(name, device, *rest):
        return resolve("triton" if (name, device.type) == ("auto", DEVICE) else name, device, *rest)

    for name, module in list(sys.modules.items()):  # the studies import it by name
        if name.startswith("attnkern.") and getattr(module, "resolve", None) is resolve:
            module.resolve = resolve_as_gpu


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_wait(cause):
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    ours = (f"{file}:{line}" for file, line in places if file.startswith(str(ROOT / "attnkern")))
    waits.append(f"{cause.decode()} at {next(ours, 'no line of attnkern')}")


class _Module(types.ModuleType):
    """What torch expects of `torch.cuda`."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def manual_seed_all(self, seed):
        """Without a generator of their own, operators draw from the CPU's."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _lstm_cell(from_input, from_hidden, cell, *biases):
    """torch runs an LSTM on any device but the CPU through this fused step. The last result is a workspace."""
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    write, keep, candidate, read = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


def _autocast(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def cast(x):
        dtype = torch.float32 if name in _FLOAT32 else torch.get_autocast_dtype(DEVICE)
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    def kernel(*args, **kwargs):
        with torch.autocast(DEVICE, enabled=False):
            return operator(*tree_map_only(torch.Tensor, cast, args), **kwargs)

    return kernel
