"""COCOB-Backprop (Orabona and Tommasi 2017, arXiv 1705.07795)."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import (
    Entries,
    FreeOptimizer,
    Group,
    ParamBucket,
    ParamsT,
    Slot,
    Spec,
    guard,
    squares,
    unless_zero,
)
from .._base.bucket import with_nonzero_lr
from .._base.free import NO_MOMENTUM
from .._base.migrations import name_shared_numbers
from .._base.options import NON_NEGATIVE, POSITIVE, optional
from .._base.sharding import largest_magnitude
from .._base.state import number_slot, widened_real
from .._engine import TINY, Scalar
from ..step_sizes.first_guess import FirstGuess, weight_stats
from ._gradient import gradient

STATE = ("largest_gradient", "gradient_sum", "reward", "outcome_sum")
FLATTENED_WEALTH = 0.01


def fraction(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return x.outcome_sum / ops.maximum(x.gradient_sum + largest, alpha * largest)


def bet(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return fraction(ops, x, largest, alpha) * (x.initial_wealth + x.reward / largest)


def cocob(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    peak_lr: Any,
    alpha: Any,
    eps: Any,
    eps_scale: Any,
    weight_decay: Any,
    gain: Any,
    reach: Any,
) -> None:
    grad = gain * gradient(x, weight_decay)
    largest = ops.maximum(x.largest_gradient, eps * eps_scale + TINY)
    old_bet = bet(ops, x, largest, alpha)
    # No weight is farther from its start than this. A larger bet was never really placed, as
    # when the weight is clamped from outside, and its winnings would compound for ever.
    limit = ops.abs(x.weight) + reach
    stake = ops.minimum(ops.maximum(old_bet, -limit), limit)

    x.largest_gradient = largest = ops.maximum(largest, ops.abs(grad))
    x.gradient_sum = x.gradient_sum + ops.abs(grad)
    x.reward = ops.maximum(x.reward - grad * stake, 0.0)
    x.outcome_sum = x.outcome_sum - grad
    x.weight = x.weight + lr / (peak_lr + TINY) * (bet(ops, x, largest, alpha) - old_bet)


def extend_reach(ops: Any, x: Any, *, wealth: Any, largest: Any) -> None:
    """`reach` is the largest starting weight, or 1. A tensor with `wealth` has started already."""
    x.reach = ops.maximum(x.reach, ops.where(wealth > 0, 0.0, largest))


class Game(NamedTuple):
    """Each weight's game, in tensors of the parameter's shape."""

    wealth: Tensor
    """What the bettor has to bet with. It starts at 1 on fresh weights."""
    reward: Tensor
    """What it has won: its wealth, less the initial wealth."""
    fraction: Tensor
    """The signed share of its wealth that it bets, between −1 and 1."""
    bet: Tensor
    """fraction × wealth, which at a constant `lr` is the weight's distance from its start."""


