"""Tells a game from a minimisation, and damps its cycles.

The means are negative momentum (Gidel and others 2019, arXiv 1807.04740), the mask of cautious
optimizers (Liang and others 2024, arXiv 2411.16085), and a pull towards slow weights, as in
Lookahead-minmax (Chavdarova and others 2021, arXiv 2006.14567).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .._base.options import DECAY, NON_NEGATIVE, Range, check_fields
from .._engine import TINY

LOUDEST = 1.9
"""A matrix's `cycling` stops at this many thresholds, so a game takes most of the matrices."""


@dataclass(frozen=True)
class Caution:
    """With z a matrix's `alignment`, and `streak` the running mean of its bettor's coin::

        cycling ← cycling + weight · max(z, 0)³ · max(−streak, 0) · count² / t³

    Gradients that keep their course, and lead back to the start, mean that the weights go round in
    circles. The players of a GAN do so from their first steps. The model's step t makes each
    doubling of the run count alike, so that noise does not add up in a long run. The tensor's own
    `count` is turned back when the task changes, which is no game.

    In a game, a weight moves only if the direction agrees in sign with the momentum. It is also
    pulled towards its average, which lies near the centre of the circle.

    Args:
        threshold: the model is in a game while the mean `cycling` of its matrices is over this.
            They go together, since one that was left out would overrun the rest. Infinity turns
            it off.
        beta: their momentum's β in a game. Any lag would feed the cycles.
        pull: a matrix moves towards its average this many times as far as the average moves
            towards it. However long the run, that slows a steady drift by at most 1 + `pull`.
        strongest_pull: the largest share of the gap that one step closes.
    """

    state: ClassVar[tuple[str, ...]] = ("cycling",)

    threshold: float = 1e-3
    beta: float = -0.4
    pull: float = 16.0
    strongest_pull: float = 0.08

    def __post_init__(self) -> None:
        check_fields(
            self,
            threshold=Range("(", 0, math.inf, "]"),
            beta=Range("(", -1, 1, ")"),
            pull=NON_NEGATIVE,
            strongest_pull=DECAY,
        )

    def observe(self, ops: Any, x: Any, weight: Any, step: Any) -> None:
        course = ops.maximum(x.alignment * x.alignment * x.alignment, 0.0)
        retreat = ops.minimum(x.streak, 0.0) * (weight * x.is_matrix)
        share = x.count * x.count / (step * step * step + TINY)
        x.cycling = ops.minimum(x.cycling - course * retreat * share, LOUDEST * self.threshold)

    def respond(self, ops: Any, x: Any, cycling: Any, matrices: Any) -> None:
        """Given the model's sum of `cycling`, set `cautious` and `pull`, and bend the momentum."""
        x.cautious = ops.where(cycling > self.threshold * matrices, x.moving * x.is_matrix, 0.0)
        x.pull = x.cautious * ops.minimum(self.pull * x.recency, self.strongest_pull)
        x.newest = ops.lerp(x.newest, 1 - self.beta, x.cautious)
        x.nesterov = x.nesterov - x.cautious * x.nesterov


def damped(ops: Any, x: Any, step: Any) -> Any:
    """What a weight's `step` becomes in a game. Otherwise it stays as it is."""
    step = ops.where(step * x.momentum * x.cautious < 0, 0.0, step)
    return step + x.pull * (x.weight - x.start - x.average)
