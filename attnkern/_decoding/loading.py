"""Loading a Hugging Face model, with a short message for each way in which that fails."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file, logging

from attnkern._core.errors import InputError, first_line, is_disk_full, is_out_of_memory
from attnkern._core.interventions import check_name
from attnkern._core.tf32 import cudnn_as_matmul
from attnkern._decoding.adapters import base_of, unwrapped, with_adapter
from attnkern._decoding.seq2seq.languages import register_language
from attnkern._decoding.seq2seq.network import check_family
from attnkern._runs.tensor_files import as_bytes

DTYPES = ("float32", "bfloat16", "float16")
_USUAL_SOURCE_LIMIT = 512  # for a model with relative positions whose tokenizer states none


def resolve_model(
    model: Any, tokenizer: Any, device: str | torch.device | None, dtype: str | None, causal: bool = False
) -> tuple[str, Any, Any]:
    """The model's name, the model and the tokenizer. With `causal`, a decoder-only model is loaded too."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        model = load_model(name, pick_device(device), dtype or "float32", causal)
        if tokenizer is None and model.name_or_path != name and not _tokenizer_config(name):
            tokenizer = model.name_or_path  # that of the model under an adapter
    elif not hasattr(model, "config"):
        raise TypeError(f"model must be a name, a folder or a Hugging Face model, not {type(model).__name__}")
    elif device is not None or dtype is not None:
        raise InputError("a loaded model is used as it is. Call model.to() in place of giving device or dtype.")
    else:
        model = unwrapped(model)
        name = model.name_or_path
    check_in_memory(model)
    if any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in model.modules()):
        raise InputError(
            "torch.ao quantised this model, so a sentence's result would depend on the rest of its batch. "
            "Give the model as it was, or with only its weights quantised."
        )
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
        base = _base_model(name)
    with loading("model", base):
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        model, report = _loader(config, base, causal).from_pretrained(
            base, dtype=getattr(torch, dtype), output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{base} lacks {len(missing)} of its weights, such as {missing[0]}. They would be random. "
            "Give a whole model."
        )
    with loading("model", name):
        return (model if base == name else with_adapter(model, name)).to(device)


def _base_model(name: str) -> str:
    """`name` itself, unless it holds only an adapter. transformers applies one that lies beside a whole model."""
    if find_adapter_config_file(name) is None:
        return name
    base = base_of(name)
    return name if os.path.isfile(os.path.join(name, "config.json")) else base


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
    saved = _tokenizer_config(name)
    # These two fail to load if one of their two languages was added to them, so the languages are set afterwards.
    fixed_tables = str(saved.get("tokenizer_class")).startswith(("MBart50Tokenizer", "M2M100Tokenizer"))
    languages = {side: saved[side] for side in ("src_lang", "tgt_lang") if fixed_tables and saved.get(side)}
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **dict.fromkeys(languages))
        for side, code in languages.items():
            register_language(tokenizer, code)
            setattr(tokenizer, side, code)
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise InputError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return tokenizer


def _tokenizer_config(name: str) -> dict[str, Any]:
    with loading("tokenizer", name):
        return get_tokenizer_config(name)


def fingerprint(model: Any, tokenizer: Any) -> str:
    """Tells a model from the one that had the same name before it was trained further."""
    return weights_digest(model, repr(sorted(tokenizer.get_vocab().items())))


def weights_digest(model: torch.nn.Module, vocabulary: str) -> str:
    digest = hashlib.sha256(vocabulary.encode())
    for weight in (*model.parameters(), *model.buffers()):
        for part in _plain_tensors(weight):
            digest.update(as_bytes(part).cpu().numpy().data)
    return digest.hexdigest()


def _plain_tensors(x: Any) -> list[torch.Tensor]:
    """A quantised weight may hold several, such as its integers and their scales."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    return [part for name in x.__tensor_flatten__()[0] for part in _plain_tensors(getattr(x, name))]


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
