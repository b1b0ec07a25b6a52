"""`attnkern tune`."""

from typing import Any

from attnkern._core.errors import check_choices, check_counts


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest tiles and backend on this card, for later calls to use",
        description="Time a few tile shapes, and the cuda backend against triton, for each class of call. "
        "The winners are kept in your cache. Each run adds to what earlier ones found.",
    )
    parser.set_defaults(run=run)
    several = {"nargs": "+"}
    dtypes, lengths = ["bfloat16", "float16", "float32"], ["decoding", "short", "long"]
    parser.add_argument("--dtype", **several, choices=dtypes, default=dtypes[:1], help="(default: bfloat16)")
    parser.add_argument("--width", **several, type=int, default=[64, 128], help="head widths (default: 64 128)")
    parser.add_argument(
        "--mode",
        **several,
        default=["plain", "multiply-scores"],
        help="plain, a counterfactual, or OP-scores or OP-weights for a map (default: plain multiply-scores)",
    )
    parser.add_argument("--length", **several, choices=lengths, default=lengths, help="(default: all)")
    parser.add_argument("--group", **several, type=int, default=[1], help="query heads a key head (default: 1)")


def run(dtype: list[str], width: list[int], mode: list[str], length: list[str], group: list[int]) -> int:
    import torch

    from attnkern._machine.trials import MODES
    from attnkern._machine.tune import tune

    for name in mode:
        check_choices(mode=(name, MODES))
    check_counts(width=min(width), group=min(group))
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return 0 if tune(dtype, width, mode, length, group, device) else 1
