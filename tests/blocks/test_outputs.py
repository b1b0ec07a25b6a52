"""Reading and editing heads' outputs, and scans. Each is held to plain hooks on the output projection."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.testing import assert_close

import attnkern
from attnkern import Counterfactual, Output
from attnkern._models.sites import SiteOfModel
from tests.blocks import eager
from tests.blocks.runs import flags, generate, modules_of
from tests.models import CLOSE, HEADS, batch, build, sentences
from tools import toy_models

IDS, GROUPS = sentences((7, 7))[0], torch.tensor([[0, 1, 1, 2, 0, 2, 1], [1, 1, 0, 2, 2, 0, 1]])


@contextlib.contextmanager
def hooked(model, layer, change):
    """`change` gets and returns what goes into a Llama's output projection, as `[B, H, T, Dv]`."""

    def hook(module, args):
        return change(args[0].unflatten(2, (HEADS, -1)).transpose(1, 2).clone()).transpose(1, 2).flatten(2)

    with model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(hook):
        yield


@pytest.mark.parametrize("op", ["replace", "add", "multiply"])
@pytest.mark.parametrize("shape", [(), (8,), (1, 2, 1, 8), (2, 2, 7, 8)])
def test_an_output_edit_and_its_gradient(op, shape):
    model, value = build("llama", attn_implementation="sdpa"), torch.randn(shape, requires_grad=True)

    def change(x):
        part = x[:, [1, 3]]
        changed = {"replace": value.expand_as(part), "add": part + value, "multiply": part * value}[op]
        x[:, [1, 3], 4:] = changed[:, :, 4:]
        return x

    with attnkern.intervene(model, {0: Output(value, op, [1, 3], slice(4, None))}):
        found = model(IDS).logits
    with hooked(model, 0, change):
        expected = model(IDS).logits
    assert torch.equal(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), value) for x in (found, expected)), **CLOSE)


@pytest.mark.parametrize("queries", [flags([4, 5]), slice(-3, -1)])
def test_a_patched_prompt_needs_no_value_for_the_generated_tokens(queries):
    model, value = build("llama"), torch.randn(2, 4, 7, 8)
    with attnkern.intervene(model, Output(value, queries=queries)), attnkern.record(model, "output") as log:
        generate(model, "llama")
    assert torch.equal(log[1].output[:, :, 4:6], value[:, :, 4:6])
    with (
        pytest.raises(ValueError, match="covers 7 queries and does not reach position 7"),
        attnkern.intervene(model, Output(value)),
    ):
        generate(model, "llama")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Output(torch.ones(1, 4, 1, 8), heads=[0, 1]), r"\[B, 2 chosen heads, T, Dv\]"),
        (Output(torch.ones(5)), r"= \[2, 4, 7, 8\], not be \[1, 1, 1, 5\]"),
        (Output(torch.ones(1, 2, 1, 8), heads=[3, 1]), r"as a log does: \[1, 3\]"),
    ],
)
def test_a_value_that_does_not_fit_raises(edit, message):
    model = build("llama")
    with pytest.raises(ValueError, match=message), attnkern.intervene(model, edit):
        model(IDS)


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "attnkern"])
@pytest.mark.parametrize("rows", [None, slice(2, None, 2)])
def test_recorded_outputs_and_weights_lie_on_the_path_of_the_loss(implementation, rows):
    model = build("llama", attn_implementation=implementation)
    with attnkern.record(model, ["output", "weights"], heads=[0, 3], rows=rows) as log:
        loss = model(IDS).logits.sin().sum()
    with eager.edited(model, modules_of(model, "decoder")) as seen:
        plain = model(IDS).logits.sin().sum()
    first = next(model.parameters())
    *expected, rest = torch.autograd.grad(plain, [seen.outputs[0][0], seen[0][1], first])
    expected = [*(x[:, [0, 3]][:, :, rows or slice(None)] for x in expected), rest]
    assert_close(
        list(torch.autograd.grad(loss, [log[0].output, log[0].weights, first])), expected, atol=1e-3, rtol=1e-3
    )


def test_contributions_add_up_to_the_output():
    model, edits = build("gpt_oss"), [attnkern.knockout(slice(5, None), flags([4])), Output(2.0, "multiply", [1])]
    with (
        attnkern.intervene(model, edits),
        attnkern.record(model, ["contribution", "output", "weights", "value"], heads=[1, 2], groups=GROUPS) as log,
    ):
        model(IDS)
    found = log[1]
    expected = torch.einsum("bhts,bsg,bhsd->bhtgd", found.weights, F.one_hot(GROUPS).float(), found.value)
    assert_close(found.contribution, expected * torch.tensor([2, 1])[:, None, None, None], **CLOSE)
    assert_close(found.contribution.sum(3), found.output, **CLOSE)


