"""Says in words what went wrong in a contender's runs."""

from __future__ import annotations

import statistics
from bisect import bisect_left

from ..task.run import LOSS, Run
from .ranking import Ranking
from .standings import Standing

WORSE = 0.05
"""The held-out loss must end this share above its best to be worth a word."""


def diagnose(standing: Standing) -> tuple[str, str] | None:
    """A word for the table and a sentence for the notes, if a finished contender needs them."""
    if not standing.rank:
        return None
    runs, step = standing.runs, standing.best_step(LOSS)
    first, then, last = (_training_loss(runs, at) for at in (1, step, standing.steps))
    if min(last, standing.loss) > 2 * first > 0:
        return "diverges", f"its training loss rose from {first:.3g} to {last:.3g}"
    best, _ = standing.score(Ranking(checkpoint="best"))
    if standing.loss - best <= WORSE * abs(best) or step == standing.steps:
        return None
    rise = f"its held-out loss was {best:.3g} at step {step:,} and ended at {standing.loss:.3g}"
    if last < then:
        fall = f"{rise}, while its training loss fell from {then:.3g} to {last:.3g}"
        untold = bool(runs[0].layer_step_sizes) and "epochs=" not in standing.code
        return (
            "overfits",
            fall + ". Tell it how often it sees the data, with its option epochs" * untold,
        )
    return "is unstable", f"{rise}, and its training loss did not fall either"


def _training_loss(runs: list[Run], step: int) -> float:
    return statistics.fmean(run.train_losses[bisect_left(run.steps, step)] for run in runs)
