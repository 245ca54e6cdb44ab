"""Adam in the eigenbases of Shampoo's factors: SOAP (Vyas and others 2024, arXiv 2409.11321).

The factors are estimated as in KL-Shampoo (Lin and others 2025, arXiv 2509.03378). Wide
matrices then get a few of Muon's Newton–Schulz steps (Jordan and others 2024).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._base import Group, ParamBucket, Slot
from .._base.matrices import Matrices, matrices_of, real_dtype
from .._base.options import AT_LEAST_ONE, DECAY, POSITIVE, check_fields, optional, several, whole
from .._base.sharding import is_sharded
from .._base.state import StackedState, number_slot
from .._engine import TINY, Table
from .adam import newest_weight, normalize
from .direction import Buffers, Direction, Preconditioner
from .eigenbasis import block_shape
from .soap_stack import NAMES, SIDES, SoapStack


@dataclass(frozen=True)
class Soap(Direction):
    """For a matrix with gradient G and momentum M, and P and Q the eigenvectors of L and R::

        L ← average of G R⁻¹ Gᵀ        R ← average of Gᵀ L⁻¹ G        V ← average of (PᵀGQ)²
        U = P orthogonalise(PᵀMQ / √V) Qᵀ, over its root mean square in the last half of the run

    Args:
        beta2: what is left of V after a step.
        factor_beta: what is left of L and R after a step.
        block_size: L and R are block-diagonal, with blocks of at most this size.
        smallest_block: a side is not rotated if its blocks would have to be smaller.
        longest_rotated: the longer side of a matrix is not rotated past this length, if it is
            also over `longest_aspect` times the shorter. It is then likely a table's.
        ns_from: a matrix takes one Newton–Schulz step for each of these lengths that its shorter
            side reaches. The steps flatten the spectrum, which is the more uneven the wider it is.
        ns_longest: a table whose longer side is past this length takes none.
        factored_from: from this many weights, V is kept as a row's factor times a column's.
        refreshes: by step t, each basis has been refreshed about this many times √t.
        column_tolerance: a column whose gradients are over this many times the median column's
            takes shorter steps in proportion. None treats all alike.
        floor: added to V, as a share of its mean.
        line_floor: added to each eigenvalue or factor of V, as a share of their mean.
        rms: the size of U. A quarter is that of Adam's direction under noise.
        largest_burst: U is never more than this many times its usual size.
    """

    beta2: float = 0.997
    factor_beta: float = 0.95
    block_size: int = 128
    smallest_block: int = 16
    longest_rotated: int = 512
    longest_aspect: float = 4.0
    ns_from: tuple[int, ...] = (24, 64, 128)
    ns_longest: int = 16384
    factored_from: int = 1 << 16
    refreshes: float = 2.0
    column_tolerance: float | None = 2.0
    floor: float = 1e-8
    line_floor: float = 0.05
    rms: float = 0.25
    largest_burst: float = 3.0

    def __post_init__(self) -> None:
        check_fields(
            self,
            beta2=DECAY,
            factor_beta=DECAY,
            block_size=whole(1),
            smallest_block=whole(1),
            ns_from=several(None, whole(1)),
            column_tolerance=optional(AT_LEAST_ONE),
            largest_burst=AT_LEAST_ONE,
            line_floor=POSITIVE,
            rms=POSITIVE,
        )

    def slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        shape, dtype = matrices_of(param, group), real_dtype(param)
        depth, rows, columns = shape
        slots = {
            "row_variance": Slot(dtype, (depth, rows, 1), fill=1.0),
            "column_variance": Slot(dtype, (depth, 1, columns), fill=1.0),
            "update_mean_square": number_slot(param),
        }
        if not self.is_factored(shape):
            slots["rotated_mean_square"] = Slot(dtype, shape)
        # The rows of a depthwise convolution act on separate inputs.
        depthwise = param.ndim > 2 and depth == param.size(1) == 1
        for side, name in SIDES.items():
            longest = self._longest_block(shape[side], shape[3 - side])
            if longest and not (depthwise and side == 1):
                blocks = Slot(dtype, (depth, *block_shape(shape[side], longest)))
                slots[f"{name}_covariance"] = slots[f"{name}_basis"] = blocks
        return slots

    def bind(
        self, bucket: ParamBucket, numbers: Mapping[str, Tensor], ages: list[int]
    ) -> Preconditioner:
        return _Rotated(self, bucket, numbers, ages)

    def is_factored(self, shape: Matrices) -> bool:
        return math.prod(shape) >= self.factored_from

    def orthogonalizing_steps(self, shape: Matrices) -> int:
        short, long = sorted(shape[1:])
        vocabulary = long > max(self.ns_longest, self.longest_aspect * short)
        return 0 if vocabulary else sum(short >= length for length in self.ns_from)

    def _longest_block(self, length: int, other: int) -> int:
        """0 for a side that is not rotated. A long side's blocks hold no more than the matrix."""
        if length == 1 or length > max(self.longest_rotated, self.longest_aspect * other):
            return 0
        if length <= self.block_size:
            return length
        return min(self.block_size, other) if other >= self.smallest_block else 0


