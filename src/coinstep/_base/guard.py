"""What the learning-rate-free optimizers do about bad gradients.

They take their step size from the history of gradients, so one wild gradient would mislead them
for the rest of the run. A step is skipped only if its gradient is not finite. A spike is clipped,
and raises the limit, so that large gradients which keep coming soon count in full.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .._engine import TINY, Scalar
from .ledger import commit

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


class Verdict(NamedTuple):
    accepted: Scalar
    """False for gradients that are not finite, or all zero."""
    clip: Scalar
    """The factor for the gradients, at most 1."""
    peak: Scalar
    """The largest norm after clipping, this one included."""
    boost: Scalar
    """Only the second gradient can show that the first was a spike. To a scale-free rule,
    multiplying all later gradients by this is the same as having clipped the first."""

    def eps_scale(self, ops: Any) -> Scalar:
        """1 in ordinary training. It keeps a loss that is scaled far down learning the same."""
        return self.boost * ops.where(self.peak < ORDINARY_NORM, self.peak, 1.0)


def judge(ops: Any, shared: Any, norm: Scalar) -> Verdict:
    """What to do with gradients of this norm, given the numbers of `START`."""
    accepted = (norm > 0) & (norm < math.inf)
    most = HEADROOM * shared.recent * RELENT**shared.spikes
    limit = ops.maximum(ops.maximum(SPIKE * shared.recent, HEADROOM * shared.peak), most)
    spike = accepted & (shared.peak > 0) & (norm > limit)
    kept = ops.where(spike, most, ops.where(accepted, norm, 0.0))
    first_was_one = accepted & (shared.taken == 1) & (norm * SPIKE < shared.peak)
    peak = ops.where(first_was_one, HEADROOM * norm, ops.maximum(shared.peak, kept))
    boost = ops.where(first_was_one, shared.peak / (peak + TINY), shared.boost)
    return Verdict(accepted, ops.where(spike, most / (norm + TINY), 1.0), peak, boost)


def record(ops: Any, shared: Any, norm: Scalar, verdict: Verdict) -> None:
    """Note a step in `shared`."""
    spike = (verdict.clip < 1) | (verdict.boost > shared.boost)
    shared.spikes = ops.where(spike, shared.spikes + 1, shared.spikes)
    recent = ops.minimum(ops.maximum(MEMORY * shared.recent, verdict.clip * norm), verdict.peak)
    commit(ops, shared, verdict.accepted, recent=recent, taken=shared.taken + 1)
    shared.peak, shared.boost = verdict.peak, verdict.boost
    shared.skipped = ops.where(norm < math.inf, shared.skipped, shared.skipped + 1)
    shared.skipped_in_a_row = ops.where(norm < math.inf, 0.0, shared.skipped_in_a_row + 1)
