"""Saved results: strict JSON with a version, and a file for each finished run."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

from .errors import LabError, one_line
from .files import write_atomically
from .training import Run

VERSION = 1
T = TypeVar("T")


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    record = {"format": f"coinstep {kind}", "version": VERSION} | _without_nan(content)
    write_atomically(path, json.dumps(record, allow_nan=False) + "\n")


def read_json(path: Path, kind: str, build: Callable[[dict[str, Any]], T]) -> T:
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise LabError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise _damaged(path, error) from error
    if not isinstance(record, dict) or record.pop("format", None) != f"coinstep {kind}":
        raise LabError(f"{path} is not a coinstep {kind}; move it, or choose another folder")
    version = record.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise LabError(f"{path} has version {version}, newer than {VERSION}; upgrade coinstep")
    try:
        return build(record)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, error) from error


def run_from(record: dict[str, Any]) -> Run:
    run = Run(**record)
    run.loss = number(record["loss"], math.inf)
    run.metrics = {name: number(value) for name, value in run.metrics.items()}
    run.train_losses = [number(loss) for loss in run.train_losses]
    run.validation_losses = [number(loss) for loss in run.validation_losses]
    run.step_sizes = [[number(size) for size in sizes] for sizes in run.step_sizes]
    if not len(run.steps) == len(run.times) == len(run.train_losses):
        raise ValueError("its curves have unequal lengths")
    return run


def number(value: float | None, instead: float = math.nan) -> float:
    """JSON has no NaN or infinity, so they are saved as null."""
    return instead if value is None else float(value)


class RunStore:
    """Finished runs, each under a hash of everything that decides it."""

    def __init__(self, out: Path | None) -> None:
        self._folder = out and out / "runs"
        if self._folder:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                TemporaryFile(dir=self._folder).close()
            except OSError as error:
                raise LabError(f"can't write to the folder {out}: {error.strerror}") from error

    def get(self, key: str) -> Run | None:
        path = self._folder and self._folder / f"{key}.json"
        return read_json(path, "run", run_from) if path and path.exists() else None

    def put(self, key: str, run: Run) -> None:
        # A failure may have been the machine's, so it gets another chance next time.
        if self._folder and run.status != "failed":
            write_json(self._folder / f"{key}.json", "run", asdict(run))


def _damaged(path: Path, error: Exception) -> LabError:
    return LabError(f"{path} is truncated or damaged ({one_line(error)}); delete it and run again")


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
