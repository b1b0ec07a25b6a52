import copy
import warnings

import pytest
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnkern
from attnkern import Compose, Counterfactual
from tests.blocks import eager
from tests.blocks.runs import LENGTH, STEPS, flags, generate, modules_of
from tests.models import CLOSE, DECODERS, batch, build, sentences

pytestmark = pytest.mark.filterwarnings("error:.*(attnkern|recorded):UserWarning")
STATS = ["entropy", "top_key", "top_weight", "mass", "weight_at", "received", "weights"]
GROUPS = torch.tensor([[0, 1, 1, 2, 0, 2, 1, 0, 3], [1, 1, 0, 2, 2, 0, 1, 2, 0]])
AT = torch.tensor([[0, 0, 1, -1, 2, 5, 0, 6, 6], [0, 1, 2, 3, 2, 6, 4, 2, 5]])
LABELS = {"groups": GROUPS, "at": AT}


def assert_recorded(found, softmax, applied, mask, heads=(0, 1, 2, 3), positions=None):
    """`softmax` and `applied` cover the whole sequence. `mask` is false at its padded queries, which may differ."""
    seqlen_q, seqlen_k = softmax.shape[2:]
    positions = list(range(seqlen_q) if positions is None else positions)
    p, applied = (x[:, list(heads)][:, :, positions] for x in (softmax, applied))
    at, mask = eager.padded(AT, seqlen_q, -1)[:, None, positions, None], mask[:, positions].bool()
    expected = {
        "entropy": eager.entropy(p),
        "top_key": p.argmax(-1),
        "top_weight": p.amax(-1),
        "mass": p @ nn.functional.one_hot(eager.padded(GROUPS, seqlen_k), 4).float()[:, None],
        "weight_at": (p * (torch.arange(seqlen_k) == at)).sum(-1),
        "weights": applied,
    }
    assert (found.heads, found.positions.tolist(), found.lse) == (tuple(heads), positions, None)
    assert torch.equal(found.query_mask, mask)
    assert_close(
        {name: getattr(found, name).transpose(1, 2)[mask] for name in expected},
        {name: x.transpose(1, 2)[mask] for name, x in expected.items()},
        **CLOSE,
    )
    assert_close(found.received, (p * mask[:, None, :, None]).sum(2), **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", *DECODERS])
@pytest.mark.parametrize("cache", [None, "static"])
def test_cached_steps_join_into_what_one_eager_pass_gives(family, cache):
    model = build(family)
    with attnkern.record(model, STATS, **LABELS) as log:
        logits, whole = generate(model, family, cache_implementation=cache)
    assert torch.equal(logits, generate(model, family, cache_implementation=cache)[0])
    with eager.edited(model, modules_of(model, "decoder")) as seen:
        model(**whole)
    assert list(log) == [0, 1]
    for layer, found in log.items():
        assert_recorded(found, *seen[layer], whole["attention_mask"])
        assert torch.equal(found.key_mask, whole["attention_mask"].bool())


@pytest.mark.parametrize("family", ["t5", "t5gemma"])
@pytest.mark.parametrize("site", ["encoder", "decoder", "cross"])
@pytest.mark.parametrize("generates", [False, True])
def test_each_site_of_an_encoder_decoder(family, site, generates):
    model, whole = build(family), batch(family, (7, 5), (4, 6))
    with attnkern.record(model, STATS, site, layers=[-1], **LABELS) as log:
        if generates:
            whole = generate(model, family)[1]
        else:
            model(**whole)
    with eager.edited(model, modules_of(model, site)) as seen:
        model(**whole)
    mask = whole["attention_mask"] if site == "encoder" else whole.get("decoder_attention_mask", torch.ones(2, STEPS))
    assert list(log) == [1]
    assert_recorded(log[-1], *seen[1], mask)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("record_is_outer", [False, True])
@pytest.mark.parametrize(
    ("rows", "positions"), [(None, None), (slice(-1, None), range(6, LENGTH)), (slice(1, 6, 2), [1, 3, 5])]
)
def test_some_heads_and_rows_under_an_intervention(family, record_is_outer, rows, positions):
    model, queries, keys, map_ = build(family), flags([3, 6, 8]), flags([2, 5]), torch.rand(2, LENGTH, LENGTH)
    edits = [
        attnkern.knockout(queries, keys),
        Counterfactual("zero_out", heads=[1], queries=queries),
        Compose(map_, "multiply", heads=[3], on="weights"),
    ]
    record = attnkern.record(model, STATS, heads=[3, 1, 2], rows=rows, **LABELS)
    with record if record_is_outer else attnkern.intervene(model, edits) as outer:  # noqa: SIM117
        with attnkern.intervene(model, edits) if record_is_outer else record as inner:
            logits, whole = generate(model, family)

    def weights(layer, p):
        p[:, 1, [3, 6, 8]] = 0
        p[:, 3] *= map_
        return p

    modules = modules_of(model, "decoder")
    with (
        torch.no_grad(),
        eager.edited(model, modules, lambda _, x: eager.knocked_out(x, queries, keys), weights) as seen,
    ):
        assert_close(logits, model(**whole).logits[:, -STEPS:], **CLOSE)
    for layer, found in (outer if record_is_outer else inner).items():
        assert_recorded(found, *seen[layer], whole["attention_mask"], (1, 2, 3), positions)


def test_rows_of_packed_sentences():
    model = attnkern.patch(build("mistral"))
    collate = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": part[0]} for part in sentences((9,))[0].split([6, 3], 1)])
    with attnkern.record(model, "weights", heads=[2], rows=slice(4, 8)) as log:
        expected = model(**inputs, output_attentions=True).attentions[1]
    assert_close(log[1].weights, expected[:, [2], 4:8])
    assert not log[1].weights[..., 2:, :6].any()


def test_a_second_sequence_is_never_joined():
    model, ids = build("llama"), sentences((6, 6))[0]
    with torch.no_grad(), attnkern.record(model, "entropy") as log:
        first, second = (model(x[None, :4]).past_key_values for x in ids)
        copied = copy.deepcopy(first)
        for row, cache in ((0, first), (1, second), (0, copied)):
            model(ids[[row], 4:], past_key_values=cache)
        first.crop(-1)
        model(ids[:1, 5:], past_key_values=first)
        model(ids)
    with pytest.raises(ValueError, match="ran 5 sequences"):
        log[0]
    *parts, whole = (sequence[1] for sequence in log.sequences)
    assert [x.positions.tolist() for x in parts] == [[*range(6)], [*range(6)], [4, 5], [5]]
    for part, row in zip(parts, (0, 1, 0, 0), strict=True):
        assert_close(part.entropy[0], whole.entropy[row, :, part.positions], **CLOSE)


def test_gradients_and_dropout_are_the_same_under_checkpointing():
    model, inputs = build("llama", attention_dropout=0.3).train(), {**batch("llama"), "use_cache": False}
    leaves = list(model.parameters())

    def run(backward_inside):
        torch.manual_seed(1)
        with attnkern.record(model, "entropy") as log:
            logits = model(**inputs).logits
            loss = logits.square().mean() + log[1].entropy.mean()
            gradients = torch.autograd.grad(loss, leaves) if backward_inside else None
        assert log[1].entropy.shape == (3, 4, 7)
        return logits, gradients or torch.autograd.grad(loss, leaves)

    expected = run(False)
    torch.manual_seed(1)
    assert torch.equal(model(**inputs).logits, expected[0])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close([run(False), run(True)], [expected, expected], **CLOSE)


def test_the_gradient_of_a_statistic_is_eager_attentions():
    model, ids = build("gemma2"), sentences((9, 9))[0]
    with attnkern.record(model, "entropy") as log:
        model(ids)
    with eager.edited(model, modules_of(model, "decoder")) as seen:
        model(ids)
    losses = log[1].entropy.mean(), eager.entropy(seen[1][0]).mean()
    assert_close(*(torch.autograd.grad(x, next(model.parameters())) for x in losses), **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_and_one_around_it(reentrant):
    layer = attnkern.patch(nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True))

    def loss(x):
        with attnkern.record(layer, "entropy") as log:
            return layer(x).sin().sum() + log[0].entropy.sum()

    x = torch.randn(2, 5, 16, requires_grad=True)
    with attnkern.record(layer, "lse") as outer:
        checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert_close(x.grad, torch.autograd.grad(loss(x), x)[0])
    assert outer[0].lse.shape == (2, 2, 5)


def test_torchs_layers_and_their_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]])
    _, expected = model.layers[0].self_attn(x, x, x, padding, average_attn_weights=False)
    with attnkern.record(model, STATS, **LABELS) as log:
        model(x, src_key_padding_mask=padding)
        assert_recorded(log[0], expected, expected, ~padding)
        model(x)
    assert [list(sequence) for sequence in log.sequences] == [[0, 1], [0, 1]]


