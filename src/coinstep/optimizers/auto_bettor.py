"""`Auto`'s step size, which is the wealth of a coin bettor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import Batch
from .._base.sharding import add_over
from .._engine import TINY, Scalar, move, widest_float
from .auto_direction import matrix_shape
from .auto_factors import LONGEST_WHITENED

FIRST_SHARE = 0.35
"""A small model's first wealth is this share of the size of its typical weights."""
SMALL_MODEL, SIZE_POWER = 90_000, 2 / 3
"""Past this many weights the share falls, as this power of their number."""
ZERO_SIZE = 0.02
"""Stands in for the size of weights that are all zero."""
LONGEST_STRIDE = 8.0
"""A table of large weights takes steps of up to this many times the others'."""
BET, DELAY = 1.25, 3.0
"""Round t stakes BET / (t + DELAY) of the wealth."""
EDGE = 0.02
"""Tilts the coin: noise counts against a long step, yet the decay will remove much of it."""
RESERVE = 0.33
"""The share of its wealth that the bettor can lose only slowly."""
LARGEST_WIN = 0.3
"""No round changes the logarithm of the wealth by more than this."""

START = {"wealth": 0.0, "reserve": 0.0, "rounds": 0.0, "unit": 0.0, "typical": 0.0}


def bet(
    ops: Any,
    shared: Any,
    onward: Scalar,
    cosine: Scalar,
    promised: Scalar,
    pace: Scalar,
    cap: float,
) -> dict[str, Scalar]:
    """Play a round, and return the bettor's new numbers.

    Args:
        onward: ⟨g, w₀ − w⟩, how fast the loss would fall if all steps so far had been longer.
        cosine: of the angle between g and w₀ − w.
        promised: how much this gradient's own steps, added up, promise to lower its batch's loss.
        pace: the schedule's multiplier. Steps that it shortens say little about the wealth.
    """
    t, step = shared.taken, shared.wealth * pace + TINY
    # The unit's memory grows with the run, so the coin fades when the gradients do.
    unit = shared.unit + 12 / (t + 11) * (ops.abs(promised) / step - shared.unit)
    coin = ops.where(unit > 0, (onward + EDGE * promised) / (unit * step + TINY), 0.0)
    # A round whose gradient points straight on leaves no doubt, so it does not lower the stakes.
    rounds = shared.rounds + 1 - ops.minimum(ops.maximum(cosine, 0.0), 1.0) ** 6
    stake = BET / (rounds + DELAY) * ops.minimum(pace, 1.0) ** 2
    win = ops.maximum(ops.minimum(stake * coin, LARGEST_WIN), -LARGEST_WIN)
    # After an overshoot the coin loses until the weights are back, and a ruined bettor could not
    # bring them back. So it keeps a reserve, which shrinks no faster than noise alone would ask.
    reserve = shared.reserve * (1 - stake / 2)
    wealth = ops.minimum(ops.maximum(shared.wealth * math.e**win, reserve), cap)
    return {
        "wealth": wealth,
        "reserve": ops.maximum(reserve, RESERVE * wealth),
        "unit": unit,
        "rounds": rounds,
    }


def first_share(batches: Sequence[Batch]) -> float:
    """The more weights move at once, the less each may. A table's idle rows don't count."""
    count = 1
    for param in (param for batch in batches for param in batch.params):
        count += min(param.numel(), 8 * _short_side(param) ** 2)
    return FIRST_SHARE * min(1, (SMALL_MODEL / count) ** SIZE_POWER)


def typical_size(batches: Sequence[Batch], device: torch.device) -> Scalar:
    """The size of the typical weight matrix, or vector if there is none. Zeros don't count."""
    batches = [batch for batch in batches if matrix_shape(batch.params[0])] or batches
    found = torch.cat([_sizes(batch, "weight").to(device) for batch in batches])
    found = torch.where(found > 0, found, math.nan)
    votes = torch.stack(
        [found.new_full((), _short_side(p) ** 2) for batch in batches for p in batch.params]
    )
    # Wide matrices have the most say, unless most of the others are smaller.
    found, order = found.sort()
    votes = (votes[order] * found.isfinite()).cumsum(0)
    by_width = torch.where(votes >= 0.4 * votes[-1], found.nan_to_num(math.inf), math.inf).min()
    return move(torch.minimum(by_width, found.nanmedian()).nan_to_num(ZERO_SIZE), device)


def set_strides(batch: Batch, typical: Scalar) -> None:
    """An embedding table often starts far larger than the layers, and has further to go."""
    strides = (_sizes(batch, "start") / (2 * typical + TINY)).clamp(1, LONGEST_STRIDE)
    for param, state, stride in zip(batch.params, batch.states, strides, strict=True):
        if len(param) > max(LONGEST_WHITENED, param.numel() // len(param)):
            state["stride"].copy_(stride)


def _short_side(param: Tensor) -> int:
    return min(matrix_shape(param) or (param.numel(),))


def _sizes(batch: Batch, column: str) -> Tensor:
    """The root mean square of each tensor in a column, over all its shards."""
    wide = widest_float(batch.device)
    squares = [torch.linalg.vector_norm(part, dtype=wide) ** 2 for part in batch.column(column)]
    if batch.peers:
        squares = add_over(batch.peers, squares, batch.device)
    counts = [max(param.numel() * (2 if param.is_complex() else 1), 1) for param in batch.params]
    means = [torch.as_tensor(s / n, dtype=wide) for s, n in zip(squares, counts, strict=True)]
    return torch.stack(means).sqrt()
