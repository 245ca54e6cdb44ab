"""The outcome of a race, as data and as words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..errors import printable
from ..task.run import LOSS
from .diagnosis import WORSE, diagnose
from .ranking import Ranking
from .standings import Standing


@dataclass(repr=False)
class Results:
    task: str
    steps: int
    batch_size: int
    seeds: int
    """The most that any contender ran on."""
    standings: list[Standing]
    """From the best down."""
    warnings: list[str]
    runs_trained: int
    runs_reused: int
    ranking: Ranking = field(default_factory=Ranking)

    @property
    def winners(self) -> list[Standing]:
        """Those ranked first: several in a tie, none if nothing finished."""
        return [standing for standing in self.standings if standing.rank == 1]

    def summary(self) -> str:
        length, ranking = _length(self.steps, self.batch_size), self.ranking
        judged = f"by the {ranking.checkpoint} checkpoint's {ranking.label}"
        return printable(f"{self.task}: {length}, ranked {judged}")

    def verdict(self) -> str:
        names = [standing.name for standing in self.winners]
        if len(names) > 1:
            return f"A tie for first place: {_listed(names)}."
        return f"{names[0]} wins." if names else "No contender finished."

    def advice(self) -> str:
        """What to do about overfitting, if that matters more than the ranks do."""
        if not self.winners:
            return ""
        best, last = (replace(self.ranking, checkpoint=each) for each in ("best", "last"))
        finished = [standing for standing in self.standings if standing.rank]
        leader = min(finished, key=lambda standing: best.sign * standing.score(best)[0])
        reached, ends = leader.score(best)[0], self.winners[0].score(last)[0]
        step = leader.best_step(best.score)
        # A score near 1 that should rise, such as accuracy, has only its errors left to lose.
        room = 1 - reached if best.higher_is_better and 0 <= reached < 1 else abs(reached)
        if best.sign * (ends - reached) <= WORSE * room or step == leader.steps:
            return ""
        found = f"{leader.name} has a {best.label} of {reached:#.4g} at step {step:,}"
        if self.ranking.checkpoint == "best":
            return printable(f"Keep the best checkpoint: {found}, and ends at {ends:#.4g}.")
        return printable(
            f"Stopping early does better than any of these runs' ends: {found}. To rank and to "
            "sweep by that, use --checkpoint best."
        )

    def cells(self) -> list[list[str]]:
        """The table as text, headings first."""
        score = self.ranking.score
        known = dict.fromkeys([LOSS, *(name for s in self.standings for name in s.metrics)])
        others = [Ranking(name) for name in known if name != score]
        headings = [self.ranking.label, "at its best (step)", *(other.score for other in others)]
        rows = [["rank", "contender", *map(printable, headings), "lr", "seeds", "cost"]]
        for s in self.standings:
            last, best = (_figure(s, Ranking(score, checkpoint=c), 4) for c in ("last", "best"))
            flag = diagnose(s)
            scores = [
                f"{last}, {flag[0].removeprefix('is ')}" if flag else last,
                f"{best} ({s.best_step(score):,})",
                *(_figure(s, other, 3) for other in others),
            ]
            lost = "no score" if s.status == "finished" else s.status
            rows.append(
                [
                    f"{s.rank}{' tie' * s.tied}" if s.rank else "-",
                    s.name,
                    *(scores if s.rank else [lost, *[""] * (len(scores) - 1)]),
                    "-" if s.lr is None or not s.rank else f"{s.lr:g}",
                    str(len(s.runs)),
                    f"{_counted(s.cost_runs, 'run')}, {_duration(s.cost_seconds)}",
                ]
            )
        return rows

    def notes(self) -> Iterator[str]:
        yield from self.warnings
        for s in self.standings:
            if s.message:
                yield f"{s.name}{'' if s.status == 'finished' else ' ' + s.status}: {s.message}"
            if flag := diagnose(s):
                yield f"{s.name} {flag[0]}: {flag[1]}."
            if s.rank and s.sweep and s.lr in (s.sweep[0][0], s.sweep[-1][0]):
                yield f"{s.name}: its best rate is at the edge of those tried."
        for shape in sorted({(s.steps, s.batch_size) for s in self.standings}):
            if shape != (self.steps, self.batch_size):
                names = [s.name for s in self.standings if (s.steps, s.batch_size) == shape]
                yield f"{_listed(names)} took {_length(*shape)}."
        if self.seeds == 1:
            yield "One seed can't show how much of a difference is chance."
        if self.runs_reused:
            total = self.runs_reused + self.runs_trained
            yield f"{self.runs_reused} of {total} runs were already saved, and were not repeated."


def _figure(standing: Standing, ranking: Ranking, digits: int) -> str:
    mean, spread = standing.score(ranking)
    return f"{mean:#.{digits}g}" + ("" if math.isnan(spread) else f" ± {spread:.2g}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _length(steps: int, batch_size: int) -> str:
    return f"{_counted(steps, 'step')} of {_counted(batch_size, 'example')}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
