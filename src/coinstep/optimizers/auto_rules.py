"""`Auto`'s settings, and the passes of its step that join its parts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from .._base import guard
from .._base.averages import newest_weight
from .._base.matrices import is_matrix
from .._base.options import AT_LEAST_ONE, DECAY, POSITIVE, Range, check_fields
from .._base.shared import commit
from .._engine import TINY, Rule
from ..directions import Adam, Caution, Direction, Momentum, Soap
from ..directions.caution import damped
from ..directions.direction import clipped_gradient
from ..schedules import LinearDecay
from ..step_sizes import Bettor, FirstGuess, LearnedDecay, StepSizeRule
from ..step_sizes.first_guess import UNSET

SETTLING = 3
"""A tensor's unit is the least of this many first gradients, in case one of them is wild."""
LEAST_SPIKE = 9
"""Gradient number t is clipped to √max(t, this) times the recent root mean square."""
MEMORY = 4
"""That root mean square covers the last quarter of the run."""
LARGE, SURGE_WEIGHT, SURGE = 2.0, 0.25, 0.75
"""The task has changed if gradients of over twice that size make up this share of an average that
gives the newest this weight. That takes five in a row."""


@dataclass(frozen=True)
class AutoConfig:
    """Everything that `Auto` leaves no option for. Each part can be swapped on its own.

    Args:
        matrices: the direction of tensors with two or more dimensions.
        vectors: the direction of the others.
        first_guess: gives each tensor its first step size.
        step_size: corrects it as the run goes.
        curve: the warm-up and the decay.
        momentum: averages the gradients for the direction.
        caution: notices a game, as between a GAN's networks, and damps its cycles.
        decay: shrinks a matrix while that lowers the loss.
        alignment_beta: what is left after a step of a tensor's `alignment`, the average cosine
            between its gradient and its momentum. Each gradient counts by its norm.
        sampled_from: from this many weights, a tensor's cosines and average, and a game's mask
            and pull, are only for the steps that its direction samples. The others read less.
        renewed_count: when the task changes, a tensor goes on as if it had taken only this many
            steps, so that its averages forget the old task. Infinity turns that off.
        host_trust: at a share r of its peak `lr`, a bet counts as r to this power.
        scheduled_steps: for the first guess, the length of a run that only a scheduler knows.
        average_memory: `averaged()` covers the last `1 / average_memory` of the run.
        decay_epochs: with `epochs`, fresh matrices decay with a timescale of this many epochs.

    >>> import coinstep, torch
    >>> config = coinstep.AutoConfig(matrices=coinstep.directions.Soap(block_size=256))
    >>> coinstep.Auto(torch.nn.Linear(2, 2).parameters(), config=config).config.momentum.beta
    0.65
    """

    matrices: Direction = Soap()  # noqa: RUF009  (frozen, as are the seven below)
    vectors: Direction = Adam()  # noqa: RUF009
    first_guess: FirstGuess = FirstGuess()  # noqa: RUF009
    step_size: StepSizeRule = Bettor()  # noqa: RUF009
    curve: LinearDecay = LinearDecay()  # noqa: RUF009
    momentum: Momentum = Momentum()  # noqa: RUF009
    caution: Caution = Caution()  # noqa: RUF009
    decay: LearnedDecay = LearnedDecay()  # noqa: RUF009
    alignment_beta: float = 0.95
    sampled_from: int = 1 << 19
    renewed_count: float = 20.0
    host_trust: float = 0.3
    scheduled_steps: float = 200.0
    average_memory: float = 12.0
    decay_epochs: float = 1.5

    def __post_init__(self) -> None:
        check_fields(
            self,
            alignment_beta=DECAY,
            renewed_count=Range("(", SETTLING, math.inf, "]"),
            average_memory=AT_LEAST_ONE,
            decay_epochs=POSITIVE,
        )

    @property
    def numbers(self) -> tuple[str, ...]:
        """What the parts keep for each tensor."""
        return (*self.step_size.state, *self.caution.state, *self.decay.state)

    def direction(self, param: Tensor) -> Direction:
        return self.matrices if is_matrix(param) else self.vectors

    def is_huge(self, param: Tensor) -> bool:
        return is_matrix(param) and param.numel() >= self.sampled_from


SUMS = (
    "grad_squares",
    *("momentum_squares", "grad_dot_momentum"),
    *("weight_squares", "grad_dot_weight"),
    *("displacement_squares", "grad_dot_displacement"),
)
COSINES = ("momentum_cosine", "weight_cosine", "displacement_cosine")


