"""Tries a fused kernel on a small sample, with the torch executor as its oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .eager import TorchLane
from .lane import Lane
from .scalars import Scalar
from .trace import Program

SIZES = 1031, 3
"""A whole tile and a ragged one, and a tensor that is shorter than any."""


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
    try:
        mine = _outcome(type(like), launch, like, program, numbers, gate)
    except Exception as error:  # Compilers and drivers raise all sorts.
        return f"a fused kernel failed ({type(error).__name__}: {error})"
    theirs = _outcome(TorchLane, TorchLane.run, like, program, numbers, gate)
    for found, wanted in zip(mine, theirs, strict=True):
        tolerance = 2e-2 if wanted.itemsize == 2 else 1e-3
        found, wanted = found.cpu().double(), wanted.cpu().double()
        scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
        if not found.allclose(wanted, tolerance, tolerance * scale, equal_nan=True):
            return "a fused kernel disagreed with torch's own operations"
    return None


def _outcome(
    kind: type[Lane],
    run: Callable[..., list[Scalar]],
    like: Lane,
    program: Program,
    numbers: Mapping[str, Scalar],
    gate: Scalar,
) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)

    def draw(column: int, *shape: int) -> Tensor:
        drawn = 1 + torch.rand(shape, generator=random, device="cpu")
        drawn = drawn.floor() if column == like.counter else drawn
        return drawn.to(like.device, like.layout[column][1])

    columns: Any = [
        [draw(c) if c == like.counter else draw(c, size) for size in SIZES]
        for c in range(like.width)
    ]
    vectors = [draw(c, len(SIZES)) for c in range(like.width, len(like.layout))]
    lane = kind(like.layout, list(range(len(SIZES))), columns, vectors)
    for number, column in enumerate(columns):
        lane.point(number, [tensor.data_ptr() for tensor in column])
    gate = torch.ones_like(gate) if isinstance(gate, Tensor) else gate
    sums = run(lane, program, columns, numbers, gate, bool(program.stores), None)
    return [*map(torch.as_tensor, sums), *(tensor for column in columns for tensor in column)]
