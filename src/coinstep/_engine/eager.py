"""The torch executor: runs a program with torch's own operations, on any device and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .eager_code import Form, body, prologue, takes_lists, temporaries
from .lane import Columns, Lane, Vectors
from .private import foreach
from .scalars import Scalar, capturing, move, on_host, unpack, widest_float
from .trace import Layout, Program

SLAB_ON_CPU, NARROW_SLAB_ON_CPU = 1 << 20, 1 << 17
"""Elements at a time: what the cache holds. Widening and rounding take many more temporaries."""
ROOM, LIST_SLAB = 84 << 20, 48 << 20
"""On an accelerator: the elements of all a slab's temporaries, and a slab for work on lists, which
is mostly in place."""
SMALL = 1 << 12
"""Up to this many elements, an accelerator's time goes on launching."""
Widths = Mapping[int, int]
"""The elements that each row takes up in a slab."""
_add = foreach("add_")


class Piece(NamedTuple):
    """A part of one row."""

    place: int
    """The row's place in the vectors of numbers."""
    offset: int
    """The position of its first element."""
    tensors: Sequence[Tensor]


class TorchLane(Lane):
    """Must run with autograd off, as an optimizer's step does."""

    rounds = True

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        super().__init__(layout, rows, columns, vectors)
        self._sizes = {row: columns[0][row].numel() for row in rows}
        self._padded_sizes = {row: size and max(size, SMALL) for row, size in self._sizes.items()}
        self._zeros: dict[int, list[Tensor]] = {}
        narrow = any(dtype.itemsize == 2 for _, dtype in layout[: self.width])
        self._limit = NARROW_SLAB_ON_CPU if narrow else SLAB_ON_CPU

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
        gated, totals = isinstance(gate, Tensor), []
        lists = takes_lists(program) and not gated
        limit = LIST_SLAB if lists else ROOM // max(temporaries(program), 2)
        limit = self._limit if (host := on_host(self.device)) else limit
        read = {value.detail for value in program.values if value.op == "number"}
        # Small rows of any size can share a matrix, unless the padding could reach a total.
        pads = not host and (out is not None or not program.terms)
        sizes = self._padded_sizes if pads else self._sizes
        for step, rows in self._by_step(columns, gate, count) if gated or gate else ():
            known = {} if step is None else {self.counter: step}
            by_row = out is not None or bool(read - known.keys())
            widths = sizes if by_row and not lists else None
            if widths and out is None:
                rows = _by_width(rows, widths)
            own = {c: known[c] if c in known else self._vector(columns, c, rows) for c in read}
            uniforms = prologue(program)(options, own)
            tensors = tuple(isinstance(x, Tensor) for x in uniforms)
            for pieces in self._slabs(columns, rows, limit, widths, adjacent=out is not None):
                joined = not lists and len(pieces) > 1
                small = len(pieces) == 1 and pieces[0].tensors[0].numel() <= SMALL
                lines = [piece.tensors for piece in pieces]
                padded = bool(widths) and len({line[0].numel() for line in lines}) > 1
                batched = small and not lists and not host
                form = Form(tensors, gated, joined, by_row, padded, batched)
                parts = list(zip(*(self._padded(lines) if padded else lines), strict=True))
                spread = [_spread(x, pieces, lists) for x in uniforms] if by_row else uniforms
                if sums := body(program, form)(parts, spread, gate, pieces[0].offset):
                    totals.append(self._collect(_stack(sums), pieces, rows, out))
        if out is not None or not totals:
            return [] if out is not None else [0.0] * len(program.terms)
        return unpack(_stack(totals).sum(0, dtype=widest_float(self.device)))

    @staticmethod
    def _collect(sums: Tensor, pieces: list[Piece], rows: list[int], out: Tensor | None) -> Tensor:
        if out is None:
            return sums.sum(1) if sums.ndim > 1 else sums
        target = out[: len(sums)].narrow(1, rows[pieces[0].place], len(pieces))
        return (target.add_ if pieces[0].offset else target.copy_)(sums.view(target.shape))

    def _vector(self, columns: Columns, column: int, rows: list[int]) -> Tensor:
        """Each row's own number, in the order of `rows`."""
        if column < self.width:
            return torch.stack([columns[column][row] for row in rows]).to(widest_float(self.device))
        vector, span = self.vectors[column - self.width], range(rows[0], rows[0] + len(rows))
        if rows == list(span):
            return vector[span.start : span.stop]
        return torch.stack([vector[row] for row in rows])

    def _padded(self, lines: list[Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
        """Each row's tensors, and then the zeros that they lack of the longest."""
        longest = max(line[0].numel() for line in lines)
        for line in lines:
            if (gap := longest - line[0].numel()) not in self._zeros:
                with torch.inference_mode(False):
                    self._zeros[gap] = [t.new_zeros(gap) for t in line]
            yield from (line, self._zeros[gap])

    def _by_step(
        self, columns: Columns, gate: Scalar, count: bool
    ) -> list[tuple[float | None, list[int]]]:
        """The rows, in sets that share a step count. It is None if the host doesn't know it."""
        if self.counter is None or not self.active:
            return [(None, self.active)] if self.active else []
        counters = [columns[self.counter][row] for row in self.active]
        if not on_host(counters[0].device):
            if count:
                _add(counters, [gate] * len(counters) if torch.is_tensor(gate) else 1)
            return [(None, self.active)]
        if capturing(self.device):
            raise RuntimeError(
                "a CUDA graph would freeze this optimizer's step count, which is on the CPU: "
                'build it with executor="triton", or with capturable=True'
            )
        if count:
            _add(counters, torch.ones((), device="cpu"), alpha=1.0)
        sets = defaultdict(list)
        for counter, row in zip(counters, self.active, strict=True):
            sets[counter.item()].append(row)
        return list(sets.items())

    def _slabs(
        self,
        columns: Columns,
        rows: list[int],
        limit: int,
        widths: Widths | None,
        *,
        adjacent: bool,
    ) -> Iterator[list[Piece]]:
        """A slab is a part of one row, or whole rows, which may have to be of one width."""
        slab: list[Piece] = []
        total = last = 0
        for place, row in enumerate(rows):
            size, whole = self._sizes[row], Piece(place, 0, [column[row] for column in columns])
            width = widths[row] if widths else size
            apart = (widths and width != last) or (adjacent and row != rows[place - 1] + 1)
            if slab and (apart or total + width > limit):
                yield slab
                slab, total = [], 0
            if size > limit:
                yield from ([piece] for piece in _split(whole, limit))
            elif size:
                slab.append(whole)
            total, last = total + width * (size <= limit), width
        if slab:
            yield slab


def _by_width(rows: list[int], widths: Widths) -> list[int]:
    alike = defaultdict(list)
    for row in rows:
        alike[widths[row]].append(row)
    return list(chain(*alike.values()))


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0].unsqueeze(0)


def _spread(uniform: Scalar, pieces: list[Piece], lists: bool) -> Scalar:
    """From a vector of each row's number, those of the pieces: as a column, or as a list."""
    if not isinstance(uniform, Tensor) or not uniform.ndim:
        return uniform
    if lists:
        return [uniform[piece.place] for piece in pieces]
    first, last = pieces[0].place, pieces[-1].place
    return uniform[first] if first == last else uniform[first : last + 1, None]


def _split(piece: Piece, limit: int) -> Iterator[Piece]:
    first = piece.tensors[0]
    if first.numel() <= limit:
        yield piece
        return
    dim = max(range(first.ndim), key=lambda d: (first.shape[d] > 1, first.stride(d)))
    line = first.numel() // first.shape[dim]
    width = max(limit // line, 1)
    for start in range(0, first.shape[dim], width):
        length = min(width, first.shape[dim] - start)
        views = [t.narrow(dim, start, length) if t.ndim else t for t in piece.tensors]
        yield from _split(Piece(piece.place, piece.offset + start * line, views), limit)
