"""A lookup in tables that are sharded by rows, with each rank's own batch.

`dispatch` sends each id to its owner, and `combine` brings back the sums. Their gradient goes to
the owners when the backward has ended, in the one exchange of `_gradient_exchange.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._autograd.router import lookup
from dense_emb._core import torch_private
from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.layout import MAX, MEAN, NO_PADDING, SUM, join_output, plain_layout
from dense_emb._core.options import LookupOptions
from dense_emb._modules.ids import check_ids
from dense_emb._ops.inputs import Inputs, explicit_inputs
from dense_emb._ops.portable import blocks_of
from dense_emb._ops.route_ids import Routes, route_ids, rows_per_shard
from dense_emb._ops.sources import Backward
from dense_emb._tables.rows import is_dtensor
from dense_emb.distributed._collectives import cast
from dense_emb.distributed._features import BatchByFeature, offsets_of, with_one_id_bags
from dense_emb.distributed._messages import Message, exchange, new_buffer, report_failure

# Takes a backward for each rank, and the table of each of their layouts' tables.
SendGradients = Callable[[list[Backward], list[Any]], None]


def sharded_lookup(
    options: LookupOptions, inputs: Inputs, weights: list[Any], purpose: str, send: SendGradients
) -> Tensor:
    try:
        _check_batch(options, inputs, weights)
    except Exception:
        report_failure(next(filter(is_dtensor, weights)).device_mesh)
        raise
    if not options.layout.is_unpooled():
        return _checked_lookup(options, inputs, weights, purpose, send)
    rows = _checked_lookup(*with_one_id_bags(options, inputs), weights, purpose, send)
    return rows.view(-1, options.layout.feature_widths()[0])


def _checked_lookup(
    options: LookupOptions, inputs: Inputs, weights: list[Any], purpose: str, send: SendGradients
) -> Tensor:
    sharded = [table for table, weight in enumerate(weights) if is_dtensor(weight)]
    replicated = [table for table in range(len(weights)) if table not in sharded]
    batch, layout = BatchByFeature(options, inputs), options.layout
    features, own, own_inputs = batch.select(sharded)
    pooled = _pool_shards(own, own_inputs, [weights[t] for t in sharded], purpose, send)
    pooled = cast(pooled, options.output_dtype)
    if len(features) == len(layout.feature_tables):
        # Only a batch from several ranks is laid out otherwise than `select` leaves it.
        is_laid_out = own.layout.batch_sizes == layout.batch_sizes
        return (
            pooled
            if is_laid_out
            else join_output(blocks_of(pooled, own.layout), layout.batch_sizes)
        )
    blocks = dict(zip(features, blocks_of(pooled, own.layout), strict=True))
    features, own, own_inputs = batch.select(replicated)
    tables = [weights[table] for table in replicated]
    output = lookup(own_inputs, own.layout, tables, options.output_dtype, report_faults=False)
    blocks.update(zip(features, blocks_of(output, own.layout), strict=True))
    return join_output([blocks[feature] for feature in range(len(blocks))], layout.batch_sizes)


def _check_batch(options: LookupOptions, inputs: Inputs, weights: list[Any]) -> None:
    """As a lookup in the whole tables would."""
    if options.sparse or options.scale_grad_by_freq:
        raise ValueError("a sharded table takes neither sparse=True nor scale_grad_by_freq=True")
    layout, like = options.layout, weights[0].to_local() if is_dtensor(weights[0]) else weights[0]
    if len({weight.dtype for weight in weights}) > 1:
        raise TypeError(f"the tables are {[w.dtype for w in weights]}, but must have one dtype")
    if inputs.sample_weights is not None and MAX in layout.feature_modes:
        raise ValueError("per_sample_weights cannot be used with mode 'max'")
    if inputs.sample_weights is not None and layout.is_unpooled():
        raise ValueError("per_sample_weights cannot be used without pooling")
    rows = [layout.table_shape(table)[0] for table in layout.feature_tables]
    with torch.no_grad():
        explicit = Inputs(*explicit_inputs(inputs, options.include_last_offset))
        rest = options.feature_names, layout.spare_indices, layout.feature_padding
        check_ids(explicit, rows, layout.batch_sizes, like, *rest)


def _pool_shards(
    options: LookupOptions,
    inputs: Any,
    tables: list[Any],
    purpose: str,
    send: SendGradients,
) -> Tensor:
    """Not yet rounded."""
    layout, mesh = options.layout, tables[0].device_mesh
    weights = inputs.sample_weights  # applied here, where their gradient is needed
    # Routing reads no table, so it has kernels for a float64 one too.
    of_ids = LookupOptions(layout, torch.float32, torch.float32)
    routes = route_ids(of_ids, inputs, mesh.size(), by_id=weights is not None)
    trip = _Trip(options, routes, mesh, purpose, send)
    returned = _Returned.apply(trip, *tables)

    widths, features = layout.feature_widths(), range(len(layout.feature_tables))
    shapes = [n for f in features for n in (sum([c[f] for c in routes.segment_counts]), widths[f])]
    modes = [MAX if mode == MAX else SUM for mode in layout.feature_modes]
    own = plain_layout(shapes, list(features), modes, layout.batch_sizes, flat=True)
    weights = None if weights is None else weights[routes.positions]
    segments = Inputs(routes.segments, routes.segment_offsets, weights)
    sums = lookup(segments, own, [returned], report_faults=False)
    if MEAN not in layout.feature_modes:
        return sums
    blocks = blocks_of(sums, own)
    sizes = routes.bag_sizes.clamp(min=1)[:, None].split([len(block) for block in blocks])
    parts = zip(blocks, sizes, layout.feature_modes, strict=True)
    return join_output([b / n if mode == MEAN else b for b, n, mode in parts], own.batch_sizes)


@dataclass
class _Trip:
    """One batch's way to the owners of its rows, and back."""

    options: LookupOptions
    routes: Routes
    mesh: DeviceMesh
    purpose: str
    send_gradients: SendGradients

    def by_owner(self) -> list[tuple[list[int], Tensor, Tensor]]:
        """Its segments' numbers by feature, their ids and their lengths."""
        counts = self.routes.segment_counts
        ids = self.routes.ids.split(self.routes.id_counts)
        return list(
            zip(counts, ids, self.routes.lengths.split(list(map(sum, counts))), strict=True)
        )

    def block_sizes(self, counts: list[list[int]]) -> list[list[int]]:
        widths = self.options.layout.feature_widths()
        return [[n * width for n, width in zip(own, widths, strict=True)] for own in counts]

    def dispatch(self, shards: list[Tensor]) -> tuple[Tensor, list[list[int]]]:
        """The sums of the segments that this rank owns, and their numbers, by asking rank."""
        messages = [Message(counts, tensors) for counts, *tensors in self.by_owner()]
        counts, tensors = zip(*exchange(messages, self.mesh, self.purpose), strict=True)
        ids, lengths = map(torch.cat, zip(*tensors, strict=True))
        tables = self.options.layout.feature_tables * self.mesh.size()
        shapes, sizes = [n for s in shards for n in s.shape], [n for own in counts for n in own]
        layout = plain_layout(shapes, tables, [SUM] * len(tables), sizes)
        inputs, dtype = Inputs(ids, offsets_of(lengths), None), sum_dtype(shards[0].dtype)
        return lookup(inputs, layout, shards, dtype, report_faults=False), list(counts)

    def combine(self, sums: Tensor, counts: list[list[int]]) -> Tensor:
        """The sums of this rank's segments: a table for each feature, back to back."""
        sizes = self.block_sizes(self.routes.segment_counts)
        sent, received = list(map(sum, self.block_sizes(counts))), list(map(sum, sizes))
        by_owner = new_buffer(sum(received), self.mesh, sums.dtype)
        dist.all_to_all_single(by_owner, sums, received, sent, self.mesh.get_group())
        return _transposed(by_owner, sizes)

    def backwards(self, gradient: Tensor) -> list[Backward]:
        """What each owner's shards get of the gradient of `combine`'s result."""
        layout, ranks = self.options.layout, self.mesh.size()
        sizes = self.block_sizes(self.routes.segment_counts)
        by_feature = [list(column) for column in zip(*sizes, strict=True)]
        gradients = _transposed(gradient, by_feature).split(list(map(sum, sizes)))
        backwards = []
        for rank, (counts, ids, lengths) in enumerate(self.by_owner()):
            shapes, padding = layout.table_shapes.copy(), NO_PADDING
            for place in range(0, len(shapes), 2):
                most = rows_per_shard(shapes[place], ranks)
                shapes[place] = max(0, min(most, shapes[place] - rank * most))
                if self.options.gradient_padding // most == rank:
                    padding = self.options.gradient_padding % most
            own = plain_layout(shapes, layout.feature_tables, [SUM] * len(counts), counts)
            own = own._replace(feature_padding=[padding] * len(counts))
            options = replace(self.options, layout=own, output_dtype=gradient.dtype)
            backwards.append(
                Backward(options, Inputs(ids, offsets_of(lengths), None), gradients[rank])
            )
        return backwards


