"""Decide which runs a contender needs, from the results of those before."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field

from .training import Run

Attempt = tuple[float | None, int]
"""A rate and a seed."""

FIRST_REACH = 2
LONGEST_REACH = 10
"""In half decades to each side of the usual rate."""
FLAT = 0.01
MOST_FINALISTS = 3


@dataclass
class Sweep:
    """One contender's runs.

    Rates are tried on seed 0 and judged by held-out loss. The best is then run on the other seeds.
    """

    rates: list[float | None]
    usual_rate: float
    seeds: int
    runs: dict[Attempt, Run] = field(default_factory=dict)
    chosen: float | None = None
    choosing: bool = False

    def rounds(self) -> Generator[list[Attempt], None, None]:
        """Yield attempts that can run at once. Each must be in `runs` before the next is asked."""
        if len(self.rates) == 1:
            self.chosen = self.rates[0]
            yield [(self.chosen, seed) for seed in range(self.seeds)]
            return
        self.choosing = True
        if self.rates:
            yield [(rate, 0) for rate in self.rates]
        else:
            yield from self._search()
        self.choosing = False
        tried = self.tried()
        ranked = sorted(tried, key=lambda rate: (tried[rate].loss, rate))
        self.chosen = ranked[0]
        # The best rate often lies at the edge of stability, where another seed falls over.
        for rate in ranked[:MOST_FINALISTS]:
            if tried[rate].status != "finished":
                return
            yield [(rate, seed) for seed in range(1, self.seeds)]
            if all(self.runs[rate, seed].status == "finished" for seed in range(self.seeds)):
                self.chosen = rate
                return

    def runs_to_come(self) -> int:
        """How many runs are expected after the present round."""
        return self.seeds - 1 if self.choosing else 0

    def tried(self) -> dict[float | None, Run]:
        """Seed 0's run at each rate, from the lowest rate up."""
        first = {rate: run for (rate, seed), run in self.runs.items() if seed == 0}
        return dict(sorted(first.items(), key=lambda item: item[0] or 0))

    def finalists(self) -> list[Run]:
        """The chosen rate's run on each seed."""
        attempts = ((self.chosen, seed) for seed in range(self.seeds))
        return [self.runs[attempt] for attempt in attempts if attempt in self.runs]

    def _search(self) -> Generator[list[Attempt], None, None]:
        """Widen a grid of half decades until the best rate lies inside it."""
        centre = round(2 * math.log10(self.usual_rate))
        low, high = centre - FIRST_REACH, centre + FIRST_REACH
        wanted = list(range(low, high + 1))
        while wanted := [index for index in wanted if abs(index - centre) <= LONGEST_REACH]:
            yield [(_half_decade(index), 0) for index in wanted]
            low, high = min(low, *wanted), max(high, *wanted)
            runs = self.tried().values()
            if all(run.status == "failed" for run in runs):
                return
            losses = [run.loss for run in runs]
            best = min(losses)
            # Rates far too low all leave the loss where it began, and any of them may be "best".
            flat = max(losses) - best < FLAT * abs(best)
            wanted = [low - 1] * (flat or losses[0] == best)
            wanted += [high + 1] * (flat or losses[-1] == best < math.inf)


def _half_decade(index: int) -> float:
    return float(f"{3 if index % 2 else 1}e{index // 2}")
