"""Adam's direction (Kingma and Ba 2015, arXiv 1412.6980)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base import Batch, Group, Slot
from .._base.options import DECAY, check_fields
from .._engine import TINY
from .direction import Buffers, Preconditioner


def newest_weight(ops: Any, count: Any, beta: Any) -> Any:
    """The newest term's weight in an average. While the run is young, it covers half of it."""
    return ops.maximum(2 / (ops.maximum(count, 1.0) + 1), 1 - beta)


def normalize(ops: Any, x: Any, *, beta2: Any, floor: Any) -> None:
    weight = x.moving * newest_weight(ops, x.count, beta2)
    x.mean_square = ops.lerp(x.mean_square, x.signal * x.signal, weight)
    x.update = x.update / ops.sqrt(x.mean_square + (floor * x.grad_mean_square + TINY))


@dataclass(frozen=True)
class Adam:
    """Divides each weight's momentum by the root mean square of its gradients.

    Args:
        beta2: what is left of the mean square after a step.
    """

    beta2: float = 0.997

    def __post_init__(self) -> None:
        check_fields(self, beta2=DECAY)

    def slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        return {"mean_square": Slot(torch.promote_types(param.dtype, torch.float32))}

    def bind(self, batch: Batch, numbers: Mapping[str, Tensor], ages: list[int]) -> Preconditioner:
        return _Elementwise(self, batch, numbers)


class _Elementwise(Preconditioner):
    def __init__(self, settings: Adam, batch: Batch, numbers: Mapping[str, Tensor]) -> None:
        super().__init__(batch, numbers)
        self._options: dict[str, Any] = {
            "beta2": settings.beta2,
            "floor": 0.0,
            "per_tensor": numbers,
        }

    def precondition(self, buffers: Buffers) -> None:
        self.batch.run(normalize, extra=buffers, **self._options)
