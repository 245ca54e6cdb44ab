"""Runs contenders on jobs, sweeps rates, and keeps every result in a file of JSON lines."""

import dataclasses
import inspect
import json
import math
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from statistics import mean, median

import added_last
import jobs
import set_aside
from contenders import CONTENDERS, Contender, changed

from coinstep.lab import Task, train

SEEDS = (0, 1, 2)


def _jobs_in(module) -> dict[str, Callable[[], Task]]:
    return {
        name: job
        for name, job in vars(module).items()
        if inspect.isfunction(job) and job.__module__ == module.__name__ and name[0] != "_"
    }


DESIGN, SET_ASIDE, ADDED_LAST = map(_jobs_in, (jobs, set_aside, added_last))
JOBS = DESIGN | SET_ASIDE | ADDED_LAST


@lru_cache(maxsize=1)
def task_of(job: str) -> Task:
    return dataclasses.replace(JOBS[job](), validations=1)


def measure(task: Task, contender: Contender, seed: int, share: float = 1, **options) -> dict:
    """One run, of `share` of the task's steps: its held-out loss and processor seconds."""
    steps = max(1, round(share * task.steps))
    models, clock = [], []

    def build_model():
        models.append(task.build())
        return models[-1]

    def build_optimizer(weights):
        optimizer = contender.build(models.pop(), steps, **options)
        optimizer.register_step_post_hook(lambda *_: clock.append(time.process_time()))
        return optimizer

    schedule = contender.schedule and contender.schedule(steps)
    with changed(contender.changes):
        run = train(
            dataclasses.replace(task, model=build_model),
            build_optimizer,
            schedule,
            seed,
            steps=steps,
        )
    # The first step loads kernels, once in a process, so it is charged like the others.
    seconds = (clock[-1] - clock[0]) * len(clock) / max(1, len(clock) - 1)
    return {"loss": float(f"{run.loss:.6g}"), "seconds": round(seconds, 3)}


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
        key = {"job": job, "by": by, "with": options, "seed": seed}
        for row in self.rows:
            if key.items() <= row.items():
                return row
        if not self.train:
            raise NotRun(key)
        row = key | measure(task_of(job), CONTENDERS[by], seed, **options)
        self.rows.append(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        return row

    def losses(self, job: str, by: str, seeds=SEEDS, **options) -> list[float]:
        return [self.run(job, by, seed, **options)["loss"] for seed in seeds]

    def loss(self, job: str, by: str, seeds=SEEDS, **options) -> float:
        return mean(self.losses(job, by, seeds, **options))

    def seconds(self, job: str, by: str, **options) -> float:
        return median(self.run(job, by, seed, **options)["seconds"] for seed in SEEDS)

    def walk(self, job: str, by: str, **options) -> list[dict]:
        """Try rates half a decade apart, on one seed, until the best lies inside the grid."""

        def setting(notch: int) -> dict:
            return {"lr": float(f"{10 ** (notch / 2):.3g}"), **options}

        def loss(notch: int) -> float:
            return self.loss(job, by, [0], **setting(notch))

        # Any start would do. These save runs.
        best = -7 if job.endswith(("_full", "_lora")) else -4
        tried = {best}
        while not {best - 1, best + 1} <= tried:
            tried |= {best - 1, best + 1}
            best = min(sorted(tried), key=loss)
            if math.isinf(loss(best)) and best < -20:
                raise RuntimeError(f"{by} diverges on {job} at every rate")
        return [setting(notch) for notch in sorted(tried)]

    def grid(self, job: str, by: str) -> list[dict]:
        variants = [{"beta2": 0.95}, {"beta2": 0.999}] if by == "AdamW" else [{}]
        return [setting for variant in variants for setting in self.walk(job, by, **variant)]

    def best(self, job: str, by: str) -> dict:
        """The sweep's winner: its leaders on one seed, judged on all."""
        grid = sorted(self.grid(job, by), key=lambda setting: self.loss(job, by, [0], **setting))
        leaders = grid[: 3 if by == "AdamW" else 2]
        return min(leaders, key=lambda setting: self.loss(job, by, **setting))

    def swept(self, job: str, by: str) -> float:
        return self.loss(job, by, **self.best(job, by))
