"""Adam's direction (Kingma and Ba 2015, arXiv 1412.6980)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._base.averages import newest_weight
from .._base.options import AT_LEAST_ONE, DECAY, check_fields
from .._engine import TINY
from .direction import Direction


def normalize(
    ops: Any, x: Any, grad: Any, momentum: Any, beta2: Any, memory: Any, floor: Any = 0.0
) -> Any:
    weight = x.moving * newest_weight(ops, x.count, memory, beta2)
    x.mean_square = ops.lerp(x.mean_square, grad * grad, weight)
    return momentum / ops.sqrt(x.mean_square + (floor + TINY))


@dataclass(frozen=True)
class Adam(Direction):
    """Divides each weight's momentum by the root mean square of its gradients.

    Args:
        beta2: what is left of the mean square after a step.
        memory: while the run is young, it covers the last `1 / memory` of it.
    """

    state = ("mean_square",)

    beta2: float = 0.997
    memory: float = 5.0

    def __post_init__(self) -> None:
        check_fields(self, beta2=DECAY, memory=AT_LEAST_ONE)

    def transform(self, ops: Any, x: Any, grad: Any, momentum: Any) -> Any:
        return normalize(ops, x, grad, momentum, self.beta2, self.memory)
