"""`intervene` with a list or a dict, and on attnkern.nn's modules."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, GroupMap
from tests.blocks import eager
from tests.blocks.runs import flags, modules_of
from tests.models import CLOSE, HEADS, batch, build, sentences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAST, EARLY, MIDDLE = flags([8]), flags([1, 2]), flags([3, 6], [4, 7])


def assert_as_eager(family, intervention, leaves=(), **edits):
    """The logits, the returned weights, and the gradients of the first parameter and of `leaves`."""
    model, ids = build(family), sentences((9, 9))[0]
    leaves = [next(model.parameters()), *leaves]
    with attnkern.intervene(model, intervention):
        found = model(ids, output_attentions=True)
    with eager.edited(model, modules_of(model, "decoder"), **edits) as seen:
        expected = model(ids).logits
    assert_close(found.logits, expected, **CLOSE)
    assert_close(found.attentions, tuple(applied for _, applied in seen.values()), **CLOSE)
    assert_close(*(torch.autograd.grad(x.sin().mean(), leaves) for x in (found.logits, expected)), **CLOSE)


def test_a_dict_gives_each_layer_its_own():
    def weights(layer, p):
        p[:, [[0, 3], [2]][layer], 8] = 0
        return p

    zeroed = [Counterfactual("zero_out", heads=heads, queries=LAST) for heads in ([0, 3], [2])]
    edits = {0: zeroed[0], -1: [zeroed[1], attnkern.knockout(LAST, EARLY)]}
    assert_as_eager("llama", edits, weights=weights, scores=lambda n, x: eager.knocked_out(x, LAST, EARLY) if n else x)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_each_head_gets_what_names_it(family):
    map_ = torch.rand(2, HEADS, 9, 9).tril().triu(-3).requires_grad_()

    def scores(layer, x):
        x = eager.knocked_out(x, LAST, EARLY, [0, 1])
        x[:, 1:] += eager.padded(MIDDLE, 9)[:, None, None] * torch.tensor(3.0).log()
        return x

    def weights(layer, p):
        return torch.stack([p[:, 0], 0 * p[:, 1], p[:, 2] * map_[:, 2], p[:, 3]], 1)

    edits = [
        attnkern.knockout(LAST, EARLY, heads=[0, 1]),
        attnkern.emphasize(MIDDLE, 3, heads=slice(1, None)),
        Counterfactual("zero_out", heads=[1]),
        Counterfactual("zero_out", heads=[-3]),
        Compose(map_, "multiply", heads=[2], on="weights"),
    ]
    assert_as_eager(family, edits, [map_], scores=scores, weights=weights)


@pytest.mark.parametrize("op", ["add", "multiply"])
@pytest.mark.parametrize("with_dense", [False, True])
def test_maps_on_the_scores_apply_in_turn(op, with_dense):
    tables = [torch.rand(shape).add(0.5).requires_grad_() for shape in ((7, 6), (1, HEADS, 5, 8), (1, 3))]
    labels = [[torch.randint(count, (2, 9)) for count in table.shape[-2:]] for table in tables]
    labels[2][0], dense = None, torch.rand(2, 9, 9) + 0.5

    def scores(layer, x):
        for table, (queries, keys) in zip(tables, labels, strict=True):
            rows = 0 if queries is None else queries[:, :, None]
            map_ = table[..., rows, keys[:, None, :]]
            map_ = map_[:, None] if table.dim() == 2 else map_[0].transpose(0, 1)
            x = x + map_ if op == "add" else x * map_
        return x if not with_dense else x + dense[:, None] if op == "add" else x * dense[:, None]

    maps = [GroupMap(table, *pair) for table, pair in zip(tables, labels, strict=True)] + [dense] * with_dense
    assert_as_eager("llama", [Compose(x, op) for x in maps], tables, scores=scores)


def test_a_map_joins_an_injected_one():
    model, inputs, maps = build("marian"), batch("marian"), torch.rand(3, 6, 7)
    with attnkern.intervene(model, [Compose(maps), attnkern.knockout(MIDDLE[:1], EARLY)]):
        expected = model(**inputs).logits
    with attnkern.intervene(attnkern.inject(model, "add", "cross"), attnkern.knockout(MIDDLE[:1], EARLY)):
        assert_close(model(**inputs, attribution=maps).logits, expected, **CLOSE)


ONES = torch.ones(1, 9, 9)


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        (["uniform", Counterfactual("zero_out", heads=[2])], {}, ValueError, r"weights of heads \[2\]"),
        ([Counterfactual(kind, queries=LAST) for kind in ("zero_out", "uniform")], {}, ValueError, "different things"),
        (
            [Counterfactual("zero_out", queries=LAST), Counterfactual("uniform", queries=slice(5, None))],
            {},
            ValueError,
            "different things",
        ),
        ([Counterfactual("random_permute", seed=x) for x in (1, 2)], {}, ValueError, "different things"),
        (["uniform", Compose(ONES, on="weights")], {}, ValueError, "'uniform' and a map under 'add'"),
        ([Compose(x, on="weights") for x in (ONES, 2 * ONES)], {}, ValueError, "different things"),
        ([Compose(ONES), Compose(ONES, "replace")], {}, ValueError, "all add, or all multiply"),
        ([], {}, ValueError, "list of interventions is empty"),
        ({}, {}, ValueError, "dict of interventions is empty"),
        ({0: "uniform"}, {"layers": [0]}, ValueError, "leave layers out"),
        ({1: "uniform", -1: "zero_out"}, {}, ValueError, "twice"),
        ({2: "uniform"}, {}, ValueError, "0 to 1"),
        ({"0": "uniform"}, {}, TypeError, "integer layer"),
        (GroupMap(torch.ones(1, 1)), {}, TypeError, "attnkern.Compose"),
        (Compose(GroupMap(torch.ones(2, 2), torch.tensor([[0, 2]]))), {}, ValueError, "queries holds 2"),
        (Compose(ONES, heads=[4]), {}, ValueError, "heads are 0 to 3"),
        ("uniform", {"site": "cross"}, ValueError, "it has 'decoder'"),
    ],
)
def test_what_cannot_be_done_raises_and_changes_nothing(given, options, error, message):
    model = build("gpt2")
    with pytest.raises(error, match=message), attnkern.intervene(model, given, **options):
        pass
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("patched", [False, True])
def test_nested_blocks_act_as_a_list(patched):
    model, ids = attnkern.patch(build("gpt2")) if patched else build("gpt2"), sentences((9, 9))[0]
    edits = attnkern.knockout(LAST, EARLY), attnkern.emphasize(MIDDLE, 3), Counterfactual("zero_out", heads=[1])
    with attnkern.intervene(model, edits):
        expected = model(ids).logits
    with attnkern.intervene(model, edits[0]), attnkern.intervene(model, edits[1]), attnkern.intervene(model, edits[2]):
        found = model(ids, output_attentions=True)
    assert torch.equal(found.logits, expected)
    assert not found.attentions[0][:, :, 8, 1:3].any()


def test_the_inner_block_holds_only_on_its_own_heads_and_rows():
    model, ids = build("llama"), sentences((9, 9))[0]
    outer, inner = (
        Counterfactual("zero_out", [0, 1], queries=slice(2, 6)),
        Counterfactual("last_state", [1, 2], queries=slice(4, 8)),
    )
    with attnkern.intervene(model, outer), attnkern.intervene(model, inner):
        found = model(ids).logits

    def weights(layer, p):
        p[:, :2, 2:6] = 0
        p[:, 1:3, 4:8] = torch.eye(9)[4:8]
        return p

    with eager.edited(model, modules_of(model, "decoder"), weights=weights):
        assert_close(found, model(ids).logits, **CLOSE)


def test_a_list_gives_one_head_different_weights_on_different_rows():
    def weights(layer, p):
        p[:, :, 8], p[:, :, 1:3] = 0, torch.eye(9)[1:3]
        return p

    assert_as_eager(
        "llama",
        [Counterfactual("zero_out", queries=LAST), Counterfactual("last_state", queries=slice(1, 3))],
        weights=weights,
    )


def test_nested_maps_that_cannot_combine_raise_and_leave_the_outer_block_whole():
    model, ids = build("gpt2"), sentences((9, 9))[0]
    with attnkern.intervene(model, attnkern.knockout(LAST, EARLY)):
        expected = model(ids).logits
        with (
            pytest.raises(ValueError, match="all add, or all multiply"),
            attnkern.intervene(model, Compose(ONES, "replace")),
        ):
            pass
        assert torch.equal(model(ids).logits, expected)


def test_a_site_that_is_left_out_is_cross_among_several():
    model, inputs = build("marian"), batch("marian")
    with attnkern.intervene(model, "zero_out"), attnkern.record(model, "weights") as log:
        found = model(**inputs, output_attentions=True)
    assert not any(x.any() for x in (*found.cross_attentions, log[0].weights))
    assert all(x.any() for x in (*found.encoder_attentions, *found.decoder_attentions))


def test_torchs_layers_take_a_knockout():
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), 2)
    model, x = copy.deepcopy(plain), torch.randn(2, 9, 16)
    with attnkern.intervene(model, attnkern.knockout(LAST, EARLY)):
        assert_close(model(x), plain(x, mask=LAST.T & eager.padded(EARLY, 9)), **CLOSE)


def test_a_models_own_modules_count_as_layers():
    modules, x = nn.ModuleList(attnkern.nn.MultiheadAttention(16, 4) for _ in range(2)), torch.randn(9, 2, 16)
    mask, own = LAST.T & eager.padded(EARLY, 9), {"counterfactual": Counterfactual("only_max", heads=[0])}
    expected = modules[0](x, x, x), modules[1](x, x, x, attn_mask=mask, **own)
    with attnkern.intervene(modules, {1: [attnkern.knockout(LAST, EARLY), Counterfactual("uniform", heads=[0])]}):
        assert_close((modules[0](x, x, x), modules[1](x, x, x, **own)), expected)


def test_luong_attention():
    module, states, memory = attnkern.nn.LuongAttention(8), torch.randn(2, 9, 8), torch.randn(2, 4, 8)
    scores = (states @ module.weight @ memory.mT)[:, None]
    with attnkern.intervene(module, attnkern.knockout(LAST, EARLY)):
        assert_close(module(states, memory)[0], eager.knocked_out(scores, LAST, EARLY)[:, 0].softmax(-1) @ memory)
        with pytest.raises(ValueError, match="which step it is"):
            module(states[:, 0], memory)
        with pytest.raises(RuntimeError, match="would ignore the enclosing"):
            module.counterfactuals(states, memory, kinds=["uniform"])
    with attnkern.intervene(module, attnkern.knockout(None, EARLY)), attnkern.record(module, "top_key") as log:
        module(states[:, 0], memory), module(states[:, 1], memory)
    found = torch.cat([sequence[0].top_key for sequence in log.sequences], 2)
    assert torch.equal(found, 3 * scores[:, :, :2, [0, 3]].argmax(-1))
