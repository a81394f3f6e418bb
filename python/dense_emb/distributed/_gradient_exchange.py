"""When a backward has ended, gives every table the mean of the ranks' gradients.

A replica sends all ranks its new terms, each in the smallest of three forms: the ids with the
output gradient, the summed rows, or the dense gradient. All ranks then hold the same terms in the
same order, and so take the same step. A sharded table's terms go only to their owner.
"""

import enum
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._core.dtypes import dtype_named, sum_dtype
from dense_emb._core.layout import SUM, Layout, plain_layout
from dense_emb._core.options import LookupOptions
from dense_emb._lazy.deferred_sum import DeferredSum, SourceList, Term
from dense_emb._lazy.gradient import is_lazy, new_gradient
from dense_emb._lazy.marks import is_marked_lazy
from dense_emb._lazy.shard_gradient import local_part
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.sources import NO_TABLE, Backward, GradientSource
from dense_emb._tables.rows import is_dtensor, local_tensor
from dense_emb.distributed._features import BatchByFeature, with_one_id_bags
from dense_emb.distributed._messages import Message, Scaled, exchange, new_buffer
from dense_emb.distributed._table_gradient import ShardedTableGradient


class Sent(enum.IntEnum):
    """What a rank has for a table. All go by the highest."""

    NOTHING = 0
    TERMS = 1
    DENSE_IF_SMALLER = 2
    DENSE = 3


class Exchanged(Backward):
    """One that every rank concerned has. Its tensors lie in a buffer with others'."""

    def held_bytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.tensors() if tensor is not None])


@torch.no_grad()
def exchange_gradients(
    tables: list[Any],
    used: set[int],
    to_owners: list[list[GradientSource]],
    mesh: DeviceMesh,
    purpose: str,
) -> None:
    """A source's `tables` give, for each of its weight tensors, a place in `tables`.

    Args:
        used: the tables that got a gradient on this rank.
        to_owners: for each rank, the sources of its shards.
    """
    ranks = mesh.size()
    sent = [Sent.TERMS if number in used else Sent.NOTHING for number in range(len(tables))]
    to_all = list(_new_sources(tables, sent, ranks))
    messages = [_message(sent, to_all + own, 1 / ranks) for own in to_owners]
    terms: list[list[Term]] = [[] for _ in tables]
    for (theirs, described), tensors in exchange(messages, mesh, purpose):
        sent = list(map(max, sent, theirs))
        for number, (options, targets) in enumerate(described):
            *inputs, gradient, max_indices = tensors[5 * number : 5 * number + 5]
            backward = Exchanged(_read_options(options), Inputs(*inputs), gradient, max_indices)
            for weight, table in enumerate(targets):
                if table != NO_TABLE:
                    terms[table].append((backward, weight, None))
    _reduce_dense([(t, how) for t, how in zip(tables, sent, strict=True) if how > Sent.TERMS], mesh)
    for table, how, own in zip(tables, sent, terms, strict=True):
        if how != Sent.NOTHING:
            _accumulate(table, DeferredSum(tuple(own)))


def _new_sources(tables: list[Any], sent: list[Sent], ranks: int) -> Iterator[GradientSource]:
    """Takes the replicas' new terms out of their gradients, and says in `sent` which stay dense."""
    sources, is_alone = SourceList(), {}
    for number, table in enumerate(tables):
        if sent[number] == Sent.NOTHING or is_dtensor(table):
            continue
        if not is_lazy(table.grad):
            sent[number] = Sent.DENSE
            continue
        new = table.grad.deferred.take(lambda backward: type(backward) is not Exchanged)
        is_alone[number] = len(new.terms) == 1
        sources.add(new, table.grad, number)
    for backward, targets in sources.finish():
        if backward.options.layout.flat or backward.options.layout.row_shards:
            yield GradientSource(backward, targets[:1] if backward.options.layout.flat else targets)
            continue
        if backward.options.layout.is_unpooled():
            bags_of_ids = with_one_id_bags(backward.options, backward.inputs)
            backward = Backward(*bags_of_ids, backward.output_gradient.flatten())
        batch, layout = BatchByFeature(backward.options, backward.inputs), backward.options.layout
        ids, bags = [0] * len(targets), [0] * len(targets)
        for feature, table in enumerate(layout.feature_tables):
            ids[table] += batch.id_count(feature)
            bags[table] += batch.bags(feature)
        as_given: list[int] = []
        summed: list[int] = []
        for table, target in enumerate(targets):
            if target == NO_TABLE or ids[table] == 0:
                continue
            # The form with the fewest rows of floats. An all-reduce sends each row about twice.
            rows = layout.table_shape(table)[0]
            most_rows = min(rows, ids[table])
            if min(most_rows, bags[table]) * ranks > 2 * rows and is_alone[target]:
                sent[target] = Sent.DENSE_IF_SMALLER
                tables[target].grad.deferred.extend(((backward, table, None),))
            else:
                (summed if most_rows <= bags[table] else as_given).append(table)
        if len(as_given) == len(targets):
            yield GradientSource(backward, targets)
        elif as_given:
            chosen = batch.select_backward(backward, as_given)
            yield GradientSource(chosen, [targets[table] for table in as_given])
        if summed:
            rows, sums = backward.summed_rows(summed)
            shapes = [size for table in summed for size in layout.table_shape(table)]
            of_rows = _rows_as_bags(shapes, rows, sums, backward.options.table_dtype)
            yield GradientSource(of_rows, [targets[table] for table in summed])


