"""Race optimizers on a training job, and draw what they did."""

from .contenders import Contender
from .errors import LabError
from .race import compare
from .report import Report
from .standings import Standing
from .task import Task
from .training import Run, train

__all__ = ["Contender", "LabError", "Report", "Run", "Standing", "Task", "compare", "train"]
