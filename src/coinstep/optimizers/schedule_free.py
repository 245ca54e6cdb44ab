"""Schedule-Free AdamW (Defazio and others 2024, arXiv 2405.15682)."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._base import Entries, Group, Optimizer, ParamBucket, ParamsT, Spec, unless_zero
from .._base.bucket import with_nonzero_lr
from .._base.migrations import GROUP, name_numbers
from .._base.options import FINITE, NON_NEGATIVE, POSITIVE
from .._base.shared import SharedScalars, commit
from .._base.state import beside
from .._engine import TINY, Mirror


def advance(ops: Any, x: Any, *, lr: Any, warmup_steps: Any, r: Any, power: Any) -> None:
    """The rule for a group's numbers."""
    k = x.k + 1
    x.scheduled_lr = lr * ops.minimum(k / ops.maximum(warmup_steps, 1.0), 1.0)
    x.lr_max = ops.maximum(x.lr_max, x.scheduled_lr)
    weight = k**r * x.lr_max**power
    commit(ops, x, x.scheduled_lr > 0, k=k, weight_sum=x.weight_sum + weight)
    x.share = weight / (x.weight_sum + TINY)


def schedule_free(
    ops: Any,
    x: Any,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    k: Any,
    share: Any,
) -> None:
    x.exp_avg_sq = beta2 * x.exp_avg_sq + (1 - beta2) * (x.grad * x.grad)
    direction = x.grad / (ops.sqrt(x.exp_avg_sq) * (1 / ops.sqrt(1 - beta2**k)) + eps)
    if weight_decay is not None:
        direction = direction + weight_decay * x.weight
    x.weight = x.weight + share * x.lead + lr * (beta1 * (1 - share) - 1) * direction
    x.lead = (x.lead - lr * beta1 * direction) * (1 - share)


class AdamWScheduleFree(Optimizer):
    """A drop-in for `schedulefree.AdamWScheduleFree`: averaging in place of a decaying rate.

    z takes Adam's steps u without momentum, x averages the z, and gradients are taken at y::

        z ← z − lr·u        x ← (1 − c)x + cz        y = (1 − β₁)z + β₁x

    c is this step's share of the weights kʳ·lr_maxᵖ, with p for `weight_lr_power`. The model holds
    y while it trains: call `eval()` to put x there before you validate or save it, and `train()`
    to go on. The state holds z − y, as `lead`.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.AdamWScheduleFree([weight], lr=0.5)
    >>> for _ in range(300):
    ...     optimizer.zero_grad()
    ...     (weight - 5).square().sum().backward()
    ...     optimizer.step()
    >>> optimizer.eval()
    >>> round(weight.item(), 2)
    5.0
    """

    _spec = Spec(
        {"warmup_steps": NON_NEGATIVE, "r": FINITE, "weight_lr_power": NON_NEGATIVE},
        scalars={"k": 0.0, "lr_max": 0.0, "weight_sum": 0.0},
        scalars_by_group=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            foreach=foreach,
            train_mode=True,
            scheduled_lr=0.0,
        )
        super().__init__(params, defaults, compact, executor)

    def train(self) -> None:
        """Put the point that trains, y, in the model."""
        self._switch(training=True)

    def eval(self) -> None:
        """Put the averaged weights, x, in the model."""
        self._switch(training=False)

    @torch.no_grad()
    def _switch(self, *, training: bool) -> None:
        for group in self.param_groups:
            self._rebase(group)
            if group["train_mode"] != training:
                towards_y = 1 / group["betas"][0] - 1
                for param in group["params"]:
                    if state := self.state.get(param):
                        lead = beside(param, state["lead"])
                        param.add_(lead, alpha=towards_y if training else -towards_y)
                group["train_mode"] = training

    def _migrate(self, group: Group, entries: Entries) -> None:
        for _, entry in entries:
            name_numbers(entry, GROUP, tuple(self._spec.scalars))
        if "weight_sum" in group:
            if self.compact:
                raise ValueError(
                    "this checkpoint holds a copy of the weights, which compact=True would round: "
                    "load it without, take a step, and save it again"
                )
            numbers = {name: float(group.pop(name)) for name in self._spec.scalars}
            for _, entry in entries:
                entry.update(numbers, lead=entry.pop("z"))
            group["lead_is_z"] = True

    def _rebase(self, group: Group) -> None:
        """Finish loading the package's checkpoint. The model may have been loaded after it."""
        for param in filter(self.state.get, group["params"]) if group.pop("lead_is_z", 0) else ():
            lead = self.state[param]["lead"].sub_(param)
            lead.mul_(1 if group["train_mode"] else group["betas"][0])

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        POSITIVE("betas[0]", group["betas"][0])

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        return ("lead", "exp_avg_sq")

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._advanced: dict[SharedScalars, Any] = {}
        self._rates: dict[SharedScalars, Mirror] = defaultdict(Mirror)

    def _update(self, buckets: list[ParamBucket]) -> None:
        buckets = with_nonzero_lr(buckets)
        if not all(bucket.group["train_mode"] for bucket in buckets):
            raise RuntimeError("the model holds the averaged weights: call optimizer.train() first")
        for bucket in buckets:
            self._rebase(group := bucket.group)
            shared = self._advance(group)
            bucket.run(
                schedule_free,
                gate=bucket.gate,
                lr=shared.scheduled_lr,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=unless_zero(group["weight_decay"]),
                k=shared.k,
                share=shared.share,
            )

    def _advance(self, group: Group) -> Any:
        """The group's numbers for this step, which counts once however many buckets it has."""
        if (scalars := self._scalars(group)) not in self._advanced:
            self._advanced[scalars] = shared = scalars.update(
                advance,
                ("scheduled_lr", "share"),
                lr=group["lr"],
                warmup_steps=group["warmup_steps"],
                r=group["r"],
                power=group["weight_lr_power"],
            )
            # A distributed checkpoint refuses a group's value that turns into a tensor.
            group["scheduled_lr"] = self._rates[scalars].read(shared.scheduled_lr)
        return self._advanced[scalars]

    def _finish_step(self) -> None:
        self._advanced.clear()


class ScheduleFreeAdamW(AdamWScheduleFree):
    """`AdamWScheduleFree` under the paper's name. Some trainers call `eval()` only on the other."""
