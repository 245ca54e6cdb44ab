"""What the learning-rate-free optimizers share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import TINY, Scalar, move
from . import guard
from .batch import Batch
from .migrations import name_shared_numbers
from .optimizer import Optimizer
from .options import Group
from .sharding import add_over, is_flat_shard, local

PEAK_LR = {"peak_lr": 0.0}
"""The number that an optimizer needs in its ledger to take only the ratios of `lr`."""
NO_MOMENTUM = {"momentum": 0.0}
"""By default, `OneCycleLR` and `CyclicLR` refuse an optimizer with no momentum for them to set."""


def squares(ops: Any, x: Any) -> tuple[Any]:
    return (x.grad * x.grad,)


class FreeOptimizer(Optimizer):
    """`lr` only multiplies the step, and the model's ledger holds the guard's numbers."""

    needs_learning_rate = False
    _steps_in_backward = False
    _shared_start: ClassVar[Mapping[str, float]] = guard.START
    _format_1_numbers: ClassVar[tuple[str, ...]] = ()
    """What followed the guard's numbers in format 1's vector."""

    _warned: frozenset[str] = frozenset()
    _loaded = 0.0, 0.0
    """The skipped steps and the spikes that came with a checkpoint, and are no news."""

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite."""
        return int(self._saved_numbers().skipped)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        numbers = self._saved_numbers()
        self._loaded = numbers.skipped, numbers.spikes

    def _migrate(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        name_shared_numbers(state, self._format_1_numbers, self._shared_start)

    def _relative_rates(self, ops: Any, shared: Any, device: torch.device) -> dict[int, Scalar]:
        """Each group's `lr` over the peak, by the group's id. It notes the peak in `shared`.

        The peak is the highest rate so far, or one that a scheduler has named ahead of a warm-up.
        """
        groups = self.param_groups
        # DeepSpeed shows us one group at a time.
        known = groups if groups is self._all_groups else [*groups, *self._all_groups]
        rates = [g[key] for g in known for key in ("lr", "initial_lr", "max_lr") if key in g]
        rates = [move(rate, device) if isinstance(rate, Tensor) else rate for rate in rates]
        shared.peak_lr = ops.maximum(reduce(ops.maximum, rates), shared.peak_lr)
        return {id(g): move(g["lr"], device) / (shared.peak_lr + TINY) for g in groups}

    def _total(self, batches: list[Batch], sums: list[list[Scalar]]) -> list[Scalar]:
        """Adds up each term over the batches, on the ledger's device."""
        if len(sums) == 1 and not isinstance(sums[0][0], Tensor):
            totals = sums[0]
        else:
            device = self._ledger().device
            totals = [sum(move(part, device) for part in term) for term in zip(*sums, strict=True)]
        first = batches[0]
        flat = is_flat_shard(first.params[0]) or first.group.get("fsdp_in_use")
        if flat and not any(batch.peers for batch in batches):
            return add_over([torch.distributed.group.WORLD], totals, self._ledger().device)
        return totals

    def _judge(self, ops: Any, shared: Any, squared_norm: Scalar) -> guard.Verdict:
        """Apply the guard to this step's gradients. The caller passes `shared` on to `_close`."""
        norm = ops.sqrt(squared_norm)
        verdict = guard.judge(ops, shared, norm)
        guard.record(ops, shared, norm, verdict)
        return verdict

    def _close(self, shared: Any) -> Any:
        """Write the ledger, and tell the user what the guard has met. Returns `recent()`."""
        ledger = self._ledger()
        ledger.write(shared)
        seen = ledger.recent() if isinstance(shared.taken, Tensor) else shared
        if seen.skipped_in_a_row >= guard.PATIENCE:
            raise FloatingPointError(
                f"{type(self).__name__} has skipped {seen.skipped_in_a_row:.0f} steps in a row, so "
                f"nothing is being learned: {self._culprit()} is not finite, or too large to square"
            )
        if seen.skipped > self._loaded[0]:
            self._warn_once(
                "skipped a step whose gradient was not finite. It will skip more such steps "
                "silently, and count them in optimizer.skipped_steps"
            )
        if seen.spikes > self._loaded[1]:
            self._warn_once(
                f"limited the influence of a gradient over {guard.SPIKE:g} times the others. If "
                "such gradients keep coming, they will soon count in full"
            )
        return seen

    def _warn_once(self, news: str) -> None:
        if news not in self._warned:
            self._warned |= {news}
            warnings.warn(f"{type(self).__name__} {news}", stacklevel=3)

    def _culprit(self) -> str:
        for number, group in enumerate(self.param_groups):
            for place, param in enumerate(group["params"]):
                grad = None if self._backward else local(param.grad)
                if grad is not None and not grad.to_dense().norm().float().square() < math.inf:
                    name = f"parameter {place} of group {number}"
                    name = repr(group["param_names"][place]) if "param_names" in group else name
                    return f"the gradient of {name}, of shape {tuple(param.shape)},"
        return "a gradient that another rank holds, or that has been freed,"
