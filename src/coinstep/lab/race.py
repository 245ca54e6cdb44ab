"""Race optimizers on a task."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

import torch

from .contenders import Contender, line_up
from .digest import Digest
from .errors import LabError, one_line, require_count
from .progress import showing_progress
from .rehearsal import Rehearsal, rehearse
from .report import RESULTS_FILE, Report
from .seeds import FIRST_RUN_SEED
from .standings import rank, stand
from .store import RunStore
from .sweep import Sweep
from .task import Task
from .training import Run, batch_and_steps, train
from .trials import Course, Trial
from .workers import Elsewhere, InProcess, Pool, Processes, find_devices, usual_jobs

DEFAULT_OUT = "coinstep-results"


def compare(
    task: Task,
    contenders: Iterable[Contender | str | type] | None = None,
    *,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = DEFAULT_OUT,
    jobs: int | None = None,
    devices: str | Sequence[str] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Report:
    """Train the task with each contender, and rank them by held-out loss.

    On each seed, all contenders start from the same weights and see the same batches. Those that
    need a learning rate get a sweep. One that diverges or raises is reported, and the rest go on.

    Args:
        task: the model, data and loss.
        contenders: `Contender`s, optimizer classes, or strings such as `"Adam(lr=1e-3)"`. By
            default Auto, Prodigy, COCOB, AdamW, Muon and SGD with momentum.
        seeds: how many times each contender's best setting is run.
        out: the folder for results.json, report.html and curves.png. Runs are saved there as they
            end, and a race takes up those whose task and contender are unchanged. `None` saves
            nothing.
        jobs: how many runs go at once; 1 stays in this process. By default one per GPU, or one
            per core as far as memory allows.
        devices: such as "cpu" or ["cuda:0", "cuda:1"]. By default every CUDA GPU, or the CPU.
        executor: runs the trials instead of local processes, such as Dask's
            `client.get_executor()`.
        progress: show progress on standard error.

    >>> from torch import nn
    >>> x = torch.randn(300, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=50)
    >>> rivals = ["torch.optim.SGD(lr=1e-4, name=slow)", "torch.optim.SGD(lr=0.1, name=fast)"]
    >>> report = compare(task, rivals, out=None, jobs=1, progress=False)
    >>> [(standing.rank, standing.name) for standing in report.standings]
    [(1, 'fast'), (2, 'slow')]
    """
    _check_arguments(task, seeds, jobs, devices, executor)
    entries = line_up(contenders)
    local = find_devices(None if executor else devices)
    folder = None if out is None else Path(out).expanduser()
    if folder and (folder / RESULTS_FILE).exists():
        Report.load(folder)  # Never replace a file that is somebody else's, or a later release's.
    rehearsal = rehearse(task, local[0])
    course = Course(rehearsal.task, entries)
    shapes = [course.size_and_steps(contender) for contender in entries]
    remote = devices if isinstance(devices, str) else None
    kind = torch.device(remote or local[0]).type
    race = _Race(course, rehearsal, seeds, RunStore(folder), kind)

    if race.waiting:
        if executor:
            pool: Pool = Elsewhere(executor, course, race.pack, remote)
        else:
            pool = _local_pool(race, jobs, local)
        with closing(pool), showing_progress(progress) as show:
            race.run(pool, show)

    standings = [
        stand(c, s, *shape) for c, s, shape in zip(entries, race.sweeps, shapes, strict=True)
    ]
    size, steps = batch_and_steps(task)
    report = Report(
        str(task.name),
        steps,
        size,
        seeds,
        rank(standings),
        rehearsal.notes,
        race.trained,
        race.reused,
    )
    if folder:
        report.save(folder)
    return report


class _Race:
    """Feeds the runs that the sweeps ask for to a pool, unless they are already saved."""

    def __init__(
        self, course: Course, rehearsal: Rehearsal, seeds: int, store: RunStore, device_kind: str
    ) -> None:
        self.course, self.rehearsal, self.store = course, rehearsal, store
        self.sweeps = [Sweep(c.rates, c.usual_rate, seeds) for c in course.contenders]
        self.waiting: list[tuple[tuple[bool, int, int], Trial]] = []
        self.trained = self.reused = 0
        self._rounds = [sweep.rounds() for sweep in self.sweeps]
        self._missing = [0] * len(self.sweeps)
        self._keys: dict[Trial, str] = {}
        self._arrival = count()
        # Hashed before any run, since one in this process may change what they refer to.
        self._identities = [self._identify(c, device_kind) for c in course.contenders]
        for index in range(len(self.sweeps)):
            self._advance(index)

    def pack(self) -> bytes:
        digests = [self.rehearsal.identity, *self._identities]
        try:
            return self.course.pack(set().union(*(digest.modules for digest in digests)))
        except Exception as error:
            raise LabError(
                f"the task or a contender can't be sent to other processes ({one_line(error)})"
            ) from error

    def run(self, pool: Pool, show: Callable[[int, int], None]) -> None:
        running: dict[Future[Run], Trial] = {}
        while self.waiting or running:
            known = self.trained + len(running) + len(self.waiting)
            show(self.trained, known + sum(sweep.runs_to_come() for sweep in self.sweeps))
            while self.waiting and len(running) < pool.capacity:
                _, trial = heapq.heappop(self.waiting)
                running[pool.submit(trial)] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                self._record(running.pop(future), _result(future))
        show(self.trained, self.trained)

    def _record(self, trial: Trial, run: Run) -> None:
        self.store.put(self._keys[trial], run)
        self.sweeps[trial.contender].runs[trial.rate, trial.seed] = run
        self.trained += 1
        self._missing[trial.contender] -= 1
        self._advance(trial.contender)

    def _advance(self, index: int) -> None:
        """Queue a contender's next round, once its last is complete."""
        sweep = self.sweeps[index]
        size, steps = self.course.size_and_steps(self.course.contenders[index])
        while (
            not self._missing[index] and (attempts := next(self._rounds[index], None)) is not None
        ):
            for rate, seed in attempts:
                examples = self.rehearsal.examples(size * steps, FIRST_RUN_SEED + seed)
                key = Digest(self._identities[index].hex(), examples, rate, seed).hex()
                if saved := self.store.get(key):
                    sweep.runs[rate, seed] = saved
                    self.reused += 1
                    continue
                trial = Trial(index, rate, seed)
                self._keys[trial] = key
                self._missing[index] += 1
                # Runs that others wait for go first, then long ones: no core idles at the end.
                heapq.heappush(self.waiting, ((seed > 0, -steps, next(self._arrival)), trial))

    def _identify(self, contender: Contender, device_kind: str) -> Digest:
        size, steps = self.course.size_and_steps(contender)
        arguments = sorted(contender.arguments(None, steps).items())
        setting = contender.optimizer, arguments, contender.curve(steps), size, steps
        return Digest(self.rehearsal.identity.hex(), device_kind, train, *setting)


