"""A trained student, with what it needs to go from text to text."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from attnkern._core.errors import InputError, check_counts, check_format
from attnkern._decoding.loading import load_tokenizer, loading, pick_device, without_bars
from attnkern._decoding.packing import batches
from attnkern._decoding.seq2seq.sides import Side, target_tokenizer
from attnkern._decoding.transfer import upload
from attnkern._runs.map_rows import normalise
from attnkern._runs.runs import Json, replacing, write_text
from attnkern._runs.tensor_files import check_tensors, with_checksum
from attnkern.corpus.text import clean
from attnkern.hf import load
from attnkern.student._marian import encoder_inputs
from attnkern.student._vocabulary import StudentVocabulary

RECORD = "student.json"  # written last, so it marks a whole model
FORMAT = 1
WEIGHTS = "model.safetensors"
MODEL_FILES = ("config.json", "generation_config.json", WEIGHTS)

_TOKENIZER = "teacher_tokenizer"  # a folder of its own, since a trimmed student would misread its ids
_SENTENCES = 128  # decoded at a time, beams counted


class Student:
    """Made by `open_student`. `model` is the Hugging Face model."""

    def __init__(self, model: Any, tokenizer: Any, record: Json) -> None:
        self.model, self._tokenizer, self._record = model, tokenizer, record
        sources = record["source_ids"] or range(model.config.vocab_size)
        targets = record["target_ids"] or range(model.config.decoder_vocab_size)
        self._speller = target_tokenizer(tokenizer)
        if targets[model.config.pad_token_id] != self._speller.pad_token_id:
            self._speller = tokenizer  # the first release gave the target the source's special tokens
        self._source, self._target = StudentVocabulary(sources, tokenizer), StudentVocabulary(targets, self._speller)

    def translate(self, sentences: Sequence[str], maps: Sequence[Tensor] | None = None, *, beams: int = 1) -> list[str]:
        """`maps` has a `[target, source]` map for each sentence, as a store holds it: not normalised."""
        if isinstance(sentences, str):
            raise TypeError("sentences must be a list of strings, not one string")
        check_counts(beams=beams)
        side, sources = Side(self._tokenizer, "text", None, self._record["prefix"]), []
        for number, sentence in enumerate(sentences, 1):
            ids = side.wrap(side.words(clean(sentence), number))
            sources.append([token for column, token in enumerate(ids) if column not in side.prefix])
        return self._translate(sources, maps, beams)[0]

    @torch.no_grad()
    def _translate(
        self, sources: Sequence[list[int]], maps: Sequence[Tensor] | None, beams: int, progress: bool = False
    ) -> tuple[list[str], int]:
        """From the teacher's ids: the translations, and how many of them reached the length cap."""
        self._check(sources, maps)
        found, cut, rows = [""] * len(sources), 0, max(1, _SENTENCES // beams)
        with tqdm(desc="Translating", total=len(sources), unit="sentence", disable=not progress) as bar:
            for group in batches([len(source) for source in sources], rows, 64 * rows):
                ids = [torch.tensor(self._source.encode(sources[index])) for index in group]
                how = self._record["normalise"]
                guides = None if maps is None else [normalise(torch.as_tensor(maps[i]).float(), how) for i in group]
                inputs = encoder_inputs(ids, guides, self._source.pad)
                for index, tokens in zip(group, self._generate(inputs, beams), strict=True):
                    cut += self._target.end not in tokens
                    found[index] = self._text(tokens)
                bar.update(len(group))
        return found, cut

    def _text(self, tokens: Sequence[int]) -> str:
        """M2M100's tokenizer counts its language tokens as special only if its files list them."""
        languages = getattr(self._tokenizer, "id_to_lang_token", ())
        ids = [token for token in self._target.decode(tokens) if token not in languages]
        return " ".join(self._speller.decode(ids, skip_special_tokens=True).split())

    def _generate(self, inputs: dict[str, Tensor], beams: int) -> list[list[int]]:
        """The beam search of transformers 5.17 takes the source vocabulary's size for the target's."""
        config, inputs = self.model.config, {name: upload(x, self.model.device) for name, x in inputs.items()}
        config.vocab_size = len(self._target)
        try:
            return self.model.generate(**inputs, num_beams=beams).tolist()
        finally:
            config.vocab_size = len(self._source)

    def _check(self, sources: Sequence[list[int]], maps: Sequence[Tensor] | None) -> None:
        if (maps is None) != (self._record["normalise"] is None):
            raise InputError(f"this student was trained {'with maps: give one' if maps is None else 'without maps'}.")
        if maps is not None and len(maps) != len(sources):
            raise InputError(f"there are {len(maps):,} maps for {len(sources):,} sentences.")
        for index, source in enumerate(sources):
            if len(source) > (limit := self.model.config.max_position_embeddings):
                raise InputError(f"sentence {index + 1} has {len(source):,} tokens, and the student takes {limit:,}.")
            if maps is not None and tuple(maps[index].shape[1:]) != (len(source),):
                raise InputError(
                    f"the map of sentence {index + 1} is {list(maps[index].shape)}, but needs a column for each of "
                    f"its {len(source)} tokens. Maps are [target, source], without the prefix."
                )


def student_files(folder: Path) -> list[str]:
    """What `save_student` writes, or wrote, in `folder`."""
    tokenizer = [path.name for path in (folder / _TOKENIZER).glob("*")]
    return [RECORD, *MODEL_FILES, *tokenizer, *(f"{_TOKENIZER}/{name}" for name in tokenizer)]


def save_student(
    folder: Path,
    model: Any,
    tokenizer: Any,
    prefix: str,
    how: str | None,
    renumbered: Sequence[StudentVocabulary] | None,
) -> None:
    """`renumbered` has the two vocabularies if their ids are not the teacher's."""
    source, target = [list(side.teacher_ids) for side in renumbered] if renumbered else (None, None)
    with without_bars():
        model.save_pretrained(folder)
    weights = {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()}  # not views of the file
    with replacing(folder / WEIGHTS) as draft:
        save_file(weights, draft, with_checksum(weights, {"format": "pt"}))
    tokenizer.save_pretrained(folder / _TOKENIZER)
    if not renumbered:
        shutil.copytree(folder / _TOKENIZER, folder, dirs_exist_ok=True)
    record = {"format_version": FORMAT, "prefix": prefix, "normalise": how, "source_ids": source, "target_ids": target}
    write_text(folder / RECORD, json.dumps(record) + "\n")


def open_student(folder: str | os.PathLike[str], device: str | torch.device | None = None) -> Student:
    """The student that `train` left in `folder`.

    Raises:
        ValueError: if the folder holds no finished student, or a damaged or newer one.
    """
    folder = Path(folder)
    try:
        record = json.loads((folder / RECORD).read_bytes())
        check_format(record["format_version"], FORMAT, folder)
        record = {name: record[name] for name in ("prefix", "normalise", "source_ids", "target_ids")}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no finished student. Give the folder that `attnkern train` wrote.") from None
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged. Train the student again with `overwrite`.") from None
    if (folder / WEIGHTS).exists():
        check_tensors(folder / WEIGHTS, "Restore it, or train the student again with `overwrite`.")
    tokenizer = load_tokenizer(os.fspath(folder / _TOKENIZER))
    with without_bars(), loading("student", os.fspath(folder)):
        model = load(folder)
    return Student(model.to(pick_device(device)), tokenizer, record)
