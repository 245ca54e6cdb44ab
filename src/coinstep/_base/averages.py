"""The weights of running averages, for use in rules."""

from __future__ import annotations

from typing import Any

from .._engine import TINY


def newest_weight(ops: Any, count: Any, memory: Any, beta: Any = None) -> Any:
    """The weight of term number `count`, in an average over the last `1 / memory` of the terms.

    The first has the weight 1, so no bias needs correcting. With `beta`, the average turns into
    an exponential one as soon as that is the shorter. This is polynomial-decay averaging (Shamir
    and Zhang 2013, arXiv 1212.1824). A `count` of 0 gives a number that is finite, and of no use.
    """
    weight = memory / (count + (memory - 1 + TINY))
    return weight if beta is None else ops.maximum(weight, 1 - beta)
