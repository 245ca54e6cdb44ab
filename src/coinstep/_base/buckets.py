"""Numbers that belong to one tensor each, held as vectors so that one pass updates them all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .._engine import Rule, Scalar, Table, capturing, on_host, widest_float
from .batch import Batch
from .state import Slot, StackedState, number_slot

AGE = "age"
"""How many steps a tensor has been in. It decides which work is done, so it stays on the host."""
LARGE = 1 << 16
"""From this many weights, a tensor's memory matters more than the calls that it takes."""
BATCH_ON_CPU, BATCH = 1 << 21, 1 << 24
"""The most weights in a batch of several tensors, which bounds the temporaries."""
_CPU = torch.device("cpu")


def is_large(param: Tensor) -> bool:
    return param.numel() >= LARGE


def in_batches(params: Sequence[Tensor], rows: list[int]) -> list[list[int]]:
    """`rows`, with equal shapes side by side, in batches of a bounded size."""
    limit, size = BATCH_ON_CPU if on_host(params[rows[0]].device) else BATCH, 0
    batches: list[list[int]] = []
    for row in sorted(rows, key=lambda row: params[row].shape):
        size += params[row].numel()
        if not batches or size > limit:
            batches.append([])
            size = params[row].numel()
        batches[-1].append(row)
    return batches


def number_slots(param: Tensor, names: Iterable[str]) -> dict[str, Slot]:
    number = number_slot(param)
    return {name: number._replace(device=_CPU) if name == AGE else number for name in names}


def require_no_capture(name: str, batches: Sequence[Batch]) -> None:
    if capturing(batches[0].device):
        raise RuntimeError(
            f"{name}'s step can't be captured in a CUDA graph, since its work differs from step to "
            "step. Capture the forward and backward passes, and call step() outside the graph"
        )


class ParamBucket:
    """The batches of one group on one device, and a vector for each of their tensors' numbers.

    The `slots` are kept in the parameters' states. The `scratch` numbers last for one step, and
    `sums` is a matrix of those among them that a pass over the weights adds up.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        states: Mapping[Tensor, dict[str, Any]],
        slots: dict[str, Slot],
        scratch: Iterable[str],
        sums: Sequence[str],
    ) -> None:
        self.batches, self.device = list(batches), batches[0].device
        self.params = [param for batch in batches for param in batch.members]
        self.states = [states[param] for param in self.params]
        self._state = StackedState(self.states, slots, self.device)
        self.ages = self._state.tensors[AGE].numpy()
        options: dict[str, Any] = {"dtype": widest_float(self.device), "device": self.device}
        with torch.inference_mode(False):
            self.sums = torch.zeros(len(sums), len(self.params), **options)
            self.numbers = self._state.tensors | dict(zip(sums, self.sums, strict=True))
            self.numbers |= {name: torch.ones(len(self.params), **options) for name in scratch}
        ends = accumulate((len(batch.members) for batch in batches), initial=0)
        self.spans = [slice(*pair) for pair in pairwise(ends)]
        """Where each batch lies in the vectors."""
        self._starts = {batch: span.start for batch, span in zip(batches, self.spans, strict=True)}
        here = {name: [self.numbers[name]] for name in self.numbers if name != AGE}
        self._table = Table(here, batches[0].executor)

    def is_current(self, batches: Sequence[Batch]) -> bool:
        """Whether it has these batches, with their state as it was. Others may be idle."""
        starts = [self._starts.get(batch) for batch in batches]
        return all(
            start is not None and self._state.holds(start, batch.states[0])
            for start, batch in zip(starts, batches, strict=True)
        )

    def run(self, rule: Rule, /, **options: Any) -> list[Scalar]:
        """Apply `rule` to each tensor's numbers, and return the totals of its terms."""
        return self._table.run(rule, options)

    def set(self, name: str, values: Sequence[float]) -> None:
        vector = self.numbers[name]
        vector.copy_(torch.tensor(values, dtype=vector.dtype, device=_CPU), non_blocking=True)

    def dissolve(self) -> None:
        self._state.dissolve()
