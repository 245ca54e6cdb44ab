"""The first line of most rules."""

from __future__ import annotations

from typing import Any


def gradient(x: Any, weight_decay: Any, maximize: bool = False) -> Any:
    """g ← ±g + λw. A `weight_decay` of None drops the term."""
    grad = -x.grad if maximize else x.grad
    return grad if weight_decay is None else grad + weight_decay * x.weight
