"""Muon (Jordan and others 2024): momentum, orthogonalised."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base import Batch, Group, Optimizer, ParamsT, unless_zero
from .._base.matrices import as_matrices, product_dtype
from .._base.options import DECAY, FINITE, one_of, several, whole
from .._base.sharding import map_whole
from .._engine import on_host
from ..directions.newton_schulz import COEFFICIENTS, orthogonalize
from .adam import adam

ADAM_BETA2, ADAM_EPS = 0.99, 1e-8
STACK_ON_CPU, STACK = 1 << 21, 1 << 25
"""Matrices of one shape are multiplied together, up to this many elements at a time."""


def gather_momentum(ops: Any, x: Any, *, momentum: Any, nesterov: bool) -> None:
    x.momentum_buffer = ops.lerp(x.momentum_buffer, x.grad, 1 - momentum)
    x.update = ops.lerp(x.grad, x.momentum_buffer, momentum) if nesterov else x.momentum_buffer


def descend(ops: Any, x: Any, *, lr: Any, stretch: Any, weight_decay: Any) -> None:
    x.weight = x.weight * (1 - lr * weight_decay) - lr * stretch * x.update


class Muon(Optimizer):
    """A drop-in for `torch.optim.Muon` that also takes a whole model.

    For an m × n matrix, with μ for `momentum`::

        B ← μB + (1 − μ)G       U ← orthogonalise(μB + (1 − μ)G, or B without `nesterov`)
        W ← (1 − lr·λ)W − lr·s·U

    s is √max(1, m/n), or 0.2·√max(m, n) with ``adjust_lr_fn="match_rms_adamw"``, which lets
    AdamW's rate carry over. A convolution is a matrix with a row per output channel. A tensor
    ``[experts, rows, columns]`` with 16 or more rows and columns is a stack of matrices; a group's
    ``"stacked": True`` or ``False`` overrules that test. Vectors, and groups with
    ``"orthogonalize": False``, get AdamW with betas (μ, 0.99).

    >>> import coinstep, torch
    >>> model = torch.nn.Conv1d(2, 4, 3)
    >>> optimizer = coinstep.Muon(model.parameters(), lr=0.02)
    >>> model(torch.ones(1, 2, 5)).sum().backward()
    >>> optimizer.step()
    >>> list(optimizer.state[model.weight]), list(optimizer.state[model.bias])
    (['momentum_buffer'], ['step', 'exp_avg', 'exp_avg_sq'])
    """

    _like_torch = True
    _ranges: ClassVar = {
        "momentum": DECAY,
        "ns_coefficients": several(3, FINITE),
        "ns_steps": whole(0, 100),
        "adjust_lr_fn": one_of(None, "original", "match_rms_adamw"),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        super().__init__(params, defaults, compact, executor)

    def _check_params(self) -> None:
        self._require_matrices()

    def _kind(self, group: Group, param: Tensor) -> Hashable:
        """The shape of the stack, or None for AdamW."""
        return as_matrices(param, group) if group.get("orthogonalize", True) else None

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        is_matrix = self._kind(group, param)
        return ("momentum_buffer",) if is_matrix else ("step", "exp_avg", "exp_avg_sq")

    def _update(self, batches: list[Batch]) -> None:
        for batch in batches:
            group = batch.group
            if shape := self._kind(group, batch.params[0]):
                self._update_matrices(batch, *shape)  # type: ignore[misc]
            else:
                decay = unless_zero(group["weight_decay"])
                betas = {"beta1": group["momentum"], "beta2": ADAM_BETA2}
                batch.run(adam, lr=batch.lr, eps=ADAM_EPS, weight_decay=decay, **betas)

    def _update_matrices(self, batch: Batch, depth: int, rows: int, columns: int) -> None:
        group, dtype = batch.group, product_dtype(batch.device)
        updates = [torch.empty_like(weight, dtype=dtype) for weight in batch.column("weight")]
        momentum = {"momentum": group["momentum"], "nesterov": bool(group["nesterov"])}
        batch.run(gather_momentum, extra={"update": updates}, **momentum)

        def orthogonalize_in_place(wholes: list[Tensor]) -> list[Tensor]:
            limit = STACK_ON_CPU if on_host(batch.device) else STACK
            height = max(limit // (depth * rows * columns), 1)
            options = group["ns_coefficients"], int(group["ns_steps"]), group["eps"]
            for first in range(0, len(wholes), height):
                some = wholes[first : first + height]
                parts = [update.reshape(depth, rows, columns) for update in some]
                # The batched product is the slower for a batch of one.
                stack = (torch.cat(parts) if some[1:] else parts[0]).squeeze(0)
                results = orthogonalize(stack, *options).view(len(some), depth, rows, columns)
                for update, result in zip(some, results, strict=True):
                    update.copy_(result.reshape(update.shape))
            return wholes

        updates = map_whole(orthogonalize_in_place, updates, batch.params)
        if group["adjust_lr_fn"] == "match_rms_adamw":
            stretch = 0.2 * math.sqrt(max(rows, columns))
        else:
            stretch = math.sqrt(max(1, rows / columns))
        step = {"lr": batch.lr, "stretch": stretch, "weight_decay": group["weight_decay"]}
        batch.run(descend, extra={"update": updates}, **step)
