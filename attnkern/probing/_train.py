"""`train_lstm`: from a parallel corpus to a folder that `probe` takes."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from attnkern._core.errors import InputError, check_choices, check_counts
from attnkern._core.tf32 import cudnn_as_matmul
from attnkern._decoding.loading import weights_digest
from attnkern._fitting import (
    CHECKPOINT,
    Recipe,
    TrainResult,
    check_seed,
    check_split,
    choose_trackers,
    fit,
    join,
    tracking,
)
from attnkern._runs.checksums import digest
from attnkern._runs.metrics import score
from attnkern._runs.runs import (
    FORMAT_VERSION,
    MANIFEST,
    SUMMARY,
    Json,
    open_run,
    read_manifest,
    read_summary,
    versions,
    write_json,
    write_text,
)
from attnkern.corpus.language_codes import language_of
from attnkern.corpus.pairs import open_pairs
from attnkern.corpus.sentences import Source
from attnkern.probing._faithful import check_strength
from attnkern.probing._lstm.bitext import Bitext, BitextDataset, read_bitext
from attnkern.probing._lstm.codes import moses_codes
from attnkern.probing._lstm.model import OBJECTIVES, LSTMTranslator, Shape
from attnkern.probing._lstm.moses import END, Moses, Vocabulary
from attnkern.probing._lstm.saved import (
    COMMAND,
    CONFIG,
    CURLY,
    WEIGHTS,
    check_lstm,
    knows_curly_apostrophes,
    load_lstm,
    save_lstm,
)
from attnkern.probing._recurrent import DEFAULT_SOURCE_LIMIT, RecurrentEngine, rules_of
from attnkern.report import for_training

TRANSLATIONS = "translations.txt"
DEFAULT_STRENGTH = 0.15  # chosen on the validation set by bench/faithful.py

_MOST_WORDS = 50_000  # a side
_LONGEST = 50  # tokens a side, in training and validation


@dataclass(frozen=True)
class LSTMSize:
    shape: Shape
    least_count: int  # a rarer word is unknown
    recipe: Recipe


_ADAM = Recipe(1, 64, 1e-3, betas=(0.9, 0.999), weight_decay=0.0, label_smoothing=0.0, clip=5.0)
SIZES = {
    "paper": LSTMSize(Shape(500, 2, 0.3), 1, dataclasses.replace(_ADAM, epochs=100, max_steps=50_000, decay=False)),
    "small": LSTMSize(
        Shape(192, 2, 0.2), 3, dataclasses.replace(_ADAM, epochs=7, learning_rate=4e-3, warmup=0.03, clip=1.0)
    ),
}


@torch.inference_mode(False)  # which also turns gradients on inside a caller's no_grad
@cudnn_as_matmul()
def train_lstm(
    source: Source,
    target: Source | None = None,
    *,
    out: str | os.PathLike[str],
    source_lang: str | None = None,
    target_lang: str | None = None,
    valid_source: Source | None = None,
    valid_target: Source | None = None,
    test_source: Source | None = None,
    test_target: Source | None = None,
    size: str = "small",
    objective: str = "none",
    strength: float | None = None,
    init: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    patience: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    checkpoint_steps: int = 500,
    log_with: str | Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train the LSTM of Moradi et al. (2019), and save it as a folder that `probe` takes as its model.

    Args:
        source: the training sentences: an input as for `probe`, or the sentences themselves.
        target: their translations, unless `source` is a table of both.
        out: the model's folder. The same run is resumed there, and a different one is refused.
        source_lang: with `target_lang`, picks the rules of Moses' tokeniser. Both are needed, unless `init` has them.
        valid_source: with `valid_target`, the pairs that decide when to stop. By default the last 5% of the training
            pairs are held out for that.
        test_source: with `test_target`, the pairs to score the model on.
        size: `"small"` or `"paper"`, which sets the shape, `epochs`, `batch_size`, `learning_rate` and `patience`.
        objective: what to add to the cross-entropy: `"none"`, the term of `faithfulness_loss` (`"faithful"`), or 0.04
            times the attention's entropy (`"entropy"`). The validation loss includes it.
        strength: multiplies the term of `"faithful"`. 1 gives the paper's weights. By default 0.15.
        init: the folder of a trained LSTM. Its shape, words and weights are the start, with a fresh optimiser.
        batch_size: pairs in a step, over all of torchrun's ranks.
        patience: stop after this many epochs without a lower validation loss.
        seed: for the weights, the batches and dropout.
        device: by default the GPU if there is one, and under torchrun the rank's own.
        precision: `"float32"`, which `"auto"` means here, or `"bfloat16"` for all but the recurrent layers.
        checkpoint_steps: steps between checkpoints. One is also written after each epoch.
        log_with: `"tensorboard"`, `"wandb"` or a list of both, to log the losses there as well.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Raises:
        ValueError: for a file or setting that cannot be used, and for a loss that is not finite.
    """
    check_choices(size=(size, tuple(SIZES)), objective=(objective, OBJECTIVES))
    check_counts(checkpoint_steps=checkpoint_steps)
    check_seed(seed)
    if strength is not None:
        check_strength(strength)
        if objective != "faithful":
            raise InputError("`strength` scales the `objective` faithful. Give that too, or leave it out.")
    trackers = choose_trackers(log_with)
    start = None if init is None else _starting_model(Path(init), Path(out), source_lang, target_lang)
    if start is not None:
        source_lang, target_lang = start.source_lang, start.target_lang
    if not source_lang or not target_lang:
        raise InputError("give `source_lang` and `target_lang`, such as de and en. Moses' tokens depend on them.")
    recipe = SIZES[size].recipe.but(
        epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, patience=patience
    )
    chosen = dataclasses.replace(SIZES[size], recipe=recipe)
    group = join(device, "float32" if precision == "auto" else precision)

    languages = moses_codes(source_lang, target_lang, None if overwrite else Path(out))
    given = {"train": (source, target), "valid": (valid_source, valid_target), "test": (test_source, test_target)}
    curly = overwrite or knows_curly_apostrophes(Path(out))
    if start is not None:  # the tokens must be those that it knows
        chosen = dataclasses.replace(chosen, shape=start.shape)
        languages, curly = (source_lang, target_lang), start.curly_apostrophes
    texts, inputs, digests, skipped = _read(given, languages, curly)
    settings = {**digests, "languages": languages, "size": size, **dataclasses.asdict(chosen), "seed": seed}
    model = _build(texts["train"], chosen, languages, curly, seed) if start is None else start
    examples = {split: BitextDataset(text, *model.vocabularies) for split, text in texts.items()}
    # Left out when not in use, so that a run which was started before they existed is still the same run.
    if objective != "none":
        settings["objective"] = model.objective = objective
    if objective == "faithful" and (overwrite or strength not in (None, 1) or not _is_at_full_strength(Path(out))):
        settings["strength"] = model.strength = DEFAULT_STRENGTH if strength is None else strength
    if init is not None:
        settings["init"], inputs["init"] = (
            weights_digest(model, repr([model.source_vocabulary, model.target_vocabulary])),
            os.fspath(init),
        )

    folder, outputs = Path(out), [CHECKPOINT, CONFIG, WEIGHTS, TRANSLATIONS, SUMMARY, *for_training.OUTPUTS]
    extra = {CURLY: curly, "token_ids": digest([texts["train"].sources, texts["train"].targets])}
    opening = open_run(
        folder, COMMAND, settings, inputs=inputs, logs=[], outputs=outputs, extra_settings=extra, overwrite=overwrite
    )
    with opening if group.is_main else contextlib.nullcontext() as run:
        group.wait()
        if (folder / SUMMARY).exists():
            if run is None:
                return TrainResult(folder, None)
            check_lstm(run)
            return _finish(folder, read_summary(folder) or {})
        with tracking(trackers if group.is_main else (), folder, settings) as log:
            history = fit(
                model, examples["train"], examples["valid"], recipe, seed=seed, folder=folder, group=group,
                checkpoint_steps=checkpoint_steps, progress=progress, log=log,
            )  # fmt: skip
        if run is None:
            return TrainResult(folder, None)
        save_lstm(model, folder)
        run.commit({}, {"steps": history[-1]["step"]}, {"device": group.device.type, "versions": versions()})
        run.seal([CONFIG, WEIGHTS])
        summary = {
            "format_version": FORMAT_VERSION,
            **{name: run.manifest[name] for name in ("command", "inputs", "settings", "environments")},
            "pairs": {split: len(text.lines) for split, text in texts.items()},
            "skipped": skipped,
            "epochs": history,
            "test": None,
        }
        if "test" in texts:
            lines = len(texts["test"].lines) + sum(skipped["test"].values())
            summary["test"] = _test(model, texts["test"], examples["test"], lines, folder)
        write_json(folder / SUMMARY, summary)
        return _finish(folder, summary)


