"""Auto: a whitened direction, a step size found by coin betting, and its own schedule."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable
from contextlib import nullcontext
from functools import reduce
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot, unless_zero
from .._base.options import Range, optional, whole
from .._engine import TINY, Scalar, move, on_host
from . import auto_bettor as bettor
from .auto_direction import LARGE, Whitener, factor_slots, matrix_shape, start_factors

MOMENTUM = 0.82
VECTOR_STRIDE = 1.5
"""Biases and gains are few, and can take longer steps than matrices."""
NOISE = 1e-8
"""A vector's gradients count as rounding error when they are this small beside the model's."""
WARM_UP, DECAY = 0.05, 0.7
"""The shares of the run over which the schedule rises, and falls."""
BLIND_STEPS = 16
"""On an accelerator we can't see which step is the first real one, so this many act as if."""


def survey(ops: Any, x: Any) -> bettor.Survey:
    back = (x.start - x.weight) * ops.minimum(x.step, 1.0)
    return bettor.Survey(
        grads=x.grad * x.grad,
        moves=back * back,
        weights=x.weight * x.weight,
        onward=x.grad * back,
        inward=x.grad * x.weight,
    )


def remember(ops: Any, x: Any, *, beta: Any, young: bool = True) -> None:
    if young:
        x.start = ops.lerp(x.start, x.weight, ops.where(x.step > 1, 0.0, 1.0))
    x.momentum = ops.lerp(x.momentum, x.grad, 1 - beta)


def descend(x: Any, direction: Any, rate: Any, decay: Any) -> tuple[Any]:
    if decay is not None:
        # The start decays too, so that the bettor judges only what the gradients did.
        x.weight, x.start = (1 - rate * decay) * x.weight, (1 - rate * decay) * x.start
    x.weight = x.weight - rate * direction
    return (x.grad * direction,)


def move_matrix(ops: Any, x: Any, *, rate: Any, decay: Any) -> tuple[Any]:
    return descend(x, x.direction, rate, decay)


def move_vector(ops: Any, x: Any, *, rate: Any, decay: Any, beta: Any, eps: Any) -> tuple[Any]:
    remember(ops, x, beta=beta)
    x.mean_square = ops.lerp(x.mean_square, x.grad * x.grad, ops.maximum(2 / (x.step + 1), 0.01))
    direction = x.momentum / (1 - beta**x.step) / (ops.sqrt(x.mean_square) + eps)
    return descend(x, VECTOR_STRIDE * direction, rate, decay)


def schedule(ops: Any, taken: Scalar, total_steps: int | None) -> Scalar:
    """γ after `taken` steps: a linear rise, a plateau, and a linear fall whose last value holds."""
    if total_steps is None:
        return 1.0
    rising = (taken + 1) / max(round(WARM_UP * total_steps), 1)
    falling = ops.maximum(total_steps - taken, 1.0) / (DECAY * total_steps)
    return ops.minimum(ops.minimum(rising, falling), 1.0)


