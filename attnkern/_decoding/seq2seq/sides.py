"""Tokenising the sentences of one language, with a prefix and the model's special tokens."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError
from attnkern._decoding.tokens import common_start


def target_tokenizer(tokenizer: Any) -> Any:
    """One that knows the target's special tokens.

    A Marian tokenizer with two vocabularies takes their ids from the source's, where the target may have a word.
    """
    if not getattr(tokenizer, "separate_vocabs", False):
        return tokenizer
    table, special = tokenizer.target_encoder, tokenizer.special_tokens_map
    names = {role: special[role] for role in ("pad_token", "eos_token", "unk_token")}
    if any(name not in table for name in names.values()):
        return tokenizer
    if all(table[name] == getattr(tokenizer, f"{role}_id") for role, name in names.items()):
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(json.dumps(table))
        pieces, tidy = tokenizer.spm_files[1], tokenizer.clean_up_tokenization_spaces
        return type(tokenizer)(pieces, pieces, str(path), clean_up_tokenization_spaces=tidy, **names)


class Side:
    """Tokenises sources or targets. Text that spells a special token, such as `<pad>`, stays text.

    `vocabulary` counts the model's embeddings. It is None if the caller maps the ids to others. `forced_first` is
    the token that generation starts a target with. A legacy NLLB tokenizer puts that language token last, where the
    decoder would never read it, so it is moved.
    """

    def __init__(
        self, tokenizer: Any, keyword: str, vocabulary: int | None, prefix: str = "", forced_first: int | None = None
    ) -> None:
        tokenizer = target_tokenizer(tokenizer) if keyword == "text_target" else tokenizer
        self._tokenizer, self._keyword, self._vocabulary, self._prefix = tokenizer, keyword, vocabulary, prefix
        self._special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        self._lead = self._ids(prefix.rstrip()) if prefix.strip() else []

        bare, wrapped = self._ids("a"), self._ids("a", add_special_tokens=True)
        first = next(index for index in range(len(wrapped)) if wrapped[index : index + len(bare)] == bare)
        self._before, self._after = wrapped[:first], wrapped[first + len(bare) :]
        self.is_reordered = not self._before and forced_first is not None and self._after[1:] == [forced_first]
        if self.is_reordered:
            self._before, self._after = self._after[1:], self._after[:1]
        is_language = prefix.strip() in getattr(tokenizer, "supported_language_codes", ())
        self.prefix = range(first, first if is_language else first + len(self._lead))

    def words(self, text: str, line: int) -> list[int]:
        """The tokens of the text alone, as they come after the prefix."""
        ids = self._ids(self._prefix + text)
        if ids[: len(self._lead)] != self._lead:
            raise InputError(
                f"on line {line}, the prefix and the text merge into one token. End `prefix` with a space."
            )
        ids = ids[len(self._lead) :]
        if self._special.isdisjoint(ids):
            return ids
        space = self._prefix[len(self._prefix.rstrip()) :]
        return [piece for token in self._ids(space + text, split_special_tokens=True) for piece in self._spell(token)]

    def wrap(self, words: list[int]) -> list[int]:
        """With the prefix, and the end and language tokens."""
        ids = [*self._before, *self._lead, *words, *self._after]
        if self._vocabulary is not None and max(ids) >= self._vocabulary:
            raise InputError(f"the tokenizer gave token {max(ids)}, but the model has only {self._vocabulary}.")
        return ids

    def locate(self, ids: Sequence[int]) -> range:
        """Where the text lies in all that was made of it. A token that merges it with the prefix counts as text."""
        start = common_start([*self._before, *self._lead], ids)
        return range(start, max(start, len(ids) - len(self._after)))

    def _spell(self, token: int) -> list[int]:
        """A unigram model has the special tokens among its own pieces, so it finds them even when told not to."""
        if token not in self._special:
            return [token]
        return self._tokenizer.convert_tokens_to_ids(list(self._tokenizer.convert_ids_to_tokens(token)))

    def _ids(self, text: str, add_special_tokens: bool = False, **options: Any) -> list[int]:
        return self._tokenizer(
            **{self._keyword: text}, add_special_tokens=add_special_tokens, truncation=False, verbose=False, **options
        )["input_ids"]
