"""A rank's shard of a DTensor table, with autograd. Slow to import, as DTensor is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from dense_emb._lazy.marks import share_lazy_mark

ROWS, COLUMNS, REPLICATED = Shard(0), Shard(1), Replicate()

_Map = Callable[[Any], Tensor]


class LinearMap(torch.autograd.Function):
    """A linear map, given with its transpose. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: _Map, transpose: _Map) -> Tensor:
        ctx.backward_maps = transpose, function
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return LinearMap.apply(gradients[0], *ctx.backward_maps), None, None


def unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def refuse_sparse(sparse: bool) -> None:
    if sparse:
        raise ValueError(
            "sparse is True, but a DTensor has no sparse gradient. Use sparse=False, and "
            "dense_emb.optim to update only the rows in use"
        )


def shard_sizes(size: int, ranks: int) -> list[int]:
    """How `Shard` divides a dimension: the last shares may be short, or empty."""
    most = -(-size // ranks)
    return [max(0, min(most, size - rank * most)) for rank in range(ranks)]


def local_table(weight: Tensor) -> Tensor:
    """What this rank looks up in. Its gradient is lazy if that of `weight` may be."""
    shard = weight
    if isinstance(weight, DTensor):
        shard = _local_shard(weight)
        share_lazy_mark(weight, shard)
    # The kernels need a column, so a rank without any looks up zeros, which nobody reads.
    return shard if shard.shape[1] else shard.sum().expand(len(shard), 1)


def _local_shard(table: DTensor) -> Tensor:
    """`table.to_local()`, whose backward misstates the strides of uneven column shards.

    Autograd would then copy the gradient, and torch 2.11 gathers it to do so.
    """
    placed = table.device_mesh, table.placements
    shape, stride = table.shape, (table.shape[1], 1)
    return LinearMap.apply(
        table,
        lambda whole: unchanged(whole.to_local()),
        lambda shard: DTensor.from_local(shard.contiguous(), *placed, shape=shape, stride=stride),
    )
