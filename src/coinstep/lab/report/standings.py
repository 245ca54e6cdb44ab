"""How each contender did, and in which order they come."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ..task.run import Run, number
from .ranking import Ranking, tiers


@dataclass
class Standing:
    """How one contender did."""

    name: str
    status: str
    """"finished" if it did on every seed; else "diverged" or "failed"."""
    message: str
    loss: float
    """The held-out loss at the end, averaged over the seeds."""
    spread: float
    """Its standard deviation; NaN with one seed."""
    metrics: dict[str, float]
    """Each metric at the end, averaged likewise."""
    lr: float | None
    sweep: list[tuple[float, float]]
    """Each rate tried, with the score that ranks, on the first seed. It is infinite for a run that
    did not finish. Empty if there was no choice."""
    cost_runs: int
    cost_seconds: float
    """The training that it took to get one model: the whole sweep, or one run."""
    batch_size: int
    steps: int
    code: str
    runs: list[Run]
    """One for each seed."""
    rank: int | None = None
    tied: bool = False
    stopped: list[float] = field(default_factory=list)
    """The rates whose runs were stopped early, as hopeless."""

    def score(self, ranking: Ranking) -> tuple[float, float]:
        """The mean and the standard deviation over the seeds."""
        return mean_and_spread(map(ranking.value, self.runs))

    def best_step(self, score: str) -> int:
        """The median, over the seeds, of the step at which a score was best."""
        steps = (run.best.get(score, (self.steps,))[0] for run in self.runs)
        return statistics.median_low(steps)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Standing:
        self = cls(**record)
        self.loss, self.spread = number(self.loss, math.inf), number(self.spread)
        self.metrics = {name: number(value) for name, value in self.metrics.items()}
        self.sweep = [(rate, number(score, math.inf)) for rate, score in self.sweep]
        self.runs = [Run.from_json(run) for run in record["runs"]]
        return self


def mean_and_spread(values: Iterable[float]) -> tuple[float, float]:
    values = list(values)
    known = len(values) > 1 and all(map(math.isfinite, values))
    return sum(values) / len(values), statistics.stdev(values) if known else math.nan


def rank(standings: Sequence[Standing], ranking: Ranking) -> list[Standing]:
    """Sort from the best, and give each that has a score on every seed its rank."""

    def costs(standing: Standing) -> list[float]:
        return list(map(ranking.cost, standing.runs))

    ordered = sorted(standings, key=lambda standing: statistics.fmean(costs(standing)))
    scored = [standing for standing in ordered if max(costs(standing)) < math.inf]
    for first, end in pairwise([*tiers(list(map(costs, scored))), len(scored)]):
        for standing in scored[first:end]:
            standing.rank, standing.tied = first + 1, end - first > 1
    return ordered
