import copy
import inspect
import itertools
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import attnkern
from attnkern._models.hf.sites import attention_modules
from tests.models import CLOSE, PAD, SEQ2SEQ, batch, build, override, prompts, sentences

SITES = ("encoder", "cross")
LENGTHS, TARGET_LENGTHS = (7, 3, 5), (4, 6, 2)
STEPS = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
OPS = {"add": torch.add, "multiply": torch.mul, "average": lambda x, e: (x + e) / 2, "replace": lambda x, e: e}


def maps(lengths=LENGTHS, target_lengths=TARGET_LENGTHS):
    generator = torch.Generator().manual_seed(3)
    return [torch.rand(t, s, generator=generator) * 2 for s, t in zip(lengths, target_lengths, strict=True)]


def stacked(attribution):
    rows, width = (max(x.shape[axis] for x in attribution) for axis in (0, 1))
    return torch.stack([F.pad(x, (0, width - x.shape[1], 0, rows - x.shape[0])) for x in attribution])


def by_hand(model, source, target, map_, op, site, heads, layer, on, rows):
    """Logits of one unpadded pair, with the map read cell by cell as the documentation says."""

    def attend(query, key, value, *, scale, bias, **_):
        laid = torch.zeros(query.shape[2], key.shape[2])
        for i, j in itertools.product(*map(range, laid.shape)):
            row, column = (j, i) if site == "encoder" and rows == "source" else (i, j)
            laid[i, j] = map_[row, column] if row < len(map_) else 0
        x = query @ key.mT * scale + (0 if bias is None else bias)
        x = x.softmax(-1) if on == "weights" else x
        x[:, heads] = OPS[op](x[:, heads], laid)
        return (x if on == "weights" else x.softmax(-1)) @ value

    with torch.no_grad(), override(attention_modules(attnkern.patch(model), site)[layer], attend):
        return model(input_ids=source[None], decoder_input_ids=target[None]).logits[0]


@pytest.mark.parametrize("family", ["marian", "t5"])
@pytest.mark.parametrize(("op", "on"), [*((op, "scores") for op in OPS), ("multiply", "weights")])
@pytest.mark.parametrize(("site", "rows"), [("encoder", "source"), ("encoder", "target"), ("cross", "source")])
def test_a_padded_batch_equals_each_pair_by_hand(family, op, on, site, rows):
    model = attnkern.inject(build(family), op, site, heads=slice(0, None, 2), layers=[-1], on=on, rows=rows)
    inputs, plain = batch(family), build(family)
    logits = model(**inputs, attribution=maps()).logits
    assert torch.equal(model(**inputs, attribution=stacked(maps())).logits, logits)
    for index, (map_, s, t) in enumerate(zip(maps(), LENGTHS, TARGET_LENGTHS, strict=True)):
        source, target = inputs["input_ids"][index, :s], inputs["decoder_input_ids"][index, :t]
        assert_close(logits[index, :t], by_hand(plain, source, target, map_, op, site, [0, 2], 1, on, rows), **CLOSE)


@pytest.mark.parametrize(("site", "rows"), [("encoder", "source"), ("encoder", "target"), ("cross", "source")])
def test_left_padding_moves_the_maps_along(site, rows):
    model, inputs = attnkern.inject(build("t5"), site=site, rows=rows), batch("t5")  # T5's positions are relative
    expected = model(**inputs, attribution=maps()).logits
    inputs["input_ids"], inputs["attention_mask"] = sentences(LENGTHS, left=True)
    left = stacked([x.flip(1) for x in maps()]).flip(2)
    for attribution in (maps(), left):
        assert_close(model(**inputs, attribution=attribution).logits, expected, **CLOSE)


@pytest.mark.parametrize("family", SEQ2SEQ)
@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_step_t_of_generation_reads_row_t(family, site, options):
    model, inputs = attnkern.inject(build(family), site=site), prompts(family)
    attribution = maps(target_lengths=(4, 3, 2))  # generation runs past the last row
    output = model.generate(**inputs, attribution=attribution, **STEPS, output_logits=True, **options)
    forced = model(**inputs, decoder_input_ids=output.sequences[:, :-1], attribution=attribution).logits
    assert_close(torch.stack(output.logits, 1), forced, **CLOSE)
    assert not torch.allclose(build(family)(**inputs, decoder_input_ids=output.sequences[:, :-1]).logits, forced)


