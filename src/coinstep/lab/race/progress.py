"""Show how far a race has come: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

SECONDS_BETWEEN_LINES = 5


@contextmanager
def showing_progress(shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Give a function to call with the runs done and the runs expected."""
    console = Console(stderr=True)
    if shown and console.is_interactive:
        columns = "training", BarColumn(), MofNCompleteColumn(), "runs", TimeElapsedColumn()
        with Progress(*columns, console=console, refresh_per_second=2, transient=True) as bar:
            line = bar.add_task("")
            yield lambda done, total: bar.update(line, completed=done, total=total)
        return
    due = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal due
        if shown and (time.monotonic() >= due or done == total):
            due = time.monotonic() + SECONDS_BETWEEN_LINES
            print(f"training: {done}/{total} runs", file=sys.stderr, flush=True)

    yield log
