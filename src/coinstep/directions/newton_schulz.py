"""Pushes the singular values of matrices towards 1, with products alone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.matrices import widened
from .._engine import on_host

Quintic = Sequence[float]
COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Muon's quintic, which trades exactness for a steep rise from zero."""
STEEP = {1: [(5.53, -13.21, 8.91)], 2: [(7.567, -20.865, 14.736), (3.185, -2.305, 0.461)]}
"""By the number of steps: the quintics that bring singular values from 0.1, or from 0.02, up to
1.02 closest to 1. They follow Polar Express (Amsel and others 2025, arXiv 2505.16932)."""
FAINT = 1e-16
"""Below this, the squares in a float32 norm are lost."""
SHORTEST, SMALLEST = 128, 1 << 16
"""From this short side and this size on, an oblong matrix is cheaper in runs of several steps."""
HEAVIEST_LINE = 0.03
"""A run of three magnifies rounding errors by a³. They average out over the lines, unless one line
holds more than this share of the squared norm; then the iteration could diverge."""


def orthogonalize(x: Tensor, coefficients: Quintic, steps: int, eps: float) -> Tensor:
    """For a matrix or a stack, X ← X / ‖X‖ and then X ← aX + (bA + cA²)X, where A = XXᵀ."""
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)
    gram, plain = _gram(x), [[coefficients]] * steps
    if steps < 3 or not _gains_from_runs(x):
        return _iterate(x, gram, plain)
    lengths = [3] + [2] * ((steps - 3) // 2) + [1] * ((steps - 3) % 2)
    runs = [[coefficients] * length for length in lengths]
    even = gram.diagonal(0, -2, -1).amax(-1) <= HEAVIEST_LINE
    if even.all() or not even.any():
        return _iterate(x, gram, runs if even.all() else plain)
    for some, own in (even, runs), (~even, plain):
        x[some] = _iterate(x[some], gram[some], own)
    return x


def flatten_strips(x: Tensor, height: int, steps: int, slab: int | None) -> None:
    """Take `STEEP` steps on each strip of `height` rows of a stack, in place.

    The cost of a weight then does not grow with the width. A strip's singular values end near
    √‖A‖, which is a close bound on the largest that it had. With a `slab`, it takes about that many
    weights at a time.
    """
    depth, rows, columns = x.shape
    at_a_time = height * max(slab // (depth * height * columns), 1) if slab else rows
    for target in x.split(at_a_time, 1):
        missing = -target.size(1) % height
        part = pad(target, (0, 0, 0, missing)) if missing else target
        dense = widened(part).contiguous()
        # The batched product is the slower for a stack of one.
        strips = dense.view(-1, height, columns).squeeze(0)
        gram = _gram(strips)
        unit = torch.linalg.vector_norm(gram, dim=(-2, -1), keepdim=True).add_(FAINT)
        runs = [STEEP[steps]] if _gains_from_runs(strips) else [[step] for step in STEEP[steps]]
        flat = _iterate(strips, gram.div_(unit), runs, unit)
        if not (flat is strips and dense is target):
            target.copy_(flat.view(part.shape)[:, : target.size(1)])


def _gains_from_runs(x: Tensor) -> bool:
    short, long = sorted(x.shape[-2:])
    oblong = short >= SHORTEST and long >= 2 * short and short * long >= SMALLEST
    return oblong and on_host(x.device)


def _gram(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.matmul(*((x.mT, x) if x.size(-2) > x.size(-1) else (x, x.mT)), out=out)


def _iterate(
    x: Tensor, gram: Tensor, runs: Sequence[Sequence[Quintic]], unit: Tensor | None = None
) -> Tensor:
    """Within a run, the steps are followed on the small A alone, and X is multiplied once.

    With a `unit`, A is XXᵀ over that.
    """
    add_product = torch.baddbmm if x.ndim == 3 else torch.addmm
    # On a CPU, touching fresh memory for every product can cost as much as the products do.
    next_x, (rest, factor, spare) = torch.empty_like(x), gram.new_empty(3, *gram.shape)
    for number, run in enumerate(runs):
        if number:
            _gram(x, out=gram) if unit is None else _gram(x, out=gram).div_(unit)
        # The run multiplies X by scale·I + rest. Apart, the two lose less to rounding.
        scale, b, c = run[0]
        last = add_product(gram, gram, gram, beta=b, alpha=c, out=rest)
        for (before, *_), (a, b, c) in pairwise(run):
            half = add_product(gram, last, gram, beta=before, out=spare)
            add_product(half, last, half, beta=before, out=gram)
            last = add_product(gram, gram, gram, beta=b, alpha=c, out=factor)
            torch.mul(rest, a, out=spare).add_(factor, alpha=scale)
            rest, spare, scale = add_product(spare, factor, rest, out=spare), rest, scale * a
        pair = (x, rest.mT) if x.size(-2) > x.size(-1) else (rest, x)
        x, next_x = add_product(x, *pair, beta=scale, out=next_x), x
    return x
