import pytest
import torch

from attnkern.backends.accuracy import violation
from tests.cases import MODES, Case, evaluate, tensors_of


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck(mode):
    case = Case(mode, 1, 2, 1, 3, 4, 2, mask="float", bias="HTS", chosen=(1,), dropout_p=0.2, dtype=torch.float64)
    tensors = {name: x.requires_grad_() for name, x in tensors_of(case).items()}

    def run(*values):
        return evaluate(case, dict(zip(tensors, values, strict=True)), "reference")

    assert torch.autograd.gradcheck(run, tuple(tensors.values()))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-5), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_the_accuracy_rule_rejects_planted_faults(dtype, size):
    case = Case("multiply-scores", dtype=dtype)
    tensors = tensors_of(case)
    ref = evaluate(case, tensors, "reference")
    ref64 = evaluate(case, {name: x.double() for name, x in tensors.items()}, "reference")
    terms = tensors["value"].abs().max().item()
    assert violation(ref64.to(dtype), ref, ref64, terms=terms) is None

    for change in (2 * size, torch.nan):
        faulty = ref.clone()
        faulty[1, 1, 3, 5] += change
        assert violation(faulty, ref, ref64, terms=terms)
    last_key_lost = evaluate(case, {**tensors, "attn_mask": torch.arange(case.keys) < case.keys - 1}, "reference")
    assert violation(last_key_lost, ref, ref64, gradient=True, terms=terms)
