"""Decide which runs a contender needs, from the results of those before."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ..report.ranking import Ranking
from ..task import Run
from .pruning import Incumbent

Attempt = tuple[float | None, int]
"""A rate and a seed."""

LONGEST_REACH = 10
"""In half decades to each side of the first rate."""
FLAT = 0.01
MOST_FINALISTS = 3


def half_decade(notch: int) -> float:
    return float(f"{3 if notch % 2 else 1}e{notch // 2}")


@dataclass
class Sweep:
    """One contender's runs. Rates are tried on seed 0, and the best is then run on the others.

    With no `rates`, it walks a grid from `start` until the best rate lies between two worse ones.
    """

    rates: list[float | None]
    start: float
    seeds: int = 1
    ranking: Ranking = field(default_factory=Ranking)
    reach: int = 0
    """How many rates to each side of `start` the first round has. With 0, they go one by one."""
    grid: Callable[[int], float] = half_decade
    runs: dict[Attempt, Run] = field(default_factory=dict)

    def wanted(self) -> list[Attempt]:
        """The attempts that can run now. Ask again once all are in `runs`."""
        if len(self.rates) == 1:
            attempts = [(self.rates[0], seed) for seed in range(self.seeds)]
        else:
            self._recall_stopped()
            attempts = [(rate, 0) for rate in self.rates or self._walk()]
            if self.runs.keys() >= set(attempts) and self._is_sound(self.chosen):
                attempts = [(self.chosen, seed) for seed in range(self.seeds)]
        return [attempt for attempt in attempts if attempt not in self.runs]

    @property
    def chosen(self) -> float | None:
        """The best rate often lies at the edge of stability, where another seed falls over."""
        ranked = self._ranked()
        return next(filter(self._is_sound, ranked[:MOST_FINALISTS]), ranked[0])

    def incumbent(self, attempt: Attempt) -> Incumbent | None:
        """The run that this attempt must keep up with, if it may be stopped early."""
        rate, seed = attempt
        if seed or self.rates or self.reach or not self.runs:
            return None
        best = self._ranked()[0]
        run = self.runs[best, 0]
        usable = self._is_sound(best) and self.ranking.cost(run) < math.inf and _learned(run)
        if rate is None or best is None or not usable:
            return None
        return Incumbent(run, self.ranking, has_higher_rate=best > rate)

    def tried(self) -> dict[float | None, Run]:
        """Seed 0's run at each rate, from the lowest rate up."""
        first = {rate: run for (rate, seed), run in self.runs.items() if seed == 0}
        return dict(sorted(first.items(), key=lambda item: item[0] or 0))

    def finalists(self) -> list[Run]:
        """The chosen rate's run on each seed."""
        attempts = ((self.chosen, seed) for seed in range(self.seeds))
        return [self.runs[attempt] for attempt in attempts if attempt in self.runs]

    def _ranked(self) -> list[float | None]:
        """A metric such as accuracy has exact ties, which the loss breaks."""
        tried = self.tried()
        return sorted(tried, key=lambda rate: (self.ranking.cost(tried[rate]), tried[rate].loss))

    def _is_sound(self, rate: float | None) -> bool:
        return all(run.status == "finished" for (at, _), run in self.runs.items() if at == rate)

    def _recall_stopped(self) -> None:
        """If the best rate falls over on another seed, the one below it is needed in full."""
        if self.runs and not self._is_sound(best := self._ranked()[0]):
            for rate, run in self.tried().items():
                if run.status == "stopped" and (rate or 0) < (best or 0):
                    del self.runs[rate, 0]

    def _walk(self) -> list[float]:
        centre, tried = round(2 * math.log10(self.start)), self.tried()
        notches = range(centre - LONGEST_REACH, centre + LONGEST_REACH + 1)
        done = [notch for notch in notches if self.grid(notch) in tried]
        if not done:
            return [self.grid(centre + away) for away in range(-self.reach, self.reach + 1)]
        runs, best = list(tried.values()), self._ranked()[0]
        if all(run.status == "failed" for run in runs):
            return []
        # Rates far too low all leave the loss where it began, and any of them may be "best".
        losses = [run.loss for run in runs]
        flat = len(runs) > 1 and max(losses) - min(losses) < FLAT * abs(min(losses))
        flat = flat and not any(map(_learned, runs))
        higher = flat or (best == self.grid(done[-1]) and tried[best].status == "finished")
        lower = flat or best == self.grid(done[0])
        wanted = [done[-1] + 1] * higher + [done[0] - 1] * lower
        rates = [self.grid(notch) for notch in wanted if notch in notches]
        return rates if self.reach or flat else rates[:1]


def _learned(run: Run) -> bool:
    """Whether the loss has moved since the start, unless nothing shows that it has not."""
    losses = run.validation_losses if run.validation_losses[1:] else run.train_losses
    return len(losses) == 1 or bool(losses and max(losses) - min(losses) > FLAT * abs(min(losses)))
