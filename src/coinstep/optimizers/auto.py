"""Auto: SOAP's direction, a step size for each tensor found by coin betting, and its own curve."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base import Entries, FreeOptimizer, Group, ParamBucket, ParamsT, Slot, Spec, guard
from .._base.bucket import with_nonzero_lr
from .._base.matrices import is_large, is_matrix, partition
from .._base.migrations import auto_from_format_1
from .._base.options import Range, optional, whole
from .._base.per_tensor import AGE, activate, number_slots, require_no_capture
from .._base.state import compact_slot
from .._engine import FloatOps, Rule, Scalar
from ..step_sizes.first_guess import weight_stats
from . import auto_rules as rules
from .auto_rules import AutoConfig
from .auto_step import NUMBERS, AutoStep

_STEPS = whole(1)
TRAINING_WEIGHTS = "training_weights"
"""Where the state holds the weights that train, while the model holds their average."""


class Auto(FreeOptimizer):
    """Trains any model with no learning rate to tune.

    For each tensor W, which started at W₀ and has gradient G::

        U ← SOAP's direction for a matrix, or Adam's for a vector
        S ← S · exp(stake · coin), where the coin has the sign of ⟨G, W₀ − W⟩
        W ← W − γ·S·(U + λW) − δW

    The step size S is the wealth of the tensor's own bettor, which wins while longer steps would
    do better. It starts low if the weights are already trained. γ is the schedule, and δ a decay
    that a matrix takes on while smaller weights would do better.

    Args:
        total_steps: how many steps the run will take; Auto then decays by itself. Past the end it
            warns, and keeps the last, very small, multiplier. Without it, let a scheduler decay
            `lr`, or use `averaged()` or `finish()`. With both, the lower of the two curves holds.
        lr: only its ratios count, between groups and over time. Its peak is taken as 1.
        weight_decay: λ, decoupled as in AdamW.
        epochs: how often the run sees its data. It sets the weight decay, unless `weight_decay`
            is given, and stops the step sizes from growing to memorise. It needs `total_steps`.
        max_step_size: a cap on S, for the whole model or for a group.
        config: the algorithm's parts and constants.
        betas: ignored, as are `eps`, `fused`, `foreach` and `capturable`. Trainers pass them.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.Auto([weight], total_steps=200)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     (weight - 500).square().sum().backward()
    ...     optimizer.step()
    >>> round(weight.item())
    500
    """

    _spec = Spec(
        {
            "total_steps": optional(_STEPS),
            "epochs": optional(Range("(", 0, math.inf, ")")),
            "max_step_size": optional(Range("(", 0, math.inf, "]")),
        },
        model_wide=("total_steps",),
        optional=("epochs", "betas"),
        scalars={**guard.START, **guard.PEAK_LR, "finish_at": 0.0, "finish_slope": 0.0},
        needs_all_gradients=True,
        needs_matrices=True,
        keeps_idle=True,
    )
    _averaging: bool
    _may_hold_average: bool
    """True after a load, since a checkpoint may come from inside `averaged()`."""

    def __init__(
        self,
        params: ParamsT,
        total_steps: int | None = None,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        *,
        epochs: float | None = None,
        max_step_size: float | None = None,
        config: AutoConfig | None = None,
        compact: bool = False,
        executor: str | None = None,
        betas: Any = None,
        eps: Any = None,
        fused: Any = None,
        foreach: Any = None,
        capturable: Any = None,
    ) -> None:
        if isinstance(total_steps, float) and total_steps <= 1:
            raise ValueError(
                f"total_steps must be a number of steps; got {total_steps!r}. "
                "Auto's second argument is not a learning rate"
            )
        if not isinstance(config, AutoConfig | None):
            raise ValueError(f"config must be a coinstep.AutoConfig; got {config!r}")
        self.config = config or AutoConfig()
        defaults = dict(
            lr=lr,
            total_steps=total_steps,
            weight_decay=weight_decay,
            epochs=epochs,
            max_step_size=max_step_size,
            # Ignored, but by default OneCycleLR refuses an optimizer that lacks them.
            betas=betas or (0.9, 0.999),
            # For loggers: the mean of S over the group's weights.
            step_size=0.0,
        )
        super().__init__(params, defaults, compact, executor)

    def step_sizes(self) -> list[float]:
        """The mean of γ·S over each group's weights, on the scale of AdamW's `lr`.

        It is 0 before the first step. Each tensor's own S is ``state[param]["step_size"]``.
        """
        sizes = []
        for group, gamma in zip(self.param_groups, self.multipliers(), strict=True):
            found = [(p.numel(), float(s["step_size"])) for p, s in self._stepped(group)]
            total = sum(count * min(size, group["max_step_size"] or size) for count, size in found)
            sizes.append(gamma * total / max(sum(count for count, _ in found), 1))
        return sizes

    def multipliers(self) -> list[float]:
        """γ for each group's next step: its place on the schedule, from 0 to 1."""
        options = {name: None if v is None else float(v) for name, v in self._schedule().items()}
        saved = self._saved_scalars()
        per_lr, _ = rules.follow_schedule(FloatOps, saved, self.config.curve, **options)
        return [per_lr * float(group["lr"]) for group in self.param_groups]

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the model holds the average of its recent weights.

        Those are the ones to validate and to ship when the steps have not decayed. On exit the
        weights are restored to the bit, from a copy that the optimizer's state holds meanwhile.
        So a checkpoint of both from inside the block is one to ship, and one to resume.

        >>> import coinstep, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> with coinstep.Auto(model.parameters()).averaged():
        ...     best = {name: value.clone() for name, value in model.state_dict().items()}
        """
        if self._averaging:
            yield
            return
        try:
            self.hold_average()
            yield
        finally:
            self.restore_weights()

    @torch.no_grad()
    def hold_average(self) -> None:
        """Enter `averaged()`, for callers that have no block to put around their work."""
        self._averaging = True
        for param, state in (pair for group in self.param_groups for pair in self._stepped(group)):
            if TRAINING_WEIGHTS not in state:
                state[TRAINING_WEIGHTS] = param.detach().clone()
                # A tensor that has stopped moving has had its last value ever since.
                share = float(state["last_moved"] / state["taken"].clamp(min=1))
                share = share**self.config.average_memory * (1 - float(state["unaveraged"]))
                average = state["start"].to(param) + state["average"].to(param)
                param.lerp_(average, share)

    @torch.no_grad()
    def restore_weights(self, *, keep_average: bool = False) -> None:
        """Leave `averaged()`. With `keep_average`, the model stays as it is for good."""
        for param, state in self.state.items() if self._averaging or self._may_hold_average else ():
            if TRAINING_WEIGHTS in state and not keep_average:
                param.copy_(state[TRAINING_WEIGHTS])
            state.pop(TRAINING_WEIGHTS, None)
        self._averaging = self._may_hold_average = False

    def finish(self, steps: int) -> None:
        """Decay to zero over the next `steps`, from the present level, whatever was planned."""
        _STEPS("steps", steps)
        if not any(self.state.values()):
            group = next(group for group in self.param_groups if group["params"])
            self._complete_state(group, group["params"][0])
        self._scalars().update(rules.finish, steps=steps, level=max(self.multipliers()))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "config": self.config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config = state.get("config") or getattr(self, "config", AutoConfig())
        super().__setstate__(state)
        for group in self.defaults, *self.param_groups:
            group.setdefault("epochs", None)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group.get("epochs") and group["total_steps"] is None:
            raise ValueError("epochs needs total_steps, to know how many steps an epoch has")

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("momentum", "start", "average")

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        if is_matrix(param) and is_large(param):
            slots |= dict.fromkeys(self._buffers(group, param), compact_slot(param))
        slots |= number_slots(param, (*NUMBERS, *self.config.numbers))
        return slots | self.config.direction(param).slots(group, param)

    def _partition(
        self, group: Group, params: Sequence[Tensor], rows: list[int]
    ) -> list[list[int]]:
        return partition(
            params, rows, lambda p: (is_matrix(p), is_large(p), self.config.is_huge(p))
        )

    def _migrate(self, group: Group, entries: Entries) -> None:
        for param, state in entries:
            if "shared" in state:
                auto_from_format_1(param, state, self._slots(group, param))
        # A script that now asks for more steps gets them.
        asked = self.param_groups[0]["total_steps"]
        if asked and asked > (group.get("total_steps", math.inf) or 0):
            group["total_steps"] = asked
            for _, state in entries:
                if state.get("finish_at", math.inf) < asked:
                    state["finish_at"] = 0.0

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._steps: dict[Hashable, AutoStep] = {}
        self._open_step: Rule = rules.open_step(self.config)
        self._averaging, self._may_hold_average = False, True

    def _update(self, buckets: list[ParamBucket]) -> None:
        if self._averaging:
            raise RuntimeError("the model holds the averaged weights: step outside averaged()")
        if not (buckets := with_nonzero_lr(buckets)):
            return
        require_no_capture("Auto", buckets)
        if self._may_hold_average:
            self.restore_weights()
        steps = activate(self._steps, buckets, lambda some: AutoStep(some, self.state, self.config))
        total, *game = self._total(buckets, [step.observe() for step in steps])
        outputs = "gamma_per_lr", "trust"
        shared = self._judge(
            buckets, self._open_step, outputs, squared_norm=total, **self._schedule()
        )
        self._start_newcomers(buckets, shared.taken)
        # The host schedules the refreshes, and can't always know of a skip in time. So a skipped
        # step takes its turn, and moves nothing.
        for step in steps:
            step.step(shared, *game)
        self._check_end(self._report(shared))

    def _schedule(self) -> dict[str, Scalar]:
        return {
            "total_steps": self.param_groups[0]["total_steps"],
            "present_lr": self._highest_lr(now=True),
            "highest_lr": self._highest_lr(),
        }

    def _start_newcomers(self, buckets: list[ParamBucket], taken: Scalar) -> None:
        """Note where the tensors that take their first step start, and guess their step sizes."""
        new = [
            (param, state, bucket.group)
            for bucket in buckets
            for param, state in bucket.newcomers(AGE, "step_size")
            if param.numel()
        ]
        if not new:
            return
        first = self.param_groups[0]
        left = self.config.scheduled_steps if "initial_lr" in first else math.inf
        left = first["total_steps"] - (taken - 1) if first["total_steps"] else left
        stats = [weight_stats(param, group) for param, _, group in new]
        guesses = self.config.first_guess(stats, not any(map(is_matrix, self._params())), left)
        for (param, state, _), guess in zip(new, guesses, strict=True):
            state["start"].copy_(param)
            # A checkpoint of format 1 brings a step size along, which holds for every weight.
            unset = state["step_size"] == 0
            for name, number in guess._asdict().items():
                state[name].copy_(torch.where(unset | (name == "trained"), number, state[name]))

    def _check_end(self, seen: Any) -> None:
        planned = self.param_groups[0]["total_steps"] or math.inf
        if seen.taken > (seen.finish_at or planned):
            limit = "the end of finish()" if seen.finish_at else f"total_steps={planned}"
            advice = "" if seen.finish_at else ". To train on, raise total_steps in every group"
            self._warn_once(
                f"has gone past {limit}, and its steps stay as short as the last one{advice}"
            )

    def _stepped(self, group: Group) -> list[tuple[Tensor, dict[str, Any]]]:
        """The group's parameters that have moved, and their states. Not for use in a step."""
        states = ((param, self.state.get(param, {})) for param in group["params"])
        return [(param, state) for param, state in states if state.get("step_size", 0) > 0]
