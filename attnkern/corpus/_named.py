"""Data that a library fetches by name and keeps in its own cache: Hugging Face data sets, and sacrebleu's test sets."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from attnkern._core.errors import InputError, first_line, is_disk_full, is_out_of_memory
from attnkern._core.imports import require
from attnkern.corpus._table import InputTable, Row
from attnkern.corpus.language_codes import Languages, language_key
from attnkern.corpus.text import read_lines

_HF_FORM = "hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT"


def data_set(place: str) -> InputTable:
    name = f"hf:{place}"
    path, *options = re.split(r":(?![^\[]*\])", place)  # not at the colon of `test[:100]`
    if not path or len(options) > 2:
        raise InputError(f"{name} names no data set. Write {_HF_FORM}.")
    config, split = [None, None, *options][-2:]
    datasets = require("datasets", name)
    with _fetching(name, f"Check the network, and the name, which is {_HF_FORM}."):
        if any(Path(path, mark).is_file() for mark in ("state.json", "dataset_dict.json")):  # from `save_to_disk`
            data = datasets.load_from_disk(path)
            if config or (split and not isinstance(data, dict)):
                raise InputError(f"{path} is a saved data set, with no {config or split!r} in it. Leave that out.")
        else:
            data = datasets.load_dataset(path, config, split=split)
        if isinstance(data, dict):
            split = next(iter(data)) if split is None and len(data) == 1 else split
            if split not in data:
                raise InputError(f"{path} has the splits {', '.join(data)}. Name one, as hf:{path}:SPLIT.")
            data = data[split]
        data = data.with_format(None).flatten()  # a saved `set_format` would hide columns, or convert them
    columns = [key for key, feature in data.features.items() if "string" in str(getattr(feature, "dtype", ""))]
    if not columns:
        raise InputError(f"{name} has no column of text. Give a data set of sentences.")
    batches = data.select_columns(columns).iter(1000)
    cells = (row for batch in batches for row in zip(*(batch[column] for column in columns), strict=True))
    return InputTable(name, columns, itertools.starmap(Row, enumerate(cells, 1)), unit="row")


def sacrebleu_set(place: str, languages: Languages) -> InputTable:
    """The source and the first reference."""
    from sacrebleu import DATASETS, SACREBLEU_DIR

    label, _, given = place.partition(":")
    if label not in DATASETS:
        close = difflib.get_close_matches(label, DATASETS, n=5, cutoff=0)
        raise InputError(f"sacrebleu has no test set {label!r}. Its nearest are {', '.join(close)}.")
    test_set = DATASETS[label]
    pairs = [pair for pair in test_set.langpairs if (pair == given if given else _translates(pair, languages))]
    if len(pairs) != 1:
        listed = ", ".join(pairs or test_set.langpairs)
        raise InputError(f"sacrebleu's {label} has the pairs {listed}. Name one, as sacrebleu:{label}:PAIR.")
    [pair] = pairs
    name = f"sacrebleu:{label}:{pair}"
    with _fetching(name, f"Check the network, and delete {Path(SACREBLEU_DIR, label)} if a download was cut short."):
        files = [Path(test_set.get_source_file(pair)), Path(test_set.get_reference_files(pair)[0])]

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(itertools.zip_longest(*map(read_lines, files)), 1):
            if None in cells:
                raise InputError(f"line {number} is in only one of {files[0]} and {files[1]}. Delete both, and retry.")
            yield Row(number, cells)

    source, _, target = pair.partition("-")
    return InputTable(name, [f"source.{source}", f"reference.{target}"], rows())


def _translates(pair: str, languages: Languages) -> bool:
    sides = zip(pair.split("-", 1), languages, strict=False)
    return all(wanted is None or language_key(code) == language_key(wanted) for code, wanted in sides)


@contextlib.contextmanager
def _fetching(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # sacrebleu's answer to a wrong checksum, which it has logged
        raise InputError(f"cannot load {name}. {remedy}") from error
    except Exception as error:  # the hub, Arrow and urllib share no base class
        if isinstance(error, InputError) or is_disk_full(error) or is_out_of_memory(error):
            raise
        raise InputError(f"cannot load {name}: {first_line(error)} {remedy}") from error
