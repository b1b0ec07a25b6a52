import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from attnkern import Compose, Counterfactual, attention, attention_weights, counterfactuals
from attnkern.backends import _cpu, accuracy
from tests.cases import COUNTERFACTUALS, LAYOUTS, MASKS, MODES, Case, check, random_case, tensors_of

DTYPES = (torch.float32, torch.float32, torch.float32, torch.float16, torch.bfloat16)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_random_calls(mode):
    for draw in range(30):
        check(random_case(mode + draw * len(MODES), longest=150 if draw % 5 == 0 else 40, dtypes=DTYPES), "cpu")


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("width", [8, 31, 80, 96, 256, 500, 1024])
@pytest.mark.parametrize("rows", [1, 7])
def test_widths(width, rows):
    check(Case("zero_out_max", rows=rows, width=width, mask="padding", also="multiply"), "cpu")


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("op", [None, "add", "multiply", "average"])
def test_equal_keys_tie_exactly_wherever_they_lie(rows, op):
    query, key = torch.randn(1, 40, rows, 83), torch.randn(83).repeat(1, 40, 150, 1)
    compose = op and Compose(torch.full((1, rows, 150), 0.3), op)
    weights = attention_weights(query, key, compose=compose, counterfactual="only_max", backend="cpu")
    assert (weights[..., 0] == 1).all()


@pytest.mark.parametrize("mode", ["multiply-scores", "keep_max_uniform", "random_permute"])
def test_long_rows(mode):
    check(Case(mode, batch=1, rows=140, keys=1100, mask="holes", causal="bottom_right"), "cpu")


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_few_rows_of_a_wide_head(mode):
    for draw, rows in enumerate((1, 1, 2)):
        check(random_case(mode + draw * len(MODES), rows=rows, keys=21, widths=(139, 144), weights=False), "cpu")


def test_one_long_row_of_a_wide_head():
    check(Case(batch=1, heads=1, rows=1, keys=3000, width=139), "cpu")


@pytest.mark.parametrize("mode", ["uniform", "keep_max_uniform", "only_max", "last_state"])
@pytest.mark.parametrize("mask", MASKS)
def test_flat_weights_reach_the_values_from_several_panels(mode, mask):
    layout = LAYOUTS[MASKS.index(mask) % 2]  # summed in place, or in scratch memory
    check(Case(mode, 3, 4, 2, 70, 9, mask=mask, chosen=(0, 1, 3), layout=layout), "cpu")


@pytest.mark.parametrize("mode", [None, "zero_out_max"])
def test_a_row_with_no_weight_is_zero_whatever_the_values_hold(mode):
    query, key, value = torch.randn(3, 1, 1, 5, 20)
    mask = torch.tensor([True, False, True, True, True]).view(5, 1)
    output = attention(query, key, value.fill_(torch.inf), mask, counterfactual=mode, backend="cpu")
    assert (output[0, 0, 1] == 0).all()
    assert not output[0, 0, 0].isfinite().any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "dropout_p"), [(torch.float32, 0.0), (torch.float32, 0.3), (torch.float16, 0.0)])
