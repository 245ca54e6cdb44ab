"""The order of `Auto`'s passes over the parameters of one group."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch import Tensor

from .._base import ParamBucket, unless_zero
from .._base.free import squares
from .._base.matrices import is_matrix, matrices_of
from .._base.per_tensor import AGE, NO_BUFFERS, PerTensorScalars
from .._engine import Mirror, Scalar
from ..step_sizes.first_guess import Guess
from . import auto_rules as rules

NUMBERS = (
    *(AGE, "count", "last_moved", "grad_unit", "grad_mean_square", "surge", *Guess._fields),
    *(*rules.COSINES, "weight_rms", "alignment", "streak", "unaveraged"),
)
"""What `Auto` keeps for each tensor, besides what its parts do."""
SCRATCH = (
    *("size", "share", "moving", "gamma", "gain", "scale", "renewed"),
    *("newest", "nesterov", "is_matrix", "is_huge", "shrink", "recency"),
    *("cautious", "pull", "rate"),
)
SHORTEST_EPOCH = 25
"""Shorter epochs count as this many steps: learning takes some, however little data there is."""
MOST_EPOCHS = 20
"""More epochs than this make the decay no stronger."""


class AutoStep(PerTensorScalars):
    def __init__(
        self,
        buckets: Sequence[ParamBucket],
        states: Mapping[Tensor, dict[str, Any]],
        config: rules.AutoConfig,
    ) -> None:
        super().__init__(buckets, states, (*NUMBERS, *config.numbers), SCRATCH, rules.SUMS)
        self.config, self.group, self._mean = config, buckets[0].group, Mirror()
        self._choose_rates = rules.choose_rates(config)
        sizes = [math.prod(matrices_of(param, self.group)) for param in self.params]
        total = max(sum(sizes), 1)
        self.set("size", sizes)
        self.set("is_matrix", matrices := list(map(is_matrix, self.params)))
        self._matrices = sum(matrices)
        self.set("share", [size / total for size in sizes])
        self.set("is_huge", list(map(config.is_huge, self.params)))
        self._may_be_loose = not any(map(is_matrix, self.group["params"]))
        self._huge = {bucket for bucket in buckets if config.is_huge(bucket.members[0])}
        self._unsampled: Set[ParamBucket] = frozenset()
        self._passes = {}
        for bucket in buckets:
            direction, ages = config.direction(bucket.members[0]), self.ages[bucket]
            whole = direction.bind(bucket, self.parts[bucket], [int(age) for age in ages])
            descend = rules.descend(None if whole else direction)
            self._passes[bucket] = rules.fill_buffers(direction), whole, descend

    def observe(self) -> list[Scalar]:
        """Read the gradients. Returns the sums of their squares, of `cycling` and of matrices."""
        ages = {int(age) for bucket in self._huge for age in self.ages[bucket]}
        sampled = any(map(self.config.matrices.is_sampled, ages))
        self._unsampled = frozenset() if sampled else self._huge
        self.measure(lambda bucket: squares if bucket in self._unsampled else rules.measure)
        return [self.total("grad_squares"), self.total("cycling"), self._matrices]

    def step(self, shared: Any, cycling: Scalar, matrices: Scalar) -> None:
        """Update the weights, given the model's numbers for this step."""
        group, epochs_per_step, epoch_decay = self.group, 0.0, None
        cap = group["max_step_size"] or math.inf
        if epochs := group["epochs"]:
            epoch = max(group["total_steps"] / min(epochs, MOST_EPOCHS), SHORTEST_EPOCH)
            epochs_per_step, epoch_decay = 1 / epoch, 1 / (self.config.decay_epochs * epoch)
        (mean,) = self.run(
            self._choose_rates,
            lr=self.active[0].lr,
            gamma_per_lr=shared.gamma_per_lr,
            trust=shared.trust,
            cap=cap,
            taken=shared.taken,
            epochs_per_step=epochs_per_step,
            unsampled=float(bool(self._unsampled)),
            cycling=cycling,
            matrices=matrices,
        )
        group["step_size"] = self._mean.read(mean)
        for bucket in self.active:
            self.ages[bucket] += 1
            fill_buffers, preconditioner, descend = self._passes[bucket]
            buffers, numbers = NO_BUFFERS, self.parts[bucket]
            if preconditioner:
                # The newest gradient's share of the momentum is over ten times its rounding error,
                # so rounding to nearest can't stall it.
                bucket.seed = None
                buffers, signal = preconditioner.prepare()
                bucket.run(fill_buffers, extra=buffers, per_tensor=numbers, signal=signal)
                preconditioner.precondition()
            # The host knows this count, so the rounding noise is cheaper to make from it.
            bucket.seed = float(self.ages[bucket][0])
            bucket.run(
                descend,
                extra=buffers,
                per_tensor=numbers,
                matrix=is_matrix(bucket.params[0]),
                sampled=bucket not in self._unsampled,
                weight_decay=unless_zero(group["weight_decay"]),
                epoch_decay=epoch_decay,
                cap=cap if self._may_be_loose else None,
            )
            # A large bucket's buffers must go before the next one's are made.
            bucket.release()

    def dissolve(self) -> None:
        super().dissolve()
        for _, preconditioner, _ in self._passes.values():
            if preconditioner:
                preconditioner.dissolve()
