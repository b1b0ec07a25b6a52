"""The training loop that both studies share.

A step depends only on the seed, its number and the weights. So a run resumes exactly, and the number of ranks changes
nothing but rounding.
"""

from attnkern._fitting._batches import Dataset, Recipe, check_seed
from attnkern._fitting._checkpoint import CHECKPOINT
from attnkern._fitting._distributed import ProcessGroup, join
from attnkern._fitting._dropout import Dropout
from attnkern._fitting._loop import fit
from attnkern._fitting._loss import Prediction
from attnkern._fitting._result import TrainResult
from attnkern._fitting._splits import KEYWORDS, check_split, held_out
from attnkern._fitting._trackers import choose_trackers, tracking

__all__ = [
    "CHECKPOINT",
    "KEYWORDS",
    "Dataset",
    "Dropout",
    "Prediction",
    "ProcessGroup",
    "Recipe",
    "TrainResult",
    "check_seed",
    "check_split",
    "choose_trackers",
    "fit",
    "held_out",
    "join",
    "tracking",
]  # fmt: skip
