"""What is stored for a corpus: the options, the tokens and the guards."""

import copy
import json

import pytest
import torch
import transformers as tf

import attnkern
from attnkern._core.errors import InputError
from attnkern._decoding.seq2seq.sides import Side
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern.attribution import METHODS, open_maps
from attnkern.attribution._guards import reduce
from attnkern.attribution._methods import MethodScores
from attnkern.corpus.pairs import Filters, TextPair
from tests.attribution.teachers import corpus, marian_tokenizer
from tests.probing.translators import multilingual_tokenizer, translator


def error(found, expected):
    return float(((found - expected).abs().amax(1) / expected.abs().amax(1)).max())


def test_a_map_depends_on_neither_its_batch_nor_its_line_nor_the_other_methods(run):
    sources, targets = corpus(5)
    options = {"steps": 4, "exact_softmax": True}
    together = run(sources, targets, METHODS, **options).folder
    for method in METHODS:
        alone = run(sources[::-1], targets[::-1], method, out=method, batch_size=1, **options).folder
        for one, other in zip(open_maps(together, method), reversed(open_maps(alone)), strict=True):
            assert one.map.shape == (len(one.target_ids), len(one.source_ids))
            assert error(one.map, other.map) < 1e-3


def test_the_seed_picks_the_samples(run):
    first, second = (open_maps(run(*corpus(1), "gradient_shap", out=str(x), seed=x).folder)[0] for x in (0, 1))
    assert error(first.map, second.map) > 0.01


def test_a_confident_row_is_flagged_and_exact_softmax_mends_it(marian, run):
    model = copy.deepcopy(marian[0])
    model.lm_head.weight = torch.nn.Parameter(4 * model.lm_head.weight)
    rounded, exact, truth = (
        open_maps(
            run(
                *corpus(1), "saliency", out=str(index), model=one, exact_softmax=None if index else False, **more
            ).folder
        )[0]
        for index, (one, more) in enumerate(
            [(model, {}), (model, {}), (copy.deepcopy(model).double(), {"backend": "reference"})]
        )
    )
    assert (rounded.flags, exact.flags) == (("saturated",), ())
    assert error(exact.map, truth.map) < 1e-3 < 0.01 < error(rounded.map, truth.map)
    assert 0 < exact.map.min() < 1e-9  # and the store has kept it


def test_the_users_model_is_left_as_it_was_and_their_modes_do_not_matter(marian, run):
    model = translator("marian", vocab_size=len(marian[1]), dropout=0.5, activation_function="relu")
    expected = open_maps(run(*corpus(2), "deeplift", out="eval", model=model).folder)
    model.train()
    with torch.inference_mode(), torch.autocast("cpu"):
        found = open_maps(run(*corpus(2), "deeplift", model=model).folder)
    assert all(torch.equal(one.map, other.map) for one, other in zip(found, expected, strict=True))
    assert all(x.training and not x._forward_hooks and "forward" not in vars(x) for x in model.modules())
    assert model.lm_head.weight.requires_grad
    assert all(weight.grad is None for weight in model.parameters())


def test_the_prefix_is_read_but_has_no_columns(run):
    whole = open_maps(run(["the big dog sees"], ["Hund sieht"], out="whole").folder)[0]
    short = open_maps(run(["dog sees"], ["Hund sieht"], prefix="the big ").folder)[0]
    dropped = len(whole.source_ids) - len(short.source_ids)
    assert dropped >= 2
    assert short.source_ids == whole.source_ids[dropped:]
    assert torch.equal(short.map, whole.map[:, dropped:])


def test_a_prefix_that_merges_with_the_text_is_refused(run):
    with pytest.raises(InputError, match=r"line 1.*End `prefix` with a space"):
        run(["er"], ["Wasser"], prefix="wat")


def test_targets_are_cut_by_the_targets_tokenizer(marian, run):
    tokenizer, text = marian[1], "der Hund findet Wasser"
    assert tokenizer(text_target=text)["input_ids"] != tokenizer(text)["input_ids"]
    assert open_maps(run(["the dog"], [text]).folder)[0].target_ids == tokenizer(text_target=text)["input_ids"]


def test_text_that_spells_a_special_token_stays_text(run):
    found = open_maps(run(["the <pad> dog </s> cat"], ["der <pad> Hund </s>"]).folder)[0]
    for ids in (found.source_ids, found.target_ids):
        assert 0 not in ids
        assert ids.index(1) == len(ids) - 1


@pytest.mark.pretrained
def test_it_stays_text_in_t5s_unigram_model_too():
    tokenizer = tf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    side = Side(tokenizer, "text", len(tokenizer), "translate: ")
    words = side.words("A <pad> b </s> <extra_id_0>", 1)
    assert set(words) & set(tokenizer.all_special_ids) <= {tokenizer.unk_token_id}
    assert "pad>" in tokenizer.decode(words)


