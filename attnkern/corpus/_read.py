"""From an address to its sentences: the one place that tells the formats apart."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnkern._errors import InputError
from attnkern.corpus import _named, _records
from attnkern.corpus._address import Address
from attnkern.corpus._columns import sentences
from attnkern.corpus._delimited import SEPARATORS, TAB, find_columns, find_header
from attnkern.corpus._delimited import read as read_delimited
from attnkern.corpus._headers import language_key
from attnkern.corpus._table import Table, Wanted
from attnkern.corpus._text import clean, raw_lines

Languages = tuple[str | None, str | None]

_HEAD = 50  # the lines that tell the format


def read(address: Address, sides: Sequence[Wanted], languages: Languages) -> Iterator[list[str]]:
    """Line by line, a sentence for each of `sides` that the input has. Plain text has one."""
    if address.kind == "hf":
        yield from sentences(_named.data_set(address.place), sides, _keys(languages))
        return
    if address.kind == "sacrebleu":
        yield from sentences(_named.sacrebleu_set(address.place, languages), sides, _keys(languages))
        return
    with contextlib.closing(raw_lines(None if address.is_stdin else Path(address.place), address.label)) as file:
        head = list(itertools.islice(file, _HEAD))
        lines = itertools.chain(head, file)
        if table := _table(address, head, lines, sides, languages):
            yield from sentences(table, sides, _keys(languages))
        else:
            yield from ([clean(line)] for line in lines)


def _keys(languages: Languages) -> list[str]:
    return [language_key(language) for language in languages if language]


def _table(
    address: Address, head: Sequence[str], lines: Iterator[str], sides: Sequence[Wanted], languages: Languages
) -> Table | None:
    """`None` for plain text. A file is that, whatever it holds, unless its name or its use calls for a table."""
    columns = [side.column for side in sides if side.column]
    if address.kind == "text":
        if columns:
            raise InputError(f"text:{address.place} is plain text, which has no columns. Leave out text: or the #.")
        return None
    kind = address.format
    certain = bool(address.kind or columns)
    needs_two = len(sides) > 1 and not sides[1].optional
    filled = [line.strip() for line in head if line.strip()]
    if not filled or not (kind or certain or needs_two or address.is_stdin):
        return None

    looks_like_json = kind == "jsonl" and any(line.startswith(("{", "[")) for line in filled)
    if address.kind == "jsonl" or looks_like_json or (address.kind is None and _records.is_record(filled[0])):
        return _records.read(lines, address.label)
    names = [column for column in columns if not column.isdecimal()]
    layout = find_header(head, names, _keys(languages), bool(kind or certain), address.label)
    if layout is None and (kind or certain or needs_two):
        layout = find_columns(head, SEPARATORS if kind == "csv" or (certain and not kind) else [TAB], certain)
    return None if layout is None else read_delimited(lines, layout, address.label)
