"""`attnkern train`. Its options are the keywords of `attnkern.student.train` and `attnkern.probing.train_lstm`."""

import inspect
from collections.abc import Callable
from typing import Any

from attnkern._core.errors import InputError
from attnkern.cli import _shared


def add(commands: Any) -> None:
    parser = _shared.add_command(
        commands,
        "train",
        run,
        help="train a student with a teacher's maps, or the LSTM that the probe's paper used",
        description="Train a Marian student from scratch, with a teacher's attribution maps composed into its "
        "attention, and score it. Under torchrun, the ranks share each batch.",
        epilog=_shared.INPUTS,
    )

    option = parser.add_argument_group("what to learn from").add_argument
    option("--teacher", metavar="M", help="the model that made the maps, whose tokens the student takes")
    option("--tokenizer", metavar="T", help="its tokenizer (default: the teacher's own)")
    option("--source", metavar="FILE", required=True, help=_shared.SOURCE)
    option("--target", metavar="FILE", help=_shared.TARGET)
    option("--maps", metavar="DIR", help="the store that `attnkern attribute` made for those pairs")
    for split, use in (("valid", "decide when to stop (default: the last 5%% of the pairs)"), ("test", "are scored")):
        option(f"--{split}-source", metavar="FILE", help=f"sentences that {use}")
        option(f"--{split}-target", metavar="FILE", help="their translations")
        option(f"--{split}-maps", metavar="DIR", help="their store")
    option("--prefix", metavar="TEXT", help="the teacher's (default: the one that --maps records)")
    option("--source-lang", metavar="CODE", help="likewise")
    option("--target-lang", metavar="CODE", help="likewise")
    option("--paper-filters", action="store_true", help="keep pairs of 3 to 128 tokens, with a ratio of at most 1.7")
    option("--truncate", action="store_true", help=_shared.TRUNCATE)

    option = parser.add_argument_group("how the maps are used").add_argument
    option(
        "--method",
        metavar="NAME",
        help="a method in the store, none for the baseline, or a control: diagonal, random or generated "
        "(default: the store's only method, or none without --maps)",
    )
    option("--op", choices=["add", "multiply", "average", "replace"], help="default: multiply")
    option("--site", choices=["encoder", "cross"], help="default: encoder")
    option("--rows", choices=["source", "target"], help="how a map lies in the encoder (default: source)")
    option("--heads", metavar="LIST", help="all (default), even, odd, or indices such as 0,2-3")
    option("--layers", metavar="LIST", help="likewise")
    option("--on", choices=["scores", "weights"], help="before or after the softmax (default: scores)")
    option("--normalise", choices=["minmax", "sum", "none"], help="each row of a map (default: minmax)")

    option = parser.add_argument_group("the model and its training").add_argument
    option("--arch", choices=["marian", "lstm"], help="lstm takes no teacher and no maps (default: marian)")
    option(
        "--objective",
        choices=["none", "faithful", "entropy"],
        help="for an LSTM: also reward counterfactuals that change the token, or penalise attention's entropy",
    )
    option("--strength", metavar="X", type=float, help="of faithful, where 1 is the paper's weights (default: 0.15)")
    option("--init", metavar="DIR", help="a trained LSTM, whose weights and words to start from")
    option("--size", metavar="NAME", help="paper, or the default: tiny for a Marian and small for an LSTM")
    option(
        "--shape",
        metavar="NAME=VALUE",
        action="append",
        type=_shared.assignment,
        help="change a Marian's layers, width, heads, feed_forward, dropout, init_std or trim_vocabulary",
    )
    option("--epochs", metavar="N", type=int, help="the most (default: the size's)")
    option("--patience", metavar="N", type=int, help="stop after so many without a lower validation loss (default: 3)")
    option("--batch-size", metavar="N", type=int, help="pairs in a step, over all ranks (default: the size's)")
    option("--learning-rate", metavar="X", type=float, help="at its peak (default: the size's)")
    option("--seed", metavar="N", type=int, help="default: 0")

    option = parser.add_argument_group("how to score it").add_argument
    option("--beams", metavar="N", type=int, help="default: 1, which is greedy decoding")
    option("--baseline", metavar="DIR", help="another student, for a paired bootstrap against it")

    option = parser.add_argument_group("how to run").add_argument
    option("--out", metavar="DIR", required=True, help="the model's folder; the same run resumes there")
    option("--overwrite", action="store_true", help="discard the run that the folder holds")
    option("--checkpoint-steps", metavar="N", type=int, help="between checkpoints (default: 500)")
    add_running_options(option)


def add_running_options(option: Callable[..., object]) -> None:
    option("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    option("--precision", choices=["auto", "float32", "bfloat16"], help="auto is mixed bfloat16 on a GPU (default)")
    option("--log-with", choices=["tensorboard", "wandb"], action="append", help="log the losses there as well")
    option("--no-progress", dest="progress", action="store_false", help="show no progress")


def run(arch: str = "marian", **options: Any) -> int:
    train: Callable[..., Any]
    if arch == "lstm":
        from attnkern.probing import train_lstm as train
    elif "teacher" not in options:
        raise InputError("give --teacher, whose tokens the student takes, or --arch lstm.")
    else:
        from attnkern.student import train

    if "shape" in options:
        options["shape"] = dict(options["shape"])
    if extra := [name for name in options if name not in inspect.signature(train).parameters]:
        raise InputError(f"--{extra[0].replace('_', '-')} does not apply to --arch {arch}.")
    result = train(**options)
    if result.summary:
        print(result)
    return 0
