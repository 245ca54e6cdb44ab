"""The results as one HTML page."""

from __future__ import annotations

import math
from importlib.resources import files
from typing import NamedTuple

import jinja2

from .charts import charts, colour_and_dashes
from .results import Results
from .standings import Standing


class Layer(NamedTuple):
    name: str
    first: float
    last: float
    left: float
    right: float
    """Where the two lie on a logarithmic scale, from 0 to 100."""


def render(report: Results) -> str:
    source = (files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    headings, *rows = report.cells()
    # The table is the charts' legend, so no text of the user's is in their unescaped SVG.
    return template.render(
        report=report,
        headings=headings,
        rows=rows,
        charts=charts(report),
        look=colour_and_dashes,
        layers=[(s.name, found) for s in report.standings if s.rank and (found := _layers(s))],
    )


def _layers(standing: Standing) -> list[Layer]:
    found = standing.runs[0].layer_step_sizes.items()
    sizes = {name: pair for name, pair in found if all(0 < size < math.inf for size in pair)}
    logs = [math.log(size) for pair in sizes.values() for size in pair]
    low, high = min(logs, default=0), max(logs, default=0)

    def place(size: float) -> float:
        return round(100 * (math.log(size) - low) / (high - low or 1), 1)

    return [Layer(name, a, b, place(a), place(b)) for name, (a, b) in sizes.items()]
