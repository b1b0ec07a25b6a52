"""Recording builds nothing of size `T × S`. `python -m bench.model_memory` measures the memory at full length."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkern
from bench import model_memory

LENGTH = 700  # longer than the windows, and than any layer is wide


class LargestResult(TorchDispatchMode):
    """The most elements that any operator's result has held in memory."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("family", model_memory.FAMILIES)
def test_no_tensor_has_an_entry_for_each_pair_of_tokens(family):
    model, late = model_memory.build(family), torch.arange(LENGTH)[None] > 600
    with LargestResult() as largest, attnkern.intervene(model, attnkern.knockout(late, late.flip(1)), "decoder"):
        logs = model_memory.record(model, LENGTH)
    model_memory.check(family, logs, LENGTH)
    assert largest.elements < LENGTH**2


def test_a_dense_mask_would_be_seen(monkeypatch):
    monkeypatch.setattr("attnkern._models.hf.masks.recognise", lambda function: None)
    model = model_memory.build("llama")
    with LargestResult() as largest:
        model_memory.record(model, LENGTH)
    assert largest.elements >= LENGTH**2
