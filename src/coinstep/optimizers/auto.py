"""Auto: SOAP's direction, a step size for each tensor found by coin betting, and its own curve."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot, guard
from .._base.buckets import in_batches, is_large, number_slots, require_no_capture
from .._base.free import PEAK_LR
from .._base.matrices import is_matrix
from .._base.migrations import auto_from_format_1
from .._base.options import Range, optional, whole
from .._engine import TINY, FloatOps, Scalar
from ..directions import Direction
from .auto_bucket import NUMBERS, AutoBucket
from .auto_rules import AutoConfig

_STEPS, _CPU = whole(1), torch.device("cpu")
TRAINING_WEIGHTS = "training_weights"
"""Where the state holds the weights that train, while the model holds their average."""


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
    _optional_options = ("epochs", "betas")
    _keeps_idle = True
    _shared_start: ClassVar = {**guard.START, **PEAK_LR, "finish_at": 0.0, "finish_slope": 0.0}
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
        for group, pace in zip(self.param_groups, self.multipliers(), strict=True):
            found = [(p.numel(), float(s["step_size"])) for p, s in self._stepped(group)]
            total = sum(count * min(size, group["max_step_size"] or size) for count, size in found)
            sizes.append(pace * total / max(sum(count for count, _ in found), 1))
        return sizes

    def multipliers(self) -> list[float]:
        """γ for each group's next step: its place on the schedule, from 0 to 1."""
        return list(self._paces(FloatOps, self._saved_numbers(), _CPU)[0].values())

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
                average = state["start"].to(param) + state["average"].to(param)
                param.lerp_(average, share**self.config.average_memory)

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
        ledger = self._ledger()
        shared = ledger.read()
        level = reduce(
            ledger.ops.maximum, self._paces(ledger.ops, shared, ledger.device)[0].values()
        )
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

    def _check_params(self) -> None:
        self._require_matrices()

    def _adopt(self, group: Group, entries: list[tuple[Tensor, dict[str, Any]]]) -> None:
        """A script that now asks for more steps gets them."""
        asked = self.param_groups[0]["total_steps"]
        if asked and asked > (group.get("total_steps", math.inf) or 0):
            group["total_steps"] = asked
            for _, entry in entries:
                if entry.get("finish_at", math.inf) < asked:
                    entry["finish_at"] = 0.0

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
        self._averaging, self._may_hold_average = False, True

    def _update(self, batches: list[Batch]) -> None:
        if self._averaging:
            raise RuntimeError("the model holds the averaged weights: step outside averaged()")
        if not (batches := self._playing(batches)):
            return
        require_no_capture("Auto", batches)
        if self._may_hold_average:
            self.restore_weights()
        work, ledger = self._sort(batches), self._ledger()
        ops, shared = ledger.ops, ledger.read()
        paces, level = self._paces(ops, shared, ledger.device)
        # A host's warm-up and cosine spend long at low rates, and the bettors must not sleep there.
        wakefulness = (level + TINY) ** (self.config.host_trust - 1)
        first = self.param_groups[0]
        unplanned = self.config.scheduled_steps if "initial_lr" in first else math.inf
        left = first["total_steps"] - shared.taken if first["total_steps"] else unplanned
        (squares,) = self._total(batches, [[bucket.measure(some)] for bucket, some in work.items()])
        # Each tensor limits its own spikes, so the guard only skips and reports.
        accepted = self._judge(ops, shared, squares).accepted
        if isinstance(accepted, Tensor) or accepted:
            AutoBucket.welcome(list(work), self.config, self.param_groups, ops.maximum(left, 1.0))
        # The host schedules the refreshes, and on an accelerator it can't know of a skip in time.
        # So on every device a skipped step takes its turn, and moves nothing.
        for bucket in work:
            pace = ops.where(accepted, paces[id(bucket.group)], 0.0)
            bucket.step(pace, pace * wakefulness, shared.taken)
        self._check_end(self._close(shared))

    def _sort(self, batches: list[Batch]) -> dict[AutoBucket, list[Batch]]:
        alike: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in batches:
            alike[id(batch.group), batch.device].append(batch)
        for key, some in alike.items():
            if (old := self._buckets.get(key)) is None or not old.is_current(some):
                if old is not None:
                    old.dissolve()
                # Batches of the same plan that are idle in this step may be back in the next.
                idle = [b for b in old.batches if b.plan is some[0].plan] if old else []
                members = list(dict.fromkeys([*some, *idle]))
                directions = [self._direction(batch.members[0]) for batch in members]
                self._buckets[key] = AutoBucket(members, self.state, self.config, directions)
        return {self._buckets[key]: some for key, some in alike.items()}

    def _paces(
        self, ops: Any, shared: Any, device: torch.device
    ) -> tuple[dict[int, Scalar], Scalar]:
        """γ for each group's next step, by the group's id, and the level of the host's curve."""
        rates = self._relative_rates(ops, shared, device)
        own: Scalar = 1.0
        if total_steps := self.param_groups[0]["total_steps"]:
            own = self.config.curve.decay(ops, shared.taken, total_steps)
        finishing = shared.finish_slope * ops.maximum(shared.finish_at - shared.taken, 1.0)
        own = ops.where(shared.finish_at > 0, finishing, own)
        level = reduce(ops.maximum, rates.values())
        lower = ops.minimum(own / (level + TINY), 1.0)
        return {key: lower * rate for key, rate in rates.items()}, level

    def _check_end(self, seen: Any) -> None:
        planned = self.param_groups[0]["total_steps"] or math.inf
        if seen.taken > (seen.finish_at or planned):
            limit = "the end of finish()" if seen.finish_at else f"total_steps={planned}"
            advice = "" if seen.finish_at else ". To train on, raise total_steps in every group"
            self._warn_once(
                f"has gone past {limit}, and its steps stay as short as the last one{advice}"
            )

    def _stepped(self, group: Group) -> list[tuple[Tensor, dict[str, Any]]]:
        """The group's parameters that have moved, and their states. It waits for the device."""
        states = ((param, self.state.get(param, {})) for param in group["params"])
        return [(param, state) for param, state in states if state.get("step_size", 0) > 0]
