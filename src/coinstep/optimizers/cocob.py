"""COCOB-Backprop (Orabona and Tommasi 2017, arXiv 1705.07795)."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot, guard, squares, unless_zero
from .._base.free import NO_MOMENTUM, PEAK_LR
from .._base.options import NON_NEGATIVE, POSITIVE, optional
from .._base.sharding import largest_magnitude
from .._base.state import number_slot
from .._engine import TINY, Scalar, move
from ..step_sizes.first_guess import FirstGuess, look_at_param
from ._gradient import gradient

STATE = ("largest_gradient", "gradient_sum", "reward", "outcome_sum")
FLATTENED_WEALTH = 0.01


def fraction(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return x.outcome_sum / ops.maximum(x.gradient_sum + largest, alpha * largest)


def bet(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return fraction(ops, x, largest, alpha) * (x.initial_wealth + x.reward / largest)


def cocob(
    ops: Any, x: Any, *, lr: Any, alpha: Any, eps: Any, weight_decay: Any, gain: Any, reach: Any
) -> None:
    grad = gain * gradient(x, weight_decay)
    largest = ops.maximum(x.largest_gradient, eps)
    old_bet = bet(ops, x, largest, alpha)
    # No weight is farther from its start than this. A larger bet was never really placed, as
    # when the weight is clamped from outside, and its winnings would compound for ever.
    limit = ops.abs(x.weight) + reach
    stake = ops.minimum(ops.maximum(old_bet, -limit), limit)

    x.largest_gradient = largest = ops.maximum(largest, ops.abs(grad))
    x.gradient_sum = x.gradient_sum + ops.abs(grad)
    x.reward = ops.maximum(x.reward - grad * stake, 0.0)
    x.outcome_sum = x.outcome_sum - grad
    x.weight = x.weight + lr * (bet(ops, x, largest, alpha) - old_bet)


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

    _ranges: ClassVar = {"alpha": NON_NEGATIVE, "wealth": optional(POSITIVE)}
    _optional_options = ("wealth", "momentum")
    _shared_start: ClassVar = {**guard.START, **PEAK_LR, "reach": 1.0}
    _format_1_numbers = ("reach",)
    _steps_in_backward = True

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
        held = [torch.view_as_real(state[k]) if param.is_complex() else state[k] for k in STATE]
        wide = [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in held]
        x = SimpleNamespace(**dict(zip(STATE, wide, strict=True)))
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

    def _migrate(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        if "shared" in state:
            state["initial_wealth"] = 1.0
        super()._migrate(group, param, state)

    def _check_params(self) -> None:
        if not any(self.state.values()):
            self._discounts.clear()

    def _forget(self) -> None:
        super()._forget()
        self._open: tuple[Any, Scalar] | None = None
        self._discounts: dict[Tensor, Scalar] = {}

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger = self._ledger()
        ops, (shared, before) = ledger.ops, self._open or (ledger.read(), 0.0)
        (total,) = self._total(batches, [batch.run(squares) for batch in batches])
        if self._backward is None:
            verdict = self._judge(ops, shared, total)
        else:
            # The whole gradient's norm is known only when the step ends.
            self._open = shared, before + total
            verdict = guard.judge(ops, shared, ops.sqrt(total))
        rates = self._relative_rates(ops, shared, ledger.device)
        eps_scale = verdict.eps_scale(ops)
        for batch in batches:
            for param in batch.newcomers(verdict.accepted):
                self._join(batch.group, param, shared)
        for batch in batches:
            group = batch.group
            batch.run(
                cocob,
                gate=self._gate(batch, verdict.accepted),
                lr=rates[id(group)],
                alpha=group["alpha"],
                eps=group["eps"] * eps_scale + TINY,
                weight_decay=unless_zero(group["weight_decay"]),
                gain=verdict.clip * verdict.boost,
                reach=shared.reach,
            )
        if self._open is None:
            self._close(shared)

    def _settle(self) -> None:
        if self._open is not None:
            (shared, total), self._open = self._open, None
            self._judge(self._ledger().ops, shared, total)
            self._close(shared)

    def _join(self, group: Group, param: Tensor, shared: Any) -> None:
        """Give a tensor its initial wealth, unless it has one from a checkpoint."""
        ledger, wealth = self._ledger(), self.state[param]["initial_wealth"]
        unset = move(wealth, ledger.device) == 0
        if unset is False:
            return
        largest = move(largest_magnitude(param), ledger.device)
        shared.reach = ledger.ops.maximum(shared.reach, ledger.ops.where(unset, largest, 0.0))
        initial = group["wealth"] or self._discount(param)
        wealth.copy_(torch.where(wealth == 0, initial, wealth))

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
                discounts = FirstGuess().discounts([look_at_param(*pair) for pair in pairs])
            self._discounts |= zip((p for p, _ in pairs), discounts, strict=True)
        return self._discounts[param]
