"""What a rule means: it is called on whole tensors. Nothing is traced, fused or compiled.

This is the reference for the three executors.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .scalars import TensorOps
from .trace import Rule


class PlainOps(TensorOps):
    @staticmethod
    def exp(x: Any) -> Tensor:
        return torch.as_tensor(x).exp()

    @staticmethod
    def nonzero(x: Any) -> Any:
        return x != 0

    @staticmethod
    def lerp(start: Any, end: Any, weight: Any) -> Any:
        return start * (1 - weight) + end * weight


def interpret(
    rule: Rule, row: Mapping[str, Tensor], **options: Any
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The new values of one row's tensors, not yet rounded, and the totals of the rule's terms."""
    x = SimpleNamespace(**row)
    terms = rule(PlainOps, x, **options) or ()
    new = {name: torch.as_tensor(getattr(x, name)).expand_as(old) for name, old in row.items()}
    return new, [term.sum() for term in terms]
