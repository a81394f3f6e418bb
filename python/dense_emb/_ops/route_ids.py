"""Sorts a batch's ids by the rank that owns their rows.

The ids that a bag has on one rank are a **segment**. The owner sums each segment, and the bag is
then pooled from its segments. For 2 ranks with rows 0 to 4 and 5 to 9:

    bags               [7, 1, 8]   [2]   [9]
    to rank 0          [1]  [2]                  ids [1, 2], lengths [1, 1]
    to rank 1          [7, 8]  [9]               ids [2, 3, 4], lengths [2, 1]
    rows come back     0: [1]   1: [2]   2: [7, 8]   3: [9]
    bags of those      [2, 0]      [1]   [3]

Where a bag needs each row by itself, as under MAX, every id is a segment.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._core.layout import MAX, first_bags
from dense_emb._core.options import LookupOptions
from dense_emb._ops import fast_path

_planned = fast_path.planned_overload("route_ids")


class Routes(NamedTuple):
    ids: Tensor  # each within its shard: by owner, then feature, then position
    lengths: Tensor  # of the segments, in that order
    segment_counts: list[list[int]]  # by owner, then feature
    id_counts: list[int]  # by owner
    # The bags of segments. A feature numbers its own by owner, then position.
    segments: Tensor
    segment_offsets: Tensor
    positions: Tensor  # of each of `segments`' first id in the batch
    bag_sizes: Tensor  # the ids of each bag that are not padding


def rows_per_shard(rows: int, ranks: int) -> int:
    """As `Shard(0)` cuts a table: the last shards may be short, or empty."""
    return max(-(-rows // ranks), 1)


def route_ids(options: LookupOptions, inputs: Any, ranks: int, by_id: bool) -> Routes:
    """Padding and bad ids go nowhere. The host waits.

    Precondition: `inputs` has closed offsets and no spare ids, and a lookup has checked it.
    """
    if not fast_path.can_use_fast_path(torch.float32, inputs[:2]):
        return _in_torch(options, inputs.indices, inputs.offsets, ranks, by_id)
    # The arrays of `Routes` in csrc/core/routing.h.
    ids, starts, firsts, segments, positions, offsets, sizes = _planned(
        options.plan, *inputs[:2], ranks, by_id
    )
    first_ids = starts[firsts[:: len(options.layout.feature_tables)]]
    on_host = torch.cat([first_ids.diff(), firsts.diff()]).cpu()
    id_counts, counts = on_host[:ranks].tolist(), on_host[ranks:].view(ranks, -1).tolist()
    ids, total = ids[: sum(id_counts)], sum(map(sum, counts))
    lengths = starts[: total + 1].diff()
    return Routes(
        ids, lengths, counts, id_counts, segments[:total], offsets, positions[:total], sizes
    )


def _in_torch(
    options: LookupOptions, ids: Tensor, offsets: Tensor, ranks: int, by_id: bool
) -> Routes:
    layout = options.layout
    bags = first_bags(len(offsets) - 1, len(layout.feature_tables), layout.batch_sizes)
    id_counts = offsets[bags].diff().tolist()
    count, features, device = len(ids), len(id_counts), ids.device
    owners = torch.empty(count, dtype=torch.int16 if ranks > 254 else torch.uint8, device=device)
    local_ids = torch.empty(count, dtype=torch.int64, device=device)
    # What a segment shares, beside its owner: its bag, or under `by_id` nothing.
    starts_bag = torch.zeros(count + 1, dtype=torch.bool, device=device)
    starts_bag[offsets.clamp(0, count)] = True
    pieces = [tensor[:count].split(id_counts) for tensor in (ids, owners, local_ids, starts_bag)]
    for feature, (own, owner, local, starts) in enumerate(zip(*pieces, strict=True)):
        rows = layout.table_shape(layout.feature_tables[feature])[0]
        shard, own = rows_per_shard(rows, ranks), own.long()
        rank = own // shard
        torch.sub(own, rank, alpha=shard, out=local)
        is_absent = (own < 0) | (own >= rows) | (own == layout.feature_padding[feature])
        owner.copy_(rank.masked_fill_(is_absent, ranks))
        starts[: len(starts) if by_id or layout.feature_modes[feature] == MAX else 1] = True
    sorted_owners, order = owners.sort(stable=True)
    by_owner = torch.bincount(owners, minlength=ranks + 1)[:ranks].tolist()
    sorted_owners, order = sorted_owners[: sum(by_owner)], order[: sum(by_owner)]

    groups = starts_bag[:count].cumsum(0, dtype=torch.int32)[order]
    is_first = torch.ones(len(order), dtype=torch.bool, device=device)
    is_first[1:] = (groups[1:] != groups[:-1]) | (sorted_owners[1:] != sorted_owners[:-1])
    firsts = is_first.nonzero().squeeze(1)
    positions = order[firsts]
    feature_ends = torch.tensor(id_counts, device=device).cumsum(0)
    blocks = sorted_owners[firsts].long() * features
    blocks += torch.searchsorted(feature_ends, positions, right=True)
    counts = torch.bincount(blocks, minlength=ranks * features).view(ranks, features)

    block_starts = counts.flatten().cumsum(0) - counts.flatten()
    starts_in_feature = (counts.cumsum(0) - counts).flatten()
    numbers = torch.arange(len(firsts), device=device) + (starts_in_feature - block_starts)[blocks]
    by_position = torch.full([count], -1, dtype=torch.int64, device=device)
    by_position[positions] = numbers
    positions = (by_position >= 0).nonzero().squeeze(1)
    counted = torch.nn.functional.pad((owners < ranks).cumsum(0), (1, 0))
    ends = offsets.clamp(0, count).contiguous()
    return Routes(
        local_ids[order],
        firsts.diff(append=firsts.new_full([1], len(order))),
        counts.tolist(),
        by_owner,
        by_position[positions],
        torch.searchsorted(positions, ends),
        positions,
        counted[ends].diff(),
    )
