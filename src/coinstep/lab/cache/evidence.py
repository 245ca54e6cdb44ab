"""The files that a run depended on, and whether they are still as they were."""

from __future__ import annotations

import ast
import builtins
import hashlib
import inspect
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from ..origins import is_library_file, users_modules

Evidence = dict[str, str]
"""A hash of each file, by its absolute path."""

_PACKAGE = Path(__file__).parents[2]
_COVERED = os.fspath(_PACKAGE / "_engine"), os.fspath(_PACKAGE / "lab" / "task" / "batches.py")
"""Below this code, files are compiled kernels or examples, which a run's key covers."""


def file_hash(path: str) -> str:
    """Of Python source, comments and layout don't count."""
    try:
        with io.FileIO(path) as file:
            if not path.endswith(".py"):
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
            return _source_hash(file.read())
    except OSError:
        return "unreadable"


@lru_cache(maxsize=4096)
def _source_hash(source: bytes) -> str:
    with suppress(SyntaxError, ValueError):
        source = ast.dump(ast.parse(source)).encode()
    return hashlib.sha256(source).hexdigest()[:32]


def source_files() -> Evidence:
    """The user's modules that are loaded."""
    return {path: file_hash(path) for path in map(os.path.abspath, users_modules().values())}


class Files:
    """The files as they are now. Each is read once."""

    def __init__(self) -> None:
        self._hashes: Evidence = {}

    def match(self, evidence: Mapping[str, str]) -> bool:
        self._hashes |= {path: file_hash(path) for path in evidence.keys() - self._hashes.keys()}
        return evidence.items() <= self._hashes.items()


@contextmanager
def watching_files() -> Iterator[Evidence]:
    """Note each file that the user's code opens to read, or tries to, and each module it imports.

    An audit hook would see the same, but could never be removed, and slows every `id()`.
    """
    evidence: Evidence = {}
    real_open, known = builtins.open, users_modules()

    def watched_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "r" in mode and not isinstance(file, int):
            path = os.path.abspath(os.fsdecode(file))
            ordinary = not path.startswith(("/proc/", "/sys/", "/dev/"))
            if ordinary and path not in evidence and not is_library_file(path):
                # Reading a pipe would empty it.
                plain = os.path.isfile(path) or not os.path.exists(path)
                if plain and _asked_by_the_user(inspect.currentframe()):
                    evidence[path] = file_hash(path)
        return real_open(file, mode, *args, **options)

    builtins.open = io.open = watched_open
    try:
        yield evidence
    finally:
        builtins.open = io.open = real_open
    if users_modules() != known:
        evidence |= source_files() | evidence


def _asked_by_the_user(frame: FrameType | None) -> bool:
    """Whether the user's code lies between this frame and the race."""
    users = False
    while frame := frame and frame.f_back:
        filename = frame.f_code.co_filename
        if filename.startswith(_COVERED):
            return False
        if filename.startswith(os.fspath(_PACKAGE / "lab" / "race")):
            break
        users = users or not is_library_file(filename)
    return users
