"""Nesterov momentum whose memory follows how the gradients turn from step to step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._base.averages import newest_weight
from .._base.options import AT_LEAST_ONE, DECAY, NON_NEGATIVE, check_fields


@dataclass(frozen=True)
class Momentum:
    """For each tensor, with z its `alignment`, an average of cos(G, M)::

        w = (1 − β) · exp(adaptivity · z³)
        M ← M + w·(G − M)

    Gradients that zigzag across a narrow valley have z near −1, and a long memory cancels that.
    Those that keep their course have z near 1: a memory only lags there, which makes a game such
    as a GAN's spiral outwards. Noise leaves z³ near 0.

    Args:
        beta: what is left of M after a step, under noise.
        nesterov: the newest gradient's extra share in the update, over w.
        longest: the memory is at most this many times that of `beta`,
        shortest: and at least that of `beta` over this.
    """

    beta: float = 0.65
    nesterov: float = 0.65
    adaptivity: float = 4.0
    longest: float = 7.0
    shortest: float = 2.0

    def __post_init__(self) -> None:
        check_fields(
            self,
            beta=DECAY,
            nesterov=NON_NEGATIVE,
            longest=AT_LEAST_ONE,
            shortest=AT_LEAST_ONE,
        )

    def weights(self, ops: Any, x: Any) -> tuple[Any, Any]:
        """The gradient's weight in M, and its extra share in the update."""
        z, usual = x.alignment, 1 - self.beta
        weight = ops.maximum(usual * ops.exp(self.adaptivity * z * z * z), usual / self.longest)
        weight = ops.minimum(weight, min(usual * self.shortest, 1.0))
        return x.moving * ops.maximum(
            newest_weight(ops, x.count, 1), weight
        ), self.nesterov * weight