def test_layers_that_share_a_module_are_told_apart():
    sizes = {"embedding_size": 8, "hidden_size": 16, "intermediate_size": 8, "initializer_range": 0.5}
    model = tf.AlbertModel(tf.AlbertConfig(vocab_size=48, **sizes, num_hidden_layers=3, num_attention_heads=2)).eval()
    with attnkern.record(model, "weights") as log:
        expected = model(sentences((5, 5))[0], output_attentions=True).attentions
    assert_close([found.weights for found in log.values()], list(expected))


def test_a_compiled_model_is_recorded():
    model, ids = attnkern.patch(build("llama", num_hidden_layers=1)), sentences((6, 6))[0]
    compiled, cache = torch.compile(model, backend="eager"), tf.StaticCache(model.config, 8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), attnkern.record(model, "entropy") as log:
        model(ids[:, :5], past_key_values=cache)
        compiled(ids[:, 5:], past_key_values=cache)
        model(ids)
    torch.compiler.reset()
    assert_close(*(sequence[0].entropy for sequence in log.sequences), **CLOSE)


def test_a_compiled_model_is_recorded_under_padding_and_an_edit():
    model, inputs = attnkern.patch(build("llama", num_hidden_layers=1)), batch("llama")
    edit = attnkern.Counterfactual("uniform", heads=[0], keys=inputs["input_ids"] % 2 == 0)
    with torch.no_grad(), attnkern.intervene(model, edit), attnkern.record(model, "weights") as log:
        model(**inputs)
        with warnings.catch_warnings(action="ignore"):
            torch.compile(model, backend="eager")(**inputs)
    torch.compiler.reset()
    assert_close(*(sequence[0].weights for sequence in log.sequences), **CLOSE)