def _finish(folder: Path, summary: Json) -> TrainResult:
    """What follows the summary. The same command does it again, since a kill may have cut it short."""
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for_training.write(folder, summary)
    return TrainResult(folder, summary)


def _is_at_full_strength(folder: Path) -> bool:
    """Whether it holds a run that states no strength. That one has the paper's weights, and resumes with them."""
    return (folder / MANIFEST).exists() and "strength" not in read_manifest(folder)["settings"]


def _read(
    given: Mapping[str, tuple[Source | None, Source | None]], languages: tuple[str, str], curly: bool
) -> tuple[dict[str, Bitext], Json, Json, Json]:
    """By split: the pairs, the inputs' names, their digests, and the counts of skipped pairs."""
    texts, names, digests, skipped = {}, {}, {}, {}
    for split, (source, target) in given.items():
        check_split(split, source, target=target)
        if source is None:
            continue
        with open_pairs(source, target, languages=languages, need_target=True) as corpus:
            assert corpus.target is not None
            longest = DEFAULT_SOURCE_LIMIT if split == "test" else _LONGEST
            texts[split], counts = read_bitext(corpus, [Moses(language, curly) for language in languages], longest)
            names[split] = {"source": corpus.source.name, "target": corpus.target.name}
            digests[split], skipped[split] = [corpus.source.digest, corpus.target.digest], dict(counts)
    if "valid" not in texts:
        texts["train"], texts["valid"] = texts["train"].hold_out()
    return texts, names, digests, skipped


