"""Choosing a table's column for each side. Where that would be a guess, the user is asked."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern.corpus._table import InputTable, Meaning, Row, WantedSide, fold, is_sentence, meaning, named
from attnkern.corpus.language_codes import language_key, language_pair

_LABEL = re.compile(r"([\w./:-]*\w)?", re.ASCII)  # such as `doc-1`, `wiki` or `en`
_LANGUAGE_HEADER = re.compile(r"(.*?)(?:lang(?:uage)?|locale|^lp|^pair|^direction)[\s_.-]?(?:code|pair|id)?")


def sentences(table: InputTable, sides: Sequence[WantedSide], languages: tuple[str, ...]) -> Iterator[list[str]]:
    """Row by row, a sentence for each side. An optional side that the table lacks is left out."""
    meanings = [meaning(header, languages) if table.headed else Meaning() for header in table.columns]
    chosen: list[int] = []
    for side in sides:
        found = _given(table, side.column) if side.column else _likely(table, meanings, side, chosen)
        if len(found) == 1 and (found != chosen or side.column in (None, sides[0].column)):
            chosen += found
        elif not side.optional and (side.column or table.headed or len(meanings) > 1):  # or else it is plain text
            raise _unclear(table, side, found, len(sides))
    rows = table.rows if table.headed else _under_no_header(table, chosen)
    guessed = {column: side for column, side in zip(chosen, sides, strict=False) if not side.column}
    # Row numbers may stand where a sentence would, or be headed `id`, which is also Indonesian. Labels, such as
    # language codes, may be headed `source`, or stand first in a table with no header.
    numeric, labels, filled = set(guessed), {one for one in guessed if not meanings[one].language}, set[int]()
    for column in sorted(labels, key=chosen.index) if len(meanings) > 1 else ():
        rows = _in_language(table, rows, guessed[column], meanings[column].role or guessed[column].role, languages)
    has_prose = not table.headed and len(meanings) > 1
    for row in rows:
        texts = {column: table.sentence(row, column) for column in chosen}
        filled.update(filter(texts.get, texts))
        numeric = numeric and {column for column in numeric if not texts[column].strip("0123456789")}
        if labels := labels and {column for column in labels if _LABEL.fullmatch(texts[column])}:
            has_prose = has_prose or any(is_sentence(cell) for at, cell in enumerate(row.cells) if at not in texts)
        yield [texts[column] for column in chosen]
    if wrong := sorted(filled & (numeric | labels if has_prose else numeric)):
        raise _unclear(table, guessed[wrong[0]], [], len(sides), f"Column {wrong[0] + 1} holds numbers or labels. ")


def _given(table: InputTable, name: str) -> list[int]:
    by_number = [int(name) - 1] if name.isdecimal() and 1 <= int(name) <= len(table.columns) else []
    return named(table.columns if table.headed else (), name) or by_number


def _likely(table: InputTable, meanings: Sequence[Meaning], side: WantedSide, taken: Sequence[int]) -> list[int]:
    """The columns that are equally good for this side."""
    language = side.language and language_key(side.language)
    free = {index: one for index, one in enumerate(meanings) if index not in taken}
    if len(meanings) == 1:
        return [index for index, one in free.items() if not language or one.language in (None, language)]
    if not table.headed:  # a first row that reads like no sentence may be a header in words unknown here
        is_pair = len(table.columns) == 2 and any(map(is_sentence, table.columns))
        return [index for index in free if is_pair and index == int(side.role == "target")]
    free = {index: one for index, one in free.items() if one.role in (None, "text", side.role)}
    if side.language and (found := [index for index, one in free.items() if one.language == language]):
        return [index for index in named(table.columns, side.language) if index in found and language != "id"] or found
    # `source` may also say where a text came from, so `text` beside it is as good.
    roles = (side.role,) if taken else (side.role, "text")
    if found := [index for index, one in free.items() if one.role in roles and not (language and one.language)]:
        return found
    # The source language has a default, so on its own it does not settle the direction. The order must agree.
    others = [index for index, one in free.items() if one.language not in (None, "id")]
    return others if not language and taken and meanings[taken[0]].language and others and others[0] > taken[0] else []


def _under_no_header(table: InputTable, chosen: Sequence[int]) -> Iterator[Row]:
    """The rows, unless the first is a few words above sentences. That may be a header in words unknown here."""
    head = list(itertools.islice(table.rows, 20))
    first, *rest = [[table.sentence(row, column) for column in chosen] for row in head if row.cells] or [[]]
    if not any(map(is_sentence, first)) and 2 * sum(any(map(is_sentence, texts)) for texts in rest) > len(rest):
        fault = f"{table.name} starts with {','.join(first)[:80]!r}, which could be a header or a sentence"
        raise InputError(f"{fault}. If it is a header, name it after a #. If not, put one such as source above it.")
    return itertools.chain(head, table.rows)


def _in_language(
    table: InputTable, rows: Iterator[Row], side: WantedSide, role: str, keys: tuple[str, ...]
) -> Iterator[Row]:
    """The rows, unless the file's name or a column such as `source_lang` or `lp` gives this side another language."""
    override = f"{table.name}#SOURCE,TARGET, by header or number"
    side.check_language(language_pair(Path(table.name).name, keys).get(role), f"the name {table.name}", override)
    matches = [_LANGUAGE_HEADER.fullmatch(fold(header)) for header in table.columns if table.headed]
    tags = {at: meaning(match[1] or "text", keys).role for at, match in enumerate(matches) if match}

    def checked(row: Row) -> Row:
        for at, about in tags.items() if row.cells else ():
            cell = str(row.cells[at])
            stated = meaning(cell, keys).language if about == role else language_pair(cell, keys).get(role)
            side.check_language(stated, f"{table.place(row.line)}: {table.columns[at]!r}", override)
        return row

    return map(checked, rows)


def _unclear(table: InputTable, side: WantedSide, found: Sequence[int], sides: int, cause: str = "") -> InputError:
    names = [f"{at + 1} {textwrap.shorten(table.columns[at][:99], 40)!r}" for at in found or range(len(table.columns))]
    listed = ", ".join(names[:12]) + (", ..." if names[12:] else "")
    what = repr(side.column) if side.column else f"the {side.role}" + (f" ({side.language})" if side.language else "")
    fault = f"{what} could be any of the columns" if len(found) > 1 else f"cannot find {what} among the columns"
    cause = cause or ("" if table.headed else "No header names a language or a side. ")
    remedy = f"Name the columns by header or number, as {table.name}#{'SOURCE,TARGET' if sides > 1 else 'COLUMN'}"
    if len(table.columns) < sides:
        remedy = "Give `target`, or a table with both sides"
    elif table.headed and not side.column and not found:
        remedy += f", or give the `{side.role}_lang` that a header has"
    return InputError(f"{table.place(table.line)}: {fault} {listed}. {cause}{remedy}.")
