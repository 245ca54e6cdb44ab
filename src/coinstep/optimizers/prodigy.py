"""Prodigy (Mishchenko and Defazio 2023, arXiv 2306.06101)."""

from __future__ import annotations

import math
import warnings
from typing import Any

from torch import Tensor

from .._base import (
    Entries,
    FreeOptimizer,
    Group,
    ParamBucket,
    ParamsT,
    Slot,
    Spec,
    guard,
    squares,
    unless_zero,
)
from .._base.bucket import with_nonzero_lr
from .._base.migrations import name_shared_numbers
from .._base.options import POSITIVE, Range, optional, whole
from .._base.sample import Sample, note_start, sample_slot
from .._base.shared import commit
from .._engine import TINY
from ._gradient import gradient

SUSPICIOUS_LR = 0.05
_REPORTED = ("d", "d_max", "d_numerator", "d_denom", "d_hat")
"""Shared numbers of which each group has a copy, where scripts for prodigyopt look for them."""


def rates(
    ops: Any, *, d: Any, k: Any, lr: Any, d0: Any, bias1: Any, bias2: Any, safeguard: bool = False
) -> tuple[Any, Any, Any]:
    """After k steps: d, the rate γd, and the weight γd²/d₀ of a gradient in r and s."""
    d = ops.maximum(d, d0)
    rate = lr * d
    if bias1 is not None:
        rate = rate * ops.sqrt(1 - bias2 ** (k + 1)) / (1 - bias1 ** (k + 1))
    return d, rate, d / d0 * (d if safeguard else rate)


def next_s(ops: Any, x: Any, *, gain: Any, beta3: Any, coupled: Any, **of_rates: Any) -> Any:
    return beta3 * x.s + gain * rates(ops, **of_rates)[2] * gradient(x, coupled)


def measure(ops: Any, x: Any, **options: Any) -> tuple[Any, ...]:
    progress = options["lr"] * gradient(x, options["coupled"]) * (x.p0 - x.weight)
    return x.grad * x.grad, progress, ops.abs(next_s(ops, x, **options))


def estimate_d(
    ops: Any,
    x: Any,
    *,
    squared_norm: Any,
    progress: Any,
    s_norm: Any,
    beta3: Any,
    d_coef: Any,
    growth_rate: Any,
    **of_rates: Any,
) -> None:
    """The rule for the model's numbers."""
    d, _, weight = rates(ops, d=x.d, k=x.k, lr=1.0, **of_rates)
    x.old_d, x.old_k, boost = d, x.k, x.boost
    guard.judge(ops, x, squared_norm=squared_norm)
    numerator = beta3 * x.d_numerator + boost * weight * progress
    d_hat = ops.where(s_norm > 0, d_coef * numerator / (s_norm + TINY), 0.0)
    d_max = ops.maximum(ops.maximum(x.d_max, d), d_hat)
    # The first rise from d0 is free of the limit on growth.
    d = ops.where(d > of_rates["d0"], ops.minimum(d_max, d * growth_rate), d_max)
    # Sums that overflowed, or were taken with the wrong factor for the gradient, must not move d.
    finite = ops.abs(numerator) + s_norm < math.inf
    trusted = (x.accepted > 0) & finite & (x.clip >= 1) & (x.boost <= boost)
    commit(ops, x, trusted, d=d, d_max=d_max, d_numerator=numerator, d_denom=s_norm, d_hat=d_hat)
    commit(ops, x, x.accepted > 0, k=x.k + 1)


def update_s(ops: Any, x: Any, **options: Any) -> None:
    x.s = next_s(ops, x, **options)


def prodigy(
    ops: Any,
    x: Any,
    *,
    new_d: Any,
    gain: Any,
    beta1: Any,
    beta2: Any,
    beta3: Any,
    eps: Any,
    eps_scale: Any,
    coupled: Any,
    decoupled: Any,
    sampled: bool,
    **of_rates: Any,
) -> None:
    if not sampled:
        update_s(ops, x, gain=gain, beta3=beta3, coupled=coupled, **of_rates)
    (d, rate, _), new_d = rates(ops, **of_rates), ops.maximum(new_d, of_rates["d0"])
    grad = gradient(x, coupled)
    scaled, direction = gain * d * grad, gain * new_d * grad
    if beta1 is not None:
        x.exp_avg = direction = beta1 * x.exp_avg + (1 - beta1) * scaled
    x.exp_avg_sq = beta2 * x.exp_avg_sq + (1 - beta2) * (scaled * scaled)
    direction = direction / (ops.sqrt(x.exp_avg_sq) + eps * eps_scale * new_d)
    if decoupled is not None:
        direction = direction + decoupled * x.weight
    x.weight = x.weight - rate * direction


