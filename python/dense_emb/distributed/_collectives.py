"""Collectives with autograd, between replicated and sharded or partial tensors."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._autograd.dtensor_shards import LinearMap, unchanged
from dense_emb._core.dtypes import round_once


def all_reduce(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over the ranks. Its gradient must be replicated."""
    return LinearMap.apply(part, lambda tensor: _all_reduce(tensor, mesh), unchanged)


def all_reduce_gradient(replicated: Tensor, mesh: DeviceMesh) -> Tensor:
    """`replicated` unchanged; its gradient is summed over the ranks."""
    return LinearMap.apply(replicated, unchanged, lambda tensor: _all_reduce(tensor, mesh))


def all_gather(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """All ranks' parts, which have one shape, stacked."""
    rank = mesh.get_local_rank()
    return LinearMap.apply(
        part, lambda tensor: _all_gather(tensor, mesh), lambda parts: parts[rank]
    )


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, but rounded once even from float64, and so is its gradient."""
    given = tensor.dtype
    if given == dtype:
        return tensor
    return LinearMap.apply(tensor, lambda t: round_once(t, dtype), lambda t: round_once(t, given))


def _all_reduce(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    # Compiled by torch 2.11, a Function that returns a tensor changed in place loses its gradient.
    return unchanged(total)


def _all_gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    parts = [tensor.new_empty(tensor.shape) for _ in range(mesh.size())]
    dist.all_gather(parts, tensor.contiguous(), group=mesh.get_group())
    return torch.stack(parts)
