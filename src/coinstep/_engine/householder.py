"""Householder's QR of a stack of small matrices, in one Triton launch.

torch factors such a stack on CUDA with a long series of launches for each matrix.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from .cache import load
from .check import DISAGREED
from .launch import Kernel, is_sound

LARGEST = 128
"""A matrix and its Q must fit in the registers of one program."""

# Each reflection is applied to the matrix and to Qᵀ, which starts as the identity.
_KERNEL = """
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["matrices", "bases", "size"])
def kernel(matrices, bases, size):
    line = tl.arange(0, {block})
    row, column = line[:, None], line[None, :]
    first = tl.program_id(0).to(tl.int64) * size * size
    inside = tl.maximum(row, column) < size
    a = tl.load(matrices + first + (row * size + column), mask=inside, other=0.0)
    q = tl.where(row == column, 1.0, 0.0)
    k = size * 0
    while k < size - 1:
        x = tl.where(line >= k, tl.sum(tl.where(column == k, a, 0.0), 1), 0.0)
        head, norm = tl.sum(tl.where(line == k, x, 0.0)), tl.sqrt_rn(tl.sum(x * x))
        v = tl.where(line == k, head + tl.where(head < 0, -norm, norm), x)[:, None]
        half = norm * (norm + tl.abs(head))
        scaled = v * tl.where(half > 0, tl.div_rn(1.0, half), 0.0)
        a -= scaled * tl.sum(v * a, 0)[None, :]
        q -= scaled * tl.sum(v * q, 0)[None, :]
        k += 1
    tl.store(bases + first + (row * size + column), q, mask=inside)
"""


@cache
def kernel(block: int) -> Kernel:
    return Kernel(load(_KERNEL.format(block=block)).kernel, warps=8 if block > 64 else 4)


def serves(stack: Tensor) -> bool:
    if type(stack) is not Tensor or stack.dtype != torch.float32 or stack.size(1) > LARGEST:
        return False
    block = _block(stack)
    return is_sound(("QR", block), stack.device, lambda: _disagreement(block, stack.device))


def orthonormalize(stack: Tensor) -> Tensor:
    stack = stack.contiguous()
    transposed = torch.empty_like(stack)
    kernel(_block(stack))(stack.device, len(stack), stack, transposed, stack.size(1))
    return transposed.mT


def _block(stack: Tensor) -> int:
    return max(1 << (stack.size(1) - 1).bit_length(), 16)


def _disagreement(block: int, device: torch.device) -> str | None:
    size, random = block // 2 + 1, torch.Generator().manual_seed(0)
    sample = torch.randn(2, size, size, generator=random, dtype=torch.float32, device="cpu")
    cosines = (orthonormalize(sample.to(device)).cpu() * torch.linalg.qr(sample).Q).sum(1)
    return None if (cosines.abs() - 1).abs().max() < 1e-3 else DISAGREED
