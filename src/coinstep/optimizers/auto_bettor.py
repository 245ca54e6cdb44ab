"""`Auto`'s step size, which is the wealth of a coin bettor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import Batch
from .._base.sharding import add_over
from .._engine import TINY, Scalar, move, widest_float
from .auto_direction import matrix_shape
from .auto_factors import LONGEST_WHITENED

FIRST_SHARE = 0.35
"""A small model's first wealth is this share of the size of its typical weights."""
SMALL_MODEL, SIZE_POWER = 90_000, 0.72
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
AGREEMENT = 0.85
"""The weights are oversized if recent batches agree this well that smaller ones would do better."""
SHRINK = 0.045
"""Oversized weights shrink by up to this many step sizes a step."""

START = dict.fromkeys(("wealth", "reserve", "rounds", "unit", "inward", "swing", "typical"), 0.0)


class Survey(NamedTuple):
    """Sums over the weights w, which started at w₀ and have gradient g."""

    grads: Scalar
    """‖g‖²"""
    moves: Scalar
    """‖w₀ − w‖²"""
    weights: Scalar
    """‖w‖²"""
    onward: Scalar
    """⟨g, w₀ − w⟩: how fast the loss would fall if all steps so far had been longer."""
    inward: Scalar
    """⟨g, w⟩: how fast it would fall if all weights shrank."""


def bet(
    ops: Any, shared: Any, seen: Survey, promised: Scalar, pace: Scalar, cap: float
) -> dict[str, Scalar]:
    """Play a round, and return the bettor's new numbers.

    Args:
        promised: how much this gradient's own steps, added up, promise to lower its batch's loss.
        pace: the schedule's multiplier. Steps that it shortens say little about the wealth.
    """
    t, step = ops.maximum(shared.taken, 1.0), shared.wealth * pace + TINY
    # The unit's memory grows with the run, so the coin fades when the gradients do.
    unit = shared.unit + 12 / (t + 11) * (ops.abs(promised) / step - shared.unit)
    coin = ops.where(unit > 0, (seen.onward + EDGE * promised) / (unit * step + TINY), 0.0)
    # A round whose gradient points straight on leaves no doubt, so it does not lower the stakes.
    cosine = seen.onward / (ops.sqrt(seen.grads) * ops.sqrt(seen.moves) + TINY)
    rounds = shared.rounds + 1 - ops.minimum(ops.maximum(cosine, 0.0), 1.0) ** 6
    stake = BET / (rounds + DELAY) * ops.minimum(pace, 1.0) ** 2
    win = ops.maximum(ops.minimum(stake * coin, LARGEST_WIN), -LARGEST_WIN)
    # After an overshoot the coin loses until the weights are back, and a ruined bettor could not
    # bring them back. So it keeps a reserve, which shrinks no faster than noise alone would ask.
    tax = 1 - _oversize(ops, shared) / (t + DELAY)
    reserve = shared.reserve * (1 - stake / 2) * tax
    wealth = ops.minimum(ops.maximum(shared.wealth * math.e**win * tax, reserve), cap)
    return {
        "wealth": wealth,
        "reserve": ops.maximum(reserve, RESERVE * wealth),
        "rounds": rounds,
        "unit": unit,
        "inward": shared.inward + 0.1 * (seen.inward - shared.inward),
        "swing": shared.swing + ops.maximum(1 / t, 0.1) * (ops.abs(seen.inward) - shared.swing),
    }


def shrinkage(ops: Any, shared: Any, seen: Survey, count: int) -> Scalar:
    """Weight decay for oversized weights, as in a classifier that is sure of wrong answers.

    Whitened steps can't mend that: they spread over all directions, and inflate the weights more.
    """
    size = ops.sqrt(seen.weights / max(count, 1))
    return SHRINK * _oversize(ops, shared) / ops.maximum(size, shared.wealth + TINY)


def _oversize(ops: Any, shared: Any) -> Scalar:
    agreement = ops.minimum(shared.inward / (shared.swing + TINY), 1.0)
    return ops.maximum(agreement - AGREEMENT, 0.0) / (1 - AGREEMENT)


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
