"""What is reported of each job. Each function takes the results and the job's name."""

from functools import partial
from statistics import mean

from contenders import ABLATIONS, HOSTED, RIVALS
from runs import Results

SHARES = (0.25, 0.33, 0.5, 0.67, 0.85, 1)
"""The lengths of the shorter runs, as shares of the job's steps."""


def ratio(results: Results, job: str, by: str = "Auto", **options) -> float:
    """Mean held-out loss over that of swept AdamW."""
    return results.loss(job, by, **options) / results.swept(job, "AdamW")


def muon(results: Results, job: str) -> float:
    return ratio(results, job, "Muon", **results.best(job, "Muon"))


def spread(losses: list[float]) -> float:
    """The range of the loss over the seeds, as a share of its mean."""
    return (max(losses) - min(losses)) / mean(losses)


def _shorter(share: float) -> dict:
    return {"share": share} if share < 1 else {}


def steps_to_match(results: Results, job: str) -> float:
    """The shortest complete run of Auto that matches swept AdamW; infinite if none does."""

    def matches(share: float) -> bool:
        return ratio(results, job, **_shorter(share)) <= 1

    if not matches(0.67):
        return next((share for share in (0.85, 1) if matches(share)), float("inf"))
    return 0.67 if not matches(0.5) else 0.33 if matches(0.33) else 0.5


def _adamw_seconds(results: Results, job: str) -> float:
    return results.seconds(job, "AdamW", **results.best(job, "AdamW"))


def cost(results: Results, job: str) -> float:
    """The time of a run of Auto over that of one run of fused AdamW."""
    return results.seconds(job, "Auto") / _adamw_seconds(results, job)


def cost_against_sweep(results: Results, job: str) -> float:
    """The same over AdamW's whole grid on one seed."""
    return cost(results, job) / len(results.grid(job, "AdamW"))


def at_equal_time(results: Results, job: str) -> float:
    """The ratio of the longest of the shorter runs that is due to take no longer than AdamW's."""
    affordable = [share for share in SHARES if share * cost(results, job) <= 1]
    return ratio(results, job, **_shorter(max(affordable, default=SHARES[0])))


def ablation(results: Results, job: str, by: str) -> float:
    """The ratio on the first seed alone."""
    best = results.best(job, "AdamW")
    return results.loss(job, by, [0]) / results.loss(job, "AdamW", [0], **best)


def compact_change(results: Results, job: str, by: str) -> tuple[float, float]:
    """How much compact state changes the loss, and the spread over seeds with full state."""
    options = results.best(job, "AdamW") if by == "coinstep.AdamW" else {}
    full = options if by == "Auto" else options | {"compact": False}
    losses = results.losses(job, by, **full)
    change = results.loss(job, by, **options, compact=True) / mean(losses) - 1
    return change, spread(losses)


COMPACT = ("coinstep.AdamW", "COCOB", "Auto")
PARTS = {
    "auto": [ratio],
    "host": [partial(ratio, by=HOSTED)],
    "steps": [steps_to_match, at_equal_time],
    "muon": [muon],
    "rivals": [partial(ratio, by=by) for by in RIVALS],
    "ablations": [partial(ablation, by=by) for by in ABLATIONS],
    "compact": [partial(compact_change, by=by) for by in COMPACT],
}
