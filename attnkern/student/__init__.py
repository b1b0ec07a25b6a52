"""Students that are trained with a teacher's maps, and sweeps that rank attribution methods by what they gain."""

from attnkern._fitting import TrainResult
from attnkern.student._standing import SweepResult, open_sweep
from attnkern.student._student import Student, open_student
from attnkern.student._sweep import sweep
from attnkern.student._train import train

__all__ = ["Student", "SweepResult", "TrainResult", "open_student", "open_sweep", "sweep", "train"]
