"""Find a user's task from its address on the command line."""

import ast
import importlib
import os
import sys
import types
from dataclasses import replace
from pathlib import Path

from ..errors import LabError, blame, suggest
from .lightning import is_lightning
from .seeds import LOADING_SEED, seeded
from .task import Task


def load_task(address: str) -> Task:
    """Load `file.py:name` or `package.module:name`. The name defaults to `task`.

    It may be a Task, a LightningModule or its class, or a function that returns one of those.
    """
    place, name = split_address(address)
    # Under a seed, so that data made or split at random is the same when the command is repeated.
    with seeded(LOADING_SEED), blame(f"can't load {address}"):
        module = _load(place)
        if not hasattr(module, name):
            tasks = [key for key, value in vars(module).items() if isinstance(value, Task)]
            raise LabError(f"{place} defines no {name!r}{suggest(name, tasks)}")
        found = getattr(module, name)
        made = found() if isinstance(found, types.FunctionType) else found
        # Where a function makes the module, each seed can have weights of its own.
        task = Task(made if isinstance(made, type) else found) if is_lightning(made) else made
    if not isinstance(task, Task):
        verb = "is" if task is found else "returns"
        raise LabError(f"{place}:{name} {verb} a {type(task).__name__}, not a coinstep.Task")
    return replace(task, name=f"{Path(place).name}:{name}") if task.name == Task.name else task


def split_address(address: str) -> tuple[str, str]:
    place, colon, name = address.rpartition(":")
    return (place, name) if colon and "/" not in name and "\\" not in name else (address, "task")


def _load(place: str) -> types.ModuleType:
    path = Path(place).expanduser()
    if path.suffix.lower() != ".py" and all(part.isidentifier() for part in place.split(".")):
        return importlib.import_module(place)
    if not path.is_file():
        raise LabError(f"there is no file {path}")
    if path.suffix.lower() != ".py":
        raise LabError(f"{path} is not a Python file")
    path = path.resolve()
    # Not imported: cached bytecode hides an edit of the same length made in the same second.
    tree = ast.parse(path.read_bytes(), path)
    sys.path.insert(0, os.fspath(path.parent))
    if package := _import_package(path, tree):
        name = f"{package}.{path.stem}"
    else:
        # The file's own name may be taken, as that of random.py or test.py is.
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "__job__"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = os.fspath(path), package
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _import_package(path: Path, tree: ast.AST) -> str:
    """The package of a file that has relative imports. It need not have an `__init__.py`."""
    levels = [node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    depth = max(levels, default=0)
    while depth < len(path.parents) and (path.parents[depth] / "__init__.py").exists():
        depth += 1
    if not depth or depth >= len(path.parents):
        return ""
    root = path.parents[depth]
    # Ahead of the file's own folder only if need be: `train/train.py` would hide its package.
    sys.path.insert(0 if any(levels) else 1, os.fspath(root))
    package = ".".join(path.parent.relative_to(root).parts)
    return importlib.import_module(package).__name__ if any(levels) else ""
