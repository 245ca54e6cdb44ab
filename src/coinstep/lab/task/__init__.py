"""A user's job, and one run of it."""

from .metrics import Metric
from .run import Run
from .task import Task
from .training import train

__all__ = ["Metric", "Run", "Task", "train"]
