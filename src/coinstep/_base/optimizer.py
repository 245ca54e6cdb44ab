"""The base of every optimizer: all that torch.optim's callers rely on, and no algorithm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from .._engine import private, requested
from . import checkpoints
from .backward import BackwardStepping
from .hooks import OptimizerHooks
from .options import Group
from .plan import Planner

__all__ = ["Optimizer", "ParamsT"]


class Optimizer(OptimizerHooks):
    """A subclass names its state in `_buffers`, and runs its rules in `_update`."""

    needs_learning_rate: ClassVar[bool] = True
    """False for the optimizers that find their own step size."""

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        self.compact, self.executor = bool(compact), requested(executor)
        self._reset_caches()
        self._check_group(defaults)
        super().__init__(params, defaults)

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
            self._finish_step()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper for hooks and the profiler, which is skipped when neither is in use."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            held = vars(self).get
            own = held("_optimizer_step_pre_hooks", 1) or held("_optimizer_step_post_hooks", 1)
            if own or any(private.global_step_hooks) or private.is_profiling():
                return observed(self, *args, **kwargs)
            return func(self, *args, **kwargs)

        return private.outside_the_compiler(step)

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
        if self._spec.needs_all_gradients:
            raise RuntimeError(
                f"{type(self).__name__} can't step during the backward pass: "
                "it needs all the gradients before any weight moves"
            )
        if self._backward is None:
            self._backward = BackwardStepping(
                lambda index, param: self._apply([(self.param_groups[index], [param])]),
                self._finish_step,
                lambda: delattr(self, "_backward"),
            )
            for index, group in enumerate(self.param_groups):
                self._backward.watch(index, group["params"])
        return self._backward

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            group = {**self.defaults, **param_group}
            self._check_group(group)
            for name in self._spec.model_wide if self.param_groups else ():
                if group[name] != (first := self.param_groups[0][name]):
                    raise ValueError(
                        f"{name} must be the same in all groups; got {first!r} and {group[name]!r}"
                    )
            if misplaced := param_group.keys() & {"compact", "executor"}:
                raise ValueError(f"{misplaced.pop()} is for the whole optimizer, not for one group")
        super().add_param_group(param_group)
        self._all_groups, params = self.param_groups, self.param_groups[-1]["params"]
        # DeepSpeed can empty a parameter as it is made, and notes its shape.
        self._had_matrices |= any(len(getattr(p, "ds_shape", p.shape)) > 1 for p in params)
        if self._backward is not None:
            self._backward.watch(len(self.param_groups) - 1, params)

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
        self.defaults, self._all_groups = defaults, self.param_groups
        self._reset_caches()

    # What the rest of the base uses.

    _backward: BackwardStepping | None = None
    _all_groups: list[Group]

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._planner = Planner()

    def _apply(self, work: Sequence[tuple[Group, Sequence[Tensor]]]) -> None:
        if buckets := self._planner.open(self, work):
            try:
                # A caller's autocast must not choose the precision of the optimizer's own products.
                with private.no_autocast():
                    self._update(buckets)
            finally:
                for bucket in buckets:
                    bucket.close()

    def _group_of(self, param: Tensor) -> Group:
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return group
        raise ValueError("that tensor is not one of this optimizer's parameters")
