"""Adam in the eigenbases of Shampoo's factors: SOAP (Vyas and others 2024, arXiv 2409.11321).

The factors are estimated as in KL-Shampoo (Lin and others 2025, arXiv 2509.03378). Wide
matrices get a few of Muon's Newton–Schulz steps (Jordan and others 2024) between two whitenings,
as in Mousse (Zhang and others 2026, arXiv 2603.09697).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._base import Group, ParamBucket, Slot
from .._base.averages import newest_weight
from .._base.matrices import Matrices, is_large, matrices_of, real_dtype
from .._base.options import (
    AT_LEAST_ONE,
    DECAY,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    check_fields,
    optional,
    several,
    whole,
)
from .._base.sharding import is_sharded
from .._base.state import StackedState, number_slot
from .._engine import Rule, Table
from .adam import normalize
from .direction import Buffers, Direction, Preconditioner, clipped_gradient
from .eigenbasis import block_shape
from .newton_schulz import STEEP
from .soap_stack import NAMES, SIDES, ElementwiseStack, FactoredStack, SoapStack

LEAST_NORM = 1e-12
"""Keeps the mean square of an update of zeros above 0, in float32 too."""


@dataclass(frozen=True)
class Soap(Direction):
    """For a matrix with gradient G and momentum M, and P and Q the eigenvectors of L and R::

        D = G − belief · M
        L ← average of D R⁻¹ Dᵀ        R ← average of Dᵀ L⁻¹ D        V ← average of (PᵀDQ)²
        U = P orthogonalise(PᵀMQ / √V) Qᵀ, over its root mean square in the last half of the run

    Where V is factored, whitening is a product with a root on each side. A matrix that is
    orthogonalised then takes U = A orthogonalise(A M B) B, with A and B powers of those roots.

    Args:
        belief: the share of the momentum that is taken out of the gradient before it is observed,
            as in AdaBelief (Zhuang and others 2020, arXiv 2010.07468). Steps are then shorter
            along directions that zigzag, and longer along steady ones.
        beta2: what is left of V after a step.
        memory: while the run is young, V covers the last `1 / memory` of it.
        factor_beta: what is left of L and R after a sample.
        sample_rate: the share of the gradients that L and R see. The default is 1/φ², the number
            that is furthest from any period. A factored V sees the same, unless it is a table's.
        sampled_at_first: they see this many gradients in a row at the start.
        block_size: L and R are block-diagonal, with blocks of at most this size.
        smallest_block: a side is not rotated if its blocks would have to be smaller.
        longest_rotated: the longer side of a matrix is not rotated past this length, if it is
            also over `longest_aspect` times the shorter. It is then likely a table's.
        ns_from: a matrix takes one Newton–Schulz step for each of these lengths, two at most, that
            its shorter side reaches. They flatten the spectrum, which is less even in wide ones.
        ns_power: the power of the roots in A and B. The iteration gives all directions one size,
            and the second product shortens those along which the loss changes most.
        ns_rows: a matrix whose sides are both longer is cut into strips of at most this many rows,
            which are orthogonalised apart.
        ns_longest: a table whose longer side is past this length takes none.
        factored_from: from this many weights, V is kept as a row's factor times a column's. That
            whitens less, because of `line_floor`, which a GAN's hidden layers need.
        tables_factored_from: the same for a matrix with a side that is not rotated.
        refreshes: after n samples, each basis has been refreshed about this many times √n.
        column_tolerance: a column whose gradients are over this many times the median column's
            takes shorter steps in proportion. None treats all alike.
        floor: added to V, as a share of its mean.
        line_floor: added to each eigenvalue or factor of V, as a share of their mean.
        rms: the size of U. A quarter is that of Adam's direction under noise.
        largest_burst: U is never more than this many times its usual size.
    """

    belief: float = 0.8
    beta2: float = 0.997
    memory: float = 5.0
    factor_beta: float = 0.97
    sample_rate: float = 0.381966
    sampled_at_first: int = 16
    block_size: int = 128
    smallest_block: int = 16
    longest_rotated: int = 512
    longest_aspect: float = 4.0
    ns_from: tuple[int, ...] = (48, 128)
    ns_power: float = 0.75
    ns_rows: int = 128
    ns_longest: int = 16384
    factored_from: int = 1 << 10
    tables_factored_from: int = 1 << 16
    refreshes: float = 2.0
    column_tolerance: float | None = 2.0
    floor: float = 1e-8
    line_floor: float = 0.03
    rms: float = 0.25
    largest_burst: float = 3.0

    def __post_init__(self) -> None:
        check_fields(
            self,
            belief=DECAY,
            beta2=DECAY,
            memory=AT_LEAST_ONE,
            factor_beta=DECAY,
            sample_rate=Range("(", 0, 1, "]"),
            sampled_at_first=whole(1),
            block_size=whole(1),
            smallest_block=whole(1),
            ns_power=NON_NEGATIVE,
            ns_rows=whole(1),
            ns_from=several(None, whole(1)),
            column_tolerance=optional(AT_LEAST_ONE),
            largest_burst=AT_LEAST_ONE,
            line_floor=POSITIVE,
            rms=POSITIVE,
        )
        if len(self.ns_from) > len(STEEP):
            raise ValueError(f"ns_from must be at most {len(STEEP)} lengths; got {self.ns_from}")

    def slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        shape, dtype = matrices_of(param, group), real_dtype(param)
        depth, rows, columns = shape
        slots = {
            "row_variance": Slot(dtype, (depth, rows, 1), fill=1.0),
            "column_variance": Slot(dtype, (depth, 1, columns), fill=1.0),
            "update_mean_square": number_slot(param),
        }
        # The rows of a depthwise convolution act on separate inputs.
        depthwise = param.ndim > 2 and depth == param.size(1) == 1
        for side, name in SIDES.items():
            filters = side == 2 and param.ndim > 2 and columns > param.size(1) and depth == 1
            longest = self._longest_block(shape[side], shape[3 - side], filters)
            if longest and not (depthwise and side == 1):
                blocks = Slot(dtype, (depth, *block_shape(shape[side], longest)))
                slots[f"{name}_covariance"] = slots[f"{name}_basis"] = blocks
        rotated = {"row_basis", "column_basis"} <= slots.keys()
        if math.prod(shape) < (self.factored_from if rotated else self.tables_factored_from):
            slots["rotated_mean_square"] = Slot(dtype, shape)
        return slots

    def bind(
        self, bucket: ParamBucket, numbers: Mapping[str, Tensor], ages: list[int]
    ) -> Preconditioner:
        return _Rotated(self, bucket, numbers, ages)

    def signal(self, ops: Any, x: Any) -> Any:
        return clipped_gradient(ops, x) - x.momentum * (x.moving * self.belief)

    def samples(self, steps: int) -> int:
        """How many of a tensor's first `steps` gradients are sampled."""
        first = self.sampled_at_first
        return steps if steps <= first else first + int((steps - first) * self.sample_rate)

    def is_sampled(self, age: int) -> bool:
        return self.samples(age + 1) > self.samples(age)

    def strip_height(self, shape: Matrices) -> int:
        narrow = shape.columns <= self.ns_rows
        return shape.rows if narrow else block_shape(shape.rows, self.ns_rows)[1]

    def orthogonalizing_steps(self, shape: Matrices) -> int:
        short, long = sorted(shape[1:])
        vocabulary = long > max(self.ns_longest, self.longest_aspect * short)
        return (
            0 if vocabulary else sum(min(short, self.ns_rows) >= length for length in self.ns_from)
        )

    def _longest_block(self, length: int, other: int, filters: bool) -> int:
        """0 for a side that is not rotated. A long side's blocks hold no more than the matrix.

        The inputs of `filters` are neighbouring pixels, so alike that full blocks pay.
        """
        if length == 1 or length > max(self.longest_rotated, self.longest_aspect * other):
            return 0
        if length <= self.block_size:
            return length
        if other < self.smallest_block:
            return 0
        return self.block_size if filters else min(self.block_size, other)


