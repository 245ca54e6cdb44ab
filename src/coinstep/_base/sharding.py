"""DTensors: their local parts, sums over shards, and work on whole matrices."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine import Scalar, unpack, widest_float


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and nobody can hold one without having imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 manages this parameter. prodigyopt goes by the same mark."""
    return hasattr(param, "_fsdp_flattened")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Any, param: Any) -> Tensor:
    """`tensor`, sharded as `param` is."""
    if not is_sharded(param):
        return whole(tensor)
    if not is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    if tensor.placements != param.placements:
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


def from_local(part: Tensor, param: Any) -> Tensor:
    """The tensor of `param`'s shape and sharding whose local part is `part`."""
    if not is_sharded(param):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = param.device_mesh, param.placements
    return DTensor.from_local(part, mesh, placements, shape=param.shape, stride=param.stride())


def stack_whole(parts: Sequence[Tensor], param: Any) -> Tensor:
    """A stack of whole tensors, from this rank's `parts`, which are sharded as `param` is.

    It takes one collective for each sharded dimension of the mesh.
    """
    if not is_sharded(param):
        return torch.stack(list(parts))
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if any(type(place) not in (Shard, Replicate) for place in param.placements):
        return torch.stack([whole(from_local(part, param)) for part in parts])
    places = [Shard(place.dim + 1) if place.is_shard() else place for place in param.placements]
    like = torch.empty(len(parts), *param.shape, device="meta")
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    stack = DTensor.from_local(torch.stack(list(parts)), param.device_mesh, places, **layout)
    return stack.full_tensor()


def process_groups(param: Any) -> tuple[Any, ...]:
    """The groups of ranks among which `param` is split. Replicas are in none of them."""
    if not is_sharded(param):
        return ()
    splits = [dim for dim, place in enumerate(param.placements) if not place.is_replicate()]
    return tuple(param.device_mesh.get_group(dim) for dim in splits)


def add_over(groups: Sequence[Any], sums: list[Scalar], device: torch.device) -> list[Scalar]:
    """Totals of each rank's `sums`, the same to the bit on all of them."""
    dtype = widest_float(device)
    parts = [
        x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in sums
    ]
    return unpack(sum_over(groups, torch.stack(parts)))


def sum_over(groups: Sequence[Any], tensor: Tensor) -> Tensor:
    """Add up each rank's `tensor` in place."""
    for group in groups:
        dist.all_reduce(tensor, group=group)
    return tensor


def largest_magnitude(param: Tensor) -> Tensor:
    """max |w| over all shards, as a 0-d tensor."""
    part = local(param).detach()
    largest = torch.linalg.vector_norm(part if part.numel() else part.new_zeros(1), torch.inf)
    largest = largest.to(widest_float(part.device))
    for group in process_groups(param):
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    return largest


def workers(param: Tensor) -> int:
    """How many ranks `share_work` has for tensors that are sharded as `param` is."""
    return next(map(dist.get_world_size, process_groups(param)), 1)


def share_work(function: Callable[[Tensor], Tensor], stack: Tensor, param: Tensor) -> Tensor:
    """`function(stack)`, of which each rank computes some layers. It takes one collective."""
    if not (groups := process_groups(param)):
        return function(stack)
    height = -(-len(stack) // workers(param))
    results = stack.new_zeros(workers(param), height, *stack.shape[1:])
    mine = torch.zeros_like(results[0])
    if len(layers := stack[height * dist.get_rank(groups[0]) :][:height]):
        mine[: len(layers)] = function(layers)
    dist.all_gather(list(results), mine, group=groups[0])
    return results.flatten(0, 1)[: len(stack)]
