"""`train`: from a user's files and options to a job."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from attnkern._core.errors import InputError, check_counts
from attnkern._core.selection import Selection
from attnkern._decoding.loading import resolve_model
from attnkern._decoding.teacher import Teacher
from attnkern._fitting import KEYWORDS, TrainResult, check_seed, check_split, choose_trackers, join
from attnkern._runs.methods import BASELINE, DRAWN
from attnkern._runs.runs import Json
from attnkern.corpus.pairs import PAPER, Filters, open_pairs
from attnkern.corpus.sentences import Source
from attnkern.student._job import StudentJob
from attnkern.student._maps import Guided, check_alike, open_store
from attnkern.student._options import Guidance, choose_size
from attnkern.student._splits import read_split
from attnkern.student._testing import Test

PathLike = str | os.PathLike[str]


@torch.inference_mode(False)  # which also turns gradients on inside a caller's no_grad
def train(
    teacher: PathLike | torch.nn.Module,
    source: Source,
    target: Source | None = None,
    *,
    out: PathLike,
    maps: PathLike | None = None,
    valid_source: Source | None = None,
    valid_target: Source | None = None,
    valid_maps: PathLike | None = None,
    test_source: Source | None = None,
    test_target: Source | None = None,
    test_maps: PathLike | None = None,
    tokenizer: Any = None,
    prefix: str | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    paper_filters: bool = False,
    truncate: bool = False,
    method: str | None = None,
    op: str = "multiply",
    site: str = "encoder",
    rows: str = "source",
    heads: Selection = None,
    layers: Selection = None,
    on: str = "scores",
    normalise: str = "minmax",
    size: str = "tiny",
    shape: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    patience: int | None = None,
    seed: int = 0,
    beams: int = 1,
    baseline: PathLike | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    checkpoint_steps: int = 500,
    log_with: str | Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train a Marian student from scratch, on the teacher's tokens and with its maps composed into attention.

    Args:
        teacher: the model that made the maps: a name on the Hugging Face hub, a folder, or a loaded model.
        source: the training sentences, as in `attribute`.
        target: their translations, unless `source` is a table of both.
        out: the student's folder. The same run is resumed there, and a different one is refused.
        maps: the store that `attribute` made for those pairs. Lines that it skipped are skipped here.
        valid_source: with `valid_target` and `valid_maps`, the pairs that decide when to stop. By default the last
            5% of the training pairs are held out for that.
        test_source: with `test_target` and `test_maps`, the pairs to score the student on.
        tokenizer: the teacher's, if it cannot be loaded by the teacher's name.
        prefix: with `source_lang` and `target_lang`, as given to `attribute`. By default those that `maps` records.
        paper_filters: drop the training and validation pairs that `attribute` drops under this name.
        truncate: cut a sentence that is over the teacher's limit, in place of skipping it. A store that was made so
            turns this on.
        method: one in the stores; `"none"` for the baseline; or a control: `"diagonal"`, `"random"` or `"generated"`.
            By default the only one in `maps`, or the baseline if there is no store.
        op: with `site`, `rows` and `on`, as in `attnkern.inject`.
        heads: `"all"`, `"even"`, `"odd"`, `"0,2-3"`, indices or a slice. `layers` likewise.
        normalise: each row of a map: `"minmax"`, `"sum"` (of absolute values) or `"none"`.
        size: `"tiny"` or `"paper"`, which sets the shape, `epochs`, `batch_size`, `learning_rate` and `patience`.
        shape: changes to `layers`, `width`, `heads`, `feed_forward`, `dropout`, `init_std` or `trim_vocabulary`.
        batch_size: pairs in a step, over all of torchrun's ranks.
        patience: stop after this many epochs without a lower validation loss.
        seed: for the weights, the batches, dropout and the `random` control.
        beams: for the test. 1 is greedy decoding.
        baseline: another student's folder, for a paired bootstrap against it.
        device: by default the GPU if there is one, and under torchrun the rank's own.
        precision: `"float32"` or `"bfloat16"` (mixed). `"auto"` is mixed on a GPU that has bfloat16.
        checkpoint_steps: steps between checkpoints. One is also written after each epoch.
        log_with: `"tensorboard"`, `"wandb"` or a list of both, to log the losses there as well.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Raises:
        ValueError: for a file, store or setting that cannot be used, and for a loss that is not finite.
    """
    chosen, recipe = choose_size(
        size, shape, epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, patience=patience
    )
    check_seed(seed)
    trackers = choose_trackers(log_with)
    check_counts(beams=beams, checkpoint_steps=checkpoint_steps)
    given = {
        "train": (source, target, maps),
        "valid": (valid_source, valid_target, valid_maps),
        "test": (test_source, test_target, test_maps),
    }
    stores = {split: open_store(folder, method) for split, (*_, folder) in given.items() if folder is not None}
    method = method or (next(iter(stores.values())).method if stores else BASELINE)
    _check_splits(given, method, baseline)
    if method not in (BASELINE, *DRAWN):
        check_alike(list(stores.values()))
    guidance = Guidance(method, op, site, rows, heads, layers, on, normalise)
    guidance.injection(chosen)
    group = join(device, precision)

    recorded = stores["train"].summary["settings"] if "train" in stores else {}
    languages = source_lang or recorded.get("source_lang", "en"), target_lang or recorded.get("target_lang")
    name, model, tokenizer = resolve_model(
        teacher, tokenizer, "cpu" if isinstance(teacher, str | os.PathLike) else None, None
    )
    prefix = recorded.get("prefix") if prefix is None else prefix
    cutting: Json = (
        {"truncate": True, "max_length": recorded.get("max_length")} if truncate or recorded.get("truncate") else {}
    )
    loaded = Teacher(model, tokenizer, prefix=prefix, source_lang=languages[0], target_lang=languages[1], **cutting)
    parts = {}
    for split, (sentences, translations, _) in given.items():
        if sentences is not None:
            with open_pairs(sentences, translations, languages=languages, need_target=True) as corpus:
                pairs = read_split(corpus, loaded, PAPER if paper_filters and split != "test" else Filters())
            parts[split] = Guided.match(pairs, method, stores.get(split), loaded.settings)
    if "valid" not in parts:
        parts["train"], parts["valid"] = parts["train"].hold_out()
    test = Test(parts["test"], beams) if "test" in parts else None
    job = StudentJob(name, loaded, parts["train"], parts["valid"], test, guidance, chosen, recipe, seed)
    return job.run(
        Path(out), group, baseline=None if baseline is None else Path(baseline), overwrite=overwrite,
        checkpoint_steps=checkpoint_steps, progress=progress, trackers=trackers,
    )  # fmt: skip


def _check_splits(given: Mapping[str, tuple[Any, Any, Any]], method: str, baseline: PathLike | None) -> None:
    for split, (source, target, maps) in given.items():
        start = KEYWORDS[split]
        check_split(split, source, target=target, maps=maps)
        if source is not None and maps is None and method not in (BASELINE, *DRAWN):
            raise InputError(
                f"method {method} needs `{start}maps`: the store that `attnkern attribute` made for `{start}source`."
            )
    if baseline is not None and given["test"][0] is None:
        raise InputError("`baseline` compares test translations, so it needs `test_source`.")
