"""Tries a fused kernel on a small sample, with the interpreter as its oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .interpreter import interpret
from .lane import Lane
from .scalars import Scalar
from .trace import COUNTER, SEED, Program

SIZES = 1031, 3
"""A whole tile and a ragged one, and a tensor that is shorter than any."""
DISAGREED = "a fused kernel disagreed with torch's own operations"


def disagreement(
    launch: Callable[..., list[Scalar]],
    like: Lane,
    program: Program,
    numbers: Mapping[str, Scalar],
    gate: Scalar,
) -> str | None:
    """What is wrong with `launch(lane, ...)` on a lane such as `like`, if anything.

    This waits for the device.
    """
    # The two may differ in which operand of a maximum passes a NaN on.
    numbers = {name: _finite(number) for name, number in numbers.items()}
    sample = _draw(like)
    wanted = _interpreted(program, sample, like.width, numbers)
    held: Any = [[tensor.to(like.device, copy=True) for tensor in c] for c in sample]
    columns, vectors = held[: like.width], list(map(torch.stack, held[like.width :]))
    lane = type(like)(like.layout, list(range(len(SIZES))), columns, vectors)
    for number, column in enumerate(columns):
        lane.point(number, [tensor.data_ptr() for tensor in column], None)
    gate = torch.ones_like(gate) if isinstance(gate, Tensor) else True
    sums = launch(lane, program, columns, numbers, gate, bool(program.stores), None)
    rows = zip(*columns, strict=True)
    found = [torch.as_tensor(x).cpu() for x in (*sums, *(t for row in rows for t in row))]
    for mine, theirs in zip(found, wanted, strict=True):
        tolerance = 2e-2 if mine.itemsize == 2 else 1e-3
        theirs = theirs.to(mine.dtype).double()
        scale = float(theirs.nan_to_num(0, 0, 0).abs().max())
        if not mine.double().allclose(theirs, tolerance, tolerance * scale, equal_nan=True):
            return DISAGREED
    return None


def _finite(number: Scalar) -> Scalar:
    if isinstance(number, Tensor):
        return number.nan_to_num(1, 1, 1)
    return number if abs(number) < torch.inf else 1.0


def _draw(like: Lane) -> list[list[Tensor]]:
    """A tensor for each column and each row. A count or a tensor's own number is 0-d."""
    random, sample = torch.Generator().manual_seed(0), []
    for column, (name, dtype) in enumerate(like.layout):
        single = name == COUNTER or column >= like.width
        shapes = [() if single else (size,) for size in SIZES]
        drawn = [1 + torch.rand(shape, generator=random, device="cpu") for shape in shapes]
        sample.append([(x.floor() if name == COUNTER else x).to(dtype) for x in drawn])
    return sample


def _interpreted(
    program: Program, sample: list[list[Tensor]], width: int, numbers: Mapping[str, Scalar]
) -> list[Tensor]:
    """The totals, and then each row's tensors."""
    options = {
        name: torch.tensor(float(number), dtype=torch.float64, device="cpu")
        for name, number in numbers.items()
        if name != SEED
    }
    sums, tensors = [], []
    for row in zip(*sample, strict=True):
        wide = [x.to(program.dtype if x.ndim else torch.float64) for x in row]
        named = {name: x for (name, _), x in zip(program.layout, wide, strict=True)}
        if program.stores and COUNTER in named:
            named[COUNTER] = named[COUNTER] + 1
        new, totals = interpret(program.rule, named, **options)
        sums.append(totals)
        tensors += list(new.values())[:width]
    return [*(torch.stack(term).sum() for term in zip(*sums, strict=True)), *tensors]
