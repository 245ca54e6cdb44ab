"""The test that tells a bad batch from an ordinary one.

Learning-rate-free optimizers take their step size from the history of gradients, so one wild
gradient would mislead them for the rest of the run. They void such a step.
"""

from __future__ import annotations

import math
from typing import Any

from .._engine import Scalar

SPIKE = 300.0
"""A gradient is wild if its norm is this many times the recent ones, and twice any so far."""
MEMORY = 0.8
"""What is left of the recent norm after a step."""
RELENT = 10.0
"""Each wild gradient raises the limit by this, so that a lasting change of scale gets through."""
ORDINARY_NORM = 1e-3
"""Below this gradient norm, `eps` shrinks with the gradients."""

START = {"peak": 0.0, "recent": 0.0, "taken": 0.0, "skipped": 0.0}


def is_sound(ops: Any, shared: Any, norm: Scalar) -> Scalar:
    """Whether to take a step on gradients of this norm. Not if they are all zero."""
    return (norm > 0) & (norm < ops.where(shared.peak > 0, _limit(ops, shared), math.inf))


def is_false_start(shared: Any, norm: Scalar) -> Scalar:
    """Whether this second gradient shows that the first, which had no rivals, was wild."""
    return (shared.taken == 1) & (norm > 0) & (norm * SPIKE < shared.peak)


def screen(ops: Any, shared: Any, norm: Scalar) -> Scalar:
    """Judge a step's gradient norm, and note it in `shared`."""
    sound = is_sound(ops, shared, norm)
    raised = RELENT / SPIKE * _limit(ops, shared)
    after_void = ops.where((norm > 0) & (norm < math.inf), raised, shared.recent)
    shared.recent = ops.where(sound, ops.maximum(MEMORY * shared.recent, norm), after_void)
    shared.peak = ops.where(sound, ops.maximum(shared.peak, norm), shared.peak)
    shared.taken = ops.where(sound, shared.taken + 1, shared.taken)
    shared.skipped = ops.where(sound | (norm == 0), shared.skipped, shared.skipped + 1)
    return sound


def eps_scale(ops: Any, peak: Scalar) -> Scalar:
    """1 in ordinary training. It keeps a loss that is scaled far down learning the same."""
    return ops.where(peak < ORDINARY_NORM, peak, 1.0)


def _limit(ops: Any, shared: Any) -> Scalar:
    return ops.maximum(SPIKE * shared.recent, 2 * shared.peak)