def _rows_as_bags(shapes: list[int], rows: Any, sums: Any, dtype: torch.dtype) -> Exchanged:
    """A backward that gives each table's `rows` their `sums`."""
    layout = plain_layout(shapes, list(range(len(rows))), [SUM] * len(rows), list(map(len, rows)))
    options = LookupOptions(layout, dtype, sums[0].dtype, include_last_offset=False)
    gradient = torch.cat([values.flatten() for values in sums])
    return Exchanged(options, Inputs(torch.cat(rows).unsqueeze(1), None, None), gradient)


def _message(sent: list[Sent], sources: list[GradientSource], share: float) -> Message:
    described = []
    tensors: list[Any] = []
    for backward, targets in sources:
        options = backward.options
        dtypes = str(options.table_dtype), str(backward.output_gradient.dtype)
        described.append(
            (json.dumps([options.layout, dtypes, options.include_last_offset]), targets)
        )
        gradient = backward.output_gradient
        if gradient.itemsize == 2 and (1 / share) % 2 and share < 1:
            gradient = gradient.float()  # or the share would round it
        tensors += *backward.inputs, Scaled(gradient, share), backward.max_indices
    return Message([sent, described], tensors)


@functools.lru_cache(256)  # so that a plan is made once
def _read_options(text: str) -> LookupOptions:
    layout, dtypes, include_last_offset = json.loads(text)
    table_dtype, output_dtype = map(dtype_named, dtypes)
    return LookupOptions(Layout(*layout), table_dtype, output_dtype, False, include_last_offset)


def _reduce_dense(tables: list[tuple[Any, Sent]], mesh: DeviceMesh) -> None:
    """Takes the mean of whole gradients. What earlier passes left is the same on every rank."""
    if not tables:
        return
    dtype = functools.reduce(torch.promote_types, [sum_dtype(table.dtype) for table, _ in tables])
    sizes = [table.numel() for table, _ in tables]
    bucket = new_buffer(sum(sizes), mesh, dtype).zero_()
    parts = [part.view(t.shape) for part, (t, _) in zip(bucket.split(sizes), tables, strict=True)]
    for part, (table, _) in zip(parts, tables, strict=True):
        if is_lazy(table.grad):
            table.grad.deferred.add_to(part, table.grad)
        elif table.grad is not None:
            part.add_(table.grad)
    dist.all_reduce(bucket.div_(mesh.size()), group=mesh.get_group())
    for part, (table, how) in zip(parts, tables, strict=True):
        if how == Sent.DENSE_IF_SMALLER:
            rows = torch.arange(len(table), device=table.device)
            sums = part.to(sum_dtype(table.dtype))
            backward = _rows_as_bags(list(table.shape), [rows], [sums], table.dtype)
            table.grad = new_gradient(table, DeferredSum(((backward, 0, None),)))
        elif table.grad is None or is_lazy(table.grad):
            table.grad = torch.empty_like(table).copy_(part)
        else:
            table.grad.copy_(part)


def _accumulate(table: Any, new: DeferredSum) -> None:
    local = local_tensor(table)
    gradient = None if table.grad is None else local_part(local_tensor(table.grad))
    if gradient is None:
        gradient = new_gradient(local, new)
    elif is_lazy(gradient) and not is_dtensor(table):
        gradient.deferred.extend(new.terms)  # and no fold, on which replicas might not agree
    elif is_lazy(gradient):
        gradient.deferred.add(new, None, gradient)
    elif new.terms:
        dense = gradient.make_dense() if hasattr(gradient, "deferred") else gradient
        new.add_to(dense, dense)
    if is_lazy(gradient) and not is_marked_lazy(table):
        gradient = gradient.make_dense(None)
    table.grad = ShardedTableGradient(gradient, table) if is_dtensor(table) else gradient