def test_norm_weighted_statistics():
    model = build("llama")
    options = {"groups": GROUPS, "top_k": 2, "key_weights": "norm"}
    with attnkern.record(
        model, ["top_keys", "top_weights", "mass", "weights", "value"], heads={1: [0, 3]}, **options
    ) as log:
        generate(model, "llama")
    found, projection = log[1], model.model.layers[1].self_attn.o_proj.weight.T.unflatten(0, (HEADS, -1))[[0, 3]]
    weighted, real = found.weights * (found.value @ projection).norm(dim=3)[:, :, None], found.query_mask
    assert_close(found.top_weights.transpose(1, 2)[real], weighted.topk(2).values.transpose(1, 2)[real], **CLOSE)
    assert torch.equal(found.top_keys[..., 0].transpose(1, 2)[real], weighted.argmax(3).transpose(1, 2)[real])
    assert_close(found.mass.sum(3), weighted.sum(3), **CLOSE)
    assert log.table(["top_keys"]).column_names[-2:] == ["top_keys_0", "top_keys_1"]


def test_frozen_weights_pass_no_gradient_to_queries_or_keys():
    model = build("llama", attn_implementation="sdpa")
    with attnkern.intervene(model, "frozen", layers=[1]):
        logits = model(IDS).logits
    assert_close(logits, model(IDS).logits, **CLOSE)
    attention = model.model.layers[1].self_attn
    query, key, value = torch.autograd.grad(
        logits.sum(), [x.weight for x in (attention.q_proj, attention.k_proj, attention.v_proj)], materialize_grads=True
    )
    assert (bool(query.any()), bool(key.any()), bool(value.any())) == (False, False, True)


@pytest.mark.parametrize(
    ("family", "site", "path"),
    [
        ("llama", None, "model.layers.1.self_attn.o_proj"),
        ("gpt2", None, "transformer.h.1.attn.c_proj"),
        ("bert", None, "bert.encoder.layer.1.attention.output.dense"),
        ("t5", "cross", "decoder.block.1.layer.1.EncDecAttention.o"),
        ("marian", "encoder", "model.encoder.layers.1.self_attn.out_proj"),
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_the_output_projection(family, site, path, lora):
    model, seen = build(family), []
    if lora:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=[path], init_lora_weights=False, fan_in_fan_out=family == "gpt2")
        )
    layer = model.get_submodule(path)
    with (
        layer.register_forward_hook(lambda _, args, output: seen.append(output)),
        attnkern.record(model, "output", site) as log,
    ):
        model(**batch(family))
    found = torch.einsum("bhtd,hdw->btw", log[1].output, attnkern.output_projection(model, -1, site))
    assert_close(found, seen[0] - layer(torch.zeros(1, 1, 32)), **CLOSE)


def test_torchs_output_projection_and_one_that_is_gated():
    layer, x = nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), torch.randn(2, 5, 16)
    with attnkern.record(layer, "output") as log:
        result = layer.self_attn(x, x, x)[0]
    assert_close(
        torch.einsum("bhtd,hdw->btw", log[0].output, attnkern.output_projection(layer, 0)),
        result - layer.self_attn.out_proj.bias,
    )
    assert torch.autograd.grad(result.sum(), log[0].output)[0].any()
    with pytest.raises(NotImplementedError, match="changes its heads' outputs first"):
        attnkern.output_projection(toy_models.build("qwen3_next"), -1)


@pytest.fixture
def task():
    model = build("llama", num_hidden_layers=3, attn_implementation="sdpa")
    return model, lambda: model(IDS).logits[:, -1].log_softmax(-1)[:, 5].mean()


def test_a_scan_of_heads_is_that_of_plain_hooks(task):
    model, metric = task
    values = torch.randn(3, 1, HEADS, 1, 8)
    found = attnkern.scan(model, metric, {layer: Output(values[layer]) for layer in (0, 2)})
    assert (found.layers, found.baseline) == ((0, 2), metric().item())
    for row in found.table().to_pylist():
        layer, head = row["layer"], row["head"]
        with hooked(
            model,
            layer,
            lambda x, layer=layer, head=head: torch.where(
                (torch.arange(HEADS) == head)[:, None, None], values[layer], x
            ),
        ):
            assert row["value"] == pytest.approx(metric().item(), abs=1e-5)
    assert_close(
        torch.tensor(found.plot(Figure().subplots()).images[0].get_array().tolist()), found.values - found.baseline
    )


def test_a_scan_of_runs_of_layers(task):
    model, metric = task
    edit = attnkern.knockout(slice(-1, None), slice(2, 5))
    found = attnkern.scan(model, metric, edit, "layers", window=2)
    for value, layers in zip(found.values, ([0, 1], [1, 2]), strict=True):
        with attnkern.intervene(model, edit, layers=layers):
            assert_close(value, metric())
    assert found.table().select(["layer", "last_layer"]).to_pydict() == {"layer": [0, 1], "last_layer": [1, 2]}


