"""The torch executor: runs a program with torch's own operations, on any device and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .eager_code import function
from .lane import Columns, Lane, Vectors
from .scalars import Scalar, capturing, move, on_host, unpack, widest_float
from .trace import Layout, Program

Piece = tuple[int, Sequence[Tensor]]
"""A part of one row: the position of its first element, and a view of each column."""


class TorchLane(Lane):
    """Must run with autograd off, as an optimizer's step does."""

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        super().__init__(layout, rows, columns, vectors)
        # What the CPU's cache holds, or what hides the cost of a launch on an accelerator.
        # Widening and rounding take many more temporaries.
        narrow = any(dtype.itemsize == 2 for _, dtype in layout)
        self._limit = (1 << 17 if narrow else 1 << 20) if on_host(self.device) else 1 << 25
        self._in_one_batch = sum(columns[0][row].numel() for row in rows) <= self._limit

    def run(
        self,
        program: Program,
        columns: Columns,
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> list[Scalar]:
        gate, *options = (move(number, self.device) for number in (gate, *numbers.values()))
        gated, sums = isinstance(gate, Tensor), []
        if self.vectors or out is not None:
            self._run_by_row(program, columns, options, gate, count, out)
            return []
        for step, rows in self._by_step(columns, gate, count) if gated or gate else ():
            tensors = any(isinstance(number, Tensor) for number in (step, *options))
            for pieces in self._batches(columns, rows):
                run = function(program, tensors, gated, len(pieces) > 1, False)
                parts = list(zip(*(row for _, row in pieces), strict=True))
                sums.append(run(parts, options, {self.counter: step}, gate, pieces[0][0]))
        if not program.terms or not sums:
            return [0.0] * len(program.terms)
        stacked = torch.stack([torch.stack(terms) for terms in sums])
        return unpack(stacked.sum(0, dtype=widest_float(self.device)))

    def _run_by_row(
        self,
        program: Program,
        columns: Columns,
        options: list[Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> None:
        """Neighbours of one size are joined as a matrix's rows, over which their numbers spread."""
        gated = isinstance(gate, Tensor)
        for step, rows in self._by_step(columns, gate, count) if gated or gate else ():
            for first, last in self._neighbours(columns[0], rows):
                numbers: dict[int | None, Scalar] = {self.counter: step}
                for column, vector in enumerate(self.vectors, self.width):
                    numbers[column] = vector[first:last, None]
                run, sums = function(program, True, gated, True, True), []
                batches = list(self._batches(columns, list(range(first, last))))
                for pieces in batches if last > first + 1 else ([p] for b in batches for p in b):
                    parts = list(zip(*(row for _, row in pieces), strict=True))
                    sums.append(run(parts, options, numbers, gate, pieces[0][0]))
                if out is not None:
                    stacked = torch.stack([torch.stack(terms) for terms in sums])
                    out[:, first:last] = stacked.sum(0, dtype=out.dtype)

    def _neighbours(self, tensors: Sequence[Tensor], rows: list[int]) -> Iterator[tuple[int, int]]:
        """Ranges of rows that have one size, and fit in one batch unless they are alone."""
        for (size, _), run in groupby(
            enumerate(rows), lambda x: (tensors[x[1]].numel(), x[1] - x[0])
        ):
            alike = [row for _, row in run]
            most = max(self._limit // max(size, 1), 1)
            for first in alike[::most] if size else ():
                yield first, min(first + most, alike[-1] + 1)

    def _by_step(
        self, columns: Columns, gate: Scalar, count: bool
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

    def _batches(self, columns: Columns, rows: list[int]) -> Iterator[list[Piece]]:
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
