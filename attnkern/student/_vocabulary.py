"""Between the teacher's token ids and the student's, which differ if the vocabulary is trimmed."""

from collections.abc import Iterable, Sequence
from typing import Any

from attnkern._core.errors import InputError


class StudentVocabulary:
    def __init__(self, teacher_ids: Sequence[int], tokenizer: Any) -> None:
        """`teacher_ids[i]` is the teacher's id for the student's token `i`."""
        self.teacher_ids = teacher_ids
        self._index = {token: index for index, token in enumerate(teacher_ids)}
        self.pad, self.end, self.unknown = (self._index[token] for token in _specials(tokenizer))

    @classmethod
    def of(cls, sentences: Iterable[Sequence[int]], tokenizer: Any) -> "StudentVocabulary":
        """The special tokens come first, so that a source and a target vocabulary agree on them."""
        used = sorted({token for sentence in sentences for token in sentence})
        return cls(list(dict.fromkeys([*_specials(tokenizer), *used])), tokenizer)

    def __len__(self) -> int:
        return len(self.teacher_ids)

    def encode(self, teacher_ids: Iterable[int]) -> list[int]:
        return [self._index.get(token, self.unknown) for token in teacher_ids]

    def decode(self, ids: Iterable[int]) -> list[int]:
        return [self.teacher_ids[index] for index in ids]


def _specials(tokenizer: Any) -> list[int]:
    found = [tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]
    if None in found:
        raise InputError("the teacher's tokenizer must have a padding, an end and an unknown token.")
    return found
