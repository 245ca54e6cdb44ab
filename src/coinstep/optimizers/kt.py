"""The Krichevsky–Trofimov bettor (Orabona and Pál 2016, arXiv 1602.04128)."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, guard, unless_zero
from .._base.free import NO_MOMENTUM, PEAK_LR
from .._base.ledger import commit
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

    _ranges: ClassVar = {"w": POSITIVE, "bound": NON_NEGATIVE}
    _model_wide = ("w", "bound")
    _optional_options = ("momentum",)
    _shared_start: ClassVar = {**guard.START, **PEAK_LR, "growth": 1.0, "rounds": 0.0, "reach": 1.0}
    _format_1_numbers = ("growth", "rounds", "reach")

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
        return float(self.param_groups[0]["w"] * self._saved_numbers().growth)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("outcome_sum",)

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger, options = self._ledger(), self.param_groups[0]
        ops, shared = ledger.ops, ledger.read()
        decays = [unless_zero(batch.group["weight_decay"]) for batch in batches]
        grads, agreement, outcomes, weights = self._total(
            batches, [b.run(measure, weight_decay=d) for b, d in zip(batches, decays, strict=True)]
        )
        accepted, clip, peak, _ = self._judge(ops, shared, grads)
        bound = ops.maximum(peak, options["bound"]) / clip + TINY
        old_stake = options["w"] * shared.growth / (shared.rounds + 1)

        # The model is never farther than twice `reach` from its start. A larger bet was not really
        # placed, as when weights are clamped from outside, and would compound for ever.
        reach = ops.maximum(shared.reach, ops.sqrt(weights))
        placed = 1 / ops.maximum(old_stake * ops.sqrt(outcomes) / (2 * reach), 1.0)
        gain = -agreement / bound / (shared.rounds + 1) * placed
        growth, rounds = shared.growth * (1 + gain), shared.rounds + 1
        commit(ops, shared, accepted, growth=growth, reach=reach, rounds=rounds)

        rates = self._relative_rates(ops, shared, ledger.device)
        stakes = {"old_stake": old_stake, "stake": options["w"] * growth / (rounds + 1)}
        for batch, decay in zip(batches, decays, strict=True):
            gate, rate = self._gate(batch, accepted), rates[id(batch.group)]
            batch.run(kt, gate=gate, lr=rate, bound=bound, weight_decay=decay, **stakes)
        self._close(shared)
