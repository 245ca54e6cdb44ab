"""Sorts parameters into buckets, and reuses the sorting for as long as nothing has changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import COUNTER
from .bucket import ParamBucket
from .hooks import OptimizerHooks
from .options import Group
from .sharding import is_flat_shard, process_groups
from .sparse import SparseBucket
from .state import check_shapes, check_trainable

_grad = attrgetter("grad")


class _Entry(NamedTuple):
    bucket: ParamBucket
    rows: list[int] | None
    """Where its members lie among the parameters. None if it has them all, in order."""
    buffers: tuple[str, ...]


class _Plan:
    """The buckets of some parameters of one group.

    It covers all that have had a gradient, so that it outlasts the steps which some sit out.
    """

    def __init__(self, params: Sequence[Tensor], members: list[int], entries: list[_Entry]) -> None:
        # Holding the parameters keeps their ids from being used again.
        self.params, self.members, self.entries = list(params), members, entries
        token = object()
        for entry in entries:
            entry.bucket.plan = token
        self._places = {
            row: (number, place)
            for number, entry in enumerate(entries)
            for place, row in enumerate(entry.rows or members)
        }

    def is_for(self, params: Sequence[Tensor], present: list[int] | None) -> bool:
        """Whether the parameters that have gradients are the ones that it knows in their places."""
        if present is None:
            return all(map(is_, self.params, params))
        return all(self.params[row] is params[row] for row in present)

    def open(
        self, owner: OptimizerHooks, group: Group, grads: list[Any], present: list[int] | None
    ) -> list[ParamBucket] | None:
        """The buckets of the `present` rows, or of all. None if the plan no longer fits."""
        if present == self.members or (present is None and len(grads) == len(self.members)):
            chosen: Any = [(entry, None) for entry in self.entries]
        elif len(self.entries) == 1 and self.entries[0].rows is None:
            chosen = [(self.entries[0], present)]
        else:
            places = defaultdict(list)
            for row in present or range(len(grads)):
                if (found := self._places.get(row)) is None:
                    return None
                places[found[0]].append(found[1])
            chosen = [(self.entries[n], sorted(places[n])) for n in sorted(places)]
        for (bucket, rows, buffers), active in chosen:
            if owner._buffers(group, bucket.members[0]) != buffers:
                return None
            if isinstance(bucket, SparseBucket):
                bucket.rows_only = owner._ignores_zeros(group)
            own = grads if rows is None else [grads[row] for row in rows]
            if not bucket.open(group, own, owner.state, active):
                return None
        return [entry.bucket for entry, _ in chosen]


class Planner:
    def __init__(self) -> None:
        self._plans: dict[tuple[int, int], _Plan] = {}
        self._rows = 0
        self._sparse: set[int] = set()

    def open(
        self, owner: OptimizerHooks, work: Sequence[tuple[Group, Sequence[Tensor]]]
    ) -> list[ParamBucket]:
        """Buckets of the parameters in `work` that have gradients. Raises before any write."""
        opened: list[list[ParamBucket]] = []
        stale = []
        for group, params in work:
            # Rounding can leave a scheduler's last rate a hair below zero.
            if not isinstance(group["lr"], Tensor) and not group["lr"] > -1e-12:
                owner._check_group(group)
            grads, present = list(map(_grad, params)), None
            if type(None) in map(type, grads):
                if is_flat_shard(params[0]):
                    grads = list(map(_gradient_of_shard, params))
                present = [row for row, grad in enumerate(grads) if grad is not None]
            if not (params if present is None else present):
                continue
            plan = self._plans.get(_key(params))
            plan = plan if plan and plan.is_for(params, present) else None
            opened.append((plan and plan.open(owner, group, grads, present)) or [])
            if not opened[-1]:
                members = _members(owner, group, params, grads, plan)
                stale.append((opened[-1], group, params, grads, present, members))
        for _, group, params, _, _, members in stale:
            _check(owner, group, params, members)
        for buckets, group, params, grads, present, members in stale:
            plan = _Plan(params, members, self._sort(owner, group, params, grads, members))
            buckets += plan.open(owner, group, grads, present) or []
            self._remember(owner, plan)
        return [bucket for buckets in opened for bucket in buckets]

    def _sort(
        self,
        owner: OptimizerHooks,
        group: Group,
        params: Sequence[Tensor],
        grads: list[Any],
        members: list[int],
    ) -> list[_Entry]:
        kinds: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for row in members:
            param, grad = params[row], grads[row]
            slots, state = owner._slots(group, param), owner.state.get(param, {})
            keys = tuple(key for key, slot in slots.items() if slot.shape is None or key == COUNTER)
            fresh = any(key not in state for key in keys if key != COUNTER)
            owner._complete_state(group, param)
            if grad is not None:
                dense = grad.layout == torch.strided
                (self._sparse.discard if dense else self._sparse.add)(id(param))
            numbers = tuple((key, slot) for key, slot in slots.items() if slot.in_rules)
            alike = (param.device, param.dtype, type(param), process_groups(param))
            kinds[keys, numbers, fresh, id(param) in self._sparse, alike].append(row)
        entries = []
        for (keys, numbers, fresh, sparse, *_), rows in kinds.items():
            for some in owner._partition(group, params, rows):
                bucket = (SparseBucket if sparse else ParamBucket)(
                    [params[row] for row in some],
                    keys,
                    dict(numbers),
                    owner.executor,
                    fresh=fresh,
                    keeps_idle=owner._spec.keeps_idle,
                )
                in_order = some == list(range(len(params)))
                buffers = owner._buffers(group, params[some[0]])
                entries.append(_Entry(bucket, None if in_order else some, buffers))
        return entries

    def _remember(self, owner: OptimizerHooks, plan: _Plan) -> None:
        key = _key(plan.params)
        self._rows += 0 if key in self._plans else len(plan.params)
        # Callers that keep replacing parameters must not pile up plans.
        known = max(sum(len(group["params"]) for group in owner.param_groups), len(owner.state))
        if self._rows > 3 * known + 8:
            self._plans, self._rows = {}, len(plan.params)
        self._plans[key] = plan
        if any(entry.bucket.fresh for entry in plan.entries):
            # It has served its one step, and only its members are of use to the next plan.
            self._plans[key] = _Plan(plan.params, plan.members, [])


def _key(params: Sequence[Tensor]) -> tuple[int, int]:
    return id(params[0]), len(params)


def _gradient_of_shard(param: Tensor) -> Tensor | None:
    """FSDP1 gives an empty shard no gradient, but every rank must join in the step's sums."""
    empty = param.requires_grad and not param.numel()
    return param.detach() if empty and param.grad is None else param.grad


