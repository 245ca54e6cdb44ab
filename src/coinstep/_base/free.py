"""What the learning-rate-free optimizers share."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import Scalar, capturing, move
from . import guard
from .optimizer import Optimizer, ParamsT

SUSPICIOUS_LR = 0.05


def squares(ops: Any, x: Any) -> tuple[Any]:
    return (x.grad * x.grad,)


class FreeOptimizer(Optimizer):
    """`lr` only multiplies the step, and the model's ledger holds the guard's numbers."""

    needs_learning_rate = False
    _steps_in_backward = False
    _shared_start: ClassVar[Mapping[str, float]] = guard.START

    _warned = False
    _polls = 0
    _skipped_on_host: Tensor | None = None

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], compact: bool, executor: str | None
    ) -> None:
        super().__init__(params, defaults, compact, executor)
        if 0 < (lr := max(float(group["lr"]) for group in self.param_groups)) < SUSPICIOUS_LR:
            warnings.warn(
                f"{type(self).__name__} finds its own step size, and lr={lr:g} only multiplies "
                "it, so training will be slow. Leave lr at 1",
                stacklevel=3,
            )

    @property
    def skipped_steps(self) -> int:
        """How many steps were voided for a gradient that was not finite or far too large."""
        return int(self._ledger().read().skipped)

    def _total(self, sums: list[list[Scalar]]) -> list[Scalar]:
        """Adds up each term over the batches, on the ledger's device."""
        if len(sums) == 1 and not isinstance(sums[0][0], Tensor):
            return sums[0]
        device = self._ledger().device
        return [sum(move(part, device) for part in term) for term in zip(*sums, strict=True)]

    _is_sound = staticmethod(guard.is_sound)
    _eps_scale = staticmethod(guard.eps_scale)

    def _screen(self, ops: Any, shared: Any, norm: Scalar) -> Scalar:
        """Whether to take this step. The caller writes `shared` back to the ledger."""
        before = shared.skipped
        sound = guard.screen(ops, shared, norm)
        if not self._warned and self._has_skipped(shared.skipped, before):
            self._warned = True
            warnings.warn(
                f"{type(self).__name__} skipped a step whose gradient was not finite, or over "
                f"{guard.SPIKE:g} times the recent ones. It will skip others silently, and count them "
                "in optimizer.skipped_steps",
                stacklevel=2,
            )
        return sound

    def _has_skipped(self, skipped: Scalar, before: Scalar) -> bool:
        if not isinstance(skipped, Tensor):
            return bool(skipped > before)
        if skipped.is_meta or capturing(skipped.device):
            return False
        # Waiting for the device would stall every step, so the count is read when it has arrived.
        if self._skipped_on_host is None:
            self._skipped_on_host = torch.zeros(
                (), dtype=skipped.dtype, device="cpu", pin_memory=skipped.is_cuda
            )
        self._polls += 1
        if self._polls % 16 == 0:
            self._skipped_on_host.copy_(skipped, non_blocking=True)
        return bool(self._skipped_on_host > 0)