def _starting_model(init: Path, out: Path, source_lang: str | None, target_lang: str | None) -> LSTMTranslator:
    if init.resolve() == out.resolve():
        raise InputError("`init` and `out` are the same folder. Choose another `out`, so that the first model is kept.")
    if not init.is_dir():
        raise InputError(f"`init` must be the folder of a trained LSTM, and {init} is no folder.")
    model = load_lstm(init)
    for side, given, stated in (("source", source_lang, model.source_lang), ("target", target_lang, model.target_lang)):
        if given and stated and language_of(given) != language_of(stated):
            raise InputError(f"the {side} language of {init} is {stated!r}, but `{side}_lang` is {given!r}.")
    return model


def _build(train: Bitext, size: LSTMSize, languages: tuple[str, str], curly: bool, seed: int) -> LSTMTranslator:
    source, target = (Vocabulary.of(side, _MOST_WORDS, size.least_count) for side in (train.sources, train.targets))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = LSTMTranslator(size.shape, source, target, *languages, curly)
    # Otherwise the first steps saturate the tanh below the output layer to learn these shares.
    model.output.bias.detach().copy_(BitextDataset(train, source, target).log_shares(len(target.names)))
    return model


def _test(model: LSTMTranslator, text: Bitext, examples: BitextDataset, lines: int, folder: Path) -> Json:
    """Writes the translations, each on the line of its source, of which there are `lines`."""
    translations, cut = [""] * len(text.lines), 0
    for batch, traces in RecurrentEngine(model, rules_of(model, None)).translations(examples.sources, 64):
        for index, trace in zip(batch, traces, strict=True):
            translations[index] = model.join([model.target_vocabulary[token] for token in trace.tokens if token != END])
            cut += trace.tokens[-1] != END
    by_line = dict(zip(text.lines, translations, strict=True))
    write_text(folder / TRANSLATIONS, "".join(by_line.get(line, "") + "\n" for line in range(1, lines + 1)))
    return {**score(translations, text.references), "decoding": "greedy", "cut": cut}
