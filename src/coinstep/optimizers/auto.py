"""Auto: SOAP's direction, a step size for each tensor found by coin betting, and its own curve."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot
from .._base.buckets import in_batches, is_large, number_slots, require_no_capture
from .._base.matrices import is_matrix
from .._base.migrations import auto_from_format_1
from .._base.options import Range, optional, whole
from .._base.plan import complete_state
from .._engine import TINY, Mirror, Scalar, move
from ..directions import Direction
from .auto_bucket import NUMBERS, AutoBucket
from .auto_rules import AutoConfig

_STEPS = whole(1)


class Auto(FreeOptimizer):
    """Trains any model with no learning rate to tune.

    For each tensor W, which started at W₀ and has gradient G::

        U ← SOAP's direction for a matrix, or Adam's for a vector
        S ← S · exp(stake · coin), where the coin has the sign of ⟨G, W₀ − W⟩
        W ← W − γ·S·(U + λW)

    The step size S is the wealth of the tensor's own bettor, which wins while longer steps would
    do better. It starts low if the weights are already trained. γ is the schedule.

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

    _ranges: ClassVar = {
        "total_steps": optional(_STEPS),
        "epochs": optional(Range("(", 0, math.inf, ")")),
        "max_step_size": optional(Range("(", 0, math.inf, "]")),
    }
    _model_wide = ("total_steps",)
    _relative_lr = True
    _shared_key = None
    _shared_start: ClassVar = dict.fromkeys(
        ("taken", "skipped", "peak_lr", "finish_at", "finish_slope"), 0.0
    )
    _averaging = False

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
            # For loggers: the mean of S over the group's weights.
            step_size=0.0,
        )
        super().__init__(params, defaults, compact, executor)

    def step_sizes(self) -> list[float]:
        """The mean of γ·S over each group's weights, on the scale of AdamW's `lr`.

        It is 0 before the first step. Each tensor's own S is ``state[param]["step_size"]``.
        """
        ledger, sizes = self._ledger(), []
        for group, pace in zip(self.param_groups, self._paces(ledger.read()), strict=True):
            found = [(p.numel(), float(s["step_size"])) for p, s in self._stepped(group)]
            total = sum(count * min(size, group["max_step_size"] or size) for count, size in found)
            sizes.append(float(pace) * total / max(sum(count for count, _ in found), 1))
        return sizes

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the model holds the average of its recent weights.

        Those are the ones to validate and to ship when the steps have not decayed. On exit the
        weights are restored to the bit, from a copy that is held meanwhile.

        >>> import coinstep, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> with coinstep.Auto(model.parameters()).averaged():
        ...     best = {name: value.clone() for name, value in model.state_dict().items()}
        """
        held = [pair for group in self.param_groups for pair in self._stepped(group)]
        held = [] if self._averaging else held
        kept, before = [param.detach().clone() for param, _ in held], self._averaging
        try:
            self._averaging = True
            with torch.no_grad():
                for param, state in held:
                    # A tensor that has stopped moving has had its last value ever since.
                    share = state["last_moved"] / state["taken"].clamp(min=1)
                    average = state["start"].to(param) + state["average"].to(param)
                    param.lerp_(average, float(share) ** self.config.average_memory)
            yield
        finally:
            with torch.no_grad():
                for (param, _), value in zip(held, kept, strict=True):
                    param.copy_(value)
            self._averaging = before

    def finish(self, steps: int) -> None:
        """Decay to zero over the next `steps`, from the present level, whatever was planned."""
        _STEPS("steps", steps)
        if not any(self.state.values()):
            group = next(group for group in self.param_groups if group["params"])
            complete_state(self, group, group["params"][0])
        ledger = self._ledger()
        shared = ledger.read()
        level = reduce(ledger.ops.maximum, self._paces(shared))
        shared.finish_at, shared.finish_slope = shared.taken + steps, level / steps
        ledger.write(shared)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "config": self.config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config = getattr(self, "config", AutoConfig())
        super().__setstate__(state)
        for group in self.defaults, *self.param_groups:
            group.setdefault("epochs", None)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group.get("epochs") and group["total_steps"] is None:
            raise ValueError("epochs needs total_steps, to know how many steps an epoch has")

    def _direction(self, param: Tensor) -> Direction:
        return self.config.matrices if is_matrix(param) else self.config.vectors

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        return is_matrix(param), is_large(param)

    def _split(self, group: Group, params: Sequence[Tensor], rows: list[int]) -> list[list[int]]:
        return in_batches(params, rows)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("momentum", "start", "average")

    def _is_compact(self, param: Tensor) -> bool:
        return self.compact or (is_matrix(param) and is_large(param))

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        slots |= number_slots(param, (*NUMBERS, *self.config.step_size.state))
        return slots | self._direction(param).slots(group, param)

    def _migrate(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        if "shared" in state:
            auto_from_format_1(param, state, self._slots(group, param))

    def _forget(self) -> None:
        super()._forget()
        self._buckets: dict[Hashable, AutoBucket] = {}
        self._overrun, self._said = Mirror(), False

    def _update(self, batches: list[Batch]) -> None:
        if self._averaging:
            raise RuntimeError("the model holds the averaged weights: step outside averaged()")
        if not (batches := self._playing(batches)):
            return
        require_no_capture("Auto", batches)
        buckets, ledger = self._sort(batches), self._ledger()
        ops, shared = ledger.ops, ledger.read()
        (squares,) = self._total([[bucket.measure()] for bucket in buckets])
        sound, skipped = (squares > 0) & (squares < math.inf), shared.skipped
        shared.skipped = ops.where(squares < math.inf, skipped, skipped + 1)
        if isinstance(sound, Tensor) or sound:
            paces = dict(zip(map(id, self.param_groups), self._paces(shared), strict=True))
            left = (self.param_groups[0]["total_steps"] or math.inf) - shared.taken
            AutoBucket.welcome(buckets, self.config, self.param_groups, ops.maximum(left, 1.0))
            shared.taken = ops.where(sound, shared.taken + 1, shared.taken)
            for bucket in buckets:
                bucket.step(ops.where(sound, paces[id(bucket.group)], 0.0), shared.taken)
            self._check_end(ops, shared)
        ledger.write(shared)
        self._report(shared.skipped, skipped, "not finite")

    def _sort(self, batches: list[Batch]) -> list[AutoBucket]:
        alike: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches:
            alike[id(batch.group), batch.device].append(batch)
        for key, bucket in list(self._buckets.items()):
            if not bucket.is_current(alike.get(key, ())):
                self._buckets.pop(key).dissolve()
        for key, members in alike.items():
            if key not in self._buckets:
                directions = [self._direction(batch.params[0]) for batch in members]
                self._buckets[key] = AutoBucket(members, self.config, directions)
        return [self._buckets[key] for key in alike]

    def _paces(self, shared: Any) -> list[Scalar]:
        """γ for each group's next step. It also notes the peak of `lr` in `shared`."""
        ledger, groups = self._ledger(), self.param_groups
        ops, rates = ledger.ops, [move(group["lr"], ledger.device) for group in groups]
        highest = reduce(ops.maximum, rates)
        named = [g[key] for g in groups for key in ("initial_lr", "max_lr") if key in g]
        peaks = [shared.peak_lr, highest, *(move(rate, ledger.device) for rate in named)]
        shared.peak_lr = reduce(ops.maximum, peaks)
        own: Scalar = 1.0
        if total_steps := groups[0]["total_steps"]:
            own = self.config.curve.decay(ops, shared.taken, total_steps)
        finishing = shared.finish_slope * ops.maximum(shared.finish_at - shared.taken, 1.0)
        own = ops.where(shared.finish_at > 0, finishing, own)
        level = ops.minimum(highest / (shared.peak_lr + TINY), own)
        return [level * rate / (highest + TINY) for rate in rates]

    def _check_end(self, ops: Any, shared: Any) -> None:
        planned = self.param_groups[0]["total_steps"] or math.inf
        end = ops.where(shared.finish_at > 0, shared.finish_at, planned)
        if not self._said and self._overrun.read(shared.taken - end) > 0:
            self._said = True
            finished = shared.finish_at > 0
            limit = "the end of finish()" if finished else f"total_steps={planned}"
            advice = "" if finished else ". To train on, raise total_steps in every group"
            warnings.warn(
                f"Auto has gone past {limit}, and its steps stay as short as the last one{advice}",
                stacklevel=2,
            )

    def _stepped(self, group: Group) -> list[tuple[Tensor, dict[str, Any]]]:
        """The group's parameters that have moved, and their states. It waits for the device."""
        states = ((param, self.state.get(param, {})) for param in group["params"])
        return [(param, state) for param, state in states if state.get("step_size", 0) > 0]
