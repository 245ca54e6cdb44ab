"""Pushes the singular values of matrices towards 1, with products alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.matrices import widened
from .._engine import TINY, on_host

COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Muon's quintic, which trades exactness for a steep rise from zero."""
SHORTEST, SMALLEST = 128, 1 << 16
"""From this short side and this size on, an oblong matrix is cheaper in runs of several steps."""
HEAVIEST_LINE = 0.03
"""A run of three magnifies rounding errors by a³. They average out over the lines, unless one line
holds more than this share of the squared norm; then the iteration could diverge."""


def orthogonalize(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """For a matrix or a stack, X ← X / ‖X‖ and then X ← aX + (bA + cA²)X, where A = XXᵀ."""
    norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
    return _unit_iterate(x / norm.clamp(min=eps), coefficients, steps)


def _unit_iterate(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """The same for matrices of unit norm, which it may overwrite."""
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


def flatten_strips(x: Tensor, out: Tensor, height: int, steps: int, slab: int | None) -> None:
    """Iterate on each strip of `height` rows of a stack, and multiply it by the norm that it had.

    The cost of a weight then does not grow with the width. With a `slab`, it takes about that many
    weights at a time.
    """
    depth, rows, columns = x.shape
    at_a_time = height * max(slab // (depth * height * columns), 1) if slab else rows
    for part, target in zip(x.split(at_a_time, 1), out.split(at_a_time, 1), strict=True):
        missing = -part.size(1) % height
        part = pad(part, (0, 0, 0, missing)) if missing else part
        strips = widened(part).contiguous().view(-1, height, columns)
        norms = torch.linalg.vector_norm(strips, dim=(1, 2), keepdim=True).add_(TINY)
        # The batched product is the slower for a stack of one.
        flat = _unit_iterate(strips.div_(norms).squeeze(0), COEFFICIENTS, steps).view(strips.shape)
        if missing or slab:
            target.copy_(flat.mul_(norms).view(part.shape)[:, : target.size(1)])
        else:
            torch.mul(flat, norms, out=target.view(flat.shape))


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
