"""The outcome of a race, in a terminal, in a notebook and on disk."""

from __future__ import annotations

import html
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..errors import LabError, one_line
from ..files import VERSION, to_json, write_atomically
from .ranking import Ranking
from .results import Results
from .standings import Standing

RESULTS_FILE = "results.json"
PAGE_FILE = "report.html"
PICTURE_FILE = "curves.png"
FORMAT = "coinstep report"


class Report(Results):
    """What `compare` returns. Print it for the table; a notebook shows it as the whole page."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Open a results.json, or the folder that holds one."""
        path = Path(path, RESULTS_FILE) if Path(path).is_dir() else Path(path)
        try:
            record = json.loads(path.read_bytes())
            if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
                raise LabError(f"{path} is not a {FORMAT}; move it, or choose another folder")
            if (version := record.pop("version")) > VERSION:
                raise LabError(f"{path} has version {version}, past {VERSION}; upgrade coinstep")
            record["standings"] = list(map(Standing.from_json, record["standings"]))
            record["ranking"] = Ranking(**record.get("ranking", {}))
            return cls(**record)
        except OSError as error:
            raise LabError(f"can't read {path}: {error.strerror}") from error
        except LabError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise LabError(
                f"{path} is truncated or damaged ({one_line(error)}); delete it and run again"
            ) from error

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.json, report.html and curves.png."""
        from .charts import picture

        record = {"format": FORMAT, "version": VERSION} | asdict(self)
        write_atomically(Path(folder, RESULTS_FILE), to_json(record))
        write_atomically(Path(folder, PAGE_FILE), self.html())
        write_atomically(Path(folder, PICTURE_FILE), picture(self))

    def html(self) -> str:
        """One page that needs no other file and no network."""
        from .page import render

        return render(self)

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        # Everything goes through Text, so that brackets in a name are never read as markup.
        headings, *rows = self.cells()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in headings:
            table.add_column(Text(heading), overflow="fold")
        for standing, row in zip(self.standings, rows, strict=True):
            table.add_row(*map(Text, row), style="bold" if standing.rank == 1 else None)
        yield Text(f"{self.summary()}\n")
        yield table
        yield Text("\n".join(["", *self.notes(), self.verdict(), self.advice()]).rstrip())

    def __repr__(self) -> str:
        console = Console(file=io.StringIO(), width=160, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        page = html.escape(self.html())
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 900px; border: 0"></iframe>'
