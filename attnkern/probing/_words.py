"""Which word each token belongs to, and whether that is a function word or a content word."""

import hashlib
import html
import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from attnkern._core.errors import InputError
from attnkern._decoding.seq2seq.languages import language_of
from attnkern.corpus.text import read_lines

_LISTS = Path(__file__).with_name("function_words")

# A word may hold hyphens and apostrophes, and a number its separators. Any other visible character stands alone.
_LETTERS = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\u200c\u200d]*"
_WORD = regex.compile(rf"{_LETTERS}(?:(?:[-'\u2019]|(?<=\d)[.,:](?=\d)){_LETTERS})*|\S")
_ARABIC_MARKS = regex.compile("[\u0640\u064b-\u0652\u0670]")  # the stretching line and the optional vowels


def _key(word: str) -> str:
    return _ARABIC_MARKS.sub("", unicodedata.normalize("NFKC", word).casefold().replace("\u2019", "'"))


class FunctionWords:
    def __init__(self, language: str | None, path: str | os.PathLike[str] | None = None) -> None:
        """The words in `path`, or the bundled list for `language`. With neither, words are found and not classified."""
        self._words: frozenset[str] = frozenset()
        self.digest: str | None = None
        if path is None:
            bundled = {file.stem: file for file in _LISTS.glob("*.txt")}
            if (path := bundled.get(language_of(language)) if language else None) is None:
                return
            lines = path.read_text(encoding="utf-8").splitlines()
        else:
            lines = list(read_lines(Path(path)))
        self._words = frozenset(_key(word) for line in lines if not line.startswith("#") for word in line.split())
        if not self._words:
            raise InputError(f"{path} holds no words.")
        self.digest = hashlib.sha256("\n".join(sorted(self._words)).encode()).hexdigest()
        self._words |= {html.unescape(word) for word in self._words}  # a list made for Moses has `&apos;s`

    def split(self, text: str) -> Iterator[tuple[int, str]]:
        """The end offset and the class of each word and punctuation mark."""
        for match in _WORD.finditer(text):
            end = match.start()
            for word in self._without_clitics(match[0]):
                end += len(word)
                closed = _key(word) in self._words or all(_key(part) in self._words for part in word.split("-"))
                yield end, "function" if closed or not word.lstrip("'\u2019")[:1].isalnum() else "content"

    def _without_clitics(self, word: str) -> list[str]:
        """`l'` + `eau` and `dog` + `'s`, where the list has that clitic and not the whole."""
        marks = [place for place, mark in enumerate(word) if mark in "'\u2019"]
        if marks and _key(word) not in self._words:
            if _key(word[: marks[0] + 1]) in self._words:
                return [word[: marks[0] + 1], *self._without_clitics(word[marks[0] + 1 :])]
            if _key(word[marks[-1] :]) in self._words:
                return [*self._without_clitics(word[: marks[-1]]), word[marks[-1] :]]
        return [word]


class Labels(NamedTuple):
    """One entry for each token."""

    pieces: list[str]  # the text that it adds to the translation; none for a special token
    words: list[int]  # the index of its word
    classes: list[str]


class Labeller:
    """Works from the decoded text, so that it need not know how a tokenizer marks the start of a word."""

    def __init__(self, tokenizer: Any, function_words: FunctionWords, control: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._function_words = function_words
        self._special = {*tokenizer.all_special_ids, *control} - {tokenizer.unk_token_id}
        self._names: dict[int, str | None] = {}

    def name(self, token: int) -> str:
        return self._lookup(token) or f"<id {token}>"

    def label(self, tokens: Sequence[int]) -> Labels:
        labels = Labels([], [], [])
        run: list[int] = []
        for token in tokens:
            unknown = token == self._tokenizer.unk_token_id or self._lookup(token) is None
            if not unknown and token not in self._special:
                run.append(token)
                continue
            self._add_text(run, labels)
            run = []
            labels.pieces.append("" if token in self._special else f" {self.name(token)} ")
            labels.words.append(labels.words[-1] + 1 if labels.words else 0)
            labels.classes.append("function" if token in self._special else "content")
        self._add_text(run, labels)
        return labels if self._function_words.digest else labels._replace(classes=["unclassified"] * len(tokens))

    def _lookup(self, token: int) -> str | None:
        """`None` for the spare rows that an output layer may have beyond the tokenizer's last token."""
        if token not in self._names:
            try:
                self._names[token] = self._tokenizer.convert_ids_to_tokens(token)
            except IndexError:
                self._names[token] = None
        return self._names[token]

    def _add_text(self, tokens: Sequence[int], labels: Labels) -> None:
        names = [self.name(token) for token in tokens]
        decoded = [self._tokenizer.convert_tokens_to_string(names[: count + 1]) for count in range(len(names))]
        text = decoded[-1] if decoded else ""
        words = self._function_words.split(text)
        index = labels.words[-1] if labels.words else -1
        start = word_end = 0
        label = None
        for prefix in decoded:
            # A token takes the word of its first visible character. A bare space, or half a character, takes the next.
            visible = len(text) - len(text[start:].lstrip())
            if label is None or visible >= word_end:
                index += 1
                found = next((word for word in words if word[0] > visible), None)
                word_end, label = found or (len(text) + 1, "function")
            end = len(prefix)
            while not text.startswith(prefix[:end]):  # half a character, or a space that a later token takes back
                end -= 1
            end = max(start, end)
            labels.pieces.append(text[start:end])
            labels.words.append(index)
            labels.classes.append(label)
            start = end
