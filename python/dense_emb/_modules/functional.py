"""The functional entry point."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import (
    BatchSizes,
    as_flag,
    feature_tables,
    flatten_batch_sizes,
    mode_number,
    padding_row,
    per_table,
    require_tensor,
    table_shapes,
)
from dense_emb._core.layout import Layout
from dense_emb._ops.inputs import Inputs


def embedding_bags(
    indices: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    *,
    mode: str | Sequence[str] = "sum",
    feature_table_map: Sequence[int] | None = None,
    per_sample_weights: Tensor | None = None,
    batch_sizes: BatchSizes | None = None,
    padding_idx: int | Sequence[int | None] | None = None,
    output_dtype: torch.dtype | None = None,
    spare_indices: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Looks up bags of ids in many tables, and pools each bag into one row.

    Args:
        indices: `[ids]`, int32 or int64. Table-local ids, feature after feature.
        weights: the tables, each `[rows, width]`, all of one dtype.
        offsets: `[bags + 1]`, int32 or int64. Starts at 0, never falls, and ends at `ids`.
        mode: "sum", "mean" or "max"; or a list, one per table.
        feature_table_map: the table that each feature reads. By default feature f reads table f.
        per_sample_weights: `[ids]`, of any float dtype. Scales each row; not with "max".
        batch_sizes: for a variable batch, each feature's size, or its list of sizes by rank. Bags
            are ordered by feature, then rank, then sample.
        padding_idx: an id that is not summed or counted, and gets no gradient; or a list, one per
            table. A negative one counts from the end.
        output_dtype: by default the tables' dtype.
        spare_indices: lets `offsets` end before `indices` does. The spare ids are never read.
        sparse: gives the tables sparse COO gradients, with sorted, unique rows.

    Returns:
        `[batch, sum of the features' widths]`. With `batch_sizes` it is 1-D: for each rank, for
        each feature, a row-major `[batch size, width]` block. An empty bag gives zeros.
    """
    if isinstance(weights, Tensor):
        raise TypeError("weights is a tensor, but must be a list of tables; write [weight]")
    weights = list(weights)
    if not weights:
        raise ValueError("weights is empty, but needs at least one table")
    for table, weight in enumerate(weights):
        require_tensor(weight, f"weights[{table}]")
    shapes = table_shapes(weights)
    modes = [mode_number(name) for name in per_table(mode, len(weights), "mode")]
    paddings = [
        padding_row(given, shapes[2 * table])
        for table, given in enumerate(per_table(padding_idx, len(weights), "padding_idx"))
    ]
    tables = feature_tables(feature_table_map, len(weights))
    layout = Layout(
        table_shapes=shapes,
        feature_tables=tables,
        feature_modes=[modes[table] for table in tables],
        feature_padding=[paddings[table] for table in tables],
        batch_sizes=flatten_batch_sizes(batch_sizes, len(tables)),
        row_shards=[],
        flat=False,
        spare_indices=as_flag(spare_indices, "spare_indices"),
    )
    return lookup(
        Inputs(indices, offsets, per_sample_weights), layout, weights, output_dtype, sparse
    )
