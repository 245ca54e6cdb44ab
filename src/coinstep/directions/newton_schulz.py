"""Pushes the singular values of matrices towards 1, with products alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.matrices import matmul, slabs
from .._engine import on_host

COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Muon's quintic, which trades exactness for a steep rise from zero."""
SHORTEST, SMALLEST = 128, 1 << 16
"""From this short side and this size on, an oblong matrix is cheaper in runs of several steps."""
HEAVIEST_LINE = 0.03
"""A run of three magnifies rounding errors by a³. They average out over the lines, unless one line
holds more than this share of the squared norm; then the iteration could diverge."""


def orthogonalize(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """For a matrix or a stack, X ← X / ‖X‖ and then X ← aX + (bA + cA²)X, where A = XXᵀ."""
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)
    short, long = sorted(x.shape[-2:])
    gram, plain = _gram(x), [1] * steps
    oblong = short >= SHORTEST and long >= 2 * short and short * long >= SMALLEST
    if steps < 3 or not oblong or not on_host(x.device):
        return _iterate(x, gram, coefficients, plain)
    runs = [3] + [2] * ((steps - 3) // 2) + [1] * ((steps - 3) % 2)
    even = gram.diagonal(0, -2, -1).amax(-1) <= HEAVIEST_LINE
    if even.all() or not even.any():
        return _iterate(x, gram, coefficients, runs if even.all() else plain)
    for some, lengths in (even, runs), (~even, plain):
        x[some] = _iterate(x[some], gram[some], coefficients, lengths)
    return x


def orthogonalize_in_place(
    x: Tensor, room: Tensor, slab: int, coefficients: Sequence[float], steps: int
) -> None:
    """The same for a stack of unit norm that is too large to copy. `room` is as large as it."""
    (a, b, c), wide = coefficients, x.mT if x.size(1) > x.size(2) else x
    depth, short, long = wide.shape
    squares = room.view(-1)[: min(long // short, 2) * depth * short**2].view(
        -1, depth, short, short
    )
    for _ in range(steps):
        gram = matmul(wide, wide.mT, squares[0])
        if len(squares) == 2:
            matmul(gram, gram, squares[1]).mul_(c).add_(gram, alpha=b)
        for part in slabs(wide, 2, slab):
            if len(squares) == 2:
                change = matmul(squares[1], part)
            else:
                change = matmul(gram, matmul(gram, part).mul_(c).add_(part, alpha=b))
            part.copy_(change.add_(part, alpha=a))


def _gram(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.matmul(*((x.mT, x) if x.size(-2) > x.size(-1) else (x, x.mT)), out=out)


def _iterate(x: Tensor, gram: Tensor, coefficients: Sequence[float], runs: list[int]) -> Tensor:
    """Within a run, the steps are followed on the small A alone, and X is multiplied once."""
    (a, b, c), add_product = coefficients, torch.baddbmm if x.ndim == 3 else torch.addmm
    # On a CPU, touching fresh memory for every product can cost as much as the products do.
    next_x, (rest, factor, spare) = torch.empty_like(x), gram.new_empty(3, *gram.shape)
    for number, run in enumerate(runs):
        if number:
            _gram(x, out=gram)
        # The run multiplies X by scale·I + rest. Apart, the two lose less to rounding.
        scale, last = a, add_product(gram, gram, gram, beta=b, alpha=c, out=rest)
        for _ in range(run - 1):
            half = add_product(gram, last, gram, beta=a, out=spare)
            add_product(half, last, half, beta=a, out=gram)
            last = add_product(gram, gram, gram, beta=b, alpha=c, out=factor)
            torch.mul(rest, a, out=spare).add_(factor, alpha=scale)
            rest, spare, scale = add_product(spare, factor, rest, out=spare), rest, scale * a
        pair = (x, rest.mT) if x.size(-2) > x.size(-1) else (rest, x)
        x, next_x = add_product(x, *pair, beta=scale, out=next_x), x
    return x
