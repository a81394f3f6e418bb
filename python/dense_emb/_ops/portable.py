"""The operators in plain torch, for float64 and for devices without kernels.

Everything runs on the tensors' device. It waits for that device, and raises faults at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dense_emb import _C
from dense_emb._dtypes import round_once, sum_dtype
from dense_emb._ops.call import check_readable
from dense_emb._ops.layout import MAX, MEAN, Layout, join_output, split_flat, split_output
from dense_emb._runtime import libraries

_CHUNK_ELEMENTS = 1 << 20  # of rows gathered at once
_NO_MAX_INDEX = -1


class Rows(Protocol):
    """What the forward needs of a table, so that one can decode its rows as they are read."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass
class _FeatureIds:
    """The ids of one feature that name a row of its table."""

    table: int
    mode: int
    width: int
    positions: Tensor
    rows: Tensor
    bags: Tensor  # counted from the feature's first
    divisors: Tensor  # [bags of the feature, 1]: MEAN's count, or 1

    def chunks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = max(_CHUNK_ELEMENTS // self.width, 1)
        parts = (tensor.split(size) for tensor in (self.positions, self.rows, self.bags))
        return zip(*parts, strict=True)


def pool(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    weights: list[Tensor],
    sample_weights: Tensor | None,
    output_dtype: torch.dtype,
    sparse: bool,
    report_faults: bool,
    feature_names: str,
) -> tuple[Tensor, Tensor]:
    libraries.warn_if_gpu_backend_is_missing(indices)
    weights = [weight.detach() for weight in weights]  # another thread may replace their memory
    torch.ops.dense_emb.check_arguments(indices, offsets, *layout, weights, sample_weights)
    tables = _tables(weights, layout)
    return pool_tables(
        indices, offsets, layout, tables, sample_weights, output_dtype, feature_names
    )


def pool_tables(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    tables: Sequence[Rows],
    sample_weights: Tensor | None,
    output_dtype: torch.dtype,
    feature_names: str,
) -> tuple[Tensor, Tensor]:
    """`pool`, once its arguments are checked."""
    features = _split_by_feature(indices, offsets, layout, feature_names)
    max_indices = indices.new_empty([0], dtype=torch.int32)
    if MAX in layout.feature_modes:
        max_indices = join_output(
            [_find_max_indices(entries, tables[entries.table]) for entries in features],
            layout.batch_sizes,
        )
    output = _pool_features(features, layout, tables, sample_weights, max_indices)
    return round_once(output, output_dtype), max_indices


def pool_at(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    weights: list[Tensor],
    sample_weights: Tensor | None,
    max_indices: Tensor,
) -> Tensor:
    """Pools with MAX's indices given, and is differentiable: MAX's second derivative."""
    check_readable(indices, offsets, True, [sample_weights, max_indices, *weights])
    features = _split_by_feature(indices, offsets, layout)
    return _pool_features(features, layout, _tables(weights, layout), sample_weights, max_indices)


def sparse_table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> tuple[list[Tensor], list[Tensor]]:
    check_readable(indices, offsets, True, [output_gradient, sample_weights, max_indices])
    features = _split_by_feature(indices, offsets, layout)
    gradients = _split(output_gradient, layout)
    argmax = _split(max_indices, layout) if MAX in layout.feature_modes else []
    readers: dict[int, list[int]] = {table: [] for table in wanted}
    for feature, table in enumerate(layout.feature_tables):
        readers.get(table, []).append(feature)

    all_rows, all_values = [], []
    for table in wanted:
        no_rows = indices.new_empty([0], dtype=torch.int64)
        used = torch.cat([no_rows, *(features[f].rows for f in readers[table])]).unique()
        shape = len(used), layout.table_shape(table)[1]
        sums = output_gradient.new_zeros(shape, dtype=sum_dtype(dtype))
        for feature in readers[table]:
            entries = features[feature]
            for positions, rows, bags in entries.chunks():
                terms = gradients[feature][bags].to(sums.dtype) / entries.divisors[bags]
                if entries.mode == MAX:
                    terms = terms.where(argmax[feature][bags] == positions[:, None], 0)
                terms = _weighted(terms, sample_weights, positions)
                sums.index_add_(0, torch.searchsorted(used, rows), terms)
        all_rows.append(used)
        all_values.append(round_once(sums, dtype))
    return all_rows, all_values


def table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    gradients = [indices.new_zeros(layout.weight_shape(w), dtype=dtype) for w in wanted]
    tables = _tables(gradients, layout)
    numbers = list(range(len(tables))) if layout.flat else wanted
    found = sparse_table_gradient(
        indices, offsets, layout, output_gradient, sample_weights, max_indices, numbers, dtype
    )
    for table, rows, values in zip(tables, *found, strict=True):
        table[rows] = values
    return gradients


def sample_weight_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    check_readable(indices, offsets, True, [output_gradient, *weights])
    tables = _tables(weights, layout)
    result = indices.new_zeros(indices.shape, dtype=sum_dtype(weights[0].dtype))
    features = _split_by_feature(indices, offsets, layout)
    for entries, gradient in zip(features, _split(output_gradient, layout), strict=True):
        for positions, rows, bags in entries.chunks():
            products = tables[entries.table][rows].to(result.dtype) * gradient[bags].to(
                result.dtype
            )
            result[positions] = products.sum(1) / entries.divisors[bags, 0]
    return round_once(result, dtype)


def _pool_features(
    features: list[_FeatureIds],
    layout: Layout,
    tables: Sequence[Rows],
    sample_weights: Tensor | None,
    max_indices: Tensor,
) -> Tensor:
    argmax = _split(max_indices, layout) if MAX in layout.feature_modes else []
    pooled = []
    for feature, entries in enumerate(features):
        table = tables[entries.table]
        shape = len(entries.divisors), entries.width
        sums = entries.rows.new_zeros(shape, dtype=sum_dtype(table.dtype))
        for positions, rows, bags in entries.chunks():
            terms = _weighted(table[rows].to(sums.dtype), sample_weights, positions)
            if entries.mode == MAX:
                terms = terms.where(argmax[feature][bags] == positions[:, None], 0)
            sums.index_add_(0, bags, terms)
        pooled.append(sums / entries.divisors)
    return join_output(pooled, layout.batch_sizes)


def _find_max_indices(entries: _FeatureIds, table: Rows) -> Tensor:
    shape = len(entries.divisors), entries.width
    none_yet = torch.iinfo(torch.int32).max
    max_indices = entries.rows.new_full(shape, none_yet, dtype=torch.int32)
    if entries.mode == MAX:
        best = entries.rows.new_full(shape, -torch.inf, dtype=table.dtype)
        for _, rows, bags in entries.chunks():
            best.scatter_reduce_(0, bags[:, None].expand(-1, entries.width), table[rows], "amax")
        for positions, rows, bags in entries.chunks():
            values = table[rows]
            ties = positions.int()[:, None].where((values == best[bags]) | values.isnan(), none_yet)
            max_indices.scatter_reduce_(0, bags[:, None].expand(-1, entries.width), ties, "amin")
    return max_indices.where(max_indices != none_yet, _NO_MAX_INDEX)


def _split_by_feature(
    indices: Tensor, offsets: Tensor, layout: Layout, feature_names: str = ""
) -> list[_FeatureIds]:
    offsets = offsets.long().contiguous()
    _check_offsets(offsets, len(indices), layout.spare_indices)
    widths = layout.feature_widths()
    ranks = len(layout.batch_sizes) // len(widths)
    features = []
    first_bag = 0
    for feature, table in enumerate(layout.feature_tables):
        bag_count = (len(offsets) - 1) // len(widths)
        if layout.batch_sizes:
            bag_count = sum(layout.batch_sizes[feature * ranks : (feature + 1) * ranks])
        bounds = offsets[first_bag : first_bag + bag_count + 1]
        first_bag += bag_count
        begin, end = int(bounds[0]), int(bounds[-1])
        ids = indices[begin:end].long()

        held_rows = layout.table_shape(table)[0]
        first_row, id_limit = layout.row_shards[2 * table : 2 * table + 2] or (0, held_rows)
        if (bad := (ids < 0) | (ids >= id_limit)).any():
            first = int(bad.int().argmax())
            _C.raise_bad_id(feature, begin + first, int(ids[first]), id_limit, feature_names)

        positions = torch.arange(begin, end, device=ids.device)
        bags = torch.searchsorted(bounds, positions, right=True) - 1
        counted = ids != layout.feature_padding[feature]
        counts = bags.new_zeros(bag_count)
        if layout.feature_modes[feature] == MEAN:
            counts.index_add_(0, bags, counted.long())
        rows = ids - first_row
        held = counted & (rows >= 0) & (rows < held_rows)
        features.append(
            _FeatureIds(
                table,
                layout.feature_modes[feature],
                widths[feature],
                positions[held],
                rows[held],
                bags[held],
                counts.clamp(min=1)[:, None],
            )
        )
    return features


def _check_offsets(offsets: Tensor, ids: int, spare_indices: bool) -> None:
    previous = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    bad = (offsets < previous) | (offsets > ids)
    bad[0] |= offsets[0] != 0
    if not spare_indices:
        bad[-1] |= offsets[-1] != ids
    if bad.any():
        entry = int(bad.int().argmax())
        values = int(previous[entry]), int(offsets[entry])
        _C.raise_bad_offset(entry, *values, len(offsets) - 1, ids, spare_indices)


def _tables(weights: list[Tensor], layout: Layout) -> list[Tensor]:
    return split_flat(weights[0], layout.table_shapes) if layout.flat else weights


def _split(output: Tensor, layout: Layout) -> list[Tensor]:
    return split_output(output, layout.feature_widths(), layout.batch_sizes)


def _weighted(rows: Tensor, sample_weights: Tensor | None, positions: Tensor) -> Tensor:
    return rows if sample_weights is None else rows * sample_weights[positions, None].to(rows.dtype)
