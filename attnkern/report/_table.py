"""The probe's table and the remarks that go with it, whatever they are shown in."""

from collections.abc import Mapping, Sequence

from attnkern._runs import Json

CLASSES = ("function", "content", "all")
AGGREGATED = ("random_permute", "uniform", "zero_out_max")

MEANINGS = {
    "random_permute": "the weights, shuffled so that none stays in place",
    "uniform": "the same weight on every source token",
    "zero_out_max": "the top weight removed, the rest rescaled",
    "aggregate": "preserved by any of the three above",
    "zero_out": "no weight anywhere",
    "last_state": "all weight on the last source token",
    "only_max": "all weight on the top source token",
    "keep_max_uniform": "the top weight kept, the rest levelled",
}

# Per cent of function and of content words preserved. Moradi, Kambhatla and Sarkar (2019): an LSTM on IWSLT 2014 de-en.
PAPER = {
    "random_permute": (33, 6),
    "uniform": (53, 11),
    "zero_out_max": (52, 15),
    "aggregate": (68, 21),
    "zero_out": (9, 0),
    "last_state": (20, 2),
    "only_max": (71, 83),
    "keep_max_uniform": (86, 86),
}


def with_aggregate(preserved: Mapping[str, Sequence[bool]]) -> Mapping[str, Sequence[bool]]:
    """A sentence's flags by kind, with the aggregate's if its three kinds were run."""
    if not all(kind in preserved for kind in AGGREGATED):
        return preserved
    flags = zip(*(preserved[kind] for kind in AGGREGATED), strict=True)
    return {**preserved, "aggregate": [any(step) for step in flags]}


def percentages(counts: Json) -> dict[str, list[float | None]]:
    """For each row of a summary's `tokens` or `words`, the share preserved in each class; `None` for an empty class."""
    total = counts["counted"]
    return {
        row: [100 * preserved[label] / total[label] if total[label] else None for label in CLASSES]
        for row, preserved in counts["preserved"].items()
    }


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1f}"


def spans(indices: Sequence[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def facts(summary: Json) -> dict[str, str]:
    """What was run."""
    settings, inputs = summary["settings"], summary["inputs"]
    used = dict.fromkeys(f"{entry['backend']} (device {entry['device']})" for entry in summary["environments"])
    prefix = f", with the prefix {settings['prefix']!r}" if settings["prefix"] else ""
    return {
        "Model": f"{inputs['model']} in {settings['dtype']}",
        "Task": f"{settings['source_lang']} to {settings['target_lang']}{prefix}",
        "Source": f"{inputs['source']}; {_count(summary['sentences']['probed'], 'sentence')} probed",
        "Changed": f"cross-attention in layers {spans(settings['layers'])}, heads {spans(settings['heads'])}",
        "Backend": ", then ".join(used),
    }


def remarks(summary: Json) -> list[str]:
    """Whatever was left out or cut short."""
    settings = summary["settings"]
    fates = {
        "blank": ("blank line", "skipped"),
        "too_long": ("sentence", f"skipped for having over {settings['max_source_tokens']:,} tokens"),
        "cut": ("translation", f"cut at {settings['decoding']['max_new_tokens']:,} tokens, and counted that far"),
    }
    found = []
    for name, (noun, fate) in fates.items():
        if count := summary["sentences"][name]:
            lines = ", ".join(map(str, summary["first_lines"][name][:10])) + (", ..." if count > 10 else "")
            found.append(f"{_count(count, noun)} {fate}: line{'s' * (count > 1)} {lines}")
    if summary["forced_tokens"]:
        found.append(f"{_count(summary['forced_tokens'], 'forced token')} not counted")
    if settings["unused_penalties"]:
        found.append(f"Not applied from the model's generation config: {', '.join(settings['unused_penalties'])}")
    return found


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
