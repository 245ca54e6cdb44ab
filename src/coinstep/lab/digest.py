"""Hash code and data alike, with the same result in every process."""

from __future__ import annotations

import hashlib
import sys
import types
import uuid
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .origins import is_library

_ATOMS = (type(None), bool, int, float, complex, str, range, type(...), torch.dtype, torch.device)
# Python fills these in by itself, some of them on first use.
_CLASS_NOISE = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__"),
    "_abc_impl",
}


class Digest:
    """A running hash of objects and of all that they lead to.

    The user's functions and classes count by their code and the globals that it names, so a
    comment or an unrelated edit changes nothing. A library's count by name, version and file.
    Pickles would not do: they name imported code without reading it, and vary between processes.
    """

    def __init__(self, *values: Any) -> None:
        self._hash = hashlib.sha256()
        self.modules: set[str] = set()
        """The user's modules that were met."""
        self.add(*values)

    def add(self, *values: Any) -> None:
        # The objects are held, since a freed one's id would be given to another.
        self._seen: dict[int, tuple[int, Any]] = {}
        try:
            self._feed(values)
        except RecursionError:
            self._text(uuid.uuid4().hex)  # What can't be read must never match.
        self._seen = {}

    def hex(self) -> str:
        return self._hash.hexdigest()[:32]

    def _text(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _feed(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self._text(repr(value))
        elif kind in (bytes, bytearray, memoryview):
            self._text(f"bytes {len(value)}")
            self._hash.update(bytes(value))
        elif kind is tuple:
            self._text(f"tuple {len(value)}")
            for item in value:
                self._feed(item)
        elif kind in (set, frozenset):
            self._feed(tuple(sorted(Digest(item).hex() for item in value)))
        elif id(value) in self._seen:
            self._text(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._text(kind.__name__)
            self._feed(self._parts(value))

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return tuple(value)
        if kind in (dict, types.MappingProxyType):
            return tuple(value.items())
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return str(value.dtype), value.shape
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, type):
            if self._installed(value.__module__):
                return value.__qualname__, _release(value.__module__)
            members = [item for item in vars(value).items() if item[0] not in _CLASS_NOISE]
            return value.__name__, value.__bases__, tuple(sorted(members, key=lambda m: m[0]))
        if isinstance(value, types.ModuleType):
            self._installed(value.__name__)
            return _release(value.__name__) if is_library(value.__name__) else value.__name__
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod):
            return value.__func__
        if kind is property:
            return value.fget, value.fset
        if kind is cached_property:
            return value.func
        # A cached function pickles as a bare name, which would hide its code.
        return kind, _state(value), getattr(value, "__dict__", {}).get("__wrapped__")

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return None
        values = tensor.detach().cpu()
        values = values.dequantize() if values.is_quantized else values
        if values.is_nested:
            return values.unbind()
        if values.layout != torch.strided:
            sparse = values.to_sparse_coo().coalesce()
            return tuple(values.shape), sparse.indices(), sparse.values()
        flat = values.resolve_conj().resolve_neg().reshape(-1).contiguous()
        self._hash.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
        return tensor.dtype, tuple(tensor.shape), tensor.requires_grad

    def _function(self, function: types.FunctionType) -> Any:
        cells = tuple(_contents(cell) for cell in function.__closure__ or ())
        # Not `__module__`, which a decorator's wrapper borrows from the function inside it.
        home = function.__globals__.get("__name__", "")
        if self._installed(home):
            return function.__qualname__, _release(home), cells
        names = sorted(set(_names(function.__code__)))
        used = [
            (name, function.__globals__[name]) for name in names if name in function.__globals__
        ]
        # `helpers.f` names a module and then an attribute; an import in the body names a module.
        values = [*(value for _, value in used), *cells, *map(sys.modules.get, names)]
        modules = []
        while values:
            value = values.pop()
            own = isinstance(value, types.ModuleType) and not self._installed(value.__name__)
            if own and value not in modules:
                modules.append(value)
                found = [(name, vars(value)[name]) for name in names if name in vars(value)]
                used += found
                values += [attribute for _, attribute in found]
        return function.__code__, function.__defaults__, function.__kwdefaults__, cells, tuple(used)

    def _installed(self, module_name: str) -> bool:
        if is_library(module_name):
            return True
        self.modules.add(module_name)
        return False


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _state(value: Any) -> Any:
    """What pickle would save of an object; for a lock, an open file and the like, its fields."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None)
    if isinstance(recipe, str):
        return recipe
    _, arguments, *rest = recipe
    return arguments, tuple(rest[:1]), tuple(tuple(items or ()) for items in rest[1:3])


@cache
def _release(module_name: str) -> tuple[str, str, str]:
    package = sys.modules[module_name.partition(".")[0]]
    source = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    content = source.read_bytes() if source.suffix == ".py" and source.is_file() else b""
    try:
        version = str(vars(package).get("__version__") or metadata.version(package.__name__))
    except metadata.PackageNotFoundError:
        version = ""
    return module_name, version, hashlib.sha256(content).hexdigest()
