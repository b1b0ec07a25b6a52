"""All that a run needs to go on, in one safetensors file that is replaced whole."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attnkern._core.errors import InputError, check_format
from attnkern._runs.runs import Json, replacing
from attnkern._runs.tensor_files import matches_checksum, with_checksum

CHECKPOINT = "checkpoint.safetensors"
FORMAT = 1

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@dataclass
class State:
    weights: dict[str, Tensor]  # the model's own
    optimiser: torch.optim.Optimizer
    step: int = 0  # steps taken
    loss: float = 0.0  # summed over the epoch so far
    epochs: list[Json] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the epoch with the lowest validation loss

    def save(self, path: Path) -> None:
        tensors = {f"best/{name}": weight for name, weight in self.best.items()}
        for name, weight in self.weights.items():
            tensors[f"weight/{name}"] = weight.detach()
            tensors |= {f"{kind}/{name}": moment for kind, moment in self.optimiser.state.get(weight, {}).items()}
        notes = {"format_version": FORMAT, "step": self.step, "loss": self.loss, "epochs": self.epochs}
        tensors = {name: x.cpu().contiguous() for name, x in tensors.items()}
        try:
            with replacing(path) as draft:
                save_file(tensors, draft, with_checksum(tensors, {"notes": json.dumps(notes)}))
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}. Free some space, and run the same command.") from error

    @torch.no_grad()
    def load(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                notes, names = json.loads(file.metadata()["notes"]), set(file.keys())
                check_format(notes["format_version"], FORMAT, path)
                if matches_checksum(file) is False:
                    raise _damaged(path)
                self.step, self.loss, self.epochs = notes["step"], notes["loss"], notes["epochs"]
                for name, weight in self.weights.items():
                    weight.copy_(file.get_tensor(f"weight/{name}"))
                    if self.epochs:
                        self.best[name] = file.get_tensor(f"best/{name}").clone()
                    if f"step/{name}" in names:
                        moments = {kind: file.get_tensor(f"{kind}/{name}") for kind in _MOMENTS}
                        self.optimiser.state[weight] = {k: x.to(weight.device, copy=True) for k, x in moments.items()}
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise _damaged(path) from error


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Delete it to train from the start.")