@pytest.mark.parametrize("family", ["marian", "t5"])
@pytest.mark.parametrize("site", SITES)
def test_beams_read_their_own_sentences_map(family, site):
    model, inputs = attnkern.inject(build(family), site=site), prompts(family)
    options = {**STEPS, "num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    together = model.generate(**inputs, attribution=maps(), **options)
    for index, (map_, length) in enumerate(zip(maps(), LENGTHS, strict=True)):
        alone = model.generate(inputs["input_ids"][index, None, :length], attribution=[map_], **options)
        assert torch.equal(alone.sequences, together.sequences[2 * index : 2 * index + 2])
        assert_close(alone.sequences_scores, together.sequences_scores[2 * index : 2 * index + 2], **CLOSE)


@pytest.mark.parametrize("site", SITES)
def test_samples_read_their_own_sentences_map(site):
    model, inputs = attnkern.inject(build("marian"), site=site), prompts("marian")
    options = {**STEPS, "do_sample": True, "num_return_sequences": 2, "output_logits": True}
    output = model.generate(**inputs, attribution=maps(), **options)
    repeated = {name: x.repeat_interleave(2, 0) for name, x in {**inputs, "attribution": stacked(maps())}.items()}
    forced = model(**repeated, decoder_input_ids=output.sequences[:, :-1]).logits
    assert_close(torch.stack(output.logits, 1), forced, **CLOSE)


@pytest.mark.parametrize("site", SITES)
def test_embeddings_arrays_and_a_ready_encoder_output(site):
    model, inputs = attnkern.inject(build("t5"), site=site), prompts("t5")
    expected = model.generate(**inputs, attribution=maps(), **STEPS, output_logits=True).logits
    arrays = [x.numpy() for x in maps()]
    for source in (
        {"inputs_embeds": model.shared(inputs["input_ids"])},
        {"encoder_outputs": model.get_encoder()(*inputs.values(), attribution=maps())},
    ):
        options = {**STEPS, "attention_mask": inputs["attention_mask"], "output_logits": True}
        assert_close(model.generate(**source, attribution=arrays, **options).logits, expected, **CLOSE)


def test_output_attentions_are_the_composed_weights():
    model = attnkern.inject(build("marian"), "replace", "cross", on="weights")
    for weights in model(**batch("marian"), attribution=maps(), output_attentions=True).cross_attentions:
        assert_close(weights, stacked(maps())[:, None].expand(-1, 4, -1, -1))


def test_bert_and_both_sites_at_once():
    bert = attnkern.inject(build("bert").bert, "replace", on="weights", rows="target")
    square = stacked(maps(target_lengths=LENGTHS))
    assert_close(bert(*batch("bert").values(), attribution=square, output_attentions=True).attentions[0][:, 0], square)

    model = attnkern.inject(build("t5"), "replace", "encoder", on="weights", rows="target")
    attnkern.inject(model, "replace", "cross", on="weights")
    output = model(**batch("t5"), attribution=square, output_attentions=True)
    assert_close(output.encoder_attentions[1][:, 3], square)
    assert_close(output.cross_attentions[1][:, 3], square[:, :6])


@pytest.mark.parametrize("family", ["marian", "t5"])
@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_each_batchs_maps_and_dropout(family, site, reentrant):
    dropout = {"attention_dropout": 0.2} if family == "marian" else {"dropout_rate": 0.2}
    model = attnkern.inject(build(family, **dropout), site=site).train()

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        learned = stacked(maps()).requires_grad_(not reentrant)
        outputs = [model(**batch(family), attribution=x, use_cache=False) for x in (learned, 1 - learned)]
        sum(x.logits.log_softmax(-1)[..., 5].mean() for x in outputs).backward()
        assert reentrant or learned.grad.abs().sum() > 0
        return [x.grad for x in (learned, *model.parameters()) if x.grad is not None]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(), expected, **CLOSE)


