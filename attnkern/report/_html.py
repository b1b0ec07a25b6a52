"""The reports' templates, and their sentences in the form that a page holds."""

import base64
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from attnkern._pages import fill
from attnkern._runs.runs import Json

TEMPLATES = Path(__file__).with_name("templates")

_PACK = 50  # sentences that are compressed together, and unpacked when one of them is opened
_SEARCHED = ("line", "source", "translation")


def render(template: str, **values: object) -> Iterator[str]:
    return fill(TEMPLATES / template, **values)


def packs(records: Iterable[Json]) -> Iterator[tuple[list[list[object]], str]]:
    """For each pack, the text that is searched, and all the rest in a form that the page need not parse to load."""
    records = iter(records)
    while pack := list(itertools.islice(records, _PACK)):
        details = [{name: value for name, value in record.items() if name not in _SEARCHED} for record in pack]
        packed = zlib.compress(json.dumps(details, separators=(",", ":")).encode(), level=3)
        yield [[record[name] for name in _SEARCHED] for record in pack], base64.b64encode(packed).decode()
