"""What an optimizer declares about its state, and the making of that state."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import COUNTER, NARROW, choose, on_host, widest_float
from .ledger import Ledger, saved_numbers
from .options import COMMON, Check, Group
from .state import Slot, complete, number_slot, state_dtype

_CPU = torch.device("cpu")


class Stateful(torch.optim.Optimizer):
    """The hooks that planning and checkpoints call. docs/extending.md explains each."""

    compact: bool
    executor: str

    _ranges: ClassVar[Mapping[str, Check]] = {}
    """Checks for the options that `options.COMMON` lacks."""
    _model_wide: ClassVar[tuple[str, ...]] = ()
    """Options that all groups must agree on."""
    _optional_options: ClassVar[tuple[str, ...]] = ()
    """Group keys that a checkpoint may lack."""
    _optional_state: ClassVar[tuple[str, ...]] = ()
    """State keys that an option switches on, so that a checkpoint may or may not hold them."""
    _like_torch: ClassVar[bool] = False
    """Whether state takes no more room than in torch.optim, even for 16-bit weights."""
    _shared_start: ClassVar[Mapping[str, float]] = {}
    """The first values of the model's ledger."""
    _group_start: ClassVar[Mapping[str, float]] = {}
    """The first values of each group's ledger."""
    _keeps_idle: ClassVar[bool] = False
    """Whether a batch keeps the parameters that have no gradient in a step, as `batch.idle`."""

    _ledgers: dict[int, Ledger]

    # What a subclass defines.

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        """The state keys that hold a number per weight, and "step" if the rule counts steps."""
        raise NotImplementedError

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        """All of a parameter's state. A subclass can add slots of other shapes, or change some."""
        compact = self._is_compact(param)
        dtype = state_dtype(param.dtype, compact=compact, like_torch=self._like_torch)
        slots = dict.fromkeys(self._buffers(group, param), Slot(dtype))
        # The count seeds stochastic rounding, and in float32 it would stop at 2**24.
        seeds = param.dtype in NARROW or (dtype in NARROW and bool(slots))
        if seeds or COUNTER in slots:
            fused = not on_host(param.device) and (
                group.get("capturable") or choose(self.executor, param.device.type)[1] == "triton"
            )
            device = param.device if fused else _CPU
            wide = seeds or not self._like_torch or torch.get_default_dtype() == torch.float64
            slots[COUNTER] = Slot(widest_float(device) if wide else torch.float32, (), device)
        return slots | dict.fromkeys((*self._shared_start, *self._group_start), number_slot(param))

    def _is_compact(self, param: Tensor) -> bool:
        """Whether a parameter's state takes half the bytes."""
        return self.compact

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        """Parameters of different kinds go in different batches."""
        return None

    def _split(self, group: Group, params: Sequence[Tensor], rows: list[int]) -> list[list[int]]:
        """Order the `rows` of `params` that are of one kind, and cut them into batches."""
        return [rows]

    def _ignores_zeros(self, group: Group) -> bool:
        """Whether a weight with zero gradient keeps its value and its state."""
        return False

    def _check_group(self, group: Group) -> None:
        for name, check in {**COMMON, **self._ranges}.items():
            if name in group:
                check(name, group[name])

    def _check_params(self) -> None:
        """Refuse parameters that can't be trained. It runs before any state is made for them."""

    def _adopt(self, group: Group, entries: list[tuple[Tensor, dict[str, Any]]]) -> None:
        """Rewrite a saved group and its parameters' states, before they are checked and loaded."""

    def _migrate(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        """Rewrite a parameter's state, if it is in an earlier format.

        Distributed checkpoints drop the format's number, so this must go by the state's keys.
        """

    # What a subclass can call.

    def _ledger(self, group: Group | None = None) -> Ledger:
        """The model's ledger, or that of `group`.

        DeepSpeed steps one flat tensor at a time. Each then has a ledger, which counts it once.
        """
        groups = self.param_groups if group is None else [group]
        for each in groups:
            if each["params"]:
                break
        ledger = self._ledgers.get(place := id(each["params"][0]))
        if ledger is None or not ledger.is_current(self.state):
            start = self._shared_start if group is None else self._group_start
            ledger = Ledger(start, [param for g in groups for param in g["params"]], self.state)
            held = {key: old for key, old in self._ledgers.items() if old.anchor in self.state}
            self._ledgers = {**held, place: ledger}
        return ledger

    def _saved_numbers(self) -> Any:
        """The model's ledger as floats, for use outside a step."""
        params = [param for group in self.param_groups for param in group["params"]]
        return saved_numbers(self._shared_start, params, self.state)

    def _complete_state(self, group: Group, param: Tensor) -> None:
        """Make what a parameter's state lacks, all at once, so that no interrupt leaves a part."""
        # An empty entry would make torch's distributed checkpoints load nothing.
        if slots := self._slots(group, param):
            state = dict(self.state.get(param, ()))
            shared = self._shared_start or self._group_start
            if shared:
                state |= self._ledger(None if self._shared_start else group).entries
            complete(state, param, {key: slot for key, slot in slots.items() if key not in shared})
            self.state[param].update(state)
