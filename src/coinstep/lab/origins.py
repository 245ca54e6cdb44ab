"""Tell the user's own code from that of installed libraries."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import cloudpickle

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent)


@cache
def is_library_file(filename: str) -> bool:
    path = Path(filename)
    return (
        filename.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    )


def is_library(module_name: str | None) -> bool:
    """Whether a module is installed or built in. A script or a notebook is not."""
    package = sys.modules.get((module_name or "").partition(".")[0])
    if package is None or module_name == "__main__":
        return False
    filename = getattr(package, "__file__", None) or next(
        iter(getattr(package, "__path__", ())), ""
    )
    return not filename or is_library_file(filename)


_last_scan: tuple[dict[str, ModuleType], list[str]] = {}, []


def users_modules() -> dict[str, str]:
    """The name and the file of each loaded module that is no library's, and not the script."""
    global _last_scan
    (before, names), loaded = _last_scan, sys.modules.copy()
    # Trainers load ten thousand modules, and a look at each can take longer than a small run.
    if loaded != before:
        names = [name for name, module in loaded.items() if _is_users(name, module)]
        _last_scan = loaded, names
    return {name: vars(loaded[name])["__file__"] for name in names}


def _is_users(name: str, module: object) -> bool:
    # Asking a lazy module for an attribute can import all of it.
    filename = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if not isinstance(filename, str) or module is sys.modules.get("__main__"):
        return False
    return not is_library_file(filename) and not is_library(name)


def belongs_to_the_job(module_name: str) -> bool:
    """Whether a user's module is a loose file, or in a package beside the job or the script."""
    package = sys.modules.get(module_name.partition(".")[0])
    homes = Path.cwd(), *(Path(folder or os.curdir).resolve() for folder in sys.path[:3])
    return all(
        Path(folder).resolve().parent in homes for folder in getattr(package, "__path__", ())
    )


@contextmanager
def pickled_by_value(module_names: Iterable[str]) -> Iterator[None]:
    """Within the block, cloudpickle saves the code of these modules, and not just its names."""
    modules = [sys.modules[name] for name in module_names]
    known = cloudpickle.list_registry_pickle_by_value()
    modules = list({m for m in modules if m.__name__ in sys.modules and m.__name__ not in known})
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
