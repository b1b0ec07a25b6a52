"""The figures behind every table of the probe, taken in one pass over the stored sentences."""

import heapq
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np

from attnkern._runs.runs import Json
from attnkern.report._bootstrap import RESAMPLES, Ratios, means, rounded
from attnkern.report._kinds import CLASSES, MEAN_RATE, is_classified, preserved_by_row, row_names, with_weights
from attnkern.report._repeats import repeats_itself

TOP = 20
RARE = 20  # coverage ranks only what was seen more often than this
_LINES_LISTED = 100
_COLUMNS = len(CLASSES) + 1  # the last is function words without punctuation and the end token
_SPACES = frozenset("▁ĠĊĉč \n\t\r")  # white space as SentencePiece and byte-level BPE spell it, and as it is


def summarise(sentences: Iterable[Json], skipped: Iterable[Json], settings: Json) -> Json:
    totals: Counter[str] = Counter()
    fates = ["cut", "blank", "too_long", *(["source_cut"] if settings.get("truncate") else [])]
    lines: dict[str, list[int]] = {fate: [] for fate in (*fates, "repeats")}

    def note(fate: str, line: int) -> None:
        totals[fate] += 1
        if len(lines[fate]) < _LINES_LISTED:
            lines[fate].append(line)

    for entry in skipped:
        note(entry["reason"], entry["line"])
    with tempfile.TemporaryFile() as spool, tempfile.TemporaryFile() as sweep_spool:
        counts = _Totals(settings, spool, sweep_spool)
        for sentence in sentences:
            for fate in ("cut", "source_cut"):
                if sentence.get(fate):
                    note(fate, sentence["line"])
            totals.update(probed=1, forced=sum(sentence["forced"]))
            totals["mispredicted"] += sum(token is not None for token in sentence.get("predicted", ()))
            if repeats := repeats_itself(sentence["tokens"]):
                note("repeats", sentence["line"])
            counts.add(sentence, repeats)
        looping = {
            "sentences": totals["repeats"],
            "first_lines": lines.pop("repeats"),
            "without": counts.without_repeats(),
        }
        return {
            "sentences": {name: totals[name] for name in ("probed", *lines)},
            "first_lines": lines,
            "forced_tokens": totals["forced"],
            **({"mispredicted_tokens": totals["mispredicted"]} if "reference" in settings else {}),
            "bootstrap": {"resamples": RESAMPLES, "seed": settings["seed"]},
            **({"repeats": looping} if totals["repeats"] else {}),
            **counts.figures(settings["seed"]),
        }


