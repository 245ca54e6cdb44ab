"""Sparse gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine import COUNTER
from .bucket import ParamBucket


class SparseBucket(ParamBucket):
    """Runs the dense rule on just the rows that a sparse gradient names.

    That is the whole update only if a zero gradient changes nothing. Where momentum or decay
    moves the other rows too, the gradient is made dense.
    """

    rows_only = False
    _gathered: list[tuple[Tensor, tuple[Tensor, ...], Tensor]]

    def close(self) -> None:
        for tensor, index, rows in self._gathered:
            tensor[index] = rows
        self._gathered = []
        super().close()

    def _bind(self, columns: list[Any], active: list[int] | None) -> bool:
        columns = [list(column) for column in columns]
        self._gathered = []
        for row, grad in enumerate(columns[1]):
            if not (self.rows_only and grad.layout == torch.sparse_coo and grad.sparse_dim()):
                columns[1][row] = grad.to_dense()
                continue
            grad = grad.coalesce()
            index = tuple(grad.indices())
            for name, column in zip(self._names, columns, strict=True):
                if name == "grad":
                    column[row] = grad.values()
                elif name != COUNTER:
                    tensor, column[row] = column[row], column[row][index]
                    self._gathered.append((tensor, index, column[row]))
        self._tables.clear()
        return super()._bind(columns, active)
