"""PyTorch optimizers that need no learning rate, with fused steps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import directions as directions
from . import step_sizes as step_sizes
from ._engine import executors
from .optimizers.adagrad import Adagrad
from .optimizers.adam import Adam, AdamW
from .optimizers.auto import Auto
from .optimizers.auto_rules import AutoConfig
from .optimizers.cocob import COCOB
from .optimizers.kt import KT
from .optimizers.muon import Muon
from .optimizers.prodigy import Prodigy
from .optimizers.rmsprop import RMSprop
from .optimizers.schedule_free import AdamWScheduleFree, ScheduleFreeAdamW
from .optimizers.sgd import SGD
from .schedules import CosineDecay, Scheduler

if TYPE_CHECKING:
    from .lab import Contender, Metric, Task, compare

__all__ = [
    "COCOB",
    "KT",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Auto",
    "AutoConfig",
    "Contender",
    "CosineDecay",
    "Metric",
    "Muon",
    "Prodigy",
    "RMSprop",
    "ScheduleFreeAdamW",
    "Scheduler",
    "Task",
    "compare",
    "executors",
]


def __getattr__(name: str) -> Any:
    # The lab and Keras are slow to import, and training needs neither.
    if name in ("Contender", "Metric", "Task", "compare"):
        return getattr(import_module(".lab", __name__), name)
    if name == "keras":
        return import_module(".keras", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
