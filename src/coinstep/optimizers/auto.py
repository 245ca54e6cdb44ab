"""Auto: a whitened direction, a step size found by coin betting, and its own schedule."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable
from functools import reduce
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot, unless_zero
from .._base.options import Range, optional, whole
from .._engine import TINY, Scalar, move
from . import auto_bettor as bettor
from .auto_direction import LARGE, Whitener, factor_slots, matrix_shape, start_factors

MOMENTUM = 0.85
VECTOR_MEMORY = 0.99
NOISE = 1e-7
"""A vector's gradients count as rounding error when they are this small beside the model's."""
WARM_UP = 0.05


def survey(ops: Any, x: Any) -> tuple[Any, Any]:
    return x.grad * x.grad, -x.grad * x.moved


def gather_momentum(ops: Any, x: Any, *, beta: Any) -> None:
    x.momentum = ops.lerp(x.momentum, x.grad, 1 - beta)


def descend(x: Any, direction: Any, rate: Any, decay: Any) -> tuple[Any]:
    if decay is not None:
        x.weight, x.moved = (1 - rate * decay) * x.weight, (1 - rate * decay) * x.moved
    x.weight, x.moved = x.weight - rate * direction, x.moved - rate * direction
    return (x.grad * direction,)


def move_matrix(ops: Any, x: Any, *, rate: Any, decay: Any) -> tuple[Any]:
    return descend(x, x.direction, rate, decay)


def move_vector(ops: Any, x: Any, *, rate: Any, decay: Any, beta: Any, eps: Any) -> tuple[Any]:
    gather_momentum(ops, x, beta=beta)
    weight = ops.maximum(2 / (x.step + 1), 1 - VECTOR_MEMORY)
    x.mean_square = ops.lerp(x.mean_square, x.grad * x.grad, weight)
    direction = x.momentum / (1 - beta**x.step) / (ops.sqrt(x.mean_square) + eps)
    return descend(x, direction, rate, decay)


def schedule(ops: Any, taken: Scalar, total_steps: int | None) -> Scalar:
    """A linear rise over the first 5% of the steps, then a linear fall that holds its last value."""
    if total_steps is None:
        return 1.0
    warm_up = max(round(WARM_UP * total_steps), 1)
    falling = ops.maximum(total_steps - taken, 1.0) / max(total_steps - warm_up, 1)
    return ops.minimum(ops.minimum((taken + 1) / warm_up, falling), 1.0)


class Auto(FreeOptimizer):
    """Trains any model with no learning rate to tune.

    For a matrix with gradient G, and Δ for the sum of its own moves::

        M ← βM + (1 − β)G
        L ← average of G R⁻¹ Gᵀ          R ← average of Gᵀ L⁻¹ G
        U ← L^(−1/2) M R^(−1/2), scaled to a root mean square of 1/4
        W ← W − lr·γ·S·(U + λW)

    Vectors take Adam's direction. γ is the schedule. The step size S, one for the model, is the
    wealth of a bettor whose coin is −⟨G, Δ⟩: it wins while longer steps would have done better.

    Args:
        total_steps: how many steps the run will take. Auto then warms up and decays by itself.
            Past the end it warns, and keeps the last, very small, multiplier. Leave it out when a
            scheduler or a trainer decays `lr`.
        lr: multiplies the step. Use it for a group that should move more slowly than the rest.
        weight_decay: λ, decoupled as in AdamW.
        max_step_size: a cap on S, for the whole model or for a group.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.Auto([weight], total_steps=200)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     (weight - 500).square().sum().backward()
    ...     optimizer.step()
    >>> round(weight.item()), optimizer.param_groups[0]["step_size"] > 1
    (500, True)
    """

    _ranges: ClassVar = {
        "total_steps": optional(whole(1)),
        "max_step_size": optional(Range("(", 0, math.inf, "]")),
    }
    _model_wide = ("total_steps",)
    _shared_start: ClassVar = {**FreeOptimizer._shared_start, **bettor.START}

    def __init__(
        self,
        params: ParamsT,
        total_steps: int | None = None,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        *,
        max_step_size: float | None = None,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            total_steps=total_steps,
            weight_decay=weight_decay,
            max_step_size=max_step_size,
            # A copy from the ledger, for loggers: S, capped.
            step_size=0.0,
        )
        super().__init__(params, defaults, compact, executor)

    def step_sizes(self) -> list[float]:
        """lr·γ·S for each group's next step, on the scale of AdamW's `lr`. 0 before the first."""
        ledger = self._ledger()
        shared = ledger.read()
        gamma = schedule(ledger.ops, shared.steps, self.param_groups[0]["total_steps"])
        return [
            float(group["lr"]) * float(gamma) * min(float(shared.wealth), _cap(group))
            for group in self.param_groups
        ]

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        return matrix_shape(param) is not None

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("step", "momentum", "moved", *(() if matrix_shape(param) else ("mean_square",)))

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        if shape := matrix_shape(param):
            slots |= factor_slots(param, *shape)
            if param.numel() >= LARGE and param.dtype.itemsize <= 4 and not param.is_complex():
                slots["momentum"] = Slot(torch.bfloat16)
        return slots

    def _start(self, group: Group, param: Tensor) -> None:
        if matrix_shape(param):
            start_factors(self.state[param])

    def _forget(self) -> None:
        super()._forget()
        self._whiteners: WeakKeyDictionary[Batch, Whitener] = WeakKeyDictionary()

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger = self._ledger()
        ops, shared = ledger.ops, ledger.read()
        squares, onward = self._total([self._survey(batch) for batch in batches])
        sound = self._screen(ops, shared, ops.sqrt(squares))
        if isinstance(sound, Tensor) or sound:
            self._take_step(ops, shared, batches, sound, onward)
        ledger.write(shared)
        for group in self.param_groups:
            group["step_size"] = ops.minimum(shared.wealth, _cap(group))

    def _survey(self, batch: Batch) -> list[Scalar]:
        batch._counted = True
        sums = batch.run(survey, gate=self._gate(batch))
        batch._counted = False
        return sums

    def _take_step(
        self, ops: Any, shared: Any, batches: list[Batch], sound: Scalar, onward: Scalar
    ) -> None:
        device = self._ledger().device
        if isinstance(shared.steps, Tensor) or not shared.steps:
            first = bettor.first_wealth(batches, device)
            shared.wealth = ops.where(sound & (shared.steps == 0), first, shared.wealth)
        # A bettor that no group listens to would grow rich without limit.
        shared.wealth = ops.minimum(shared.wealth, max(map(_cap, self.param_groups)))
        gamma = schedule(ops, shared.steps, self.param_groups[0]["total_steps"])
        promises = []
        for batch in batches:
            size = move(gamma * ops.minimum(shared.wealth, _cap(batch.group)), batch.device)
            promise = self._move(batch, size * batch.lr, self._gate(batch, sound), shared)
            promises.append([size * batch.lr * promise / (1 - MOMENTUM)])
        pace = gamma * reduce(ops.maximum, [move(batch.lr, device) for batch in batches])
        for name, new in bettor.bet(ops, shared, onward, *self._total(promises), pace).items():
            setattr(shared, name, ops.where(sound, new, getattr(shared, name)))

    def _move(self, batch: Batch, rate: Scalar, gate: Scalar, shared: Any) -> Scalar:
        """Update a batch's weights, and return ⟨G, U⟩."""
        step = {"gate": gate, "rate": rate, "decay": unless_zero(batch.group["weight_decay"])}
        if "mean_square" in batch.keys:
            eps = move(NOISE * shared.recent + TINY**0.5, batch.device)
            return batch.run(move_vector, beta=MOMENTUM, eps=eps, **step)[0]
        batch.run(gather_momentum, gate=gate, beta=MOMENTUM)
        whitener = self._whiteners.get(batch)
        if whitener is None or not whitener.is_current(batch):
            whitener = self._whiteners[batch] = Whitener(batch)
        directions = whitener.directions(batch, move(shared.steps + 1, batch.device), gate)
        return batch.run(move_matrix, extra={"direction": directions}, **step)[0]


def _cap(group: Group) -> float:
    return group["max_step_size"] or math.inf
