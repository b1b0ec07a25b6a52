"""Every native method against Inseq itself."""

import pytest
import transformers as tf

from attnkern._decoding.teacher import Teacher
from attnkern.attribution import METHODS, open_maps
from attnkern.attribution._gradients import draws
from attnkern.attribution._guards import reduce
from attnkern.attribution._native import NativeEngine
from attnkern.corpus.pairs import Filters, TextPair
from tests.attribution.teachers import corpus, need_inseq
from tests.probing.translators import translator

need_inseq()
from bench import _inseq as oracle  # noqa: E402


def compare(teacher, tokenizer, method, sources, targets, steps=50, samples=5):
    """Ours as one padded batch, Inseq's one pair at a time."""
    texts = [TextPair(line, *text) for line, text in enumerate(zip(sources, targets, strict=True), 1)]
    pairs = [teacher.tokenise(text, Filters()) for text in texts]
    engine = NativeEngine(teacher, [method], 32, steps=steps, samples=samples, threshold=0.0)
    found = {scores.pair.line: scores for scores in engine.scores(pairs)}
    wrapped = oracle.load(teacher.model, tokenizer, method)
    options = {
        "integrated_gradients": {"n_steps": steps},
        "gradient_shap": {"n_samples": samples},
        "value_zeroing": {"output_encoder_self_scores": False, "output_decoder_self_scores": False},
    }.get(method, {})
    for text, pair in zip(texts, pairs, strict=True):
        with oracle.comparable(wrapped, [point.alpha for point in draws(pair, samples, 0)]):
            output = oracle.run(wrapped, [teacher.prefix + text.source], [text.target], **options)
        assert [token.id for token in output[0].source] == pair.source
        assert [token.id for token in output[0].target][1:] == pair.target
        expected = oracle.rows(output)[0][:, pair.columns]
        assert oracle.error(reduce(found[pair.line], "mean").map, expected.mean(2)) < oracle.TOLERANCE
        if method not in ("attention", "value_zeroing"):
            assert oracle.error(reduce(found[pair.line], "l2").map, expected.norm(dim=2)) < oracle.TOLERANCE


@pytest.fixture(scope="module")
def t5_small():
    model = tf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", attn_implementation="eager")
    tokenizer = tf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    return Teacher(model, tokenizer, target_lang="de"), tokenizer


@pytest.mark.pretrained
@pytest.mark.parametrize("method", METHODS)
def test_t5_small(t5_small, method):
    compare(*t5_small, method, ["A dog runs.", "Two men"], ["Ein Hund läuft.", "Zwei Männer"], steps=4, samples=2)


def test_the_marian_has_learnt_to_translate(marian):
    teacher = Teacher(*marian)
    pairs = [teacher.tokenise(TextPair(1, *text), Filters()) for text in zip(*corpus(10), strict=True)]
    assert sum(teacher.log_probabilities(pair.source, pair.target).exp().mean() for pair in pairs) / 10 > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_trained_marian(marian, method):
    compare(Teacher(*marian), marian[1], method, *corpus(3))


@pytest.mark.parametrize("family", ["bart", "mbart", "mt5", "m2m_100"])
def test_other_families(marian, family):
    tokenizer = marian[1]
    settings = {} if family == "mt5" else {"scale_embedding": True, "activation_function": "relu"}
    teacher = Teacher(translator(family, vocab_size=len(tokenizer), **settings), tokenizer)
    for method in METHODS:
        compare(teacher, tokenizer, method, *corpus(2, seed=1, longest=4), steps=3, samples=2)


def test_value_zeroing_applies_the_threshold_as_inseq_does(marian, run):
    sources, targets = corpus(3)
    found = open_maps(run(sources, targets, "value_zeroing").folder)
    wrapped = oracle.load(*marian, "value_zeroing")
    expected = oracle.rows(oracle.run(wrapped, sources, targets))
    assert any((layers == 0).any() for layers in expected)
    for one, layers in zip(found, expected, strict=True):
        assert ((one.map == 0) == (layers.mean(2) == 0)).all()
        assert oracle.error(one.map, layers.mean(2)) < 0.02  # Inseq's cosine is off by 1e-7, on scores from 1e-5 up


def test_the_comparison_fails_for_inseq_left_as_it_is_on_marian(marian, run):
    sources, targets = corpus(1)
    found = open_maps(run(sources, targets, "saliency").folder)[0].map
    unmended = oracle.rows(oracle.run(oracle.load(*marian, "saliency", mended=False), sources, targets))[0]
    assert oracle.error(found, unmended.mean(2)) > 100 * oracle.TOLERANCE
