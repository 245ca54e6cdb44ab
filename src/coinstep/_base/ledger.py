"""Numbers that evolve for a whole model or a whole group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._engine import Mirror, Scalar, on_host, ops_for, widest_float

States = Mapping[Tensor, dict[str, Any]]


def _holders(start: Mapping[str, float], params: Sequence[Tensor], states: States) -> list[Tensor]:
    """Empty parameters come last, since FSDP1 loads nothing into their state."""
    holders = [param for param in params if start.keys() <= states.get(param, {}).keys()]
    return sorted(holders, key=lambda param: not param.numel())


def saved_numbers(start: Mapping[str, float], params: Sequence[Tensor], states: States) -> Any:
    """The numbers that these parameters' states hold, as floats. It waits for the device."""
    held = next((states[param] for param in _holders(start, params, states)), start)
    return SimpleNamespace(**{name: float(held[name]) for name in start})


class Ledger:
    """Named numbers in one vector. Each parameter's state holds a 0-d view of each.

    Per-parameter state is the only place that sharded optimizers and distributed checkpoints
    save reliably.
    """

    def __init__(
        self, start: Mapping[str, float], params: Sequence[Tensor], states: States
    ) -> None:
        self.names = tuple(start)
        holders = _holders(start, params, states)
        self.anchor = (holders or params)[0]
        self.device, dtype = self.anchor.device, widest_float(self.anchor.device)
        self.ops, self._on_host = ops_for(self.device), on_host(self.device)
        held = states[holders[0]] if holders else start
        with torch.inference_mode(False):
            self.vector = torch.empty(len(start), dtype=dtype, device=self.device)
            self.entries = dict(zip(self.names, self.vector, strict=True))
        for name, entry in self.entries.items():
            entry.copy_(held[name]) if torch.is_tensor(held[name]) else entry.fill_(held[name])
        self._mirror = Mirror()
        for param in holders:
            states[param].update(self.entries)

    def is_current(self, states: States) -> bool:
        """False once the state has been replaced, cleared or left behind on another device."""
        held = states.get(self.anchor, {}).get(self.names[0])
        return held is self.entries[self.names[0]] and self.anchor.device == self.device

    def read(self) -> Any:
        """The numbers as attributes: floats on the CPU, 0-d tensors on an accelerator."""
        return self._named(self.vector.tolist() if self._on_host else self.vector.clone().unbind())

    def recent(self) -> Any:
        """The numbers as floats, with no waiting. On an accelerator they may be some steps old."""
        return self._named(self._mirror.read(self.vector))

    def write(self, numbers: SimpleNamespace) -> None:
        values = [getattr(numbers, name) for name in self.names]
        if self._on_host:
            self.vector.numpy()[:] = values
        else:
            new = self.vector.new_full
            torch.stack([v if torch.is_tensor(v) else new((), v) for v in values], out=self.vector)

    def _named(self, values: Sequence[Scalar]) -> SimpleNamespace:
        numbers = SimpleNamespace()
        vars(numbers).update(zip(self.names, values, strict=False))
        return numbers


def commit(ops: Any, numbers: SimpleNamespace, accepted: Scalar, **new: Scalar) -> None:
    """Set these numbers if the step is accepted."""
    for name, value in new.items():
        setattr(numbers, name, ops.where(accepted, value, getattr(numbers, name)))
