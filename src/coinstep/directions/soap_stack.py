"""SOAP's matrix products, for a stack of matrices of one shape."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import ParamBucket
from .._base.matrices import MatrixBuffers, matrices_of, product_dtype, real_dtype, slab_size
from .._base.state import StackedState
from .._engine import TINY
from .._engine.scalars import TensorOps
from .adam import newest_weight
from .eigenbasis import Eigenbasis
from .newton_schulz import COEFFICIENTS, orthogonalize, orthogonalize_in_place

NAMES = ("signal", "update")
SIDES = {1: "row", 2: "column"}


class SoapStack:
    """The parameters `members` of a bucket, of one shape and one age, under `Soap`'s settings."""

    def __init__(
        self,
        settings: Any,
        bucket: ParamBucket,
        members: slice,
        numbers: Mapping[str, Tensor],
        age: int,
    ) -> None:
        self.settings, self.members, self.age = settings, members, age
        param = bucket.params[members][0]
        self.count, self.moving = numbers["count"][members], numbers["moving"][members]
        self.shape, slots = matrices_of(param, bucket.group), settings.slots(bucket.group, param)
        del slots["update_mean_square"]
        self.state = StackedState(bucket.states[members], slots, bucket.device)
        held = {key: tensor.flatten(0, 1) for key, tensor in self.state.tensors.items()}
        self.variances = {side: held[f"{name}_variance"] for side, name in SIDES.items()}
        self.mean_square = held.get("rotated_mean_square")
        self.slab = slab_size(math.prod(self.shape), bucket.device)
        self.slab = self.slab if self.mean_square is None else None
        self.bases = {
            side: Eigenbasis(
                side, self.shape[side], held[f"{n}_covariance"], held[f"{n}_basis"], self.slab
            )
            for side, n in SIDES.items()
            if f"{n}_basis" in held
        }
        for each in self.bases.values() if age == 0 else ():
            each.basis.zero_().diagonal(0, 1, 2).fill_(1)
        narrow = self.mean_square is None and real_dtype(param) == torch.float32
        self.dtype = torch.bfloat16 if self.slab else product_dtype(bucket.device)
        self.dtype = self.dtype if narrow else real_dtype(param)
        self.scales = {side: self._inverse_root(side) for side in SIDES}

    def allocate(self, bucket: ParamBucket) -> None:
        params, weights = bucket.params[self.members], bucket.column("weight")[self.members]
        self.buffers = MatrixBuffers(len(NAMES), params, weights, self.shape, self.dtype)
        signal, update = self.buffers.matrices
        # Unless it goes by slabs, each product needs an output of its own.
        spare = None if self.slab or not self.bases else torch.empty_like(signal)
        self.halves = [signal, update] if spare is None else [spare, spare]
        shifted = spare is not None and len(self.bases) == 1
        self.rotated = [self.halves[0], signal] if shifted else [signal, update]

    def free(self) -> None:
        del self.buffers, self.halves, self.rotated

    def rotate(self, some_idle: bool) -> None:
        """Fill `rotated`. The sides take turns to observe the gradient."""
        self.buffers.gather()
        signal, update = self.buffers.matrices
        # Each pair of steps serves both sides. The Thue–Morse order has no period, so it can't
        # fall in with losses that take turns.
        self.turn = turn = 2 - self.age.bit_count() % 2
        self.age += 1
        rate, end = self.settings.refreshes, self.age + self.age % 2
        self.due = int(rate * math.sqrt(end)) > int(rate * math.sqrt(end - 2))
        self.active = (
            torch.linalg.vector_norm(signal, math.inf, 1) > 0 if self.due and turn == 2 else None
        )
        watcher, other = self.bases.get(turn), self.bases.get(3 - turn)
        weight: Any = min(2 * max(2 / (self.age + 1), 1 - self.settings.factor_beta), 1)
        weight = weight * self.moving if some_idle else weight
        if watcher and other:
            half = other.rotate(signal, self.halves[0])
            watcher.observe(half, self.scales[3 - turn], weight)
            watcher.rotate(half, signal)
            watcher.rotate(other.rotate(update, self.halves[1]), update)
        elif only := watcher or other:
            if watcher:
                watcher.observe(signal, self.scales[3 - turn], weight)
            only.rotate(signal, self.rotated[0])
            only.rotate(update, self.rotated[1])

    def normalize_by_factors(self) -> None:
        """Each side's variances are measured once the other side's have been divided out."""
        signal, update = self.rotated
        weight = self.moving * newest_weight(TensorOps, self.count, self.settings.beta2)
        weight = (
            weight.to(self.variances[1].dtype).repeat_interleave(self.shape.depth).view(-1, 1, 1)
        )
        squares = signal.square_()
        for side, variance in self.variances.items():
            other = self.scales[3 - side].square().mT
            seen = torch.bmm(*((squares, other) if side == 1 else (other, squares)))
            variance.lerp_(seen.to(variance.dtype) / self.shape[3 - side], weight)
            self.scales[side] = self._inverse_root(side)
        level = self.variances[1].mean(1, keepdim=True).add_(TINY).rsqrt_().to(self.dtype)
        update.mul_(self.scales[1] * level).mul_(self.scales[2])

    def rotate_back(self, norms: Tensor) -> None:
        """Leave the direction in the `update` buffer, and each parameter's norm in `norms`."""
        update, rotated = self.buffers.matrices[1], self.rotated[1]
        if steps := self.settings.orthogonalizing_steps(self.shape):
            # The norm is put back, since a rare large gradient must keep its weight.
            norm = torch.linalg.vector_norm(rotated, dim=(-2, -1), keepdim=True)
            if self.slab:
                unit = rotated.div_(norm + TINY)
                orthogonalize_in_place(unit, self.rotated[0], self.slab, COEFFICIENTS, steps)
                unit.mul_(norm)
            else:
                flat = orthogonalize(rotated.squeeze(0), COEFFICIENTS, steps, TINY)
                torch.mul(flat, norm, out=rotated)
        if len(self.bases) == 2:
            self.bases[2].rotate_back(self.bases[1].rotate_back(update, self.halves[1]), update)
        elif self.bases:
            next(iter(self.bases.values())).rotate_back(rotated, update)
        norms.copy_(torch.linalg.vector_norm(update.view(len(norms), -1), dim=1))
        self.buffers.scatter(1)

    def refresh(self) -> None:
        side = self.turn
        if not self.due or (basis := self.bases.get(side)) is None:
            return
        overlaps = basis.refresh(self.settings.column_tolerance, self.active)
        carried = self.variances[side] if self.mean_square is None else self.mean_square
        basis.multiply(overlaps, carried.clone(), carried)
        if self.mean_square is not None:
            for each, variance in self.variances.items():
                torch.mean(self.mean_square, 3 - each, keepdim=True, out=variance)
        self.scales = {each: self._inverse_root(each) for each in SIDES}

    def _inverse_root(self, side: int) -> Tensor:
        variance = self.variances[side]
        relative = variance / variance.mean(side, keepdim=True).add_(TINY)
        return relative.add_(self.settings.line_floor).rsqrt_().to(self.dtype)
