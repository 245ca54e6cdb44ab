"""Numbers that evolve for a whole model or a whole group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._engine import FloatOps, Mirror, Rule, Scalar, Table, on_host, widest_float

States = Mapping[Tensor, dict[str, Any]]


def _holders(start: Mapping[str, float], params: Sequence[Tensor], states: States) -> list[Tensor]:
    """Empty parameters come last, since FSDP1 loads nothing into their state."""
    holders = [param for param in params if start.keys() <= states.get(param, {}).keys()]
    return sorted(holders, key=lambda param: not param.numel())


def saved_scalars(start: Mapping[str, float], params: Sequence[Tensor], states: States) -> Any:
    """The numbers that these parameters' states hold, as floats. It waits for the device."""
    held = next((states[param] for param in _holders(start, params, states)), start)
    return SimpleNamespace(**{name: float(held[name]) for name in start})


class SharedScalars:
    """Named numbers in one vector. Each parameter's state holds a 0-d view of each.

    Per-parameter state is the only place that sharded optimizers and distributed checkpoints
    save reliably.
    """

    def __init__(
        self, start: Mapping[str, float], params: Sequence[Tensor], states: States, executor: str
    ) -> None:
        self.names, self._executor = tuple(start), executor
        holders = _holders(start, params, states)
        self.anchor = (holders or params)[0]
        self.device = self.anchor.device
        self._on_host = on_host(self.device)
        held: Any = states[holders[0]] if holders else start
        self.vector, self.entries = self._allocate(self.names)
        for name, entry in self.entries.items():
            entry.copy_(held[name]) if torch.is_tensor(held[name]) else entry.fill_(held[name])
        self._mirror = Mirror()
        self._tables: dict[tuple[str, ...], tuple[Table, Any]] = {}
        for param in holders:
            states[param].update(self.entries)

    def is_current(self, states: States) -> bool:
        """False once the state has been replaced, cleared or left behind on another device."""
        held = states.get(self.anchor, {}).get(self.names[0])
        return held is self.entries[self.names[0]] and self.anchor.device == self.device

    def read(self) -> Any:
        """The numbers as attributes: floats on the CPU, and live 0-d views on an accelerator."""
        return self._named(self.vector.tolist() if self._on_host else [*self.entries.values()])

    def recent(self) -> Any:
        """The numbers as floats, with no waiting. On an accelerator they may be some steps old."""
        return self._named(self._mirror.read(self.vector))

    def update(self, rule: Rule, outputs: tuple[str, ...] = (), /, **options: Scalar) -> Any:
        """Run `rule` on the numbers, and return them beside the `outputs` that it sets.

        On an accelerator that is one kernel, and the results hold until the next update.
        """
        if self._on_host:
            numbers = self._named(self.vector.tolist())
            for name, option in options.items():
                if isinstance(option, Tensor):
                    options[name] = option.item()
            rule(FloatOps, numbers, **options)
            self.vector.numpy()[:] = [getattr(numbers, name) for name in self.names]
            return numbers
        if outputs not in self._tables:
            views = self.entries | self._allocate(outputs)[1]
            table = Table({name: [view] for name, view in views.items()}, self._executor)
            self._tables[outputs] = table, SimpleNamespace(**views)
        table, numbers = self._tables[outputs]
        table.run(rule, options)
        return numbers

    def _allocate(self, names: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.inference_mode(False):
            vector = torch.zeros(len(names), dtype=widest_float(self.device), device=self.device)
            return vector, dict(zip(names, vector, strict=True))

    def _named(self, values: Sequence[Scalar]) -> SimpleNamespace:
        numbers = SimpleNamespace()
        vars(numbers).update(zip(self.names, values, strict=False))
        return numbers


def commit(ops: Any, x: Any, accepted: Scalar, **new: Scalar) -> None:
    """In a rule, set these numbers if the step is accepted."""
    for name, value in new.items():
        setattr(x, name, ops.where(accepted, value, getattr(x, name)))
