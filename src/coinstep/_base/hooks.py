"""What an optimizer declares and defines, and the making of its state from that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import COUNTER, NARROW, choose, on_host, widest_float
from .bucket import ParamBucket
from .options import COMMON, Check, Group
from .sharding import is_flat_shard
from .shared import SharedScalars, saved_scalars
from .state import Entries, Slot, complete, number_slot, state_dtype

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Spec:
    """The facts about an optimizer that the base needs."""

    ranges: Mapping[str, Check] = field(default_factory=dict)
    """Checks for the options that `options.COMMON` lacks."""
    model_wide: tuple[str, ...] = ()
    """Options that all groups must agree on."""
    optional: tuple[str, ...] = ()
    """Options and state keys that a checkpoint may lack."""
    like_torch: bool = False
    """Whether state takes no more room than in torch.optim, even for 16-bit weights."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The first values of the numbers that all parameters share."""
    scalars_by_group: bool = False
    """Whether each group has its own."""
    needs_all_gradients: bool = False
    """Whether no weight may move before the backward pass has ended."""
    needs_matrices: bool = False
    """Whether to refuse weights that a sharding library has flattened."""
    keeps_idle: bool = False
    """Whether a bucket keeps the parameters that have no gradient in a step, as `bucket.idle`."""


class OptimizerHooks(torch.optim.Optimizer):
    """A subclass must define `_buffers` and `_update`. docs/extending.md explains each hook."""

    compact: bool
    executor: str
    _spec: ClassVar[Spec] = Spec()
    _held_scalars: dict[int, SharedScalars]
    _had_matrices = False

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        """The state keys that hold a number per weight, and "step" if the rule counts steps."""
        raise NotImplementedError

    def _update(self, buckets: list[ParamBucket]) -> None:
        """Run the rules."""
        raise NotImplementedError

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        """All of a parameter's state. A subclass can add slots of other shapes, or change some."""
        like_torch = self._spec.like_torch
        dtype = state_dtype(param.dtype, compact=self.compact, like_torch=like_torch)
        slots = dict.fromkeys(self._buffers(group, param), Slot(dtype))
        # The count seeds stochastic rounding, and in float32 it would stop at 2**24.
        seeds = param.dtype in NARROW or (dtype in NARROW and bool(slots))
        if (seeds and "taken" not in self._spec.scalars) or COUNTER in slots:
            fused = not on_host(param.device) and (
                group.get("capturable") or choose(self.executor, param.device.type)[1] == "triton"
            )
            device = param.device if fused else _CPU
            wide = seeds or not like_torch or torch.get_default_dtype() == torch.float64
            slots[COUNTER] = Slot(widest_float(device) if wide else torch.float32, (), device)
        return slots | dict.fromkeys(self._spec.scalars, number_slot(param))

    def _check_group(self, group: Group) -> None:
        """Raise a ValueError if a group's options are wrong."""
        for name, check in {**COMMON, **self._spec.ranges}.items():
            if name in group:
                check(name, group[name])

    def _partition(
        self, group: Group, params: Sequence[Tensor], rows: list[int]
    ) -> list[list[int]]:
        """Cut into buckets the `rows` of `params` that one kernel could serve."""
        return [rows]

    def _ignores_zeros(self, group: Group) -> bool:
        """Whether a weight with zero gradient keeps its value and its state."""
        return False

    def _migrate(self, group: Group, entries: Entries) -> None:
        """Rewrite a group and its parameters' states, if a peer or an earlier format saved them.

        Distributed checkpoints drop the format's number, so this must go by the keys.
        """

    def _finish_step(self) -> None:
        """Runs once at the end of a step, however many calls of `_update` the step took."""

    def _reset_caches(self) -> None:
        """Drop what was derived from the state, which has been replaced."""
        self._held_scalars = {}

    # What a subclass can call.

    def _scalars(self, group: Group | None = None) -> SharedScalars:
        """The model's shared numbers, or those of `group`.

        DeepSpeed steps one flat tensor at a time. Each then has its own, which count it once.
        """
        groups = self.param_groups if group is None else [group]
        for each in groups:
            if each["params"]:
                break
        found = self._held_scalars.get(place := id(each["params"][0]))
        if found is None or not found.is_current(self.state):
            params = [param for each in groups for param in each["params"]]
            found = SharedScalars(self._spec.scalars, params, self.state, self.executor)
            held = {key: old for key, old in self._held_scalars.items() if old.anchor in self.state}
            self._held_scalars = {**held, place: found}
        return found

    def _saved_scalars(self) -> Any:
        """The model's shared numbers as floats, for use outside a step."""
        return saved_scalars(self._spec.scalars, self._params(), self.state)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _is_flattened(self) -> bool:
        """Whether FSDP1 or DeepSpeed has turned the model's matrices into flat shards."""
        shards = list(filter(is_flat_shard, params := self._params()))
        return (self._had_matrices or bool(shards)) and all(p.ndim < 2 for p in shards or params)

    def _complete_state(self, group: Group, param: Tensor) -> None:
        """Make what a parameter's state lacks, all at once, so that no interrupt leaves a part."""
        # An empty entry would make torch's distributed checkpoints load nothing.
        if slots := self._slots(group, param):
            state = dict(self.state.get(param, ()))
            if shared := self._spec.scalars:
                state |= self._scalars(group if self._spec.scalars_by_group else None).entries
            complete(state, param, {key: slot for key, slot in slots.items() if key not in shared})
            self.state[param].update(state)
