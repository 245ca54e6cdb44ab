"""Adam (Kingma and Ba 2015) and AdamW (Loshchilov and Hutter 2019)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import Group, Optimizer, ParamBucket, ParamsT, Spec, unless_zero
from ._gradient import gradient


def adam(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    decoupled: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
) -> None:
    grad = gradient(x, None if decoupled else weight_decay, maximize)
    if decoupled and weight_decay is not None:
        x.weight = x.weight * (1 - lr * weight_decay)
    x.exp_avg = ops.lerp(x.exp_avg, grad, 1 - beta1)
    x.exp_avg_sq = square = beta2 * x.exp_avg_sq + (1 - beta2) * (grad * grad)
    if amsgrad:
        x.max_exp_avg_sq = square = ops.maximum(x.max_exp_avg_sq, square)
    spread = ops.sqrt(square) * (1 / ops.sqrt(1 - beta2**x.step)) + eps
    x.weight = x.weight - lr / (1 - beta1**x.step) * (x.exp_avg / spread)


class Adam(Optimizer):
    """A drop-in for `torch.optim.Adam`.

    With m for `exp_avg`, v for `exp_avg_sq` and t for `step`::

        m ← β₁m + (1 − β₁)g     v ← β₂v + (1 − β₂)g²
        w ← w − lr · (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.Adam([weight], lr=0.1)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> round(weight.item(), 4)
    0.9
    """

    _spec = Spec(like_torch=True, optional=("max_exp_avg_sq",))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, compact, executor)

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 4 if group["amsgrad"] else 3]

    def _update(self, buckets: list[ParamBucket]) -> None:
        for bucket in buckets:
            group = bucket.group
            bucket.run(
                adam,
                lr=bucket.lr,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=unless_zero(group["weight_decay"]),
                decoupled=bool(group["decoupled_weight_decay"]),
                amsgrad=bool(group["amsgrad"]),
                maximize=bool(group["maximize"]),
            )


class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`: Adam, after w ← (1 − lr·`weight_decay`)·w.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.AdamW([weight], lr=0.1, weight_decay=0.5)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> round(weight.item(), 4)
    0.85
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            compact=compact,
            executor=executor,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, a checkpoint from Adam does not turn AdamW into Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
