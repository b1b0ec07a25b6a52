"""The probe's results as one page that needs no network and runs no script."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jinja2

from attnkern._runs import Json
from attnkern.report import _table

SENTENCES_SHOWN = 200


class _Token(NamedTuple):
    space: bool  # before it
    special: bool  # shown by its name, which must not set the sentence's direction
    text: str
    classes: list[str]  # for the style sheet
    hint: str


def render(summary: Json, sentences: Iterable[Json]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _table.percent
    return environment.get_template("probe.html").render(
        summary=summary,
        facts=_table.facts(summary),
        remarks=_table.remarks(summary),
        tokens=_table.percentages(summary["tokens"]),
        words=_table.percentages(summary["words"]),
        paper=_table.PAPER,
        meanings=_table.MEANINGS,
        sentences=[(sentence, _tokens(sentence)) for sentence in itertools.islice(sentences, SENTENCES_SHOWN)],
    )


def _tokens(sentence: Json) -> list[_Token]:
    preserved = _table.with_aggregate(sentence["preserved"])
    tokens = []
    for step, (name, piece) in enumerate(zip(sentence["tokens"], sentence["pieces"], strict=True)):
        if sentence["forced"][step]:
            classes, hint = ["forced"], [f"{name}: forced, and not counted"]
        else:
            label = sentence["classes"][step]
            classes = [label, *(kind for kind, flags in preserved.items() if flags[step])]
            hint = [f"{name}: {label} word"]
            hint += [f"{kind}: {names[step] or 'preserved'}" for kind, names in sentence["replaced_by"].items()]
        special = not piece and sentence["words"].count(sentence["words"][step]) == 1
        text = name if special else piece.strip() or "·"  # the dot stands for a bare space or half a character
        space = special or piece[:1].isspace() or (step > 0 and sentence["pieces"][step - 1][1:][-1:].isspace())
        tokens.append(_Token(space, special, text, classes, "\n".join(hint)))
    return tokens
