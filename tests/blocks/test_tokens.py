"""A block knows which token each query and key is, or raises."""

import gc

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual
from tests.blocks import eager
from tests.blocks.runs import flags, modules_of
from tests.models import CLOSE, PAD, batch, build, prompts, sentences

pytestmark = pytest.mark.filterwarnings("error:.*(attnkern|intervention):UserWarning")
STEPS = {"max_new_tokens": 5, "min_new_tokens": 5}


def emptied(found):
    """The positions of the first sequence's queries that have no weights."""
    return found.positions[~found.weights[0].any(2).any(0)].tolist()


@pytest.mark.parametrize(
    ("queries", "expected"),
    [
        (slice(6, None), [6, 7, 8, 9, 10]),
        (slice(-1, None), [6, 7, 8, 9, 10]),
        (slice(-3, -1), [4, 5]),
        (slice(1, None, 4), [1, 5, 9]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_slice_goes_on_through_generation_and_counts_back_from_the_prompt(queries, expected, options):
    model = build("llama")
    with (
        attnkern.intervene(model, Counterfactual("zero_out", queries=queries)),
        attnkern.record(model, "weights") as log,
    ):
        model.generate(**prompts("llama", (7, 7)), **STEPS, **options)
    assert emptied(log[0]) == expected
    assert log[0].positions.tolist() == [*range(11)]


def test_slices_are_flags_in_a_bare_call_and_in_a_log():
    query, key = torch.randn(2, 2, 2, 6, 4)
    late, early = flags([4, 5]), flags([1, 2], length=6)
    for keyword, by_slices, by_flags in (
        ("compose", attnkern.knockout(slice(-2, None), slice(1, 3)), attnkern.knockout(late, early)),
        (
            "counterfactual",
            Counterfactual("uniform", queries=slice(4, 99), keys=slice(1, 3)),
            Counterfactual("uniform", queries=late, keys=early),
        ),
    ):
        assert torch.equal(*(attnkern.attention(query, key, key, **{keyword: x}) for x in (by_slices, by_flags)))
    assert torch.equal(
        *(attnkern.attention_stats(query, key, stats="mass", groups=x).mass for x in (slice(1, 3), early))
    )
    model = build("gpt2")
    with (
        attnkern.record(model, "mass", groups=slice(1, 3)) as log,
        attnkern.record(model, "mass", groups=early) as other,
    ):
        model(sentences((6, 6))[0])
    assert torch.equal(log.mean("mass", where=slice(4, None)), other.mean("mass", where=late))
    with pytest.raises(ValueError, match="run forwards"):
        attnkern.knockout(slice(None, None, -1), None)


def test_a_tiled_batch_needs_tiled_flags():
    model, ids, keys = build("llama"), sentences((6, 6))[0], flags([1], [3])
    with (
        pytest.raises(ValueError, match="has 2 rows, but the model ran a batch of 6"),
        attnkern.intervene(model, attnkern.knockout(None, keys)),
    ):
        model(ids.repeat(3, 1))
    with attnkern.intervene(model, attnkern.knockout(None, keys)):
        expected = model(ids).logits.repeat(3, 1, 1)
        model.generate(ids, num_beams=3, max_new_tokens=2)
        with pytest.raises(ValueError, match="has 2 rows"):  # what generate said of its rows ends with it
            model(ids.repeat(3, 1))
    with attnkern.intervene(model, attnkern.knockout(None, keys.repeat(3, 1))):
        assert_close(model(ids.repeat(3, 1)).logits, expected)


@pytest.mark.parametrize("site", ["decoder", "cross"])
@pytest.mark.parametrize("collated", [False, True])
def test_labels_of_minus_100_are_padding(site, collated):
    model, ids = build("t5"), sentences((6, 6))[0]
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor([[6], [2]]), -100)
    more = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)} if collated else {}
    with attnkern.record(model, ["entropy", "received"], site) as padded:
        model(ids, labels=labels, **more)
    with attnkern.record(model, ["entropy", "received"], site) as alone:
        model(ids[:1], labels=labels[:1]), model(ids[1:], labels=labels[1:, :2])
    assert_close(*([x.mean(name) for name in ("entropy", "received")] for x in (padded, alone)), **CLOSE)


