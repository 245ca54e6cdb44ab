"""Rank the contenders, and say where the seeds can't tell two apart."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .contenders import Contender
from .sweep import Sweep
from .training import Run

# Student's t for 95% on one side, by degrees of freedom. Between entries, the larger is taken.
_T_95 = {1: 6.31, 2: 2.92, 3: 2.35, 4: 2.13, 5: 2.02, 6: 1.94, 9: 1.83, 14: 1.76, 29: 1.70}
NEGLIGIBLE = 0.001


@dataclass
class Standing:
    """How one contender did."""

    name: str
    status: str
    """"finished" if it did on every seed; else "diverged" or "failed"."""
    message: str
    loss: float
    """The held-out loss, averaged over the seeds."""
    spread: float
    """Its standard deviation; NaN with one seed."""
    metrics: dict[str, float]
    lr: float | None
    sweep: list[tuple[float, float]]
    """Each rate tried, with its held-out loss on the first seed. Empty if there was no choice."""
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


def stand(contender: Contender, sweep: Sweep, batch_size: int, steps: int) -> Standing:
    runs, tried = sweep.finalists(), sweep.tried()
    losses = [run.loss for run in runs]
    worst = max(runs, key=lambda run: (run.status != "finished", bool(run.message)))
    finished = worst.status == "finished"
    # Unlike a rate that diverged, one that failed might have been the best.
    gaps = [f"lr={rate} failed: {r.message}" for rate, r in tried.items() if r.status == "failed"]
    metrics = worst.metrics if finished else {}
    return Standing(
        name=contender.name,
        status=worst.status,
        message=gaps[0] if finished and gaps else worst.message,
        loss=statistics.fmean(losses),
        spread=statistics.stdev(losses) if finished and len(runs) > 1 else math.nan,
        metrics={name: sum(run.metrics[name] for run in runs) / len(runs) for name in metrics},
        lr=sweep.chosen,
        sweep=[(rate or 0.0, run.loss) for rate, run in tried.items() if len(tried) > 1],
        cost_runs=len(tried),
        cost_seconds=sum(run.seconds for run in tried.values()),
        batch_size=batch_size,
        steps=steps,
        code=contender.code(sweep.chosen, steps),
        runs=runs,
    )


def rank(standings: Sequence[Standing]) -> list[Standing]:
    """Sort by loss. A contender shares the rank above unless that rank's leader beats it."""
    ordered = sorted(standings, key=lambda standing: standing.loss)
    leader = None
    for place, standing in enumerate(ordered, 1):
        if standing.status != "finished":
            break
        if leader and not beats(*([run.loss for run in s.runs] for s in (leader, standing))):
            standing.rank, standing.tied, leader.tied = leader.rank, True, True
        else:
            standing.rank, leader = place, standing
    return ordered


def beats(losses: Sequence[float], others: Sequence[float]) -> bool:
    """Whether `losses` are lower than `others`, seed by seed, by more than chance.

    >>> beats([0.30, 0.40, 0.50], [0.33, 0.44, 0.54]), beats([0.30, 0.40, 0.50], [0.35, 0.38, 0.55])
    (True, False)
    """
    pairs = list(zip(losses, others, strict=True))
    if min(*losses, *others) > 0:
        gaps = [math.log(other / loss) for loss, other in pairs]
        # The t-test would let off a contender that is far behind, but by very unequal amounts.
        if min(gaps) > math.log(2):
            return True
    else:
        scale = max(map(abs, [*losses, *others])) or 1.0
        gaps = [(other - loss) / scale for loss, other in pairs]
    margin = 0.0
    if len(gaps) > 1:
        t = min(value for freedom, value in _T_95.items() if freedom < len(gaps))
        margin = t * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return statistics.fmean(gaps) > max(margin, NEGLIGIBLE)
