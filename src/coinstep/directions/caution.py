"""Tells a game from a minimisation, and damps its cycles.

The means are negative momentum (Gidel and others 2019, arXiv 1807.04740), and the mask of cautious
optimizers (Liang and others 2024, arXiv 2411.16085).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .._base.options import Range, check_fields
from .._engine import TINY


@dataclass(frozen=True)
class Caution:
    """With z a matrix's `alignment`, and `streak` the running mean of its bettor's coin::

        cycling ← cycling + weight · max(z, 0)³ · max(−streak, 0) · count² / t³

    Gradients that keep their course, and lead back to the start, mean that the weights go round in
    circles. The players of a GAN do so from their first steps. The model's step t makes each
    doubling of the run count alike, so that noise does not add up in a long run. The tensor's own
    `count` is turned back when the task changes, which is no game.

    In a game, a weight moves only if the direction agrees in sign with the momentum.

    Args:
        threshold: a matrix is in a game once `cycling` is over this. Infinity turns it off.
        beta: its momentum's β from then on. Any lag would feed the cycles.
    """

    state: ClassVar[tuple[str, ...]] = ("cycling",)

    threshold: float = 1e-3
    beta: float = -0.5

    def __post_init__(self) -> None:
        check_fields(self, threshold=Range("(", 0, math.inf, "]"), beta=Range("(", -1, 1, ")"))

    def observe(self, ops: Any, x: Any, weight: Any, step: Any) -> None:
        """Set `x.cautious` to 1 if the tensor moves and is in a game, and else to 0."""
        course = ops.maximum(x.alignment * x.alignment * x.alignment, 0.0)
        retreat = ops.minimum(x.streak, 0.0) * weight
        share = x.count * x.count / (step * step * step + TINY)
        x.cycling = x.cycling - course * retreat * share
        x.cautious = ops.where(x.cycling > self.threshold, x.moving * x.is_watched, 0.0)

    def weights(self, x: Any, newest: Any, nesterov: Any) -> tuple[Any, Any]:
        """The momentum's weights, overruled in a game."""
        return newest + x.cautious * (1 - self.beta - newest), nesterov - x.cautious * nesterov


def masked(ops: Any, x: Any, update: Any) -> Any:
    """The update of a weight, or 0 if that would climb in a game."""
    return ops.where(update * x.momentum * x.cautious < 0, 0.0, update)