def _transposed(values: Tensor, sizes: list[list[int]]) -> Tensor:
    """Blocks [a0, b0, a1, b1] with sizes [[a0, b0], [a1, b1]]  ->  [a0, a1, b0, b1]."""
    columns = len(sizes[0])
    if min(len(sizes), columns) == 1:
        return values
    blocks = values.split([size for row in sizes for size in row])
    return torch.cat([block for column in range(columns) for block in blocks[column::columns]])


class _Returned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tables: Any) -> Tensor:
        ctx.trip, ctx.tables = trip, tables
        return trip.combine(*trip.dispatch([table.to_local() for table in tables]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        accumulators = [node for node, _ in ctx.next_functions]
        accumulates = [node and torch_private.will_accumulate(node) for node in accumulators]
        if torch.is_grad_enabled() or any(
            [a is None for a, n in zip(accumulates, accumulators, strict=True) if n]
        ):
            raise NotImplementedError(
                "a sharded table's gradient is whole only when the backward has ended, so it works "
                "with neither torch.autograd.grad nor create_graph=True. Call backward()"
            )
        tables = [t if wanted else None for t, wanted in zip(ctx.tables, accumulates, strict=True)]
        ctx.trip.send_gradients(ctx.trip.backwards(gradients[0]), tables)
        return (None,) * (1 + len(tables))
