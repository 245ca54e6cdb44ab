"""State that is kept for only one weight in every few."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine import COUNTER, Rule, Scalar, Table
from .batch import Batch
from .sharding import is_sharded
from .state import Slot


def sample_slot(param: Tensor, full: Slot, stride: int) -> Slot:
    if is_sharded(param):
        raise ValueError("sampled state (slice_p > 1) can't be sharded: use compact=True instead")
    size = param.numel() * (2 if param.is_complex() else 1)
    return Slot(full.dtype.to_real(), (-(-size // int(stride)),))


class Sample:
    """Every `stride`-th weight and gradient of a batch, as they were when it was made."""

    def __init__(self, batch: Batch, stride: int, *keys: str) -> None:
        self._batch, self._stride = batch, int(stride)
        keys += (COUNTER,) if COUNTER in batch.keys else ()
        self._columns = {name: self._take(name) for name in ("weight", "grad")}
        self._columns |= {key: [state[key] for state in batch.states] for key in keys}

    def note_moves(self) -> None:
        """Add a column `move`: how far each weight has gone since."""
        self._columns["move"] = moves = self._take("weight")
        torch._foreach_sub_(moves, self._columns["weight"])

    def run(self, rule: Rule, /, *, gate: Scalar = True, **options: Any) -> list[Scalar]:
        return Table(self._columns, self._batch.executor).run(rule, options, gate)

    def _take(self, name: str) -> list[Tensor]:
        column = self._batch.column(name)
        plain = torch.contiguous_format
        return [tensor.flatten()[:: self._stride].clone(memory_format=plain) for tensor in column]
