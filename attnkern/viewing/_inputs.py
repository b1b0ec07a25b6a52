"""The model that is viewed, and the ids that it reads."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel
from transformers.utils import find_adapter_config_file

from attnkern._core.errors import InputError
from attnkern._core.interventions import check_name
from attnkern._decoding.loading import DTYPES, loading, pick_device, resolve_model
from attnkern.corpus.text import decode, open_bytes

MOST_TOKENS = 131_072
_MOST_CHARACTERS = 32 * MOST_TOKENS  # more than those tokens spell, so a longer file need not be read to its end
_TRANSLATION = 256  # tokens, unless `generate` says otherwise

GivenText = str | os.PathLike[str]


class Sequences(NamedTuple):
    """Each is `[1, length]`."""

    ids: Tensor  # the decoder's, or the model's only ones
    source_ids: Tensor | None
    read: int  # how many of `ids` the model takes in. The last one that it writes is never an input.


def open_model(model: Any, tokenizer: Any, device: str | None, dtype: str | None) -> tuple[str, Any, Any]:
    """The model's name, the model and the tokenizer. Unlike the studies, this takes an encoder too."""
    if isinstance(model, str | os.PathLike):
        with loading("model", name := os.fspath(model)):
            config = (
                None if find_adapter_config_file(name) else AutoConfig.from_pretrained(name, trust_remote_code=False)
            )
        if config is not None and _is_encoder(config):
            return resolve_model(_load_encoder(name, device, dtype or "float32"), tokenizer, None, None)
    return resolve_model(model, tokenizer, device, dtype, causal=True)


def _is_encoder(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes


def _load_encoder(name: str, device: str | None, dtype: str) -> Any:
    check_name("dtype", dtype, DTYPES)
    with loading("model", name):
        options = {"dtype": getattr(torch, dtype), "output_loading_info": True, "trust_remote_code": False}
        model, report = AutoModel.from_pretrained(name, **options)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):  # it has no attention
        raise InputError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}. Give a whole model.")
    return model.to(pick_device(device))


def read(given: GivenText, what: str) -> str:
    """A string is the text itself. A path is read as one text, with its lines and their indentation."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{what} must be a string or a path, not {type(given).__name__}")
    text = given if isinstance(given, str) else "\n".join(_first_lines(Path(given))).rstrip("\n")
    if not text.strip():
        raise InputError(f"the {what} is empty." if isinstance(given, str) else f"{given} holds no text.")
    return text[:_MOST_CHARACTERS]


def _first_lines(path: Path) -> Iterator[str]:
    piped, room = path == Path("-"), _MOST_CHARACTERS
    with open_bytes(None if piped else path, name := "stdin" if piped else str(path)) as file:
        for line in decode(file, name, _MOST_CHARACTERS):
            yield line
            if (room := room - len(line) - 1) < 0:
                return


def sequences(
    model: Any, tokenizer: Any, text: str, target: str | None, generate: int | None, chat: bool, truncate: bool
) -> Sequences:
    translates, limit = model.config.is_encoder_decoder, _positions(model, tokenizer)
    if target is not None and (generate or not translates):
        raise InputError(
            "`target` is the output of an encoder-decoder, in place of the one that `generate` would make."
        )
    if (generate or (translates and target is None)) and not model.can_generate():
        raise InputError(f"a {type(model).__name__} generates no text. Leave out `generate`, or give a `target`.")
    if generate and generate >= limit:
        raise InputError(f"`generate` is {generate:,}, but the model has only {limit:,} positions.")
    if chat:
        if not tokenizer.chat_template:
            raise InputError("this tokenizer has no chat template. Leave out `chat`.")
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
    room = limit if translates else limit - (generate or 0)
    ids = _encode(tokenizer, "text", room, truncate, text=text, add_special_tokens=not chat).to(model.device)
    if target is not None:
        labels = _encode(tokenizer, "target", limit, truncate, text_target=target).to(model.device)
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
        else:  # as M2M100 and NLLB do inside their forward
            shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        return Sequences(torch.cat([shifted, labels[:, -1:]], 1), ids, shifted.shape[1])
    if not (generate or translates):
        return Sequences(ids, None, ids.shape[1])
    most = generate or min(_TRANSLATION, limit - 1)
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, do_sample=False, num_beams=1
    )
    return Sequences(written, ids if translates else None, written.shape[1] - 1)


def _positions(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MOST_TOKENS
    if positions - 2 <= tokenizer.model_max_length < positions:  # RoBERTa and its kin keep two for padding
        positions = tokenizer.model_max_length
    return min(positions, MOST_TOKENS)


def _encode(tokenizer: Any, what: str, limit: int, truncate: bool, **text: object) -> Tensor:
    ids = tokenizer(**text, truncation=True, max_length=limit + (not truncate), return_tensors="pt")["input_ids"]
    if ids.shape[1] > limit:
        raise InputError(f"the {what} has more than the {limit:,} tokens that fit. Shorten it, or pass `truncate`.")
    return ids
