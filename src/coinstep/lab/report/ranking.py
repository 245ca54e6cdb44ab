"""What a race is judged by, and when two results differ by more than chance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from ..task.run import LOSS, Run

NEGLIGIBLE = 0.001
"""A smaller relative gap is always a tie."""
CLEAR = 2.0
"""A single run is clearly apart if it is this many of the race's standard deviations away."""

Costs = Sequence[float]
"""A contender's score on each of its seeds, with the sign that makes lower better."""


@dataclass(frozen=True)
class Ranking:
    score: str = LOSS
    higher_is_better: bool = False
    checkpoint: Literal["last", "best"] = "last"

    @property
    def sign(self) -> int:
        return -1 if self.higher_is_better else 1

    @property
    def label(self) -> str:
        return f"held-out {self.score}"

    def value(self, run: Run) -> float:
        if self.checkpoint == "best" and self.score in run.best:
            return run.best[self.score][1]
        return run.last(self.score)

    def cost(self, run: Run) -> float:
        """Lower is better. It is infinite if the run has no score."""
        cost = self.sign * self.value(run)
        return cost if run.status == "finished" and math.isfinite(cost) else math.inf


def tiers(contenders: Sequence[Costs]) -> list[int]:
    """Cut contenders, sorted from the best, into ties. Returns where each tie begins.

    While the first of a tie beats another of it, the tie is cut at the widest gap between the two.
    So a line is never drawn between two near-equal results if a wider gap could take it.
    """
    noise, means = _noise(contenders), list(map(statistics.fmean, contenders))

    def cut(first: int, end: int) -> list[int]:
        for other in range(first + 1, end):
            if beats(contenders[first], contenders[other], noise):
                gaps = [_gap(a, b) for a, b in pairwise(means[first : other + 1])]
                middle = first + 1 + gaps.index(max(gaps))
                return cut(first, middle) + cut(middle, end)
        return [first]

    return cut(0, len(contenders)) if contenders else []


def beats(costs: Costs, others: Costs, noise: float = 0.0) -> bool:
    """Whether `costs` are lower by more than chance: Student's t-test at 95%, on one side.

    It goes by the means and the spreads that the table shows. Positive costs are compared by their
    logarithms. Where one side has a single run, `noise` is the relative standard deviation.

    >>> beats([0.30, 0.31, 0.32], [0.35, 0.36, 0.38]), beats([0.3, 0.4, 0.5], [0.35, 0.38, 0.55])
    (True, False)
    """
    gap = _gap(statistics.fmean(costs), statistics.fmean(others))
    if gap <= NEGLIGIBLE:
        return False
    positive = min(*costs, *others) > 0
    # The t-test would let off a contender that is far behind, but by very unequal amounts.
    if positive and min(others) > 2 * max(costs):
        return True
    if min(len(costs), len(others)) == 1:
        return gap > CLEAR * noise
    from scipy.stats import ttest_ind_from_stats

    sides = [list(map(math.log, side)) if positive else side for side in (costs, others)]
    mine, theirs = ((statistics.fmean(x), statistics.stdev(x), len(x)) for x in sides)
    return bool(ttest_ind_from_stats(*mine, *theirs, alternative="less").pvalue < 0.05)


def _gap(low: float, high: float) -> float:
    return math.log(high / low) if low > 0 < high else (high - low) / (max(-low, high) or 1.0)


def _noise(contenders: Sequence[Costs]) -> float:
    """The relative standard deviation over the seeds, as a median over the contenders."""
    several = [costs for costs in contenders if len(costs) > 1]
    spreads = [statistics.stdev(costs) / (abs(statistics.fmean(costs)) or 1) for costs in several]
    return statistics.median(spreads or [0.0])