def normalize_rotated(ops: Any, x: Any, *, beta2: Any, floor: Any) -> None:
    x.update = normalize(ops, x, x.signal, x.update, beta2, floor * x.grad_mean_square)


def rescale(ops: Any, x: Any, *, rms: Any, burst: Any) -> None:
    # The long memory leaves a rare large gradient its weight.
    latest = x.norm * x.norm / x.size
    remembered = ops.lerp(x.update_mean_square, latest, newest_weight(ops, x.count, 1.0))
    x.update_mean_square = ops.where(latest > 0, remembered, x.update_mean_square)
    x.scale = rms / ops.sqrt(ops.maximum(x.update_mean_square, latest / (burst * burst)) + TINY)


class _Rotated:
    def __init__(
        self, settings: Soap, bucket: ParamBucket, numbers: Mapping[str, Tensor], ages: list[int]
    ) -> None:
        self.bucket, self.numbers = bucket, numbers
        self._kept: Buffers | None = None
        self.settings, self.stacks, first = settings, [], 0
        shapes = [param.shape for param in bucket.params]
        for (_, age), alike in groupby(zip(shapes, ages, strict=True)):
            members = slice(first, first := first + len(list(alike)))
            self.stacks.append(SoapStack(settings, bucket, members, numbers, age))
        slot = {"update_mean_square": Slot(numbers["count"].dtype, ())}
        self.state = StackedState(bucket.states, slot, bucket.device)
        norms = torch.zeros_like(numbers["count"])
        self._norms = [norms[stack.members] for stack in self.stacks]
        vectors = {"norm": norms, **self.state.tensors}
        vectors |= {name: numbers[name] for name in ("count", "size", "scale")}
        self._sizes = Table({name: [vector] for name, vector in vectors.items()}, bucket.executor)
        self._elementwise: list[Table] = []

    def buffers(self) -> Buffers:
        if self._kept is not None:
            return self._kept
        for stack in self.stacks:
            stack.allocate(self.bucket)
        buffers = {
            name: [part for stack in self.stacks for part in stack.buffers.parts[n]]
            for n, name in enumerate(NAMES)
        }
        self._elementwise = [
            self._table_of(list(stacks))
            for factored, stacks in groupby(self.stacks, lambda stack: stack.mean_square is None)
            if not factored
        ]
        # Small matrices keep their buffers, since allocating would take longer than the products.
        if all(stack.mean_square is not None for stack in self.stacks):
            self._kept = buffers
        return buffers

    def precondition(self) -> None:
        # Inference mode makes small operations cheaper, but DTensors don't work under it.
        with nullcontext() if is_sharded(self.bucket.params[0]) else torch.inference_mode():
            self._precondition()

    def _precondition(self) -> None:
        settings = self.settings
        for stack in self.stacks:
            stack.rotate(bool(self.bucket.idle))
            if stack.mean_square is None:
                stack.normalize_by_factors()
        for table in self._elementwise:
            table.run(normalize_rotated, {"beta2": settings.beta2, "floor": settings.floor})
        for stack, norms in zip(self.stacks, self._norms, strict=True):
            stack.rotate_back(norms)
            stack.refresh()
            if self._kept is None:
                stack.free()
        self._sizes.run(rescale, {"rms": settings.rms, "burst": settings.largest_burst})

    def dissolve(self) -> None:
        for state in self.state, *(stack.state for stack in self.stacks):
            state.dissolve()

    def _table_of(self, stacks: list[SoapStack]) -> Table:
        """One pass for the rotated coordinates of many stacks."""
        columns: dict[str, list[Tensor]] = {name: [] for name in (*NAMES, "mean_square")}
        for stack in stacks:
            for column, held in zip(
                columns.values(), (*stack.rotated, stack.mean_square), strict=True
            ):
                column += held.view(len(stack.count), -1)  # type: ignore[union-attr]
        rows = slice(stacks[0].members.start, stacks[-1].members.stop)
        per_tensor = {
            name: self.numbers[name][rows] for name in ("moving", "count", "grad_mean_square")
        }
        return Table(columns, self.bucket.executor, per_tensor)
