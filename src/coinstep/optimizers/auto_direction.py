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
from .auto_factors import Blocks, Lines, cast, factor_shapes

RMS = 0.25
"""The size of a direction's elements: that of Adam's on noisy gradients."""
LOOK_AHEAD = 0.15
"""The share of the latest gradient that joins the momentum, as in Nesterov's method."""
PEAK_MEMORY = 0.85
"""A direction is divided by its recent peak norm, so that it fades when its gradients stop."""
EARLY = 6
"""For this many steps both sides are refreshed every time. After that they take turns."""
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
    slots = {
        "peak": Slot(dtype, ()),
        "stride": Slot(dtype, (), fill=1.0),
        # It decides which work is done, so it must be readable without waiting for a device.
        "age": Slot(torch.float64, (), torch.device("cpu")),
    }
    for side, lengths in zip(SIDES, ((rows, columns), (columns, rows)), strict=True):
        for name, shape in factor_shapes(*lengths).items() if lengths[0] > 1 else ():
            slots[f"{side}_{name}"] = Slot(dtype, shape, fill=float(name == "root"))
    return slots


def start_factors(state: dict[str, Any]) -> None:
    for side in SIDES:
        if f"{side}_steadiness" in state:
            state[f"{side}_root"].zero_().diagonal(0, 1, 2).fill_(1)


def refreshes_by(age: int) -> int:
    """Roots are found less often as the covariances settle, and at least every 100 steps."""
    return int(math.sqrt(age) + age / 100)


class Stack:
    """Matrices of one shape. The factors in their states become views of stacked tensors."""

    def __init__(self, members: list[int], batch: Batch) -> None:
        self.members, param = members, batch.params[members[0]]
        self.shape: tuple[int, int] = matrix_shape(param)  # type: ignore[assignment]
        self.stacked: dict[str, Tensor] = {}
        self._views = []
        with torch.inference_mode(False):
            for key, slot in factor_slots(param, *self.shape).items():
                stacked = torch.stack([batch.states[member][key] for member in members])
                self.stacked[key] = stacked = stacked.to(slot.device or batch.device, slot.dtype)
                for member, view in zip(members, stacked.detach(), strict=True):
                    batch.states[member][key] = view
                    self._views.append((member, key, view))
        self.ages = self.stacked.pop("age").numpy()
        self.peak, self.stride = (self.stacked[key].view(-1, 1, 1) for key in ("peak", "stride"))
        self.sides: list[Blocks | Lines] = []
        for dim, side in enumerate(SIDES, 1):
            if held := [value for key, value in self.stacked.items() if key.startswith(side)]:
                self.sides.append((Blocks if len(held) == 3 else Lines)(dim, *held))
        self.norm = RMS * math.sqrt(math.prod(self.shape))
        # Products with a short side are bound by memory, and would only pay for the conversions.
        heavy = math.prod(self.shape) >= LARGE and min(self.shape) >= 32
        narrow = heavy and on_host(batch.device) and self.peak.dtype == torch.float32
        self.dtype = product_dtype(batch.device) if narrow else self.peak.dtype

    def is_current(self, states: list[dict[str, Any]]) -> bool:
        return all(states[member][key] is view for member, key, view in self._views)

    def whiten(
        self, grads: Sequence[Tensor], momenta: Sequence[Tensor], t: Scalar, gate: Scalar
    ) -> Tensor:
        """Note the gradients of step `t` in the factors, and return the stacked directions."""
        grad = self._gather(grads)
        if isinstance(gate, Tensor):
            gate = gate.to(self.peak)
            grad = torch.where(gate > 0, grad, 0)
        self._observe(grad, t.to(self.peak) if isinstance(t, Tensor) else t, gate)
        direction = self._gather(momenta).lerp(grad, LOOK_AHEAD)
        for side in self.sides:
            direction = side.apply(direction)
        norm = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
        peak = torch.maximum(self.peak * PEAK_MEMORY, norm)
        self.peak.copy_(torch.where(gate > 0, peak, self.peak) if torch.is_tensor(gate) else peak)
        scale = self.stride.div(peak.clamp_(min=TINY**0.5)).mul_(self.norm)
        return direction.mul_(cast(scale, self.dtype))

    def _observe(self, grad: Tensor, t: Scalar, gate: Scalar) -> None:
        age = int(min(self.ages.tolist()))
        # A CUDA graph replays one step's work, so that step has to do all of it.
        always = age <= EARLY or capturing(grad.device)
        for turn, side in enumerate(self.sides):
            if isinstance(side, Blocks) and not always and age % 2 != turn:
                continue
            seen = self.sides[1 - turn].apply(grad) if len(self.sides) == 2 else grad
            if isinstance(side, Lines):
                # Rare rows need a long memory: half the run so far, up to 2,000 steps or so.
                side.observe(seen, gate * (2 / (t + 1.001) + 0.0005))
                continue
            # An eighth of the run so far, up to 500 steps or so.
            side.observe(seen, gate * (8 / (t + 8) + 0.004))
            if always or refreshes_by(age) > refreshes_by(age - 2):
                side.refresh(seen, gate)

    def _gather(self, tensors: Sequence[Tensor]) -> Tensor:
        stack = tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))
        return cast(stack.reshape(-1, *self.shape), self.dtype)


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

    def youngest(self) -> float:
        return min(min(stack.ages.tolist()) for stack in self.stacks)

    def directions(self, batch: Batch, t: Scalar, gate: Scalar) -> list[Tensor]:
        for stack in self.stacks:
            stack.ages += 1
        if batch.peers:
            return self._shared_among_ranks(batch, t, gate)
        weights, grads, momenta = map(batch.column, ("weight", "grad", "momentum"))
        directions = list(weights)
        for stack in self.stacks:
            members, shape = stack.members, weights[stack.members[0]].shape
            found = stack.whiten(
                [grads[m] for m in members], [momenta[m] for m in members], t, gate
            )
            parts = found.reshape(-1, *shape).unbind() if members[1:] else [found.reshape(shape)]
            for member, part in zip(members, parts, strict=True):
                directions[member] = _laid_out_like(part, weights[member])
        return directions

    def _shared_among_ranks(self, batch: Batch, t: Scalar, gate: Scalar) -> list[Tensor]:
        """The ranks take one whole matrix each in turn. All keep its factors, for checkpoints."""
        group, directions = batch.peers[0], list(batch.column("weight"))
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        for first in range(0, len(self.stacks), ranks):
            turn = self.stacks[first : first + ranks]
            wholes = [_whole_inputs(batch, stack.members[0]) for stack in turn]
            found = [stack.peak.new_empty(stack.shape, dtype=stack.dtype) for stack in turn]
            if rank < len(turn):
                found[rank].copy_(turn[rank].whiten(*wholes[rank], t, gate)[0])
            for owner, (stack, direction) in enumerate(zip(turn, found, strict=True)):
                for tensor in (direction, *stack.stacked.values()):
                    dist.broadcast(tensor, group=group, group_src=owner)
                param = batch.params[member := stack.members[0]]
                directions[member] = local(placed_like(direction.view(param.shape), param))
        return directions


def _whole_inputs(batch: Batch, member: int) -> tuple[list[Tensor], list[Tensor]]:
    parts = (batch.column(name)[member] for name in ("grad", "momentum"))
    grad, momentum = (whole(from_local(part, batch.params[member])) for part in parts)
    return [grad], [momentum]


def _laid_out_like(direction: Tensor, weight: Tensor) -> Tensor:
    # The fused kernels need both in the same order.
    if weight.is_contiguous():
        return direction
    return torch.empty_like(weight, dtype=direction.dtype).copy_(direction)
