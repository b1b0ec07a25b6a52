"""Moses tokens, and their ids."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from attnkern._core.imports import require
from attnkern.probing._lstm.spacing import CURLY, stand_ins

SPECIAL = ("<pad>", "<unk>", "<s>", "</s>")
PAD, UNKNOWN, START, END = range(len(SPECIAL))

_APOSTROPHE = re.compile(f"['{CURLY}]")
_INSIDE_WORD = re.compile(rf"(?<=\w){CURLY}(?=\w)")
_OTHER_APOSTROPHE = str.maketrans(f"'{CURLY}", f"{CURLY}'")


class Moses:
    """Nothing is escaped. `<` is a token of its own, so no text can spell a special token."""

    def __init__(self, language: str, curly_apostrophes: bool = True) -> None:
        """With `curly_apostrophes`, one inside a word is split as a straight one is. It keeps its shape."""
        self._language, self._curly_apostrophes = language, curly_apostrophes
        sacremoses = require("sacremoses", "the LSTM's tokeniser")
        self._tokenizer, self._detokenizer = sacremoses.MosesTokenizer(language), sacremoses.MosesDetokenizer(language)

    def split(self, text: str) -> list[str]:
        straightened = _INSIDE_WORD.sub("'", text) if self._curly_apostrophes else text
        tokens = self._tokenizer.tokenize(straightened, escape=False)
        if straightened == text:
            return tokens
        marks = iter(_APOSTROPHE.findall(text))
        return [_APOSTROPHE.sub(lambda _: next(marks), token) for token in tokens]

    def join(self, tokens: Sequence[str]) -> str:
        """Moses decides the spaces, from a plain copy of the tokens."""
        plain = list(stand_ins(tokens, self._language))
        rest = self._detokenizer.detokenize([token for token in plain if token], unescape=False)
        if plain == list(tokens):
            return rest
        pieces, glued = [], False
        for token, stand_in in zip(tokens, plain, strict=True):
            gap, _, rest = rest.partition(stand_in) if stand_in else ("", "", rest)
            pieces.append(token if glued else gap + token)
            glued = not stand_in
        return "".join(pieces)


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
        """A word that was only seen with the other shape of apostrophe is still known."""
        ids = self._ids
        return [ids[x] if x in ids else ids.get(x.translate(_OTHER_APOSTROPHE), UNKNOWN) for x in tokens]
