"""Generated source as importable files, which is what Numba's and Triton's own caches need."""

from __future__ import annotations

import gc
import hashlib
import linecache
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from platformdirs import user_cache_path


@contextmanager
def _collector_paused() -> Iterator[None]:
    # Numba's start-up makes so many objects that collecting takes as long as all the rest.
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def load(source: str, **names: Any) -> ModuleType:
    """Run `source` as a module named by its content.

    It sees `CACHED`, whether it is on disk, and the `names`, which the source must determine.
    """
    name = "coinstep_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    root = Path(os.environ.get("COINSTEP_CACHE_DIR") or user_cache_path("coinstep"))
    try:
        path = _write(root, name, source)
        if _discard_damaged(path.parent):
            _warn_once(f"its kernel cache {root} was damaged, and is being rebuilt")
        module = _run(name, source, str(path), CACHED=True, **names)
        for compiled in _compiled(path.parent):
            _seal(path.parent, compiled).touch()
    except (OSError, RuntimeError) as error:
        # Numba raises the latter in a read-only folder. A fault in the source raises again below.
        _warn_once(f"its kernel cache {root} is unusable ({getattr(error, 'strerror', error)})")
        label = f"<{name}>"
        linecache.cache[label] = (len(source), None, source.splitlines(keepends=True), label)
        return _run(name, source, label, CACHED=False, **names)
    return module


def _write(root: Path, name: str, source: str) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o002):
        raise PermissionError(0, "other users can write to it, and it holds code")
    path = root / name / "kernel.py"
    if not path.is_file() or path.read_bytes() != source.encode():
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(source.encode())
        os.replace(draft.name, path)
    return path


def _compiled(folder: Path) -> list[Path]:
    """The files that Numba has made of a folder's source, there or in the user's own cache."""
    elsewhere = os.environ.get("NUMBA_CACHE_DIR")
    others = Path(elsewhere).glob(f"{folder.name}_*/*.nb?") if elsewhere else ()
    return [*folder.glob("__pycache__/*.nb?"), *others]


def _seal(folder: Path, compiled: Path) -> Path:
    """An empty file that vouches for these very bytes. Processes that race can't spoil one."""
    with suppress(FileNotFoundError):
        return folder / f"{hashlib.sha256(compiled.read_bytes()).hexdigest()}.seal"
    return folder / "gone"


def _discard_damaged(folder: Path) -> bool:
    """Numba would run damaged machine code. Returns whether a finished build was damaged."""
    finished = any(folder.glob("*.seal"))
    unsealed = [path for path in _compiled(folder) if not _seal(folder, path).exists()]
    for path in unsealed:
        path.unlink(missing_ok=True)
    return finished and bool(unsealed)


def _run(name: str, source: str, filename: str, **names: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(names, __file__=filename)
    exec(compile(source, filename, "exec"), module.__dict__)
    return module


@cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"coinstep's first step is slower than usual: {problem}", stacklevel=2)
