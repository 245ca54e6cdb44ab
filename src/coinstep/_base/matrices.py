"""How tensors are seen as stacks of matrices, whatever their layout, device or sharding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .options import Group
from .sharding import from_local, is_sharded, local, placed_like, whole

LONGEST_KERNEL = 15
"""Three dimensions are a convolution's, not a stack's, if either of the last two is this short."""


class Matrices(NamedTuple):
    """The shape of a stack of real matrices."""

    depth: int
    rows: int
    columns: int


def as_matrices(param: Tensor, group: Group) -> Matrices | None:
    """The stack that `param` holds, or None if it has under two dimensions or no weights.

    ``[experts, rows, columns]`` is a stack. A convolution is one matrix, with a row for each
    output channel. A group's ``"stacked"`` settles which of the two its tensors are.
    """
    if param.ndim < 2 or not param.numel():
        return None
    stacked = group.get("stacked")
    if stacked is None:
        stacked = param.ndim == 3 and min(param.shape[1:]) > LONGEST_KERNEL
    depth, rows = (param.shape[:-2].numel(), param.size(-2)) if stacked else (1, len(param))
    return Matrices(depth, rows, param.numel() // (depth * rows) * (2 if param.is_complex() else 1))


def is_matrix(param: Tensor) -> bool:
    return param.ndim >= 2 and param.numel() >= 2


def whole_real(param: Tensor) -> Tensor:
    """All of a parameter's real numbers, from all its shards."""
    weights = whole(param.detach())
    return torch.view_as_real(weights) if weights.is_complex() else weights


def matrices_of(param: Tensor, group: Group) -> Matrices:
    """The same, with a vector as one row, and without leading dimensions of 1."""
    while param.ndim > 2 and len(param) == 1:
        param = torch.empty(param.shape[1:], dtype=param.dtype, device="meta")
    return as_matrices(param, group) or Matrices(1, 1, param.numel() * (1 + param.is_complex()))


@cache
def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, unless this CPU would have to emulate it."""
    if device.type != "cpu":
        return torch.bfloat16
    found = torch.cpu.get_capabilities()
    native = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def real_dtype(param: Tensor) -> torch.dtype:
    """The dtype in which to compute with a parameter's numbers."""
    return torch.promote_types(param.dtype.to_real(), torch.float32)


class MatrixBuffer:
    """Room for a number for each weight of some parameters of one shape.

    Rules see it as `parts`, laid out and sharded like the `weights`. Products see `matrices`.
    Where the two can't be the same memory, `gather` and `scatter` copy between them.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        weights: Sequence[Tensor],
        shape: Matrices,
        dtype: torch.dtype,
    ) -> None:
        self._params, first = params, weights[0]
        self._wholes = torch.empty(
            len(params),
            *params[0].shape,
            *first.shape[params[0].ndim :],
            dtype=dtype,
            device=first.device,
        )
        self.matrices = self._wholes.view(-1, shape.rows, shape.columns)
        self._apart = is_sharded(params[0]) or not all(w.is_contiguous() for w in weights)
        self.parts: Sequence[Tensor] = (
            [torch.empty_like(weight, dtype=dtype) for weight in weights]
            if self._apart
            else self._wholes.unbind()
        )

    def gather(self) -> None:
        if self._apart:
            for target, part, param in zip(self._wholes, self.parts, self._params, strict=True):
                target.copy_(whole(from_local(part, param)))

    def scatter(self) -> None:
        if self._apart:
            for source, part, param in zip(self._wholes, self.parts, self._params, strict=True):
                part.copy_(local(placed_like(source, param)))
