"""Collectives with autograd, between replicated and sharded or partial tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dense_emb._core.dtypes import round_once

_Map = Callable[[Any], Tensor]


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: _Map, transpose: _Map) -> Tensor:
        ctx.backward_maps = transpose, function
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(gradients[0], *ctx.backward_maps), None, None


def all_reduce(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over the ranks. Its gradient must be replicated."""
    return _Linear.apply(part, lambda tensor: _all_reduce(tensor, mesh), _unchanged)


def all_reduce_gradient(replicated: Tensor, mesh: DeviceMesh) -> Tensor:
    """`replicated` unchanged; its gradient is summed over the ranks."""
    return _Linear.apply(replicated, _unchanged, lambda tensor: _all_reduce(tensor, mesh))


def all_gather(part: Tensor, mesh: DeviceMesh) -> Tensor:
    """All ranks' parts, which have one shape, stacked."""
    rank = mesh.get_local_rank()
    return _Linear.apply(part, lambda tensor: _all_gather(tensor, mesh), lambda parts: parts[rank])


def local_shard(table: DTensor) -> Tensor:
    """`table.to_local()`, whose backward misstates the strides of uneven column shards.

    Autograd would then copy the gradient, and torch 2.11 gathers it to do so.
    """
    placed = table.device_mesh, table.placements
    shape, stride = table.shape, (table.shape[1], 1)
    return _Linear.apply(
        table,
        lambda whole: _unchanged(whole.to_local()),
        lambda shard: DTensor.from_local(shard.contiguous(), *placed, shape=shape, stride=stride),
    )


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, but rounded once even from float64, and so is its gradient."""
    given = tensor.dtype
    if given == dtype:
        return tensor
    return _Linear.apply(tensor, lambda t: round_once(t, dtype), lambda t: round_once(t, given))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _all_reduce(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    # Compiled by torch 2.11, a Function that returns a tensor changed in place loses its gradient.
    return _unchanged(total)


def _all_gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    parts = [tensor.new_empty(tensor.shape) for _ in range(mesh.size())]
    dist.all_gather(parts, tensor.contiguous(), group=mesh.get_group())
    return torch.stack(parts)
