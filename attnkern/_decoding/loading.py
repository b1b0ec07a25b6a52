"""Loading a Hugging Face model, with a short message for each way in which that fails."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.utils import logging

from attnkern._core.errors import InputError, first_line, is_disk_full, is_out_of_memory
from attnkern._core.interventions import check_name
from attnkern._core.tf32 import cudnn_as_matmul
from attnkern._decoding.seq2seq.network import check_family

DTYPES = ("float32", "bfloat16", "float16")
_USUAL_SOURCE_LIMIT = 512  # for a model with relative positions whose tokenizer states none


def resolve_model(
    model: Any, tokenizer: Any, device: str | torch.device | None, dtype: str | None, causal: bool = False
) -> tuple[str, Any, Any]:
    """The model's name, the model and the tokenizer. With `causal`, a decoder-only model is loaded too."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        model = load_model(name, pick_device(device), dtype or "float32", causal)
    elif not hasattr(model, "config"):
        raise TypeError(f"model must be a name, a folder or a Hugging Face model, not {type(model).__name__}")
    elif device is not None or dtype is not None:
        raise InputError("a loaded model is used as it is. Call model.to() in place of giving device or dtype.")
    else:
        name = model.name_or_path
    check_in_memory(model)
    if tokenizer is None and not name:
        raise InputError("this model was not loaded by name, so its tokenizer must be given too.")
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer or name))
    return name or type(model).__name__, model, tokenizer


def check_in_memory(model: torch.nn.Module) -> None:
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise InputError(
            f"this model is offloaded: {absent[0]} is not in memory. Load it whole on one device, without device_map."
        )


def check_one_device(model: torch.nn.Module) -> None:
    """For a study that runs the model's parts itself, and so goes round the hooks that move tensors between them."""
    check_in_memory(model)
    if len(devices := sorted({str(weight.device) for weight in model.parameters()})) > 1:
        raise InputError(
            f"this model is spread over {' and '.join(devices)}. Load it on one device, without device_map."
        )


def source_limit(given: int | None, positions: int | None, tokenizer: Any) -> int:
    if given is None:
        stated = tokenizer.model_max_length  # an absurdly large number where there is none
        return positions or (stated if stated < 10**6 else _USUAL_SOURCE_LIMIT)
    if positions is not None and given > positions:
        raise InputError(f"`max_source_tokens` is {given}, but the model has only {positions} positions.")
    return given


def pick_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, for one device type or another
        raise InputError(f"cannot use the device {name!r}: {first_line(error)}") from error
    return device


def load_model(name: str, device: torch.device, dtype: str, causal: bool = False) -> Any:
    check_name("dtype", dtype, DTYPES)
    with loading("model", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        model, report = _loader(config, name, causal).from_pretrained(
            name, dtype=getattr(torch, dtype), output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}. They would be random. "
            "Give a whole model."
        )
    return model.to(device)


def _loader(config: Any, name: str, causal: bool) -> Any:
    if causal and not config.is_encoder_decoder:
        loader, wanted, others = AutoModelForCausalLM, "a model", ("MaskedLM", "PreTraining")
    else:
        check_family(config)
        loader, wanted, others = AutoModelForSeq2SeqLM, "an encoder-decoder", ("EncoderModel", "CausalLM")
    for saved in config.architectures or ():
        if saved.endswith(("Classification", "QuestionAnswering", *others)):
            raise InputError(f"{name} is a {saved}. attnkern needs {wanted} that generates text.")
    return loader


def load_tokenizer(name: str) -> Any:
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise InputError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return tokenizer


def fingerprint(model: Any, tokenizer: Any) -> str:
    """Tells a model from the one that had the same name before it was trained further."""
    return weights_digest(model, repr(sorted(tokenizer.get_vocab().items())))


def weights_digest(model: torch.nn.Module, vocabulary: str) -> str:
    digest = hashlib.sha256(vocabulary.encode())
    for weight in (*model.parameters(), *model.buffers()):
        digest.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and in the model's own dtype, which is the one that the run records."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.autocast(next(model.parameters()).device.type, enabled=False), cudnn_as_matmul():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def without_bars() -> Iterator[None]:
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turns whatever goes wrong in loading `name` into an `InputError`."""
    try:
        with contextlib.nullcontext() if os.isatty(2) else without_bars():
            yield
    except Exception as error:  # the hub, safetensors and sentencepiece share no base class
        if isinstance(error, InputError) or is_out_of_memory(error) or is_disk_full(error):
            raise
        raise InputError(f"cannot load the {what} {name!r}: {_why(name, error)}") from error


def _why(name: str, error: Exception) -> str:
    if os.path.isdir(name):
        return f"{first_line(error)} Give a whole folder that save_pretrained() wrote."
    if os.path.exists(name):
        return "it is a file. Give the folder that holds it."
    if os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1:
        return "there is no such folder. Check the path."
    return f"{first_line(error)} Check the name and the network, or give the folder of a saved model."
