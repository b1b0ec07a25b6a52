"""What every kind of input is reduced to: named columns, and rows. And what a column's name says."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex

from attnkern._core.errors import InputError
from attnkern.corpus.language_codes import language_key, language_names, scripts_and_regions
from attnkern.corpus.text import MAX_LINE, clean, is_text

ABSENT = object()  # in place of a cell that its row lacks

_SOURCE = dict.fromkeys(("source", "src", "original", "input"), "source")
_ROLES = _SOURCE | dict.fromkeys(("target", "tgt", "trg", "reference", "ref", "output"), "target")
_FILLERS = ("text", "sentence", "sent", "segment", "translation")
_SENTENCE = regex.compile(r"\p{Sentence_Terminal}\W*$|(\S+\s+){3}\S")  # it ends like one, or has four words


class WantedSide(NamedTuple):
    """One side of a corpus, and what tells its column."""

    role: str  # "source" or "target"
    language: str | None = None
    column: str | None = None  # a header, or a number from 1
    optional: bool = False

    def check_language(self, stated: str | None, where: str, override: str) -> None:
        if self.language and stated and stated != language_key(self.language):
            fault = f"{where} says that the {self.role} is in {stated}, but `{self.role}_lang` is {self.language}"
            raise InputError(f"{fault}. Correct the input or the language, or say what to read, as {override}.")


class Row(NamedTuple):
    line: int  # where it starts in the file, for messages
    cells: Sequence[Any]  # none in a blank row


class InputTable(NamedTuple):
    name: str
    columns: Sequence[str]  # the header, or else the cells of the first row
    rows: Iterator[Row]
    line: int = 1  # of `columns`
    headed: bool = True
    unit: str = "line"  # what `line` counts

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def sentence(self, row: Row, column: int) -> str:
        """A cell's text, cleaned and on one line."""
        if not row.cells or (cell := row.cells[column]) is None:
            return ""
        if cell is ABSENT:
            fault = f"is missing. Give it in every {self.unit}, as null where there is no sentence"
        elif not isinstance(cell, str):
            fault = "is not a string. Put it in quotes, or name another column"
        elif not is_text(cell):
            fault = "holds a NUL or a lone surrogate, which is not text. Remove it"
        elif len(cell) > MAX_LINE:
            fault = f"is longer than {MAX_LINE:,} characters. Put one sentence in each row"
        else:
            return clean(cell).replace("\r\n", " ").replace("\n", " ")
        raise InputError(f"{self.place(row.line)}: {self.columns[column]!r} {fault}.")


class Meaning(NamedTuple):
    """Of a header such as `Source`, `de`, `German`, `translation.de` or `sentence_deu_Latn`."""

    role: str | None = None  # "source", "target", or "text" for a header that only says that it holds sentences
    language: str | None = None


def fold(header: str) -> str:
    return clean(header).casefold()


def is_sentence(cell: object) -> bool:
    return isinstance(cell, str) and bool(_SENTENCE.search(cell[:1000]))


def named(columns: Sequence[str], name: str) -> list[int]:
    """The columns with this header, or else with this last part, as `translation.de` has `de`."""
    return (
        [index for index, header in enumerate(columns) if header.strip() == name]
        or [index for index, header in enumerate(columns) if fold(header) == fold(name)]
        or [index for index, header in enumerate(columns) if fold(header).endswith(f".{fold(name)}")]
    )


@functools.lru_cache(maxsize=256)
def meaning(header: str, languages: tuple[str, ...]) -> Meaning:
    """`languages` are the keys of those in use. Each language is also known by what they call it, such as `Deutsch`."""
    if len(header) > 64 or fold(header).endswith((".", "!", "?")):  # a sentence
        return Meaning()
    words = [word for word in re.split(r"[\s_.()\[\]-]+", fold(header)) if word]
    singular = [word.removesuffix("s") for word in words]
    roles = {_ROLES[word] for word in singular if word in _ROLES}
    rest = [word for word, one in zip(words, singular, strict=True) if one not in (*_ROLES, *_FILLERS)]
    if not words or len(roles) > 1 or (len(words) > 1 and "id" in rest):  # `source_id` and `en_id` hold no sentences
        return Meaning()
    if not rest:
        return Meaning(next(iter(roles), "target" if "translation" in singular else "text"))
    names = language_names(languages)
    language = names.get(" ".join(rest)) or (scripts_and_regions().issuperset(rest[1:]) and names.get(rest[0]))
    return Meaning(next(iter(roles), None), language) if language else Meaning()
