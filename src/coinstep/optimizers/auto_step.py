"""The order of `Auto`'s passes over the parameters of one group."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._base import ParamBucket, unless_zero
from .._base.matrices import is_matrix, matrices_of
from .._base.per_tensor import AGE, NO_BUFFERS, PerTensorScalars
from .._engine import Mirror
from ..step_sizes.first_guess import Guess
from . import auto_rules as rules

NUMBERS = (AGE, "count", "last_moved", "grad_unit", "grad_mean_square", "surge", *Guess._fields)
"""What `Auto` keeps for each tensor, besides what its parts do."""
SCRATCH = (
    *("size", "share", "moving", "gamma", "gain", "scale", "renewed"),
    *("newest", "nesterov", "is_matrix", "shrink", "recency"),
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
        self.set("is_matrix", list(map(is_matrix, self.params)))
        self.set("share", [size / total for size in sizes])
        self._passes = {}
        for bucket in buckets:
            direction, numbers = config.direction(bucket.members[0]), self.parts[bucket]
            whole = direction.bind(bucket, numbers, [int(age) for age in self.ages[bucket]])
            descend = rules.descend(None if whole else direction)
            self._passes[bucket] = numbers, rules.fill_buffers(direction), whole, descend

    def step(self, shared: Any) -> None:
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
        )
        group["step_size"] = self._mean.read(mean)
        for bucket in self.active:
            self.ages[bucket] += 1
            numbers, fill_buffers, preconditioner, descend = self._passes[bucket]
            buffers = NO_BUFFERS
            if preconditioner:
                buffers = preconditioner.buffers()
                # The momentum's memory is so short that rounding to nearest loses nothing.
                bucket.seed = None
                signal = "signal" in buffers
                bucket.run(fill_buffers, extra=buffers, per_tensor=numbers, signal=signal)
                preconditioner.precondition()
            # The host knows this count, so the rounding noise is cheaper to make from it.
            bucket.seed = float(self.ages[bucket][0])
            bucket.run(
                descend,
                extra=buffers,
                per_tensor=numbers,
                weight_decay=unless_zero(group["weight_decay"]),
                epoch_decay=epoch_decay,
                cap=None if is_matrix(bucket.params[0]) else cap,
            )
            # A large bucket's buffers must go before the next one's are made.
            bucket.release()

    def dissolve(self) -> None:
        super().dissolve()
        for _, _, preconditioner, _ in self._passes.values():
            if preconditioner:
                preconditioner.dissolve()
