"""State that is kept for only one weight in every few."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine import COUNTER, Rule, Scalar, Table
from .batch import Batch
from .sharding import is_sharded
from .state import Slot


def every(stride: int, tensor: Tensor) -> Tensor:
    """A copy of every `stride`-th real number of `tensor`."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.flatten()[:: int(stride)].clone(memory_format=torch.contiguous_format)


def sample_slot(param: Tensor, full: Slot, stride: int) -> Slot:
    if is_sharded(param):
        raise ValueError("sampled state (slice_p > 1) can't be sharded: use compact=True instead")
    size = param.numel() * (2 if param.is_complex() else 1)
    return Slot(full.dtype.to_real(), (-(-size // int(stride)),))


class Sample:
    """Every `stride`-th weight and gradient of a batch as they are now, and the state `keys`."""

    def __init__(self, batch: Batch, stride: int, *keys: str) -> None:
        keys += (COUNTER,) if COUNTER in batch.keys else ()
        columns = {
            name: [every(stride, x) for x in batch.column(name)] for name in ("weight", "grad")
        }
        columns |= {key: [state[key] for state in batch.states] for key in keys}
        self._table = Table(columns, batch.executor)

    def run(self, rule: Rule, /, *, gate: Scalar = True, **options: Any) -> list[Scalar]:
        return self._table.run(rule, options, gate)