@pytest.mark.parametrize(
    ("name", "family", "codes"),
    [
        ("mbart25", "mbart", ("en_XX", "de_DE")), ("mbart50", "mbart", ("en_XX", "de_DE")),
        ("m2m100", "m2m_100", ("en", "de")), ("nllb", "m2m_100", ("eng_Latn", "deu_Latn")),
    ],
)  # fmt: skip
def test_language_tokens_are_kept_and_fed_as_in_training(name, family, codes, run, tmp_path):
    tokenizer = multilingual_tokenizer(name, tmp_path)
    special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = translator(family, vocab_size=400, decoder_start_token_id=tokenizer.eos_token_id, **special)
    with pytest.raises(InputError, match="multilingual"):
        run(["A dog."], ["Ein Hund."], model=model, tokenizer=tokenizer)
    found = open_maps(run(["A dog."], ["Ein Hund."], model=model, tokenizer=tokenizer, target_lang="de").folder)[0]
    tokenizer.src_lang, tokenizer.tgt_lang = codes
    batch = tokenizer("A dog.", text_target="Ein Hund.", return_tensors="pt")
    assert [found.source_ids, found.target_ids] == [batch[side][0].tolist() for side in ("input_ids", "labels")]
    weights = torch.cat(model(**batch, output_attentions=True).cross_attentions)
    torch.testing.assert_close(found.map, weights.mean((0, 1)))


def test_marians_language_token_is_kept(run, tmp_path):
    tokenizer = marian_tokenizer(tmp_path, codes=[">>deu<<", ">>fra<<"])
    options = {"model": translator("marian", vocab_size=len(tokenizer)), "tokenizer": tokenizer}
    with pytest.raises(InputError, match="`target_lang`, or `prefix`"):
        run(["the dog"], ["der Hund"], **options)
    found = open_maps(run(["the dog"], ["der Hund"], target_lang="de", **options).folder)[0]
    assert found.source_ids == tokenizer(">>deu<< the dog")["input_ids"]


def test_generated_targets_are_the_teachers_greedy_translations(marian, run):
    model, tokenizer = marian
    sources = ["dog", "the big dog sees the small cat near the water", "red house", "man and child " * 4]
    result = run(sources, None, generate=True, max_new_tokens=7)
    cut = []
    for source, found in zip(sources, open_maps(result.folder), strict=True):
        ids = model.generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=7, num_beams=1)
        assert found.target_ids == ids[0, 1:].tolist()
        assert ("cut" in found.flags) == (found.target_ids[-1] != 1)
        cut.append("cut" in found.flags)
    assert 0 < sum(cut) == result.summary["flagged"]["attention"]["cut"]["maps"] < 4


def test_skipped_pairs_are_counted_and_the_rest_keep_their_lines(run):
    texts = [
        ("the dog sees", "der Hund sieht"), ("", "Hund"), ("dog", "Hund"), ("dog " * 129, "Hund " * 129),
        ("dog " * 3, "Hund " * 9), ("dog " * 30, "Hund " * 30), ("the cat finds", "der Katze findet"), ("dog", " "),
    ]  # fmt: skip
    result = run(*zip(*texts, strict=True), paper_filters=True, max_length=25, shard_size=2)
    assert [found.line for found in open_maps(result.folder)] == [1, 7]
    assert open_maps(result.folder)[1].line == 7  # beyond two empty shards
    assert result.summary["skipped"] == {"blank": 2, "min_tokens": 1, "max_tokens": 1, "max_ratio": 1, "too_long": 1}
    skipped = [json.loads(line) for line in (result.folder / "skipped.jsonl").read_text().splitlines()]
    assert skipped[4] == {"line": 6, "reason": "too_long"}
    assert "too_long 1" in str(result)


def test_a_sentence_beyond_the_models_limit_is_never_cut(run):
    with pytest.raises(InputError, match=r"no pair was left.*too_long 2"):
        run(["dog " * 200, "dog"], ["Hund", "Hund " * 200])


def test_truncate_keeps_the_first_tokens_and_the_end_and_says_so(run):
    sources, targets = ["dog " * 20, "dog", "cat"], ["Hund", "Hund " * 20, "Katze"]
    whole = run(sources, targets, out="whole", prefix="the ")
    result = run(sources, targets, prefix="the ", max_length=8, truncate=True)
    expected, found = open_maps(whole.folder), open_maps(result.folder)
    assert [one.flags for one in found] == [("truncated",), ("cut",), ()]
    assert found[0].source_ids == [*expected[0].source_ids[:6], 1]  # the prefix takes one place
    assert found[1].target_ids == [*expected[1].target_ids[:7], 1]
    assert "in 1 maps, belong to sources that were truncated" in str(result)
    assert "truncate" not in whole.summary["settings"]
    with pytest.raises(InputError, match="truncate"):
        run(sources, targets, prefix="the ", max_length=8)

    generated = run(sources, targets, out="own", prefix="the ", max_length=8, truncate=True, generate=True)
    assert ["truncated" in one.flags for one in open_maps(generated.folder)] == [True, False, False]
    with pytest.raises(InputError, match="too_long 3"):
        run(sources, targets, out="no room", prefix="the ", max_length=2, truncate=True)


