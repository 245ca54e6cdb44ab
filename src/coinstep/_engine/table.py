"""Columns of tensors that a rule runs over, and the gate in front of raw pointers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .dispatch import lane_type
from .lane import Lane
from .private import fits, guard
from .scalars import Scalar, move
from .trace import COUNTER, Rule

Columns = Mapping[str, Sequence[Tensor]]
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_address = Tensor.data_ptr


class Table:
    """Named columns of equal length; each row is tensors of one shape.

    Rows are sorted into lanes that one kernel call can serve. The sorting holds for as long as
    `rebind` accepts the tensors. The first column must be the weights, or stand in for them.
    `per_tensor` names contiguous vectors with a number for each row, which rules can only read.
    """

    def __init__(
        self,
        columns: Columns,
        executor: str = "auto",
        per_tensor: Mapping[str, Tensor] | None = None,
    ) -> None:
        vectors = per_tensor or {}
        tail = tuple((name, vector.dtype) for name, vector in vectors.items())
        self.names = tuple(columns)
        self.wrote = False
        """Whether the last rule was one that writes."""
        self.columns: list[Any] = list(columns.values())
        rows = list(zip(*self.columns, strict=True))
        self.device = rows[0][0].device
        shared = _overlapping(self.columns[0])
        lanes: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for number, row in enumerate(rows):
            self._check(row)
            dtypes = tuple(tensor.dtype for tensor in row)
            kind = lane_type(executor if self._addressable(row) else "torch", row[0].device, dtypes)
            # Rows that share memory run one after another, as they would in a plain loop.
            lanes[kind, row[0].device, dtypes, number if number in shared else None].append(number)
        self.lanes: list[Lane] = [
            kind(
                (*zip(self.names, dtypes, strict=True), *tail),
                numbers,
                self.columns,
                [*vectors.values()],
            )
            for (kind, _, dtypes, _), numbers in lanes.items()
        ]
        self._guard, self._length = guard(*chain(*self.columns)), len(rows)
        self.row_guards: list[Any] = []
        self._raw = any(lane.raw for lane in self.lanes)
        self._needs_tensors = any(lane.needs_tensors for lane in self.lanes)
        self._addresses: list[list[int]] = []
        self._rows: list[int] | None = None
        self._bind(self.columns, None)

    def rebind(self, columns: list[Sequence[Tensor]], rows: list[int] | None = None) -> bool:
        """Take this step's tensors, unless their types, layouts or weights' places have changed.

        With `rows`, the columns hold just those, and the other rows sit the step out. That needs
        `guard_rows` first.
        """
        if rows is None:
            alike = len(columns[0]) == self._length and fits(self._guard, *chain(*columns))
        else:
            alike = all(map(fits, _take(self.row_guards, rows), *columns))
        return alike and self._bind(columns, rows)

    def guard_rows(self) -> None:
        """While all rows are bound, note each one's layout, so that they can be checked apart."""
        self.row_guards = [guard(*row) for row in zip(*self.columns, strict=True)]

    def release(self) -> None:
        """Let go of the tensors, so that the table keeps no gradient alive between steps."""
        self.columns = []

    def run(
        self,
        rule: Rule,
        options: Mapping[str, Any],
        gate: Scalar = True,
        count: bool = False,
        out: Tensor | None = None,
    ) -> list[Scalar]:
        """Apply `rule` to every element, and return the totals of its terms.

        Nothing is written where `gate` is false. With `count`, a rule that writes
        first raises the step counters. With `out`, a matrix of terms by rows, each row's own sums
        go there instead; what it has no terms for, and an empty tensor's, are left as they were.
        The terms must then be zero wherever the tensors are, since rows may be padded with zeros.
        """
        flags, numbers = [], {}
        for name, option in options.items():
            if option is None or option is True or option is False:
                flags.append((name, option))
            else:
                numbers[name] = option
        totals: list[Scalar] = []
        for lane in self.lanes:
            program = lane.trace(rule, flags, numbers)
            self.wrote = bool(program.stores)
            sums = lane.run(program, self.columns, numbers, gate, count and self.wrote, out)
            if out is not None:
                continue
            if lane.device != self.device:
                sums = [move(part, self.device) for part in sums]
            totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
        return totals

    def _bind(self, columns: list[Any], rows: list[int] | None) -> bool:
        if self._raw:
            known = self._addresses
            for number, column in enumerate(columns):
                addresses = list(map(_address, column))
                if number == len(known):
                    known.append([-1] * self._length)
                elif addresses == (known[number] if rows is None else _take(known[number], rows)):
                    continue
                elif not number:
                    return False
                self._point(number, addresses, column, rows)
        if rows != self._rows:
            for lane in self.lanes:
                own = rows is None or len(self.lanes) == 1
                lane.select(rows if own else sorted(set(lane.rows).intersection(rows or ())))
            self._rows = rows
        by_row = rows is not None and self._needs_tensors
        self.columns = (
            [dict(zip(rows or (), c, strict=True)) for c in columns] if by_row else columns
        )
        return True

    def _point(
        self, column: int, addresses: list[int], tensors: Sequence[Tensor], rows: list[int] | None
    ) -> None:
        if 0 in addresses and any(_freed(tensor) for tensor in tensors):
            raise RuntimeError(f"the memory of a {self.names[column]!r} tensor has been freed")
        if rows is None:
            self._addresses[column] = addresses
        for row, address in zip(rows or (), addresses, strict=False):
            self._addresses[column][row] = address
        for lane in self.lanes:
            lane.point(column, self._addresses[column], rows)

    def _check(self, row: tuple[Tensor, ...]) -> None:
        for name, tensor in zip(self.names, row, strict=True):
            if tensor.dtype not in FLOATS:
                raise TypeError(f"can't train with {name!r} of {tensor.dtype}: use one of {FLOATS}")
            if tensor.shape != (() if name == COUNTER else row[0].shape):
                raise ValueError(
                    f"{name!r} has shape {tuple(tensor.shape)}, "
                    f"but {self.names[0]!r} has {tuple(row[0].shape)}"
                )

    def _addressable(self, row: tuple[Tensor, ...]) -> bool:
        """Whether element i of every tensor in the row lies at its address plus i."""
        first = row[0]
        return all(
            _plain(tensor)
            and tensor.device == first.device
            and (name == COUNTER or same_order(tensor, first))
            for name, tensor in zip(self.names, row, strict=True)
        )


def _take(items: list[Any], rows: list[int]) -> list[Any]:
    return [items[row] for row in rows]


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape both fill a block of memory, in the same order."""
    if a.is_contiguous() and b.is_contiguous():
        return True
    expected = 1
    for stride, other, size in sorted(zip(a.stride(), b.stride(), a.shape, strict=True)):
        if size > 1 and not stride == other == expected:
            return False
        expected *= size
    return True


def _plain(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not tensor.is_neg()
    )


def _freed(tensor: Tensor) -> bool:
    return _plain(tensor) and tensor.numel() > 0 and not _address(tensor)


def _overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors whose memory reaches into another's."""
    spans = []
    for number, tensor in enumerate(tensors):
        if _plain(tensor) and tensor.numel() and (start := _address(tensor)):
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((start, start + (last + 1) * tensor.element_size(), number))
        else:
            spans.append((id(tensor), id(tensor) + 1, number))
    found, reach, holder = set(), 0, 0
    for start, end, number in sorted(spans):
        if start < reach:
            found |= {number, holder}
        if end > reach:
            reach, holder = end, number
    return found
