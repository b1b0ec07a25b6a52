"""The probe's answer to its own question, in words."""

from attnkern._runs.runs import Json
from attnkern.report._kinds import AGGREGATED, KEEPS_TOP, classes
from attnkern.report._probe_tables import percentage
from attnkern.report._tables import figure


def finding(summary: Json) -> list[str]:
    """The answer, and then the figures behind it. It goes by whole words, whose later pieces are easy to guess."""
    words = summary["words"]
    labels = [label for label in classes(summary)[:2] if words["counted"][label]]
    if not labels:
        return ["No token was counted, so there is no finding."]
    if kind := _witness(words["preserved"]):
        name = f"The aggregate, which is any of {', '.join(AGGREGATED)}," if kind == "aggregate" else kind
        found = [
            _answer(words, kind, labels),
            f"{name} preserved {_rates(words, kind, labels)}, counted as whole words, and "
            f"{_rates(summary['tokens'], kind, labels, 'tokens')}. These are lower bounds: other weights might "
            "preserve more. They hold for the layers, heads and keys that were changed.",
        ]
    else:
        found = ["This run does not say: none of its counterfactuals takes the weight off the top source token."]
    if keeping := [kind for kind in KEEPS_TOP if kind in words["preserved"]]:
        rates = "; ".join(f"{kind} preserved {_rates(words, kind, labels)}" for kind in keeping)
        found.append(
            f"{' and '.join(keeping)} {'read' if keeping[1:] else 'reads'} the other way. The top source token keeps "
            f"its place, so a high rate speaks for attention: that token was enough. As whole words, {rates}."
        )
    return found


def _witness(preserved: Json) -> str | None:
    """The aggregate, or else the counterfactual that tells another story and preserves most."""
    if "aggregate" in preserved:
        return "aggregate"
    rivals = [kind for kind in (*AGGREGATED, "last_state", "zero_out") if kind in preserved]
    return max(rivals, key=lambda kind: preserved[kind]["all"], default=None)


def _noun(label: str, unit: str = "words") -> str:
    if label == "all":
        return unit
    return f"{label} words" if unit == "words" else f"{label} words' tokens"


def _rates(counts: Json, kind: str, labels: list[str], unit: str = "words") -> str:
    rates = {label: percentage(counts["preserved"][kind][label], counts["counted"][label]) for label in labels}
    return " and ".join(f"{figure(rate)}% of {_noun(label, unit)}" for label, rate in rates.items())


def _answer(words: Json, kind: str, labels: list[str]) -> str:
    """It says "most" only where the 95% interval lies on one side of half."""
    verdicts: dict[str, str] = {}
    for label in labels:
        low, high = words.get("intervals", {}).get(kind, {}).get(label) or (0, 100)  # 0.1.0 stored no intervals
        if low > 50:
            form = "Attention does not explain most {}: other weights give the same word."
        elif high < 50:
            form = "Attention may explain most {}: other weights change them."
        else:
            form = "These sentences do not settle whether attention explains most {}."
        verdicts[form] = "words of either class" if form in verdicts else _noun(label)
    return " ".join(form.format(noun) for form, noun in verdicts.items())
