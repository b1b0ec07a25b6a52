"""BLEU and chrF, from sacrebleu."""

from collections.abc import Sequence
from typing import Any, cast

import regex
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from attnkern._runs.runs import Json

_RESAMPLES = 1000
_UNSPACED = (
    "Hiragana", "Katakana", "Hangul", "Bopomofo", "Tibetan", "Yi", "Javanese", "Balinese", "Buginese", "Batak",
    "Line_Break=Complex_Context",  # Thai, Lao, Khmer, Myanmar and the Tai scripts
)  # fmt: skip
# The first whose share of the letters is exceeded. sacrebleu's own for Japanese and Korean need MeCab.
_SCRIPTS = (
    ("char", regex.compile("|".join([*(rf"\p{{{name}}}" for name in _UNSPACED), r"\N{ETHIOPIC WORDSPACE}"])), 0.1),
    ("zh", regex.compile(r"\p{Han}"), 0.2),
)


def score(translations: Sequence[str], references: Sequence[str]) -> Json:
    """`bleu`, `chrf` and their `signatures`."""
    metrics = _metrics(references)
    scores = {name: metric.corpus_score(translations, [references]).score for name, metric in metrics.items()}
    return {**scores, "signatures": {name: str(metric.get_signature()) for name, metric in metrics.items()}}


def paired_bootstrap(translations: Sequence[str], baseline: Sequence[str], references: Sequence[str]) -> Json:
    """For each metric, the p-value of the difference from `baseline`, and half the score's 95% interval."""
    found: Json = {}
    for name, metric in _metrics(references).items():
        systems = [("baseline", baseline), ("student", translations)]
        signatures, results = PairedTest(systems, {name: metric}, [references], "bs", _RESAMPLES)()
        (key, signature), *_ = signatures.items()
        before, after = cast(list[Any], results[key])
        # sacrebleu gives two systems with the same score its smallest p-value, as if they surely differed.
        found[f"{name}_p"] = 1.0 if after.score == before.score else float(after.p_value)
        found[f"{name}_interval"] = float(after.ci)
        found.setdefault("signature", str(signature))
    return found


def _metrics(references: Sequence[str]) -> dict[str, Any]:
    """BLEU's tokeniser goes by the references' script, since the language may not have been given."""
    text = "".join(references)
    letters = len(regex.findall(r"\p{L}", text))
    tokeniser = next((name for name, script, share in _SCRIPTS if len(script.findall(text)) > share * letters), None)
    return {"bleu": BLEU(force=True, tokenize=tokeniser), "chrf": CHRF()}  # force: no warning that text looks tokenised