def measure(ops: Any, x: Any) -> list[Any]:
    terms = [x.grad * x.grad, x.momentum * x.momentum, x.grad * x.momentum]
    terms += [x.weight * x.weight, x.grad * x.weight]
    # The start has shrunk with the rest, and the bettor answers only for the steps.
    back = x.start * (1 - x.shrunk) - x.weight
    return [*terms, back * back, x.grad * back]


def renew_cosines(ops: Any, x: Any, sampled: Any) -> None:
    """Between the gradient and the other tensors in `SUMS`. Unless `sampled`, the last hold."""
    for key in COSINES:
        name = key.removesuffix("_cosine")
        norms = ops.sqrt(x.grad_squares) * ops.sqrt(getattr(x, f"{name}_squares"))
        commit(ops, x, sampled, **{key: getattr(x, f"grad_dot_{name}") / (norms + TINY)})
    commit(ops, x, sampled, weight_rms=ops.sqrt(x.weight_squares / x.size))


def limit_gradient(ops: Any, x: Any, moving: Any) -> Any:
    """Set `gain`, which clips the gradient and puts it in the tensor's unit.

    Returns its norm over the root mean square of the recent ones.
    A spike counts, but can't drown the averages. Each raises the limit, so that large gradients
    which keep coming soon count in full.
    """
    square = ops.where(moving, x.grad_squares / x.size, 1.0)
    least = ops.where(x.count > 1, ops.minimum(x.grad_unit, ops.sqrt(square)), ops.sqrt(square))
    x.grad_unit = ops.where(moving & (x.count <= SETTLING), least, x.grad_unit)
    relative = square / (x.grad_unit * x.grad_unit + TINY)
    limit = ops.maximum(x.count, LEAST_SPIKE) * x.grad_mean_square
    kept = ops.where(moving, ops.where(x.count > 1, ops.minimum(relative, limit), 1.0), 0.0)
    newest = x.moving * newest_weight(ops, x.count, MEMORY)
    x.grad_mean_square = ops.lerp(x.grad_mean_square, kept, newest)
    x.gain = ops.sqrt(kept / square)
    return ops.sqrt(kept / (x.grad_mean_square + TINY))


def notice_change(ops: Any, x: Any, relative_norm: Any, renewed_count: float) -> None:
    """A lone large gradient is a rare example, but a run of them is a new task."""
    x.surge = ops.lerp(x.surge, ops.where(relative_norm > LARGE, 1.0, 0.0), x.moving * SURGE_WEIGHT)
    x.renewed = ops.where((x.surge > SURGE) & (x.count > renewed_count), x.moving, 0.0)
    x.count = ops.where(x.renewed > 0, renewed_count, x.count)


def follow_schedule(
    ops: Any, x: Any, curve: LinearDecay, *, total_steps: Any, present_lr: Any, highest_lr: Any
) -> tuple[Any, Any]:
    """γ for each unit of a group's `lr`, and the level of the host's curve, from 0 to 1."""
    own = 1.0 if total_steps is None else curve.decay(ops, x.taken, total_steps)
    finishing = x.finish_slope * ops.maximum(x.finish_at - x.taken, 1.0)
    own = ops.where(x.finish_at > 0, finishing, own)
    peak = ops.maximum(x.peak_lr, highest_lr) + TINY
    level = present_lr / peak
    return ops.minimum(own / (level + TINY), 1.0) / peak, level


def finish(ops: Any, x: Any, *, steps: Any, level: Any) -> None:
    x.finish_at, x.finish_slope = x.taken + steps, level / steps


@cache
def open_step(config: AutoConfig) -> Rule:
    """The rule for the model's numbers."""

    def rule(ops: Any, x: Any, *, squared_norm: Any, **schedule: Any) -> None:
        per_lr, level = follow_schedule(ops, x, config.curve, **schedule)
        # Each tensor limits its own spikes, so the guard only skips and reports.
        guard.judge(ops, x, squared_norm=squared_norm, highest_lr=schedule["highest_lr"])
        x.gamma_per_lr = ops.where(x.accepted > 0, per_lr, 0.0)
        # A host's warm-up and cosine spend long at low rates, and the bettors must not sleep there.
        x.trust = (level + TINY) ** (config.host_trust - 1)

    return rule


