"""The torch executor: runs a program with torch's own operations, on any device and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .eager_code import function
from .lane import Lane
from .scalars import Scalar, capturing, move, on_host, unpack, widest_float
from .trace import Layout, Program

Piece = tuple[int, Sequence[Tensor]]
"""A part of one row: the position of its first element, and a view of each column."""


class TorchLane(Lane):
    """Must run with autograd off, as an optimizer's step does."""

    def __init__(self, layout: Layout, rows: list[int], columns: list[Sequence[Tensor]]) -> None:
        super().__init__(layout, rows, columns)
        # What the CPU's cache holds, or what hides the cost of a launch on an accelerator.
        # Widening and rounding take many more temporaries.
        narrow = any(dtype.itemsize == 2 for _, dtype in layout)
        self._limit = (1 << 17 if narrow else 1 << 20) if on_host(self.device) else 1 << 25
        self._in_one_batch = sum(columns[0][row].numel() for row in rows) <= self._limit

    def run(
        self,
        program: Program,
        columns: list[Sequence[Tensor]],
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
    ) -> list[Scalar]:
        gate, *options = (move(number, self.device) for number in (gate, *numbers.values()))
        gated, sums = isinstance(gate, Tensor), []
        for step, rows in self._by_step(columns, gate, count) if gated or gate else ():
            tensors = any(isinstance(number, Tensor) for number in (step, *options))
            for pieces in self._batches(columns, rows):
                run = function(program, tensors, gated, len(pieces) > 1)
                parts = list(zip(*(row for _, row in pieces), strict=True))
                sums.append(run(parts, options, step, gate, pieces[0][0]))
        if not program.terms or not sums:
            return [0.0] * len(program.terms)
        stacked = torch.stack([torch.stack(terms) for terms in sums])
        return unpack(stacked.sum(0, dtype=widest_float(self.device)))

    def _by_step(
        self, columns: list[Sequence[Tensor]], gate: Scalar, count: bool
    ) -> list[tuple[Scalar, list[int]]]:
        """The rows, in sets that share a step count."""
        if self.counter is None:
            return [(None, self.rows)]
        counters = [columns[self.counter][row] for row in self.rows]
        if not on_host(counters[0].device):
            if count:
                rise: Any = gate if torch.is_tensor(gate) else 1
                torch._foreach_add_(counters, [rise] * len(counters))
            steps = [move(counter, self.device) for counter in counters]
            return [(step, [row]) for step, row in zip(steps, self.rows, strict=True)]
        if capturing(self.device):
            raise RuntimeError(
                "a CUDA graph would freeze this optimizer's step count, which is on the CPU: "
                'build it with executor="triton", or with capturable=True'
            )
        if count:
            torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
        sets = defaultdict(list)
        for counter, row in zip(counters, self.rows, strict=True):
            sets[counter.item()].append(row)
        return list(sets.items())

    def _batches(self, columns: list[Sequence[Tensor]], rows: list[int]) -> Iterator[list[Piece]]:
        limit, size = self._limit, 0
        if len(rows) == len(self.rows) and self._in_one_batch:
            yield [(0, [column[row] for column in columns]) for row in rows]
            return
        batch: list[Piece] = []
        for row in rows:
            for piece in self._split(0, [column[row] for column in columns], limit):
                length = piece[1][0].numel()
                if batch and size + length > limit:
                    yield batch
                    batch, size = [], 0
                if length:
                    batch.append(piece)
                    size += length
        if batch:
            yield batch

    def _split(self, offset: int, row: Sequence[Tensor], limit: int) -> Iterator[Piece]:
        first = row[0]
        if first.numel() <= limit:
            yield offset, row
            return
        dim = max(range(first.ndim), key=lambda d: (first.shape[d] > 1, first.stride(d)))
        slab = first.numel() // first.shape[dim]
        width = max(limit // slab, 1)
        for start in range(0, first.shape[dim], width):
            length = min(width, first.shape[dim] - start)
            views = [tensor.narrow(dim, start, length) if tensor.ndim else tensor for tensor in row]
            yield from self._split(offset + start * slab, views, limit)