def test_a_language_models_hidden_prompt_is_no_padding():
    model, ids = build("llama"), sentences((6, 4))[0]
    with attnkern.record(model, "entropy") as log:
        model(ids, labels=ids.masked_fill((ids == PAD) | (torch.arange(6) < 2), -100))
    assert torch.equal(log[0].query_mask, ids != PAD)


def evict(cache, kept):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]


@pytest.mark.parametrize("implementation", ["sdpa", "attnkern"])
@torch.no_grad()
def test_positions_survive_eviction(implementation):
    model, ids, cut = build("llama", attn_implementation=implementation), sentences((12, 12))[0], flags([2, 7])
    stats = {
        "stats": ["weights", "top_key", "mass", "received", "weight_at"],
        "groups": flags([6, 8]),
        "at": torch.full((1, 12), 6),
    }
    with attnkern.intervene(model, attnkern.knockout(slice(9, None), cut)), attnkern.record(model, **stats) as log:
        cache = model(ids[:, :9]).past_key_values
        steps = []
        for position, kept in ((9, [0, 1, 6, 7, 8]), (10, None), (11, [0, 2, 3, 4, 5, 6])):
            evict(cache, kept or slice(None))
            steps.append(model(ids[:, [position]], None, torch.tensor([[position]]), cache).logits)

    def scores(layer, x):
        x[:, :, 9:, [2, 3, 4, 5, 7]] = x[:, :, 11, 1] = -torch.inf
        return x

    with eager.edited(model, modules_of(model, "decoder"), scores) as seen:
        assert_close(torch.cat(steps, 1), model(ids).logits[:, 9:], **CLOSE)
    found, weights = log[1], seen[1][0]
    assert torch.equal(found.top_key, weights.argmax(3))
    assert_close((found.weights, found.received), (weights, weights.sum(2)), **CLOSE)
    assert_close((found.mass[..., 1], found.weight_at), (weights[..., [6, 8]].sum(3), weights[..., 6]), **CLOSE)


@torch.no_grad()
def test_eviction_that_cannot_be_followed_raises_only_where_it_matters():
    model, ids = build("llama"), sentences((9,))[0]

    def run():
        cache = model(ids[:, :8]).past_key_values
        for layer in cache.layers:  # each head keeps other keys
            layer.keys, layer.values = (torch.stack([x[:, 0, :5], x[:, 1, 3:]], 1) for x in (layer.keys, layer.values))
        model(ids[:, 8:], None, torch.tensor([[8]]), cache)

    with attnkern.intervene(model, "uniform"), attnkern.record(model, "entropy") as log:
        run()
    assert log[0].positions.tolist() == [*range(9)]
    with (
        pytest.raises(NotImplementedError, match="evicted"),
        attnkern.intervene(model, attnkern.knockout(None, flags([2]))),
    ):
        run()
    cache = model(ids[:, :8]).past_key_values
    evict(cache, [0, 5, 6, 7])
    with pytest.raises(NotImplementedError, match="eviction before the block"), attnkern.record(model, "entropy"):
        model(ids[:, 8:], None, torch.tensor([[8]]), cache)