class Prodigy(FreeOptimizer):
    """A drop-in for `prodigyopt.Prodigy`: Adam, with a step size d that it estimates.

    With γ for `lr` and w₀ for `p0`, the weights before the first step::

        m ← β₁m + (1 − β₁)dg            v ← β₂v + (1 − β₂)d²g²
        r ← β₃r + γd²⟨g, w₀ − w⟩        s ← β₃s + γd²g
        w ← w − γd·m / (√v + d·eps)     d ← max(d, d_coef · r / ‖s‖₁)

    Groups may have different rates. `fsdp_in_use` is for shards that are plain tensors; DTensors
    need no option. `slice_p` keeps s and w₀ for one weight in every `slice_p`.

    >>> import coinstep, torch
    >>> weight = torch.tensor([1.0], requires_grad=True)
    >>> optimizer = coinstep.Prodigy([weight])
    >>> for _ in range(300):
    ...     optimizer.zero_grad()
    ...     (weight - 5).square().sum().backward()
    ...     optimizer.step()
    >>> round(weight.item(), 2), optimizer.step_sizes()[0] > 0.01
    (5.0, True)
    """

    _spec = Spec(
        {
            "beta3": optional(Range("[", 0, 1, "]")),
            "eps": POSITIVE,
            "d0": POSITIVE,
            "d_coef": POSITIVE,
            "growth_rate": Range("[", 1, math.inf, "]"),
            "slice_p": whole(1),
        },
        model_wide=("beta3", "d0", "d_coef", "growth_rate", "use_bias_correction", "fsdp_in_use"),
        optional=("exp_avg", *_REPORTED),
        scalars={**guard.START, **dict.fromkeys((*_REPORTED, "k"), 0.0)},
        needs_all_gradients=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        compact: bool = False,
        executor: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
            d=d0,
            d_max=d0,
            d_numerator=0.0,
            d_denom=0.0,
            d_hat=d0,
            k=0,
        )
        super().__init__(params, defaults, compact, executor)
        if 0 < (lr := max(float(group["lr"]) for group in self.param_groups)) < SUSPICIOUS_LR:
            warnings.warn(
                f"Prodigy finds its own step size, and lr={lr:g} only multiplies it, so training "
                "will be slow. Leave lr at 1",
                stacklevel=2,
            )

    def step_sizes(self) -> list[float]:
        """γd for each group."""
        d = max(self._saved_scalars().d, self.param_groups[0]["d0"])
        return [d * float(group["lr"]) for group in self.param_groups]

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        momentum = ("exp_avg",) if group["betas"][0] > 0 else ()
        return (*momentum, "exp_avg_sq", *(("s", "p0") if group["slice_p"] == 1 else ()))

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        if group["slice_p"] > 1:
            slots["s"] = slots["p0"] = sample_slot(param, slots["exp_avg_sq"], group["slice_p"])
        return slots

    def _migrate(self, group: Group, entries: Entries) -> None:
        name_shared_numbers(entries, self._spec.scalars, "d", "d_max", "d_numerator", "k")
        for param, entry in entries:
            if "d_numerator" in group and "p0" in entry and "d" not in entry:
                # prodigyopt keeps both flat, and a start of all zeros as a single number.
                entry["p0"] = entry["p0"].expand_as(entry["s"])
                if group["slice_p"] == 1 and entry["s"].numel() == param.numel():
                    entry.update({key: entry[key].reshape(param.shape) for key in ("s", "p0")})
                entry |= {key: group.get(key, start) for key, start in self._spec.scalars.items()}
                entry["taken"] = entry["k"]
                del entry["step"]

    def _update(self, buckets: list[ParamBucket]) -> None:
        if not (buckets := with_nonzero_lr(buckets)):
            return
        first, old = self.param_groups[0], self._scalars().read()
        bias1, bias2 = first["betas"] if first["use_bias_correction"] else (None, None)
        beta3 = math.sqrt(first["betas"][1]) if first["beta3"] is None else first["beta3"]
        common: dict[str, Any] = {"d0": first["d0"], "bias1": bias1, "bias2": bias2, "beta3": beta3}

        passes, sums = [], []
        for bucket in buckets:
            group, stride = bucket.group, bucket.group["slice_p"]
            # A tensor with no squares has yet to move. It may have been loaded after a dummy step.
            for param, state in bucket.newcomers():
                note_start(state["p0"], param, stride, unless=state["exp_avg_sq"])
            options = dict(common, lr=bucket.lr)
            options["safeguard"] = bool(group["safeguard_warmup"])
            options["coupled"] = None if group["decouple"] else unless_zero(group["weight_decay"])
            sample = Sample(bucket, stride, "s", "p0") if stride > 1 else None
            found = (sample or bucket).run(measure, d=old.d, k=old.k, gain=old.boost, **options)
            sums.append([*bucket.run(squares), *found[1:]] if sample else found)
            passes.append((bucket, sample, options))

        squared_norm, progress, s_norm = self._total(buckets, sums)
        shared = self._judge(
            buckets,
            estimate_d,
            ("old_d", "old_k"),
            squared_norm=squared_norm,
            progress=progress,
            s_norm=s_norm,
            d_coef=first["d_coef"],
            growth_rate=first["growth_rate"],
            **common,
        )
        for bucket, sample, options in passes:
            group = bucket.group
            options.update(gate=bucket.gate, d=shared.old_d, k=shared.old_k, gain=shared.gain)
            bucket.run(
                prodigy,
                new_d=shared.d,
                beta1=unless_zero(group["betas"][0]),
                beta2=group["betas"][1],
                eps=group["eps"],
                eps_scale=shared.eps_scale,
                decoupled=unless_zero(group["weight_decay"]) if group["decouple"] else None,
                sampled=sample is not None,
                **options,
            )
            if sample:
                sample.run(update_s, **options)
        if (seen := self._report(shared)).d:
            for group in self.param_groups:
                group.update({name: getattr(seen, name) for name in _REPORTED}, k=int(seen.k))
