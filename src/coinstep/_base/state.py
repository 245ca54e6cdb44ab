"""Creates a parameter's state, and brings state from elsewhere into line with the parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import COUNTER, FLOATS, NARROW, same_order, widest_float
from .sharding import is_sharded, local, placed_like

Entries = list[tuple[Tensor, dict[str, Any]]]
"""Parameters, each with its state."""


class Slot(NamedTuple):
    """One state tensor. With no `shape` it mirrors the parameter: shape, strides and sharding."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None = None
    device: torch.device | None = None
    fill: float = 0.0
    in_rules: bool = False
    """Whether rules can read this 0-d slot, as a number of the whole tensor."""


def number_slot(param: Tensor) -> Slot:
    return Slot(widest_float(param.device), ())


def wide_slot(param: Tensor) -> Slot:
    """A number for each weight, in at least 32 bits."""
    return Slot(torch.promote_types(param.dtype, torch.float32))


def compact_slot(param: Tensor) -> Slot:
    return Slot(state_dtype(param.dtype, compact=True, like_torch=False))


def widened_real(tensor: Tensor) -> Tensor:
    """A state tensor's real numbers, in at least 32 bits."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(wide_slot(real).dtype)


def beside(param: Tensor, value: Tensor) -> Tensor:
    """State that can be used with `param` outside a step, even if the model has been moved."""
    return value.to(param.device)


def state_dtype(weights: torch.dtype, *, compact: bool, like_torch: bool) -> torch.dtype:
    if weights.is_complex:
        return torch.complex64 if compact or weights == torch.complex32 else weights
    if weights == torch.float64:
        return torch.float32 if compact else weights
    # Never float16: squares of gradients leave its range at both ends.
    narrow = compact or (like_torch and weights in NARROW)
    return torch.bfloat16 if narrow else torch.float32


def check_trainable(param: Tensor) -> None:
    if param.dtype not in FLOATS and not param.is_complex():
        raise TypeError(f"can't train a parameter of {param.dtype}: use one of {FLOATS}")
    if param.layout != torch.strided:
        raise TypeError(f"can't train a parameter with layout {param.layout}: make it dense")
    if param.grad is not None and param.grad.shape != param.shape:
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} has a gradient of {tuple(param.grad.shape)}"
        )


def check_shapes(state: dict[str, Any], param: Tensor, slots: dict[str, Slot]) -> None:
    for name, slot in slots.items():
        if name in state:
            wanted = tuple(param.shape) if slot.shape is None else slot.shape
            found = tuple(getattr(state[name], "shape", ()))
            if found != wanted and not (name == COUNTER and found == (1,)):
                raise ValueError(
                    f"state {name!r} has shape {found}, but its parameter of shape "
                    f"{tuple(param.shape)} needs {wanted}"
                )


def complete(state: dict[str, Any], param: Tensor, slots: dict[str, Slot]) -> None:
    for name, slot in slots.items():
        if name not in state:
            fill = complex(slot.fill, slot.fill) if slot.dtype.is_complex else slot.fill
            state[name] = _empty(param, slot).fill_(fill)
        elif not _fits(state[name], param, slot):
            state[name] = converted(state[name], param, slot)


def converted(value: Any, param: Tensor, slot: Slot) -> Tensor:
    """A copy of `value` with the slot's dtype, device and layout."""
    copy = _empty(param, slot)
    if not isinstance(value, Tensor):
        return copy.fill_(value)
    value = value.detach() if value.layout == torch.strided else value.to_dense()
    source = placed_like(value, copy)
    local(copy).copy_(local(source).reshape(local(copy).shape))
    return copy


def _empty(param: Tensor, slot: Slot) -> Tensor:
    # State made under inference mode could not be updated outside it.
    with torch.inference_mode(False):
        if slot.shape is None:
            return torch.empty_like(param, dtype=slot.dtype, requires_grad=False)
        return torch.empty(slot.shape, dtype=slot.dtype, device=slot.device or param.device)


def _fits(value: Any, param: Tensor, slot: Slot) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    if value.dtype != slot.dtype or value.device != (slot.device or param.device):
        return False
    if slot.shape is not None:
        return value.shape == slot.shape
    part = local(param)
    in_order = not same_order(part, part) or same_order(local(value), part)
    return is_sharded(value) == is_sharded(param) and in_order


class StackedState:
    """Some keys of several states, each as one tensor. The states hold views of these."""

    def __init__(
        self, states: Sequence[dict[str, Any]], slots: dict[str, Slot], device: torch.device
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._states = list(states)
        with torch.inference_mode(False):
            for key, slot in slots.items():
                parts = [state[key].to(slot.device or device) for state in states]
                # A huge matrix is alone in its stack, and a copy of its factors would show.
                alone = len(parts) == 1 and parts[0].ndim > 1
                stacked = parts[0].contiguous().unsqueeze(0) if alone else torch.stack(parts)
                self.tensors[key] = stacked = stacked.to(slot.dtype)
                for state, view in zip(states, stacked, strict=True):
                    state[key] = view
        self._views: dict[str, list[Tensor]] = {
            key: [state[key] for state in states] for key in slots
        }
        self._witness = next(iter(slots))

    def holds(self, row: int, state: dict[str, Any]) -> bool:
        """Whoever replaces a state's tensors, to load or move them, replaces them all."""
        return state.get(self._witness) is self._views[self._witness][row]

    def dissolve(self) -> None:
        """Give each state its own copy, so that one that stays idle holds no whole stack."""
        with torch.inference_mode(False):
            for key, views in self._views.items():
                for state, view in zip(self._states, views, strict=True):
                    if len(views) > 1 and key in state and state[key] is view:
                        state[key] = view.clone()