@torch.no_grad()
def test_a_cache_that_the_user_reorders_starts_a_new_sequence():
    model, ids = build("llama"), sentences((6, 6))[0]
    with attnkern.record(model, "entropy") as log:
        cache = model(ids[:, :5]).past_key_values
        cache.reorder_cache(torch.tensor([1, 0]))
        model(ids[:, 5:], past_key_values=cache)
    assert [x[0].positions.tolist() for x in log.sequences] == [[0, 1, 2, 3, 4], [5]]


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.parametrize(
    ("family", "site"), [("llama", "decoder"), ("t5", "encoder"), ("t5", "decoder"), ("t5", "cross")]
)
@torch.no_grad()
def test_virtual_tokens_have_no_position(method, family, site):
    peft = pytest.importorskip("peft")
    task = "CAUSAL_LM" if family == "llama" else "SEQ_2_SEQ_LM"
    model = peft.get_peft_model(build(family), getattr(peft, method)(task_type=task, num_virtual_tokens=3)).eval()
    inputs, name = batch(family, (6, 6), (6, 6)), "attentions" if family == "llama" else f"{site}_attentions"
    with (
        attnkern.intervene(model, attnkern.knockout(flags([4]), flags([2])), site),
        attnkern.record(model, ["weights", "top_key"], site) as log,
    ):
        weights = model(**inputs, output_attentions=True)[name][1][:, :, -6:]
    assert not weights[:, :, 4, -4].any()
    assert weights[:, :, 5, -4].all()
    assert weights[:, :, 4, -3].all()
    assert log[1].positions.tolist() == [*range(6)]
    assert_close(log[1].weights, weights[..., -6:])
    assert torch.equal(log[1].top_key, (weights.argmax(3) - weights.shape[3] + 6).clamp(min=-1))
    if site != "encoder":
        with (
            attnkern.intervene(model, Counterfactual("zero_out", queries=slice(-1, None)), site),
            attnkern.record(model, "weights", site) as log,
        ):
            length = model.generate(**prompts(family, (6, 6)), **STEPS).shape[1]
        assert emptied(log[1]) == [*range(length - 6, length - 1)]


@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_a_guidance_pass_has_only_the_generated_tokens(use_cache):
    model, ids, negative = build("llama"), sentences((7,))[0], sentences((3,), seed=1)[0]
    edit = attnkern.knockout(slice(1, None), flags([1, 7]))
    with attnkern.intervene(model, edit), attnkern.record(model, "entropy") as log:
        options = {
            "guidance_scale": 2.0,
            "negative_prompt_ids": negative,
            "return_dict_in_generate": True,
            "output_scores": True,
        }
        found = model.generate(ids, max_new_tokens=4, eos_token_id=None, use_cache=use_cache, **options)
    assert log[0].positions.tolist() == [*range(10)]
    with attnkern.intervene(model, edit):
        main = model(found.sequences[:, :-1]).logits[:, -4:].log_softmax(-1)
    with attnkern.intervene(model, attnkern.knockout(slice(3, None), flags([3]))):
        guide = model(torch.cat([negative, found.sequences[:, 7:-1]], 1)).logits[:, -4:].log_softmax(-1)
    assert_close(torch.stack(found.scores, 1), 2 * (main - guide) + guide, **CLOSE)


def test_an_assistants_rejected_drafts_are_not_logged():
    model, ids = build("llama"), sentences((7,))[0]
    logs = []
    for options in (
        {},
        {"assistant_model": build("llama", seed=1)},
        {"prefill_chunk_size": 3, "cache_implementation": "dynamic"},
    ):
        with attnkern.record(model, ["entropy", "received"]) as log:
            model.generate(ids, max_new_tokens=6, **options)
        logs.append(log[1])
    for other in logs[1:]:
        assert_close((other.entropy, other.received), (logs[0].entropy, logs[0].received), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_log_grows_with_its_tokens(options):
    model, inputs = build("llama", num_hidden_layers=1, eos_token_id=None), prompts("llama", (4, 2))

    def held(count):
        with attnkern.record(model, ["entropy", "received"]) as log:
            model.generate(**inputs, max_new_tokens=count, **options)
        found, queue, sizes = set(), [log], {}
        while queue:
            if id(x := queue.pop()) not in found and not callable(x):
                found.add(id(x))
                if isinstance(x, torch.Tensor):
                    sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
                else:
                    queue += gc.get_referents(x)
        return sum(sizes.values())

    assert held(100) < 5.5 * held(20)


def test_a_tower_that_attends_by_windows_refuses_positions():
    config = tf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[1], num_heads=[2], window_size=4)
    model, image = tf.SwinModel(config).eval(), torch.randn(1, 3, 16, 16)
    with pytest.raises(NotImplementedError), attnkern.intervene(model, Counterfactual("zero_out", queries=flags([1]))):
        model(image)


