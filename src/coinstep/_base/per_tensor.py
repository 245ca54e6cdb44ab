"""Numbers that belong to one tensor each, held as vectors so that one pass updates them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .._engine import Rule, Scalar, Table, capturing, move, private, widest_float
from .bucket import ParamBucket
from .state import Slot, StackedState, number_slot

AGE = "age"
"""How many steps a tensor has been in. It decides which work is done, so it stays on the host."""
NO_BUFFERS: Mapping[str, Sequence[Tensor]] = {}
_CPU = torch.device("cpu")
_zero = private.foreach("zero_")


def number_slots(param: Tensor, names: Iterable[str]) -> dict[str, Slot]:
    number = number_slot(param)
    return {name: number._replace(device=_CPU) if name == AGE else number for name in names}


def require_no_capture(name: str, buckets: Sequence[ParamBucket]) -> None:
    if capturing(buckets[0].device):
        raise RuntimeError(
            f"{name}'s step can't be captured in a CUDA graph, since its work differs from step to "
            "step. Capture the forward and backward passes, and call step() outside the graph"
        )


class PerTensorScalars:
    """The buckets of one group on one device, and a vector for each of their tensors' numbers.

    Those that are `saved` are kept in the parameters' states. The `scratch` numbers last for one
    step, as do the `sums`, which a pass over the weights adds up.
    """

    def __init__(
        self,
        buckets: Sequence[ParamBucket],
        states: Mapping[Tensor, dict[str, Any]],
        saved: Iterable[str],
        scratch: Iterable[str],
        sums: Sequence[str],
    ) -> None:
        self.buckets, self.device = list(buckets), buckets[0].device
        self.active: Sequence[ParamBucket] = ()
        """The buckets that take part in this step."""
        self.params = [param for bucket in buckets for param in bucket.members]
        held = [states[param] for param in self.params]
        self._state = StackedState(held, number_slots(self.params[0], saved), self.device)
        options: dict[str, Any] = {"dtype": widest_float(self.device), "device": self.device}
        with torch.inference_mode(False):
            self._sums = torch.zeros(len(sums), len(self.params), **options)
            self.numbers = self._state.tensors | dict(zip(sums, self._sums, strict=True))
            self.numbers |= {name: torch.ones(len(self.params), **options) for name in scratch}
        ages = self.numbers.pop(AGE).numpy()
        self._table = Table({name: [v] for name, v in self.numbers.items()}, buckets[0].executor)
        ends = pairwise(accumulate((len(bucket.members) for bucket in buckets), initial=0))
        self._spans = {bucket: slice(*pair) for bucket, pair in zip(buckets, ends, strict=True)}
        self.ages = {bucket: ages[span] for bucket, span in self._spans.items()}
        self._bucket_sums = {bucket: self._sums[:, span] for bucket, span in self._spans.items()}
        self.parts: dict[ParamBucket, dict[str, Tensor]] = {}
        """Each bucket's part of each vector."""
        for bucket, span in self._spans.items():
            bucket.states = held[span]
            self.parts[bucket] = {name: vector[span] for name, vector in self.numbers.items()}

    def is_current(self, buckets: Sequence[ParamBucket]) -> bool:
        """Whether it has these buckets, with their state as it was. Others may be idle."""
        return all(
            bucket in self._spans and self._state.holds(self._spans[bucket].start, bucket.states[0])
            for bucket in buckets
        )

    def measure(self, rule_for: Callable[[ParamBucket], Rule]) -> None:
        """Fill the sums, with zeros for idle tensors.

        A rule may leave out the later sums, which then mean nothing.
        """
        if len(self.active) < len(self.buckets):
            self._sums.zero_()
        for bucket in self.active:
            sums = self._bucket_sums[bucket]
            bucket.run(rule_for(bucket), extra=NO_BUFFERS, per_tensor=self.parts[bucket], out=sums)
            if bucket.idle:
                _zero([sums[:, row] for row in bucket.idle])

    def total(self, name: str) -> Scalar:
        """The sum of one number over all the tensors."""
        return move(self.numbers[name].sum(), self.device)

    def run(self, rule: Rule, /, **options: Any) -> list[Scalar]:
        """Apply `rule` to each tensor's numbers, and return the totals of its terms."""
        return self._table.run(rule, options)

    def set(self, name: str, values: Sequence[float]) -> None:
        vector = self.numbers[name]
        vector.copy_(torch.tensor(values, dtype=vector.dtype, device=_CPU), non_blocking=True)

    def dissolve(self) -> None:
        self._state.dissolve()


def activate[T: PerTensorScalars](
    held: dict[Hashable, T], buckets: list[ParamBucket], build: Callable[[list[ParamBucket]], T]
) -> list[T]:
    """The numbers of this step's buckets. `held` keeps them for as long as they are current."""
    alike: dict[Hashable, list[ParamBucket]] = defaultdict(list)
    for bucket in buckets:
        alike[id(bucket.group), bucket.device].append(bucket)
    for key, some in alike.items():
        if (old := held.get(key)) is None or not old.is_current(some):
            if old is not None:
                old.dissolve()
            # Buckets of the same plan that are idle in this step may be back in the next.
            idle = [bucket for bucket in old.buckets if bucket.plan is some[0].plan] if old else []
            held[key] = build(list(dict.fromkeys([*some, *idle])))
        held[key].active = some
    return [held[key] for key in alike]
