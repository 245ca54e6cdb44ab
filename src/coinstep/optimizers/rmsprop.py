"""RMSprop (Tieleman and Hinton 2012)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import Group, Optimizer, ParamBucket, ParamsT, Spec, unless_zero
from .._base.options import NON_NEGATIVE
from ._gradient import gradient


def rmsprop(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    alpha: Any,
    eps: Any,
    momentum: Any,
    weight_decay: Any,
    centered: bool,
    resolution: Any,
    maximize: bool,
) -> None:
    grad = gradient(x, weight_decay, maximize)
    x.square_avg = variance = alpha * x.square_avg + (1 - alpha) * (grad * grad)
    if centered:
        x.grad_avg = ops.lerp(x.grad_avg, grad, 1 - alpha)
        variance = variance - x.grad_avg * x.grad_avg
        if resolution is not None:
            # In 16 bits a smaller difference is rounding error, and may be negative.
            variance = ops.maximum(variance, resolution * x.square_avg)
    direction = grad / (ops.sqrt(variance) + eps)
    if momentum is not None:
        x.momentum_buffer = direction = momentum * x.momentum_buffer + direction
    x.weight = x.weight - lr * direction


class RMSprop(Optimizer):
    """A drop-in for `torch.optim.RMSprop`.

    With v for `square_avg`::

        v ← αv + (1 − α)g²      w ← w − lr · g / (√v + eps)

    `centered` subtracts the squared average gradient from v. `momentum` works on the quotient.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.RMSprop([weight], lr=0.01)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> round(weight.item(), 4)
    0.9
    """

    _spec = Spec({"alpha": NON_NEGATIVE}, like_torch=True, optional=("momentum_buffer", "grad_avg"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, defaults, compact, executor)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        momentum = () if unless_zero(group["momentum"]) is None else ("momentum_buffer",)
        return ("step", "square_avg", *momentum, *(("grad_avg",) if group["centered"] else ()))

    def _update(self, buckets: list[ParamBucket]) -> None:
        for bucket in buckets:
            group = bucket.group
            bucket.run(
                rmsprop,
                lr=bucket.lr,
                alpha=group["alpha"],
                eps=group["eps"],
                momentum=unless_zero(group["momentum"]),
                weight_decay=unless_zero(group["weight_decay"]),
                centered=bool(group["centered"]),
                resolution=bucket.resolution("square_avg"),
                maximize=bool(group["maximize"]),
            )
