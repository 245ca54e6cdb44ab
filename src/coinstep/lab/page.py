"""The report as one HTML page."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2

from .charts import charts, colour_and_dashes

if TYPE_CHECKING:
    from .report import Report


def render(report: Report) -> str:
    source = (files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    headings, *rows = report.cells()
    # The table is the charts' legend, so no text of the user's is in their unescaped SVG.
    return template.render(
        report=report, headings=headings, rows=rows, charts=charts(report), look=colour_and_dashes
    )
