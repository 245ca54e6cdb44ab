"""The base of every optimizer: all that torch.optim's callers rely on, and no algorithm."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from .._engine import COUNTER, NARROW, Scalar, choose, move, on_host, requested, widest_float
from . import checkpoints
from .backward import BackwardStepping
from .batch import Batch
from .ledger import GROUP, SHARED, Ledger
from .options import COMMON, Check, Group
from .plan import Planner
from .state import Slot, state_dtype

__all__ = ["Optimizer", "ParamsT"]

_CPU = torch.device("cpu")
_GLOBAL_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


class Optimizer(torch.optim.Optimizer):
    """A subclass names its state in `_buffers`, and runs its rules in `_update`."""

    needs_learning_rate: ClassVar[bool] = True
    """False for the optimizers that find their own step size."""

    _ranges: ClassVar[Mapping[str, Check]] = {}
    """Checks for the options that `options.COMMON` lacks."""
    _model_wide: ClassVar[tuple[str, ...]] = ()
    """Options that all groups must agree on."""
    _like_torch: ClassVar[bool] = False
    """Whether state takes no more room than in torch.optim, even for 16-bit weights."""
    _optional_state: ClassVar[tuple[str, ...]] = ()
    """State keys that an option switches on, so that a checkpoint may or may not hold them."""
    _shared_start: ClassVar[Mapping[str, float]] = {}
    """The first values of the model's ledger."""
    _shared_key: ClassVar[str | None] = SHARED
    """The state key of the model's ledger, or None for a key for each of its numbers."""
    _group_start: ClassVar[Mapping[str, float]] = {}
    """The first values of each group's ledger."""
    _steps_in_backward: ClassVar[bool] = True
    """Whether a parameter can be updated before the other gradients exist."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], compact: bool, executor: str | None
    ) -> None:
        self.compact, self.executor = bool(compact), requested(executor)
        self._forget()
        self._check_group(defaults)
        super().__init__(params, defaults)

    # What a subclass defines.

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        """The state keys that hold a number per weight, and "step" if the rule counts steps."""
        raise NotImplementedError

    def _update(self, batches: list[Batch]) -> None:
        raise NotImplementedError

    def _settle(self) -> None:
        """Runs once at the end of a step, however many calls of `_update` the step took."""

    def _start(self, group: Group, param: Tensor) -> None:
        """Runs when a parameter's state has just been made."""

    def _adopt(self, group: Group, entries: list[tuple[Tensor, dict[str, Any]]]) -> None:
        """Rewrite a saved group and its parameters' states, if they are a peer library's."""

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        """Parameters of different kinds go in different batches."""
        return None

    def _is_compact(self, param: Tensor) -> bool:
        """Whether a parameter's state takes half the bytes."""
        return self.compact

    def _split(self, group: Group, params: Sequence[Tensor], rows: list[int]) -> list[list[int]]:
        """Order the `rows` of `params` that are of one kind, and cut them into batches."""
        return [rows]

    def _migrate(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        """Rewrite a parameter's state, if it is in an earlier format.

        Distributed checkpoints drop the format's number, so this must go by the state's keys.
        """

    def _ignores_zeros(self, group: Group) -> bool:
        """Whether a weight with zero gradient keeps its value and its state."""
        return False

    def _check_group(self, group: Group) -> None:
        for name, check in {**COMMON, **self._ranges}.items():
            if name in group:
                check(name, group[name])

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        """All of a parameter's state. A subclass can add slots of other shapes, or change some."""
        dtype = state_dtype(
            param.dtype, compact=self._is_compact(param), like_torch=self._like_torch
        )
        slots = dict.fromkeys(self._buffers(group, param), Slot(dtype))
        # The count seeds stochastic rounding, and in float32 it would stop at 2**24.
        seeds = param.dtype in NARROW or (dtype in NARROW and bool(slots))
        if seeds or COUNTER in slots:
            fused = not on_host(param.device) and (
                group.get("capturable") or choose(self.executor, param.device.type)[1] == "triton"
            )
            device = param.device if fused else _CPU
            wide = seeds or not self._like_torch or torch.get_default_dtype() == torch.float64
            slots[COUNTER] = Slot(widest_float(device) if wide else torch.float32, (), device)
        number = Slot(widest_float(param.device), ())
        for key, start in ((self._shared_key, self._shared_start), (GROUP, self._group_start)):
            if key is None:
                slots |= dict.fromkeys(start, number)
            elif start:
                slots[key] = number._replace(shape=(len(start),))
        return slots

    # What a subclass can call.

    @staticmethod
    def _playing(batches: list[Batch]) -> list[Batch]:
        """A group at lr=0 can't move, so it must not learn from standing still either."""
        return [batch for batch in batches if isinstance(batch.lr, Tensor) or batch.lr > 0]

    @staticmethod
    def _gate(batch: Batch, sound: Scalar = True) -> Scalar:
        """`sound`, for the batch's passes: also closed if its rate is a tensor that holds zero."""
        sound = move(sound, batch.device)
        return sound * (batch.lr > 0) if isinstance(batch.lr, Tensor) else sound

    # What callers use.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._backward is not None:
            self._backward.finish()
        with torch.set_grad_enabled(False):
            self._apply([(group, group["params"]) for group in self.param_groups])
            self._settle()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper for hooks and the profiler, which is skipped when neither is in use."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            if hooks or any(_GLOBAL_HOOKS) or torch.autograd._profiler_enabled():
                return observed(self, *args, **kwargs)
            return func(self, *args, **kwargs)

        # torch.compiler.disable would do, but it imports the compiler along with coinstep.
        return torch._disable_dynamo(step)

    def step_in_backward(self) -> BackwardStepping:
        """Update each parameter as soon as its gradient exists, and free that gradient.

        Keep calling `step()` after each backward pass: it closes the step and runs the hooks.
        Whatever needs the gradients later (accumulation, clipping, a GradScaler, DDP) raises an
        error. Call `remove()` on the result, or use it in a `with` block, to stop.

        >>> import coinstep
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = coinstep.SGD([weight], lr=0.25)
        >>> with optimizer.step_in_backward():
        ...     weight.sum().backward()
        ...     optimizer.step()
        >>> weight.tolist(), weight.grad
        ([0.75, 0.75], None)
        """
        if not self._steps_in_backward:
            raise RuntimeError(
                f"{type(self).__name__} can't step during the backward pass: "
                "it needs all the gradients before any weight moves"
            )
        self._backward = self._backward or BackwardStepping(self)
        return self._backward

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            group = {**self.defaults, **param_group}
            self._check_group(group)
            for name in self._model_wide if self.param_groups else ():
                if group[name] != (first := self.param_groups[0][name]):
                    raise ValueError(
                        f"{name} must be the same in all groups; got {first!r} and {group[name]!r}"
                    )
            if misplaced := param_group.keys() & {"compact", "executor"}:
                raise ValueError(f"{misplaced.pop()} is for the whole optimizer, not for one group")
        super().add_param_group(param_group)
        if self._backward is not None:
            self._backward.watch(len(self.param_groups) - 1)

    def state_dict(self) -> dict[str, Any]:
        def stamp(_: Any, saved: dict[str, Any]) -> None:
            saved[checkpoints.FORMAT_KEY] = checkpoints.FORMAT
            saved["state"] = checkpoints.unshared(saved["state"])

        with self.register_state_dict_post_hook(stamp, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the state to the weights' dtype and share its memory, so it gets only
        # the groups. These two hooks sit innermost, and the user's own see the whole checkpoint.
        before, states = self.param_groups, {}

        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = checkpoints.read(self, saved)
            states.update(loaded)
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self.state.update(states)
            checkpoints.keep_tensor_options(before, self.param_groups)

        hooks: tuple[RemovableHandle, ...] = (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        )
        with hooks[0], hooks[1]:
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "compact": self.compact, "executor": self.executor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch adds "differentiable" to the defaults, which would then leak into new groups.
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults
        self._forget()

    # What the rest of the base uses.

    _backward: BackwardStepping | None = None

    def _forget(self) -> None:
        self._planner = Planner()
        self._ledgers: dict[int | None, Ledger] = {}

    def _apply(self, work: Sequence[tuple[Group, Sequence[Tensor]]]) -> None:
        if batches := self._planner.open(self, work):
            # A caller's autocast must not choose the precision of the optimizer's own products.
            with torch._C._DisableAutocast():
                self._update(batches)
            for batch in batches:
                batch.close()

    def _group_of(self, param: Tensor) -> Group:
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return group
        raise ValueError("that tensor is not one of this optimizer's parameters")

    def _ledger(self, group: Group | None = None) -> Ledger:
        """The model's ledger, or that of `group`."""
        place = None if group is None else id(group)
        ledger = self._ledgers.get(place)
        if ledger is None or not ledger.is_current(self.state):
            groups = self.param_groups if group is None else [group]
            params = [param for each in groups for param in each["params"]]
            key, start = (
                (self._shared_key, self._shared_start)
                if group is None
                else (GROUP, self._group_start)
            )
            ledger = self._ledgers[place] = Ledger(key, start, params, self.state)
        return ledger

    def _ledgers_of(self, group: Group) -> list[Ledger]:
        shared = [self._ledger()] if self._shared_start else []
        return shared + ([self._ledger(group)] if self._group_start else [])
