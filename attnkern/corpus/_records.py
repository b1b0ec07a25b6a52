"""JSON and Parquet. A record like `{"translation": {"en": ...}}` has a column `translation.en`."""

import io
import itertools
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from attnkern._core.errors import InputError, first_line
from attnkern._core.imports import require
from attnkern.corpus._table import ABSENT, InputTable, Row, meaning


def json_table(lines: Iterator[str], name: str) -> InputTable:
    """JSON Lines if a second value follows on the next line, and otherwise one document."""
    lines, ahead = itertools.tee(lines)
    first, second, *_ = *itertools.islice(filter(str.strip, ahead), 2), "", ""
    del ahead  # or it would keep every line
    if second and first.rstrip()[-1] in '}]"' and second.lstrip()[0] not in ",]}":
        return of_records((_parsed(x.strip() or "{}", name, at) for at, x in enumerate(lines, 1)), name, "line")
    return of_records(_items(_parsed("\n".join(lines), name, 1), name), name, "item")


def parquet(file: io.BufferedReader, name: str) -> InputTable:
    def records(library: Any) -> Iterator[Any]:
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end, and the file may be a pipe
            shutil.copyfileobj(file, copy)
            try:
                for batch in library.ParquetFile(copy, page_checksum_verification=True).iter_batches(1000):
                    yield from batch.to_pylist()
            except (OSError, ValueError, NotImplementedError) as error:
                raise InputError(f"cannot read the Parquet file {name}: {first_line(error)} Get it again.") from error

    return of_records(records(require("pyarrow.parquet", "Parquet")), name, "row")


def of_records(items: Iterable[Any], name: str, unit: str) -> InputTable:
    """The columns are the keys that hold a string in the first 100 records."""
    records = (dict(_leaves(item)) for item in items)
    head = list(itertools.islice(records, 100))
    keys = list(dict.fromkeys(key for record in head for key, value in record.items() if isinstance(value, str)))
    if not keys:
        raise InputError(f'{name} holds no sentences. Each {unit} must be a record such as {{"source": "A dog."}}.')
    cells = ([record.get(key, ABSENT) for key in keys] if record else [] for record in itertools.chain(head, records))
    line, first = next((number, record) for number, record in enumerate(head, 1) if record)
    headed = all(isinstance(key, str) for key in keys)
    columns = [str(key if headed else first.get(key)) for key in keys]
    return InputTable(name, columns, itertools.starmap(Row, enumerate(cells, 1)), line, headed, unit)


def _parsed(text: str, name: str, first: int) -> Any:
    try:
        return json.loads(text, strict=False)  # which lets a sentence hold a real tab
    except (ValueError, RecursionError) as error:
        place = f"{name}, line {first + getattr(error, 'lineno', 1) - 1}"
        raise InputError(f"{place} is not a JSON object or array. Write an object a line, or one array.") from None


def _items(document: Any, name: str) -> list[Any]:
    """The records of an array, or of an object in a shape that pandas or `datasets` writes. Else it is one record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists, values = [x for x in document.values() if isinstance(x, list)], list(document.values())
    if _rank([key for key, x in document.items() if isinstance(x, str) or (lists and isinstance(x, dict))]) > 0:
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # orient="split"
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    if (
        len(lists) == 1 and lists[0] and all(isinstance(x, dict | list) for x in lists[0])
    ):  # under one key, or orient="table"
        return lists[0]
    if lists and len(lists) == len(values):  # a list for each column
        if len(set(map(len, lists))) > 1:
            raise InputError(f"the lists {', '.join(document)[:200]} of {name} differ in length. Save one table in it.")
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    outer = _rank(document)
    if values and all(isinstance(x, dict) for x in values):
        inner = _rank(rows := dict.fromkeys(key for x in values for key in x))
        if inner < 0 or (outer > inner and values[1:]):  # orient="columns", the default
            return [{column: x[row] for column, x in document.items() if row in x} for row in rows]
        return values if inner > outer else [document]  # orient="index"
    return values if outer < 0 else [document]  # a Series


def _rank(keys: Collection[str]) -> int:
    """1 for keys that name a table's columns, -1 for those that number its rows, and 0 for others."""
    return -1 if keys and all(map(str.isdecimal, keys)) else any(any(meaning(key, ())) for key in keys)


def _leaves(item: Any, prefix: str = "") -> list[tuple[str | int, Any]]:
    """An item that is a list, or one string, has numbers for keys."""
    if not isinstance(item, dict):
        return [(prefix[:-1], item)] if prefix else list(enumerate(item if isinstance(item, list) else [item]))
    return [leaf for key, value in item.items() for leaf in _leaves(value, f"{prefix}{key}.")]
