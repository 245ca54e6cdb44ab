"""What is reported of each job. Each function takes the results and the job's name.

A score that does not apply to a job is None.
"""

from functools import partial

from contenders import (
    ABLATIONS,
    ACCUMULATING,
    BASELINES,
    DEFAULT_ADAM,
    HOSTED,
    LOW_START,
    OPEN_ENDED,
    RIVALS,
)
from runs import JOBS, Results

FIRST = [0]
"""The side studies use the first seed alone, except that of a low start."""
LONG_RUN, SLOW_STEP = 500, 0.005
"""From these steps a low start is tried, and from these seconds a step, a race at equal time."""
TIMED, TURNS = {"share": 0.25, "timed": True}, 3


def _is_cheap(job: str) -> bool:
    """Side studies leave out the jobs whose runs take over a few seconds."""
    return JOBS[job].kind not in ("ladder", "RL", "fine-tune") and job != "minilm_unfrozen"


def _share(share: float) -> dict:
    return {"share": share} if share < 1 else {}


def ratio(results: Results, job: str, by: str = "Auto", **options) -> float:
    """Mean held-out loss over that of swept AdamW."""
    return results.loss(job, by, **options) / results.swept(job, "AdamW")


def muon(results: Results, job: str) -> float:
    return ratio(results, job, "Muon", **results.best(job, "Muon"))


def default_adam(results: Results, job: str) -> float | None:
    rate = JOBS[job].default_rate
    return rate and ratio(results, job, DEFAULT_ADAM, lr=rate)


def half_steps(results: Results, job: str) -> float | None:
    return ratio(results, job, share=0.5) if JOBS[job].deep else None


def over_auto(results: Results, job: str, by: str, share: float = 1, **options) -> float | None:
    """A contender's loss over Auto's, at equal steps."""
    if not _is_cheap(job):
        return None
    loss = results.loss(job, by, FIRST, **_share(share), **options)
    return loss / results.loss(job, "Auto", FIRST, **_share(share))


def low_start(results: Results, job: str) -> float | None:
    if not _is_cheap(job) or results.run(job, "Auto", 0).steps[-1] < LONG_RUN:
        return None
    return results.loss(job, LOW_START) / results.loss(job, "Auto")


def rival(results: Results, job: str, by: str) -> float | None:
    if not _is_cheap(job):
        return None
    best = results.best(job, "AdamW")
    return results.loss(job, by, FIRST) / results.loss(job, "AdamW", FIRST, **best)


def step_times(results: Results, job: str) -> tuple[float, float]:
    """The seconds of a step of training with fused AdamW, and with Auto.

    A shared machine's speed moves by a factor of two. So they take turns, and each keeps its best.
    """

    def step_time(by: str, seed: int, **options) -> float:
        run = results.run(job, by, seed, **options, **TIMED)
        return run.seconds / run.steps[-1]

    best = results.best(job, "AdamW")
    turns = [(step_time("AdamW", seed, **best), step_time("Auto", seed)) for seed in range(TURNS)]
    return tuple(map(min, zip(*turns, strict=True)))


def cost(results: Results, job: str) -> float:
    """The time of a step of training with Auto, over that with fused AdamW."""
    usual, ours = step_times(results, job)
    return ours / usual


def at_equal_time(results: Results, job: str) -> float | None:
    """The ratio of a run that is cut so as to take no longer than AdamW's."""
    if step_times(results, job)[0] < SLOW_STEP:
        return None
    return ratio(results, job, **_share(int(20 / cost(results, job)) / 20))


def ablation(results: Results, job: str, part: str) -> float | None:
    """The loss without a part over the loss with it."""
    if job not in ABLATIONS[part]:
        return None
    seeds = None if _is_cheap(job) else FIRST
    whole = BASELINES.get(part, "Auto")
    return results.loss(job, f"without {part}", seeds) / results.loss(job, whole, seeds)


def compact(results: Results, job: str, by: str) -> float | None:
    """The loss with compact state over that with full state."""
    if not _is_cheap(job):
        return None
    options = results.best(job, "AdamW") if by == "coinstep.AdamW" else {}
    full = results.loss(job, by, FIRST, **options)
    return results.loss(job, by, FIRST, **options, compact=True) / full


SIDE_STUDIES = {
    "a start 10 times too low": low_start,
    "under a host's warm-up and cosine at `lr=3e-4`": partial(over_auto, by=HOSTED),
    "one step for each two batches": partial(over_auto, by=ACCUMULATING),
    **{
        f"no length, `averaged()` at {name}": partial(over_auto, by=OPEN_ENDED, share=share)
        for name, share in (("a quarter", 0.25), ("a half", 0.5), ("the end", 1))
    },
}
COMPACT = ("Auto", "coinstep.AdamW", "COCOB")
PARTS = {
    "auto": [ratio, default_adam],
    "half": [half_steps],
    "muon": [muon],
    "side": list(SIDE_STUDIES.values()),
    "time": [cost],
    "equal-time": [at_equal_time],
    "rivals": [partial(rival, by=by) for by in RIVALS],
    "ablations": [partial(ablation, part=part) for part in ABLATIONS],
    "compact": [partial(compact, by=by) for by in COMPACT],
}