def test_each_injection_compiles_to_a_graph_of_its_own():
    inputs = {**batch("marian"), "attribution": stacked(maps()), "use_cache": False}
    for settings in ({}, {"rows": "target"}, {"site": "cross"}):
        model = attnkern.inject(build("marian", encoder_layers=1, decoder_layers=1), **settings)
        with torch.no_grad():
            assert_close(torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits, model(**inputs).logits)
    torch.compiler.reset()


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize(
    ("attribution", "error", "message"),
    [
        (None, ValueError, "pass attribution="),
        (maps((7, 2, 5)), ValueError, r"attribution\[1\] is \[6, 2\], but its source has 3 tokens"),
        (maps((7, 7, 7)), ValueError, "its source has 3 tokens"),
        ([x.T for x in maps()], ValueError, r"Maps are \[target, source\]"),
        (maps()[:1], ValueError, "1 maps for a batch of 3"),
        (torch.ones(3, 4, 6), ValueError, r"needs \[3, target rows, 7\]"),
        (torch.ones(3, 4, 8), ValueError, r"needs \[3, target rows, 7\]"),
        (torch.ones(3, 4, 1), ValueError, r"needs \[3, target rows, 7\]"),
        (torch.ones(1, 4, 7), ValueError, r"needs \[3, target rows, 7\]"),
        (torch.ones(3, 7), ValueError, r"needs \[3, target rows, 7\]"),
        (torch.ones(3, 4, 7, dtype=torch.long), TypeError, "must hold floats"),
        ("maps", TypeError, "tensor or an array"),
    ],
)
def test_missing_or_misshapen_maps_raise(site, attribution, error, message):
    model = attnkern.inject(build("marian"), site=site)
    with pytest.raises(error, match=message):
        model(**batch("marian"), attribution=attribution)
    with pytest.raises(error, match=message):
        model.generate(**prompts("marian"), attribution=attribution, num_beams=3, max_new_tokens=2)


def test_no_route_ignores_the_maps():
    model, inputs = attnkern.inject(build("marian")), batch("marian")
    with pytest.raises(ValueError, match="pass attribution="):
        model.get_encoder()(inputs["input_ids"])
    with pytest.raises(ValueError, match="no maps reached"):
        model.get_encoder().forward(inputs["input_ids"], attribution=maps())
    with pytest.raises(RuntimeError, match="without its injection"):
        tf.MarianMTModel(model.config)(**inputs)
    with pytest.raises(ValueError, match=r"call attnkern\.inject"):
        attnkern.patch(build("marian"))(**inputs, attribution=maps())
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="would ignore"):
        model(**inputs, attribution=maps())
    attnkern.patch(model)(**inputs, attribution=maps())


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("t5", {"op": "times"}, "unknown op"),
        ("t5", {"site": "decoder"}, "choose from encoder, cross"),
        ("t5", {"on": "logits"}, "choose from scores, weights"),
        ("t5", {"rows": "both"}, "choose from source, target"),
        ("t5", {"heads": [4]}, "heads are 0 to 3"),
        ("t5", {"heads": []}, "heads is empty"),
        ("t5", {"layers": [2]}, "layers are 0 to 1"),
        ("gpt2", {}, "no attention at site='encoder'"),
    ],
)
def test_bad_settings_raise_and_change_nothing(family, arguments, message):
    model = build(family)
    with pytest.raises(ValueError, match=message):
        attnkern.inject(model, **arguments)
    assert model.config._attn_implementation == "eager"
    model(**batch(family))


def test_a_cross_attention_that_maps_cannot_reach_is_refused():
    model = build("gpt2", add_cross_attention=True)
    with pytest.raises(NotImplementedError, match="passes no keywords"):
        attnkern.inject(model, site="cross")
    assert model.config._attn_implementation == "eager"


def test_a_lone_decoder_generates_with_maps_over_its_encoder_states():
    config = build("bert").config
    config.update({"is_decoder": True, "add_cross_attention": True})
    model = attnkern.inject(tf.BertLMHeadModel(config).eval(), site="cross")
    given = {
        "encoder_hidden_states": torch.randn(3, 7, config.hidden_size),
        "encoder_attention_mask": sentences(LENGTHS)[1],
        "attribution": maps(),
    }
    cache = tf.EncoderDecoderCache(tf.DynamicCache(), tf.DynamicCache())
    options = {"output_logits": True, "suppress_tokens": [PAD], "past_key_values": cache}
    output = model.generate(torch.full((3, 1), 5), **given, **STEPS, **options)
    assert_close(torch.stack(output.logits, 1), model(output.sequences[:, :-1], **given).logits, **CLOSE)


