"""Finding the separator and the header of a TSV or CSV in its first lines."""

import collections
from collections.abc import Sequence

from attnkern._core.errors import InputError
from attnkern.corpus._delimited import ONE_COLUMN, Layout, split, unquote, width
from attnkern.corpus._table import Row, is_sentence, meaning, named

SEPARATORS = "\t,;"
_TITLE_LINES = 10
_STOPS = (".", "!", "?")


def find_header(
    head: Sequence[str], names: Sequence[str], languages: tuple[str, ...], expected: bool, name: str
) -> Layout | None:
    """The line most like a header, with any title above it. Unless one is `expected`, two cells must be known."""
    found: dict[tuple[int, ...], Layout] = {}
    buried = None
    for separator in SEPARATORS:
        rows, above = _sample(head, separator), 0  # `above` counts lines that look like rows, and are no title
        for line, cells in rows:
            if line > _TITLE_LINES + 1 or len(cells) < 2 or head[line - 1] in head[: line - 1]:
                continue
            headers, is_row = _headers(cells, rows, languages), _is_row(head[line - 1], cells, separator)
            known, meanings = _known(headers, names, languages), {meaning(cell, languages) for cell in headers}
            has_phrase = any(" " in cell.strip() and not any(meaning(cell, languages)) for cell in headers)
            if not is_row and separator != "\t" and (known == 1 or (known < len(cells) and has_phrase)):
                continue  # such as `I speak Dutch, English, German`
            sides = sum(one.role in ("source", "target") or one.language in languages for one in meanings)
            layout = Layout(separator, line, cells, headed=True)
            if known > len(headers):  # it holds the names that were given
                found.setdefault((known, is_row, -line), layout)
            elif (known > 1 and above <= 1) or (known and expected and not above):
                # A title may name languages too, so the later of two wins if it holds nothing else.
                found.setdefault((0, sides, known, line if known == width(cells) > 1 else -line), layout)
            elif sides > 1:
                buried = buried or line
            if is_row and width(cells) > 1:  # one such line may be a title, but not if it holds two sentences
                above += 2 if sum(cell.rstrip().endswith(_STOPS) for cell in cells) > 1 else 1
    if buried and not found:
        fault = f"{name}, line {buried} looks like a header, but the lines above it look like rows"
        raise InputError(f"{fault}. If it is one, name its columns, as {name}#SOURCE,TARGET. If not, add one on top.")
    return found[max(found)] if found else None


def find_lone_header(
    head: Sequence[str], names: Sequence[str], languages: tuple[str, ...], marks: str
) -> Layout | None:
    """The header of a single column. It may have a line of title above it, or more if sentences follow it."""
    rows = _sample(head, ONE_COLUMN)
    for index, (line, cells) in enumerate(rows[: _TITLE_LINES + 1]):
        is_known = _known(cells, names, languages) or (line, cells) == (1, ["0"])  # pandas' name for a lone column
        if is_known and (index < 2 or {is_sentence(row.cells[0]) for row in rows[index + 1 : index + 4]} == {True}):
            return None if find_columns(head[line:], SEPARATORS) else Layout(ONE_COLUMN, line, cells, True, marks)
        if cells[0].rstrip().endswith(_STOPS):  # a sentence, and no title
            break
    return None


def find_columns(head: Sequence[str], separators: str, certain: bool = False) -> Layout | None:
    """The layout of a table with no header that is known. Unless it is `certain` to be one, this may be plain text."""
    for separator in separators:
        rows = _sample(head, separator)
        counts = collections.Counter(len(cells) for _, cells in rows)
        alike = [row for row in rows if len(row.cells) > 1 and 2 * counts[len(row.cells)] > len(rows)]
        if 2 * sum(certain or _is_row(head[line - 1], cells, separator) for line, cells in alike) > len(rows):
            return Layout(separator, *max(alike, key=lambda row: width(row.cells)))
    return None


def _sample(head: Sequence[str], separator: str) -> list[Row]:
    """The lines that are not blank, each split on its own, since a title need not be well formed."""
    rows = []
    for number, line in enumerate(head, 1):
        try:
            rows.append(next(split([line], separator, separator != "\t", first=number)))
        except InputError:
            rows.append(next(split([line], separator, False, first=number)))
    return [row for row in rows if width(row.cells)]


def _is_row(line: str, cells: Sequence[str], separator: str) -> bool:
    """In a sentence a space follows a comma, and a tab at either end is a stray one."""
    return "\t" in line.strip() if separator == "\t" else not cells[1] or f"{separator} {cells[1][:9]}" not in line


def _headers(cells: Sequence[str], rows: Sequence[Row], languages: tuple[str, ...]) -> list[str]:
    """The cells that could be headers. In a column of language codes, `en` is a row's language and no header."""
    headers = [unquote(cell) or cell for cell in cells[:1000]]
    for at in [at for at, cell in enumerate(headers) if meaning(cell, languages).language]:
        column = [other[at] for _, other in rows if len(other) == len(cells) and other != cells]
        codes = [cell for cell in column if meaning(cell.strip('"'), languages).language]
        is_among_codes = len(codes) > 0.8 * len(column) > 2 and (len(cells) > 2 or any(map(is_sentence, cells)))
        headers[at] = "" if is_among_codes or 2 * codes.count(cells[at]) >= len(column) > 0 else headers[at]
    return headers


def _known(cells: Sequence[str], names: Sequence[str], languages: tuple[str, ...]) -> int:
    """How many cells are headers. A lone language counts only if it is in use, since `No` and `Hi` are codes too."""
    if names and all(named(cells, name) for name in names):
        return len(cells) + 1
    meanings = {one for one in (meaning(cell, languages) for cell in cells) if any(one)}
    return len(meanings) if len(meanings) > 1 or any(one.role or one.language in languages for one in meanings) else 0
