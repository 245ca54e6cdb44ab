"""Parameters of one group that an optimizer can treat alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._engine import SEED, Rule, Scalar, Table, move, on_host
from .options import Group
from .sharding import add_over, is_sharded, local, placed_like, process_groups, sum_over
from .state import Entries, Slot, StackedState


class ParamBucket:
    """The rules that it runs see `weight`, `grad` and the state tensors as attributes."""

    group: Group
    params: list[Tensor]
    """The members that take part in this step."""
    states: list[dict[str, Any]]
    lr: Scalar
    accepted: Scalar = True
    """The guard's verdict on this step."""
    seed: Scalar = None
    """The step's number, if the parameters don't count their own steps."""
    plan: object
    """The same for the buckets that were sorted together."""

    def __init__(
        self,
        members: list[Tensor],
        keys: tuple[str, ...],
        numbers: dict[str, Slot],
        executor: str,
        *,
        fresh: bool,
        keeps_idle: bool,
    ) -> None:
        self.members, self.keys, self.executor = members, keys, executor
        self.fresh = fresh
        """Whether the state was made for this very step."""
        self.idle: Sequence[int] = ()
        """The `params` whose gradient is a stand-in, which must not be used."""
        self.device = members[0].device
        self.shard_groups = process_groups(members[0])
        self._wrapped = is_sharded(members[0]) or members[0].is_complex()
        self._keeps_idle, self._number_slots = keeps_idle, numbers
        self._numbers: StackedState | None = None
        self._names = ("weight", "grad", *keys)
        self._getters = [itemgetter(key) for key in keys]
        self._tables: dict[tuple[str, ...], Table] = {}
        self._columns: list[Sequence[Tensor]] = []
        self._divisible = False
        self._counted = self._asked = False
        self._unseen = set(map(id, members))
        self._extra: Mapping[str, Sequence[Tensor]] | None = None
        self._per_tensor: Mapping[str, Tensor] | None = None

    def open(
        self,
        group: Group,
        grads: list[Any],
        states: Mapping[Tensor, dict[str, Any]],
        active: list[int] | None,
    ) -> bool:
        """Take this step's tensors. False if they no longer match what the bucket was made for.

        There is a gradient for each member, or else for those that are `active`.
        """
        params, self.idle = self.members, ()
        if active is not None and (self._keeps_idle or not self._divisible):
            stand_ins = [p.detach() if g is None else g for p, g in zip(params, grads, strict=True)]
            if not self.open(group, stand_ins, states, None):
                return False
            if self._keeps_idle:
                self.idle = [row for row, grad in enumerate(grads) if grad is None]
                return True
            self._tables[()].guard_rows()
            self._divisible = True
        if active is not None:
            params, grads = [params[row] for row in active], [grads[row] for row in active]
        # Hashing a tensor is slow enough to show in plain SGD, which has no state.
        held: list[Any] = list(map(states.get, params)) if self.keys else [{}] * len(params)
        try:
            columns = [params, grads, *(list(map(get, held)) for get in self._getters)]
        except (KeyError, TypeError):
            return False
        if self._number_slots:
            self._numbers = self._numbers or StackedState(held, self._number_slots, self.device)
            if not self._numbers.holds(active[0] if active else 0, held[0]):
                return False
        self.group, self.params, self.states, self._counted = group, params, held, False
        self.lr, self.accepted, self.seed = move(group["lr"], self.device), True, None
        return self._bind(columns, active)

    @property
    def gate(self) -> Scalar:
        """Open if the step is `accepted`, unless the rate is a tensor that holds zero."""
        accepted = move(self.accepted, self.device)
        return accepted * (self.lr > 0) if isinstance(self.lr, Tensor) else accepted

    @property
    def some_may_sit_out(self) -> bool:
        """True if some `params` are `idle`, or the step is not known to be `accepted`."""
        return bool(self.idle) or isinstance(self.accepted, Tensor) or self._is_refused()

    def newcomers(self, *markers: str) -> Entries:
        """The `params` that may be taking their first step, with their states.

        One that has started has no zero among the numbers `markers`. Where those can't be read
        without waiting, any parameter that is new to this bucket may be one, as after a load.
        """
        if not self._unseen or self._is_refused():
            return []
        self._asked = True

        def may_be_new(state: dict[str, Any]) -> bool:
            known = [state[key] for key in markers if on_host(state[key].device)]
            return not known or not all(known)

        entries = zip(self.params, self.states, strict=True)
        return [(p, state) for p, state in entries if id(p) in self._unseen and may_be_new(state)]

    def resolution(self, name: str) -> float | None:
        """The relative spacing of a column's numbers, if they have only 16 bits."""
        dtype = self.column(name)[0].dtype
        return torch.finfo(dtype).eps if dtype.itemsize == 2 else None

    def column(self, name: str) -> Sequence[Tensor]:
        """This rank's part of each tensor in a column, complex ones as their real views."""
        return self._columns[self._names.index(name)]

    def run(
        self,
        rule: Rule,
        /,
        *,
        gate: Scalar = True,
        extra: Mapping[str, Sequence[Tensor]] | None = None,
        per_tensor: Mapping[str, Tensor] | None = None,
        out: Tensor | None = None,
        **options: Any,
    ) -> list[Scalar]:
        """Apply `rule` wherever `gate` holds, and return the totals of its terms over all shards.

        `extra` adds columns for this pass, shaped like the ones that `column` returns. With it,
        `per_tensor` adds vectors that hold a number for each parameter. `out`, a matrix of terms
        by parameters, takes each parameter's own sums in place of the totals.
        """
        table = self._tables[()] if extra is None else self._table_with(extra, per_tensor)
        if out is not None and self.shard_groups:
            # A rank whose shard is empty writes nothing.
            out.zero_()
        if self.seed is not None:
            options[SEED] = self.seed
        sums = table.run(rule, options, gate, not self._counted, out)
        self._counted |= table.wrote
        if out is not None and self.shard_groups:
            out.copy_(sum_over(self.shard_groups, out.clone(memory_format=torch.contiguous_format)))
        return (
            add_over(self.shard_groups, sums, self.device) if self.shard_groups and sums else sums
        )

    def close(self) -> None:
        # Kernels write behind autograd's back, which would give wrong gradients with no error.
        torch.autograd.graph.increment_version(self.params)
        if self._asked and not self._is_refused():
            self._unseen.difference_update(map(id, self.params))
        self._asked = False
        self._columns = []
        self.release()

    def release(self) -> None:
        """Let go of the tensors of the last pass. No pass may follow in this step."""
        self._extra = None
        for table in self._tables.values():
            table.release()

    def _is_refused(self) -> bool:
        """On an accelerator, nobody knows in time."""
        return not isinstance(self.accepted, Tensor) and not self.accepted

    def _bind(self, columns: list[Any], active: list[int] | None) -> bool:
        if self._wrapped:
            columns[1] = list(map(placed_like, columns[1], self.params))
            columns = [list(map(_unwrap, column)) for column in columns]
        self._columns, self._extra = columns, None
        if table := self._tables.get(()):
            return table.rebind(columns, active)
        numbers = self._numbers.tensors if self._numbers else {}
        numbers = {key: vector[active] for key, vector in numbers.items()} if active else numbers
        named = dict(zip(self._names, columns, strict=True))
        self._tables[()] = Table(named, self.executor, numbers)
        return True

    def _table_with(
        self, extra: Mapping[str, Sequence[Tensor]], per_tensor: Mapping[str, Tensor] | None
    ) -> Table:
        key = ("per tensor", *extra)
        table = self._tables.get(key) if per_tensor is self._per_tensor else None
        if table is not None and extra is self._extra:
            return table
        columns = [*self._columns, *extra.values()]
        if table is None or not table.rebind(columns):
            named = dict(zip((*self._names, *extra), columns, strict=True))
            table = self._tables[key] = Table(named, self.executor, per_tensor)
        self._extra, self._per_tensor = extra, per_tensor
        return table


def with_nonzero_lr(buckets: list[ParamBucket]) -> list[ParamBucket]:
    """A group at lr=0 can't move, so it must not learn from standing still either."""
    return [bucket for bucket in buckets if isinstance(bucket.lr, Tensor) or bucket.lr > 0]


def _unwrap(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.detach().resolve_conj())
