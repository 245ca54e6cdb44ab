"""Chooses the executor for a device."""

from __future__ import annotations

import os
import shutil
import warnings
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from .eager import TorchLane
from .lane import Lane

EXECUTORS = ("auto", "torch", "numba", "triton")


class Choice(NamedTuple):
    """The executor that serves a kind of device, and why."""

    device: str
    executor: str
    reason: str


def executors() -> list[Choice]:
    """Say which executor runs on each kind of device here, and why.

    >>> import coinstep
    >>> coinstep.executors()[0].device
    'cpu'
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    return [choose(requested(None), device) for device in devices]


def requested(executor: str | None) -> str:
    """The executor asked for by an argument, or else by the environment."""
    source = "executor" if executor else "COINSTEP_EXECUTOR"
    executor = executor or os.environ.get("COINSTEP_EXECUTOR") or "auto"
    if executor not in EXECUTORS:
        raise ValueError(f"{source} must be one of {', '.join(EXECUTORS)}; got {executor!r}")
    return executor


@cache
def choose(executor: str, device: str) -> Choice:
    if executor == "torch":
        return Choice(device, "torch", "it was asked for")
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device == "cuda" or (executor == "triton" and interpreted):
        name, obstacle = "triton", _obstacle("gpu")
        if not interpreted and not (os.environ.get("CC") or any(map(shutil.which, _COMPILERS))):
            obstacle = obstacle or "Triton needs a C compiler to launch kernels, and found none"
    elif device == "cpu":
        name, obstacle = "numba", _obstacle("cpu")
    else:
        return Choice(device, "torch", "there is no fused kernel for this device")
    if obstacle:
        warnings.warn(f"coinstep's steps are slower than usual: {obstacle}", stacklevel=2)
        return Choice(device, "torch", obstacle)
    return Choice(device, name, f"fused kernels, with {name} {import_module(name).__version__}")


def lane_type(executor: str, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> type[Lane]:
    name = choose(executor, device.type).executor
    if name == "triton":
        from .gpu import TritonLane

        return TritonLane
    if name == "numba":
        from .cpu import HAS_FLOAT16, NumbaLane

        if HAS_FLOAT16 or torch.float16 not in dtypes:
            return NumbaLane
    return TorchLane


def orthonormalize(stack: torch.Tensor, executor: str) -> torch.Tensor:
    """The Q of each square matrix's QR factorisation, up to the signs of its columns."""
    if choose(executor, stack.device.type).executor == "triton":
        from . import householder

        if householder.serves(stack):
            return householder.orthonormalize(stack)
    basis: torch.Tensor = torch.linalg.qr(stack).Q
    return basis


_COMPILERS = ("gcc", "clang")


def _obstacle(module: str) -> str | None:
    try:
        import_module(f"{__package__}.{module}")
    except (ImportError, OSError, RuntimeError) as error:
        return f"its fused kernels can't be loaded ({error})"
    return None
