"""One side of a matrix's preconditioner: a covariance of gradients, and its inverse root.

Everything here works on stacks of matrices of one shape. A line is a row or a column.
"""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from .._engine import TINY, Scalar, on_host

BLOCK = 128
"""A side is whitened in blocks of at most this many lines, so that its cost stays linear."""
LONGEST_WHITENED = 512
"""Past this, the longer side of a matrix gets only a scale for each line."""
LINE_FLOOR = 0.02
"""Added to each line's mean square, as a share of their mean."""
DAMPING = 0.03
"""The diagonal of a full block's covariance grows by this share."""
STEADY = 0.7
"""A line is steady if its gradients usually reach this share of their mean square."""
BURST_DAMPING, BURST_FLOOR = 0.2, 0.02
"""More damping, and a floor, for lines that fire in bursts: their covariance is poorly known."""
LOWEST = 1e-8
"""The floor for steady lines, which lets inputs differ in scale by a factor of 10,000."""
SHORT, EVENING = 32, 0.125
"""On a side this short, each steady line's step is also divided by its variance to twice this
power. Whitening alone leaves the weights of small inputs too far to go."""


def factor_shapes(length: int, other: int) -> dict[str, tuple[int, ...]]:
    """The tensors kept for a side of `length` lines, in a matrix whose other side has `other`."""
    size = next(size for size in range(min(BLOCK, length), 0, -1) if length % size == 0)
    if size < BLOCK // 4 and length <= LONGEST_WHITENED:
        size = length
    if length > max(LONGEST_WHITENED, other) or size < min(8, length):
        return dict.fromkeys(("covariance", "root"), (length,))
    blocks = length // size, size, size
    return {"covariance": blocks, "root": blocks, "steadiness": blocks[:2]}


class Lines:
    """Divides each row (`dim` 1) or column (`dim` 2) by its root mean square."""

    def __init__(self, dim: int, covariance: Tensor, root: Tensor) -> None:
        self.across = 3 - dim
        self.covariance, self.root = covariance.unsqueeze(self.across), root.unsqueeze(self.across)

    def apply(self, x: Tensor) -> Tensor:
        return x * cast(self.root, x.dtype)

    def observe(self, x: Tensor, weight: Scalar) -> None:
        covariance = self.covariance
        covariance.lerp_(cast((x * x).sum(self.across, keepdim=True), covariance.dtype), weight)
        mean = covariance.mean((1, 2), keepdim=True).add_(TINY)
        torch.div(covariance, mean, out=self.root).add_(LINE_FLOOR).rsqrt_()


class Blocks:
    """Whitens the rows (`dim` 1) or columns (`dim` 2) within each block."""

    def __init__(self, dim: int, covariance: Tensor, root: Tensor, steadiness: Tensor) -> None:
        self.dim, self.steadiness = dim, steadiness
        self.count, self.blocks, self.size = steadiness.shape
        self.covariance, self.root = covariance.flatten(0, 1), root.flatten(0, 1)

    def apply(self, x: Tensor) -> Tensor:
        root = cast(self.root, x.dtype)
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
            covariance.lerp_(cast(torch.bmm(x, x.mT), covariance.dtype), weight)

    def refresh(self, x: Tensor, gate: Scalar) -> None:
        """Find the root anew. `x` is what was observed last."""
        damped = self.covariance.unflatten(0, (self.count, -1)).clone()
        variance = damped.diagonal(0, 2, 3)
        damped /= variance.mean((1, 2), keepdim=True).add_(TINY).unsqueeze(3)
        latest = cast((x * x).sum(3 - self.dim), variance.dtype).view_as(variance)
        latest /= latest.mean((1, 2), keepdim=True).add_(TINY)
        self.steadiness.lerp_((latest / (variance + TINY)).clamp_(max=1), 0.3 * gate)
        doubt = (1 - self.steadiness / STEADY).clamp_(min=0)
        # Smaller blocks are better known, unless their products were rounded to bfloat16.
        damping = DAMPING * (1 if x.dtype.itemsize == 2 else min(self.size / BLOCK, 1) ** 1.5)
        variance.mul_(1 + damping + BURST_DAMPING * doubt).add_(BURST_FLOOR * doubt**2 + LOWEST)
        root = inverse_root(damped.flatten(0, 1), LOWEST, 2 * self.blocks * self.size)
        if self.blocks * self.size <= SHORT:
            evening = (variance ** (EVENING * (doubt - 1))).flatten(0, 1)
            root *= evening[:, None] * evening[..., None]
        self.root.copy_(torch.where(gate > 0, root, self.root) if torch.is_tensor(gate) else root)

    def _cut(self, x: Tensor) -> Tensor:
        x = x if self.dim == 1 else x.mT
        return x if self.blocks == 1 else x.reshape(-1, self.size, x.size(2))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    # On small models, even a call of `to` that does nothing shows in the step's time.
    return x if x.dtype == dtype else x.to(dtype)


def inverse_root(matrices: Tensor, lowest: float, highest: float) -> Tensor:
    """A^(−1/2) for symmetric matrices whose eigenvalues lie between `lowest` and `highest`."""
    # On an accelerator eigh waits for the device. On a CPU it is the faster, but may not converge.
    if on_host(matrices.device):
        with contextlib.suppress(torch.linalg.LinAlgError):
            values, vectors = torch.linalg.eigh(matrices)
            # Rounding can leave the smallest eigenvalues below zero.
            scales = values.abs_().clamp_(min=lowest).rsqrt_()
            return torch.bmm(vectors * scales[:, None], vectors.mT)
    return iterated_inverse_root(matrices, lowest, highest)


def iterated_inverse_root(matrices: Tensor, lowest: float, highest: float) -> Tensor:
    """The same by products alone: the coupled Newton–Schulz iteration, with stretched steps."""
    identity = torch.eye(matrices.size(1), dtype=matrices.dtype, device=matrices.device)
    # In float32, torch may be told to round products to 10 bits, and the iteration would diverge.
    if matrices.is_cuda:
        identity = identity.double()
    root, inverse = matrices.to(identity) / highest, identity.expand_as(matrices)
    # The square roots of the eigenvalues of inverse·root lie in [low, 1], and each step lifts low.
    low = math.sqrt(lowest / highest)
    while low < 1 - 1e-9:
        stretch = math.sqrt(min(3 / (1 + low + low * low), 2.5))
        linear, cubic = 1.5 * stretch, -0.5 * stretch**3
        step = torch.baddbmm(identity, inverse, root, beta=linear, alpha=cubic)
        root, inverse = torch.bmm(root, step), torch.bmm(step, inverse)
        low = linear * low + cubic * low**3
    return (inverse / math.sqrt(highest)).to(matrices.dtype)