class COCOB(FreeOptimizer):
    """Continuous coin betting: each weight bets on the sign of its next gradient.

    With L for `largest_gradient`, G for `gradient_sum`, R for `reward` and θ for `outcome_sum`::

        L ← max(L, |g|, eps)    G ← G + |g|    R ← max(R − g·bet, 0)    θ ← θ − g
        bet ← θ / max(G + L, αL) · (W₀ + R / L)
        w ← w + γ · (bet − old bet)

    The first step moves every weight by W₀/`alpha`. The initial wealth W₀ is 1, as published,
    unless a tensor is already trained. It is then as much smaller as `Auto`'s first step size.

    Args:
        lr: Only its ratios count, between groups and over time: γ is `lr` over its peak.
        alpha: Holds the bets down for about this many steps.
        eps: The least L.
        weight_decay: Adds this multiple of the weight to its gradient.
        wealth: W₀ for every tensor, fresh or trained. A group may have its own.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.COCOB([weight])
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     (weight - 5).square().sum().backward()
    ...     optimizer.step()
    >>> round(weight.item(), 2), round(optimizer.game(weight).bet.item(), 2)
    (5.0, 4.0)
    """

    _spec = Spec(
        {"alpha": NON_NEGATIVE, "wealth": optional(POSITIVE)},
        optional=("wealth", "momentum"),
        scalars={**guard.START, **guard.PEAK_LR, "reach": 1.0},
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        alpha: float = 100.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        wealth: float | None = None,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, wealth=wealth)
        super().__init__(params, defaults | NO_MOMENTUM, compact, executor)

    @torch.no_grad()
    def game(self, param: Tensor) -> Game:
        """The game that `param`'s weights are playing, in the units of the weights."""
        group = self._group_of(param)
        state = self.state.get(param) or dict.fromkeys(STATE, torch.zeros_like(param))
        x = SimpleNamespace(**{key: widened_real(state[key]) for key in STATE})
        largest = x.largest_gradient.clamp(min=TINY)
        reward, share = x.reward / largest, fraction(torch, x, largest, group["alpha"])
        initial = float(state.get("initial_wealth", 0)) or group["wealth"] or 1.0
        return Game(initial + reward, reward, share, share * (initial + reward))

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return STATE

    def _ignores_zeros(self, group: Group) -> bool:
        return not group["weight_decay"]

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        wealth = number_slot(param)._replace(in_rules=True)
        return {**super()._slots(group, param), "initial_wealth": wealth}

    def _migrate(self, group: Group, entries: Entries) -> None:
        if not any(self.state.values()):
            # The run starts anew, perhaps from other weights.
            self._discounts.clear()
        for _, state in entries:
            if "shared" in state:
                state["initial_wealth"] = 1.0
        name_shared_numbers(entries, self._spec.scalars, "reach")

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._squared_norm: Scalar = None
        self._discounts: dict[Tensor, Scalar] = {}

    def _update(self, buckets: list[ParamBucket]) -> None:
        if not (buckets := with_nonzero_lr(buckets)):
            return
        (total,) = self._total(buckets, [bucket.run(squares) for bucket in buckets])
        # In the backward pass, the whole gradient's norm is known only when the step ends.
        whole = self._backward is None
        shared = self._judge(
            buckets, squared_norm=total, highest_lr=self._highest_lr(), record=whole
        )
        for bucket in buckets:
            for param, state in bucket.newcomers("initial_wealth"):
                shared.reach = self._start(bucket.group, param, state["initial_wealth"])
        for bucket in buckets:
            group = bucket.group
            bucket.run(
                cocob,
                gate=bucket.gate,
                lr=bucket.lr,
                peak_lr=shared.peak_lr,
                alpha=group["alpha"],
                eps=group["eps"],
                eps_scale=shared.eps_scale,
                weight_decay=unless_zero(group["weight_decay"]),
                gain=shared.gain,
                reach=shared.reach,
            )
        if whole:
            self._report(shared)
        else:
            before = [] if self._squared_norm is None else [[self._squared_norm]]
            (self._squared_norm,) = self._add([*before, [total]])

    def _finish_step(self) -> None:
        if self._squared_norm is not None:
            total, self._squared_norm = self._squared_norm, None
            self._report(self._judge([], squared_norm=total))

    def _start(self, group: Group, param: Tensor, wealth: Tensor) -> Scalar:
        """Give a tensor its initial wealth, unless it has one already. Returns the new `reach`."""
        largest = largest_magnitude(param)
        reach = self._scalars().update(extend_reach, wealth=wealth, largest=largest).reach
        wealth.copy_(torch.where(wealth == 0, group["wealth"] or self._discount(param), wealth))
        return reach

    def _discount(self, param: Tensor) -> Scalar:
        """All that have yet to start are looked at together, since small tensors follow the rest.

        Flattened weights don't show whether they are trained, and a low start is the safe one.
        """
        if param not in self._discounts:
            pairs = [(p, group) for group in self.param_groups for p in group["params"]]
            pairs = [(p, g) for p, g in pairs if p.requires_grad or p.grad is not None]
            pairs = [(p, g) for p, g in pairs if p not in self._discounts]
            discounts: Sequence[Scalar] = [FLATTENED_WEALTH] * len(pairs)
            if not self._is_flattened():
                discounts = FirstGuess().discounts([weight_stats(*pair) for pair in pairs])
            self._discounts |= zip((p for p, _ in pairs), discounts, strict=True)
        return self._discounts[param]
