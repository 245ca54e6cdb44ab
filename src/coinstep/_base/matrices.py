"""How tensors are seen as stacks of matrices, whatever their layout, device or sharding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import on_host
from .options import Group
from .sharding import is_sharded, local, placed_like, share_work, stack_whole, whole

LONGEST_KERNEL = 15
"""Three dimensions are a convolution's, not a stack's, if either of the last two is this short."""
HUGE_ON_CPU, HUGE = 1 << 22, 1 << 25
"""From this many weights, products work in place, on a sixteenth of as many at a time."""
LARGE = 1 << 16
"""From this many weights, a tensor's memory matters more than the calls that it takes."""
BUCKET_ON_CPU, BUCKET = 1 << 21, 1 << 25
"""The most weights in a bucket of several tensors, which bounds the temporaries."""


class Matrices(NamedTuple):
    """The shape of a stack of real matrices."""

    depth: int
    rows: int
    columns: int


def as_matrices(param: Tensor, group: Group) -> Matrices | None:
    """The stack that `param` holds, or None if it has under two dimensions or no weights.

    ``[experts, rows, columns]`` is a stack. A convolution is one matrix, with a row for each
    output channel. A group's ``"stacked"`` settles which of the two its tensors are.
    """
    if param.ndim < 2 or not param.numel():
        return None
    stacked = group.get("stacked")
    if stacked is None:
        stacked = param.ndim == 3 and min(param.shape[1:]) > LONGEST_KERNEL
    depth, rows = (param.shape[:-2].numel(), param.size(-2)) if stacked else (1, len(param))
    return Matrices(depth, rows, param.numel() // (depth * rows) * (2 if param.is_complex() else 1))


def is_matrix(param: Tensor) -> bool:
    return param.ndim >= 2 and param.numel() >= 2


def is_large(param: Tensor) -> bool:
    return param.numel() >= LARGE


def partition(
    params: Sequence[Tensor], rows: list[int], kind: Callable[[Tensor], Hashable], ranks: int = 1
) -> list[list[int]]:
    """`rows` in buckets of one kind and a bounded size, with equal shapes side by side.

    The bound is for each of the `ranks` that will share a bucket's products.
    """
    limit = ranks * (BUCKET_ON_CPU if on_host(params[rows[0]].device) else BUCKET)
    buckets: list[list[int]] = []
    latest: dict[Hashable, tuple[list[int], int]] = {}
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: params[row].shape):
        alike[kind(params[row]), params[row].shape].append(row)
    for same in alike.values():
        key, each = kind(params[same[0]]), params[same[0]].numel()
        most = max(limit // max(each, 1), 1)
        # A shape is split only if it fills a bucket, since each part takes products of its own.
        for some in (same[first : first + most] for first in range(0, len(same), most)):
            bucket, size = latest.get(key, ([], 0))
            if not bucket or size + each * len(some) > limit:
                bucket, size = [], 0
                buckets.append(bucket)
            bucket += some
            latest[key] = bucket, size + each * len(some)
    return buckets


def whole_real(param: Tensor) -> Tensor:
    """All of a parameter's real numbers, from all its shards."""
    weights = whole(param.detach())
    return torch.view_as_real(weights) if weights.is_complex() else weights


def matrices_of(param: Tensor, group: Group) -> Matrices:
    """The same, with a vector as one row, and without leading dimensions of 1."""
    while param.ndim > 2 and len(param) == 1:
        param = torch.empty(param.shape[1:], dtype=param.dtype, device="meta")
    return as_matrices(param, group) or Matrices(1, 1, param.numel() * (1 + param.is_complex()))


@cache
def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, unless this CPU would have to emulate it."""
    if device.type != "cpu":
        return torch.bfloat16
    found = torch.cpu.get_capabilities()
    native = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def slab_size(weights: int, device: torch.device) -> int | None:
    """How many weights of a stack to multiply at a time. None for all."""
    huge = HUGE_ON_CPU if on_host(device) else HUGE
    return huge // (16 if on_host(device) else 2) if weights >= huge else None


def slabs(x: Tensor, dim: int, size: int | None) -> Sequence[Tensor]:
    """Views of about `size` elements, cut along `dim`."""
    return x.split(max(size * x.size(dim) // x.numel(), 128), dim) if size else (x,)


def widened(x: Tensor) -> Tensor:
    """`x`, in a dtype that its device can multiply at speed."""
    return x.to(product_dtype(x.device)) if x.dtype == torch.bfloat16 else x


def real_dtype(param: Tensor) -> torch.dtype:
    """The dtype in which to compute with a parameter's numbers."""
    return torch.promote_types(param.dtype.to_real(), torch.float32)


class MatrixBuffers:
    """Room for `count` numbers for each weight of some parameters of one shape.

    Rules see each as a list of `parts`, laid out and sharded like the `weights`. Products see
    `matrices`. Where the two can't be the same memory, `gather` and `scatter` copy between them.
    By default they have the dtype in which products are fastest.
    """

    def __init__(
        self,
        count: int,
        params: Sequence[Tensor],
        weights: Sequence[Tensor],
        shape: Matrices,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._param, first = params[0], weights[0]
        dtype = dtype or product_dtype(first.device)
        sizes = count, len(params), *self._param.shape, *first.shape[self._param.ndim :]
        self._wholes = torch.empty(sizes, dtype=dtype, device=first.device)
        self.matrices = self._wholes.view(count, -1, shape.rows, shape.columns).unbind()
        self._apart = is_sharded(self._param) or not all(w.is_contiguous() for w in weights)
        self.parts: list[Sequence[Tensor]] = [
            [torch.empty_like(w, dtype=dtype) for w in weights] if self._apart else each.unbind()
            for each in self._wholes
        ]

    def gather(self) -> None:
        if self._apart:
            parts = [part for parts in self.parts for part in parts]
            self._wholes.flatten(0, 1).copy_(stack_whole(parts, self._param))

    def scatter(self, number: int) -> None:
        if self._apart:
            for source, part in zip(self._wholes[number], self.parts[number], strict=True):
                part.copy_(local(placed_like(source, self._param)))

    def apply(self, function: Callable[[Tensor], Tensor]) -> None:
        """Put the first buffer's matrices through a `function` of stacks. The ranks share that."""
        self.gather()
        self.matrices[0].copy_(share_work(function, self.matrices[0], self._param))
        self.scatter(0)
