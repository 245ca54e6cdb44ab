"""SOAP's matrix products, for a stack of matrices of one shape."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import ParamBucket
from .._base.averages import newest_weight
from .._base.matrices import MatrixBuffers, matrices_of, product_dtype, real_dtype, slab_size
from .._base.state import StackedState
from .._engine import TINY, on_host
from .._engine.scalars import TensorOps
from .eigenbasis import Eigenbasis, for_each_matrix
from .newton_schulz import flatten_strips

NAMES = ("update", "signal")
SIDES = {1: "row", 2: "column"}
WIDE = 64
"""From this shorter side, products are faster in 16 bits."""


class SoapStack:
    """The parameters `members` of a bucket, of one shape and one age, under `Soap`'s settings.

    A step is `allocate`, `begin`, and then `finish`.
    """

    slab: int | None = None

    def __init__(
        self,
        settings: Any,
        bucket: ParamBucket,
        members: slice,
        numbers: Mapping[str, Tensor],
        age: int,
    ) -> None:
        self.settings, self.members, self.age = settings, members, age
        param, self.executor = bucket.params[members][0], bucket.executor
        self.count, self.moving = numbers["count"][members], numbers["moving"][members]
        self.shape, slots = matrices_of(param, bucket.group), settings.slots(bucket.group, param)
        del slots["update_mean_square"]
        self.state = StackedState(bucket.states[members], slots, bucket.device)
        self.held = held = {key: stack.flatten(0, 1) for key, stack in self.state.tensors.items()}
        self.variances = {side: held[f"{name}_variance"] for side, name in SIDES.items()}
        self.dtype, self.ns_steps = real_dtype(param), settings.orthogonalizing_steps(self.shape)
        self.strip = settings.strip_height(self.shape)
        self._fit(bucket.device)
        self.bases = {
            side: Eigenbasis(
                side, self.shape[side], held[f"{n}_covariance"], held[f"{n}_basis"], self.slab
            )
            for side, n in SIDES.items()
            if f"{n}_basis" in held
        }
        for each in self.bases.values() if age == 0 else ():
            each.basis.zero_().diagonal(0, 1, 2).fill_(1)
        self.scales = {side: self._inverse_root(side) for side in SIDES}

    def needs_gradient(self) -> bool:
        """Whether the coming step reads the `signal`."""
        return True

    def allocate(self, bucket: ParamBucket, count: int) -> None:
        params, weights = bucket.params[self.members], bucket.column("weight")[self.members]
        self.buffers = MatrixBuffers(count, params, weights, self.shape, self.dtype)
        # Unless it goes by slabs, each product needs an output of its own.
        self.spare = None if self.slab else torch.empty_like(self.buffers.matrices[0])

    def free(self) -> None:
        del self.buffers, self.spare

    def begin(self, some_idle: bool) -> None:
        raise NotImplementedError

    def finish(self, norms: Tensor) -> None:
        """Leave the direction in the `update` buffer, and each parameter's norm in `norms`."""
        update = self.buffers.matrices[0].view(len(norms), -1)
        if on_host(update.device):
            # Asked for a wider norm, a CPU would first widen the whole buffer.
            norms.copy_(torch.linalg.vector_norm(update, dim=1))
        else:
            torch.linalg.vector_norm(update, dim=1, dtype=norms.dtype, out=norms)
        self.buffers.scatter(0)

    def _fit(self, device: torch.device) -> None:
        """Choose the `dtype` and the `slab` of the products."""

    def _rotate_gradient(self, some_idle: bool) -> Tensor:
        """Returns PᵀGQ. If this step is sampled, one side observes the gradient on the way."""
        signal, sampled = self.buffers.matrices[-1], self.settings.is_sampled(self.age)
        # Each pair of samples serves both sides. The Thue–Morse order has no period, so it can't
        # fall in with losses that take turns.
        before = self.settings.samples(self.age)
        self.turn = turn = 2 - before.bit_count() % 2
        watcher, other = self.bases.get(turn), self.bases.get(3 - turn)
        rate, end = self.settings.refreshes, before + 2 - before % 2
        due = sampled and int(rate * math.sqrt(end)) > int(rate * math.sqrt(end - 2))
        self.due, self.active = watcher if due else None, None
        if self.due and turn == 2:
            self.active = torch.maximum(signal.amax(1), -signal.amin(1)) > 0
        half = other.rotate(signal, self._output(signal)) if other else signal
        if watcher and sampled:
            weight: Any = min(2 * max(2 / (before + 2), 1 - self.settings.factor_beta), 1)
            weight = weight * self.moving if some_idle else weight
            watcher.observe(half, self.scales[3 - turn], weight)
        return watcher.rotate(half, signal if other else self._output(half)) if watcher else half

    def _output(self, x: Tensor) -> Tensor:
        return x if self.spare is None else self.spare

    def _refresh(self, carried: Tensor) -> None:
        """Renew the basis that is due, and carry these variances over to it."""
        assert self.due
        overlaps = self.due.refresh(self.settings.column_tolerance, self.active, self.executor)
        self.due.multiply(overlaps, carried.clone(), carried)

    def _orthogonalize(self, x: Tensor) -> None:
        flatten_strips(x, self.strip, self.ns_steps, self.slab)

    def _inverse_root(self, side: int) -> Tensor:
        variance = self.variances[side]
        relative = variance / variance.mean(side, keepdim=True).add_(TINY)
        return relative.add_(self.settings.line_floor).rsqrt_().to(self.dtype)


