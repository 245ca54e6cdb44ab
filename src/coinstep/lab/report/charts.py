"""Draw a race. The figures are made without pyplot, so the user's back end is left alone."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..task.run import LOSS, Run
from .results import Results
from .standings import Standing

DASHES = ((), (5, 2), (1, 1.5), (6, 2, 1, 2))
REACH = 1.1
"""How far a chart reaches, in distances from the lowest loss to the loss at the start."""
RATES = (
    "On the first seed. A flat line is a contender that was not tuned. A cross is a rate that "
    "diverged, and a bar one that was stopped early."
)
SAMPLED = " The curves use a sample of {:,} held-out examples, and the table uses all."


@dataclass
class Line:
    place: int
    """The contender's position in the standings, which picks the colour."""
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    flat: bool = False
    best: int | None = None
    """The point to mark."""
    stopped: Sequence[float] = ()


@dataclass
class Chart:
    name: str
    title: str
    x_label: str
    y_label: str
    lines: list[Line] = field(default_factory=list)
    log_x: bool = False
    typical: list[float] = field(default_factory=list)
    """Values that must be in view. Those far above, from runs that blew up, may be cut off."""
    rising: bool = False
    """Whether higher is better."""
    note: str = ""

    def svg(self) -> str:
        figure = Figure(figsize=(6, 3.9))
        figure.subplots_adjust(left=0.14, right=0.97, top=0.97, bottom=0.13)
        self.draw(figure.subplots())
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
        return "<svg" + text.getvalue().partition("<svg")[2]

    def draw(self, axes: Axes) -> None:
        values = np.array([y for line in self.lines for y in line.y if math.isfinite(y)])
        log_y = bool(values.size and values.min() > 0 and not self.rising)
        axes.set(xscale="log" if self.log_x else "linear", yscale="log" if log_y else "linear")
        for number, line in enumerate(self.lines):
            look = _look(line.place)
            look["gid"] = f"contender{line.place}-{self.name}{number}"
            if line.flat:
                axes.axhline(line.y[0], **look)
            else:
                dotted = len(line.x) < 10 or self.name == "rates"
                axes.plot(line.x, line.y, marker="o" if dotted else "", **look)
                self._mark(axes, line, look | {"linestyle": "", "markersize": 6})
        typical = max(filter(math.isfinite, self.typical), default=values.max())
        axes.set_ylim(_limits(values, typical, log_y))
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.minorticks_off()
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                low, high = axis.get_view_interval()
                axis.set_major_locator(
                    ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
                )
                if high < 10 * low:
                    axis.set_major_locator(ticker.MaxNLocator(6))
                axis.set_major_formatter("{x:g}")

    def _mark(self, axes: Axes, line: Line, look: dict[str, Any]) -> None:
        gid = look.pop("gid")
        if line.best is not None:
            axes.plot(line.x[line.best], line.y[line.best], marker="o", gid=f"{gid}-best", **look)
        if self.name == "rates":
            lost = {x for x, y in zip(line.x, line.y, strict=True) if not math.isfinite(y)}
            edge = 0.02 if self.rising else 0.98
            look["transform"] = axes.get_xaxis_transform()
            for marker, rates in ("x", lost - set(line.stopped)), ("|", line.stopped):
                axes.plot([*rates], [edge] * len(rates), marker=marker, gid=gid + marker, **look)