class Auto(FreeOptimizer):
    """Trains any model with no learning rate to tune.

    For a matrix W that started at W₀, with gradient G::

        M ← βM + (1 − β)G
        L ← average of G R⁻¹ Gᵀ          R ← average of Gᵀ L⁻¹ G
        U ← L^(−1/2) M R^(−1/2), scaled to a root mean square of 1/4
        W ← W − lr·γ·S·(U + λW)

    Vectors take Adam's direction. γ is the schedule. The step size S, one for the model, is the
    wealth of a bettor whose coin is ⟨G, W₀ − W⟩: it wins while longer steps would do better.
    While batch after batch asks for smaller weights, S falls and the weights are shrunk.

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
        gamma = schedule(ledger.ops, shared.taken, self.param_groups[0]["total_steps"])
        return [
            float(group["lr"]) * float(gamma) * min(float(shared.wealth), _cap(group))
            for group in self.param_groups
        ]

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        return matrix_shape(param) is not None

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("step", "momentum", "start", *(() if matrix_shape(param) else ("mean_square",)))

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
        self._last_lr = 0.0
        self._said: set[str] = set()

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger = self._ledger()
        ops, shared = ledger.ops, ledger.read()
        seen = bettor.Survey(*self._total([self._survey(batch, shared) for batch in batches]))
        sound = self._screen(ops, shared, ops.sqrt(seen.grads))
        if isinstance(sound, Tensor) or sound:
            self._check_schedule(batches[0].group, shared.taken)
            self._take_step(ops, shared, batches, sound, seen)
        ledger.write(shared)
        for group in self.param_groups:
            group["step_size"] = ops.minimum(shared.wealth, _cap(group))

    def _survey(self, batch: Batch, shared: Any) -> list[Scalar]:
        *squares, onward, inward = batch.run(survey, gate=self._gate(batch))
        # A group held at its cap would not follow the bettor, so it has no say.
        free = move(shared.wealth, batch.device) <= _cap(batch.group)
        return [*squares, onward * free, inward * free * batch.lr]

    def _take_step(
        self, ops: Any, shared: Any, batches: list[Batch], sound: Scalar, seen: bettor.Survey
    ) -> None:
        device = self._ledger().device
        before = ops.where(sound, shared.taken - 1, shared.taken)
        if before == 0 if on_host(device) else self._screened <= BLIND_STEPS:
            typical = bettor.typical_size(batches, device)
            first = typical * bettor.first_share(batches)
            shared.typical = ops.where(before == 0, typical, shared.typical)
            shared.wealth = ops.where(before == 0, first, shared.wealth)
        # A bettor that no group follows would grow rich without limit.
        highest = max(_cap(batch.group) for batch in batches)
        shared.wealth = ops.minimum(shared.wealth, highest)
        gamma = schedule(ops, before, self.param_groups[0]["total_steps"])
        count = sum(param.numel() for batch in batches for param in batch.params)
        shrink, promises = bettor.shrinkage(ops, shared, seen, count), []
        for batch in batches:
            size = gamma * ops.minimum(shared.wealth, _cap(batch.group))
            rate = batch.lr * move(size, batch.device)
            decay = unless_zero(batch.group["weight_decay"] + move(shrink, batch.device))
            slope = self._move(batch, shared, self._gate(batch, sound), rate=rate, decay=decay)
            promises.append([rate * slope / (1 - MOMENTUM)])
        (promised,) = self._total(promises)
        pace = gamma * reduce(ops.maximum, [move(batch.lr, device) for batch in batches])
        for name, new in bettor.bet(ops, shared, seen, promised, pace, highest).items():
            setattr(shared, name, ops.where(sound, new, getattr(shared, name)))

    def _move(self, batch: Batch, shared: Any, gate: Scalar, **step: Any) -> Scalar:
        """Update a batch's weights, and return ⟨G, U⟩."""
        if "mean_square" in batch.keys:
            eps = move(NOISE * shared.peak + TINY**0.5, batch.device)
            return batch.run(move_vector, gate=gate, beta=MOMENTUM, eps=eps, **step)[0]
        whitener = self._whiteners.get(batch)
        if whitener is None or not whitener.is_current(batch):
            whitener = self._whiteners[batch] = Whitener(batch)
        seeing = on_host(batch.device)
        young = whitener.youngest() < (1 if seeing else BLIND_STEPS)
        batch.run(remember, gate=gate, beta=MOMENTUM, young=young or not seeing)
        if young:
            bettor.set_strides(batch, move(shared.typical, batch.device))
        # Inference mode makes small operations cheaper, but DTensors don't work under it.
        with nullcontext() if batch.peers else torch.inference_mode():
            directions = whitener.directions(batch, move(shared.taken, batch.device), gate)
        return batch.run(move_matrix, gate=gate, extra={"direction": directions}, **step)[0]

    def _check_schedule(self, group: Group, taken: Scalar) -> None:
        if (total_steps := group["total_steps"]) is None:
            return
        if isinstance(lr := group["lr"], Tensor):
            decays = "initial_lr" in group
        else:
            decays = group is self.param_groups[0] and lr < self._last_lr
            self._last_lr = lr if group is self.param_groups[0] else 0.0
        if decays:
            self._say(
                "Auto has total_steps and its lr is being lowered, so the decay applies twice. "
                "Leave out either total_steps or the scheduler"
            )
        if (self._screened if isinstance(taken, Tensor) else taken) > total_steps:
            self._say(
                f"Auto has gone past total_steps={total_steps}, and its steps stay as short as "
                "the last one. To train on, raise total_steps in every group"
            )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)


def _cap(group: Group) -> float:
    return group["max_step_size"] or math.inf
