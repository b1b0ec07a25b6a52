"""From an address to its sentences: the one place that tells the formats apart."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern.corpus import _delimited, _layout, _named, _records
from attnkern.corpus._columns import sentences
from attnkern.corpus._table import WantedSide, is_sentence
from attnkern.corpus.address import Address
from attnkern.corpus.language_codes import Languages, keys_of, language_names
from attnkern.corpus.text import clean, decode, open_bytes, start_of

_JSON = r'\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[(\s*\[)?\s*"(?:[^"\\\n]|\\.)*+"\s*(,\s*"|\]\s*[,\]]))'
_NAMED_JSON = r'(?m)(.*\n){0,50}?\s*[{\[]|(\s*".*(\n|\Z))++\s*\Z'  # objects or arrays, or a string on every line
_MARKUP = {  # by their first lines, which would pass for sentences
    r"(<[?!].*?)?<tmx\b": "TMX",
    r"<(srcset|refset|tstset|mteval|doc|seg|url)[ >]": "SGML",
    r"<(\?xml|!doctype|!--.*?-->\n<\w|html|xliff|(\w+)\b[^<>\n]*>(\n<\w[^\n]*>(\n|$)|<\w[^\n]*</\2>$))": "XML or HTML",
    r'WEBVTT|\d+\n[\d:,]+ --> |(#[^\n]*\n)*+msg(id|ctxt) "|\{\\rtf1|%PDF-': "an SRT, WebVTT, PO, RTF or PDF file",
    r"```": "a Markdown code block",
    r"version https://git-lfs": "a Git LFS pointer (git lfs pull fetches the file)",
}
_JOINTS = {  # by what stands between two texts on most lines
    r"\|\|\|": "two sides joined by |||. Put a tab in its place, and name the file .tsv",
    r"[.!?。]\W?(\|\|?|[=-]>|::)\s*\w": "two sides joined by | or the like. Put a tab there, and name the file .tsv",
    r'\t|"[,;]"|([.!?。]"?|^[^&]*[a-z]{2})[,;]"?[^\W\d]': "a tab, comma or semicolon between texts. Name one, as {}#1",
}


def read(address: Address, sides: Sequence[WantedSide], languages: Languages) -> Iterator[list[str]]:
    """Line by line, a sentence for each of `sides` that the input has. Plain text has one."""
    name, kind, keys, table = address.label, address.kind, keys_of(languages), None
    if kind in ("hf", "sacrebleu"):
        yield from sentences(
            _named.data_set(name) if kind == "hf" else _named.sacrebleu_set(name, languages), sides, keys
        )
        return
    with open_bytes(None if address.is_stdin else Path(address.place), name) as file:
        lines, start = decode(file, name), start_of(file)
        if start.startswith("PAR1\x15"):
            table = _records.parquet(file, name)
        elif kind == "jsonl" or (not kind and re.match(_NAMED_JSON if address.format == "jsonl" else _JSON, start)):
            table = _records.json_table(decode(file, name, sys.maxsize // 2), name)  # which may be one long line
        elif kind != "text":
            head = list(itertools.islice(lines, 50))  # enough to find a separator and a header
            lines = itertools.chain(head, lines)
            if "".join(head).strip() and (layout := _find_layout(address, head, sides, languages)):
                table = _delimited.read(lines, layout, name)
        yield from sentences(table, sides, keys) if table else ([clean(line)] for line in lines)


def _find_layout(
    address: Address, head: Sequence[str], sides: Sequence[WantedSide], languages: Languages
) -> _delimited.Layout | None:
    """`None` for plain text."""
    name, kind, keys, filled = address.label, address.format, keys_of(languages), [x.strip() for x in head if x.strip()]
    for pattern, what in _MARKUP.items() if not address.kind else ():
        if re.match(f"(?is){pattern}", "\n".join(filled)[:9999]):
            remedy = f"Export its sentences as TSV, as CSV, or one on each line. If it is plain text, give text:{name}."
            raise InputError(f"{name} is {what}, which is not read. {remedy}")

    columns, layout = [side.column for side in sides if side.column], None
    certain = bool(address.kind or columns)
    expected, needs_two = bool(kind or certain), len(sides) > 1 and not sides[1].optional
    names = [column for column in columns if "0" in columns or not column.isdecimal()]  # pandas heads from 0
    if expected or needs_two or address.is_stdin or (filled[1:] and _layout.find_columns(head, _layout.SEPARATORS)):
        layout = _layout.find_header(head, names, keys, expected, name)
    separators = _layout.SEPARATORS if kind == "csv" or (certain and not kind) else "\t"
    layout = layout or (_layout.find_lone_header(head, names, keys, separators) if expected else None)
    layout = layout or (_layout.find_columns(head, separators, certain) if expected or needs_two else None)
    layout = layout or (
        _delimited.Layout(_delimited.ONE_COLUMN, 1, filled[:1], False, separators) if expected else None
    )
    if layout is not None and (len(layout.cells) > 1 or (layout.headed and columns)):
        return layout

    # Each line is about to be taken for one sentence.
    for pattern, what in _JOINTS.items():
        count = sum(bool(re.search(pattern, line)) for line in filled)
        if 2 * count > len(filled) and (count > 1 or not re.search(r"\w(\t|[,;]\w)", filled[0])):  # once may be a slip
            raise InputError(f"most lines of {name} hold {what.format(name)}. For whole lines, give text:{name}.")
    first, second = [*filled, ""][:2]
    if not layout and "\t" not in first and is_sentence(second) and _layout.find_lone_header([first], (), keys, ""):
        raise InputError(f"{name} starts with {first!r}. Give {name}#1 if that is a header, and text:{name} if not.")
    ending = language_names().get(Path(re.sub(r"\.(txt|[ct]sv)$", "", address.bare_name)).suffix[1:])
    if not certain and ending in keys and all(languages):  # `news.de` where `news.en` was meant
        sides[0].check_language(ending, f"the name {name}", f"text:{name}")
    return layout
