"""The direction of `Auto`'s step for matrices: momentum, whitened on both sides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import Batch, Slot
from .._base.sharding import from_local, local, placed_like, whole
from .._engine import TINY, Scalar, capturing, on_host
from ._newton_schulz import product_dtype
from .auto_factors import Blocks, Lines, factor_shape

RMS = 0.25
"""The size of a direction's elements: that of Adam's on noisy gradients."""
SIZE_MEMORY = 0.9
"""A direction is divided by its recent peak size, so it fades when its gradients stop."""
BLOCK_PACE, LINE_PACE = 8, 2
"""At step t, a covariance averages over about the last t / pace steps."""
EARLY, LONGEST_WAIT = 8, 32
REFRESH = 2.0
LARGE = 1 << 15
"""From this many weights, a matrix's momentum is bfloat16, as are its products on a CPU."""
STACK = 1 << 20
"""Matrices of one shape are multiplied together, up to this many weights at a time."""

SIDES = ("left", "right")


def matrix_shape(param: Tensor) -> tuple[int, int] | None:
    """A tensor of two or more dimensions is a matrix, with a row for each output channel."""
    if param.ndim < 2 or param.numel() < 2:
        return None
    rows = next(length for length in param.shape if length > 1)
    return rows, param.numel() // rows * (2 if param.is_complex() else 1)


def factor_slots(param: Tensor, rows: int, columns: int) -> dict[str, Slot]:
    dtype = torch.promote_types(param.dtype.to_real(), torch.float32)
    # The age decides which work is done, so it must be readable without waiting for a device.
    slots = {"size": Slot(dtype, ()), "age": Slot(torch.float64, (), torch.device("cpu"))}
    for side, lengths in zip(SIDES, ((rows, columns), (columns, rows)), strict=True):
        slots[f"{side}_covariance"] = Slot(dtype, factor_shape(*lengths))
        slots[f"{side}_root"] = Slot(dtype, factor_shape(*lengths), fill=1.0)
    return slots


def start_factors(state: dict[str, Any]) -> None:
    for root in (state[f"{side}_root"] for side in SIDES):
        if root.ndim == 3:
            root.zero_().diagonal(0, 1, 2).fill_(1)


def is_due(age: int) -> bool:
    """Whether to refresh the roots: every √age steps or so, as the covariances settle."""
    if age > LONGEST_WAIT**2:
        return age % LONGEST_WAIT == 0
    return int(REFRESH * math.sqrt(age)) > int(REFRESH * math.sqrt(age - 1))


class Stack:
    """Matrices of one shape. Their states' factors become views of stacked tensors."""

    def __init__(self, members: list[int], batch: Batch) -> None:
        self.members, param = members, batch.params[members[0]]
        self.shape = rows, columns = matrix_shape(param)  # type: ignore[misc]
        self.stacked: dict[str, Tensor] = {}
        self._views = []
        with torch.inference_mode(False):
            for key, slot in factor_slots(param, rows, columns).items():
                stacked = torch.stack([batch.states[member][key] for member in members])
                self.stacked[key] = stacked = stacked.to(slot.device or batch.device, slot.dtype)
                for member, view in zip(members, stacked.detach(), strict=True):
                    batch.states[member][key] = view
                    self._views.append((member, key, view))
        self.ages = self.stacked.pop("age").numpy()
        self.size = self.stacked["size"].view(-1, 1, 1)
        self.sides: list[Any] = []
        for dim, side in enumerate(SIDES, 1):
            covariance, root = self.stacked[f"{side}_covariance"], self.stacked[f"{side}_root"]
            self.sides.append((Blocks if root.ndim == 4 else Lines)(covariance, root, dim))
        self.dtype = self.size.dtype
        if on_host(batch.device) and rows * columns >= LARGE and self.dtype == torch.float32:
            self.dtype = product_dtype(batch.device)

    def is_current(self, states: list[dict[str, Any]]) -> bool:
        return all(states[member][key] is view for member, key, view in self._views)

    def whiten(
        self, grads: Sequence[Tensor], momenta: Sequence[Tensor], t: Scalar, gate: Scalar
    ) -> Tensor:
        """Note the gradients of step `t` in the factors, and return the stacked directions."""
        grad, age = self._gather(grads), int(min(self.ages.tolist()))
        if isinstance(gate, Tensor):
            t, gate = torch.as_tensor(t).to(self.size), gate.to(self.size)
            grad = torch.where(gate > 0, grad, 0)
        # A CUDA graph replays one step's work, so that step has to do all of it.
        always = capturing(grad.device)
        for turn, (side, other) in enumerate((self.sides, self.sides[::-1])):
            if isinstance(side, Lines):
                side.observe(other.apply(grad), gate * LINE_PACE / (t - 1 + LINE_PACE))
            elif side.size > 1:
                if always or age <= EARLY or age % 2 == turn:
                    side.observe(other.apply(grad), gate * BLOCK_PACE / (t / 2 + BLOCK_PACE))
                if always or is_due(age):
                    side.refresh(gate)
        direction = self.sides[0].apply(self.sides[1].apply(self._gather(momenta)))
        size = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
        size = torch.maximum(size, self.size * SIZE_MEMORY).clamp_(min=TINY**0.5)
        self.size.lerp_(size, gate) if isinstance(gate, Tensor) else self.size.copy_(size)
        return direction.mul_(
            size.reciprocal_().mul_(RMS * math.sqrt(math.prod(self.shape))).to(self.dtype)
        )

    def _gather(self, tensors: Sequence[Tensor]) -> Tensor:
        stack = tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))
        stack = stack.reshape(-1, *self.shape)
        return stack if stack.dtype == self.dtype else stack.to(self.dtype)


