"""Tell the user's own code from that of installed libraries."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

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


def is_beside_the_job(module_name: str) -> bool:
    """Whether a module was imported from the current folder or from the script's."""
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    if not filename or is_library(module_name):
        return False
    path = Path(filename).resolve()
    root = path.parents[module_name.count(".") + (path.stem == "__init__")]
    return root in (Path.cwd(), Path(sys.path[0] or os.curdir).resolve())
