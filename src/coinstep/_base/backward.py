"""Stepping during the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._engine import private


class SpentGradient(Tensor):
    """Stands where a freed gradient was. With None there, clipping would silently do nothing."""

    __torch_function__: Any = private.no_torch_function

    def __new__(cls, param: Tensor) -> SpentGradient:
        return private.wrapper_subclass(
            cls, param.shape, strides=param.stride(), dtype=param.dtype, device=param.device
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "SpentGradient()"

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "step_in_backward() has already applied and freed this gradient, so it can't be "
            "accumulated, clipped, unscaled or averaged over ranks. Call optimizer.step() after "
            "each backward pass, or don't step in the backward pass"
        )


class BackwardStepping:
    """The hooks that `step_in_backward` put on the parameters."""

    def __init__(
        self,
        update: Callable[[int, Tensor], None],
        end_step: Callable[[], None],
        detach: Callable[[], None],
    ) -> None:
        self._update, self._end_step, self._detach = update, end_step, detach
        self._handles: list[Any] = []
        self._stepped: dict[Tensor, None] = {}

    def watch(self, index: int, params: Sequence[Tensor]) -> None:
        # Loading a checkpoint replaces the group dicts, so a hook holds its group's index.
        for param in params:
            if param.requires_grad:
                hook = partial(self._step, index)
                self._handles.append(param.register_post_accumulate_grad_hook(hook))

    def finish(self) -> None:
        for param in self._stepped:
            param.grad = None
        self._stepped.clear()

    def remove(self) -> None:
        """Go back to updating in `step()`."""
        self.finish()
        for handle in self._handles:
            handle.remove()
        self._handles, detach, self._detach = [], self._detach, lambda: None
        detach()

    def __enter__(self) -> BackwardStepping:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @torch.no_grad()
    def _step(self, index: int, param: Tensor) -> None:
        if param in self._stepped:
            # The gradients were cleared with no call of step(), so the last step is still open.
            self._stepped.clear()
            self._end_step()
        self._update(index, param)
        param.grad = SpentGradient(param)
        self._stepped[param] = None