def _check_arguments(task: Any, seeds: int, jobs: int | None, devices: Any, executor: Any) -> None:
    if not isinstance(task, Task):
        raise LabError(f"the task must be a coinstep.Task, not {type(task).__name__}")
    require_count("seeds", seeds)
    if jobs is not None:
        require_count("jobs", jobs)
    if executor is not None and not isinstance(executor, Executor):
        raise LabError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}; "
            "for Dask, pass client.get_executor()"
        )
    if executor is not None and (jobs is not None or not isinstance(devices, str | None)):
        raise LabError("an executor places the runs itself: give no jobs, and one device at most")


def _local_pool(race: _Race, jobs: int | None, devices: list[str]) -> Pool:
    here = InProcess(race.course, devices[0])
    if jobs == 1 or len(race.waiting) + sum(s.runs_to_come() for s in race.sweeps) == 1:
        return here
    try:
        packed = race.pack()
    except LabError as error:
        if jobs is not None:
            raise
        race.rehearsal.notes.append(f"The runs took turns in one process: {error}.")
        return here
    # A worker holds the data twice for a moment: pickled and unpickled.
    jobs = jobs or usual_jobs(devices, race.rehearsal.bytes_per_run + 2 * len(packed))
    return here if jobs == 1 else Processes(packed, jobs, devices)


def _result(future: Future[Run]) -> Run:
    try:
        return future.result()
    except BrokenExecutor:
        return Run(
            status="failed", message="its process died: a crash, or too many jobs for the memory"
        )
    except Exception as error:
        return Run(status="failed", message=f"its worker failed: {one_line(error)}")
