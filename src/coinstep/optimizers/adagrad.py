"""Adagrad (Duchi, Hazan and Singer 2011)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import Group, Optimizer, ParamBucket, ParamsT, Slot, Spec, unless_zero
from .._base.options import NON_NEGATIVE
from ._gradient import gradient


def adagrad(
    ops: Any, x: Any, *, lr: Any, lr_decay: Any, eps: Any, weight_decay: Any, maximize: bool
) -> None:
    grad = gradient(x, weight_decay, maximize)
    x.sum = x.sum + grad * grad
    x.weight = x.weight - lr / (1 + (x.step - 1) * lr_decay) * (grad / (ops.sqrt(x.sum) + eps))


class Adagrad(Optimizer):
    """A drop-in for `torch.optim.Adagrad`.

    With s for `sum` and t for `step`::

        s ← s + g²      w ← w − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.Adagrad([weight], lr=0.25)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> weight.item()
    0.75
    """

    _spec = Spec(
        {"lr_decay": NON_NEGATIVE, "initial_accumulator_value": NON_NEGATIVE}, like_torch=True
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults, compact, executor)
        # torch's Adagrad has its state from the start, so that it can be shared before a fork.
        for group in self.param_groups:
            for param in group["params"]:
                self._complete_state(group, param)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for Hogwild training."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("step", "sum")

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        # torch ignores a group's own starting value too.
        slots["sum"] = slots["sum"]._replace(fill=self.defaults["initial_accumulator_value"])
        return slots

    def _ignores_zeros(self, group: Group) -> bool:
        return not group["weight_decay"]

    def _update(self, buckets: list[ParamBucket]) -> None:
        for bucket in buckets:
            group = bucket.group
            bucket.run(
                adagrad,
                lr=bucket.lr,
                lr_decay=group["lr_decay"],
                eps=group["eps"],
                weight_decay=unless_zero(group["weight_decay"]),
                maximize=bool(group["maximize"]),
            )
