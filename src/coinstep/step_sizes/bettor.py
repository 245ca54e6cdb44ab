"""A step size that is the wealth of a coin bettor (Orabona and Pál 2016, arXiv 1602.04128).

The coin is Mechanic's (Cutkosky, Defazio and Mehta 2023, arXiv 2306.00144), for one tensor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from .._base.averages import newest_weight
from .._base.options import AT_LEAST_ONE, DECAY, NON_NEGATIVE, POSITIVE, Range, check_fields
from .._engine import TINY


class StepSizeRule(Protocol):
    """What `Auto` asks of a step-size rule. Write it as a frozen dataclass."""

    state: ClassVar[tuple[str, ...]]
    """The numbers that it keeps for each tensor. They start at 0."""

    def __hash__(self) -> int:
        """Equal settings share a kernel."""

    def update(self, ops: Any, x: Any, cosine: Any, relative_norm: Any, weight: Any) -> None:
        """Change `x.step_size`, after the tensor's gradient number `x.count`.

        `x.renewed` is 1 on a step where the task has changed and the count was turned back.
        `x.alignment` averages the cosine between the gradient and the momentum. A rule may keep
        the running mean of its coin in `x.streak`; `Caution` notices no game without it.

        Args:
            cosine: between the gradient and W₀ − W. It is positive if the loss would fall, were
                all the steps so far longer.
            relative_norm: the gradient's norm, over the root mean square of the recent ones.
            weight: how far to trust this step, from 0 to 1. At 0, nothing may change.
        """


@dataclass(frozen=True)
class Bettor:
    """With t the rounds played::

        coin = relative_norm · cosine / √(average of cosine²)
        S ← S · exp(coin · stake / (t + delay))

    The coin is about 1 while the steps are clearly too short, and −1 while they are clearly too
    long, however noisy each gradient is. So S can grow or fall as t to the power `stake`.

    Args:
        memory: the average covers the last `1 / memory` of the run.
        streak_beta: what is left of the coin's running mean after a round.
        kesten: t grows by 1 − this times the cube of that mean a round, after Kesten (1958). In a
            winning streak it stops or runs back, so S grows exponentially from a low start.
        least_delay: t + `delay` runs back no further than this.
        suspicion: while the gradients swell, wins are divided by 1 + this times the excess of
            their mean square. Weights that run away win the coin too, as in a GAN.
        zigzag: the coin loses this times the cube of a negative `alignment`. Gradients that keep
            turning back mean steps that overshoot (Pflug 1983), which the coin itself misses on a
            loss that is nearly free of noise.
        recovery: gradients that keep their course mean that a calm has ended. Each step then
            wins back this times `alignment` cubed of S's fall from its peak, in logarithms.
    """

    state: ClassVar[tuple[str, ...]] = ("rounds", "cosine_mean_square", "swell", "drawdown")

    stake: float = 1.8
    delay: float = 14.0
    memory: float = 8.0
    streak_beta: float = 0.9
    kesten: float = 3.0
    least_delay: float = 6.0
    suspicion: float = 6.0
    zigzag: float = 2.0
    recovery: float = 0.5

    def __post_init__(self) -> None:
        check_fields(
            self,
            delay=POSITIVE,
            memory=AT_LEAST_ONE,
            streak_beta=DECAY,
            kesten=NON_NEGATIVE,
            least_delay=POSITIVE,
            recovery=Range("[", 0, 1, "]"),
        )

    def update(self, ops: Any, x: Any, cosine: Any, relative_norm: Any, weight: Any) -> None:
        playing = ops.where(weight > 0, 1.0, 0.0)
        newest = playing * newest_weight(ops, ops.abs(x.count - 1), self.memory)
        x.cosine_mean_square = ops.lerp(x.cosine_mean_square, cosine * cosine, newest)
        coin = relative_norm * cosine / ops.sqrt(x.cosine_mean_square + TINY)
        x.streak = ops.lerp(x.streak, coin, playing * (1 - self.streak_beta))
        sure = ops.minimum(ops.maximum(x.streak, 0.0), 1.0)
        rounds = ops.where(x.renewed > 0, ops.minimum(x.rounds, x.count), x.rounds)
        rounds = rounds + weight * (1 - self.kesten * sure * sure * sure)
        x.rounds = ops.maximum(rounds, min(self.least_delay - self.delay, 0.0))
        x.swell = ops.lerp(x.swell, relative_norm * relative_norm, playing * (1 - self.streak_beta))
        doubt = 1 + self.suspicion * ops.maximum(x.swell - 1, 0.0)
        course = x.alignment * x.alignment * x.alignment
        coin = ops.minimum(coin / doubt, coin) + self.zigzag * ops.minimum(course, 0.0)
        gain = weight * coin * self.stake / (x.rounds + self.delay)
        gain = gain + playing * self.recovery * ops.maximum(course, 0.0) * x.drawdown
        x.drawdown = ops.maximum(x.drawdown - gain, 0.0)
        x.step_size = x.step_size * ops.exp(gain)
