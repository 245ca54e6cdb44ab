"""Draw a race. The figures are made without pyplot, so the user's back end is left alone."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from .report import Report
    from .standings import Standing
    from .training import Run

DASHES = ((), (5, 2), (1, 1.5), (6, 2, 1, 2))
REACH = 1.1
"""How far a chart reaches, in distances from the lowest loss to the loss at the start."""


@dataclass
class Line:
    place: int
    """The contender's position in the standings, which picks the colour."""
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    flat: bool = False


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
        log_y = bool(values.size and values.min() > 0)
        axes.set(xscale="log" if self.log_x else "linear", yscale="log" if log_y else "linear")
        for number, line in enumerate(self.lines):
            look = _look(line.place)
            look["gid"] = f"contender{line.place}-{self.name}{number}"
            if line.flat:
                axes.axhline(line.y[0], **look)
            else:
                axes.plot(
                    line.x,
                    line.y,
                    marker="o" if len(line.x) < 10 or self.name == "rates" else "",
                    **look,
                )
                if self.name == "rates":
                    lost = [x for x, y in zip(line.x, line.y, strict=True) if not math.isfinite(y)]
                    look |= {"gid": f"{look['gid']}-lost", "linestyle": "", "markersize": 6}
                    top = axes.get_xaxis_transform()
                    axes.plot(lost, [0.98] * len(lost), marker="x", transform=top, **look)
        if typical := [value for value in self.typical if math.isfinite(value)]:
            axes.set_ylim(_limits(values, max(typical), log_y))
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


def colour_and_dashes(place: int) -> tuple[str, tuple[float, ...]]:
    return to_hex(colormaps["tab10"](place % 10)), DASHES[place // 10 % len(DASHES)]


def charts(report: Report) -> list[Chart]:
    """The charts that have something to show."""
    steps = f"steps of {report.batch_size} examples"
    by_steps = Chart("steps", "Loss against steps", steps, "training loss")
    by_time = Chart("time", "Loss against time", "seconds", "training loss")
    held_out = Chart("heldout", "Held-out loss against steps", steps, "held-out loss")
    by_rate = Chart(
        "rates", "Loss against learning rate", "learning rate", "held-out loss", log_x=True
    )
    sizes = Chart("sizes", "The step size found", steps, "step size")
    for place, standing in enumerate(report.standings):
        # Runs of different batch sizes are lined up by the examples that they have seen.
        scale = standing.batch_size / report.batch_size
        x, loss = (
            _mean(standing, lambda run: run.steps),
            _mean(standing, lambda run: run.train_losses),
        )
        by_steps.lines.append(Line(place, x * scale, loss))
        by_time.lines.append(Line(place, _mean(standing, lambda run: run.times), loss))
        by_steps.typical += list(loss[:1])
        if len(checks := _mean(standing, lambda run: run.validation_steps)) > 1:
            scores = _mean(standing, lambda run: run.validation_losses)
            held_out.lines.append(Line(place, checks * scale, scores))
        for group in _mean(standing, lambda run: run.step_sizes).T:
            if len(group) == len(x):
                sizes.lines.append(Line(place, x * scale, np.where(group > 0, group, np.nan)))
        if standing.sweep and standing.status != "failed":
            rates, losses = zip(*standing.sweep, strict=True)
            by_rate.lines.append(Line(place, rates, losses))
        elif standing.rank:
            # The first seed's loss, as for the sweeps.
            by_rate.lines.append(Line(place, [], [standing.runs[0].loss], flat=True))
    finished = [standing for standing in report.standings if standing.rank]
    by_time.typical = by_steps.typical
    middling = [standing.loss for standing in finished[: len(finished) // 2 + 1]]
    held_out.typical = by_rate.typical = by_steps.typical + middling
    times = [standing.runs[0].seconds for standing in finished]
    by_time.log_x = bool(times) and max(times) > 10 * min(times)
    if all(line.flat for line in by_rate.lines):
        by_rate.lines = []
    candidates = (by_steps, by_time, by_rate, sizes, held_out)
    return [chart for chart in candidates if any(np.isfinite(line.y).any() for line in chart.lines)]


def picture(report: Report) -> bytes:
    """The loss curves with a legend, as a PNG."""
    figure = Figure(figsize=(10, max(4.5, 0.23 * len(report.standings))))
    figure.subplots_adjust(left=0.08, right=0.68, top=0.96, bottom=0.12)
    axes = figure.subplots()
    for chart in charts(report)[:1]:
        chart.draw(axes)
        names = [s.name if len(s.name) < 40 else f"{s.name[:38]}…" for s in report.standings]
        legend = figure.legend(
            axes.lines,
            ["?"] * len(names),
            loc="center left",
            bbox_to_anchor=(0.69, 0.53),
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
