"""Gradient descent, with momentum and Nesterov's look-ahead."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import Group, Optimizer, ParamBucket, ParamsT, Spec, unless_zero
from .._base.options import FINITE
from ._gradient import gradient


def sgd(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    momentum: Any,
    dampening: Any,
    weight_decay: Any,
    nesterov: bool,
    maximize: bool,
) -> None:
    direction = grad = gradient(x, weight_decay, maximize)
    if momentum is not None:
        x.momentum_buffer = momentum * x.momentum_buffer + (1 - dampening) * grad
        direction = grad + momentum * x.momentum_buffer if nesterov else x.momentum_buffer
    x.weight = x.weight - lr * direction


class SGD(Optimizer):
    """A drop-in for `torch.optim.SGD`.

    With μ for `momentum` and τ for `dampening`::

        b ← μb + (1 − τ)g       (b ← g on the first step)
        w ← w − lr·b            (w ← w − lr·(g + μb) with `nesterov`)

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.SGD([weight], lr=0.25, momentum=0.9)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> weight.item()
    0.5
    """

    _spec = Spec({"dampening": FINITE}, like_torch=True, optional=("momentum_buffer",))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults, compact, executor)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"nesterov needs momentum > 0 and dampening = 0; got {momentum} and {dampening}"
            )

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return () if unless_zero(group["momentum"]) is None else ("momentum_buffer",)

    def _ignores_zeros(self, group: Group) -> bool:
        return not group["momentum"] and not group["weight_decay"]

    def _update(self, buckets: list[ParamBucket]) -> None:
        for bucket in buckets:
            group = bucket.group
            bucket.run(
                sgd,
                lr=bucket.lr,
                momentum=unless_zero(group["momentum"]),
                dampening=0.0 if bucket.fresh else group["dampening"],
                weight_decay=unless_zero(group["weight_decay"]),
                nesterov=bool(group["nesterov"]),
                maximize=bool(group["maximize"]),
            )
