"""A weight decay that each matrix learns, by descending the loss along its own norm.

The norm is a parameter in its own right, as in weight normalisation (Salimans and Kingma 2016,
arXiv 1602.07868). Only the optimizer knows of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from .._base.averages import newest_weight
from .._base.options import AT_LEAST_ONE, DECAY, Range, check_fields
from .._engine import TINY

FLAT = 0.01
"""Under a normalisation layer the cosine is rounding error. Below this share of a random
direction's mean square, it is not scaled up."""
STRONGEST = 2.0
"""The limit of the smoothed slope, which one huge gradient could otherwise swamp."""


@dataclass(frozen=True)
class LearnedDecay:
    """With c the cosine of G and W, and S the step size::

        slope = average of  relative_norm · c / √(average of c²)
        W ← W · (1 − rate · γ · slope · S / (rms(W) + 4S))

    A fresh batch is held-out data, so the slope is positive while smaller weights would generalise
    better. W may grow back, but only by what it has shrunk. So this can't cancel a weight decay
    that the user asks for, nor feed weights that run away.

    Args:
        rate: 0 turns it off.
        beta: what is left of the slope after a step.
        memory: the average of c² covers the last `1 / memory` of the run.
    """

    state: ClassVar[tuple[str, ...]] = ("radial_mean_square", "radial_slope", "shrunk")

    rate: float = 0.3
    beta: float = 0.8
    memory: float = 8.0

    def __post_init__(self) -> None:
        check_fields(self, rate=Range("[", 0, 2, ")"), beta=DECAY, memory=AT_LEAST_ONE)

    def share(self, ops: Any, x: Any, cosine: Any, relative_norm: Any, rms: Any) -> Any:
        """The share of a matrix that this step takes away. It is negative while it grows back."""
        newest = x.moving * newest_weight(ops, x.count, self.memory)
        x.radial_mean_square = ops.lerp(x.radial_mean_square, cosine * cosine, newest)
        slope = relative_norm * cosine / ops.sqrt(x.radial_mean_square + FLAT / x.size)
        x.radial_slope = ops.lerp(x.radial_slope, slope, x.moving * (1 - self.beta))
        slope = ops.minimum(ops.maximum(x.radial_slope, -STRONGEST), STRONGEST)
        relative_step = x.step_size / (rms + 4 * x.step_size + TINY)
        share = ops.maximum(self.rate * x.gamma * slope * relative_step, -x.shrunk)
        x.shrunk = x.shrunk + share * (1 - x.shrunk)
        return share
