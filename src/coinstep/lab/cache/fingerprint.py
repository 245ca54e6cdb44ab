"""Hashes of objects, the same in every process."""

from __future__ import annotations

import hashlib
import sys
import uuid
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from ..origins import is_library, pickled_by_value, users_modules

_FILLED_IN = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
"""Python adds these to a class by itself, some of them on first use."""


def fingerprint(*values: Any) -> str:
    """A hash of what cloudpickle would send to a worker: data, and the user's code by value."""
    with pickled_by_value(users_modules()):
        return data_fingerprint(*values)


def data_fingerprint(*values: Any) -> str:
    """The same, quicker, for values in which code is not expected."""
    digest = hashlib.sha256()
    try:
        _Hasher(SimpleNamespace(write=digest.update)).dump(values)
    except Exception:
        return uuid.uuid4().hex  # What can't be read must never match.
    return digest.hexdigest()[:32]


@cache
def environment() -> str:
    """A hash of Python's version, all of coinstep's source, and every installed distribution."""
    digest = hashlib.sha256(f"{sys.version} {torch.__version__}".encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    # A package that puts its vendored copies on the path has them in its own record.
    folders = {Path(folder).resolve() for folder in sys.path}
    folders = {folder for folder in folders if "site-packages" not in folder.parent.parts}
    for path in sorted(path for folder in folders for path in folder.glob("*.*-info")):
        # The name holds the version, and the record a hash of each file.
        record = path / "RECORD"
        digest.update(path.name.encode() + (record.read_bytes() if record.is_file() else b""))
    return digest.hexdigest()[:32]


class _Hasher(cloudpickle.Pickler):
    """Leaves out of a pickle what varies between processes: addresses, ids and the sets' order."""

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return sys.intern(value)
        if kind in (set, frozenset):
            return sorted(map(data_fingerprint, value))
        if isinstance(value, torch.Tensor):
            return _tensor(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {_hash(np.ascontiguousarray(value))}"
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is SimpleNamespace or value is _stand_in:
            return NotImplemented
        if isinstance(value, CodeType):
            # Without its lines and its file, which differs in each session of a notebook.
            return _as(value.co_code, value.co_consts, value.co_names, value.co_varnames)
        if isinstance(value, ModuleType):
            own = {k: v for k, v in vars(value).items() if not k.startswith("__")}
            return _as(value.__name__, None if is_library(value.__name__) else own)
        if isinstance(value, type | FunctionType) and is_library(value.__module__):
            if isinstance(value, type) or not (value.__closure__ or hasattr(value, "__wrapped__")):
                return _as(value.__module__, value.__qualname__, _source(value.__module__))
        elif isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in _FILLED_IN}
            return _as(value.__qualname__, value.__bases__, members)
        if isinstance(value, FunctionType) or type(value) in self.dispatch_table:
            return super().reducer_override(value)
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            # A lock, an open file or the like.
            return _as(type(value), getattr(value, "__dict__", None))
        # A cached function pickles as a bare name, which would hide its code.
        return (
            _as(recipe, getattr(value, "__wrapped__", None)) if isinstance(recipe, str) else recipe
        )


def _stand_in() -> None:
    """Named in the pickle, which is never loaded."""


def _as(*parts: Any) -> tuple[Any, ...]:
    """As state, the parts are pickled after the object itself, so they may refer to it."""
    return _stand_in, (), parts


@cache
def _source(module_name: str) -> str:
    """A library's file, in case it was edited where it is installed."""
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return _hash(path.read_bytes()) if path.suffix == ".py" and path.is_file() else ""


def _hash(content: Any) -> str:
    raw = content if isinstance(content, bytes) else content.reshape(-1).view(np.uint8).data
    return hashlib.sha256(raw).hexdigest()


def _tensor(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "no values"
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values
    if values.is_nested:
        return data_fingerprint(values.unbind())
    if values.layout != torch.strided:
        sparse = values.to_sparse_coo().coalesce()
        return data_fingerprint(tuple(values.shape), sparse.indices(), sparse.values())
    flat = values.resolve_conj().resolve_neg().reshape(-1).contiguous()
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tensor.shape} {tensor.requires_grad} {_hash(raw)}"
