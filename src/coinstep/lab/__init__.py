"""Race optimizers on a training job, and draw what they did."""

from .errors import LabError
from .race import Contender, compare
from .report import Report, Standing
from .task import Metric, Run, Task, train

__all__ = [
    "Contender",
    "LabError",
    "Metric",
    "Report",
    "Run",
    "Standing",
    "Task",
    "compare",
    "train",
]
