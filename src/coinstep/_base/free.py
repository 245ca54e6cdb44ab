"""What the learning-rate-free optimizers share."""

from __future__ import annotations

import math
import warnings
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import Rule, Scalar, move
from .._engine.scalars import TensorOps
from . import guard
from .bucket import ParamBucket
from .hooks import Spec
from .optimizer import Optimizer
from .sharding import add_over, is_flat_shard, local

NO_MOMENTUM = {"momentum": 0.0}
"""By default, `OneCycleLR` and `CyclicLR` refuse an optimizer with no momentum for them to set."""


def squares(ops: Any, x: Any) -> tuple[Any]:
    return (x.grad * x.grad,)


class FreeOptimizer(Optimizer):
    """`lr` only multiplies the step, and the model's shared numbers include the guard's."""

    needs_learning_rate = False
    _spec: ClassVar = Spec(scalars=guard.START, needs_all_gradients=True)

    _warned: frozenset[str] = frozenset()
    _loaded = 0.0, 0.0
    """The skipped steps and the spikes that came with a checkpoint, and are no news."""

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite."""
        return int(self._saved_scalars().skipped)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        numbers = self._saved_scalars()
        self._loaded = numbers.skipped, numbers.spikes

    def _highest_lr(self, *, now: bool = False) -> Scalar:
        """The highest rate of any group, or one that a scheduler has named ahead of a warm-up.

        With `now`, only the present rates count.
        """
        groups, keys = self.param_groups, ("lr",) if now else ("lr", "initial_lr", "max_lr")
        # DeepSpeed shows us one group at a time.
        groups = groups if now or groups is self._all_groups else [*groups, *self._all_groups]
        rates = [group[key] for group in groups for key in keys if key in group]
        if not any(isinstance(rate, Tensor) for rate in rates):
            return max(rates)
        device = self._params()[0].device
        return reduce(TensorOps.maximum, [move(rate, device) for rate in rates])

    def _add(self, sums: list[list[Scalar]]) -> list[Scalar]:
        """Adds up each term of some passes."""
        totals = sums[0]
        for more in sums[1:]:
            device = self._scalars().device
            totals = [move(a, device) + move(b, device) for a, b in zip(totals, more, strict=True)]
        return totals

    def _total(self, buckets: list[ParamBucket], sums: list[list[Scalar]]) -> list[Scalar]:
        """The same, also over the ranks that hold flat shards of the model."""
        first, totals = buckets[0], self._add(sums)
        flat = is_flat_shard(first.params[0]) or first.group.get("fsdp_in_use")
        if flat and not any(bucket.shard_groups for bucket in buckets):
            return add_over([torch.distributed.group.WORLD], totals, first.device)
        return totals

    def _judge(
        self,
        buckets: list[ParamBucket],
        rule: Rule = guard.judge,
        outputs: tuple[str, ...] = (),
        /,
        **options: Scalar,
    ) -> Any:
        """Run the guard, or a rule that calls it, on the shared numbers, and tell the buckets.

        Pass the result to `_report` once the weights are updated.
        """
        shared = self._scalars().update(rule, guard.OUTPUTS + outputs, **options)
        for bucket in buckets:
            bucket.accepted, bucket.seed = shared.accepted, shared.seed
        return shared

    def _report(self, shared: Any) -> Any:
        """Tell the user what the guard has met, and return the shared numbers as floats."""
        seen = self._scalars().recent() if isinstance(shared.taken, Tensor) else shared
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
