"""Tables that are one tensor."""

import torch
from torch import Tensor

from dense_emb._core.layout import Layout


def merge_tied_tables(layout: Layout, weights: list[Tensor]) -> tuple[Layout, list[Tensor]]:
    """A tensor listed twice is one table, so that its gradient is summed, then rounded once."""
    # Hashing a tensor runs Python code. `id` is quicker, but would tie a graph to these tensors.
    distinct = set(weights) if torch.compiler.is_compiling() else set(map(id, weights))
    if len(distinct) == len(weights):
        return layout, weights
    numbers: dict[Tensor, int] = {}
    shapes: list[int] = []
    shards: list[int] = []
    renumbered: list[int] = []
    for table, weight in enumerate(weights):
        count = len(numbers)
        renumbered.append(numbers.setdefault(weight, count))
        if len(numbers) == count:
            continue
        if table != count and not _is_compatible(weight, weights[0]):
            return layout, weights  # for the operator to refuse, by the number that the user knows
        shapes += layout.table_shape(table)
        shards += layout.row_shards[2 * table : 2 * table + 2]
    tables = [renumbered[table] for table in layout.feature_tables]
    merged = layout._replace(table_shapes=shapes, feature_tables=tables, row_shards=shards)
    return merged, list(numbers)


def _is_compatible(weight: Tensor, first: Tensor) -> bool:
    same_kind = weight.dtype == first.dtype and weight.device == first.device
    return same_kind and weight.layout == torch.strided and weight.shape[1] > 0
