"""A lookup in sharded tables: one call of the kernels on each rank, then an exchange of outputs.

Row shards give partial sums, which are all-reduced. Column shards give some columns, which are
all-gathered. A replicated table gives every rank its output already.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from dense_emb._autograd.dtensor_shards import (
    COLUMNS,
    REPLICATED,
    ROWS,
    local_table,
    refuse_sparse,
    shard_sizes,
)
from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import table_shapes
from dense_emb._core.dtypes import FLOAT_DTYPES, sum_dtype
from dense_emb._core.layout import Layout, block_shapes
from dense_emb._ops.inputs import Inputs, feature_of_each_id
from dense_emb.distributed._collectives import (
    all_gather,
    all_reduce,
    all_reduce_gradient,
    cast,
)
from dense_emb.distributed._same_batch import JoinedOutput, compare_batches


class _Block(NamedTuple):
    """A range of the output's last dimension, which holds `bags` rows of one feature."""

    placement: Placement
    bags: int
    width: int


@dataclass
class ShardedLookup:
    """Stands in for `lookup`. The layout that it takes describes the whole tables."""

    mesh: DeviceMesh
    batches_compared: bool = False

    def __call__(
        self,
        inputs: Inputs,
        layout: Layout,
        weights: list[Tensor],
        output_dtype: torch.dtype | None,
        sparse: bool,
        names: str,
    ) -> Tensor:
        indices, offsets, sample_weights = inputs
        refuse_sparse(sparse)
        placements = [self._placement(weight) for weight in weights]
        by_feature = [placements[table] for table in layout.feature_tables]
        output_dtype = output_dtype or weights[0].dtype
        unrounded = sum_dtype(weights[0].dtype)
        if isinstance(sample_weights, Tensor) and sample_weights.requires_grad:
            alone = cast(sample_weights, unrounded)
            sample_weights = all_reduce_gradient(alone, self.mesh)
            if REPLICATED in by_feature:  # there, each rank computes the full gradient by itself
                inside = _reads_replicated_table(alone.numel(), offsets, layout, by_feature)
                sample_weights = alone.where(inside.view(alone.shape), sample_weights)

        shards, local_layout = self._local_tables(weights, placements, layout)
        # Partial sums travel unrounded. A bad output_dtype goes on to `lookup`, which names it.
        partial = ROWS in by_feature and output_dtype in FLOAT_DTYPES
        inputs, dtype = (
            Inputs(indices, offsets, sample_weights),
            unrounded if partial else output_dtype,
        )
        local = lookup(inputs, local_layout, shards, dtype, feature_names=names)
        if self.mesh.size() > 1 and not local.is_meta:
            batch = inputs, layout.batch_sizes
            if torch.compiler.is_compiling():
                local = local * compare_batches(*batch, self.mesh, wait=False)
            else:  # a loader that splits the data by rank shows at once, so the first call waits
                compare_batches(*batch, self.mesh, wait=not self.batches_compared)
                self.batches_compared = True
        return self._exchange(local, _blocks(layout, by_feature), output_dtype)

    def _placement(self, weight: Tensor) -> Placement:
        if not isinstance(weight, DTensor):
            return REPLICATED
        if weight.device_mesh != self.mesh or weight.placements[0] not in (
            ROWS,
            COLUMNS,
            REPLICATED,
        ):
            raise ValueError(
                f"a table is placed as {weight.placements} on {weight.device_mesh}, but must be "
                f"sharded or replicated on {self.mesh}. Under fully_shard, call the module itself, "
                "not its forward"
            )
        return weight.placements[0]

    def _local_tables(
        self, weights: list[Tensor], placements: list[Placement], layout: Layout
    ) -> tuple[list[Tensor], Layout]:
        held = {weight: local_table(weight) for weight in dict.fromkeys(weights)}  # ties survive
        shards = [held[weight] for weight in weights]
        rank, ranks = self.mesh.get_local_rank(), self.mesh.size()
        row_shards: list[int] = []
        for placement, rows in zip(placements, layout.table_shapes[::2], strict=True):
            row_shards += sum(shard_sizes(rows, ranks)[:rank]) if placement == ROWS else 0, rows
        return shards, layout._replace(table_shapes=table_shapes(shards), row_shards=row_shards)

    def _exchange(self, local: Tensor, blocks: list[_Block], dtype: torch.dtype) -> Tensor:
        rank, ranks = self.mesh.get_local_rank(), self.mesh.size()
        sizes = [block.bags * _local_width(block, rank, ranks) for block in blocks]
        pieces = list(local.split(sizes, dim=-1))
        for placement in ROWS, COLUMNS, REPLICATED:
            chosen = [n for n, block in enumerate(blocks) if block.placement == placement]
            if not chosen:
                continue
            joined = (
                local if len(chosen) == len(blocks) else _cat_columns([pieces[n] for n in chosen])
            )
            joined = cast(all_reduce(joined, self.mesh) if placement == ROWS else joined, dtype)
            if placement == COLUMNS:
                finished = self._gather_columns(joined, [blocks[n] for n in chosen])
            else:
                finished = list(joined.split([sizes[n] for n in chosen], dim=-1))
            for n, piece in zip(chosen, finished, strict=True):
                pieces[n] = piece
        if ranks == 1 or local.is_meta:
            return _cat_columns(pieces)
        return JoinedOutput.apply(self.mesh, *pieces)

    def _gather_columns(self, joined: Tensor, blocks: list[_Block]) -> list[Tensor]:
        ranks = self.mesh.size()
        widths = [[_local_width(block, rank, ranks) for block in blocks] for rank in range(ranks)]
        sizes = [[b.bags * w for b, w in zip(blocks, of_rank, strict=True)] for of_rank in widths]
        longest = sum(sizes[0])
        parts = all_gather(
            torch.nn.functional.pad(joined, (0, longest - joined.shape[-1])), self.mesh
        )
        pieces = [
            part.split([*of_rank, longest - sum(of_rank)], dim=-1)
            for part, of_rank in zip(parts.unbind(), sizes, strict=True)
        ]
        finished = []
        for n, block in enumerate(blocks):
            holders = [rank for rank, share in enumerate(shard_sizes(block.width, ranks)) if share]
            columns = [pieces[r][n].unflatten(-1, (block.bags, widths[r][n])) for r in holders]
            finished.append(_cat_columns(columns).flatten(-2))
        return finished


def _cat_columns(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, dim=-1)


def _local_width(block: _Block, rank: int, ranks: int) -> int:
    return (
        max(1, shard_sizes(block.width, ranks)[rank]) if block.placement == COLUMNS else block.width
    )


def _blocks(layout: Layout, by_feature: list[Placement]) -> list[_Block]:
    shapes = block_shapes(layout.feature_widths(), layout.batch_sizes or [1] * len(by_feature))
    return [_Block(by_feature[n % len(by_feature)], *shape) for n, shape in enumerate(shapes)]


def _reads_replicated_table(
    ids: int, offsets: Any, layout: Layout, by_feature: list[Placement]
) -> Tensor:
    """`[ids]`: whether each id's table is replicated."""
    # Offsets of the wrong shape go on to `lookup`, which explains.
    features = feature_of_each_id(
        ids, offsets.flatten().long(), len(by_feature), layout.batch_sizes
    )
    whole = [features == f for f, placement in enumerate(by_feature) if placement == REPLICATED]
    return functools.reduce(torch.logical_or, whole)
