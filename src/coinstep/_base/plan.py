"""Sorts parameters into batches, and reuses the sorting for as long as nothing has changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._engine import COUNTER
from .batch import Batch
from .options import Group
from .sharding import process_groups
from .sparse import SparseBatch
from .state import check_shapes, check_trainable, complete

if TYPE_CHECKING:
    from .optimizer import Optimizer


class _Entry(NamedTuple):
    batch: Batch
    rows: list[int]
    buffers: tuple[str, ...]


class Planner:
    def __init__(self) -> None:
        self._plans: dict[tuple[int, ...], list[_Entry]] = {}
        self._rows = 0

    def open(
        self, optimizer: Optimizer, work: Sequence[tuple[Group, Sequence[Tensor]]]
    ) -> list[Batch]:
        """Batches of the parameters in `work` that have gradients. Raises before any write."""
        opened, stale = [], []
        for group, params in work:
            # Rounding can leave a scheduler's last rate a hair below zero.
            if not isinstance(group["lr"], Tensor) and not group["lr"] > -1e-12:
                optimizer._check_group(group)
            grads = [param.grad for param in params]
            if type(None) in map(type, grads):
                params = [p for p, grad in zip(params, grads, strict=True) if grad is not None]
                grads = [grad for grad in grads if grad is not None]
            if not params:
                continue
            plan = self._plans.get(tuple(map(id, params)))
            if plan is None or not _open(optimizer, plan, group, params, grads):
                plan = []
                stale.append((plan, group, params, grads))
            opened.append(plan)

        for _, group, params, _ in stale:
            for param in params:
                check_trainable(param)
                # ZeroRedundancyOptimizer loads state without calling load_state_dict.
                optimizer._migrate(group, param, optimizer.state.get(param, {}))
                check_shapes(optimizer.state.get(param, {}), param, optimizer._slots(group, param))
        for plan, group, params, grads in stale:
            plan += _sort(optimizer, group, params)
            _open(optimizer, plan, group, params, grads)
            self._remember(optimizer, params, plan)
        return [entry.batch for plan in opened for entry in plan]

    def _remember(self, optimizer: Optimizer, params: Sequence[Tensor], plan: list[_Entry]) -> None:
        key = tuple(map(id, params))
        self._rows -= len(params) if self._plans.pop(key, None) else 0
        if any(entry.batch.fresh for entry in plan):
            return
        # Which gradients are None may differ on every step, so the plans must not pile up.
        if self._rows > 4 * len(optimizer.state) + 64:
            self._plans, self._rows = {}, 0
        self._plans[key] = plan
        self._rows += len(params)


def _open(
    optimizer: Optimizer,
    plan: list[_Entry],
    group: Group,
    params: Sequence[Tensor],
    grads: list[Any],
) -> bool:
    states = [state or {} for state in map(optimizer.state.get, params)]
    for batch, rows, buffers in plan:
        if optimizer._buffers(group, batch.params[0]) != buffers:
            return False
        if isinstance(batch, SparseBatch):
            batch.rows_only = optimizer._ignores_zeros(group)
        if len(plan) == 1 and rows == list(range(len(rows))):
            return batch.open(group, grads, states)
        if not batch.open(group, [grads[i] for i in rows], [states[i] for i in rows]):
            return False
    return True


def _sort(optimizer: Optimizer, group: Group, params: Sequence[Any]) -> list[_Entry]:
    kinds: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row, param in enumerate(params):
        slots, state = optimizer._slots(group, param), optimizer.state.get(param, {})
        keys = tuple(name for name, slot in slots.items() if slot.shape is None or name == COUNTER)
        fresh = any(key not in state for key in keys if key != COUNTER)
        complete_state(optimizer, group, param)
        sparse = param.grad.layout != torch.strided
        alike = (param.device, param.dtype, type(param), process_groups(param))
        kinds[keys, fresh, sparse, alike, optimizer._kind(group, param)].append(row)
    plan = []
    for (keys, fresh, sparse, *_), rows in kinds.items():
        for some in optimizer._split(group, params, rows):
            members, kind = [params[row] for row in some], SparseBatch if sparse else Batch
            batch = kind(members, keys, optimizer.executor, fresh=fresh)
            plan.append(_Entry(batch, some, optimizer._buffers(group, members[0])))
    return plan


def complete_state(optimizer: Optimizer, group: Group, param: Tensor) -> None:
    slots = optimizer._slots(group, param)
    # An empty entry would make torch's distributed checkpoints load nothing.
    if slots:
        state = optimizer.state[param]
        new = not state
        for ledger in optimizer._ledgers_of(group):
            state.update(ledger.entries)
            slots = {key: slot for key, slot in slots.items() if key not in ledger.entries}
        complete(state, param, slots)
        if new:
            optimizer._start(group, param)
