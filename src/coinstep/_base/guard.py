"""What the learning-rate-free optimizers do about bad gradients.

They take their step size from the history of gradients, so one wild gradient would mislead them
for the rest of the run. A step is skipped only if its gradient is not finite. A spike is clipped,
and raises the limit, so that large gradients which keep coming soon count in full.
"""

from __future__ import annotations

import math
from typing import Any

from .._engine import TINY, Scalar
from .shared import commit

SPIKE = 300.0
"""A gradient is a spike if its norm is this many times the recent ones,"""
HEADROOM = 2.0
"""and this many times the largest so far. The first is clipped to this many times the recent."""
RELENT = 10.0
"""Each spike is allowed this many times more than the one before."""
MEMORY = 0.8
"""What is left of the recent norm after a step."""
PATIENCE = 50
"""After this many skipped steps in a row, the run is not going to recover."""
ORDINARY_NORM = 1e-3
"""Below this gradient norm, `eps` shrinks with the gradients."""

START = {
    **dict.fromkeys(("peak", "recent", "taken", "skipped", "skipped_in_a_row", "spikes"), 0.0),
    "boost": 1.0,
}
"""`peak` is the largest norm after clipping. Only the second gradient can show that the first was
a spike; to a scale-free rule, multiplying all later ones by `boost` is as good as clipping it."""
PEAK_LR = {"peak_lr": 0.0}
"""What an optimizer also keeps if it takes only the ratios of `lr`."""
OUTPUTS = ("accepted", "clip", "gain", "eps_scale", "seed")


def judge(
    ops: Any, x: Any, *, squared_norm: Scalar, highest_lr: Scalar = None, record: bool = True
) -> None:
    """The rule for the numbers of `START`. It also sets:

    - `accepted`: 0 for gradients that are not finite, or all zero; else 1.
    - `clip`: the factor, at most 1, that limits a spike. `gain` is that times `boost`.
    - `eps_scale`: 1 in ordinary training. It keeps a loss that is scaled down learning the same.
    - `seed`: the step's number, for stochastic rounding.

    Without `record`, the gradient is only a part of the step's, and leaves no trace.
    """
    norm = ops.sqrt(squared_norm)
    accepted = (norm > 0) & (norm < math.inf)
    most = HEADROOM * x.recent * RELENT**x.spikes
    limit = ops.maximum(ops.maximum(SPIKE * x.recent, HEADROOM * x.peak), most)
    spike = accepted & (x.peak > 0) & (norm > limit)
    kept = ops.where(spike, most, ops.where(accepted, norm, 0.0))
    first_was_one = accepted & (x.taken > 0) & (x.taken < 2) & (norm * SPIKE < x.peak)
    peak = ops.where(first_was_one, HEADROOM * norm, ops.maximum(x.peak, kept))
    boost = ops.where(first_was_one, x.peak / (peak + TINY), x.boost)

    x.accepted, x.seed = ops.where(accepted, 1.0, 0.0), x.taken + 1
    x.clip = ops.where(spike, most / (norm + TINY), 1.0)
    x.gain, x.eps_scale = x.clip * boost, boost * ops.where(peak < ORDINARY_NORM, peak, 1.0)
    if highest_lr is not None:
        x.peak_lr = ops.maximum(x.peak_lr, highest_lr)
    if record:
        x.spikes = ops.where(spike | first_was_one, x.spikes + 1, x.spikes)
        recent = ops.minimum(ops.maximum(MEMORY * x.recent, kept), peak)
        commit(ops, x, accepted, recent=recent)
        x.taken, x.peak, x.boost = x.taken + x.accepted, peak, boost
        x.skipped = ops.where(norm < math.inf, x.skipped, x.skipped + 1)
        x.skipped_in_a_row = ops.where(norm < math.inf, 0.0, x.skipped_in_a_row + 1)
