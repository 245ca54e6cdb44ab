"""Brings state that an earlier format saved up to date."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .state import Entries, Slot, check_shapes, complete

SHARED, GROUP = "shared", "group"
"""Format 1 held the model's numbers and a group's as vectors, under these keys."""
_GUARD_1 = ("peak", "recent", "taken", "skipped")
_AUTO_1_NUMBERS = (
    *_GUARD_1,
    *("wealth", "reserve", "rounds", "unit", "inward", "swing", "typical"),
)
_AUTO_1_KEYS = {
    *(SHARED, "step", "momentum", "start", "mean_square", "peak", "stride", "age"),
    *(f"{s}_{part}" for s in ("left", "right") for part in ("covariance", "root", "steadiness")),
}


def name_numbers(state: dict[str, Any], key: str, names: tuple[str, ...]) -> bool:
    """Give each number of a vector its own key. False if the state has no such vector."""
    if getattr(state.get(key), "shape", None) != (len(names),):
        return False
    state.update(zip(names, state.pop(key).unbind(), strict=True))
    return True


def name_shared_numbers(entries: Entries, start: Mapping[str, float], *names: str) -> None:
    """`names` followed the guard's in format 1, where the peak of `lr` was always 1."""
    for _, state in entries:
        if name_numbers(state, SHARED, (*_GUARD_1, *names)):
            for name, number in start.items():
                state.setdefault(name, float(state["taken"] > 0) if name == "peak_lr" else number)


def auto_from_format_1(param: Tensor, state: dict[str, Any], slots: dict[str, Slot]) -> None:
    """The step size, the place on the curve and the scale of `lr` carry over.

    Format 1 whitened with inverse roots, from which no eigenbasis follows. So the direction starts
    anew, under the warm-up of a tensor that joins late, and at half the step size.
    """
    if getattr(state.get(SHARED), "shape", None) != (len(_AUTO_1_NUMBERS),):
        return
    check_shapes(state, param, {"start": slots["start"]})
    old = dict(zip(_AUTO_1_NUMBERS, state[SHARED].tolist(), strict=True))
    steps, step_size = float(state["step"]), old["wealth"] * float(state.get("stride", 1))
    numbers = {
        **{name: old[name] for name in _GUARD_1},
        "boost": 1.0,
        "peak_lr": float(old["taken"] > 0),
        "step_size": step_size / 2 if steps else 0.0,
        "rounds": steps,
    }
    for key in _AUTO_1_KEYS:
        state.pop(key, None)
    state.update({name: number for name, number in numbers.items() if name in slots})
    complete(state, param, slots)
