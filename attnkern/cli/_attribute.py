"""`attnkern attribute`. Its options are the keywords of `attnkern.attribution.attribute`, with its defaults."""

import argparse
import inspect
import shlex
from typing import Any

from attnkern._core.errors import InputError
from attnkern.cli import _shared


def add(commands: Any) -> None:
    parser = _shared.add_command(
        commands,
        "attribute",
        run,
        help="store a teacher model's attribution maps for a parallel corpus",
        description="For each pair of sentences, store how much each source token mattered to each target token. "
        "Under torchrun, each rank takes its share.",
        epilog=_shared.INPUTS,
    )

    option = parser.add_argument_group("what to explain").add_argument
    option("--model", metavar="M", required=True, help="a Marian, T5, BART, mBART or M2M100 model: hub name or folder")
    option("--tokenizer", metavar="T", help="likewise (default: the model's)")
    option("--source", metavar="FILE", help=_shared.SOURCE)
    option("--target", metavar="FILE", help=_shared.TARGET)
    option("--generate", action="store_true", help="explain the model's own greedy translations in place of --target")
    option("--max-new-tokens", metavar="N", type=int, help="cut those here (default: the model's cap, or 256)")
    option("--prefix", metavar="TEXT", help="put before each source (default: the model's own for the two languages)")
    option("--source-lang", metavar="CODE", help="such as en, en_XX or eng_Latn (default: en)")
    option("--target-lang", metavar="CODE", help="likewise; a multilingual model needs it")
    option("--from-inseq", metavar="FILE", nargs="+", help="import what Inseq saved, in place of computing maps")

    option = parser.add_argument_group("how to explain it").add_argument
    option(
        "--method",
        metavar="NAME",
        action="append",
        help="one or more times: saliency, input_x_gradient, layer_gradient_x_activation, integrated_gradients, "
        "gradient_shap, deeplift, attention or value_zeroing",
    )
    option("--reduce", choices=["mean", "l2"], help="over the hidden axis (default: mean)")
    option("--steps", metavar="N", type=int, help="of integrated_gradients (default: 50)")
    option("--samples", metavar="N", type=int, help="of gradient_shap (default: 5)")
    option("--seed", metavar="N", type=int, help="for those samples (default: 0)")
    option(
        "--exact-softmax",
        action=argparse.BooleanOptionalAction,
        help="keep gradients exact where a probability is near 1 (default), or round them as Inseq does",
    )
    option("--engine", choices=["native", "inseq"], help="inseq is slower, and has further methods (default: native)")
    option(
        "--inseq-option",
        metavar="NAME=VALUE",
        dest="inseq_options",
        action="append",
        type=_shared.assignment,
        help="an argument of Inseq's method",
    )

    option = parser.add_argument_group("which pairs to drop").add_argument
    option("--paper-filters", action="store_true", help="--min-tokens 3 --max-tokens 128 --max-ratio 1.7")
    option("--min-tokens", metavar="N", type=int, help="fewer tokens on a side, without prefix and special tokens")
    option("--max-tokens", metavar="N", type=int, help="more tokens on a side, likewise")
    option("--max-ratio", metavar="X", type=float, help="a higher ratio of the longer side to the shorter")
    option("--max-distance", metavar="X", type=float, help="a higher normalised Levenshtein distance, from 0 to 1")
    option(
        "--max-length", metavar="N", type=int, help="more tokens on a side, all counted (default: the model's limit)"
    )
    option("--truncate", action="store_true", help=_shared.TRUNCATE)

    option = parser.add_argument_group("how to run").add_argument
    option("--out", metavar="DIR", required=True, help="the store's folder; the same run resumes there")
    option("--overwrite", action="store_true", help="discard the run that the folder holds")
    option("--batch-size", metavar="N", type=int, help="the most pairs at a time (default: 32 on a CPU, 256 on a GPU)")
    option("--shard-size", metavar="N", type=int, help="lines in each file of the store (default: 128)")
    option("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    option("--backend", choices=["auto", "triton", "cuda", "cpu", "reference"], help="default: auto")
    option("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def run(**options: Any) -> int:
    files = options.pop("from_inseq", None)
    if files is None and (missing := [name for name in ("source", "method") if name not in options]):
        raise InputError(f"give --{' and --'.join(missing)}, or --from-inseq.")

    from attnkern.attribution import attribute, import_inseq

    if files is None:
        result = attribute(**{**options, "inseq_options": dict(options.get("inseq_options", ()))})
    elif extra := [name for name in options if name not in inspect.signature(import_inseq).parameters]:
        raise InputError(f"--{extra[0].replace('_', '-')} does not apply to --from-inseq.")
    else:
        result = import_inseq(files=files, **options)
    print(result)
    if result.summary:
        print(f"To see the maps: attnkern report {shlex.quote(str(result.folder))}")
    return 0
