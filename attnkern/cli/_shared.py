"""What the commands' parsers have in common."""

import argparse
import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

SOURCE = "the sentences: a text file, a table or a named data set (see below)"
TARGET = "their translations, line for line; not needed if --source holds both sides"
TRUNCATE = "cut a sentence that is over the limit, in place of skipping it"

INPUTS = (
    "Text may be given as a file with one sentence on each line; as a TSV, CSV, JSON or Parquet table; as - for "
    "standard input; as hf:NAME[:CONFIG]:SPLIT for a Hugging Face data set; or as sacrebleu:NAME for a test set. Files "
    "may be compressed with gzip, bzip2, xz or zstd. A table's columns are found by the languages, or by headers such "
    "as source and target. To name them, write FILE#COLUMN or FILE#SOURCE,TARGET. The first pair is shown as it was "
    "read."
)


def add_command(commands: Any, name: str, run: Callable[..., int], **texts: str) -> argparse.ArgumentParser:
    """An option that is not given is not passed to `run`, so that each default stands once, in the Python function."""
    parser = commands.add_parser(name, argument_default=argparse.SUPPRESS, allow_abbrev=False, **texts)
    parser.set_defaults(run=_showing_first_pairs()(run))
    return parser


@contextlib.contextmanager
def _showing_first_pairs() -> Iterator[None]:
    """The reader logs the first pair of each input. A command shows that on standard error."""
    logger, handler = logging.getLogger("attnkern.corpus"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
