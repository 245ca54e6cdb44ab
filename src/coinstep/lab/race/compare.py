"""Race optimizers on a task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from ..cache.store import RunStore
from ..errors import LabError, one_line, require_count, suggest
from ..report.ranking import Ranking
from ..report.report import RESULTS_FILE, Report
from ..task import Task
from ..task.lightning import is_lightning
from ..task.run import LOSS
from ..task.training import batch_and_steps
from .contenders import Contender, line_up
from .dry_run import dry_run
from .progress import showing_progress
from .scheduling import Race
from .trials import Experiment
from .workers import Elsewhere, InProcess, Pool, Processes, find_devices, usual_jobs

MOST_SEEDS, MOST_JOBS = 100, 1024
DEFAULT_OUT = "coinstep-results"


def compare(
    task: Task | nn.Module,
    contenders: Iterable[Contender | str | type] | None = None,
    *,
    rank_by: str = LOSS,
    checkpoint: Literal["last", "best"] = "last",
    seeds: int | None = None,
    thorough: bool = False,
    out: str | os.PathLike[str] | None = DEFAULT_OUT,
    jobs: int | None = None,
    devices: str | Sequence[str] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Report:
    """Train the task with each contender, and rank them on held-out data.

    On each seed, all contenders start from the same weights and see the same batches. Those that
    need a learning rate get a sweep. One that diverges or raises is reported, and the rest go on.

    Args:
        task: the model, data and loss; or a LightningModule.
        contenders: `Contender`s, optimizer classes, or strings such as `"Adam(lr=1e-3)"`. By
            default Auto, Prodigy, COCOB, AdamW, Muon and SGD with momentum.
        rank_by: "loss", or the name of a metric. It also picks the rates. Add ":max" or ":min"
            for a metric that doesn't say which way is better.
        checkpoint: score each run at its "last" step, or at its "best" validation.
        seeds: how many times each contender's best setting is run. By default the leader runs
            twice, and those who tie for first up to three times.
        thorough: sweep five rates or more, each to its end, and give everyone three seeds.
        out: the folder for results.json, report.html and curves.png. Runs are saved there as they
            end, and a race takes up those whose task and contender are unchanged. `None` saves
            nothing.
        jobs: how many runs go at once; 1 stays in this process. By default one per GPU, or one
            per core as far as memory allows.
        devices: such as "cpu" or ["cuda:0", "cuda:1"]. By default every CUDA GPU, or the CPU.
        executor: runs the trials instead of local processes, such as Dask's
            `client.get_executor()`.
        progress: show progress on standard error.

    >>> x = torch.randn(300, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=50)
    >>> rivals = ["torch.optim.SGD(lr=1e-4, name=slow)", "torch.optim.SGD(lr=0.1, name=fast)"]
    >>> report = compare(task, rivals, out=None, jobs=1, progress=False)
    >>> [(standing.rank, standing.name) for standing in report.standings]
    [(1, 'fast'), (2, 'slow')]
    """
    task = Task(cast(nn.Module, task)) if is_lightning(task) else task
    if not isinstance(task, Task):
        raise LabError(f"the task must be a coinstep.Task, not {type(task).__name__}")
    _check_arguments(seeds, jobs, devices, executor)
    if checkpoint not in ("last", "best"):
        raise LabError(f"checkpoint must be 'last' or 'best', not {checkpoint!r}")
    entries = line_up(contenders)
    local = find_devices(None if executor else devices)
    # Absolute, since the job may change the directory.
    folder = None if out is None else Path(out).expanduser().absolute()
    if folder and (folder / RESULTS_FILE).exists():
        Report.load(folder)  # Never replace a file that is somebody else's, or a later release's.
    tried = dry_run(task, local[0])
    ranking = Ranking(*_score_and_direction(rank_by, tried.scores), checkpoint)
    stated = tried.scores[ranking.score] == ranking.higher_is_better
    directions = {} if stated else {ranking.score: ranking.higher_is_better}
    experiment = Experiment(tried.task, entries, directions)
    store = RunStore(folder and folder / "runs" / f"{tried.identity}.jsonl")
    remote = devices if isinstance(devices, str) else None
    kind = torch.device(remote or local[0]).type
    race = Race(experiment, tried, store, ranking, seeds=seeds, thorough=thorough, device_kind=kind)

    if race.runs_expected():
        if executor:
            pool: Pool = Elsewhere(executor, experiment, partial(_pack, experiment), remote)
        else:
            pool = _local_pool(race, jobs, local)
        with closing(pool), showing_progress(progress) as show:
            race.run(pool, show)

    standings, (size, steps) = race.standings(), batch_and_steps(task)
    most = max(len(standing.runs) for standing in standings)
    counts = race.trained, race.reused
    report = Report(str(task.name), steps, size, most, standings, tried.notes, *counts, ranking)
    if folder:
        report.save(folder)
    return report


def _score_and_direction(rank_by: Any, scores: Mapping[str, bool | None]) -> tuple[str, bool]:
    name, _, suffix = (text := str(rank_by)).rpartition(":")
    if text in scores or suffix not in ("max", "min"):
        name, suffix = text, ""
    if name not in scores:
        raise LabError(f"the task has no metric {name!r} to rank by{suggest(name, scores)}")
    higher_is_better = suffix == "max" if suffix else scores[name]
    if higher_is_better is None:
        raise LabError(
            f"say which way {name!r} is better: rank by {name + ':max'!r} or {name + ':min'!r}, or "
            "make it a coinstep.Metric(..., higher_is_better=...)"
        )
    return name, higher_is_better


def _pack(experiment: Experiment) -> bytes:
    try:
        return experiment.pack()
    except Exception as error:
        raise LabError(
            f"the task or a contender can't be sent to other processes ({one_line(error)})"
        ) from error


def _check_arguments(seeds: Any, jobs: Any, devices: Any, executor: Any) -> None:
    for name, value, most in ("seeds", seeds, MOST_SEEDS), ("jobs", jobs, MOST_JOBS):
        if value is not None:
            require_count(name, value, most)
    if executor is not None and not isinstance(executor, Executor):
        raise LabError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}; "
            "for Dask, pass client.get_executor()"
        )
    if executor is not None and (jobs is not None or not isinstance(devices, str | None)):
        raise LabError("an executor places the runs itself: give no jobs, and one device at most")


def _local_pool(race: Race, jobs: int | None, devices: list[str]) -> Pool:
    here = InProcess(race.experiment, devices[0])
    if jobs == 1 or (jobs is None and race.runs_expected() == 1):
        return here
    try:
        packed = _pack(race.experiment)
    except LabError as error:
        if jobs is not None:
            raise
        race.dry_run.notes.append(f"The runs took turns in one process: {error}.")
        return here
    # A worker holds the data twice for a moment: pickled and unpickled.
    jobs = jobs or usual_jobs(devices, race.dry_run.bytes_per_run + 2 * len(packed))
    return here if jobs == 1 else Processes(packed, jobs, devices)
