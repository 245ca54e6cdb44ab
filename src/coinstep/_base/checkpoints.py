"""Reads a state dict in full, and refuses it before anything has changed."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .._engine import COUNTER
from .hooks import OptimizerHooks
from .options import Group
from .state import Slot, check_shapes, converted

FORMAT_KEY, FORMAT = "coinstep_format", 2

# Older releases of torch did not save these, and they don't tell optimizers apart.
_LATER_OPTIONS = {
    *("foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"),
}


def read(
    optimizer: OptimizerHooks, saved: dict[str, Any]
) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
    """The saved groups, and a copy of the saved state that fits this optimizer's weights."""
    version = saved.get(FORMAT_KEY, FORMAT)
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            f"this checkpoint has format {version}, and this coinstep reads up to {FORMAT}: "
            "upgrade coinstep"
        )
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f"an optimizer's state dict has 'state' and 'param_groups'; got {list(saved)}"
        )
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}"
        )
    groups = []
    states: dict[Tensor, dict[str, Any]] = {}
    for current, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group = dict(group)
        entries = [
            (param, {k: v for k, v in saved["state"].get(key, {}).items() if v is not None})
            for param, key in zip(current["params"], group["params"], strict=True)
        ]
        entries = [(param, entry) for param, entry in entries if entry]
        optimizer._migrate(group, entries)
        missing = (
            optimizer.defaults.keys() - group.keys() - {*_LATER_OPTIONS, *optimizer._spec.optional}
        )
        if missing:
            raise _foreign(optimizer, f"its groups lack the options {sorted(missing)}")
        group = {**{name: current[name] for name in optimizer.defaults}, **group}
        optimizer._check_group(group)
        groups.append(group)
        states |= {param: _read_entry(optimizer, group, param, entry) for param, entry in entries}
    return groups, states


def unshared(states: dict[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """The states, with a copy of each tensor that shares its memory, which safetensors refuses."""
    seen = set()

    def own(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return value
        # Only numbers and stacks are shared, and neither is sharded.
        stacked = type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes
        shared = id(value) in seen or stacked
        seen.add(id(value))
        return value.clone() if shared else value

    return {key: {k: own(v) for k, v in state.items()} for key, state in states.items()}


def keep_tensor_options(old: list[Group], new: list[Group]) -> None:
    """Load a rate into the tensor that held it, which schedulers and CUDA graphs refer to."""
    filled: dict[int, float] = {}
    for before, after in zip(old, new, strict=True):
        if isinstance(held := before["lr"], Tensor):
            rate = float(after["lr"])
            if filled.setdefault(id(held), rate) != rate:
                held = held.clone()
            with torch.no_grad():
                after["lr"] = held.fill_(rate)


def _read_entry(
    optimizer: OptimizerHooks, group: Group, param: Tensor, entry: dict[str, Any]
) -> dict[str, Any]:
    slots = optimizer._slots(group, param)
    # A wrapper may have kept its own keys there, even before the first step.
    begun = entry.keys() & {COUNTER, *slots}
    if begun and (missing := slots.keys() - entry.keys() - {COUNTER, *optimizer._spec.optional}):
        raise _foreign(optimizer, f"its state lacks {sorted(missing)}")
    check_shapes(entry, param, slots)
    return {
        name: converted(value, param, slots[name]) if name in slots else _kept(name, value, param)
        for name, value in entry.items()
    }


def _kept(name: str, value: Any, param: Tensor) -> Any:
    """A copy of state that is not in use, or not ours. As in torch, it joins the weights."""
    if not isinstance(value, Tensor):
        return deepcopy(value)
    if value.shape == param.shape and name != COUNTER:
        return converted(value, param, Slot(value.dtype))
    return value.detach().to(value.device if name == COUNTER else param.device, copy=True)


def _foreign(optimizer: OptimizerHooks, evidence: str) -> ValueError:
    return ValueError(f"this checkpoint is not from {type(optimizer).__name__}: {evidence}")