def test_image_tokens_are_columns_of_input_ids():
    small = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tf.CLIPVisionConfig(**small, image_size=4, patch_size=2)
    config = tf.LlavaConfig(
        vision_config=vision,
        text_config=tf.LlamaConfig(**small, vocab_size=48),
        image_token_index=47,
        vision_feature_layer=-1,
    )
    model, ids = tf.LlavaForConditionalGeneration(config).eval(), torch.tensor([[5, 47, 47, 47, 47, 6, 7]])
    with (
        attnkern.intervene(model, attnkern.knockout(slice(6, None), ids == 47), "decoder"),
        attnkern.record(model, "mass", "decoder", groups=ids == 47) as log,
    ):
        model.generate(input_ids=ids, pixel_values=torch.randn(1, 3, 4, 4), max_new_tokens=3, min_new_tokens=3)
    assert log[0].mass[0, 0, :, 1].bool().tolist() == [False, *[True] * 5, False, False, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["map", "table", "flags"])
def test_edits_that_are_written_to_inside_their_block_are_read_again(mode, kind):
    model, ids = build("llama"), sentences((6, 6))[0]
    with mode():
        x = {
            "map": torch.zeros(1, 6, 6),
            "table": torch.zeros(1, 4, 1, 2),
            "flags": torch.zeros(1, 6, dtype=torch.bool),
        }[kind]
        make = {
            "map": Compose,
            "table": lambda x: Compose(attnkern.GroupMap(x, None, slice(2))),
            "flags": lambda x: Counterfactual("uniform", queries=x),
        }[kind]
        plain = model(ids).logits
        with attnkern.intervene(model, make(x)):
            assert torch.equal(model(ids).logits, plain)
            x.data.view(-1)[-5] = 1
            found = model(ids).logits
        with attnkern.intervene(model, make(x.clone())):
            assert torch.equal(model(ids).logits, found)
    assert not torch.allclose(found, plain)


@pytest.mark.parametrize("rows", [[0, 1], [1, 0], [0, 0, 1]])
@pytest.mark.parametrize("queries", [flags([5]), slice(-1, None)])
@torch.no_grad()
def test_a_cropped_cache_goes_on_from_the_crop(rows, queries):
    model, ids = build("llama"), sentences((9, 9))[0]
    with (
        attnkern.intervene(model, Counterfactual("zero_out", queries=queries)),
        attnkern.record(model, "weights") as log,
    ):
        cache = model(ids).past_key_values
        cache.crop(-5)
        cache.batch_select_indices(torch.tensor(rows))
        model(ids[rows, 4:6], past_key_values=cache)
    assert (log.sequences[1][0].positions.tolist(), emptied(log.sequences[1][0])) == ([4, 5], [5])


@torch.no_grad()
def test_a_value_for_each_position_leaves_virtual_tokens_alone():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    inputs = batch("llama", (6, 6))
    with attnkern.record(model, "output") as log:
        plain = model(**inputs).logits
    with attnkern.intervene(model, {layer: attnkern.Output(found.output) for layer, found in log.items()}):
        assert torch.equal(model(**inputs).logits, plain)


def test_a_generation_that_failed_is_over_although_its_traceback_lives():
    model, ids = build("llama"), sentences((5, 5))[0]

    def fail(input_ids, scores):
        raise KeyboardInterrupt

    with attnkern.record(model, "entropy") as log:
        with pytest.raises(KeyboardInterrupt) as kept:
            model.generate(ids, do_sample=True, num_return_sequences=2, logits_processor=[fail], max_new_tokens=2)
        model(ids.repeat(2, 1)[:, :3])
        model.generate(ids, max_new_tokens=2, min_new_tokens=2)
    assert kept.tb is not None
    assert [tuple(x[0].query_mask.shape) for x in log.sequences] == [(4, 5), (4, 3), (2, 6)]


