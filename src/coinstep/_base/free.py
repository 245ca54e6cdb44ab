"""What the learning-rate-free optimizers share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from .._engine import Mirror, Scalar, move
from . import guard
from .ledger import SHARED
from .optimizer import Optimizer, ParamsT
from .sharding import local

SUSPICIOUS_LR = 0.05


def squares(ops: Any, x: Any) -> tuple[Any]:
    return (x.grad * x.grad,)


class FreeOptimizer(Optimizer):
    """`lr` only multiplies the step, and the model's ledger holds the guard's numbers."""

    needs_learning_rate = False
    _steps_in_backward = False
    _shared_start: ClassVar[Mapping[str, float]] = guard.START
    _lasting: ClassVar[tuple[str, ...]] = ("skipped",)
    """The numbers in the ledger that outlast a false start."""
    _relative_lr: ClassVar[bool] = False
    """Whether only the ratios of `lr` count."""

    _warned = False

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], compact: bool, executor: str | None
    ) -> None:
        super().__init__(params, defaults, compact, executor)
        lr = max(float(group["lr"]) for group in self.param_groups)
        if not self._relative_lr and 0 < lr < SUSPICIOUS_LR:
            warnings.warn(
                f"{type(self).__name__} finds its own step size, and lr={lr:g} only multiplies "
                "it, so training will be slow. Leave lr at 1",
                stacklevel=3,
            )

    @property
    def skipped_steps(self) -> int:
        """How many steps were voided for a gradient that was not finite or far too large."""
        return int(self._ledger().read().skipped)

    def _forget(self) -> None:
        super()._forget()
        self._screened, self._skipped = 0, Mirror()

    def _total(self, sums: list[list[Scalar]]) -> list[Scalar]:
        """Adds up each term over the batches, on the ledger's device."""
        if len(sums) == 1 and not isinstance(sums[0][0], Tensor):
            return sums[0]
        device = self._ledger().device
        return [sum(move(part, device) for part in term) for term in zip(*sums, strict=True)]

    def _screen(self, ops: Any, shared: Any, norm: Scalar) -> Scalar:
        """Whether to take this step. The caller writes `shared` back to the ledger."""
        before, false_start = shared.skipped, guard.is_false_start(shared, norm)
        # Starting over voids this step too, and it is counted in place of the wild one.
        sound = guard.screen(ops, shared, ops.where(false_start, math.inf, norm))
        self._screened += 1
        # On an accelerator we can't look, so the first few steps go through the motions.
        if self._screened <= 3 if isinstance(false_start, Tensor) else false_start:
            self._start_over(ops, shared, false_start)
        cause = f"not finite, or over {guard.SPIKE:g} times the others"
        self._report(shared.skipped, before, cause)
        return sound

    def _start_over(self, ops: Any, shared: Any, condition: Scalar) -> None:
        for group in self.param_groups:
            for param in filter(self.state.get, group["params"]):
                slots = self._slots(group, param)
                held = {
                    k: local(v)
                    for k, v in self.state[param].items()
                    if k in slots.keys() - {SHARED}
                }
                before = {name: tensor.clone() for name, tensor in held.items()}
                for name, tensor in held.items():
                    tensor.fill_(slots[name].fill)
                self._start(group, param)
                for name, tensor in held.items() if isinstance(condition, Tensor) else ():
                    here = tensor.device == param.device and move(condition, param.device) > 0
                    tensor.copy_(ops.where(here, tensor, before[name]))
        for name in self._shared_start.keys() - self._lasting:
            setattr(
                shared, name, ops.where(condition, self._shared_start[name], getattr(shared, name))
            )

    def _report(self, skipped: Scalar, before: Scalar, cause: str) -> None:
        """Warn of the first step that is skipped. `before` is the count before this step."""
        if self._warned:
            return
        if self._skipped.read(skipped) > (0 if isinstance(before, Tensor) else before):
            self._warned = True
            warnings.warn(
                f"{type(self).__name__} skipped a step whose gradient was {cause}. It will skip "
                "more such steps silently, and count them in optimizer.skipped_steps",
                stacklevel=2,
            )
