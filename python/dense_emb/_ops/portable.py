"""What the operators' plain-torch forms share. They wait for the device, and raise at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dense_emb import _C
from dense_emb._core.layout import MAX, MEAN, NO_ROW, Layout, first_bags, split_flat, split_output
from dense_emb._core.options import LookupOptions
from dense_emb._ops.inputs import Inputs, check_readable, explicit_inputs

_CHUNK_ELEMENTS = 1 << 20  # of rows gathered at once


@dataclass
class FeatureIds:
    """The ids of one feature that name a row of its table. With 4 as padding:

    bags [7, 4], [], [2, 7]  ->  positions [0, 2, 3], rows [7, 2, 7], bags [0, 2, 2]
    """

    table: int
    mode: int
    width: int
    positions: Tensor
    rows: Tensor
    bags: Tensor  # counted from the feature's first
    divisors: Tensor  # [bags of the feature, 1]: MEAN's count, or 1
    sample_weights: Tensor | None  # of the whole batch
    max_indices: Tensor | None = None  # the feature's `[bags, width]`

    def chunks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = max(_CHUNK_ELEMENTS // self.width, 1)
        parts = (tensor.split(size) for tensor in (self.positions, self.rows, self.bags))
        return zip(*parts, strict=True)

    def weighted(self, terms: Tensor, positions: Tensor, bags: Tensor) -> Tensor:
        """A row for each position, times its sample weight; or under MAX, where it was largest."""
        if self.mode == MAX and self.max_indices is not None:
            return terms.where(self.max_indices[bags] == positions[:, None], 0)
        if self.sample_weights is None:
            return terms
        return terms * self.sample_weights[positions, None].to(terms.dtype)


def split_by_feature(
    options: LookupOptions,
    inputs: Inputs,
    others: Sequence[Tensor | None] = (),
    max_indices: Tensor | None = None,
) -> list[FeatureIds]:
    """Checks the ids and offsets, and the storage of the `others` that the caller will read."""
    layout = options.layout
    indices, offsets, sample_weights = explicit_inputs(inputs, options.include_last_offset)
    check_readable(indices, offsets, True, [sample_weights, max_indices, *others])
    offsets = offsets.long().contiguous()
    check_offsets(offsets, len(indices), layout.spare_indices)
    firsts = first_bags(len(offsets) - 1, len(layout.feature_tables), layout.batch_sizes)
    argmax = blocks_of(max_indices, layout) if max_indices is not None and options.uses_max else []
    features = []
    for feature, table in enumerate(layout.feature_tables):
        bounds = offsets[firsts[feature] : firsts[feature + 1] + 1]
        begin, end = int(bounds[0]), int(bounds[-1])
        ids = indices[begin:end].long()

        held_rows, width = layout.table_shape(table)
        first_row, id_limit = layout.row_shards[2 * table : 2 * table + 2] or (0, held_rows)
        bad = (ids < 0) | (ids >= id_limit)
        if layout.feature_padding[feature] == NO_ROW:
            bad &= ids != NO_ROW
        if bad.any():
            at = int(bad.int().argmax())
            _C.raise_bad_id(feature, begin + at, int(ids[at]), id_limit, options.feature_names)

        positions = torch.arange(begin, end, device=ids.device)
        if layout.is_unpooled():  # each id is a bag
            bounds = torch.arange(begin, end + 1, device=ids.device)
        bags = torch.searchsorted(bounds, positions, right=True) - 1
        counted, mode = ids != layout.feature_padding[feature], layout.feature_modes[feature]
        counts = bags.new_zeros(len(bounds) - 1)
        if mode == MEAN:
            counts.index_add_(0, bags, counted.long())
        rows, divisors = ids - first_row, counts.clamp(min=1)[:, None]
        held = counted & (rows >= 0) & (rows < held_rows)
        found = positions[held], rows[held], bags[held], divisors, sample_weights
        features.append(FeatureIds(table, mode, width, *found, argmax[feature] if argmax else None))
    return features


def check_offsets(offsets: Tensor, ids: int, spare_indices: bool) -> None:
    previous = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    bad = (offsets < previous) | (offsets > ids)
    bad[0] |= offsets[0] != 0
    if not spare_indices:
        bad[-1] |= offsets[-1] != ids
    if bad.any():
        entry = int(bad.int().argmax())
        values = int(previous[entry]), int(offsets[entry])
        _C.raise_bad_offset(entry, *values, len(offsets) - 1, ids, spare_indices)


def tables_of(weights: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    return split_flat(weights[0], layout.table_shapes) if layout.flat else list(weights)


def blocks_of(output: Tensor, layout: Layout) -> list[Tensor]:
    return split_output(output, layout.feature_widths(), layout.batch_sizes)
