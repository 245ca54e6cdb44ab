"""COCOB-Backprop (Orabona and Tommasi 2017, arXiv 1705.07795)."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, guard, squares, unless_zero
from .._base.ledger import Ledger
from .._base.options import NON_NEGATIVE
from .._base.sharding import largest_magnitude
from .._engine import TINY, Scalar, move
from ._gradient import gradient

STATE = ("largest_gradient", "gradient_sum", "reward", "outcome_sum")


def fraction(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return x.outcome_sum / ops.maximum(x.gradient_sum + largest, alpha * largest)


def bet(ops: Any, x: Any, largest: Any, alpha: Any) -> Any:
    return fraction(ops, x, largest, alpha) * ((largest + x.reward) / largest)


def cocob(
    ops: Any, x: Any, *, lr: Any, alpha: Any, eps: Any, weight_decay: Any, reach: Any = None
) -> None:
    grad = gradient(x, weight_decay)
    largest = ops.maximum(x.largest_gradient, eps)
    stake = old_bet = bet(ops, x, largest, alpha)
    if reach is not None:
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
    """What the bettor has to bet with. It starts at 1."""
    reward: Tensor
    """What it has won: wealth − 1."""
    fraction: Tensor
    """The signed share of its wealth that it bets, between −1 and 1."""
    bet: Tensor
    """fraction × wealth, which at lr=1 is the weight's distance from its start."""


class COCOB(FreeOptimizer):
    """Continuous coin betting: each weight bets on the sign of its next gradient.

    With L for `largest_gradient`, G for `gradient_sum`, R for `reward` and θ for `outcome_sum`::

        L ← max(L, |g|, eps)    G ← G + |g|    R ← max(R − g·bet, 0)    θ ← θ − g
        bet ← θ / max(G + L, αL) · (L + R) / L
        w ← w + lr · (bet − old bet)

    The first step moves every weight by 1/`alpha`. That is too far for pretrained or very small
    weights: use `Auto` for those.

    Args:
        lr: A multiplier on the moves, for schedules and groups. It is not a rate to tune.
        alpha: Holds the bets down for about this many steps.
        eps: The least L.
        weight_decay: Adds this multiple of the weight to its gradient.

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

    _ranges: ClassVar = {"alpha": NON_NEGATIVE}
    _shared_start: ClassVar = {**FreeOptimizer._shared_start, "reach": 1.0}
    _lasting = ("skipped", "reach")
    _steps_in_backward = True
    _seen: tuple[Ledger, Any, Scalar] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        alpha: float = 100.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, compact, executor)

    @torch.no_grad()
    def game(self, param: Tensor) -> Game:
        """The game that `param`'s weights are playing, in the units of the weights."""
        alpha = self._group_of(param)["alpha"]
        state = self.state.get(param) or dict.fromkeys(STATE, torch.zeros_like(param))
        held = [torch.view_as_real(state[k]) if param.is_complex() else state[k] for k in STATE]
        wide = [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in held]
        x = SimpleNamespace(**dict(zip(STATE, wide, strict=True)))
        largest = x.largest_gradient.clamp(min=TINY)
        reward, share = x.reward / largest, fraction(torch, x, largest, alpha)
        return Game(1 + reward, reward, share, share * (1 + reward))

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return STATE

    def _ignores_zeros(self, group: Group) -> bool:
        return not group["weight_decay"]

    def _start(self, group: Group, param: Tensor) -> None:
        ledger = self._ledger()
        shared = ledger.read()
        shared.reach = ledger.ops.maximum(
            shared.reach, move(largest_magnitude(param), ledger.device)
        )
        ledger.write(shared)

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger = self._ledger()
        ops, shared = ledger.ops, ledger.read()
        (total,) = self._total([batch.run(squares) for batch in batches])
        self._seen = ledger, shared, total if self._seen is None else self._seen[2] + total
        norm = ops.sqrt(total)
        sound = guard.is_sound(ops, shared, norm)
        scale = guard.eps_scale(ops, ops.maximum(shared.peak, norm))
        for batch in batches:
            group = batch.group
            batch.run(
                cocob,
                gate=self._gate(batch, sound),
                lr=batch.lr,
                alpha=group["alpha"],
                eps=group["eps"] * scale + TINY,
                weight_decay=unless_zero(group["weight_decay"]),
                reach=shared.reach,
            )

    def _settle(self) -> None:
        # Stepping in the backward pass sees the whole gradient's norm only now.
        if self._seen is not None:
            (ledger, shared, total), self._seen = self._seen, None
            self._screen(ledger.ops, shared, ledger.ops.sqrt(total))
            ledger.write(shared)