def test_outputs_of_one_kind_are_differentiated_together(layout, dtype, dropout_p):
    tensors = tensors_of(Case("only_max", 2, 4, 2, width=19, mask="rows", layout=layout, dtype=dtype))
    mask = tensors.pop("attn_mask")
    kinds = [*(Counterfactual(kind, [1, 2]) for kind in COUNTERFACTUALS), "uniform", "only_max", None]
    kinds.append(Counterfactual("random_permute", [1], 7))
    grads = [torch.empty_like(tensors["query"]).normal_() for _ in kinds]

    def gradients(backend, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in tensors.values()]
        torch.manual_seed(1)
        outputs = counterfactuals(*leaves, mask, dropout_p, kinds=kinds, enable_gqa=True, backend=backend)
        return torch.autograd.grad(outputs, leaves, [grad.to(dtype) for grad in grads])

    results = gradients("cpu", dtype), gradients("reference", dtype), gradients("reference", torch.float64)
    assert [accuracy.violation(*each, gradient=True) for each in zip(*results, strict=True)] == [None] * 3


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.4}])
def test_several_kinds_equal_one_at_a_time(options):
    inputs = [torch.randn(2, 2, 9, 8, requires_grad=True) for _ in range(3)]
    mask = torch.arange(9) < torch.tensor([9, 6]).view(2, 1, 1, 1)
    kinds = [*COUNTERFACTUALS, None, Counterfactual("random_permute", [1], 5), Counterfactual("zero_out_max", [0])]
    grads = torch.randn(len(kinds), 2, 2, 9, 8)
    bias, maps = (torch.randn(shape, requires_grad=True) for shape in ((1, 2, 1, 9), (2, 9, 9)))
    options = {**options, "bias": bias, "compose": Compose(maps, "multiply", [1])}

    def alone(kind):
        torch.manual_seed(1)
        return attention(*inputs, mask, counterfactual=kind, backend="reference", **options)

    expected = torch.stack([alone(kind) for kind in kinds])
    torch.manual_seed(1)
    got = torch.stack(counterfactuals(*inputs, mask, kinds=kinds, backend="cpu", **options))
    assert_close(got, expected)
    leaves = [*inputs, options["bias"], options["compose"].map]
    assert_close(torch.autograd.grad(got, leaves, grads), torch.autograd.grad(expected, leaves, grads))


@pytest.mark.parametrize("mode", ["replace-scores", "replace-weights"])
@pytest.mark.parametrize(("mask", "causal"), [(None, None), ("padding", "top_left"), ("rows", None)])
@pytest.mark.parametrize(("threads", "batch", "rows"), [(1, 3, 140), (3, 3, 140), (1, 9, 20), (2, 16, 70)])
def test_heads_share_the_weights_that_a_map_replaces(set_threads, threads, batch, rows, mode, mask, causal):
    set_threads(threads)
    case = Case(mode, batch, 6, 3, rows, 75, mask=mask, causal=causal, layout="transposed")
    check(case, "cpu")
    check(replace(case, needs=("query", "value")), "cpu")


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("batch", [1, 2, 7])
def test_heads_that_share_their_weights_are_divided_among_threads(set_threads, threads, batch):
    set_threads(threads)
    for needs in (("value",), ("value", "map")):
        check(Case("replace-scores", batch, 12, 6, 70, 40, causal="bottom_right", map="TS", needs=needs), "cpu")


@pytest.mark.parametrize("mode", MODES)
def test_one_task_takes_all_the_heads_of_a_sentence(set_threads, mode):
    set_threads(1)
    check(Case(mode, 9, 4, 2, mask="holes", chosen=(0, 3), needs=("query", "key", "value")), "cpu")


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize(
    ("bias", "maps"), [(None, "BHTS"), (None, "BTS"), ("HTS", "BHTS"), ("HTS", "BTS"), ("S", "BT")]
)
def test_threads_sum_shared_gradients(set_threads, threads, batch, bias, maps):
    set_threads(threads)
    check(Case("multiply-scores", batch, 6, 3, 83, 70, bias=bias, map=maps, causal="top_left"), "cpu")


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("mode", ["multiply-scores", "replace-weights", "keep_max_uniform"])
def test_later_bands_add_to_keys_that_the_first_did_not_see(set_threads, mode, layout):
    set_threads(3)
    check(Case(mode, 1, 3, rows=140, keys=150, bias="TS", causal="top_left", layout=layout), "cpu")


def test_threads_give_the_same_bits_every_time(set_threads):
    set_threads(4)
    shapes = [(3, 4, 100, 32)] * 3 + [(1, 4, 100, 100), (3, 100, 100)]
    *inputs, bias, maps = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def run():
        output = attention(*inputs, bias=bias, compose=Compose(maps, "multiply"), backend="cpu")
        return output, torch.autograd.grad(output, leaves, output.detach())

    first = run()
    with ThreadPoolExecutor(3) as pool:
        for again in [pool.submit(run) for _ in range(9)]:
            assert_close(again.result(), first, rtol=0, atol=0)


