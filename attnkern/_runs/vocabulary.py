"""The tokens that a store's ids stand for, kept beside its maps so that reading them needs no tokenizer."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attnkern._core.errors import InputError
from attnkern._runs.runs import FORMAT_VERSION, Json, write_text

VOCABULARY = "vocabulary.json"


def vocabularies(tokenizer: Any) -> tuple[dict[str, int], dict[str, int]]:
    """The second is empty, unless this is a Marian tokenizer with another for the target."""
    return tokenizer.get_vocab(), getattr(tokenizer, "target_encoder", {})


def tables_digest(tables: Sequence[dict[str, int]]) -> str:
    return hashlib.sha256(repr([sorted(one.items()) for one in tables]).encode()).hexdigest()


def vocabulary_digest(tokenizer: Any) -> str:
    return tables_digest(vocabularies(tokenizer))


def save_vocabulary(folder: Path, tokenizer: Any) -> None:
    source, target = vocabularies(tokenizer)
    content = {"format_version": FORMAT_VERSION, "source": source, "target": target}
    write_text(folder / VOCABULARY, json.dumps(content, ensure_ascii=False, sort_keys=True) + "\n")


class StoredVocabulary(NamedTuple):
    """Says where it is. It is read when a token is first asked for."""

    folder: Path
    digest: str
    tokenizer: str  # its name

    @classmethod
    def of(cls, folder: Path, summary: Json) -> "StoredVocabulary":
        return cls(folder, summary["settings"]["tokenizer"], summary["inputs"]["tokenizer"])

    def tokens(self, side: str, ids: Iterable[int]) -> list[str]:
        """`side` is `source` or `target`. An output layer may have spare rows, whose ids have no token."""
        names = _read(self)[side]
        return [names.get(one, f"<id {one}>") for one in ids]


@functools.lru_cache(maxsize=4)
def _read(stored: StoredVocabulary) -> dict[str, dict[int, str]]:
    path, tables = stored.folder / VOCABULARY, None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if path.exists():
            content = json.loads(path.read_bytes())
            found = content["source"], content["target"]
        else:  # a store of the first release
            from transformers import AutoTokenizer

            found = vocabularies(AutoTokenizer.from_pretrained(stored.tokenizer, local_files_only=True))
        tables = found if tables_digest(found) == stored.digest else None
    if tables is None:
        fault = "is damaged" if path.exists() else f"is missing, and its tokenizer, {stored.tokenizer}, is not at hand"
        raise InputError(f"{path} {fault}. The same `attnkern attribute` command writes it, and computes no map again.")
    source, target = ({one: token for token, one in table.items()} for table in tables)
    return {"source": source, "target": target or source}
