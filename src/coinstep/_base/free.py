"""What the learning-rate-free optimizers share: above all, a guard against bad batches.

They take their step size from the history of gradients, so one wild gradient would mislead them
for the rest of the run. The guard voids such a step.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import Scalar, move, on_host
from .optimizer import Optimizer, ParamsT

SPIKE = 300.0
"""A gradient is wild if its norm is this many times the recent ones, and twice any so far."""
MEMORY = 0.8
"""What is left of the recent norm after a step."""
RELENT = 10.0
"""Each wild gradient raises the limit by this, so that a lasting change of scale gets through."""
ORDINARY_NORM = 0.01
"""Below this gradient norm, `eps` shrinks with the gradients."""
SUSPICIOUS_LR = 0.05


def squares(ops: Any, x: Any) -> tuple[Any]:
    return (x.grad * x.grad,)


class FreeOptimizer(Optimizer):
    """`lr` only multiplies the step, and the model's ledger holds the guard's numbers."""

    needs_learning_rate = False
    _steps_in_backward = False
    _shared_start: ClassVar[Mapping[str, float]] = {"peak": 0.0, "recent": 0.0, "skipped": 0.0}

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

    @staticmethod
    def _is_sound(ops: Any, shared: Any, norm: Scalar) -> Scalar:
        """Whether to take a step on gradients of this norm. Not if they are all zero."""
        limit = ops.maximum(SPIKE * shared.recent, 2 * shared.peak)
        return (norm > 0) & (norm < ops.where(shared.peak > 0, limit, math.inf))

    def _screen(self, ops: Any, shared: Any, norm: Scalar) -> Scalar:
        """Judge a step's gradient norm, and note it in `shared`, which the caller writes back."""
        sound = self._is_sound(ops, shared, norm)
        floor = ops.maximum(shared.recent, 2 * shared.peak / SPIKE)
        after_void = ops.where((norm > 0) & (norm < math.inf), RELENT * floor, shared.recent)
        shared.recent = ops.where(sound, ops.maximum(MEMORY * shared.recent, norm), after_void)
        shared.peak = ops.where(sound, ops.maximum(shared.peak, norm), shared.peak)
        shared.skipped, before = (
            shared.skipped + ops.where(sound | (norm == 0), 0, 1),
            shared.skipped,
        )
        if not self._warned and self._has_skipped(shared.skipped, before):
            self._warned = True
            warnings.warn(
                f"{type(self).__name__} skipped a step whose gradient was not finite, or over "
                f"{SPIKE:g} times the recent ones. It will skip others silently, and count them "
                "in optimizer.skipped_steps",
                stacklevel=2,
            )
        return sound

    @staticmethod
    def _eps_scale(ops: Any, peak: Scalar) -> Scalar:
        """1 in ordinary training. It keeps a loss that is scaled far down learning the same."""
        return ops.minimum(peak / ORDINARY_NORM, 1.0)

    def _has_skipped(self, skipped: Scalar, before: Scalar) -> bool:
        if not isinstance(skipped, Tensor) or on_host(skipped.device):
            return bool(skipped > before)
        if skipped.is_meta or (skipped.is_cuda and torch.cuda.is_current_stream_capturing()):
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
