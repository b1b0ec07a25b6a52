"""The processes that train one model: this one alone, or torchrun's ranks through Accelerate."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnkern._core.errors import InputError, check_choices
from attnkern._decoding.loading import pick_device
from attnkern._runs.ranks import rank_and_world

PRECISIONS = ("auto", "float32", "bfloat16")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    precision: str  # of the products. The weights and the optimiser stay in float32.
    rank: int = 0
    world_size: int = 1
    accelerator: Any = None

    @property
    def is_main(self) -> bool:
        """Only the main process writes files."""
        return self.rank == 0

    def share(self, rows: int) -> slice:
        """This rank's rows of a batch."""
        return slice(self.rank, rows, self.world_size)

    def prepare(self, model: nn.Module) -> nn.Module:
        """A model whose backward pass averages the gradients over the ranks."""
        return model if self.accelerator is None else self.accelerator.prepare(model)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.accelerator is None else self.accelerator.reduce(x, "sum")

    def wait(self) -> None:
        if self.accelerator is not None:
            self.accelerator.wait_for_everyone()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")


def join(device: str | torch.device | None = None, precision: str = "auto") -> ProcessGroup:
    check_choices(precision=(precision, PRECISIONS))
    chosen, (rank, world_size), accelerator = pick_device(device), rank_and_world(), None
    if world_size > 1:
        from accelerate import Accelerator

        if chosen.index is not None:
            raise InputError(f"under torchrun each rank takes its own device. Give `device` {chosen.type}, or none.")
        accelerator = Accelerator(cpu=chosen.type == "cpu", mixed_precision="no", device_placement=False)
        if accelerator.num_processes != world_size:
            raise InputError(f"WORLD_SIZE is {world_size}, but no other rank was found. Start this with torchrun.")
        chosen = chosen if chosen.type == "cpu" else accelerator.device
    if precision == "auto":
        mixed = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen) >= (8, 0)
        precision = "bfloat16" if mixed else "float32"
    return ProcessGroup(chosen, precision, rank, world_size, accelerator)
