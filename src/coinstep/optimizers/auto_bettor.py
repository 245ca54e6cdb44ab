"""`Auto`'s step size, which is the wealth of a coin bettor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import Batch
from .._base.sharding import add_over
from .._engine import Scalar, move, widest_float
from .auto_direction import matrix_shape

FIRST_SHARE, SMALL_MODEL = 0.2, 90_000
"""A small model's first wealth is this share of its weights' size. It falls as 1/√weights."""
ZERO_SIZE = 0.02
"""Stands in for the size of weights that are all zero."""
BET, DELAY = 1.5, 3.0
"""Round t stakes BET / (t + DELAY) of the wealth."""
EDGE = 0.1
"""Tilts the coin: noise counts against a long step, yet the decay will remove much of it."""
LARGEST_WIN = 0.3
UNIT_PACE = 4.0
"""At step t, the coin's unit averages over about the last t / UNIT_PACE steps."""
STAKE_POWER = 1

START = {"steps": 0.0, "wealth": 0.0, "rounds": 0.0, "unit": 0.0}


def first_wealth(batches: Sequence[Batch], device: torch.device) -> Scalar:
    """A step that is small for the smallest weight matrix, and smaller in a larger model."""
    sizes, of_matrices, count = [], [], 0
    for batch in batches:
        parts = [part for part in batch.column("weight")]
        wide = torch.promote_types(parts[0].dtype, torch.float32)
        squares = [norm**2 for norm in torch._foreach_norm(parts, dtype=wide)]
        squares = add_over(batch.peers, squares, batch.device) if batch.peers else squares
        for param, square in zip(batch.params, squares, strict=True):
            weights = param.numel() * (2 if param.is_complex() else 1)
            sizes.append(torch.as_tensor(square / max(weights, 1)).to(device, widest_float(device)))
            of_matrices += sizes[-1:] if matrix_shape(param) else []
            count += weights
    size = _smallest(sizes).nan_to_num(ZERO_SIZE)
    if of_matrices:
        size = _smallest(of_matrices).nan_to_num(ZERO_SIZE)
    return move(size * (FIRST_SHARE * min(1, math.sqrt(SMALL_MODEL / max(count, 1)))), device)


def _smallest(mean_squares: list[Tensor]) -> Tensor:
    """The smallest size but for zeros, and for the odd tensor that starts as good as zero."""
    sizes = torch.stack(mean_squares).sqrt()
    sizes = torch.where(sizes > 0, sizes, math.nan)
    return torch.maximum(sizes.nan_to_num(math.inf).min(), sizes.nanmedian() / 8)


def bet(ops: Any, shared: Any, onward: Scalar, promised: Scalar, pace: Scalar) -> dict[str, Scalar]:
    """Play one round, and return the bettor's new numbers.

    Args:
        onward: −⟨g, Δ⟩, how fast the loss would fall if all steps so far had been longer.
        promised: how much this gradient's own steps, all added up, promise to lower its loss.
        pace: the schedule's multiplier. Steps that it shortens say less about the wealth.
    """
    steps, full = shared.steps + 1, shared.wealth * pace + 1e-300
    unit = shared.unit + UNIT_PACE / (steps - 1 + UNIT_PACE) * (
        ops.abs(promised) / full - shared.unit
    )
    coin = ops.where(unit > 0, (onward + EDGE * promised) / (unit * full + 1e-300), 0.0)
    stake = ops.minimum(pace, 1.0) ** STAKE_POWER
    rounds = shared.rounds + stake
    win = ops.maximum(ops.minimum(BET * stake / (rounds + DELAY) * coin, LARGEST_WIN), -LARGEST_WIN)
    return {"steps": steps, "wealth": shared.wealth * math.e**win, "rounds": rounds, "unit": unit}
