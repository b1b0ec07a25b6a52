"""`attnkern probe`. Its options are the keywords of `attnkern.probing.probe`, which holds their defaults."""

import re
from typing import Any

from attnkern.cli import _shared


def add(commands: Any) -> None:
    parser = _shared.add_command(
        commands,
        "probe",
        run,
        help="see which tokens of a model's translations survive each counterfactual",
        description="Translate greedily, swap the attention to the source for a counterfactual at each step, and "
        "count the tokens that still win. With no options: t5-small, English to German, on a bundled sample.",
        epilog=_shared.INPUTS,
    )

    option = parser.add_argument_group("what to translate").add_argument
    models = "the hub name or folder of a decoder-only, Marian, T5, BART, mBART, M2M100 or NLLB model"
    option("--model", metavar="M", help=f"{models}, or a folder from attnkern train --arch lstm")
    option("--tokenizer", metavar="T", help="a hub name or folder (default: the model's)")
    option("--source", metavar="FILE", help=_shared.SOURCE)
    option("--reference", metavar="FILE", help="translations to force; it may be the same table as --source")
    option("--prefix", metavar="TEXT", help="put before each sentence (default: the model's own for the two languages)")
    option("--source-lang", metavar="CODE", help="such as en, en_XX or eng_Latn (default: an LSTM's own, or en)")
    option("--target-lang", metavar="CODE", help="likewise; an encoder-decoder needs it")
    option("--function-words", metavar="FILE", help="one on each line; bundled for en, de, fr and ar")
    option("--max-new-tokens", metavar="N", type=int, help="cut a translation here (default: the model's cap, or 256)")
    option("--max-source-tokens", metavar="N", type=int, help="skip a longer sentence (default: the model's limit)")
    option("--truncate", action="store_true", help=_shared.TRUNCATE)

    about = "In their text, \\n is a line break, \\t a tab and \\\\ a backslash."
    option = parser.add_argument_group("for a decoder-only model", about).add_argument
    option("--template", metavar="TEXT", type=_unescaped, help="the prompt, with {source} where the sentence goes")
    option("--chat", action="store_true", help="make it a user's message in the tokenizer's chat template")
    option("--stop", metavar="TEXT", type=_unescaped, action="append", help="one or more texts that end an answer")

    option = parser.add_argument_group("what to change").add_argument
    option(
        "--keys",
        choices=["sentence", "all"],
        help="the weights on the sentence alone, or on a prefix, a template and special tokens too "
        "(default: sentence for a decoder-only model, and all for any other)",
    )
    option("--layers", metavar="LIST", help="decoder layers: all (default), last, even, odd, or indices such as 0,2-4")
    option("--heads", metavar="LIST", help="heads in each of those layers, likewise")
    option("--kinds", metavar="LIST", help="counterfactuals, such as uniform,only_max (default: all seven)")
    option("--seed", metavar="N", type=int, help="for random_permute (default: 0)")
    option("--permutations", metavar="N", type=int, help="how many to try on each token (default: 1)")
    option("--sweep", choices=["layers", "heads"], help="also change each of the chosen layers, or heads, alone")
    option("--search", metavar="STEPS", type=int, help="also search for weights that keep each token; 20 are enough")
    option("--forbid", metavar="K", type=int, help="how many of each head's top keys those may not use (default: 1)")

    option = parser.add_argument_group("how to run").add_argument
    option("--out", metavar="DIR", help="the run's folder; the same run resumes there (default: one under runs/)")
    option("--overwrite", action="store_true", help="discard the run that the folder holds")
    option("--batch-size", metavar="N", type=int, help="sentences at a time (default: 64 on a CPU, 256 on a GPU)")
    option("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    option("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32")
    option("--backend", choices=["auto", "triton", "cuda", "cpu", "reference"], help="default: auto")
    option("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda escape: {"n": "\n", "t": "\t", "\\": "\\"}[escape[1]], text)


def run(**options: Any) -> int:
    from attnkern.probing import probe

    print(probe(**options))
    return 0
