"""Moses tokens, and their ids."""

from collections import Counter
from collections.abc import Iterable, Sequence

from attnkern._imports import require

SPECIAL = ("<pad>", "<unk>", "<s>", "</s>")
PAD, UNKNOWN, START, END = range(len(SPECIAL))


class Moses:
    """Nothing is escaped. `<` is a token of its own, so no text can spell a special token."""

    def __init__(self, language: str) -> None:
        sacremoses = require("sacremoses", "the LSTM's tokeniser")
        self._tokenizer, self._detokenizer = sacremoses.MosesTokenizer(language), sacremoses.MosesDetokenizer(language)

    def split(self, text: str) -> list[str]:
        return self._tokenizer.tokenize(text, escape=False)

    def join(self, tokens: Sequence[str]) -> str:
        return self._detokenizer.detokenize(list(tokens), unescape=False)


class Vocabulary:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._ids = {name: index for index, name in enumerate(self.names)}

    @classmethod
    def of(cls, sentences: Iterable[Sequence[str]], most: int, least_count: int) -> "Vocabulary":
        """The `most` commonest tokens that occur `least_count` times or more, after the special ones."""
        counts = Counter(token for sentence in sentences for token in sentence)
        ranked = sorted((token for token in counts if counts[token] >= least_count), key=lambda t: (-counts[t], t))
        return cls([*SPECIAL, *ranked[:most]])

    def ids(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in tokens]
