"""Runs contenders on jobs, sweeps rates, and keeps every result in a file of JSON lines."""

import json
import math
import time
from pathlib import Path
from statistics import mean

import jobs  # noqa: F401  (importing it fills JOBS)
from contenders import CONTENDERS, Contender
from job import JOBS, Job


def measure(
    job: Job, contender: Contender, seed: int, share: float = 1, timed: bool = False, **options
) -> dict:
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
    return {"loss": float(f"{loss:.6g}"), "seconds": round(seconds, 3), "steps": steps}


class NotRun(LookupError):
    """A run is not in the file, and training is off."""


class Results:
    """Finished runs. Asking for one that is not in the file runs it and appends it."""

    def __init__(self, path: Path, *, train: bool = True) -> None:
        self.path, self.train = path, train
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        self.rows = [json.loads(line) for line in lines]

    def forget(self, names: list[str]) -> None:
        """Drop the runs of these jobs and contenders."""
        self.rows = [row for row in self.rows if not {row["job"], row["by"]} & set(names)]
        self.path.write_text("".join(json.dumps(row) + "\n" for row in self.rows), encoding="utf-8")

    def run(self, job: str, by: str, seed: int, **options) -> dict:
        for row in self.rows:
            if (row["job"], row["by"], row["seed"], row["with"]) == (job, by, seed, options):
                return row
        key = {"job": job, "by": by, "with": options, "seed": seed}
        if not self.train:
            raise NotRun(key)
        row = key | measure(JOBS[job], CONTENDERS[by], seed, **options)
        self.rows.append(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        return row

    def losses(self, job: str, by: str, seeds=None, **options) -> list[float]:
        return [self.run(job, by, seed, **options)["loss"] for seed in seeds or JOBS[job].seeds]

    def loss(self, job: str, by: str, seeds=None, **options) -> float:
        return mean(self.losses(job, by, seeds, **options))

    def walk(self, job: str, by: str, start: float, **recipe) -> list[dict]:
        """Try rates half a decade apart, on one seed, until the best lies inside the grid."""

        def setting(notch: int) -> dict:
            return {"lr": float(f"{10 ** (notch / 2):.3g}"), **recipe}

        def loss(notch: int) -> float:
            return self.loss(job, by, [0], **setting(notch))

        best = round(2 * math.log10(start))
        tried = {best}
        while not {best - 1, best + 1} <= tried:
            tried |= {best - 1, best + 1}
            best = min(sorted(tried), key=loss)
            if math.isinf(loss(best)) and best < -20:
                raise RuntimeError(f"{by} diverges on {job} at every rate")
        return [setting(notch) for notch in sorted(tried)]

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
