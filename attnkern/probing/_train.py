"""`train_lstm`: from a parallel corpus to a folder that `probe` takes."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from attnkern._core.errors import InputError, check_choices, check_counts
from attnkern._core.tf32 import cudnn_as_matmul
from attnkern._fitting import CHECKPOINT, Recipe, TrainResult, check_seed, check_split, fit, join
from attnkern._studies.checksums import digest
from attnkern._studies.metrics import score
from attnkern._studies.runs import (
    FORMAT_VERSION,
    SUMMARY,
    Json,
    open_run,
    read_summary,
    versions,
    write_json,
    write_text,
)
from attnkern.corpus.pairs import open_pairs
from attnkern.corpus.sentences import Source
from attnkern.probing._lstm.bitext import Bitext, BitextDataset, read_bitext
from attnkern.probing._lstm.codes import moses_codes
from attnkern.probing._lstm.model import LSTMTranslator, Shape
from attnkern.probing._lstm.moses import END, Moses, Vocabulary
from attnkern.probing._lstm.saved import COMMAND, CONFIG, CURLY, WEIGHTS, check_lstm, knows_curly_apostrophes, save_lstm
from attnkern.probing._recurrent import DEFAULT_SOURCE_LIMIT, RecurrentEngine, rules_of

TRANSLATIONS = "translations.txt"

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
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    patience: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    checkpoint_steps: int = 500,
    overwrite: bool = False,
    progress: bool = True,
) -> TrainResult:
    """Train the LSTM of Moradi et al. (2019), and save it as a folder that `probe` takes as its model.

    Args:
        source: the training sentences: an input as for `probe`, or the sentences themselves.
        target: their translations, unless `source` is a table of both.
        out: the model's folder. The same run is resumed there, and a different one is refused.
        source_lang: with `target_lang`, picks the rules of Moses' tokeniser. Both are needed.
        valid_source: with `valid_target`, the pairs that decide when to stop. By default the last 5% of the training
            pairs are held out for that.
        test_source: with `test_target`, the pairs to score the model on.
        size: `"small"` or `"paper"`, which sets the shape, `epochs`, `batch_size`, `learning_rate` and `patience`.
        batch_size: pairs in a step, over all of torchrun's ranks.
        patience: stop after this many epochs without a lower validation loss.
        seed: for the weights, the batches and dropout.
        device: by default the GPU if there is one, and under torchrun the rank's own.
        precision: `"float32"`, which `"auto"` means here, or `"bfloat16"` for all but the recurrent layers.
        checkpoint_steps: steps between checkpoints. One is also written after each epoch.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Raises:
        ValueError: for a file or setting that cannot be used, and for a loss that is not finite.
    """
    check_choices(size=(size, tuple(SIZES)))
    check_counts(checkpoint_steps=checkpoint_steps)
    check_seed(seed)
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
    texts, inputs, digests, skipped = _read(given, languages, curly)
    settings = {**digests, "languages": languages, "size": size, **dataclasses.asdict(chosen), "seed": seed}
    model, examples = _build(texts, chosen, languages, curly, seed)

    folder, outputs = Path(out), [CHECKPOINT, CONFIG, WEIGHTS, TRANSLATIONS, SUMMARY]
    extra = {CURLY: curly, "token_ids": digest([texts["train"].sources, texts["train"].targets])}
    opening = open_run(
        folder, COMMAND, settings, inputs=inputs, logs=[], outputs=outputs, extra_settings=extra, overwrite=overwrite
    )
    with opening if group.is_main else contextlib.nullcontext() as run:
        group.wait()
        if (folder / SUMMARY).exists():
            if run is not None:
                check_lstm(run)
            return TrainResult(folder, read_summary(folder) if group.is_main else None)
        history = fit(
            model, examples["train"], examples["valid"], recipe, seed=seed, folder=folder, group=group,
            checkpoint_steps=checkpoint_steps, progress=progress,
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
        (folder / CHECKPOINT).unlink()
        return TrainResult(folder, summary)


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


def _build(
    texts: Mapping[str, Bitext], size: LSTMSize, languages: tuple[str, str], curly: bool, seed: int
) -> tuple[LSTMTranslator, dict[str, BitextDataset]]:
    train = texts["train"]
    source, target = (Vocabulary.of(side, _MOST_WORDS, size.least_count) for side in (train.sources, train.targets))
    examples = {split: BitextDataset(text, source, target) for split, text in texts.items()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = LSTMTranslator(size.shape, source, target, *languages, curly)
    # Otherwise the first steps saturate the tanh below the output layer to learn these shares.
    model.output.bias.detach().copy_(examples["train"].log_shares(len(target.names)))
    return model, examples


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
