"""Find a user's task from its address on the command line."""

import importlib
import os
import sys
import types
from dataclasses import replace
from pathlib import Path

from .errors import LabError, blame, suggest
from .seeds import LOADING_SEED, seeded
from .task import Task


def load_task(address: str) -> Task:
    """Load `file.py:name` or `package.module:name`. The name defaults to `task`.

    It may be a Task, or a function of no arguments that returns one.
    """
    place, colon, name = address.rpartition(":")
    if not colon or "/" in name or "\\" in name:
        place, name = address, "task"
    # Under a seed, so that data made or split at random is the same when the command is repeated.
    with seeded(LOADING_SEED), blame(f"can't load {address}"):
        module = _load(place)
        if not hasattr(module, name):
            tasks = [key for key, value in vars(module).items() if isinstance(value, Task)]
            raise LabError(f"{place} defines no {name!r}{suggest(name, tasks)}")
        found = getattr(module, name)
        task = found() if isinstance(found, types.FunctionType) else found
    if not isinstance(task, Task):
        verb = "is" if task is found else "returns"
        raise LabError(f"{place}:{name} {verb} a {type(task).__name__}, not a coinstep.Task")
    return replace(task, name=f"{Path(place).name}:{name}") if task.name == Task.name else task


def _load(place: str) -> types.ModuleType:
    path = Path(place).expanduser()
    if path.suffix.lower() != ".py" and all(part.isidentifier() for part in place.split(".")):
        return importlib.import_module(place)
    if not path.is_file():
        raise LabError(f"there is no file {path}")
    if path.suffix.lower() != ".py":
        raise LabError(f"{path} is not a Python file")
    sys.path.insert(0, os.fspath(path.resolve().parent))
    # The file's own name may be taken, as that of random.py or test.py is.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "__job__"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.fspath(path.resolve())
    # Not imported: cached bytecode hides an edit of the same length made in the same second.
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module
