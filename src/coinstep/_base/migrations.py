"""Brings state that an earlier format saved up to date."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .ledger import SHARED
from .state import Slot, check_shapes, complete

_AUTO_1_NUMBERS = (
    *("peak", "recent", "taken", "skipped"),
    *("wealth", "reserve", "rounds", "unit", "inward", "swing", "typical"),
)
_AUTO_1_KEYS = {
    *(SHARED, "step", "momentum", "start", "mean_square", "peak", "stride", "age"),
    *(f"{s}_{part}" for s in ("left", "right") for part in ("covariance", "root", "steadiness")),
}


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
        "taken": old["taken"],
        "skipped": old["skipped"],
        "peak_lr": float(old["taken"] > 0),
        "step_size": step_size / 2 if steps else 0.0,
        "rounds": steps,
    }
    for key in _AUTO_1_KEYS:
        state.pop(key, None)
    state.update({name: number for name, number in numbers.items() if name in slots})
    complete(state, param, slots)
