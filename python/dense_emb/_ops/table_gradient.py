"""The backward for the tables. Both operators take `(output_gradient, max_indices, wanted)`.

`wanted` are the numbers of the weight tensors that get a gradient, or None for all.
`TABLE_GRADIENT` gives their dense gradients. `SPARSE_TABLE_GRADIENT` gives each one's sorted rows
in use, and then each one's values.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.dtypes import round_once, sum_dtype
from dense_emb._core.layout import Layout
from dense_emb._core.options import LookupOptions
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.operator import Operator
from dense_emb._ops.portable import blocks_of, split_by_feature, tables_of


class TableGradient(Operator):
    def to_schema(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        gradient, max_indices, wanted = own
        at = inputs.indices if max_indices is None else max_indices  # only MAX reads them
        numbers = options.layout.weight_numbers(wanted)
        return gradient, inputs.sample_weights, at, numbers, options.table_dtype

    def from_schema(self, layout: Layout, gradient: Tensor, *rest: Any) -> Any:
        sample_weights, max_indices, wanted, dtype = rest
        options = LookupOptions(layout, dtype, gradient.dtype)
        return options, sample_weights, gradient, max_indices, wanted

    def fake(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        shapes = map(options.layout.weight_shape, own[-1])
        return [inputs.indices.new_empty(shape, dtype=options.table_dtype) for shape in shapes]

    def portable(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        gradients = [gradient.zero_() for gradient in self.fake(options, inputs, *own)]
        tables = tables_of(gradients, options.layout)
        wanted = list(range(len(tables))) if options.layout.flat else own[-1]
        found = SPARSE_TABLE_GRADIENT.portable(options, inputs, *own[:-1], wanted)
        for table, rows, values in zip(tables, *found, strict=True):
            table[rows] = values
        return gradients


class SparseTableGradient(TableGradient):
    def fake(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        rows, values = [], []
        for table in own[-1]:
            shape = torch.library.get_ctx().new_dynamic_size(), options.layout.table_shape(table)[1]
            rows.append(inputs.indices.new_empty(shape[:1], dtype=torch.int64))
            values.append(inputs.indices.new_empty(shape, dtype=options.table_dtype))
        return rows, values

    def portable(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        gradient, max_indices, wanted = own
        features = split_by_feature(options, inputs, [gradient], max_indices)
        readers: dict[int, list[Any]] = {table: [] for table in wanted}
        if options.layout.is_unpooled():
            blocks = gradient.split([len(ids.divisors) for ids in features])
        else:
            blocks = blocks_of(gradient, options.layout)
        for ids, block in zip(features, blocks, strict=True):
            readers.get(ids.table, []).append((ids, block))
        all_rows, all_values = [], []
        no_rows = inputs.indices.new_empty([0], dtype=torch.int64)
        for table in wanted:
            used = torch.cat([no_rows, *(ids.rows for ids, _ in readers[table])]).unique()
            shape = len(used), options.layout.table_shape(table)[1]
            sums = gradient.new_zeros(shape, dtype=sum_dtype(options.table_dtype))
            for ids, block in readers[table]:
                for positions, rows, bags in ids.chunks():
                    terms = block[bags].to(sums.dtype) / ids.divisors[bags]
                    places = torch.searchsorted(used, rows)
                    sums.index_add_(0, places, ids.weighted(terms, positions, bags))
            all_rows.append(used)
            all_values.append(round_once(sums, options.table_dtype))
        return all_rows, all_values


def for_unrounded_rows(options: LookupOptions) -> LookupOptions:
    """With which `SPARSE_TABLE_GRADIENT` gives each table's sums unrounded, even if flat."""
    layout = options.layout._replace(flat=False)
    return replace(options, layout=layout, table_dtype=sum_dtype(options.table_dtype))


TABLE_GRADIENT = TableGradient("table_gradient")
SPARSE_TABLE_GRADIENT = SparseTableGradient("sparse_table_gradient")
torch_private.mark_waits_for_device(SPARSE_TABLE_GRADIENT.overload)
