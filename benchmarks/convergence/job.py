"""What a job is, and the register of them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from networks import Clock
from torch import nn
from torch.optim import Optimizer

from coinstep.lab import Task, train

Optimize = Callable[[nn.Module], Optimizer]
"""Makes the optimizer of a module. It follows its own schedule, so a loop only calls `step()`."""

USUAL = ({"beta2": 0.999, "weight_decay": 0.01}, {"beta2": 0.95, "weight_decay": 0.1})
"""AdamW's recipes besides the rate: torch's defaults, and that of language models."""
EXACT = ({"beta2": 0.999, "weight_decay": 0.0}, {"beta2": 0.95, "weight_decay": 0.0})
"""The recipes for fits, where decay only does harm."""


@dataclass(frozen=True)
class Loop:
    """A job that is not one model and one loss. `train(optimize, steps, seed)` returns its cost."""

    train: Callable[[Optimize, int, int], float]
    steps: int


@dataclass(frozen=True, eq=False)
class Job:
    build: Callable[[], Task | Loop]
    kind: str
    unseen: bool = False
    """Whether the job has had no part in Auto's design. One that gains a part must be replaced."""
    deep: bool = False
    """Whether it trains a network with two or more hidden layers from scratch, on one task."""
    seeds: tuple[int, ...] = (0, 1, 2)
    rate: float = 1e-2
    """Where the sweeps start. Any start would do, and a good one saves runs."""
    recipes: tuple[dict[str, float], ...] = USUAL
    epochs: int | None = None
    """What Auto is told, on the jobs that go over their data many times."""
    default_rate: float | None = None
    """The constant rate of the Adam that the job's own library uses."""

    @property
    def steps(self) -> int:
        return _built(self).steps

    def train(self, optimize: Optimize, steps: int, seed: int) -> float:
        """The held-out loss of one run."""
        task, models = _built(self), []
        if isinstance(task, Loop):
            return task.train(optimize, steps, seed)

        def build_model() -> nn.Module:
            models.append(model_for(task, steps))
            return models[0]

        watched = dataclasses.replace(task, model=build_model, validations=1)
        return train(watched, lambda _: optimize(models[0]), seed=seed, steps=steps).loss


def model_for(task: Task, steps: int) -> nn.Module:
    """A new model, whose clocks know the length of the run."""
    model = task.build()
    for part in model.modules():
        if isinstance(part, Clock):
            part.steps = steps
    return model


@lru_cache(maxsize=1)
def _built(job: Job) -> Task | Loop:
    return job.build()


JOBS: dict[str, Job] = {}


def job(kind: str, **facts):
    """Registers a function that returns a `Task` or a `Loop`."""

    def register(build):
        JOBS[build.__name__] = Job(build, kind, **facts)
        return build

    return register
