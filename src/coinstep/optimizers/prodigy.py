"""Prodigy (Mishchenko and Defazio 2023, arXiv 2306.06101)."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base import Batch, FreeOptimizer, Group, ParamsT, Slot, guard, squares, unless_zero
from .._base.ledger import commit
from .._base.options import POSITIVE, Range, optional, whole
from .._base.sample import Sample, every, sample_slot
from .._base.sharding import local
from .._engine import TINY, Scalar, move
from ._gradient import gradient

SUSPICIOUS_LR = 0.05
_REPORTED = ("d", "d_max", "d_numerator", "d_denom", "d_hat")
"""Copies from the ledger in each group, where training scripts for prodigyopt look for them."""


def estimate(ops: Any, x: Any, *, beta3: Any, gain: Any, coupled: Any) -> tuple[Any, ...]:
    grad = gradient(x, coupled)
    return x.grad * x.grad, grad * (x.p0 - x.weight), ops.abs(beta3 * x.s + gain * grad)


def remember(ops: Any, x: Any, *, beta3: Any, gain: Any, coupled: Any) -> None:
    x.s = beta3 * x.s + gain * gradient(x, coupled)


def prodigy(
    ops: Any,
    x: Any,
    *,
    d: Any,
    new_d: Any,
    rate: Any,
    beta1: Any,
    beta2: Any,
    beta3: Any,
    gain: Any,
    eps: Any,
    coupled: Any,
    decoupled: Any,
    sampled: bool,
) -> None:
    grad = gradient(x, coupled)
    scaled, direction = d * grad, new_d * grad
    if beta1 is not None:
        x.exp_avg = direction = beta1 * x.exp_avg + (1 - beta1) * scaled
    x.exp_avg_sq = beta2 * x.exp_avg_sq + (1 - beta2) * (scaled * scaled)
    direction = direction / (ops.sqrt(x.exp_avg_sq) + eps)
    if decoupled is not None:
        direction = direction + decoupled * x.weight
    x.weight = x.weight - rate * direction
    if not sampled:
        x.s = beta3 * x.s + gain * grad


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

    _ranges: ClassVar = {
        "beta3": optional(Range("[", 0, 1, "]")),
        "eps": POSITIVE,
        "d0": POSITIVE,
        "d_coef": POSITIVE,
        "growth_rate": Range("[", 1, math.inf, "]"),
        "slice_p": whole(1),
    }
    _model_wide = ("beta3", "d0", "d_coef", "growth_rate", "use_bias_correction", "fsdp_in_use")
    _optional_state = ("exp_avg",)
    _shared_start: ClassVar = {**guard.START, **dict.fromkeys((*_REPORTED, "k"), 0.0)}
    _format_1_numbers = ("d", "d_max", "d_numerator", "k")
    _optional_options = _REPORTED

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
        d = max(self._saved_numbers().d, self.param_groups[0]["d0"])
        return [d * float(group["lr"]) for group in self.param_groups]

    def _buffers(self, group: Group, param: Tensor) -> tuple[str, ...]:
        momentum = ("exp_avg",) if group["betas"][0] > 0 else ()
        return (*momentum, "exp_avg_sq", *(("s", "p0") if group["slice_p"] == 1 else ()))

    def _slots(self, group: Group, param: Tensor) -> dict[str, Slot]:
        slots = super()._slots(group, param)
        if group["slice_p"] > 1:
            slots["s"] = slots["p0"] = sample_slot(param, slots["exp_avg_sq"], group["slice_p"])
        return slots

    def _note_start(self, group: Group, param: Tensor) -> None:
        """Set w₀ if the tensor has yet to move. It may have been loaded after a dummy step."""
        p0, squares = (local(self.state[param][key]) for key in ("p0", "exp_avg_sq"))
        weights = every(group["slice_p"], param) if group["slice_p"] > 1 else local(param)
        p0.copy_(torch.where(squares.any(), p0, weights))

    def _adopt(self, group: Group, entries: list[tuple[Tensor, dict[str, Any]]]) -> None:
        for param, entry in entries:
            if "d_numerator" in group and "p0" in entry and "d" not in entry:
                # prodigyopt keeps both flat, and a start of all zeros as a single number.
                entry["p0"] = entry["p0"].expand_as(entry["s"])
                if group["slice_p"] == 1 and entry["s"].numel() == param.numel():
                    entry.update({key: entry[key].reshape(param.shape) for key in ("s", "p0")})
                entry |= {key: group.get(key, start) for key, start in self._shared_start.items()}
                entry["taken"] = math.inf
                del entry["step"]

    def _update(self, batches: list[Batch]) -> None:
        if not (batches := self._playing(batches)):
            return
        ledger, options = self._ledger(), self.param_groups[0]
        ops, shared = ledger.ops, ledger.read()
        (beta1, beta2), d0, t = options["betas"], options["d0"], shared.k + 1
        beta3 = math.sqrt(beta2) if options["beta3"] is None else options["beta3"]
        d = ops.maximum(shared.d, d0)
        unit = d * (1 - beta2**t) ** 0.5 / (1 - beta1**t) if options["use_bias_correction"] else d

        passes, sums, boost = [], [], shared.boost
        for batch in batches:
            group, rate = batch.group, unit * move(batch.group["lr"], ledger.device)
            unmoved = not isinstance(shared.k, Tensor) and not shared.k
            for param in batch.params if unmoved else batch.newcomers(True):
                self._note_start(group, param)
            decay = unless_zero(group["weight_decay"])
            sample = Sample(batch, group["slice_p"], "s", "p0") if group["slice_p"] > 1 else None
            gain = d / d0 * (d if group["safeguard_warmup"] else rate)
            history: dict[str, Any] = {
                "beta3": beta3,
                "coupled": None if group["decouple"] else decay,
            }
            grads, progress, norm = (sample or batch).run(estimate, gain=boost * gain, **history)
            grads = batch.run(squares)[0] if sample else grads
            sums.append([grads, boost * d / d0 * rate * move(progress, ledger.device), norm])
            passes.append((batch, sample, rate, decay, gain, history))
        grads, progress, norm = self._total(batches, sums)
        verdict = self._judge(ops, shared, grads)
        factor = verdict.clip * verdict.boost
        # Sums that were taken with the wrong factor for the gradient must not move d.
        trusted = verdict.accepted & (factor == boost)
        self._estimate_d(ops, shared, trusted, d, beta3 * shared.d_numerator + progress, norm)
        commit(ops, shared, verdict.accepted, k=t)

        new_d = ops.maximum(shared.d, d0)
        eps_scale = new_d * verdict.eps_scale(ops)
        for batch, sample, rate, decay, gain, history in passes:
            group, gate = batch.group, self._gate(batch, verdict.accepted)
            history["gain"] = factor * gain
            batch.run(
                prodigy,
                gate=gate,
                d=factor * d,
                new_d=factor * new_d,
                rate=rate,
                beta1=unless_zero(group["betas"][0]),
                beta2=group["betas"][1],
                eps=group["eps"] * eps_scale,
                decoupled=decay if group["decouple"] else None,
                sampled=sample is not None,
                **history,
            )
            if sample:
                sample.run(remember, gate=gate, **history)
        if (seen := self._close(shared)).d:
            for group in self.param_groups:
                group.update({name: getattr(seen, name) for name in _REPORTED}, k=int(seen.k))

    def _estimate_d(
        self, ops: Any, shared: Any, trusted: Scalar, d: Scalar, numerator: Scalar, norm: Scalar
    ) -> None:
        options = self.param_groups[0]
        d_hat = ops.where(norm > 0, options["d_coef"] * numerator / (norm + TINY), 0.0)
        d_max = ops.maximum(ops.maximum(shared.d_max, d), d_hat)
        # The first rise from d0 is free of the limit on growth.
        d = ops.where(d == options["d0"], d_max, ops.minimum(d_max, d * options["growth_rate"]))
        estimates = dict(zip(_REPORTED, (d, d_max, numerator, norm, d_hat), strict=True))
        commit(ops, shared, trusted, **estimates)
