"""The training loop that both studies share.

A step depends only on the seed, its number and the weights. So a run resumes exactly, and the number of ranks changes
nothing but rounding.
"""

from attnkern._fitting._batches import Examples, Recipe
from attnkern._fitting._checkpoint import CHECKPOINT
from attnkern._fitting._dropout import Dropout
from attnkern._fitting._loop import fit
from attnkern._fitting._loss import Prediction
from attnkern._fitting._team import Team, join

__all__ = ["CHECKPOINT", "Dropout", "Examples", "Prediction", "Recipe", "Team", "fit", "join"]