def test_a_learned_bias_gets_its_gradient_summed_over_a_large_batch():
    check(Case(batch=64, bias="HTS", mask="float_padding"), "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_widened_exactly(dtype):
    maps = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1, 1)
    one = torch.ones(len(maps), 1, 1, 1)
    got = attention(one, one, one, compose=Compose(maps, "replace", on="weights"), backend="cpu")
    assert_close(got.flatten(), maps.float().flatten(), rtol=0, atol=0, equal_nan=True)


def test_offsets_beyond_32_bits():
    rows = 130  # the last one starts past 2**31 elements; only the pages that are written take memory
    spread = torch.empty((rows - 1) * 2**24 + 8, dtype=torch.float16).as_strided((1, 1, rows, 8), (0, 0, 2**24, 1))
    compact = torch.randn(spread.shape, dtype=torch.float16)
    spread.copy_(compact)
    assert torch.equal(attention(spread, spread, spread, backend="cpu"), attention(*[compact] * 3, backend="cpu"))


def test_more_than_65535_heads_in_a_batch():
    x = torch.randn(8193, 8, 2, 4)
    halves = [attention(half, half, half, backend="cpu") for half in x.chunk(2)]
    assert torch.equal(attention(x, x, x, backend="cpu"), torch.cat(halves))


def test_the_padded_tail_is_not_read():
    query, key, value = torch.randn(3, 1, 2, 40, 16)
    expected = attention(query, key[:, :, :11], value[:, :, :11], backend="cpu")
    key[:, :, 11:] = value[:, :, 11:] = torch.nan
    assert torch.equal(attention(query, key, value, torch.arange(40) < 11, backend="cpu"), expected)


def test_sizes_that_cannot_be_served_raise():
    one = torch.ones(1, 1, 1, 1)
    with pytest.raises(ValueError, match="keys"):
        attention(one, *[one.expand(1, 1, 2**31, 1)] * 2, backend="cpu")
    freed = torch.ones(1, 1, 2, 1)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        attention(one, freed, freed, backend="cpu")


def test_python_runs_while_a_kernel_does(monkeypatch):
    """With switching all but off, the main thread can run again only once the worker gives up the GIL itself."""
    inside, kernel = [], _cpu._kernels.Passes.forward
    entered = threading.Event()

    def watched(*args):
        inside.append(True)
        entered.set()
        kernel(*args)
        inside.clear()

    monkeypatch.setattr(_cpu._kernels.Passes, "forward", watched)
    x = torch.randn(1, 8, 2048, 64)
    worker = threading.Thread(target=attention, args=(x, x, x))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        assert entered.wait(60)
        assert inside
    finally:
        sys.setswitchinterval(interval)
        worker.join()


MEMORY = """
import re, torch, attnkern
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 2**10
def step(length):
    shapes = [(1, 8, length, 64)] * 4 + [(1, length, length)]
    grad, *leaves = (torch.randn(shape, requires_grad=True) for shape in shapes)
    before = peak()
    compose = attnkern.Compose(leaves[3], "multiply")
    output = attnkern.attention(*leaves[:3], compose=compose, counterfactual="zero_out_max", backend="cpu")
    results = output, *torch.autograd.grad(output, leaves, grad)
    return peak() - before - sum(x.nbytes for x in results) / 2**20
torch.set_num_threads(4)
step(8)
print(step(8192))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_at_length_8192_stores_no_scores():
    extra_mib = float(subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, check=True).stdout)
    assert 0 < extra_mib < 150  # one tensor of scores would be 2,048


def test_an_unknown_instruction_set_is_refused():
    script = "import torch, attnkern; attnkern.attention(*torch.ones(3, 1, 1))"
    env = {**os.environ, "ATTNKERN_CPU_ISA": "mmx"}
    run = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "ATTNKERN_CPU_ISA is 'mmx'" in run.stderr


def test_without_the_extension_the_warning_says_what_to_install():
    script = "import sys; sys.modules['attnkern.backends._cpu_kernels'] = None; import torch, attnkern;"
    script += "print(attnkern.attention(*torch.ones(3, 1, 1, 1, 1)).item())"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "1.0\n"
    assert "takes a C++ compiler" in run.stderr