def test_a_table_gives_both_sides(run, tmp_path):
    sources, targets = corpus(2)
    table = tmp_path / "pairs.tsv"
    table.write_text("".join(map("{}\t{}\n".format, ["de", *targets], ["en", *sources])), encoding="utf-8")
    found = open_maps(run(table, None, out="table", target_lang="de", max_ratio=9).folder)
    expected = open_maps(run(sources, targets).folder)
    assert all(torch.equal(one.map, other.map) for one, other in zip(found, expected, strict=True))


def test_a_model_whose_forward_differs_is_refused(marian, run):
    model = attnkern.patch(copy.deepcopy(marian[0]))
    run(*corpus(1), out="patched", model=model)
    with attnkern.intervene(model, "uniform"), pytest.raises(InputError, match="would explain another model"):
        run(*corpus(1), model=model)


def test_nan_is_refused_and_earlier_shards_are_kept(marian, run, tmp_path):
    model = copy.deepcopy(marian[0])
    with torch.no_grad():
        model.get_encoder().embed_positions.weight[12] = torch.nan
    with pytest.raises(InputError, match="line 4, saliency gave values that are not finite"):
        run(["dog"] * 3 + ["dog " * 20], ["Hund"] * 4, "saliency", model=model, shard_size=2, batch_size=1)
    assert [path.name for path in (tmp_path / "maps").glob("shard*")] == ["shard-000000.safetensors"]


def test_constant_maps_are_counted(marian, run):
    model = copy.deepcopy(marian[0])
    for layer in model.get_decoder().layers:
        layer.encoder_attn.k_proj.weight.data.zero_()
    result = run(*corpus(2), model=model)
    assert result.summary["flagged"]["attention"]["constant"] == {"maps": 2, "rows": result.summary["rows"]}
    assert "are constant" in str(result)
    assert not any(found.flags for found in open_maps(run(*corpus(2), out="sound").folder))


def test_integrated_gradients_says_when_it_has_not_converged(run):
    few, many = (run(*corpus(2), "integrated_gradients", out=str(steps), steps=steps) for steps in (2, 100))
    assert few.summary["flagged"]["integrated_gradients"]["unconverged"]["maps"] == 2
    assert many.summary["flagged"]["integrated_gradients"]["unconverged"]["maps"] == 0


def test_tiny_values_survive_both_reductions():
    scores = MethodScores(Pair(1, [5, 1], [1], range(0)), "saliency", torch.tensor([[[3e-25, 4e-25], [6e-9, 8e-9]]]))
    torch.testing.assert_close(reduce(scores, "l2").map, torch.tensor([[5e-25, 1e-8]]), rtol=1e-6, atol=0)
    torch.testing.assert_close(reduce(scores, "mean").map, torch.tensor([[3.5e-25, 7e-9]]), rtol=1e-6, atol=0)


def test_a_tokenizer_of_another_model_is_refused(marian):
    teacher = Teacher(translator("marian", vocab_size=8), marian[1])
    with pytest.raises(InputError, match="the model has only 8"):
        teacher.tokenise(TextPair(1, "the big dog near water", "Hund"), Filters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "need `engine` inseq"),
        ({"method": []}, "at least one `method`"),
        ({"reduce": "max"}, "`reduce` must be"),
        ({"steps": 0}, "`steps` must be"),
        ({"inseq_options": {"a": 1}}, "needs `engine` inseq"),
        ({"engine": "inseq", "exact_softmax": True}, "needs the native engine"),
        ({"targets": None}, "give `target`, or `generate`"),
        ({"targets": None, "generate": True, "max_ratio": 2}, "Give `target`"),
        ({"max_length": 1000}, "`max_length` is 1000"),
    ],
)
def test_bad_options_write_nothing(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(**{"sources": ["dog"], "targets": ["Hund"], **options})
    assert not (tmp_path / "maps").exists()


def test_16_bit_models_are_refused(marian, run):
    with pytest.raises(InputError, match="float32"):
        run(*corpus(1), model=copy.deepcopy(marian[0]).bfloat16())


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_maps(marian, run):
    options = {"steps": 4, "exact_softmax": True}
    host = run(*corpus(4), METHODS, **options).folder
    card = run(*corpus(4), METHODS, out="gpu", model=copy.deepcopy(marian[0]).cuda(), **options).folder
    for method in METHODS:
        for one, other in zip(open_maps(card, method), open_maps(host, method), strict=True):
            assert error(one.map, other.map) < 1e-3


def test_a_store_that_was_rounded_resumes_so_and_a_new_one_is_exact(run):
    run(*corpus(1), exact_softmax=False)
    assert run(*corpus(1)).summary["settings"]["exact_softmax"] is False
    assert run(*corpus(1), overwrite=True).summary["settings"]["exact_softmax"] is True
