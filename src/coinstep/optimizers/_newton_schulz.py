"""Pushes the singular values of matrices towards 1, with products alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, baddbmm


@cache
def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, unless this CPU would have to emulate it."""
    if device.type != "cpu":
        return torch.bfloat16
    found = torch.cpu.get_capabilities()
    native = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def orthogonalize(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """For a stack of matrices, X ← X / ‖X‖ and then X ← aX + (bA + cA²)X, where A = XXᵀ."""
    tall = x.size(1) > x.size(2)
    a, b, c = coefficients
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
    # For an oblong X it is cheaper to follow the small A through several steps, and touch X once.
    # Rounding errors in A grow by a² a step, so the runs are short: three steps, then two each.
    oblong = max(x.shape[1:]) >= 2 * min(x.shape[1:])
    run = 3 if oblong else 1
    while steps:
        run = min(run, steps)
        gram = x.mT @ x if tall else x @ x.mT
        # The run multiplies X by scale·I + rest. Apart, the two lose less to rounding.
        scale = a
        rest = factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
        for _ in range(run - 1):
            half = baddbmm(gram, factor, gram, beta=a)
            gram = baddbmm(half, factor, half, beta=a)
            factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
            rest = baddbmm((rest * a).add_(factor, alpha=scale), factor, rest)
            scale *= a
        x = baddbmm(x, x, rest.mT, beta=scale) if tall else baddbmm(x, rest, x, beta=scale)
        steps, run = steps - run, 2 if oblong else 1
    return x