def test_a_site_is_injected_once():
    model = attnkern.inject(build("t5"), heads=[0, 1])
    expected = model(**batch("t5"), attribution=maps()).logits
    attnkern.inject(model, heads=slice(2))
    with pytest.raises(ValueError, match="already has another injection"):
        attnkern.inject(model, "add")
    assert torch.equal(model(**batch("t5"), attribution=maps()).logits, expected)
    with pytest.raises(TypeError, match="compose= directly"):
        attnkern.inject(torch.nn.MultiheadAttention(8, 2))


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_only_the_given_model_changes(family):
    first = attnkern.patch(build(family))
    kind, names = type(first), list(first.state_dict())
    second = kind(first.config)
    attnkern.inject(first)
    assert isinstance(first, kind)
    assert list(first.state_dict()) == names
    assert "attribution" not in inspect.signature(kind.forward).parameters
    assert "attnkern" not in json.dumps(second.config.to_dict())
    second(**batch(family))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_injected_and_has_its_own_weights(duplicate):
    model = attnkern.inject(build("marian"), site="cross")
    options = {**prompts("marian"), "attribution": maps(), **STEPS, "output_logits": True}
    expected = model.generate(**options).logits
    other = duplicate(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_close(other.generate(**options).logits, expected)
    assert other.config.to_dict() == model.config.to_dict()


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_saving_and_loading(family, tmp_path):
    model = attnkern.inject(build(family), "average", heads=slice(1, 3), layers=[-1], on="weights", rows="target")
    attnkern.inject(model, "add", "cross")
    expected = model(**batch(family), attribution=maps()).logits
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        model = attnkern.hf.load(folder)
        assert_close(model(**batch(family), attribution=maps()).logits, expected)
    with pytest.raises(ValueError, match="pass attribution="):
        model(**batch(family))
    assert attnkern.hf.load(folder, dtype=torch.float64).dtype == torch.float64


@pytest.mark.parametrize("family", ["marian", "t5"])
@pytest.mark.parametrize("implementation", [None, "eager", "attnkern"])
def test_no_other_route_loads_an_injected_model(family, implementation, tmp_path):
    kind = type(build(family))
    attnkern.inject(build(family)).save_pretrained(tmp_path)
    for route in (kind, tf.AutoModelForSeq2SeqLM, tf.AutoModel):
        with pytest.raises(ValueError, match=r"attnkern\.hf\.load"):
            route.from_pretrained(tmp_path, attn_implementation=implementation)


def test_an_encoder_saved_alone_keeps_its_injection(tmp_path):
    encoder, inputs = attnkern.inject(build("t5")).get_encoder(), {**prompts("t5"), "attribution": maps()}
    encoder.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"attnkern\.hf\.load"):
        tf.T5EncoderModel.from_pretrained(tmp_path)
    assert_close(attnkern.hf.load(tmp_path)(**inputs)[0], encoder(**inputs)[0])


def test_a_composite_and_its_part_are_both_saved_with_the_injection(tmp_path):
    parts = build("bert").config, build("gpt2", add_cross_attention=True).config
    model = attnkern.inject(tf.EncoderDecoderModel(tf.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)).eval())
    for name, saved, inputs in (("whole", model, batch("marian")), ("part", model.encoder, prompts("bert"))):
        saved.save_pretrained(tmp_path / name)
        with pytest.raises(ValueError, match=r"attnkern\.hf\.load"):
            type(saved).from_pretrained(tmp_path / name)
        restored = attnkern.hf.load(tmp_path / name)
        assert_close(restored(**inputs, attribution=maps())[0], saved(**inputs, attribution=maps())[0])