def colour_and_dashes(place: int) -> tuple[str, tuple[float, ...]]:
    return to_hex(colormaps["tab10"](place % 10)), DASHES[place // 10 % len(DASHES)]


def charts(report: Results) -> list[Chart]:
    """The charts that have something to show, held-out ones first."""
    ranking, steps = report.ranking, f"steps of {report.batch_size} examples"
    # A metric's name is the user's text, so it stays out of the SVG.
    unit, rising = (
        "held-out " + ("loss" if ranking.score == LOSS else "score"),
        ranking.higher_is_better,
    )
    held_out = {
        LOSS: Chart("heldout", "Held-out loss", steps, "held-out loss"),
        ranking.score: Chart("heldout", f"Held-out {ranking.score}", steps, unit, rising=rising),
    }
    by_steps = Chart("steps", "Training loss", steps, "training loss")
    by_time = Chart(
        "time", f"Held-out {ranking.score} against time", "seconds", unit, rising=rising
    )
    title = f"Held-out {ranking.score} against learning rate"
    by_rate = Chart("rates", title, "learning rate", unit, log_x=True, rising=rising, note=RATES)
    sizes = Chart("sizes", "The step size found", steps, "step size")
    for place, standing in enumerate(report.standings):
        # Runs of different batch sizes are lined up by the examples that they have seen.
        scale = standing.batch_size / report.batch_size
        x, loss, times = (
            _mean(standing, attrgetter(n)) for n in ("steps", "train_losses", "times")
        )
        by_steps.lines.append(Line(place, x * scale, loss))
        by_steps.typical += list(loss[:1])
        checks = _mean(standing, attrgetter("validation_steps"))
        for name, chart in held_out.items():
            if len(scores := _mean(standing, methodcaller("curve", name))) == len(checks) > 0:
                costs = np.nan_to_num(-scores if chart.rising else scores, nan=math.inf)
                chart.lines.append(Line(place, checks * scale, scores, best=int(costs.argmin())))
                if name == ranking.score:
                    by_time.lines.append(Line(place, np.interp(checks, x, times), scores))
        for group in _mean(standing, attrgetter("step_sizes")).T:
            if len(group) == len(x):
                sizes.lines.append(Line(place, x * scale, np.where(group > 0, group, np.nan)))
        if standing.sweep and standing.status != "failed":
            rates, found = zip(*standing.sweep, strict=True)
            by_rate.lines.append(Line(place, rates, found, stopped=standing.stopped))
        elif standing.rank:
            # The first seed's score, as for the sweeps.
            by_rate.lines.append(Line(place, [], [ranking.value(standing.runs[0])], flat=True))
    finished = [standing for standing in report.standings if standing.rank]
    held_out[LOSS].typical = by_steps.typical + [s.loss for s in finished[: len(finished) // 2 + 1]]
    if ranking.score == LOSS:
        by_time.typical = by_rate.typical = held_out[LOSS].typical
    else:
        held_out[ranking.score].name = "metric"
    seconds = [standing.runs[0].seconds for standing in finished]
    by_time.log_x = bool(seconds) and max(seconds) > 10 * min(seconds)
    if all(line.flat for line in by_rate.lines):
        by_rate.lines = []
    held_out[ranking.score].note = "A dot marks the best point."
    if samples := {run.sample for standing in finished for run in standing.runs if run.sample}:
        held_out[ranking.score].note += SAMPLED.format(min(samples))
    candidates = (*reversed(held_out.values()), by_steps, by_time, by_rate, sizes)
    return [chart for chart in candidates if any(np.isfinite(line.y).any() for line in chart.lines)]


def picture(report: Results) -> bytes:
    """The held-out curves beside the training ones, with a legend, as a PNG."""
    figure = Figure(figsize=(13, max(4.5, 0.23 * len(report.standings))))
    figure.subplots_adjust(left=0.06, right=0.78, top=0.92, bottom=0.12, wspace=0.2)
    found = charts(report)
    shown = [chart for chart in found if chart is found[0] or chart.name == "steps"]
    for axes, chart in zip(
        figure.subplots(1, len(shown) or 1, squeeze=False)[0], shown, strict=False
    ):
        chart.draw(axes)
        axes.set_title(chart.title, parse_math=False)
    names = [s.name if len(s.name) < 40 else f"{s.name[:38]}…" for s in report.standings]
    legend = figure.legend(
        [Line2D([], [], **_look(place)) for place in range(len(names))],
        ["?"] * len(names),
        loc="center left",
        bbox_to_anchor=(0.785, 0.53),
        frameon=False,
        fontsize=9,
    )
    # Set afterwards, since a legend drops names that begin with "_" and typesets "$".
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def _look(place: int) -> dict[str, Any]:
    colour, dashes = colour_and_dashes(place)
    style = (0, dashes) if dashes else "-"
    return {
        "color": colour,
        "linestyle": style,
        "linewidth": 1.4,
        "markersize": 3,
        "zorder": 3 - place / 1e3,
    }


def _mean(standing: Standing, curve: Callable[[Run], Any]) -> np.ndarray:
    """A curve averaged over the seeds; or, if one went wrong, that seed's."""
    runs = [run for run in standing.runs if run.status != "finished"][:1] or standing.runs
    return np.mean([curve(run) for run in runs], axis=0)


def _limits(values: np.ndarray, typical: float, log: bool) -> tuple[float, float]:
    scale, back = (np.log, np.exp) if log else (np.array, np.array)
    low, high = scale(values.min()), scale(values.max())
    if typical > values.min():
        high = min(high, low + REACH * (scale(typical) - low))
    margin = 0.05 * (high - low) or 0.05 * abs(high) or 1.0
    return float(back(low - margin)), float(back(high + margin))
