"""Finished runs, one to a line of a JSON Lines file."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import LabError
from ..files import VERSION, to_json, write_atomically
from ..task import Run
from .evidence import Files

Key = Mapping[str, Any]
"""All that decides a run, as JSON."""


class RunStore:
    """With no `path` it keeps nothing. A line that a crash has cut short is a run not yet made."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._files = path, Files()
        self._records: dict[str, list[dict[str, Any]]] = defaultdict(list)
        if path is None:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise LabError(f"can't write to the folder {path.parent}: {error.strerror}") from error
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                self._records[_text(record["key"])].append(record)

    def get(self, key: Key) -> Run | None:
        """The latest run with this key whose files are unchanged."""
        for record in reversed(self._records.get(_text(key), ())):
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                if record["version"] <= VERSION and self._files.match(record.get("files", {})):
                    return Run.from_json(record["run"])
        return None

    def put(self, key: Key, run: Run, files: Mapping[str, str] | None = None) -> None:
        # A failure may have been the machine's, so it gets another chance next time.
        if self._path is None or run.status == "failed":
            return
        blank = asdict(Run())
        fields = {name: value for name, value in asdict(run).items() if value != blank[name]}
        record = {"version": VERSION, "key": key, "run": fields}
        line = to_json(record | ({"files": files} if files else {}))
        self._records[_text(key)].append(json.loads(line))
        with self._path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write(b"\n" * (file.read(1) not in (b"", b"\n")) + line.encode())

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        for text in [text for text in self._records if unwanted(json.loads(text))]:
            del self._records[text]
        if self._path:
            kept = (record for records in self._records.values() for record in records)
            write_atomically(self._path, "".join(map(to_json, kept)))


def _text(key: Key) -> str:
    return json.dumps(key, sort_keys=True)
