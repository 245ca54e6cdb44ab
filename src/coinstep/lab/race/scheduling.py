"""Feeds the runs that the sweeps ask for to a pool, unless they are already saved."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import count
from typing import Any

from ..cache.fingerprint import data_fingerprint, fingerprint
from ..cache.store import RunStore
from ..errors import one_line
from ..report.ranking import Ranking
from ..report.standings import Standing, mean_and_spread, rank
from ..task import Run
from ..task.seeds import FIRST_RUN_SEED
from .contenders import Contender
from .dry_run import DryRun
from .sweep import Sweep
from .trials import Experiment, Outcome, Trial
from .workers import Pool

USUAL_SEEDS = 3
"""Unless the user names a number."""
THOROUGH_REACH = 2


class Race:
    def __init__(
        self,
        experiment: Experiment,
        dry_run: DryRun,
        store: RunStore,
        ranking: Ranking,
        *,
        seeds: int | None,
        thorough: bool,
        device_kind: str,
    ) -> None:
        self.experiment, self.dry_run, self.store = experiment, dry_run, store
        self.ranking, self.trained, self.reused = ranking, 0, 0
        seeds = seeds or (USUAL_SEEDS if thorough else None)
        self._most_seeds = seeds or USUAL_SEEDS
        reach = THOROUGH_REACH if thorough else 0
        self.sweeps = [
            Sweep(c.rates, c.first_rate(dry_run.adams_rate), seeds or 1, ranking, reach)
            for c in experiment.contenders
        ]
        self._waiting: list[tuple[tuple[bool, int, int], Trial]] = []
        self._missing = [0] * len(self.sweeps)
        self._arrival = count()
        # Hashed before any run, since one in this process may change what they refer to.
        self._identities = [self._identify(c, device_kind) for c in experiment.contenders]
        self._advance()

    def runs_expected(self) -> int:
        """About how many runs are still to end."""
        rates = (len(s.rates) or max(3, 2 * s.reach + 1) for s in self.sweeps)
        planned = (n + s.seeds - 1 - len(s.runs) for n, s in zip(rates, self.sweeps, strict=True))
        pairs = zip(planned, self._missing, strict=True)
        return sum(max(planned, missing) for planned, missing in pairs if missing)

    def run(self, pool: Pool, show: Callable[[int, int], None]) -> None:
        running: dict[Future[Outcome], Trial] = {}
        while self._waiting or running:
            show(self.trained, self.trained + self.runs_expected())
            while self._waiting and len(running) < pool.capacity:
                _, trial = heapq.heappop(self._waiting)
                running[pool.submit(trial)] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                self._record(running.pop(future), *_outcome(future))
        show(self.trained, self.trained)

    def standings(self) -> list[Standing]:
        pairs = zip(self.experiment.contenders, self.sweeps, strict=True)
        return rank([self._standing(*pair) for pair in pairs], self.ranking)

    def _record(self, trial: Trial, run: Run, evidence: dict[str, str]) -> None:
        key = self._key(trial, stopped=run.status == "stopped")
        self.store.put(key, run, evidence | self.dry_run.evidence)
        self.sweeps[trial.contender].runs[trial.rate, trial.seed] = run
        self.trained += 1
        self._missing[trial.contender] -= 1
        self._advance()

    def _advance(self) -> None:
        """Queue each contender's next round, once its last is complete."""
        while True:
            for index, sweep in enumerate(self.sweeps):
                while not self._missing[index] and (attempts := sweep.wanted()):
                    for trial in [Trial(index, *each, sweep.incumbent(each)) for each in attempts]:
                        self._take_up(trial)
            if any(self._missing) or not self._add_seeds():
                return

    def _add_seeds(self) -> bool:
        """Give one more seed to those who tie for first. A lone leader gets a second.

        That second shows how much is chance. Returns whether anyone got one.
        """
        first = {standing.name for standing in self.standings() if standing.rank == 1}
        pairs = zip(self.experiment.contenders, self.sweeps, strict=True)
        leaders = [sweep for contender, sweep in pairs if contender.name in first]
        fewest = min((sweep.seeds for sweep in leaders), default=self._most_seeds)
        if fewest >= (self._most_seeds if leaders[1:] else min(self._most_seeds, 2)):
            return False
        for sweep in leaders:
            sweep.seeds += sweep.seeds == fewest
        return True

    def _take_up(self, trial: Trial) -> None:
        saved = self.store.get(self._key(trial, stopped=False))
        if saved is None and trial.incumbent:
            saved = self.store.get(self._key(trial, stopped=True))
        if saved:
            self.sweeps[trial.contender].runs[trial.rate, trial.seed] = saved
            self.reused += 1
            return
        self._missing[trial.contender] += 1
        _, steps = self.experiment.size_and_steps(self.experiment.contenders[trial.contender])
        # Runs that others wait for go first, then long ones: no core idles at the end.
        heapq.heappush(self._waiting, ((trial.seed > 0, -steps, next(self._arrival)), trial))

    def _key(self, trial: Trial, *, stopped: bool) -> dict[str, Any]:
        size, steps = self.experiment.size_and_steps(self.experiment.contenders[trial.contender])
        key = {"contender": self._identities[trial.contender], "lr": trial.rate, "seed": trial.seed}
        key["examples"] = self.dry_run.examples(size * steps, FIRST_RUN_SEED + trial.seed)
        if stopped and trial.incumbent:
            key["stopped by"] = data_fingerprint(trial.incumbent.describe())
        return key

    def _identify(self, contender: Contender, device_kind: str) -> str:
        size, steps = self.experiment.size_and_steps(contender)
        arguments = sorted(contender.arguments(None, steps).items())
        setting = contender.optimizer, arguments, contender.curve(steps), size, steps
        return fingerprint(device_kind, self.experiment.higher_is_better, *setting)

    def _standing(self, contender: Contender, sweep: Sweep) -> Standing:
        runs, tried = sweep.finalists(), sweep.tried()
        worst = max(runs, key=lambda run: (run.status != "finished", bool(run.message)))
        finished = worst.status == "finished"
        # Unlike a rate that diverged, one that failed might have been the best.
        gaps = [f"lr={lr} failed: {r.message}" for lr, r in tried.items() if r.status == "failed"]
        names = worst.metrics if finished else {}
        scores = {
            rate or 0.0: self.ranking.value(run) if self.ranking.cost(run) < math.inf else math.inf
            for rate, run in tried.items()
        }
        size, steps = self.experiment.size_and_steps(contender)
        return Standing(
            contender.name,
            worst.status,
            gaps[0] if finished and gaps else worst.message,
            *mean_and_spread(run.loss for run in runs),
            metrics={name: mean_and_spread(run.last(name) for run in runs)[0] for name in names},
            lr=sweep.chosen,
            sweep=list(scores.items()) if len(tried) > 1 else [],
            cost_runs=len(tried),
            cost_seconds=sum(run.seconds for run in tried.values()),
            batch_size=size,
            steps=steps,
            code=contender.code(sweep.chosen, steps),
            runs=runs,
            stopped=[rate or 0.0 for rate, run in tried.items() if run.status == "stopped"],
        )


def _outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except BrokenExecutor:
        message = "its process died: a crash, or too many jobs for the memory"
    except Exception as error:
        message = f"its worker failed: {one_line(error)}"
    return Run(status="failed", message=message), {}
