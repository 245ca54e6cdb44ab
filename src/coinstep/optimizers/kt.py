"""The Krichevsky–Trofimov bettor (Orabona and Pál 2016, arXiv 1602.04128)."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, unless_zero
from .._base.options import NON_NEGATIVE, POSITIVE
from .._engine import TINY
from ._gradient import gradient


def measure(ops: Any, x: Any, *, weight_decay: Any) -> tuple[Any, ...]:
    grad, outcomes = gradient(x, weight_decay), x.outcome_sum
    return grad * grad, grad * outcomes, outcomes * outcomes, x.weight * x.weight


def kt(
    ops: Any, x: Any, *, lr: Any, bound: Any, old_stake: Any, stake: Any, weight_decay: Any
) -> None:
    outcome = gradient(x, weight_decay) * (-1 / bound)
    # The new bet less the old, arranged so that two large numbers are never subtracted.
    x.weight = x.weight + lr * stake * outcome + lr * (stake - old_stake) * x.outcome_sum
    x.outcome_sum = x.outcome_sum + outcome


class KT(FreeOptimizer):
    """The plain coin-betting game: one bettor, whose bet is the whole model's displacement.

    With θ for `outcome_sum`, W for the wealth and t for the rounds played::

        c = −g / max(bound, the largest ‖g‖ so far)
        W ← W + ⟨c, bet⟩    θ ← θ + c    bet ← W·θ / (t + 1)
        w ← w + lr · (bet − old bet)

    It suits convex problems, and learning how betting works. For networks use `Auto`.

    Args:
        w: The starting wealth, in the units of the weights.
        weight_decay: Adds this multiple of the weight to its gradient.
        lr: A multiplier on the moves, for schedules and groups.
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

    _ranges: ClassVar = {"w": POSITIVE, "bound": NON_NEGATIVE}
    _model_wide = ("w", "bound")
    _shared_start: ClassVar = {
        **FreeOptimizer._shared_start,
        **{"growth": 1.0, "rounds": 0.0, "reach": 1.0},
    }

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
        super().__init__(params, defaults, compact, executor)

    @property
    def wealth(self) -> float:
        """What the bettor has to bet with."""
        return float(self.param_groups[0]["w"] * self._ledger().read().growth)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("outcome_sum",)

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger, options = self._ledger(), self.param_groups[0]
        ops, shared = ledger.ops, ledger.read()
        decays = [unless_zero(batch.group["weight_decay"]) for batch in batches]
        grads, agreement, outcomes, weights = self._total(
            [b.run(measure, weight_decay=d) for b, d in zip(batches, decays, strict=True)]
        )
        sound = self._screen(ops, shared, ops.sqrt(grads))
        bound = ops.maximum(shared.peak, options["bound"]) + TINY
        old_stake = options["w"] * shared.growth / (shared.rounds + 1)

        # The model is never farther than twice `reach` from its start. A larger bet was not really
        # placed, as when weights are clamped from outside, and would compound for ever.
        reach = ops.maximum(shared.reach, ops.sqrt(weights))
        placed = 1 / ops.maximum(old_stake * ops.sqrt(outcomes) / (2 * reach), 1.0)
        gain = -agreement / bound / (shared.rounds + 1) * placed
        shared.growth = ops.where(sound, shared.growth * (1 + gain), shared.growth)
        shared.reach = ops.where(sound, reach, shared.reach)
        shared.rounds = ops.where(sound, shared.rounds + 1, shared.rounds)
        ledger.write(shared)

        stakes = {
            "old_stake": old_stake,
            "stake": options["w"] * shared.growth / (shared.rounds + 1),
        }
        for batch, decay in zip(batches, decays, strict=True):
            gate = self._gate(batch, sound)
            batch.run(kt, gate=gate, lr=batch.lr, bound=bound, weight_decay=decay, **stakes)
