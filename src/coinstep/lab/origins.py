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


def belongs_to_the_job(module_name: str) -> bool:
    """Whether a module is a loose file, or in a package in the current folder or the script's."""
    package = sys.modules.get(module_name.partition(".")[0])
    if module_name not in sys.modules or is_library(module_name) or module_name == "__main__":
        return False
    homes = Path.cwd(), Path(sys.path[0] or os.curdir).resolve()
    return all(
        Path(folder).resolve().parent in homes for folder in getattr(package, "__path__", ())
    )
