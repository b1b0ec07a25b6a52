"""What an argument such as `pairs.tsv#en,de`, `jsonl:-` or `hf:wmt/wmt14:de-en:test` points to."""

import os
from pathlib import Path
from typing import NamedTuple

STDIN = "-"
NAMED = ("hf", "sacrebleu")
_FORMATS = ("text", "tsv", "csv", "jsonl")


class Address(NamedTuple):
    kind: str | None  # one of `NAMED`, or a format, or None to go by the file
    place: str
    columns: str | None  # what follows the #

    def __str__(self) -> str:
        return (f"{self.kind}:" if self.kind else "") + self.place + (f"#{self.columns}" if self.columns else "")

    @property
    def is_stdin(self) -> bool:
        return self.place == STDIN and self.kind not in NAMED


def parse(given: str | os.PathLike[str], folder: Path = Path()) -> Address:
    """A file that exists in `folder` under the very name is that file, whatever marks the name holds."""
    text = os.fspath(given)
    if os.path.lexists(folder / text) or (not isinstance(given, str) and text == STDIN):
        return Address(None, f"./{text}" if text == STDIN else text, None)
    kind, colon, rest = text.partition(":")
    if not colon or kind not in (*NAMED, *_FORMATS):
        kind, rest = "", text
    if "#" not in rest or os.path.lexists(folder / rest):
        return Address(kind or None, rest, None)
    place, _, columns = rest.rpartition("#")
    return Address(kind or None, place, columns.strip() or None)


def anchor(given: str, folder: Path) -> str:
    """The same input, with a relative path taken from `folder`, as for an input that a file in `folder` names."""
    address = parse(given, folder)
    is_hub_name = address.kind == "hf" and not (folder / address.place.split(":")[0]).exists()
    if address.is_stdin or address.kind == "sacrebleu" or is_hub_name:
        return given
    return str(address._replace(place=os.fspath(folder / address.place)))