@pytest.mark.parametrize("over", ["heads", "layers"])
@pytest.mark.parametrize("outer", [None, Output(0.5, "multiply", [1]), Counterfactual("uniform", [2])])
def test_the_gradient_method_is_exact_for_a_small_edit(task, over, outer):
    model, metric = task
    model.double().requires_grad_(False)
    edit = [attnkern.emphasize(slice(1, 4), 1.001, heads=[0, 1, 3]), Output(1.001, "multiply", [1, 3])]
    with contextlib.nullcontext() if outer is None else attnkern.intervene(model, outer):
        exact, estimate = (attnkern.scan(model, metric, edit, over, method=method) for method in ("exact", "gradient"))
    assert estimate.baseline == exact.baseline
    assert (exact.values - exact.baseline).nan_to_num().abs().max() > 1e-4
    assert_close(estimate.values, exact.values, atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"over": "tokens"}, "unknown value of over"),
        ({"window": 2}, "needs over='layers'"),
        ({"over": "layers", "window": 4}, "from 1 to the number"),
        ({"metric": lambda: torch.ones(2)}, r"one number, not a tensor of shape \[2\]"),
        ({"metric": lambda: 1.0, "method": "gradient"}, "needs a metric with a gradient"),
    ],
)
def test_a_bad_scan_raises(task, arguments, message):
    with pytest.raises(ValueError, match=message):
        attnkern.scan(**{"model": task[0], "metric": task[1], "edit": "zero_out", **arguments})


def mean_entropy(model):
    with attnkern.record(model, "entropy") as log:
        model(IDS)
    return log.mean("entropy").mean()


def with_other_inputs_under_an_edit(model):
    return model(IDS - int(hasattr(model.model.layers[0].self_attn, "_attnkern_blocks"))).logits.sum()


def cached_steps(model):
    first = model(IDS[:, :5])
    return model(IDS[:, 5:], past_key_values=first.past_key_values).logits.sum()


@pytest.mark.parametrize(
    ("family", "metric", "skips"),
    [
        ("gemma2", lambda model: model(IDS).logits.sum() - model(IDS[:1, :4]).logits.sum(), True),
        ("t5", lambda model: model(**batch("t5")).logits.sum(), True),
        ("llama", cached_steps, False),
        ("llama", with_other_inputs_under_an_edit, False),
        ("llama", mean_entropy, False),
        ("llama", lambda model: model(IDS, output_attentions=True).attentions[0].square().sum(), False),
        ("llama", lambda model: sum(x.values.sum() for x in model(IDS).past_key_values.layers), False),
    ],
)
def test_an_exact_scan_skips_only_the_layers_that_would_do_the_same_again(family, metric, skips, monkeypatch):
    model, results = build(family), []
    for replay in (SiteOfModel.replay, lambda self: None):
        monkeypatch.setattr(SiteOfModel, "replay", replay)
        with mock.patch.object(F, "linear", wraps=F.linear) as linear:
            results.append((attnkern.scan(model, lambda: metric(model), "uniform").values, linear.call_count))
    assert torch.equal(results[0][0], results[1][0])
    assert (results[0][1] < results[1][1]) == skips
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("frozen_is_inner", [False, True])
def test_freezing_keeps_another_blocks_weights(frozen_is_inner):
    model = build("llama", attn_implementation="sdpa")
    edits = [
        Counterfactual("zero_out_max", [1, 2], queries=slice(2, 5)),
        Counterfactual("frozen", [0, 1], queries=slice(4, None)),
    ]
    outer, inner = edits if frozen_is_inner else edits[::-1]
    with attnkern.intervene(model, outer), attnkern.intervene(model, inner):
        found = model(IDS).logits

    def scores(layer, x):
        visible = x.detach().masked_fill(torch.ones(7, 7).triu(1).bool(), -torch.inf)
        top = (
            F.one_hot(visible.argmax(3), 7).bool()
            & flags([1, 2], length=4)[..., None, None]
            & flags([2, 3, 4], length=7)[..., None]
        )
        return x.masked_fill(top, -torch.inf)

    def weights(layer, p):
        return torch.where(flags([0, 1], length=4)[..., None, None] & flags([4, 5, 6])[..., None], p.detach(), p)

    with eager.edited(model, modules_of(model, "decoder"), scores, weights):
        expected = model(IDS).logits
    assert_close(found, expected, **CLOSE)
    assert_close(*(torch.autograd.grad(x.sin().mean(), next(model.parameters())) for x in (found, expected)), **CLOSE)


def test_a_gradient_scan_raises_where_no_gradient_can_reach_the_heads(task):
    model, probe = task[0], nn.Linear(32, 1)

    def metric():
        return probe(torch.no_grad()(model.model)(IDS).last_hidden_state).sum()

    with pytest.raises(ValueError, match="needs a metric with a gradient"):
        attnkern.scan(model, metric, "zero_out", method="gradient")


def test_a_gradient_scan_of_torchs_frozen_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), 2).requires_grad_(False)
    x, edit = torch.randn(2, 5, 16), Output(1.01, "multiply")
    exact, estimate = (
        attnkern.scan(model, lambda: model(x)[..., 0].sum(), edit, method=method) for method in ("exact", "gradient")
    )
    assert (exact.values - exact.baseline).abs().amax(1).min() > 1e-3
    assert_close(estimate.values, exact.values, atol=1e-4, rtol=0)