def test_load_takes_changes_to_the_config(tmp_path):
    attnkern.inject(build("marian")).save_pretrained(tmp_path)
    model = attnkern.hf.load(tmp_path, dropout=0.25, use_cache=False, dtype=torch.float64)
    assert (model.model.encoder.dropout, model.config.use_cache, model.dtype) == (0.25, False, torch.float64)
    with pytest.raises(ValueError, match="pass attribution="):
        model(**batch("marian"))


@pytest.mark.parametrize("site", SITES)
def test_an_offloaded_model_generates(site, tmp_path):
    model, options = attnkern.inject(build("t5"), site=site), {**prompts("t5"), "attribution": maps(), **STEPS}
    model.save_pretrained(tmp_path)
    kept = ("shared", "encoder", "lm_head", "decoder.embed_tokens", "decoder.block.0", "decoder.final_layer_norm")
    places = {**dict.fromkeys((*kept, "decoder.dropout"), "cpu"), "decoder.block.1": "disk"}
    offloaded = attnkern.hf.load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert "forward" in vars(offloaded)
    assert_close(*(x.generate(**options, output_logits=True).logits for x in (offloaded, model)))


def test_a_tokenizer_loads_from_the_same_folder(tmp_path):
    attnkern.inject(build("t5")).save_pretrained(tmp_path)
    tf.ByT5Tokenizer().save_pretrained(tmp_path)
    assert tf.AutoTokenizer.from_pretrained(tmp_path)("a").input_ids == [100, 1]


def test_load_takes_a_plain_model_and_a_users_class(tmp_path):
    class Student(tf.MarianMTModel):
        pass

    build("t5").save_pretrained(tmp_path / "plain")
    assert attnkern.hf.load(tmp_path / "plain").config._attn_implementation == "attnkern"
    attnkern.inject(Student(build("marian").config)).save_pretrained(tmp_path / "own")
    assert isinstance(attnkern.hf.load(tmp_path / "own"), Student)


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "upgrade attnkern"), ({"injections": [{"op": "add"}]}, "damaged")]
)
def test_load_refuses_what_it_cannot_read(change, message, tmp_path):
    attnkern.inject(build("t5")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["attnkern_injection"] == {
        "format": 1,
        "injections": [
            {"op": "multiply", "site": "encoder", "heads": None, "layers": [0, 1], "on": "scores", "rows": "source"}
        ],
    }
    config["attnkern_injection"].update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        attnkern.hf.load(tmp_path)


def collate(examples):
    ids = pad_sequence([x["input_ids"] for x in examples], batch_first=True, padding_value=PAD)
    return {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": pad_sequence([x["labels"] for x in examples], batch_first=True, padding_value=-100),
        "attribution": [x["attribution"] for x in examples],
    }


@pytest.mark.parametrize("site", SITES)
def test_seq2seq_trainer_trains_predicts_and_resumes(site, tmp_path):
    sources, targets = sentences(LENGTHS)[0], sentences(TARGET_LENGTHS, seed=1)[0]
    data = [
        {"input_ids": source[source != PAD], "labels": target[target != PAD], "attribution": map_}
        for source, target, map_ in zip(sources, targets, maps(), strict=True)
    ]
    settings = tf.Seq2SeqTrainingArguments(
        tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, per_device_train_batch_size=3, use_cpu=True,
        gradient_checkpointing=True, predict_with_generate=True, generation_num_beams=2, generation_max_length=6,
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    inputs = collate(data)
    model = attnkern.inject(build("marian"), site=site)
    before = model(**inputs).loss
    trainer = tf.Seq2SeqTrainer(model, settings, data_collator=collate, train_dataset=data)
    trainer.train()
    after = model.eval()(**inputs).loss
    assert after < 0.8 * before

    expected = model.generate(**prompts("marian"), attribution=maps(), num_beams=2, max_length=6)
    assert trainer.predict(data).predictions[:, : expected.shape[1]].tolist() == expected.tolist()
    assert_close(attnkern.hf.load(tmp_path / "checkpoint-4")(**inputs).loss, after)
    resumed = attnkern.inject(build("marian"), site=site)
    tf.Seq2SeqTrainer(resumed, settings, data_collator=collate, train_dataset=data).train(f"{tmp_path}/checkpoint-2")
    assert_close(resumed.eval()(**inputs).loss, after, **CLOSE)