def test_generation_from_embeddings_and_a_second_turn_on_its_cache():
    model, ids = build("llama", eos_token_id=None), sentences((5,))[0]
    edit = Counterfactual("zero_out", queries=slice(-1, None))
    with attnkern.intervene(model, edit), attnkern.record(model, "weights") as log:
        model.generate(inputs_embeds=model.model.embed_tokens(ids), max_new_tokens=3)
    assert emptied(log[0]) == [4, 5, 6]
    with attnkern.record(model, ["entropy", "received"]) as log:
        first = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
        second = model.generate(
            torch.cat([first.sequences, ids], 1), past_key_values=first.past_key_values, max_new_tokens=2
        )
    with attnkern.record(model, ["entropy", "received"]) as whole:
        model(second[:, :-1])
    assert_close((log[1].entropy, log[1].received), (whole[1].entropy, whole[1].received), **CLOSE)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"num_beams": 2}, {"eos_token_id": [*range(10, 20)]}])
def test_a_block_on_the_inner_stack_follows_generate_too(options):
    model, results = build("llama"), []
    edit = Counterfactual("zero_out", queries=slice(-1, None), keys=flags([4], [5]))
    for part in (model, model.model):
        with attnkern.intervene(part, edit), attnkern.record(part, ["entropy", "received"]) as log:
            returned = model.generate(**prompts("llama", (7, 5)), max_new_tokens=6, **options)
        results.append((returned, log[1].entropy, log[1].received, log[1].query_mask))
    assert_close(*results, rtol=0, atol=0)
    assert not any(name.startswith(("_get", "_update")) for name in vars(model))


def test_passes_that_a_processor_or_a_criterion_makes_are_not_steps():
    model, ids, effects = build("llama", eos_token_id=None), sentences((6,))[0], []

    def contrast(tokens, scores):
        with (
            attnkern.intervene(model, attnkern.knockout(slice(5, None), slice(5))),
            attnkern.record(model, "entropy") as own,
        ):
            effects.append(model(tokens).logits[:, -1] - scores)
        assert own[0].positions.tolist() == [*range(tokens.shape[1])]
        return scores

    def probe(tokens, scores, **_):
        return model(torch.cat([tokens, ids], 1)).logits[:, 0, 0] > 1e9

    options = {"max_new_tokens": 3, "logits_processor": [contrast], "stopping_criteria": [probe]}
    model.generate(ids, **options)
    with attnkern.record(model, "entropy") as log:
        model.generate(ids, **options)
    assert log[0].positions.tolist() == [*range(8)]
    assert effects[0].abs().max() > 0.1
    assert_close(effects[3:], effects[:3], rtol=0, atol=0)


@torch.no_grad()
def test_a_cache_from_before_the_block_is_not_taken_for_an_evicted_one():
    model, ids = build("t5"), sentences((9,))[0]
    inputs = {"encoder_outputs": model.encoder(ids), "attention_mask": torch.ones_like(ids)}
    cache = model(decoder_inputs_embeds=model.shared(ids[:, :2]), **inputs).past_key_values
    with attnkern.record(model, "entropy", "decoder") as log:
        model(decoder_inputs_embeds=model.shared(ids[:, 2:3]), past_key_values=cache, **inputs)
    assert log[0].positions.tolist() == [2]
    cache = (model := build("llama"))(ids[:, :5]).past_key_values
    with attnkern.record(model, "entropy") as log:  # positions with a gap, and a mask that shows that none is lost
        model(ids[:, 5:], torch.ones_like(ids), torch.arange(20, 24)[None], cache)
    assert log[0].positions.tolist() == [5, 6, 7, 8]


def test_a_negative_slice_is_refused_where_torch_has_dropped_the_padding():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[4], [3]])
    with (
        pytest.raises(NotImplementedError, match="count from 0"),
        torch.no_grad(),
        attnkern.intervene(model, Counterfactual("zero_out", queries=slice(-3, None))),
    ):
        model(x, src_key_padding_mask=padding)
