"""What `Auto` asks of a direction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._base import Batch, Group, Slot
from .._base.buckets import is_large
from .._base.matrices import real_dtype

Buffers = Mapping[str, Sequence[Tensor]]
"""Columns, each shaped like the batch's weights."""
NAMES = ("signal", "update")


class Preconditioner:
    """A direction at work on one batch of parameters.

    `numbers` holds vectors with an entry for each parameter: `moving` is 0 if it sits this step
    out, `count` is the number of its step, and `grad_mean_square` the running mean square of its
    `signal`. The update is multiplied by `scale`, which is 1 unless the preconditioner sets it.
    """

    def __init__(self, batch: Batch, numbers: Mapping[str, Tensor]) -> None:
        self.batch, self.numbers = batch, numbers
        self._kept: Buffers | None = None

    def buffers(self) -> Buffers:
        """Room for the gradient, as `signal`, and the momentum, as `update`."""
        if self._kept is not None:
            return self._kept
        weights, first = self.batch.column("weight"), self.batch.params[0]
        buffers = {
            name: [torch.empty_like(w, dtype=real_dtype(first)) for w in weights] for name in NAMES
        }
        self._kept = None if is_large(first) else buffers
        return buffers

    def precondition(self, buffers: Buffers) -> None:
        """Turn `update` into the direction, in place."""
        raise NotImplementedError

    def dissolve(self) -> None:
        """Runs when the batch is no longer in use."""


class Direction(Protocol):
    """A frozen set of settings."""

    def slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        """The state that it keeps for a parameter."""

    def bind(self, batch: Batch, numbers: Mapping[str, Tensor], ages: list[int]) -> Preconditioner:
        """`ages` are the steps that each parameter has been in, known without asking the device."""
