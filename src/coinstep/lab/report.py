"""The outcome of a race, as a table, as JSON and as a page."""

from __future__ import annotations

import html
import io
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from .errors import printable
from .files import write_atomically
from .standings import Standing
from .store import number, read_json, run_from, write_json

RESULTS_FILE = "results.json"
PAGE_FILE = "report.html"
PICTURE_FILE = "curves.png"


@dataclass(repr=False)
class Report:
    """What `compare` returns. Print it for the table; a notebook shows it as the whole page."""

    task: str
    steps: int
    batch_size: int
    seeds: int
    standings: list[Standing]
    """From the lowest held-out loss up."""
    warnings: list[str]
    runs_trained: int
    runs_reused: int

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Open a results.json, or the folder that holds one."""
        path = Path(path)
        return read_json(path / RESULTS_FILE if path.is_dir() else path, "report", _report_from)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.json, report.html and curves.png."""
        from .charts import picture

        write_json(Path(folder, RESULTS_FILE), "report", asdict(self))
        write_atomically(Path(folder, PAGE_FILE), self.html())
        write_atomically(Path(folder, PICTURE_FILE), picture(self))

    @property
    def winners(self) -> list[Standing]:
        """Those ranked first: several in a tie, none if nothing finished."""
        return [standing for standing in self.standings if standing.rank == 1]

    def html(self) -> str:
        """One page that needs no other file and no network."""
        from .page import render

        return render(self)

    def summary(self) -> str:
        length = _length(self.steps, self.batch_size)
        return f"{printable(self.task)}: {length}, {_counted(self.seeds, 'seed')}"

    def verdict(self) -> str:
        names = [standing.name for standing in self.winners]
        if len(names) > 1:
            return f"A tie for first place: {_listed(names)}."
        return f"{names[0]} wins." if names else "No contender finished."

    def cells(self) -> list[list[str]]:
        """The table as text, headings first."""
        metrics = list(self.standings[0].metrics)
        rows = [["rank", "contender", "held-out loss", *map(printable, metrics), "lr", "cost"]]
        for s in self.standings:
            spread = "" if math.isnan(s.spread) else f" ± {s.spread:.2g}"
            rows.append(
                [
                    f"{s.rank}{' tie' * s.tied}" if s.rank else "-",
                    s.name,
                    f"{s.loss:#.4g}{spread}" if s.rank else s.status,
                    *(f"{s.metrics[name]:#.3g}" if s.rank else "" for name in metrics),
                    "-" if s.lr is None or not s.rank else f"{s.lr:g}",
                    f"{_counted(s.cost_runs, 'run')}, {_duration(s.cost_seconds)}",
                ]
            )
        return rows

    def notes(self) -> Iterator[str]:
        yield from self.warnings
        for s in self.standings:
            if s.message:
                yield f"{s.name}{'' if s.rank else ' ' + s.status}: {s.message}"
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

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        # Everything goes through Text, so that brackets in a name are never read as markup.
        headings, *rows = self.cells()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column, heading in enumerate(headings):
            table.add_column(Text(heading), no_wrap=column != 1, overflow="fold")
        for standing, row in zip(self.standings, rows, strict=True):
            table.add_row(*map(Text, row), style="bold" if standing.rank == 1 else None)
        yield Text(f"{self.summary()}\n")
        yield table
        yield Text("\n".join(["", *self.notes(), self.verdict()]))

    def __repr__(self) -> str:
        console = Console(file=io.StringIO(), width=120, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        page = html.escape(self.html())
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 900px; border: 0"></iframe>'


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


def _report_from(record: dict[str, Any]) -> Report:
    report = Report(**record)
    report.standings = [Standing(**standing) for standing in record["standings"]]
    for s, saved in zip(report.standings, record["standings"], strict=True):
        s.loss, s.spread = number(s.loss, math.inf), number(s.spread)
        s.metrics = {name: number(value) for name, value in s.metrics.items()}
        s.sweep = [(rate, number(loss, math.inf)) for rate, loss in s.sweep]
        s.runs = [run_from(run) for run in saved["runs"]]
    return report
