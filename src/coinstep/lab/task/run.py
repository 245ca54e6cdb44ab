"""What one run measured."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

LOSS = "loss"
"""The name of the held-out loss among the scores."""


@dataclass
class Run:
    """`steps`, `times`, `train_losses` and `step_sizes` go together, point by point.

    A training loss is the mean over the steps since the point before. Times count training alone,
    in seconds. The three `validation_` fields go together likewise.
    """

    loss: float = math.inf
    """The held-out loss at the end; infinite unless the run finished."""
    metrics: dict[str, float] = field(default_factory=dict)
    status: Literal["finished", "stopped", "diverged", "failed"] = "finished"
    """A sweep stops a run that can no longer win."""
    message: str = ""
    steps: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    train_losses: list[float] = field(default_factory=list)
    step_sizes: list[list[float]] = field(default_factory=list)
    validation_steps: list[int] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    validation_metrics: dict[str, list[float]] = field(default_factory=dict)
    sample: int | None = None
    """How many held-out examples those curves use, if not all."""
    best: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each score that has a direction: its best checkpoint, and its value on all examples."""
    layer_step_sizes: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each tensor's first and last step size, where the optimizer finds one for each."""

    @property
    def seconds(self) -> float:
        return self.times[-1] if self.times else 0.0

    def last(self, score: str) -> float:
        return self.loss if score == LOSS else self.metrics.get(score, math.nan)

    def curve(self, score: str) -> list[float]:
        return self.validation_losses if score == LOSS else self.validation_metrics.get(score, [])

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Run:
        """It reads every version, since each has only added fields."""
        run = cls(**record)
        run.loss = number(run.loss, math.inf)
        run.metrics = {name: number(value) for name, value in run.metrics.items()}
        for curve in run.train_losses, run.validation_losses, *run.step_sizes:
            curve[:] = map(number, curve)
        run.validation_metrics = {k: [*map(number, v)] for k, v in run.validation_metrics.items()}
        run.best = {name: (step, number(value)) for name, (step, value) in run.best.items()}
        run.layer_step_sizes = {
            name: (number(first), number(last))
            for name, (first, last) in run.layer_step_sizes.items()
        }
        if run.status == "finished" and run.validation_steps and LOSS not in run.best:
            # Version 1 named no best checkpoint, and its curves use all held-out examples.
            value, step = min(zip(run.validation_losses, run.validation_steps, strict=True))
            run.best[LOSS] = step, value
        if not len(run.steps) == len(run.times) == len(run.train_losses):
            raise ValueError("its curves have unequal lengths")
        return run


def number(value: float | None, instead: float = math.nan) -> float:
    """JSON has no NaN or infinity, so they are saved as null."""
    return instead if value is None else float(value)
