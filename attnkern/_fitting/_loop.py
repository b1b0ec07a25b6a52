"""Steps, validation, early stopping and checkpoints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from attnkern._core.errors import InputError
from attnkern._decoding.transfer import upload
from attnkern._fitting._batches import Dataset, Recipe, by_length, epoch_batches
from attnkern._fitting._checkpoint import CHECKPOINT, State
from attnkern._fitting._distributed import ProcessGroup
from attnkern._fitting._dropout import Draws, Dropout, draws
from attnkern._fitting._loss import summed_loss
from attnkern._fitting._trackers import Log
from attnkern._runs.runs import Json


def fit(
    model: nn.Module,
    train: Dataset,
    valid: Dataset,
    recipe: Recipe,
    *,
    seed: int,
    folder: Path,
    group: ProcessGroup,
    checkpoint_steps: int = 500,
    progress: bool = True,
    on_start: Callable[[], object] = lambda: None,
    log: Log = lambda values, step: None,
) -> list[Json]:
    """Train `model` in place, from the checkpoint in `folder` if there is one, and leave it with its best weights.

    `model(**batch)` returns a `Prediction`, and takes all its randomness from `Dropout` modules. Every rank calls this,
    with the same initial weights. The result has each epoch's `step`, `train_loss` and `valid_loss`, for a token.
    `on_start` is called once the checkpoint has been accepted. `log` is given those losses, and each step's own.
    """
    model.to(group.device)
    weights: dict[str, Tensor] = {name: x for name, x in model.named_parameters() if x.requires_grad}
    optimiser = torch.optim.AdamW(weights.values(), betas=recipe.betas, weight_decay=recipe.weight_decay, fused=True)
    state, path = State(weights, optimiser), folder / CHECKPOINT
    if path.exists():
        state.load(path)
    on_start()
    trainer = _Trainer(_Scorer(model), state, recipe, group, seed, path)
    shared = group.prepare(trainer.scorer)
    each, steps = recipe.steps(len(train.lengths))
    label = "Resuming" if state.step else "Training"
    with tqdm(
        desc=label, total=steps, initial=state.step, unit="step", disable=not (progress and group.is_main)
    ) as bar:
        while state.step < steps and _epochs_since_best(state.epochs) < recipe.patience:
            epoch, done = divmod(state.step, each)
            batches = epoch_batches(train.lengths, recipe.batch_size, seed, epoch)[: steps - epoch * each]
            model.train()
            for count, batch in enumerate(batches[done:], done + 1):
                measured = trainer.step(shared, train, batch, recipe.rate(state.step, steps))
                log(measured, state.step)
                bar.update()
                if group.is_main and state.step % checkpoint_steps == 0 and count < len(batches):
                    state.save(path)
            trainer.end_epoch(sum(_tokens(train, batch) for batch in batches), valid)
            log({name: state.epochs[-1][name] for name in ("train_loss", "valid_loss")}, state.step)
            bar.set_postfix(epoch=epoch + 1, valid_loss=f"{state.epochs[-1]['valid_loss']:.3f}")
            if group.is_main:
                state.save(path)
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(state.best[name])
    model.eval()
    return state.epochs


class _Scorer(nn.Module):
    """With the loss inside `forward`, DistributedDataParallel sees the output layer being used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._dropouts = [module for module in model.modules() if isinstance(module, Dropout)]

    def forward(self, batch: dict[str, Any], smoothing: float, masks: Draws | None) -> Tensor:
        for module in self._dropouts:
            module.draws = masks
        try:
            return summed_loss(self.model(**batch), smoothing)
        finally:
            for module in self._dropouts:
                module.draws = None


@dataclass(frozen=True)
class _Trainer:
    scorer: _Scorer
    state: State
    recipe: Recipe
    group: ProcessGroup
    seed: int
    checkpoint: Path

    def step(self, shared: nn.Module, examples: Dataset, batch: Sequence[int], rate: float) -> dict[str, float]:
        state, group = self.state, self.group
        idle = group.rank >= len(batch)  # it must still take part in the backward pass
        local = slice(1) if idle else group.share(len(batch))
        inputs = self._inputs(examples, batch, local)
        masks = draws(self.seed, state.step, group.device, len(batch), local)
        with group.autocast():
            loss = shared(inputs, self.recipe.label_smoothing, masks) * (not idle)
        (loss * (group.world_size / _tokens(examples, batch))).backward()
        norm = nn.utils.clip_grad_norm_(state.weights.values(), self.recipe.clip)
        total, size = torch.stack([group.sum(loss.detach()), norm]).tolist()
        self._check(total, f"the loss of step {state.step + 1:,}")
        self._check(size, f"the gradient of step {state.step + 1:,}")
        state.optimiser.param_groups[0]["lr"] = rate
        state.optimiser.step()
        state.optimiser.zero_grad()
        state.step += 1
        state.loss += total
        return {"loss": total / _tokens(examples, batch), "gradient_norm": size, "learning_rate": rate}

    @torch.no_grad()
    def end_epoch(self, tokens: int, valid: Dataset) -> None:
        state, group, everything = self.state, self.group, range(len(valid.lengths))
        self.scorer.eval()
        total = torch.zeros((), device=group.device)
        batches = by_length(everything, valid.lengths, self.recipe.batch_size)
        for batch in batches[group.share(len(batches))]:
            with group.autocast():
                total += self.scorer(self._inputs(valid, batch, slice(None)), 0.0, None)
        loss = group.sum(total).item() / _tokens(valid, everything)
        self._check(loss, f"the validation loss after step {state.step:,}")
        state.epochs.append({"step": state.step, "train_loss": state.loss / tokens, "valid_loss": loss})
        state.loss = 0.0
        if not _epochs_since_best(state.epochs):
            state.best = {name: weight.detach().to("cpu", copy=True) for name, weight in state.weights.items()}

    def _inputs(self, examples: Dataset, batch: Sequence[int], rows: slice) -> dict[str, Any]:
        local = {name: x[rows] for name, x in examples.batch(batch).items()}
        return {name: upload(x, self.group.device) if isinstance(x, Tensor) else x for name, x in local.items()}

    def _check(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            kept = f" The last good checkpoint is {self.checkpoint}." if self.checkpoint.exists() else ""
            raise InputError(f"{what} is not finite, so training stopped.{kept} Try a lower `learning_rate`.")


def _tokens(examples: Dataset, batch: Sequence[int]) -> int:
    return sum(examples.lengths[index][0] for index in batch)


def _epochs_since_best(epochs: Sequence[Json]) -> int:
    losses = [epoch["valid_loss"] for epoch in epochs]
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0