class Whitener:
    """Finds the directions for a batch of matrices."""

    def __init__(self, batch: Batch) -> None:
        alike = defaultdict(list)
        for member, param in enumerate(batch.params):
            alike[param.shape].append(member)
        self.stacks = []
        for shape, members in alike.items():
            height = 1 if batch.peers else max(STACK // shape.numel(), 1)
            for first in range(0, len(members), height):
                self.stacks.append(Stack(members[first : first + height], batch))

    def is_current(self, batch: Batch) -> bool:
        return all(stack.is_current(batch.states) for stack in self.stacks)

    def directions(self, batch: Batch, t: Scalar, gate: Scalar) -> list[Tensor]:
        for stack in self.stacks:
            stack.ages += 1
        if batch.peers:
            return self._shared_among_ranks(batch, t, gate)
        weights, grads, momenta = map(batch.column, ("weight", "grad", "momentum"))
        directions: list[Any] = [None] * len(weights)
        for stack in self.stacks:
            members = stack.members
            found = stack.whiten(
                [grads[m] for m in members], [momenta[m] for m in members], t, gate
            )
            shape = weights[members[0]].shape
            parts = (
                [found.reshape(shape)] if len(members) == 1 else found.reshape(-1, *shape).unbind()
            )
            for member, part in zip(members, parts, strict=True):
                directions[member] = _laid_out_like(part, weights[member])
        return directions

    def _shared_among_ranks(self, batch: Batch, t: Scalar, gate: Scalar) -> list[Tensor]:
        """The ranks take one whole matrix each in turn. All keep its factors, for checkpoints."""
        group, directions = batch.peers[0], list(batch.column("weight"))
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        for first in range(0, len(self.stacks), ranks):
            turn = []
            for stack in self.stacks[first : first + ranks]:
                param = batch.params[member := stack.members[0]]
                columns = (batch.column(name)[member] for name in ("grad", "momentum"))
                turn.append((stack, param, [[whole(from_local(x, param))] for x in columns]))
            if rank < len(turn):
                stack, _, (grad, momentum) = turn[rank]
                mine = stack.whiten(grad, momentum, t, gate).contiguous()
            for owner, (stack, param, _) in enumerate(turn):
                found = (
                    mine
                    if owner == rank
                    else stack.size.new_empty(1, *stack.shape, dtype=stack.dtype)
                )
                for tensor in (found, *stack.stacked.values()):
                    dist.broadcast(tensor, group=group, group_src=owner)
                directions[stack.members[0]] = local(placed_like(found.view(param.shape), param))
        return directions


def _laid_out_like(direction: Tensor, weight: Tensor) -> Tensor:
    # The fused kernels need both in the same order.
    if weight.is_contiguous():
        return direction
    return torch.empty_like(weight, dtype=direction.dtype).copy_(direction)
