"""The rows of a table that one call serves: what the three executors have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from .scalars import Scalar
from .trace import COUNTER, Layout, Program, Rule, trace

Columns = list[Sequence[Tensor]]
Vectors = Sequence[Tensor]

CHUNK = 16384
"""Elements per unit of work. Sums add up chunk by chunk, so the thread count can't change them."""


class Lane(ABC):
    """Rows with the same device and dtypes.

    The `layout` names the `columns`, and then the `vectors`, which hold a number for each row.
    """

    raw: ClassVar[bool] = False
    needs_tensors: ClassVar[bool] = True
    """Whether `run` may look up a row's tensors in the columns."""
    rounds: ClassVar[bool] = False
    """Whether a store into a narrow column rounds to nearest by itself."""

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        self.layout, self.rows, self.vectors, self.width = layout, rows, vectors, len(columns)
        self.active = rows
        """The rows that take part in this step."""
        self._programs: dict[tuple[Hashable, ...], Program] = {}
        self.device = columns[0][rows[0]].device
        self.counter = next((i for i, (name, _) in enumerate(layout) if name == COUNTER), None)

    def trace(
        self, rule: Rule, flags: list[tuple[str, bool | None]], numbers: Mapping[str, Scalar]
    ) -> Program:
        key = (rule, *flags, *numbers)
        if (program := self._programs.get(key)) is None:
            program = trace(
                rule, self.layout, tuple(flags), tuple(numbers), self.width, self.rounds
            )
            self._programs[key] = program
        return program

    def select(self, rows: list[int] | None) -> None:
        """Keep to these of its rows. None stands for all."""
        self.active = self.rows if rows is None else rows

    def point(self, column: int, addresses: list[int], changed: list[int] | None) -> None:  # noqa: B027
        """Learn where a column of the whole table now lies. `changed` may name the new rows."""

    @abstractmethod
    def run(
        self,
        program: Program,
        columns: Columns,
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> list[Scalar]:
        """Return the totals of the terms, or else write each row's sums in its column of `out`."""


class RawLane(Lane):
    """A lane whose kernel finds the tensors through a table of addresses.

    The table's last column is 1 for an active row. An idle row's addresses may be stale.
    """

    raw = True

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        super().__init__(layout, rows, columns, vectors)
        self.addresses = np.ones((len(rows), len(layout) + 1), np.int64)
        # One cell at a time, this is quicker than NumPy.
        self._cells: Any = self.addresses.data
        self._row_numbers = np.array(rows)
        for column, vector in enumerate(vectors, self.width):
            self.addresses[:, column] = vector.data_ptr() + vector.itemsize * self._row_numbers
        sizes = np.array([columns[0][row].numel() for row in rows], np.int64)
        counts = -(-sizes // CHUNK)
        owners = np.repeat(np.arange(len(rows)), counts)
        starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * CHUNK
        lengths = np.minimum(sizes[owners] - starts, CHUNK)
        # One line per chunk: its row, first element and length.
        self.chunks = np.stack([owners, starts, lengths], axis=1)
        self.size = int(sizes.sum())
        self.chunk_counts = counts[counts > 0]
        self.filled_rows = self._row_numbers[counts > 0]

    def select(self, rows: list[int] | None) -> None:
        super().select(rows)
        flags = bytearray(self.rows[-1] + 1)
        for row in self.active:
            flags[row] = 1
        self.addresses[:, -1] = np.frombuffer(flags, np.uint8)[self._row_numbers]

    def point(self, column: int, addresses: list[int], changed: list[int] | None) -> None:
        if len(addresses) > len(self.rows):
            self.addresses[:, column] = [addresses[row] for row in self.rows]
        elif changed is None:
            self.addresses[:, column] = addresses
        else:
            for row in changed:
                self._cells[row, column] = addresses[row]
