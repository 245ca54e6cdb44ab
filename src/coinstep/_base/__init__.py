"""Knows torch.optim and its callers, and no algorithm."""

from .batch import Batch
from .free import FreeOptimizer, squares
from .optimizer import Optimizer, ParamsT
from .options import Group, unless_zero
from .state import Slot

__all__ = [
    "Batch",
    "FreeOptimizer",
    "Group",
    "Optimizer",
    "ParamsT",
    "Slot",
    "squares",
    "unless_zero",
]
