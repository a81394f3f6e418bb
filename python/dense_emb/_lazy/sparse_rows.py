"""Reading a lazy gradient at a cost that follows the batch: `grad.isfinite().all()` and the like.

The rows in use are summed, and one more row stands for all the others. For a table of 5 rows:

    rows    [1, 3]         grad              grad == 0
    values  row 1          [ 2, 0]           [False, True]
            row 3          [-1, 4]           [False, False]
            0, 2 and 4     [ 0, 0]           [True, True]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dense_emb._lazy import streams
from dense_emb._lazy.deferred_sum import DeferredSum, scaled, with_strides_of
from dense_emb._ops.sources import Backward, sum_by_row


@dataclass(eq=False)
class SparseRows:
    """Behind a `LazyGradient`, it is the result of an elementwise operator."""

    rows: Tensor  # sorted. In a flat parameter, each element is a row
    values: Tensor
    unused: int  # how many rows the last of `values` stands for. If none, it is absent
    dense: Tensor | None = None

    def spread(self, values: Tensor) -> Tensor:
        """From something for each of `values`, to a dense tensor with something for each row."""
        if not self.unused:
            return values.clone()
        whole = values[-1].expand(len(self.rows) + self.unused, *values.shape[1:]).contiguous()
        return whole.clone().index_copy_(0, self.rows, values[:-1]) if len(self.rows) else whole

    def make_dense(self, like: Tensor, cause: object) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):
                self.dense = with_strides_of(like, self.spread(self.values))
        return self.dense

    def total(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Of a reduction that adds up what it finds in each row."""
        used = len(self.rows)
        return reduce(self.values[:used]) + self.unused * reduce(self.values[used:])

    def select(self, ids: Tensor) -> Tensor:
        """`dense[ids]`, for ids within the table."""
        places = torch.searchsorted(self.rows, ids.contiguous())
        is_used = torch.cat([self.rows, self.rows.new_full([1], -1)])[places] == ids
        return self.values[places.where(is_used, len(self.rows))]

    def to_sparse(self, convert: Callable[[Tensor], Tensor], like: Tensor) -> Any:
        used = len(self.rows)
        if self.values[used:].any():
            return NotImplemented
        part = convert(self.values[:used])
        indices = torch.cat([self.rows[part.indices()[:1]], part.indices()[1:]])
        return sparse_tensor(indices, part.values(), like.shape)


def sparse_tensor(indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    """A COO tensor whose indices are sorted and distinct."""
    options = {"device": values.device, "is_coalesced": True, "check_invariants": False}
    return torch.sparse_coo_tensor(indices, values, shape, **options)  # type: ignore[arg-type]


def sum_rows(deferred: DeferredSum, like: Tensor) -> SparseRows:
    """The host waits for the device."""
    scale = deferred.current_scale(like)
    parts = [(*_rows_of(backward, weight), own) for backward, weight, own in deferred.terms]
    rows, values = sum_by_row([(rows, scaled(sums, own)) for rows, sums, own in parts], like)
    unused = len(like) - len(rows)
    values = torch.cat([values, values.new_zeros([min(unused, 1), *like.shape[1:]])])
    return SparseRows(rows, scaled(values, scale).to(like.dtype), unused)


def _rows_of(backward: Backward, weight: int) -> tuple[Tensor, Tensor]:
    streams.keep_for_current_stream(backward.tensors())
    layout = backward.options.layout
    if not layout.flat:
        (rows,), (sums,) = backward.summed_rows([weight])
        return rows, sums
    tables = list(range(len(layout.table_shapes) // 2))
    all_rows, all_sums = backward.summed_rows(tables)
    elements, first = [], 0
    for table, rows in zip(tables, all_rows, strict=True):
        height, width = layout.table_shape(table)
        columns = torch.arange(first, first + width, device=rows.device)
        elements.append((rows[:, None] * width + columns).flatten())
        first += height * width
    return torch.cat(elements), torch.cat([sums.flatten() for sums in all_sums])
