"""Numbers that evolve for a whole model or a whole group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._engine import on_host, ops_for, widest_float

SHARED, GROUP = "shared", "group"
"""The state keys of the model's ledger and of a group's."""


def as_vector(numbers: Mapping[str, float]) -> Tensor:
    return torch.tensor([float(x) for x in numbers.values()], dtype=torch.float64, device="cpu")


class Ledger:
    """Named numbers in one float64 vector, which every parameter's state refers to.

    Per-parameter state is the only place that sharded optimizers and distributed checkpoints
    save reliably. With no `key`, the state holds each number under its own name. With one, it
    holds the vector, and the order of the names is part of the checkpoint format.
    """

    def __init__(
        self,
        key: str | None,
        start: Mapping[str, float],
        params: Sequence[Tensor],
        states: Mapping[Tensor, dict[str, Any]],
    ) -> None:
        self.names = tuple(start)
        self._key = key or self.names[0]
        holders = [param for param in params if self._key in states.get(param, ())]
        self._anchor = (holders or params)[0]
        self.device = self._anchor.device
        self.ops, self._on_host = ops_for(self.device), on_host(self.device)
        with torch.inference_mode(False):
            saved = as_vector(start)
            if holders:
                held = states[holders[0]]
                saved = held[key] if key else torch.stack([held[name] for name in self.names])
            self.vector = saved.to(self.device, widest_float(self.device))
            named = zip(self.names, self.vector, strict=True)
            self.entries = {key: self.vector} if key else dict(named)
        for param in holders:
            states[param].update(self.entries)

    def is_current(self, states: Mapping[Tensor, dict[str, Any]]) -> bool:
        """False once the state has been replaced, cleared or left behind on another device."""
        held = states.get(self._anchor, {}).get(self._key)
        return held is self.entries[self._key] and self._anchor.device == self.device

    def read(self) -> Any:
        """The numbers as attributes: floats on the CPU, 0-d tensors on an accelerator."""
        numbers = SimpleNamespace()
        values = self.vector.tolist() if self._on_host else self.vector.clone().unbind()
        vars(numbers).update(zip(self.names, values, strict=False))
        return numbers

    def write(self, numbers: SimpleNamespace) -> None:
        values = [getattr(numbers, name) for name in self.names]
        if self._on_host:
            self.vector.numpy()[:] = values
        else:
            new = self.vector.new_full
            torch.stack([v if torch.is_tensor(v) else new((), v) for v in values], out=self.vector)
