"""Checkpoints of prodigyopt and schedulefree, which hold a copy of the weights.

We hold the difference from the weights, so that outside edits survive. Taking it has to wait
until first use, because the model may be loaded after the optimizer.
"""

from __future__ import annotations

from torch import Tensor

from .._base import Group, Optimizer

_WAITING = "awaits_weights"


def await_weights(optimizer: Optimizer, group: Group) -> None:
    if optimizer.compact:
        raise ValueError(
            "this checkpoint holds a copy of the weights, which compact=True would round: "
            "load it without, take a step, and save it again"
        )
    group[_WAITING] = True


def arrived_weights(optimizer: Optimizer, group: Group) -> list[Tensor]:
    """Once after such a load, the group's parameters that have state."""
    return list(filter(optimizer.state.get, group["params"])) if group.pop(_WAITING, False) else []
