"""One step of `Auto`, for the parameters of a bucket."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import Batch, Group, unless_zero
from .._base.buckets import AGE, ParamBucket, number_slots
from .._base.matrices import is_matrix, matrices_of
from .._engine import Mirror, Scalar, move, on_host, private
from ..directions import Direction
from ..step_sizes.first_guess import Guess, look_at_param
from . import auto_rules as rules

NUMBERS = (AGE, "count", "last_moved", "grad_unit", "grad_mean_square", "surge", *Guess._fields)
"""What `Auto` keeps for each tensor, besides what its direction and its step-size rule do."""
SCRATCH = ("size", "share", "moving", "pace", "gain", "scale", "renewed")
SHORTEST_EPOCH = 25
"""Shorter epochs count as this many steps: learning takes some, however little data there is."""
MOST_EPOCHS = 20
"""More epochs than this make the decay no stronger."""
_zero = private.foreach("zero_")


class AutoBucket(ParamBucket):
    def __init__(
        self,
        batches: Sequence[Batch],
        states: Mapping[Tensor, dict[str, Any]],
        config: rules.AutoConfig,
        directions: Sequence[Direction],
    ) -> None:
        slots = number_slots(batches[0].members[0], (*NUMBERS, *config.step_size.state))
        super().__init__(batches, states, slots, SCRATCH, rules.SUMS)
        self.config, self.group, self._mean = config, batches[0].group, Mirror()
        self._choose_rates = rules.choose_rates(
            config.step_size, config.curve, config.renewed_count
        )
        self.set("size", [math.prod(matrices_of(param, self.group)) for param in self.params])
        torch.div(
            self.numbers["size"], self.numbers["size"].sum().clamp(min=1), out=self.numbers["share"]
        )
        started = self.numbers["step_size"].tolist() if on_host(self.device) else self.ages
        pairs = enumerate(zip(self.ages, started, strict=True))
        self._newcomers = [row for row, signs in pairs if not all(signs)]
        self._work = {}
        self._playing: Sequence[Batch] = ()
        for batch, direction, span in zip(batches, directions, self.spans, strict=True):
            batch.states = self.states[span]
            numbers = {name: vector[span] for name, vector in self.numbers.items() if name != AGE}
            preconditioner = direction.bind(batch, numbers, [int(age) for age in self.ages[span]])
            self._work[batch] = preconditioner, numbers, self.sums[:, span], self.ages[span]

    def measure(self, playing: Sequence[Batch]) -> Scalar:
        """Fill the sums of this step's batches, and return the squared norm of their gradients.

        To the rules, a tensor that is idle is one whose gradient is zero.
        """
        self._playing = playing
        if len(playing) < len(self.batches):
            self.sums.zero_()
        for batch in playing:
            batch.run(rules.measure, out=(sums := self._work[batch][2]))
            if batch.idle:
                _zero([sums[:, row] for row in batch.idle])
        return move(self.numbers["grad_squares"].sum(), self.device)

    @staticmethod
    def welcome(
        buckets: Sequence[AutoBucket],
        config: rules.AutoConfig,
        groups: Sequence[Group],
        left: Scalar,
    ) -> None:
        """Note where the tensors that take their first step start, and guess their step sizes."""
        if not any(bucket._newcomers for bucket in buckets):
            return
        joining = [
            (bucket.params[row], bucket.states[row], bucket.group)
            for bucket in buckets
            for row in bucket._newcomers
            if bucket.params[row].numel()
        ]
        looks = [look_at_param(param, group) for param, _, group in joining]
        alone = not any(is_matrix(param) for group in groups for param in group["params"])
        guesses = config.first_guess(looks, alone, left)
        for (param, state, _), guess in zip(joining, guesses, strict=True):
            state["start"].copy_(param)
            # A checkpoint of format 1 brings a step size along, which holds for every weight.
            unset = state["step_size"] == 0
            for name, number in guess._asdict().items():
                state[name].copy_(torch.where(unset | (name == "trained"), number, state[name]))
        for bucket in buckets:
            bucket._newcomers = []

    def step(self, pace: Scalar, trust: Scalar, taken: Scalar) -> None:
        config, group = self.config, self.group
        cap, fading, forgetting = group["max_step_size"] or math.inf, 0.0, None
        if epochs := group["epochs"]:
            epoch = max(group["total_steps"] / min(epochs, MOST_EPOCHS), SHORTEST_EPOCH)
            fading, forgetting = 1 / epoch, 1 / (config.decay_epochs * epoch)
        (mean,) = self.run(
            self._choose_rates, pace=pace, trust=trust, cap=cap, taken=taken, fading=fading
        )
        group["step_size"] = self._mean.read(mean)
        momentum: dict[str, Any] = {"momentum": config.momentum, "nesterov": config.nesterov}
        for batch in self._playing:
            preconditioner, numbers, _, ages = self._work[batch]
            ages += 1
            buffers, matrices = preconditioner.buffers(), is_matrix(batch.params[0])
            batch.run(rules.gather_momentum, extra=buffers, per_tensor=numbers, **momentum)
            preconditioner.precondition(buffers)
            batch.run(
                rules.descend,
                extra=buffers,
                per_tensor=numbers,
                weight_decay=unless_zero(group["weight_decay"]),
                forgetting=forgetting if matrices else None,
                memory=config.average_memory,
                cap=None if matrices else cap,
            )
            # A large batch's buffers must go before the next one's are made.
            batch.release()
            del buffers

    def dissolve(self) -> None:
        super().dissolve()
        for preconditioner, *_ in self._work.values():
            preconditioner.dissolve()
