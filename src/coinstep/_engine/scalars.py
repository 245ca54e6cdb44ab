"""Arithmetic on single numbers: floats on the CPU, 0-d tensors on an accelerator."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import torch

Scalar = Any
"""A Python float or bool, or a 0-d tensor on an accelerator."""

TINY = 1e-36
"""Keeps a divisor from being zero, in float32 too."""


class FloatOps:
    abs = staticmethod(abs)
    sqrt = staticmethod(math.sqrt)
    maximum = staticmethod(max)
    minimum = staticmethod(min)

    @staticmethod
    def where(condition: bool, yes: float, no: float) -> float:
        return yes if condition else no


class TensorOps:
    """Takes any mix of tensors and Python numbers."""

    abs = staticmethod(abs)

    @staticmethod
    def sqrt(x: Scalar) -> Scalar:
        return x**0.5

    @staticmethod
    def maximum(a: Scalar, b: Scalar) -> Scalar:
        a, b = (a, b) if torch.is_tensor(a) else (b, a)
        return a.clamp(min=b) if torch.is_tensor(a) else max(a, b)

    @staticmethod
    def minimum(a: Scalar, b: Scalar) -> Scalar:
        a, b = (a, b) if torch.is_tensor(a) else (b, a)
        return a.clamp(max=b) if torch.is_tensor(a) else min(a, b)

    @staticmethod
    def where(condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        if not torch.is_tensor(condition):
            return yes if condition else no
        device = condition.device
        dtype = next((x.dtype for x in (yes, no) if torch.is_tensor(x)), widest_float(device))
        # torch would launch a kernel to put a number on the device.
        make = _number.__wrapped__ if capturing(device) else _number
        pair = (x if torch.is_tensor(x) else make(x, dtype, device) for x in (yes, no))
        return torch.where(condition, *pair)


@lru_cache(maxsize=64)
def _number(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full((), number, dtype=dtype, device=device)


HOSTS = {"cpu"}
"""The kinds of device from which reading a number is free."""


def on_host(device: torch.device) -> bool:
    return device.type in HOSTS


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, unless the device refuses it, as Apple's do."""
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def unpack(vector: torch.Tensor) -> list[Scalar]:
    return vector.tolist() if on_host(vector.device) else list(vector.unbind())


def move(number: Scalar, device: torch.device) -> Scalar:
    """`number` in a form that work on `device` can use."""
    if not isinstance(number, torch.Tensor):
        return number
    if on_host(device) or on_host(number.device):
        return number.item()
    return number.detach().reshape(()).to(device, widest_float(device), non_blocking=True)


class Mirror:
    """The host's copy of some numbers. On an accelerator it lags, since waiting stalls the step."""

    def __init__(self) -> None:
        self._copy: torch.Tensor | None = None

    def read(self, numbers: Scalar) -> Any:
        """A number or a vector, as of the last copy that has arrived. Until then, zeros."""
        if not isinstance(numbers, torch.Tensor):
            return numbers
        if on_host(numbers.device):
            return numbers.tolist()
        if self._copy is None:
            with torch.inference_mode(False):
                pinned = numbers.is_cuda and not capturing(numbers.device)
                self._copy = torch.zeros(
                    numbers.shape, dtype=numbers.dtype, device="cpu", pin_memory=pinned
                )
        if not numbers.is_meta and not capturing(numbers.device):
            self._copy.copy_(numbers, non_blocking=True)
        return self._copy.tolist()
