"""JSON Lines, JSON arrays and Parquet. A record like `{"translation": {"en": ...}}` has a column `translation.en`."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from attnkern._core.errors import InputError, first_line
from attnkern._core.imports import require
from attnkern.corpus._table import ABSENT, InputTable, Row


def json_lines(lines: Iterable[str], name: str) -> InputTable:
    return _table((_parsed(line.strip() or "{}", name, number) for number, line in enumerate(lines, 1)), name, "line")


def json_array(lines: Iterable[str], name: str) -> InputTable:
    return _table(_parsed("\n".join(lines), name, 1), name, "item")


def parquet(file: Any, name: str) -> InputTable:
    def records(library: Any) -> Iterator[Any]:
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end, and the file may be a pipe
            shutil.copyfileobj(file, copy)
            try:
                for batch in library.ParquetFile(copy, page_checksum_verification=True).iter_batches(1000):
                    yield from batch.to_pylist()
            except (OSError, ValueError, NotImplementedError) as error:
                raise InputError(f"cannot read the Parquet file {name}: {first_line(error)} Get it again.") from error

    return _table(records(require("pyarrow.parquet", "Parquet")), name, "row")


def _parsed(text: str, name: str, first: int) -> Any:
    try:
        return json.loads(text, strict=False)  # which lets a sentence hold a real tab
    except (ValueError, RecursionError) as error:
        place = f"{name}, line {first + getattr(error, 'lineno', 1) - 1}"
        raise InputError(f"{place} is not a JSON object or array. Write an object a line, or one array.") from None


def _table(items: Iterable[Any], name: str, unit: str) -> InputTable:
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


def _leaves(item: Any, prefix: str = "") -> list[tuple[str | int, Any]]:
    """An item that is a list, or one string, has numbers for keys."""
    if not isinstance(item, dict):
        return [(prefix[:-1], item)] if prefix else list(enumerate(item if isinstance(item, list) else [item]))
    return [leaf for key, value in item.items() for leaf in _leaves(value, f"{prefix}{key}.")]
