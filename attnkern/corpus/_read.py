"""From an address to its sentences: the one place that tells the formats apart."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._core.imports import is_installed
from attnkern.corpus import _delimited, _formats, _layout, _named, _records
from attnkern.corpus._columns import sentences
from attnkern.corpus._headers import is_sentence
from attnkern.corpus._table import InputTable, WantedSide
from attnkern.corpus.address import Address
from attnkern.corpus.language_codes import Languages, keys_of, language_names
from attnkern.corpus.text import clean, decode, open_file, start_of

_JSON_OBJECT = r'\s*\{\s*"[^"\n]*"\s*:'
_JSON_ARRAY = rf'\s*\[({_JSON_OBJECT}|(\s*\[)?\s*"(?:[^"\\\n]|\\.)*+"\s*(,\s*"|\]\s*[,\]]))'


def read(address: Address, sides: Sequence[WantedSide], languages: Languages) -> Iterator[list[str]]:
    """Line by line, a sentence for each of `sides` that the input has. Plain text has one."""
    name, table = address.label, None
    if address.kind in ("hf", "sacrebleu"):
        table = _named.data_set(name) if address.kind == "hf" else _named.sacrebleu_set(name, languages)
        yield from sentences(table, sides, keys_of(languages))
        return
    with open_file(None if address.is_stdin else Path(address.place), name) as file:
        lines, array = decode(file, name), r"\s*\[" if address.format == "jsonl" else _JSON_ARRAY
        if file.peek().startswith(b"PAR1\x15"):
            table = _records.parquet(file, name)
        elif address.kind != "text" and re.match(array, start_of(file)):  # which may be one long line
            table = _records.json_array(decode(file, name, sys.maxsize // 2), name)
        elif address.kind != "text":
            head = list(itertools.islice(lines, 50))  # enough to tell the format
            lines = itertools.chain(head, lines)
            table = _table(address, head, lines, sides, languages) if "".join(head).strip() else None
        yield from sentences(table, sides, keys_of(languages)) if table else ([clean(line)] for line in lines)


def _table(
    address: Address, head: Sequence[str], lines: Iterator[str], sides: Sequence[WantedSide], languages: Languages
) -> InputTable | None:
    """`None` for plain text."""
    name, kind, filled = address.label, address.format, [line.strip() for line in head if line.strip()]
    looks_like_json = kind == "jsonl" and (any(x[0] in "{[" for x in filled) or all(x[0] == '"' for x in filled))
    if address.kind == "jsonl" or looks_like_json or (not address.kind and re.match(_JSON_OBJECT, "".join(filled))):
        return _records.json_lines(lines, name)
    if not address.kind:
        _formats.refuse_markup(filled, name)

    columns, layout = [side.column for side in sides if side.column], None
    certain = bool(address.kind or columns)
    expected, needs_two = bool(kind or certain), len(sides) > 1 and not sides[1].optional
    has_columns = len(filled) > 1 and _layout.find_columns(head, _layout.SEPARATORS)
    names = [column for column in columns if "0" in columns or not column.isdecimal()]  # pandas heads from 0
    if expected or needs_two or has_columns or (address.is_stdin and is_installed("babel")):
        layout = _layout.find_header(head, names, keys_of(languages), expected, name)
        layout = layout or (_layout.find_lone_header(head, names, keys_of(languages)) if expected else None)
    if layout is None and (expected or needs_two):
        separators = _layout.SEPARATORS if kind == "csv" or (certain and not kind) else "\t"
        layout = _layout.find_columns(head, separators, certain)
        layout = layout or (_layout.one_column(head, "," in separators, certain) if expected else None)
    if layout is None or (len(layout.cells) == 1 and not (layout.headed and columns)):
        _formats.refuse_joined_sides(filled, name)
        if not certain and is_installed("babel"):  # plain text is read without Babel too
            _check_plain(address, () if layout else filled, sides[0], languages)
    return layout and _delimited.read(lines, layout, name)


def _check_plain(address: Address, lines: Sequence[str], side: WantedSide, languages: Languages) -> None:
    """Refuse a header that `cut` left on top, and `news.de` where `news.en` was meant."""
    name, keys = address.label, keys_of(languages)
    if lines[1:] and "\t" not in lines[0] and is_sentence(lines[1]) and _layout.find_lone_header(lines[:1], (), keys):
        raise InputError(f"{name} starts with {lines[0]!r}. Give {name}#1 if that is a header, and text:{name} if not.")
    ending = language_names().get(Path(re.sub(r"\.(txt|[ct]sv)$", "", address.bare_name)).suffix[1:])
    side.check_language(ending if ending in keys and all(languages) else None, f"the name {name}", f"text:{name}")
