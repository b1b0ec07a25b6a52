"""BLEU and chrF, from sacrebleu."""

from collections.abc import Sequence
from typing import Any, cast

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from attnkern._runs import Json

_RESAMPLES = 1000


def score(translations: Sequence[str], references: Sequence[str], language: str | None) -> Json:
    """`bleu`, `chrf` and their `signatures`."""
    metrics = _metrics(language)
    scores = {name: metric.corpus_score(translations, [references]).score for name, metric in metrics.items()}
    return {**scores, "signatures": {name: str(metric.get_signature()) for name, metric in metrics.items()}}


def paired_bootstrap(
    translations: Sequence[str], baseline: Sequence[str], references: Sequence[str], language: str | None
) -> Json:
    """For each metric, the p-value of the difference from `baseline`, and half the score's 95% interval."""
    found: Json = {}
    for name, metric in _metrics(language).items():
        systems = [("baseline", baseline), ("student", translations)]
        signatures, results = PairedTest(systems, {name: metric}, [references], "bs", _RESAMPLES)()
        (key, signature), *_ = signatures.items()
        before, after = cast(list[Any], results[key])
        # sacrebleu gives two systems with the same score its smallest p-value, as if they surely differed.
        found[f"{name}_p"] = 1.0 if after.score == before.score else float(after.p_value)
        found[f"{name}_interval"] = float(after.ci)
        found.setdefault("signature", str(signature))
    return found


def _metrics(language: str | None) -> dict[str, Any]:
    """Chinese needs its own tokeniser. sacrebleu's for Japanese and Korean need MeCab, so those go by character."""
    tokeniser = {"zh": "zh", "ja": "char", "ko": "char"}.get(language or "")
    return {"bleu": BLEU(force=True, tokenize=tokeniser), "chrf": CHRF()}  # force: no warning that text looks tokenised
