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
def load(source: str) -> ModuleType:
    """Run `source` as a module named by its content. It sees `CACHED`: whether it is on disk."""
    name = "coinstep_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    folder = Path(os.environ.get("COINSTEP_CACHE_DIR") or user_cache_path("coinstep"))
    try:
        path = _write(folder, name, source)
    except OSError as error:
        _warn_once(f"its kernel cache {folder} is unusable ({error.strerror})")
    else:
        try:
            return _run(name, source, str(path), cached=True)
        except Exception:
            # Damaged files raise all sorts. A fault in the source itself raises again below.
            _warn_once(f"its kernel cache {folder} was damaged, and is being rebuilt")
            for stale in folder.glob(f"__pycache__/{name}.*"):
                with suppress(OSError):
                    stale.unlink()
    label = f"<{name}>"
    linecache.cache[label] = (len(source), None, source.splitlines(keepends=True), label)
    return _run(name, source, label, cached=False)


def _write(folder: Path, name: str, source: str) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o002):
        raise PermissionError(0, "other users can write to it, and it holds code")
    path = folder / f"{name}.py"
    if not path.is_file() or path.read_bytes() != source.encode():
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(source.encode())
        os.replace(draft.name, path)
    return path


def _run(name: str, source: str, filename: str, *, cached: bool) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(__file__=filename, CACHED=cached)
    exec(compile(source, filename, "exec"), module.__dict__)
    return module


@cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"coinstep's first step is slower than usual: {problem}", stacklevel=2)
