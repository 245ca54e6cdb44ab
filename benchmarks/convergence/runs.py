"""Runs contenders on jobs, with the sweep and the store of `coinstep.compare`."""

import math
import time
from pathlib import Path
from statistics import mean

import jobs  # noqa: F401  (importing it fills JOBS)
from contenders import CONTENDERS, Contender
from job import JOBS, Job

from coinstep.lab import Run
from coinstep.lab.cache.store import RunStore
from coinstep.lab.race.sweep import Sweep


def measure(
    job: Job, contender: Contender, seed: int, share: float = 1, timed: bool = False, **options
) -> Run:
    """One run, of `share` of the job's steps: its held-out loss and processor seconds.

    `timed` only marks the runs that were made with nothing else running.
    """
    if job.epochs and contender.takes_epochs:
        options["epochs"] = job.epochs * share
    steps, clock = max(1, round(share * job.steps)), []

    def optimize(model):
        optimizer = contender.optimizer(model, steps, **options)
        optimizer.register_step_post_hook(lambda *_: clock.append(time.process_time()))
        return optimizer

    loss = job.train(optimize, steps, seed)
    # The first step loads kernels, once in a process, so it is charged like the others.
    seconds = (clock[-1] - clock[0]) * len(clock) / max(1, len(clock) - 1)
    status = "finished" if math.isfinite(loss) else "diverged"
    curves = {"steps": [steps], "times": [round(seconds, 3)], "train_losses": [math.nan]}
    return Run(float(f"{loss:.6g}"), status=status, **curves)


class NotRun(LookupError):
    """A run is not in the file, and training is off."""


class Results:
    """Finished runs. Asking for one that is not in the file runs it and appends it."""

    def __init__(self, path: Path, *, train: bool = True) -> None:
        self.store, self.train = RunStore(path), train

    def forget(self, names: list[str]) -> None:
        """Drop the runs of these jobs and contenders. Auto's timings take AdamW's with them."""
        self.store.discard(lambda key: key["job"] in names or key["by"] in names)
        self.store.discard(lambda key: "Auto" in names and "timed" in key["with"])

    def run(self, job: str, by: str, seed: int, **options) -> Run:
        key = {"job": job, "by": by, "with": options, "seed": seed}
        if (run := self.store.get(key)) is None:
            if not self.train:
                raise NotRun(key)
            self.store.put(key, run := measure(JOBS[job], CONTENDERS[by], seed, **options))
        return run

    def losses(self, job: str, by: str, seeds=None, **options) -> list[float]:
        return [self.run(job, by, seed, **options).loss for seed in seeds or JOBS[job].seeds]

    def loss(self, job: str, by: str, seeds=None, **options) -> float:
        return mean(self.losses(job, by, seeds, **options))

    def walk(self, job: str, by: str, start: float, **recipe) -> list[dict]:
        """Try rates half a decade apart, on one seed, until the best lies inside the grid."""
        sweep = Sweep([], start, reach=1, grid=lambda notch: float(f"{10 ** (notch / 2):.3g}"))
        while attempts := sweep.wanted():
            sweep.runs |= {(lr, s): self.run(job, by, s, lr=lr, **recipe) for lr, s in attempts}
        return [{"lr": lr, **recipe} for lr in sweep.tried()]

    def grid(self, job: str, by: str) -> list[dict]:
        """AdamW walks with each of the job's recipes, and Muon with the winner's."""
        if by == "AdamW":
            walks = [self.walk(job, by, JOBS[job].rate, **each) for each in JOBS[job].recipes]
            return [setting for walk in walks for setting in walk]
        winner = self.best(job, "AdamW")
        recipe = {name: winner[name] for name in ("beta1", "weight_decay") if name in winner}
        return self.walk(job, by, winner["lr"], **recipe)

    def best(self, job: str, by: str) -> dict:
        """The sweep's winner: its leaders on one seed, judged on all."""
        grid = sorted(self.grid(job, by), key=lambda setting: self.loss(job, by, [0], **setting))
        leaders = grid[: 3 if by == "AdamW" and len(JOBS[job].recipes) > 1 else 2]
        return min(leaders, key=lambda setting: self.loss(job, by, **setting))

    def swept(self, job: str, by: str) -> float:
        return self.loss(job, by, **self.best(job, by))
