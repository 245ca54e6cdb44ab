"""State that is kept for only one weight in every few."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine import SEED, Rule, Scalar, Table
from .bucket import ParamBucket
from .sharding import is_sharded, local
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
    """Every `stride`-th weight and gradient of a bucket as they are now, and the state `keys`."""

    def __init__(self, bucket: ParamBucket, stride: int, *keys: str) -> None:
        columns = {
            name: [every(stride, x) for x in bucket.column(name)] for name in ("weight", "grad")
        }
        columns |= {key: [state[key] for state in bucket.states] for key in keys}
        self._bucket, self._table = bucket, Table(columns, bucket.executor)

    def run(self, rule: Rule, /, *, gate: Scalar = True, **options: Any) -> list[Scalar]:
        return self._table.run(rule, options | {SEED: self._bucket.seed}, gate)


def note_start(start: Tensor, param: Tensor, stride: int, *, unless: Tensor) -> None:
    """Copy the weights, or every `stride`-th, to `start`, if `unless` is all zero."""
    weights = every(stride, param) if stride > 1 else local(param)
    local(start).copy_(torch.where(local(unless).any(), local(start), weights))
