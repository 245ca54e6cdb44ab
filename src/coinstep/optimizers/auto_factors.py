"""One side of a matrix's preconditioner: a covariance of gradients, and its inverse root.

Everything here works on stacks of matrices of one shape.
"""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from .._engine import TINY, Scalar, on_host

BLOCK = 128
"""A long side is whitened in blocks of at most this many lines, so its cost stays linear."""
LONGEST_DENSE = 512
"""Past this, the longer side of a matrix gets one scale for each line."""
DAMPING, FLOOR = 1e-2, 1e-4
"""Added to a covariance's diagonal: this much of itself, and this much of its mean."""
LINE_FLOOR = 1e-3
POWER = 0.5


def factor_shape(length: int, other: int) -> tuple[int, ...]:
    """(blocks, size, size) for a side that is whitened, (length,) for one that is only scaled."""
    size = next(size for size in range(min(BLOCK, length), 0, -1) if length % size == 0)
    if size < BLOCK // 4 and length <= LONGEST_DENSE:
        size = length
    if length > max(LONGEST_DENSE, other) or size < min(8, length):
        return (length,)
    return length // size, size, size


class Lines:
    """Scales each row (`dim` 1) or column (`dim` 2) by its root mean square."""

    def __init__(self, covariance: Tensor, root: Tensor, dim: int) -> None:
        self.across = 3 - dim
        self.covariance, self.root = covariance.unsqueeze(self.across), root.unsqueeze(self.across)

    def apply(self, x: Tensor) -> Tensor:
        return x * self.root.to(x.dtype)

    def observe(self, x: Tensor, weight: Scalar) -> None:
        covariance = self.covariance
        covariance.lerp_((x * x).sum(self.across, keepdim=True).to(covariance.dtype), weight)
        mean = covariance.mean((1, 2), keepdim=True).add_(TINY)
        torch.div(covariance, mean, out=self.root).add_(LINE_FLOOR).rsqrt_()


class Blocks:
    """Whitens the rows (`dim` 1) or columns (`dim` 2) within each block."""

    def __init__(self, covariance: Tensor, root: Tensor, dim: int) -> None:
        self.dim, (self.count, self.blocks, self.size, _) = dim, covariance.shape
        self.covariance, self.root = covariance.flatten(0, 1), root.flatten(0, 1)

    def apply(self, x: Tensor) -> Tensor:
        root = self.root if x.dtype == self.root.dtype else self.root.to(x.dtype)
        if self.blocks == 1:
            return torch.bmm(root, x) if self.dim == 1 else torch.bmm(x, root)
        if self.dim == 1:
            return torch.bmm(root, self._cut(x)).view(x.shape)
        product = torch.bmm(self._cut(x).mT, root)
        return product.unflatten(0, (self.count, -1)).transpose(1, 2).reshape(x.shape)

    def observe(self, x: Tensor, weight: Scalar) -> None:
        x, covariance = self._cut(x), self.covariance
        if x.dtype == covariance.dtype and not isinstance(weight, Tensor):
            covariance.baddbmm_(x, x.mT, beta=1 - weight, alpha=weight)
        else:
            covariance.lerp_(torch.bmm(x, x.mT).to(covariance.dtype), weight)

    def refresh(self, gate: Scalar) -> None:
        damped = self.covariance.view(self.count, -1, self.size, self.size).clone()
        diagonal = damped.diagonal(0, 2, 3)
        damped /= diagonal.mean((1, 2)).add_(TINY).view(-1, 1, 1, 1)
        diagonal.mul_(1 + DAMPING).add_(FLOOR)
        root = inverse_root(damped.flatten(0, 1), FLOOR, self.blocks * self.size * 2)
        self.root.copy_(torch.where(gate > 0, root, self.root) if torch.is_tensor(gate) else root)

    def _cut(self, x: Tensor) -> Tensor:
        x = x if self.dim == 1 else x.mT
        return x if self.blocks == 1 else x.reshape(-1, self.size, x.size(2))


def inverse_root(matrices: Tensor, lowest: float, highest: float) -> Tensor:
    """A^(−1/2) for symmetric matrices whose eigenvalues lie between `lowest` and `highest`."""
    # On an accelerator eigh waits for the device. On a CPU it is the faster, but may not converge.
    if on_host(matrices.device):
        with contextlib.suppress(torch.linalg.LinAlgError):
            values, vectors = torch.linalg.eigh(matrices)
            return torch.bmm(vectors * values.clamp_(min=lowest).pow_(-POWER)[:, None], vectors.mT)
    return iterated_inverse_root(matrices, lowest, highest)


def iterated_inverse_root(matrices: Tensor, lowest: float, highest: float) -> Tensor:
    """The same by products alone: the coupled Newton–Schulz iteration, with scaled steps."""
    identity = torch.eye(matrices.size(1), dtype=matrices.dtype, device=matrices.device)
    root, inverse = matrices / highest, identity.expand_as(matrices)
    # The square roots of the eigenvalues of inverse·root lie in [low, 1], and each step lifts low.
    low = math.sqrt(lowest / highest)
    while low < 1 - 1e-9:
        stretch = math.sqrt(min(3 / (1 + low + low * low), 2.5))
        linear, cubic = 1.5 * stretch, -0.5 * stretch**3
        step = torch.baddbmm(identity, inverse, root, beta=linear, alpha=cubic)
        root, inverse = torch.bmm(root, step), torch.bmm(step, inverse)
        low = linear * low + cubic * low**3
    return inverse / math.sqrt(highest)
