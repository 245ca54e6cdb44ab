"""Race optimizers on a training job, and draw what they did."""

from .errors import LabError
from .task import Task
from .training import Run, train

__all__ = ["LabError", "Run", "Task", "train"]
