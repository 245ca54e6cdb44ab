"""Runs per-element rules over many tensors. It knows tensors, and no optimizer."""

from .dispatch import Choice, choose, executors, requested
from .rounding import NARROW
from .scalars import TINY, Mirror, Scalar, capturing, move, on_host, ops_for, unpack, widest_float
from .table import FLOATS, Table, same_order
from .trace import COUNTER, Rule

__all__ = [
    "COUNTER",
    "FLOATS",
    "NARROW",
    "TINY",
    "Choice",
    "Mirror",
    "Rule",
    "Scalar",
    "Table",
    "capturing",
    "choose",
    "executors",
    "move",
    "on_host",
    "ops_for",
    "requested",
    "same_order",
    "unpack",
    "widest_float",
]
