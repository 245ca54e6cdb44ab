"""Rounding to 16-bit floats, traced along with the rule so that every executor rounds alike.

An update under half a unit in the last place would be lost to round-to-nearest on every step.
Stochastic rounding keeps it on average. Its noise follows from the element's position and the
step count, so replicas and resumed runs agree and no generator is involved.
"""

from __future__ import annotations

from functools import lru_cache

import torch

from .values import TracedOps, Value, apply

NARROW = (torch.bfloat16, torch.float16)


def round_to(dtype: torch.dtype, value: Value, step: Value | None) -> Value:
    """Round to a number that `dtype` holds exactly: at random if there is a `step` to seed it."""
    if dtype == torch.bfloat16:
        bits = apply("to_bits", value)
        noise = ((bits >> 16) & 1) + 0x7FFF if step is None else _noise(step)
        rounded = apply("from_bits", (bits + noise) & -0x10000)
        # The carry could turn a NaN into a zero.
        return TracedOps.where(apply("isnan", value), value, rounded)
    if dtype == torch.float16 and step is not None:
        power_of_two = apply("from_bits", apply("to_bits", value) & 0x7F800000)
        spacing = TracedOps.minimum(TracedOps.maximum(power_of_two, 2.0**-14), 2.0**16) * 2.0**-10
        # Twelve bits of noise are as many as the sum can hold exactly.
        noise = apply("from_integer", _noise(step) >> 4) * 2.0**-12
        return apply("floor", value / spacing + noise) * spacing
    return value


@lru_cache(maxsize=1)
def _noise(step: Value) -> Value:
    """Sixteen random bits, shared by all the stores of one element."""
    # A line through the positions, with slope and offset drawn anew on each step, makes any two
    # elements independent. It costs an element one addition, where a hash would halve the speed.
    slope = _scramble(apply("to_integer", step) * 0x61C88647 + 0x2C1B3C6D)
    return ((Value("index", kind="bits") * slope + _scramble(slope + 1)) >> 16) & 0xFFFF


def _scramble(bits: Value) -> Value:
    for shift, factor in (16, 0x7FEB352D), (15, 0x297A2D39):
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * factor
    return bits ^ ((bits >> 16) & 0xFFFF)
