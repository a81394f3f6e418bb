"""Takes some of a lookup's features, as a lookup of their own."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from dense_emb._core.layout import SUM, Layout, first_bags, join_output
from dense_emb._core.options import LookupOptions
from dense_emb._ops.inputs import Inputs, explicit_inputs
from dense_emb._ops.portable import blocks_of
from dense_emb._ops.sources import Backward


class BatchByFeature:
    """A batch, with where each feature's bags and ids begin. The host waits for those."""

    def __init__(self, options: LookupOptions, inputs: Inputs) -> None:
        self.options, layout = options, options.layout
        self.ids, self.offsets, self.weights = explicit_inputs(inputs, options.include_last_offset)
        features = len(layout.feature_tables)
        self.first_bags = first_bags(len(self.offsets) - 1, features, layout.batch_sizes)
        # On a GPU a bad offset is raised later. Until then, each id must have one feature.
        starts = self.offsets[self.first_bags].clamp(0, len(self.ids)).cummax(0).values
        self.first_ids: list[int] = starts.tolist()

    def bags(self, feature: int) -> int:
        return self.first_bags[feature + 1] - self.first_bags[feature]

    def id_count(self, feature: int) -> int:
        return self.first_ids[feature + 1] - self.first_ids[feature]

    def select(self, tables: list[int]) -> tuple[list[int], LookupOptions, Inputs]:
        """The features that read these tables, and their lookup in only these tables.

        Of ids [7, 8 | 9 | 2, 2] at offsets [0, 2, 3, 5], the first and last feature have
        [7, 8 | 2, 2] at [0, 2, 4].
        """
        layout, numbers = self.options.layout, {table: n for n, table in enumerate(tables)}
        features = [f for f, table in enumerate(layout.feature_tables) if table in numbers]
        own = Layout(
            [size for table in tables for size in layout.table_shape(table)],
            [numbers[layout.feature_tables[f]] for f in features],
            [layout.feature_modes[f] for f in features],
            [layout.feature_padding[f] for f in features],
            [self.bags(f) for f in features] if layout.batch_sizes else [],
            row_shards=[],
            flat=False,
            spare_indices=False,
        )
        options = replace(self.options, layout=own, include_last_offset=True, lazy=None)
        lengths = _pieces(self.offsets.diff(), self.first_bags, features)
        offsets = offsets_of(lengths)
        weights = None if self.weights is None else _pieces(self.weights, self.first_ids, features)
        return (
            features,
            options,
            Inputs(_pieces(self.ids, self.first_ids, features), offsets, weights),
        )

    def select_backward(self, backward: Backward, tables: list[int]) -> Backward:
        """`select`, for a backward of this batch."""
        features, options, inputs = self.select(tables)
        sizes, max_indices = options.layout.batch_sizes, None
        blocks = blocks_of(backward.output_gradient, self.options.layout)
        gradient = join_output([blocks[f] for f in features], sizes)
        if options.uses_max and backward.max_indices is not None:
            blocks, moved, ids_before = blocks_of(backward.max_indices, self.options.layout), [], 0
            for f in features:  # a -1 moves further down, and so is still no position
                moved.append(blocks[f] - (self.first_ids[f] - ids_before))
                ids_before += self.id_count(f)
            max_indices = join_output(moved, sizes)
        return Backward(options, inputs, gradient, max_indices)


def with_one_id_bags(options: LookupOptions, inputs: Inputs) -> tuple[LookupOptions, Inputs]:
    """An unpooled lookup as a variable batch, whose output is the same rows, flattened."""
    batch = BatchByFeature(options, inputs)
    bounds = [0, *batch.first_ids[1:-1], len(batch.ids)]
    sizes = [end - start for start, end in pairwise(bounds)]
    layout = options.layout._replace(feature_modes=[SUM] * len(sizes), batch_sizes=sizes)
    offsets = torch.arange(len(batch.ids) + 1, device=batch.ids.device)
    return replace(options, layout=layout), Inputs(batch.ids, offsets, None)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)


def _pieces(values: Tensor, firsts: list[int], features: list[int]) -> Tensor:
    runs: list[list[int]] = []  # neighbours are one slice
    for feature in features:
        if runs and runs[-1][1] == firsts[feature]:
            runs[-1][1] = firsts[feature + 1]
        else:
            runs.append(firsts[feature : feature + 2])
    pieces = [values[start:end] for start, end in runs]
    return pieces[0] if len(pieces) == 1 else torch.cat([values[:0], *pieces])
