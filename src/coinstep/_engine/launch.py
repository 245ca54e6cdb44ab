"""Launches Triton's kernels, and keeps track of which of them can be trusted."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .scalars import capturing

_checked: set[Hashable] = set()
faults: list[str] = []
"""Once a kernel has been found wrong, none is trusted."""


def is_sound(variant: Hashable, device: torch.device, find_fault: Callable[[], str | None]) -> bool:
    """Whether kernels may be used. The first time for a `variant`, this waits for the device."""
    if not faults and (variant, device) not in _checked and not capturing(device):
        try:
            fault = find_fault()
        except Exception as error:  # Compilers and drivers raise all sorts.
            fault = f"a fused kernel failed ({type(error).__name__}: {error})"
        if fault:
            faults.append(fault)
            warnings.warn(f"coinstep's steps are slower than usual: {fault}", stacklevel=2)
        _checked.add((variant, device))
    return not faults


class Kernel:
    """A Triton function that is compiled once for each device, for the first arguments it gets.

    Triton would inspect the arguments on every call, which takes longer than the launch. So their
    types must stay the same, and the function must not specialise on any whose value or alignment
    can change.
    """

    def __init__(self, function: Any, warps: int = 4) -> None:
        self.function, self.warps = function, warps
        self._compiled: dict[int, Any] = {}

    def __call__(self, device: torch.device, programs: int, *args: Any) -> None:
        if device.type != "cuda":
            self.function[programs,](*args)
        elif (index := device.index) != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, programs, *args)
        else:
            if index not in self._compiled:
                self._compiled[index] = self.function.warmup(*args, grid=(1,), num_warps=self.warps)
            self._compiled[index][programs, 1, 1](*args)
