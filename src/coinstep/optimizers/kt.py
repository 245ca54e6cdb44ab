"""The Krichevsky–Trofimov bettor (Orabona and Pál 2016, arXiv 1602.04128)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import Entries, FreeOptimizer, Group, ParamBucket, ParamsT, Spec, guard, unless_zero
from .._base.bucket import with_nonzero_lr
from .._base.free import NO_MOMENTUM
from .._base.migrations import name_shared_numbers
from .._base.options import NON_NEGATIVE, POSITIVE
from .._base.shared import commit
from .._engine import TINY
from ._gradient import gradient

SUMS = ("squared_norm", "grad_dot_outcomes", "outcome_squares", "weight_squares")


def measure(ops: Any, x: Any, *, weight_decay: Any) -> tuple[Any, ...]:
    grad, outcomes = gradient(x, weight_decay), x.outcome_sum
    return grad * grad, grad * outcomes, outcomes * outcomes, x.weight * x.weight


def play_round(
    ops: Any,
    x: Any,
    *,
    w: Any,
    bound: Any,
    grad_dot_outcomes: Any,
    outcome_squares: Any,
    weight_squares: Any,
    **for_the_guard: Any,
) -> None:
    """The rule for the model's numbers. The wealth is `w` times `growth`."""
    guard.judge(ops, x, **for_the_guard)
    x.bound = ops.maximum(x.peak, bound) / x.clip + TINY
    x.old_stake = w * x.growth / (x.rounds + 1)
    # The model is never farther than twice `reach` from its start. A larger bet was not really
    # placed, as when weights are clamped from outside, and would compound for ever.
    reach = ops.maximum(x.reach, ops.sqrt(weight_squares))
    placed = 1 / ops.maximum(x.old_stake * ops.sqrt(outcome_squares) / (2 * reach), 1.0)
    gain = -grad_dot_outcomes / x.bound / (x.rounds + 1) * placed
    commit(ops, x, x.accepted > 0, growth=x.growth * (1 + gain), reach=reach, rounds=x.rounds + 1)
    x.stake = w * x.growth / (x.rounds + 1)


def kt(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    peak_lr: Any,
    bound: Any,
    old_stake: Any,
    stake: Any,
    weight_decay: Any,
) -> None:
    outcome, rate = gradient(x, weight_decay) * (-1 / bound), lr / (peak_lr + TINY)
    # The new bet less the old, arranged so that two large numbers are never subtracted.
    x.weight = x.weight + rate * stake * outcome + rate * (stake - old_stake) * x.outcome_sum
    x.outcome_sum = x.outcome_sum + outcome


class KT(FreeOptimizer):
    """The plain coin-betting game: one bettor, whose bet is the whole model's displacement.

    With θ for `outcome_sum`, W for the wealth and t for the rounds played::

        c = −g / max(bound, the largest ‖g‖ so far)
        W ← W + ⟨c, bet⟩    θ ← θ + c    bet ← W·θ / (t + 1)
        w ← w + γ · (bet − old bet)

    It suits convex problems, and learning how betting works. For networks use `Auto`.

    Args:
        w: The starting wealth, in the units of the weights.
        weight_decay: Adds this multiple of the weight to its gradient.
        lr: Only its ratios count, between groups and over time: γ is `lr` over its peak.
        bound: A known bound on the gradient's norm. The textbook game has 1; 0 learns it.

    >>> import coinstep, torch
    >>> weight = torch.tensor([0.0], requires_grad=True)
    >>> optimizer = coinstep.KT([weight], w=1.0)
    >>> for _ in range(3):
    ...     optimizer.zero_grad()
    ...     (weight - 10).abs().sum().backward()
    ...     optimizer.step()
    >>> weight.item(), optimizer.wealth
    (1.875, 2.5)
    """

    _spec = Spec(
        {"w": POSITIVE, "bound": NON_NEGATIVE},
        model_wide=("w", "bound"),
        optional=("momentum",),
        scalars={**guard.START, **guard.PEAK_LR, "growth": 1.0, "rounds": 0.0, "reach": 1.0},
        needs_all_gradients=True,
    )

    def __init__(
        self,
        params: ParamsT,
        w: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        lr: float | Tensor = 1.0,
        bound: float = 0.0,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(lr=lr, w=w, weight_decay=weight_decay, bound=bound)
        super().__init__(params, defaults | NO_MOMENTUM, compact, executor)

    @property
    def wealth(self) -> float:
        """What the bettor has to bet with."""
        return float(self.param_groups[0]["w"] * self._saved_scalars().growth)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("outcome_sum",)

    def _migrate(self, group: Group, entries: Entries) -> None:
        name_shared_numbers(entries, self._spec.scalars, "growth", "rounds", "reach")

    def _update(self, buckets: list[ParamBucket]) -> None:
        if not (buckets := with_nonzero_lr(buckets)):
            return
        decays = {bucket: unless_zero(bucket.group["weight_decay"]) for bucket in buckets}
        sums = [bucket.run(measure, weight_decay=decay) for bucket, decay in decays.items()]
        shared = self._judge(
            buckets,
            play_round,
            ("bound", "old_stake", "stake"),
            w=self.param_groups[0]["w"],
            bound=self.param_groups[0]["bound"],
            highest_lr=self._highest_lr(),
            **dict(zip(SUMS, self._total(buckets, sums), strict=True)),
        )
        for bucket, decay in decays.items():
            bucket.run(
                kt,
                gate=bucket.gate,
                lr=bucket.lr,
                peak_lr=shared.peak_lr,
                bound=shared.bound,
                old_stake=shared.old_stake,
                stake=shared.stake,
                weight_decay=decay,
            )
        self._report(shared)
