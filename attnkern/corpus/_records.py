"""JSON Lines. A nested object, as in `{"translation": {"en": ...}}`, gives columns such as `translation.en`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from attnkern._errors import InputError
from attnkern.corpus._table import ABSENT, Row, Table

_SAMPLE = 100  # the lines whose keys are the columns


def is_record(line: str) -> bool:
    return _flattened(line) is not None


def read(lines: Iterable[str], name: str) -> Table:
    records = _records(lines, name)
    head = list(itertools.islice(records, _SAMPLE))
    keys = (key for _, record in head for key, value in record.items() if isinstance(value, str))
    columns = list(dict.fromkeys(keys))
    if not columns:
        raise InputError(f'{name} holds no sentences. Each line must be an object such as {{"source": "A dog."}}.')
    rows = (
        Row(line, [record.get(column, ABSENT) for column in columns] if record else [])
        for line, record in itertools.chain(head, records)
    )
    return Table(name, columns, rows, line=next(line for line, record in head if record))


def _records(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        record = _flattened(line) if line.strip() else {}
        if record is None:
            raise InputError(f"{name}, line {number} is not a JSON object. Write one whole object on each line.")
        yield number, record


def _flattened(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line.strip(), strict=False)  # which lets a sentence hold a real tab
        return dict(_leaves(record, "")) if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        return None


def _leaves(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
