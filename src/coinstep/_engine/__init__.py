"""Runs per-element rules over many tensors. It knows tensors, and no optimizer."""

from . import private
from .dispatch import Choice, choose, executors, orthonormalize, requested
from .rounding import NARROW
from .scalars import (
    TINY,
    FloatOps,
    Mirror,
    Scalar,
    capturing,
    move,
    on_host,
    unpack,
    widest_float,
)
from .table import FLOATS, Table, same_order
from .trace import COUNTER, SEED, Rule

__all__ = [
    "COUNTER",
    "FLOATS",
    "NARROW",
    "SEED",
    "TINY",
    "Choice",
    "FloatOps",
    "Mirror",
    "Rule",
    "Scalar",
    "Table",
    "capturing",
    "choose",
    "executors",
    "move",
    "on_host",
    "orthonormalize",
    "private",
    "requested",
    "same_order",
    "unpack",
    "widest_float",
]
