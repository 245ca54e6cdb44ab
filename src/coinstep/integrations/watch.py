"""What the trainers' callbacks do, in no trainer's terms."""

from __future__ import annotations

from typing import Any

from ..optimizers.auto import Auto
from ..optimizers.schedule_free import AdamWScheduleFree

DECAYED = 0.1
"""Below this share of their peak, the steps have done the work of averaging."""


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and DeepSpeed."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


class Watch:
    """Reads an optimizer's step sizes, and swaps its averaged weights in and out.

    It does nothing where the optimizer has neither.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = unwrap(optimizer)

    def step_sizes(self) -> dict[str, float]:
        """`step_size` for the first group that has weights, then `step_size_1` and so on."""
        sizes: list[float] = getattr(self.optimizer, "step_sizes", list)()
        groups = self.optimizer.param_groups
        sizes = [size for size, group in zip(sizes, groups, strict=False) if group["params"]]
        return {f"step_size_{n}" if n else "step_size": size for n, size in enumerate(sizes)}

    def hold_average(self) -> None:
        """Put the averaged weights in the model, unless the run has an end to decay towards."""
        optimizer = self.optimizer
        if isinstance(optimizer, AdamWScheduleFree):
            optimizer.eval()
        elif isinstance(optimizer, Auto):
            planned = optimizer.param_groups[0]["total_steps"]
            if not planned and max(optimizer.multipliers()) > DECAYED:
                optimizer.hold_average()

    def train_on(self) -> None:
        """Put back the weights that train, also after a load."""
        if isinstance(self.optimizer, AdamWScheduleFree):
            self.optimizer.train()
        elif isinstance(self.optimizer, Auto):
            self.optimizer.restore_weights()

    def end(self) -> None:
        """Leave in the model, for good, whatever it now holds."""
        if isinstance(self.optimizer, Auto):
            self.optimizer.restore_weights(keep_average=True)
