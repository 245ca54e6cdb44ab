"""Muon (Jordan and others 2024): momentum, orthogonalised."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._base import Group, Optimizer, ParamBucket, ParamsT, Spec, unless_zero
from .._base.matrices import Matrices, MatrixBuffers, as_matrices, partition
from .._base.options import DECAY, FINITE, one_of, several, whole
from .._base.sharding import workers
from ..directions.newton_schulz import COEFFICIENTS, orthogonalize
from .adam import adam

ADAM_BETA2, ADAM_EPS = 0.99, 1e-8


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

    s is √max(1, m/n). With ``adjust_lr_fn="spectral_unclamped"`` it is √(m/n), and with
    ``"match_rms_adamw"`` 0.2·√max(m, n), which lets AdamW's rate carry over.

    A convolution is a matrix with a row per output channel. A tensor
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

    _spec = Spec(
        {
            "momentum": DECAY,
            "ns_coefficients": several(3, FINITE),
            "ns_steps": whole(0, 100),
            "adjust_lr_fn": one_of(None, "original", "match_rms_adamw", "spectral_unclamped"),
        },
        like_torch=True,
        needs_matrices=True,
    )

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

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("momentum_buffer",) if _stack(group, param) else ("step", "exp_avg", "exp_avg_sq")

    def _partition(
        self, group: Group, params: Sequence[Tensor], rows: list[int]
    ) -> list[list[int]]:
        if not _stack(group, first := params[rows[0]]):
            return [rows]
        return partition(params, rows, lambda param: param.shape, workers(first))

    def _update(self, buckets: list[ParamBucket]) -> None:
        for bucket in buckets:
            group = bucket.group
            if shape := _stack(group, bucket.params[0]):
                _update_matrices(bucket, shape)
            else:
                decay = unless_zero(group["weight_decay"])
                betas = {"beta1": group["momentum"], "beta2": ADAM_BETA2}
                bucket.run(adam, lr=bucket.lr, eps=ADAM_EPS, weight_decay=decay, **betas)


def _stack(group: Group, param: Tensor) -> Matrices | None:
    """The matrices that `param` holds, or None if it gets AdamW."""
    return as_matrices(param, group) if group.get("orthogonalize", True) else None


def _update_matrices(bucket: ParamBucket, shape: Matrices) -> None:
    group, buffer = bucket.group, MatrixBuffers(1, bucket.params, bucket.column("weight"), shape)
    update = {"update": buffer.parts[0]}
    momentum = {"momentum": group["momentum"], "nesterov": bool(group["nesterov"])}
    bucket.run(gather_momentum, extra=update, **momentum)
    options = group["ns_coefficients"], int(group["ns_steps"]), group["eps"]
    # The batched product is the slower for a stack of one.
    buffer.apply(lambda stack: orthogonalize(stack.squeeze(0), *options))
    if group["adjust_lr_fn"] == "match_rms_adamw":
        stretch = 0.2 * math.sqrt(max(shape.rows, shape.columns))
    elif group["adjust_lr_fn"] == "spectral_unclamped":
        stretch = math.sqrt(shape.rows / shape.columns)
    else:
        stretch = math.sqrt(max(1, shape.rows / shape.columns))
    decay = group["weight_decay"]
    bucket.run(descend, extra=update, lr=bucket.lr, stretch=stretch, weight_decay=decay)
    # This bucket's buffer must go before the next one's is made.
    bucket.release()