def normalize_rotated(ops: Any, x: Any, *, beta2: Any, memory: Any, floor: Any) -> None:
    x.update = normalize(ops, x, x.signal, x.update, beta2, memory, floor * x.grad_mean_square)


@cache
def copy_signal(settings: Soap) -> Rule:
    def rule(ops: Any, x: Any) -> None:
        x.update = settings.signal(ops, x)

    return rule


def rescale(ops: Any, x: Any, *, rms: Any, burst: Any) -> None:
    norm = x.norm + LEAST_NORM
    # The long memory leaves a rare large gradient its weight.
    latest, newest = norm * norm / x.size, newest_weight(ops, x.count, 2)
    x.update_mean_square = ops.lerp(x.update_mean_square, latest, x.moving * newest)
    x.scale = rms / ops.sqrt(ops.maximum(x.update_mean_square, latest / (burst * burst)))


class _Rotated:
    def __init__(
        self, settings: Soap, bucket: ParamBucket, numbers: Mapping[str, Tensor], ages: list[int]
    ) -> None:
        self.settings, self.bucket, self.numbers = settings, bucket, numbers
        self._kept: Buffers | None = None
        self._in_turns = False
        self.stacks: list[SoapStack] = []
        shapes, first = [param.shape for param in bucket.params], 0
        for (_, age), alike in groupby(zip(shapes, ages, strict=True)):
            slots = settings.slots(bucket.group, bucket.params[first])
            kind = ElementwiseStack if "rotated_mean_square" in slots else FactoredStack
            members = slice(first, first := first + len(list(alike)))
            self.stacks.append(kind(settings, bucket, members, numbers, age))
        slot = {"update_mean_square": Slot(numbers["count"].dtype, ())}
        self.state = StackedState(bucket.states, slot, bucket.device)
        norms = torch.zeros_like(numbers["count"])
        self._norms = [norms[stack.members] for stack in self.stacks]
        vectors = {"norm": norms, **self.state.tensors}
        vectors |= {name: numbers[name] for name in ("count", "moving", "size", "scale")}
        self._sizes = Table({name: [vector] for name, vector in vectors.items()}, bucket.executor)
        self._elementwise: list[Table] = []
        # A huge matrix's gradient and momentum take turns in one buffer. Shards would then be
        # gathered twice.
        self._one_buffer = all(s.slab for s in self.stacks) and not is_sharded(bucket.params[0])

    def prepare(self) -> tuple[Buffers, bool]:
        wanted = any(stack.needs_gradient() for stack in self.stacks)
        self._in_turns = wanted and self._one_buffer
        signal = wanted and not self._in_turns
        buffers = self._kept or self._allocate(signal)
        if self._in_turns:
            self.bucket.run(copy_signal(self.settings), extra=buffers, per_tensor=self.numbers)
            self._gather(begin=True)
        return buffers, signal

    def _gather(self, *, begin: bool) -> None:
        for stack in self.stacks:
            stack.buffers.gather()
            if begin:
                stack.begin(self.bucket.some_may_sit_out)

    def _allocate(self, signal: bool) -> Buffers:
        # Small matrices keep their buffers, since allocating would take longer than the products.
        keep = not is_large(self.bucket.params[0])
        names = NAMES if keep or signal else NAMES[:1]
        for stack in self.stacks:
            stack.allocate(self.bucket, len(names))
        buffers = {
            name: [part for stack in self.stacks for part in stack.buffers.parts[n]]
            for n, name in enumerate(names)
        }
        self._elementwise = [
            self._table_of(list(stacks))
            for kind, stacks in groupby(self.stacks, type)
            if kind is ElementwiseStack
        ]
        self._kept = buffers if keep else None
        return buffers

    def precondition(self) -> None:
        # Inference mode makes small operations cheaper, but DTensors don't work under it.
        with nullcontext() if is_sharded(self.bucket.params[0]) else torch.inference_mode():
            self._precondition()

    def _precondition(self) -> None:
        settings = self.settings
        self._gather(begin=not self._in_turns)
        options = {"beta2": settings.beta2, "memory": settings.memory, "floor": settings.floor}
        for table in self._elementwise:
            table.run(normalize_rotated, options)
        for stack, norms in zip(self.stacks, self._norms, strict=True):
            stack.finish(norms)
            if self._kept is None:
                stack.free()
        self._sizes.run(rescale, {"rms": settings.rms, "burst": settings.largest_burst})

    def dissolve(self) -> None:
        for state in self.state, *(stack.state for stack in self.stacks):
            state.dissolve()

    def _table_of(self, stacks: list[Any]) -> Table:
        """One pass for the rotated coordinates of many stacks."""
        columns: dict[str, list[Tensor]] = defaultdict(list)
        for stack in stacks:
            for name, held in stack.rotated().items():
                columns[name] += held.view(len(stack.count), -1)
        rows = slice(stacks[0].members.start, stacks[-1].members.stop)
        per_tensor = {
            name: self.numbers[name][rows] for name in ("moving", "count", "grad_mean_square")
        }
        return Table(columns, self.bucket.executor, per_tensor)
