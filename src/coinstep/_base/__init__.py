"""Knows torch.optim and its callers, and no algorithm."""

from .bucket import ParamBucket
from .free import FreeOptimizer, squares
from .hooks import Spec
from .optimizer import Optimizer, ParamsT
from .options import Group, unless_zero
from .state import Entries, Slot

__all__ = [
    "Entries",
    "FreeOptimizer",
    "Group",
    "Optimizer",
    "ParamBucket",
    "ParamsT",
    "Slot",
    "Spec",
    "squares",
    "unless_zero",
]
