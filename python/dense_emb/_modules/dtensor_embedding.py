"""`embedding` of DTensors, as torch's `RowwiseParallel` and `ColwiseParallel` call it.

Each rank looks up every id in its shard. The result is a DTensor, which the style redistributes:
row shards give a partial sum, and column shards some columns. Slow to import, as DTensor is.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from dense_emb._autograd.dtensor_overflow import check_each_placement
from dense_emb._autograd.dtensor_shards import (
    COLUMNS,
    REPLICATED,
    ROWS,
    LinearMap,
    local_table,
    refuse_sparse,
    shard_sizes,
    unchanged,
)
from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import one_table_layout
from dense_emb._modules.embedding_bag import shrink_rows
from dense_emb._ops.inputs import Inputs

check_each_placement()  # only the rank that holds a row sees its gradient overflow


def dtensor_embedding(
    input: Any,
    weight: Any,
    padding: int,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor:
    """`padding` is a row of the whole table, or -1."""
    refuse_sparse(sparse)
    _check_table(weight, input.device_mesh)
    ids = input.full_tensor()
    if max_norm is not None:
        _shrink_rows(weight.detach(), ids, max_norm, norm_type)
    output = _look_up(ids, weight, padding, scale_grad_by_freq)
    # As in torch, the rows of a replicated table are placed like their ids.
    placements = [
        of_ids if of_table == REPLICATED and of_ids.is_shard() else placement
        for of_ids, of_table, placement in zip(
            input.placements, weight.placements, output.placements, strict=True
        )
    ]
    if tuple(placements) == output.placements:
        return output
    return output.redistribute(placements=placements)


def _check_table(weight: Tensor, mesh: Any) -> None:
    if not isinstance(weight, DTensor) or weight.device_mesh != mesh:
        raise ValueError(f"input is a DTensor on {mesh}, so weight must be one on that mesh too")
    if any(placement not in (ROWS, COLUMNS, REPLICATED) for placement in weight.placements):
        raise ValueError(
            f"weight is placed as {weight.placements}, but dense_emb needs it sharded or replicated"
        )


def _look_up(ids: Tensor, weight: DTensor, padding: int, scale_grad_by_freq: bool) -> DTensor:
    shard, bags = local_table(weight), ids.reshape(-1, 1)
    (first_row, rows), (_, width) = _share(weight, 0), _share(weight, 1)
    layout = one_table_layout([rows, shard.shape[1]], "sum", None)
    layout = layout._replace(row_shards=[first_row, weight.shape[0]])
    # A recorded lookup has one padding id for both directions, and gives zeros for it.
    patches_padding = padding >= 0 and torch.compiler.is_compiling()
    local = lookup(
        Inputs(bags, None, None),
        layout._replace(feature_padding=[padding]) if patches_padding else layout,
        [shard],
        include_last_offset=False,
        scale_grad_by_freq=scale_grad_by_freq,
        gradient_padding=-1 if patches_padding else padding,
    )
    if patches_padding and 0 <= padding - first_row < rows:
        local = torch.where(bags == padding, shard.detach()[padding - first_row], local)
    local = local if width else local[:, :0]
    return _as_dtensor(local.view(*ids.shape, width), weight)


def _as_dtensor(local: Tensor, weight: DTensor) -> DTensor:
    """Not `from_local` alone: a row shard needs the whole gradient, even if it comes in parts."""
    mesh, shape = weight.device_mesh, (*local.shape[:-1], weight.shape[1])
    stride = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
    of_gradient: list[Placement] = [
        Shard(len(shape) - 1) if placement == COLUMNS else REPLICATED
        for placement in weight.placements
    ]
    of_output = [
        Partial() if of_table == ROWS else placement
        for of_table, placement in zip(weight.placements, of_gradient, strict=True)
    ]
    return LinearMap.apply(
        local,
        lambda part: DTensor.from_local(
            part, mesh, of_output, shape=torch.Size(shape), stride=stride
        ),
        lambda gradient: unchanged(gradient.redistribute(placements=of_gradient).to_local()),
    )


def _share(weight: DTensor, dim: int) -> tuple[int, int]:
    """Where this rank's shard starts in that dimension, and its size."""
    mesh, first, size = weight.device_mesh, 0, weight.shape[dim]
    for mesh_dim, placement in enumerate(weight.placements):
        if placement.is_shard(dim):
            sizes, rank = shard_sizes(size, mesh.size(mesh_dim)), mesh.get_local_rank(mesh_dim)
            first, size = first + sum(sizes[:rank]), sizes[rank]
    return first, size


def _shrink_rows(weight: Any, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """A norm needs the whole row, so each rank gathers the rows in use, and keeps its part."""
    ids = ids.unique()
    whole = _look_up(ids, weight, -1, False).full_tensor()
    shrink_rows(whole, torch.arange(len(ids), device=ids.device), max_norm, norm_type)
    (first_row, rows), (first_column, width) = _share(weight, 0), _share(weight, 1)
    held = (ids >= first_row) & (ids < first_row + rows)
    weight.to_local()[ids[held] - first_row] = whole[held, first_column : first_column + width]
