"""What the operators need to know beside the tensors."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

SUM, MEAN, MAX, UNPOOLED = range(4)  # all of a layout's features are unpooled, or none
NO_PADDING = -1
NO_ROW = 2**32 - 2  # a dynamic table's padding id, for a raw id without a row


class Layout(NamedTuple):
    """Every operator's arguments after `indices` and `offsets`, in the schemas' order."""

    table_shapes: list[int]  # rows and width, table after table
    feature_tables: list[int]
    feature_modes: list[int]
    feature_padding: list[int]
    batch_sizes: list[int]  # by feature, then rank; empty for a fixed batch
    row_shards: list[int]  # first row held and rows of the whole, table after table; or empty
    flat: bool  # `weights` is one 1-D tensor that holds the tables back to back
    spare_indices: bool

    def table_shape(self, table: int) -> list[int]:
        return self.table_shapes[2 * table : 2 * table + 2]

    def weight_numbers(self, chosen: list[int] | None = None) -> list[int]:
        """`chosen`, or by default the number of every tensor in `weights`."""
        if chosen is not None:
            return chosen
        return [0] if self.flat else list(range(len(self.table_shapes) // 2))

    def weight_shape(self, weight: int) -> list[int]:
        return [self.flat_size()] if self.flat else self.table_shape(weight)

    def flat_size(self) -> int:
        return sum(map(operator.mul, self.table_shapes[::2], self.table_shapes[1::2]))

    def feature_widths(self) -> list[int]:
        return [self.table_shapes[2 * table + 1] for table in self.feature_tables]

    def is_unpooled(self) -> bool:
        """The output is then `[ids, width]`, and only the offsets tell each feature's rows."""
        return UNPOOLED in self.feature_modes[:1]

    def output_shape(self, bags: int, ids: int) -> list[int]:
        if self.is_unpooled():
            return [ids, self.feature_widths()[0]]
        return output_shape(bags, self.feature_widths(), self.batch_sizes)


# TorchScript compiles the functions below, and takes no nested comprehension or `zip(strict=)`.


def unpooled_modes(features: int) -> list[int]:
    return [3] * features  # UNPOOLED: a script cannot read a global


def block_shapes(widths: list[int], batch_sizes: list[int]) -> list[tuple[int, int]]:
    """The blocks of a variable-batch output, in its order: by rank, then feature."""
    ranks = len(batch_sizes) // len(widths)
    shapes: list[tuple[int, int]] = []
    for rank in range(ranks):
        shapes += [(batch_sizes[f * ranks + rank], width) for f, width in enumerate(widths)]
    return shapes


def output_shape(bags: int, widths: list[int], batch_sizes: list[int]) -> list[int]:
    if not batch_sizes:
        return [bags // len(widths), sum(widths)]
    return [sum([rows * width for rows, width in block_shapes(widths, batch_sizes)])]


def split_output(output: Tensor, widths: list[int], batch_sizes: list[int]) -> list[Tensor]:
    """Each feature's `[batch, width]`: a view, or with several ranks their blocks joined."""
    if not batch_sizes:
        return list(output.split(widths, dim=1))
    shapes = block_shapes(widths, batch_sizes)
    pieces = output.split([rows * width for rows, width in shapes])
    blocks = [piece.view(shapes[block]) for block, piece in enumerate(pieces)]
    if len(blocks) == len(widths):
        return blocks
    return [torch.cat(blocks[feature :: len(widths)]) for feature in range(len(widths))]


def join_output(features: list[Tensor], batch_sizes: list[int]) -> Tensor:
    """The inverse of `split_output`."""
    if not batch_sizes:
        return torch.cat(features, dim=1)
    ranks = len(batch_sizes) // len(features)
    by_feature = [
        rows.split(batch_sizes[feature * ranks : (feature + 1) * ranks])
        for feature, rows in enumerate(features)
    ]
    rank_major: list[Tensor] = []
    for rank in range(ranks):
        rank_major += [blocks[rank].flatten() for blocks in by_feature]
    return torch.cat(rank_major)


def first_bags(bags: int, features: int, batch_sizes: list[int]) -> list[int]:
    """Each feature's first bag, and then the number of bags that the features need.

    2 features with batch sizes [[2, 1], [1, 4]]  ->  [0, 3, 8]
    """
    ranks = len(batch_sizes) // features
    firsts = [0]
    for feature in range(features):
        sizes = batch_sizes[feature * ranks : (feature + 1) * ranks]
        firsts.append(firsts[-1] + (sum(sizes) if ranks > 0 else bags // features))
    return firsts


def plain_layout(
    shapes: list[int], tables: list[int], modes: list[int], sizes: list[int], flat: bool = False
) -> Layout:
    """Of whole tables, with no padding and no spare indices."""
    no_shards: list[int] = []
    return Layout(shapes, tables, modes, [-1] * len(tables), sizes, no_shards, flat, False)


def split_flat(weights: Tensor, table_shapes: list[int]) -> list[Tensor]:
    """Each table as a `[rows, width]` view of `weights`."""
    shapes = [table_shapes[i : i + 2] for i in range(0, len(table_shapes), 2)]
    pieces = weights.split([shape[0] * shape[1] for shape in shapes])
    return [pieces[table].view(shape) for table, shape in enumerate(shapes)]
