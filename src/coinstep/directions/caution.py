"""Tells a game from a minimisation, and takes cautious steps in it.

The mask is that of cautious optimizers (Liang and others 2024, arXiv 2411.16085).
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

        cycling ← cycling + max(z, 0)³ · max(−streak, 0) · count² / t³

    Gradients that keep their course, and lead back to the start, mean that the weights go round in
    circles. A minimisation does not do that, and the players of a GAN do from their first steps.
    Once `cycling` is over `threshold`, the matrix keeps no momentum, and a weight moves only if
    the direction agrees with its gradient. Any lag would feed the circles.

    The model's step t makes each doubling of the run count alike, so that noise does not add up in
    a long run. The tensor's own `count` is turned back when the task changes, which is no game.

    Args:
        threshold: infinity turns it off.
    """

    state: ClassVar[tuple[str, ...]] = ("cycling",)

    threshold: float = 1e-3

    def __post_init__(self) -> None:
        check_fields(self, threshold=Range("(", 0, math.inf, "]"))

    def observe(self, ops: Any, x: Any, weight: Any, step: Any) -> None:
        """`weight` is 0 for a gradient that must not count, as one that may begin a new task."""
        course = ops.maximum(x.alignment * x.alignment * x.alignment, 0.0)
        retreat = ops.minimum(x.streak, 0.0) * weight
        share = x.count * x.count / (step * step * step + TINY)
        x.cycling = x.cycling - course * retreat * share

    def in_game(self, ops: Any, x: Any, possible: Any) -> Any:
        """1 or 0. It is 0 wherever `possible` is."""
        return ops.where(x.cycling > self.threshold, possible, 0.0)


def masked(ops: Any, x: Any, update: Any) -> Any:
    """The update of a weight, or 0 if that would climb in a game."""
    return ops.where(update * x.momentum * x.cautious < 0, 0.0, update)