def test_a_copy_that_was_made_in_a_block_is_free():
    model, inputs = build("llama"), batch("llama")
    with attnkern.record(model, "entropy") as log:
        duplicate = copy.deepcopy(model)
        model(**inputs)
        duplicate(**inputs)
    assert len(log.sequences) == 1
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    with attnkern.record(duplicate, "entropy") as other:
        duplicate(**inputs)
    assert torch.equal(other[1].entropy, log[1].entropy)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"stats": ["sharpness"]}, ValueError, "unknown statistic 'sharpness'.*weights"),
        ({"stats": []}, ValueError, "stats is empty"),
        ({"stats": "mass"}, ValueError, "needs groups="),
        ({"at": AT}, ValueError, "needs 'weight_at'"),
        ({"stats": "mass", "groups": -GROUPS}, ValueError, "groups holds -3"),
        ({"stats": "mass", "groups": GROUPS.float()}, TypeError, "integer or bool"),
        ({"stats": "weight_at", "at": AT - 1}, ValueError, "at holds -2"),
        ({"rows": -1}, TypeError, "must be a slice"),
        ({"rows": slice(None, None, -1)}, ValueError, "run forwards"),
        ({"heads": [4]}, ValueError, "heads are 0 to 3"),
        ({"layers": [2]}, ValueError, "0 to 1"),
        ({"site": "cross"}, ValueError, "it has 'decoder'"),
    ],
)
def test_a_bad_request_raises_and_changes_nothing(arguments, error, message):
    model = build("gpt2")
    with pytest.raises(error, match=message), attnkern.record(model, **{"stats": "entropy", **arguments}):
        pass
    assert model.config._attn_implementation == "eager"
