"""Choosing a table's column for each side. Where that would be a guess, the user is asked."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

import regex

from attnkern._errors import InputError
from attnkern.corpus._headers import Meaning, fold, language_key, meaning
from attnkern.corpus._table import Table, Wanted

_SENTENCE = regex.compile(r"\p{Sentence_Terminal}\W*$|(\S+\s+){3}\S")  # it ends like one, or has four words
_LABEL = regex.compile(r"([\w./:-]*\w)?", regex.ASCII)  # such as `doc-1` or `wiki`
_LISTED = 12


def named(columns: Sequence[str], name: str) -> list[int]:
    """The columns with this header, or else with this last part, as `translation.de` has `de`."""
    return (
        [index for index, header in enumerate(columns) if header.strip() == name]
        or [index for index, header in enumerate(columns) if fold(header) == fold(name)]
        or [index for index, header in enumerate(columns) if fold(header).endswith(f".{fold(name)}")]
    )


def sentences(table: Table, sides: Sequence[Wanted], languages: Sequence[str]) -> Iterator[list[str]]:
    """Row by row, a sentence for each side. An optional side that the table lacks is left out."""
    meanings = [meaning(header, languages) for header in table.columns]
    chosen: list[int] = []
    for side in sides:
        found = _given(table, side.column) if side.column else _likely(table, meanings, side, chosen)
        if len(found) == 1:
            chosen += found
        elif not side.optional:
            raise _unclear(table, side, found, len(sides))

    # A column of row numbers may stand where a sentence would, or be headed `id`, which is also Indonesian.
    numeric = {column for column, side in zip(chosen, sides, strict=False) if not side.column}
    # A column of labels may be headed `source`, or stand first in a table with no header.
    labels = {column for column in numeric if not table.headed or meanings[column].language is None}
    others = [column for column in range(len(table.columns)) if column not in chosen]
    has_prose = not table.headed and len(table.columns) > 1
    filled: set[int] = set()
    for row in table.rows:
        texts = [table.sentence(row, column) for column in chosen]
        filled.update(itertools.compress(chosen, texts))
        numeric.difference_update(
            column for column, text in zip(chosen, texts, strict=True) if text.strip("0123456789")
        )
        if labels:
            labels -= {column for column, text in zip(chosen, texts, strict=True) if not _LABEL.fullmatch(text)}
            unused = (row.cells[column] for column in others if row.cells)
            has_prose = has_prose or any(isinstance(cell, str) and _SENTENCE.search(cell[:1000]) for cell in unused)
        yield texts
    for column, side in zip(chosen, sides, strict=False):
        if column in filled and (column in numeric or (has_prose and column in labels)):
            raise _unclear(table, side, [], len(sides))


def _given(table: Table, name: str) -> list[int]:
    if table.headed and (found := named(table.columns, name)):
        return found
    return [int(name) - 1] if name.isdecimal() and 1 <= int(name) <= len(table.columns) else []


def _likely(table: Table, meanings: Sequence[Meaning], side: Wanted, taken: Sequence[int]) -> list[int]:
    """The columns that are equally good for this side."""
    if not table.headed:
        if len(table.columns) == 1:
            return [] if taken else [0]
        # A first row that reads like no sentence may be a header in words unknown here.
        column = int(side.role == "target")
        is_pair = len(table.columns) == 2 and any(_SENTENCE.search(cell[:1000]) for cell in table.columns)
        return [column] if is_pair and column not in taken else []

    language = side.language and language_key(side.language)
    free = {index: one for index, one in enumerate(meanings) if index not in taken}
    if len(meanings) == 1:
        return [index for index, one in free.items() if not language or one.language in (None, language)]
    free = {index: one for index, one in free.items() if one.role in (None, "text", side.role)}
    if side.language and (found := [index for index, one in free.items() if one.language == language]):
        return [index for index in named(table.columns, side.language) if index in found and language != "id"] or found
    # `source` may also say where a text came from, so `text` beside it is as good.
    roles = (side.role,) if taken else (side.role, "text")
    if found := [index for index, one in free.items() if one.role in roles and not (language and one.language)]:
        return found
    # The source language has a default, so on its own it does not settle the direction. The order must agree.
    others = [index for index, one in free.items() if one.language not in (None, "id")]
    if not language and taken and meanings[taken[0]].language and others and others[0] > taken[0]:
        return others
    return []


def _unclear(table: Table, side: Wanted, found: Sequence[int], sides: int) -> InputError:
    def listed(indices: Sequence[int]) -> str:
        names = [f"{index + 1} {textwrap.shorten(table.columns[index][:99], 40)!r}" for index in indices[:_LISTED]]
        return ", ".join(names) + (", ..." if len(indices) > _LISTED else "")

    what = repr(side.column) if side.column else f"the {side.role}" + (f" ({side.language})" if side.language else "")
    if found:
        fault = f"{what} could be any of the columns {listed(found)}"
    else:
        fault = f"cannot find {what} among the columns {listed(range(len(table.columns)))}"
    remedy = f"Name {'them' if sides > 1 else 'one'} by header or number, as {table.name}#"
    remedy += "SOURCE,TARGET" if sides > 1 else "COLUMN"
    if table.headed and not side.column and not found:
        remedy += f", or give the --{side.role}-lang that a header has"
    return InputError(f"{table.place(table.line)}: {fault}. {remedy}.")
