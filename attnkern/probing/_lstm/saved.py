"""A trained LSTM as a folder: `lstm.json` and `model.safetensors`."""

import dataclasses
import json
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from attnkern._core.errors import InputError, check_format
from attnkern._runs.runs import MANIFEST, Run, read_manifest, write_bytes, write_json
from attnkern._runs.tensor_files import check_tensors, with_checksum
from attnkern.probing._lstm.model import LSTMTranslator, Shape
from attnkern.probing._lstm.moses import SPECIAL, Vocabulary

CONFIG = "lstm.json"
WEIGHTS = "model.safetensors"
CURLY = "curly_apostrophes"  # whether those are tokenised as straight ones are. In the first release they were not.
COMMAND = "train --arch lstm"
_FORMAT = 1
_AGAIN = "Copy it afresh, or train it again with `overwrite`."


def holds_lstm(folder: Path) -> bool:
    """Also true while it is being trained."""
    try:
        return (folder / CONFIG).exists() or json.loads((folder / MANIFEST).read_bytes())["command"] == COMMAND
    except (OSError, ValueError, LookupError, TypeError):
        return False


def knows_curly_apostrophes(folder: Path) -> bool:
    """A run that is resumed must keep the tokens that its checkpoint was trained on."""
    return not (folder / MANIFEST).exists() or read_manifest(folder).get("extra_settings", {}).get(CURLY, False)


def check_lstm(run: Run) -> None:
    """Refuse a finished LSTM whose files are not as they were written."""
    run.check_outputs([CONFIG, WEIGHTS], _AGAIN)
    check_tensors(run.folder / WEIGHTS, _AGAIN)  # an older run sealed nothing


def save_lstm(model: LSTMTranslator, folder: Path) -> None:
    weights = {name: x.cpu() for name, x in model.state_dict().items()}
    write_bytes(folder / WEIGHTS, safetensors.torch.save(weights, with_checksum(weights, {})))
    config = {
        "format_version": _FORMAT,
        "shape": dataclasses.asdict(model.shape),
        "source_lang": model.source_lang,
        "target_lang": model.target_lang,
        CURLY: model.curly_apostrophes,
        "source_vocabulary": model.source_vocabulary,
        "target_vocabulary": model.target_vocabulary,
    }
    write_json(folder / CONFIG, config)


def load_lstm(path: str | os.PathLike[str]) -> LSTMTranslator:
    """The `Translator` that `train_lstm` left in a folder, on the CPU and in eval mode."""
    folder = Path(path)
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} holds no finished LSTM. Run its `attnkern train` command again to finish it.")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        check_format(config["format_version"], _FORMAT, folder)
        source, target = (Vocabulary(config[f"{side}_vocabulary"]) for side in ("source", "target"))
        if any(tuple(side.names[: len(SPECIAL)]) != SPECIAL for side in (source, target)):
            raise ValueError("a vocabulary does not start with the special tokens")
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers do not move
            model = LSTMTranslator(
                Shape(**config["shape"]),
                source,
                target,
                config["source_lang"],
                config["target_lang"],
                config.get(CURLY, False),
            )
        check_tensors(folder / WEIGHTS, _AGAIN)
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise InputError(
            f"the LSTM in {folder} is damaged: {CONFIG} and {WEIGHTS} do not make a model. {_AGAIN}"
        ) from error
    return model.eval()
