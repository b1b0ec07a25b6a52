"""`attnkern view`. Its options are the keywords of `attnkern.viewing.view`, which holds their defaults."""

import argparse
import re
from pathlib import Path
from typing import Any

from attnkern.cli import _shared


def add(commands: Any) -> None:
    parser = _shared.add_command(
        commands,
        "view",
        run,
        help="write a page that shows a model's attention on a text of any length",
        description="Run a model on one text, and write one page that shows where each token looks in every head.",
    )
    option = parser.add_argument_group("what to show").add_argument
    option("text", metavar="FILE", type=Path, help="a text file, which may be compressed, or - for standard input")
    option(
        "--model", metavar="M", required=True, help="the hub name or folder of a decoder, encoder or encoder-decoder"
    )
    option("--tokenizer", metavar="T", help="a hub name or folder (default: the model's)")
    option("--target", metavar="FILE", type=Path, help="an encoder-decoder's output (default: its own)")
    option("--generate", metavar="N", type=int, help="let the model write up to N tokens, and show those too")
    option("--chat", action="store_true", help="make the text a user's message in the tokenizer's chat template")
    option("--truncate", action="store_true", help="cut a text that is too long for the model, in place of refusing it")
    option("--knockout", metavar="TEXT", help="add a run in which no other token attends to this part of the text")

    option = parser.add_argument_group("what the page holds").add_argument
    option("--layers", metavar="LIST", help="all (default), last, even, odd, or indices such as 0,2-4")
    option("--heads", metavar="LIST", type=_heads, help="heads to keep if not all fit, as LAYER.HEAD: such as 9.6,10.0")
    option("--top-k", metavar="K", type=int, help="keys for each token, up to 32 (default: 8)")
    option("--by", choices=["sentence", "line", "word"], help="the rows and columns of the map (default: sentence)")
    option("--max-megabytes", metavar="N", type=float, help="the page's largest size, up to 500 (default: 30)")

    option = parser.add_argument_group("how to run").add_argument
    option("--out", metavar="FILE", help="the page, which replaces any earlier one (default: attention.html)")
    option("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    option("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32")


def _heads(text: str) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,9})\.(\d{1,9})\s*", part)):
            raise argparse.ArgumentTypeError(f"{part!r} is not LAYER.HEAD, such as 9.6")
        found.setdefault(int(match[1]), []).append(int(match[2]))
    return found


def run(out: str = "attention.html", **options: Any) -> int:
    from attnkern.viewing import view

    page = view(out=out, **options)
    if page.omitted:
        print(f"{page.omitted:,} heads did not fit in full. Choose with --heads, or raise --max-megabytes.")
    print(f"Page: {page.path}")
    return 0