class ElementwiseStack(SoapStack):
    """V has a number for each weight. A rule divides by its root between `begin` and `finish`."""

    def rotated(self) -> dict[str, Tensor]:
        """Where `begin` leaves the columns of that rule."""
        update, signal = self.buffers.matrices
        if len(self.bases) == 1:
            update, signal = signal, self._output(signal)
        return {"update": update, "signal": signal, "mean_square": self.held["rotated_mean_square"]}

    def begin(self, some_idle: bool) -> None:
        self._rotate_gradient(some_idle)
        self.age += 1
        update, signal = self.buffers.matrices
        if len(self.bases) == 2:
            self.bases[2].rotate(self.bases[1].rotate(update, self._output(update)), update)
        elif self.bases:
            next(iter(self.bases.values())).rotate(update, signal)

    def finish(self, norms: Tensor) -> None:
        update, rotated = self.buffers.matrices[0], self.buffers.matrices[len(self.bases) % 2]
        if self.ns_steps:
            self._orthogonalize(rotated)
        if len(self.bases) == 2:
            half = self.bases[1].rotate_back(update, self._output(update))
            self.bases[2].rotate_back(half, update)
        elif self.bases:
            next(iter(self.bases.values())).rotate_back(rotated, update)
        if self.due:
            self._refresh(mean_square := self.held["rotated_mean_square"])
            for side, variance in self.variances.items():
                torch.mean(mean_square, 3 - side, keepdim=True, out=variance)
                self.scales[side] = self._inverse_root(side)
        super().finish(norms)


class FactoredStack(SoapStack):
    """V is a row's factor times a column's, so each side's whitening is one matrix: its root.

    The roots change only when the gradient is sampled, and the other steps don't rotate at all.
    """

    _roots: dict[int, Tensor] | None = None

    def needs_gradient(self) -> bool:
        # A side that is not rotated is likely a table's, whose rare rows a sample would miss.
        return len(self.bases) < 2 or self.settings.is_sampled(self.age)

    def begin(self, some_idle: bool) -> None:
        if self.needs_gradient():
            self._roots = None
            self._measure_variances(self._rotate_gradient(some_idle))
            if self.due:
                self._refresh(self.variances[self.turn])
                self.scales[self.turn] = self._inverse_root(self.turn)
        self.age += 1

    def finish(self, norms: Tensor) -> None:
        update = self.buffers.matrices[0]
        self._roots = roots = self._roots or self._find_roots()
        x = self._whiten(update, roots)
        if self.ns_steps:
            self._orthogonalize(x)
            x = self._whiten(x, {side: roots[side] for side in self.bases})
        if x is not update:
            update.copy_(x)
        super().finish(norms)

    def _whiten(self, x: Tensor, roots: Mapping[int, Tensor]) -> Tensor:
        update = self.buffers.matrices[0]
        for side, root in roots.items():
            out = self._output(x) if x is update else update
            x = self.bases[side].multiply(root, x, out) if side in self.bases else x.mul_(root)
        return x

    def _fit(self, device: torch.device) -> None:
        self.slab = slab_size(math.prod(self.shape), device)
        if self.dtype == torch.float32 and (self.slab or min(self.shape[1:]) >= WIDE):
            self.dtype = torch.bfloat16 if self.slab else product_dtype(device)

    def _measure_variances(self, rotated: Tensor) -> None:
        """Each side's are measured once the other side's have been divided out."""
        settings = self.settings
        weight = newest_weight(TensorOps, self.count, settings.memory, settings.beta2)
        if len(self.bases) == 2 and self.age >= settings.sampled_at_first:
            weight = weight.div_(settings.sample_rate).clamp_(max=1)
        weight = for_each_matrix(self.moving * weight, self.variances[1])
        squares = rotated.square_()
        for side, variance in self.variances.items():
            other = self.scales[3 - side].square().mT
            seen = torch.bmm(*((squares, other) if side == 1 else (other, squares)))
            variance.lerp_(seen.to(variance.dtype) / self.shape[3 - side], weight)
            self.scales[side] = self._inverse_root(side)

    def _find_roots(self) -> dict[int, Tensor]:
        level = self.variances[1].mean(1, keepdim=True).add_(TINY).rsqrt_().to(self.dtype)
        roots = dict(self.scales)
        # Around the iteration, a rotated side's root is applied twice.
        for side in self.bases if self.ns_steps else ():
            roots[side] = roots[side].pow(self.settings.ns_power)
        roots[1] = roots[1] * (level.sqrt_() if self.ns_steps and 1 in self.bases else level)
        return roots | {side: basis.compose(roots[side]) for side, basis in self.bases.items()}
