"""The probe's answer to its own question, in words."""

from attnkern._runs.runs import Json
from attnkern.report._kinds import AGGREGATED, KEEPS_TOP, MEANINGS, classes, witness
from attnkern.report._tables import counted, figure, listed, percentage


def finding(summary: Json) -> list[str]:
    """The answer, and then the figures behind it. It goes by whole words, whose later pieces are easy to guess."""
    words = summary["words"]
    labels = [label for label in classes(summary)[:2] if words["counted"][label]]
    if not labels:
        return ["No token was counted, so there is no finding."]
    if kind := witness(words["preserved"]):
        found = [
            f"{_verdict(words, kind, labels)}: with other attention weights, the model still chooses "
            f"{_rates(words, kind, labels)}.",
            *_classes(summary, kind, labels),
            f"A word that the model still chooses is preserved, and the other weights are a counterfactual: here, "
            f"{_meaning(kind)}. Counted by tokens, the pieces of words, it preserves "
            f"{_rates(summary['tokens'], kind, labels, 'tokens')}. These are lower bounds, since yet other weights "
            "might preserve more. They hold for the layers, heads and keys that were changed.",
            *_search(summary, kind, labels),
        ]
    else:
        found = ["This run does not say: none of its counterfactuals takes the weight off the top source token."]
    if keeping := [kind for kind in KEEPS_TOP if kind in words["preserved"]]:
        rates = "; ".join(f"{kind} preserves {_rates(words, kind, labels)}" for kind in keeping)
        found.append(
            f"{' and '.join(keeping)} {'read' if keeping[1:] else 'reads'} the other way. The source token with most "
            f"weight keeps its place, so a high rate speaks for attention: that token was enough. Here {rates}."
        )
    return found


def _noun(label: str, unit: str = "words") -> str:
    if label == "all":
        return unit
    return f"{label} words" if unit == "words" else f"{label} words' tokens"


def _rate(counts: Json, kind: str, label: str) -> str:
    return f"{figure(percentage(counts['preserved'][kind][label], counts['counted'][label]))}%"


def _rates(counts: Json, kind: str, labels: list[str], unit: str = "words") -> str:
    return " and ".join(f"{_rate(counts, kind, label)} of {_noun(label, unit)}" for label in labels)


def _verdict(words: Json, kind: str, labels: list[str]) -> str:
    """It says "most" only where the 95% interval lies on one side of half."""
    verdicts: dict[str, str] = {}
    for label in labels:
        low, high = words.get("intervals", {}).get(kind, {}).get(label) or (0, 100)  # an older run has none
        if low > 50:
            form = "{} does not explain most {}"
        elif high < 50:
            form = "{} may explain most {}"
        else:
            form = "these sentences do not settle whether {} explains most {}"
        verdicts[form] = "words" if form in verdicts else _noun(label)
    clauses = zip(verdicts.items(), ("attention", "it"), strict=False)
    return ", but ".join(form.format(subject, noun) for (form, noun), subject in clauses).capitalize()


def _classes(summary: Json, kind: str, labels: list[str]) -> list[str]:
    if "function" not in labels:
        return []
    text = (
        "Function words are those of grammar, such as articles and prepositions, with punctuation and the token that "
        "ends a sentence. Content words are all others."
    )
    total, proper = summary["words"]["counted"]["function"], summary.get("without_punctuation", {}).get("words")
    if proper and proper["counted"]["function"]:
        share = figure(percentage(total - proper["counted"]["function"], total), ".0f")
        text += (
            f" Punctuation and the end token are {share}% of the function words. Without them, the figure is "
            f"{_rate(proper, kind, 'function')}."
        )
    return [text]


def _meaning(kind: str) -> str:
    parts = [f"{part} ({MEANINGS[part]})" for part in AGGREGATED]
    if kind == "aggregate":
        return f"the aggregate, which is any of {listed(parts, 'or')}"
    if kind == "aggregate_search":
        return f"a search for such weights, or else the aggregate, which is any of {listed(parts, 'or')}"
    return f"{kind} ({MEANINGS[kind]})"


def _search(summary: Json, kind: str, labels: list[str]) -> list[str]:
    """How far the search moved the bound that the fixed counterfactuals give."""
    words, settings = summary["words"], summary["settings"]
    if "search" not in words["preserved"]:
        return []
    fixed = witness({name: counts for name, counts in words["preserved"].items() if "search" not in name})
    moves = (f"from {_rate(words, str(fixed), x)} to {_rate(words, kind, x)} of {_noun(x)}" for x in labels)
    forbidden = "source token" if settings["forbid"] == 1 else f"{settings['forbid']} source tokens"
    return [
        f"The search moved the bound {' and '.join(moves)}. It took up to {counted(settings['search'], 'step')} for "
        f"each token, with no weight on the {forbidden} that had most in each head. Merely removing that weight "
        f"preserves {_rates(words, 'top_removed', labels)}."
    ]