def _sums(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`[2, row, class]`: the sum and the number of `values[row, item]` in each class. A NaN is in neither."""
    known = np.isfinite(values)
    return np.stack([np.where(known, values, 0) @ members, known @ members])


def _count(value: float) -> float:
    return int(value) if value.is_integer() else round(float(value), 4)


def _interval(bounds: np.ndarray) -> list[float | None] | None:
    return None if np.isnan(bounds).any() else [rounded(bound) for bound in bounds]


def _named(
    rows: Sequence[str], values: np.ndarray, convert: Callable[..., object], labels: Sequence[str] = CLASSES
) -> Json:
    """`values[row, class]` as nested dictionaries, for the first classes."""
    entries = zip(rows, values[:, : len(labels)], strict=True)
    return {row: dict(zip(labels, map(convert, by_class), strict=True)) for row, by_class in entries}


class _Totals:
    def __init__(self, settings: Json, spool: IO[bytes], sweep_spool: IO[bytes]) -> None:
        self._kinds, self._sweep_kinds = with_weights(settings), list(settings["kinds"])
        self._ranked = CLASSES[:2] if is_classified(settings) else CLASSES[2:]
        self._on_sentence = np.zeros(2)  # the weight that the counted steps put on the sentence, and their number
        self._permutations = settings.get("permutations", 1)
        self._rows = row_names(self._kinds, self._permutations)
        self._whole = [index for index, row in enumerate(self._rows) if row != MEAN_RATE]
        self._sweep_rows = row_names(self._sweep_kinds)
        # For tokens and then for words, the class's share and its rows; and then the change in log-probability.
        self._sections = np.cumsum([1, len(self._rows), 1, len(self._whole), len(self._kinds)])
        self._ratios = Ratios(spool, (self._sections[-1], _COLUMNS))
        self._without_repeats = np.zeros_like(self._ratios.sums)
        # By class and text: how often each row preserved it, and last how often it was seen.
        self._vocabulary: dict[str, dict[tuple[str, str], np.ndarray]] = {"tokens": {}, "words": {}}
        # By layer and head, the change in log-probability. The first sentence gives the rates their shape.
        self._sweep: dict[tuple[int, int | None], np.ndarray] = {}
        self._sweep_spool, self._sweep_ratios = sweep_spool, Ratios(sweep_spool, (0,))

    def add(self, sentence: Json, repeats: bool) -> None:
        free = [step for step, forced in enumerate(sentence["forced"]) if not forced]
        # Under a reference, a class describes the model's own choice only where that is the reference's token.
        wrong = {step for step, token in enumerate(sentence.get("predicted", ())) if token is not None}
        steps = [step for step in free if step not in wrong]
        words = [list(word) for _, word in itertools.groupby(free, sentence["words"].__getitem__)]
        words = [word for word in words if wrong.isdisjoint(word)]

        if "sentence_weight" in sentence:
            self._on_sentence += sum(sentence["sentence_weight"][step] for step in steps), len(steps)

        flags = preserved_by_row(sentence, self._rows, self._permutations)
        whole = flags[self._whole]
        by_word = np.array([whole[:, word].min(axis=1) for word in words]).reshape(len(words), len(whole)).T
        token_classes = [sentence["classes"][step] for step in steps]
        word_classes = [sentence["classes"][word[0]] for word in words]
        self._note("tokens", token_classes, [_listed(sentence, step) for step in steps], whole[:, steps])
        self._note("words", word_classes, [_spelling(sentence, word) for word in words], by_word)

        parts = []
        spelled = {step for word in words if _has_letters(sentence, word) for step in word}
        spelled |= {step for step in steps if _has_letters(sentence, [step])}  # of a word that is not counted whole
        token_members = _members(token_classes, [step in spelled for step in steps])
        word_members = _members(word_classes, [word[0] in spelled for word in words])
        for values, members in ((flags[:, steps], token_members), (by_word, word_members)):
            parts += [np.array([[members.sum(axis=0)], [[len(members)] * _COLUMNS]]), _sums(values, members)]
        parts.append(_sums(_changes(sentence, self._kinds)[:, steps], token_members))
        self._ratios.add(figures := np.concatenate(parts, axis=1))
        if not repeats:
            self._without_repeats += figures

        if "sweep" in sentence:
            self._add_sweep(sentence["sweep"], steps, token_members[:, : len(CLASSES)])

    def _add_sweep(self, cells: Sequence[Json], steps: Sequence[int], members: np.ndarray) -> None:
        rates = np.stack([_sums(preserved_by_row(cell, self._sweep_rows)[:, steps], members) for cell in cells], axis=1)
        if not self._sweep:
            self._sweep_ratios = Ratios(self._sweep_spool, rates.shape[1:])
        self._sweep_ratios.add(rates)
        for cell in cells:
            place, changes = (cell["layer"], cell["head"]), _changes(cell, self._sweep_kinds)
            self._sweep[place] = self._sweep.get(place, 0) + _sums(changes[:, steps], members)

    def _note(self, unit: str, classes: Sequence[str], texts: Sequence[str], flags: np.ndarray) -> None:
        seen = self._vocabulary[unit]
        counts = np.concatenate([flags, np.ones((1, len(texts)))]).T.astype(np.int64)
        for key, count in zip(zip(classes, texts, strict=True), counts, strict=True):
            if key[1]:
                seen[key] = seen.get(key, 0) + count

    def without_repeats(self) -> Json:
        return self._counts(np.split(self._without_repeats, self._sections[:-1], axis=1))

    def _units(self) -> list[tuple[str, list[str], int]]:
        """Each unit, its rows, and the first of its two sections."""
        return [("tokens", self._rows, 0), ("words", [self._rows[index] for index in self._whole], 2)]

    def _counts(self, sums: Sequence[np.ndarray]) -> Json:
        return {
            unit: {
                "counted": _named([unit], sums[share][0], _count)[unit],
                "preserved": _named(rows, sums[share + 1][0], _count),
            }
            for unit, rows, share in self._units()
        }

    def figures(self, seed: int) -> Json:
        sums = np.split(self._ratios.sums, self._sections[:-1], axis=1)
        bounds = np.split(self._ratios.intervals(seed), self._sections[:-1])
        whole = [self._rows[index] for index in self._whole]
        found = self._counts(sums)
        for unit, rows, share in self._units():
            found[unit] |= {
                "share_intervals": _named([unit], 100 * bounds[share], _interval)[unit],
                "intervals": _named(rows, 100 * bounds[share + 1], _interval),
            }
        if sums[-1][1].any():
            found["logprob_change"] = {
                "counted": _named(self._kinds, sums[-1][1], _count),
                "mean": _named(self._kinds, means(sums[-1]), rounded),
                "intervals": _named(self._kinds, bounds[-1], _interval),
            }
        if (tokens := int(self._on_sentence[1])) > 0:
            found["outside_sentence"] = {
                "counted": tokens,
                "weight": rounded(max(0, 1 - self._on_sentence[0] / tokens)),
            }
        if "function" in self._ranked:
            found["without_punctuation"] = {
                unit: {
                    "counted": {"function": _count(sums[share][0, 0, -1])},
                    "preserved": _named(rows, sums[share + 1][0, :, -1:], _count, ["function"]),
                    "intervals": _named(rows, 100 * bounds[share + 1][:, -1:], _interval, ["function"]),
                }
                for unit, rows, share in self._units()
            }
        if self._sweep:
            rates = self._sweep_ratios.sums[0], self._sweep_ratios.intervals(seed)
            found["sweep"] = [
                {
                    "layer": layer,
                    "head": head,
                    "preserved": _named(self._sweep_rows, preserved, _count),
                    "intervals": _named(self._sweep_rows, 100 * interval, _interval),
                    "logprob_change": _named(self._sweep_kinds, means(changes), rounded),
                }
                for ((layer, head), changes), preserved, interval in zip(self._sweep.items(), *rates, strict=True)
            ]
        found["top"] = {
            unit: {row: {label: _top(seen, label, index) for label in self._ranked} for index, row in enumerate(whole)}
            for unit, seen in self._vocabulary.items()
        }
        return found


def _changes(record: Json, kinds: Sequence[str]) -> np.ndarray:
    """`[kind, token]`, with NaN where none was recorded."""
    if "logprob_change" not in record:
        return np.full((len(kinds), len(record["preserved"][kinds[0]])), np.nan)
    return np.array([record["logprob_change"][kind] for kind in kinds], dtype=float)


def _members(classes: Sequence[str], has_letters: Sequence[bool]) -> np.ndarray:
    """`[item, class]`: 1 where the item counts in the class."""
    items = zip(classes, has_letters, strict=True)
    rows = [(found == "function", found == "content", True, found == "function" and word) for found, word in items]
    return np.array(rows, float).reshape(-1, _COLUMNS)


def _has_letters(sentence: Json, word: Sequence[int]) -> bool:
    """False for punctuation, and for the end token, which adds no text."""
    return any(mark.isalnum() for step in word for mark in sentence["pieces"][step])


def _listed(sentence: Json, step: int) -> str:
    """The token, or nothing if it is only a space. That takes the class of the next word, but is no word to list."""
    token = sentence["tokens"][step]
    is_space = sentence["pieces"][step].isspace() and _SPACES.issuperset(token)
    return "" if is_space or token == "▁" else token  # at the start of a sentence, ▁ adds no text at all


def _spelling(sentence: Json, word: Sequence[int]) -> str:
    return "".join(sentence["pieces"][step] for step in word).strip() or _listed(sentence, word[0])


def _top(seen: dict[tuple[str, str], np.ndarray], label: str, row: int) -> Json:
    """Lists of text, times preserved and times seen. Ties go to the more frequent, and then by text."""
    entries: list[list[Any]] = [
        [text, int(counts[row]), int(counts[-1])]
        for (found, text), counts in seen.items()
        if label in (found, "all") and counts[row]
    ]
    common = [entry for entry in entries if entry[2] > RARE]
    return {
        "count": heapq.nsmallest(TOP, entries, key=lambda entry: (-entry[1], -entry[2], entry[0])),
        "coverage": heapq.nsmallest(TOP, common, key=lambda entry: (-entry[1] / entry[2], -entry[2], entry[0])),
    }