@cache
def choose_rates(config: AutoConfig) -> Rule:
    """The rule for each tensor's numbers. It returns the step size's share of its mean."""

    def rule(
        ops: Any,
        x: Any,
        *,
        lr: Any,
        gamma_per_lr: Any,
        trust: Any,
        cap: Any,
        taken: Any,
        epochs_per_step: Any,
        unsampled: Any,
        cycling: Any,
        matrices: Any,
    ) -> tuple[Any]:
        # False also for a gradient that is not finite, since γ is then 0.
        gamma = lr * gamma_per_lr
        moving = gamma * x.grad_squares > 0
        x.moving = ops.where(moving, 1.0, 0.0)
        x.count, x.last_moved = x.count + x.moving, ops.where(moving, taken, x.last_moved)
        x.gamma = gamma * x.moving * config.curve.warm_up(ops, x.count)
        relative_norm = limit_gradient(ops, x, moving)
        notice_change(ops, x, relative_norm, config.renewed_count)
        sampled = moving & (x.is_huge * unsampled < 1)
        renew_cosines(ops, x, sampled)
        # Between the examples of a rare class, gradients are faint and all alike.
        turn = ops.minimum(relative_norm * (1 - config.alignment_beta), 1.0)
        x.alignment = ops.lerp(x.alignment, x.momentum_cosine, turn)
        # A large gradient may begin a new task.
        config.caution.observe(ops, x, ops.where(relative_norm > LARGE, 0.0, relative_norm), taken)
        x.newest, x.nesterov = config.momentum.weights(ops, x)
        # Once the data comes round again, the coin rewards memorising it.
        epochs = epochs_per_step * x.count
        weight = ops.where(x.count > 1, trust * x.gamma / (1 + epochs * epochs), 0.0)
        config.step_size.update(ops, x, x.displacement_cosine, relative_norm, weight)
        x.step_size = ops.minimum(x.step_size, cap)
        x.rate = x.gamma * x.step_size
        radial = x.is_matrix * x.weight_cosine
        x.shrink = config.decay.share(ops, x, radial, relative_norm, x.weight_rms)
        # The steps that the average has missed pass their weight on to the next that it sees.
        newest = x.moving * newest_weight(ops, x.count, config.average_memory)
        due = x.unaveraged + newest * (1 - x.unaveraged)
        x.recency = ops.where(sampled, due, 0.0)
        x.unaveraged = due - x.recency
        config.caution.respond(ops, x, cycling, matrices)
        return (x.step_size * x.share,)

    return rule


def _update_of(ops: Any, x: Any, direction: Direction) -> Any:
    """The direction's elementwise work on Nesterov's momentum."""
    grad = clipped_gradient(ops, x)
    x.momentum = ops.lerp(x.momentum, grad, x.newest)
    return direction.transform(ops, x, grad, ops.lerp(x.momentum, grad, x.nesterov))


@cache
def fill_buffers(direction: Direction) -> Rule:
    """The pass ahead of a direction's work on whole tensors."""

    def rule(ops: Any, x: Any, *, signal: bool) -> None:
        if signal:
            x.signal = direction.signal(ops, x)
        x.update = _update_of(ops, x, direction)

    return rule


@cache
def descend(direction: Direction | None) -> Rule:
    """The pass that moves the weights: along an elementwise `direction`, or else the buffer."""

    def rule(
        ops: Any,
        x: Any,
        *,
        matrix: bool,
        sampled: bool,
        weight_decay: Any,
        epoch_decay: Any,
        cap: Any,
    ) -> None:
        """`cap` is None unless the tensors may be loose numbers, which each have their own size."""
        update = x.update if direction is None else _update_of(ops, x, direction)
        size = x.rate * x.scale
        if cap is not None:
            start = ops.where(ops.nonzero(x.start), ops.abs(x.start), UNSET)
            own = ops.maximum(ops.abs(x.weight), start)
            # The cap may be infinite while γ is 0.
            relative = ops.minimum(own * (size / (x.reference + TINY)), (x.gamma + TINY) * cap)
            size = ops.where(x.reference > 0, relative, size)
        if weight_decay is not None:
            x.weight = x.weight * (1 - x.rate * weight_decay)
        elif epoch_decay is not None and matrix:
            x.weight = x.weight * (1 - x.gamma * (1 - x.trained) * epoch_decay)
        step = damped(ops, x, update * size) if matrix and sampled else update * size
        step = step + x.weight * x.shrink if matrix else step
        # Rotating spreads an update to weights that have had no gradient, and those must stay.
        x.weight = x.weight - ops.where(ops.nonzero(x.momentum), step, 0.0)
        if sampled:
            # As a displacement, the average needs few digits.
            x.average = ops.lerp(x.average, x.weight - x.start, x.recency)

    return rule