def _members(
    owner: OptimizerHooks,
    group: Group,
    params: Sequence[Tensor],
    grads: list[Any],
    old: _Plan | None,
) -> list[int]:
    """Idle parameters join by their state where they count, so that a resumed run plans alike."""
    before = set(old.members if old else ())

    def stays(row: int) -> bool:
        state, buffers = owner.state.get(params[row], ()), owner._buffers(group, params[row])
        return (owner._spec.keeps_idle or row in before) and all(key in state for key in buffers)

    return [row for row, grad in enumerate(grads) if grad is not None or stays(row)]


def _check(owner: OptimizerHooks, group: Group, params: Sequence[Tensor], rows: list[int]) -> None:
    if owner._is_flattened():
        if owner._spec.needs_matrices:
            raise RuntimeError(
                f"{type(owner).__name__} works on whole matrices, and these weights have been "
                "flattened, as DeepSpeed's ZeRO and FSDP1 do. Shard with FSDP2 (fully_shard), or "
                "use an elementwise optimizer such as coinstep.Prodigy or coinstep.AdamW"
            )
        # DeepSpeed replaces the parameters, and unused state for the old ones could not be saved.
        for param in owner.state.keys() - set(owner._params()):
            if not owner.state[param].get(COUNTER, 1):
                del owner.state[param]
    # ZeroRedundancyOptimizer loads state without calling load_state_dict.
    owner._migrate(group, [(p, state) for p in params if (state := owner.state.get(p))])
    for param in map(params.__getitem__, rows):
        check_trainable(param)
        check_shapes(owner.state.get(param, {}), param, owner._slots(group, param))
