"""The rows of the probe's tables: each counterfactual, and what is derived from them."""

from collections.abc import Iterable, Sequence

import numpy as np

from attnkern._runs.runs import Json

CLASSES = ("function", "content", "all")
UNITS = {"words": "whole words", "tokens": "tokens"}
AGGREGATED = ("random_permute", "uniform", "zero_out_max")
SEARCHED = ("top_removed", "search")  # the weights that a search stores, after those of the kinds
# Rows with no weights of their own. A token is preserved if any part preserves it.
UNIONS = {"aggregate": AGGREGATED, "aggregate_search": ("search", *AGGREGATED)}
KEEPS_TOP = ("only_max", "keep_max_uniform")
OTHER_WAY = "† Keeps the top source token, so it reads the other way: little change speaks for attention."
OTHER_WAY_SHORT = "† keeps the top source token, so it reads the other way"
MEAN_RATE = "random_permute_mean"  # a fraction for each token, so it has no whole words and no top tokens

MEANINGS = {
    "random_permute": "the weights, shuffled so that none stays in place",
    "uniform": "the same weight on every source token",
    "zero_out_max": "the top weight removed, the rest rescaled",
    "aggregate": "any of random_permute, uniform, zero_out_max",
    "top_removed": "the weights that the search may not use removed, the rest rescaled",
    "search": "the best weights that a search found, with the top source tokens forbidden",
    "aggregate_search": "the aggregate or the search",
    "zero_out": "no weight anywhere",
    "last_state": "all weight on the last source token",
    "only_max": "all weight on the top source token",
    "keep_max_uniform": "the top weight kept, the rest levelled",
    MEAN_RATE: "the mean rate over all the permutations",
    "random_permute_any": "preserved by any of the permutations",
    "aggregate_any": "the aggregate, with any of the permutations",
}

# Per cent of function and of content words preserved. Moradi, Kambhatla and Sarkar (2019): an LSTM on IWSLT 2014 de-en.
PAPER = {
    "random_permute": {"function": 33, "content": 6},
    "uniform": {"function": 53, "content": 11},
    "zero_out_max": {"function": 52, "content": 15},
    "aggregate": {"function": 68, "content": 21},
    "last_state": {"function": 20, "content": 2},
    "only_max": {"function": 71, "content": 83},
    "keep_max_uniform": {"function": 86, "content": 86},
}
PAPER_ZERO_OUT = (
    "Its zero_out (9 and 0) is another test and is left out: its code zeroes the whole attentional state, and not the "
    "weights alone."
)
PAPER_SHARES = {"function": 68, "content": 32, "all": 100}


def classes(summary: Json) -> Sequence[str]:
    """The columns to show. A run without a list of function words has only the last."""
    return CLASSES if is_classified(summary["settings"]) else CLASSES[2:]


def marked(kind: str) -> str:
    """A row's name, with the mark that `OTHER_WAY` explains."""
    return kind + "†" * (kind in KEEPS_TOP)


def other_way(kinds: Iterable[str]) -> list[str]:
    """The note that explains the mark, if any of these rows has it."""
    return [OTHER_WAY] if set(KEEPS_TOP) & set(kinds) else []


def with_weights(settings: Json) -> list[str]:
    """The rows whose weights a run stored, in the order in which it stored them."""
    return [*settings["kinds"], *(SEARCHED if settings.get("search") else ())]


def witness(preserved: Json) -> str | None:
    """The row that a finding goes by: the widest union, or else what tells another story and preserves most."""
    if union := next((row for row in reversed(UNIONS) if row in preserved), None):
        return union
    rivals = [kind for kind in (*AGGREGATED, "last_state", "zero_out", *reversed(SEARCHED)) if kind in preserved]
    return max(rivals, key=lambda kind: preserved[kind]["all"], default=None)


def class_name(label: str, unit: str) -> str:
    """For a legend. A rate over tokens can be twice the rate over whole words, so the unit is always named."""
    if label == "all":
        return f"all {UNITS[unit]}"
    return f"tokens of {label} words" if unit == "tokens" else f"whole {label} words"


def is_classified(settings: Json) -> bool:
    return settings.get("function_words", "") is not None


def row_names(kinds: Sequence[str], permutations: int = 1) -> list[str]:
    rows = {*kinds, *(row for row, parts in UNIONS.items() if set(parts) <= set(kinds))}
    if permutations > 1 and "random_permute" in rows:
        rows |= {MEAN_RATE, "random_permute_any", *(["aggregate_any"] if "aggregate" in rows else [])}
    return [row for row in MEANINGS if row in rows] + [kind for kind in kinds if kind not in MEANINGS]


def preserved_by_row(record: Json, rows: Sequence[str], permutations: int = 1) -> np.ndarray:
    """`[row, token]`, for a sentence or for one cell of its sweep: 1 where the token is preserved."""
    flags = dict(record["preserved"])
    flags |= {row: np.max([flags[kind] for kind in parts], axis=0) for row, parts in UNIONS.items() if row in rows}
    if MEAN_RATE in rows:
        counts = np.array(record["permutations_preserved"])
        flags |= {MEAN_RATE: counts / permutations, "random_permute_any": counts > 0}
    if "aggregate_any" in rows:
        flags["aggregate_any"] = np.maximum(flags["aggregate"], flags["random_permute_any"])
    return np.array([flags[row] for row in rows], dtype=float)
