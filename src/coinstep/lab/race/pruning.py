"""Stops a sweep's run once it is very unlikely to beat the best rate so far."""

from __future__ import annotations

import statistics
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from ..report.ranking import Ranking
from ..task import Run

EARLIEST = 0.3
"""The share of a run before which nothing is stopped."""
OVERFITTING = 0.02
"""An incumbent that ends this far from its best may yet be passed by a slower run."""


@dataclass(frozen=True)
class Incumbent:
    """The best run so far. It and a challenger share their seed and their validation steps."""

    run: Run
    ranking: Ranking
    has_higher_rate: bool

    def outruns(self, challenger: Run) -> bool:
        """Whether the challenger is hopeless, on both held-out and training data.

        A lower rate that is behind twice in a row stays behind, since it gains less from the decay.
        A higher rate often wins late, so it must be behind what the incumbent did in half the time.
        """
        seen, ours = len(challenger.validation_steps), self._curves(self.run)
        if seen < max(EARLIEST * len(self.run.validation_steps), 2):
            return False
        pairs = list(zip(ours, self._curves(challenger), strict=True))
        if not self.has_higher_rate:
            return all(min(theirs) > min(mine[: seen // 2]) for mine, theirs in pairs)
        overfits = ours[0][-1] - min(ours[0]) > OVERFITTING * abs(min(ours[0]))
        behind = (theirs[n] > mine[n] for mine, theirs in pairs for n in (seen - 2, seen - 1))
        return not overfits and all(behind)

    def describe(self) -> object:
        """All that `outruns` goes by."""
        return self.has_higher_rate, self.ranking.score, self._curves(self.run)

    def _curves(self, run: Run) -> tuple[list[float], list[float]]:
        """At each validation: the held-out cost, and the training loss since the one before."""
        ends = [0, *(bisect_right(run.steps, step) for step in run.validation_steps)]
        training = [statistics.fmean(run.train_losses[a:b]) for a, b in pairwise(ends)]
        return [self.ranking.sign * value for value in run.curve(self.ranking.score)], training
