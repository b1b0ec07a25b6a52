"""What the commands' parsers have in common."""

import argparse
import json
from collections.abc import Callable
from typing import Any

SOURCE = "the sentences: a text file, a table or a named data set (see below)"
TARGET = "their translations, line for line; not needed if --source holds both sides"
TRUNCATE = "cut a sentence that is over the limit, in place of skipping it"

INPUTS = (
    "Text may be given as a file with one sentence on each line; as a .tsv, .csv or .jsonl table; as - for standard "
    "input; as hf:NAME[:CONFIG]:SPLIT for a Hugging Face data set; or as sacrebleu:NAME for a test set. Files may be "
    "gzipped. A table's columns are found by the languages, or by headers such as source and target. To name them, "
    "write FILE#COLUMN or FILE#SOURCE,TARGET."
)


def add_command(commands: Any, name: str, run: Callable[..., int], **texts: str) -> argparse.ArgumentParser:
    """An option that is not given is not passed to `run`, so that each default stands once, in the Python function."""
    parser = commands.add_parser(name, argument_default=argparse.SUPPRESS, allow_abbrev=False, **texts)
    parser.set_defaults(run=run)
    return parser


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
