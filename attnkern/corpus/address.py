"""What an argument such as `pairs.tsv#en,de`, `jsonl:-` or `hf:wmt/wmt14:de-en:test` points to."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from attnkern._core.errors import InputError

_STDIN = ("-", "stdin")  # `-#COLUMN` would be taken for an option, so `stdin#COLUMN` serves
_NAMED = ("hf", "sacrebleu")
_ENDINGS = {".tsv": "tsv", ".tab": "tsv", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


class Address(NamedTuple):
    kind: str | None  # one of `_NAMED`, or a format, or None to go by the file
    place: str
    columns: tuple[str, ...] = ()  # what follows the #: one, or the source's and the target's

    def __str__(self) -> str:
        columns = f"#{','.join(self.columns)}" if self.columns else ""
        return (f"{self.kind}:" if self.kind else "") + self.place + columns

    @property
    def is_stdin(self) -> bool:
        return self.place in _STDIN and self.kind not in _NAMED

    @property
    def bare_name(self) -> str:
        return re.sub(r"\.(gz|bz2|xz|lzma|zstd?)$", "", Path(self.place).name.lower())

    @property
    def format(self) -> str | None:
        """What the argument or the file's ending says that it is."""
        return self.kind or _ENDINGS.get(Path(self.bare_name).suffix)

    @property
    def label(self) -> str:
        return "stdin" if self.is_stdin else self.place


def parse(given: str | os.PathLike[str], folder: Path = Path()) -> Address:
    """A file that exists in `folder` under the very name is that file, whatever marks the name holds."""
    text = os.fspath(given)
    if os.path.lexists(folder / text) or (not isinstance(given, str) and text in _STDIN):
        return Address(None, f"./{text}" if text in _STDIN else text)
    kind, colon, rest = text.partition(":")
    if not colon or kind not in (*_NAMED, "text", *_ENDINGS.values()):
        kind, rest = "", text
    if "#" not in rest or os.path.lexists(folder / rest):
        return Address(kind or None, rest)
    place, _, columns = rest.rpartition("#")
    names = tuple(name.strip() for name in columns.split(","))
    if len(names) > 2 or not all(names):
        raise InputError(f"{text} must end in #COLUMN or #SOURCE,TARGET. Name a column with a comma by its number.")
    if kind == "text":
        raise InputError(f"text:{place} is plain text, which has no columns. Leave out text: or the #.")
    return Address(kind or None, place, names)


def anchor(given: str, folder: Path) -> str:
    """The same input, with a relative path taken from `folder`, as for an input that a file in `folder` names."""
    address = parse(given, folder)
    is_hub_name = address.kind == "hf" and not (folder / address.place.split(":")[0]).exists()
    if address.is_stdin or address.kind == "sacrebleu" or is_hub_name:
        return given
    return str(address._replace(place=os.fspath(folder / address.place)))
