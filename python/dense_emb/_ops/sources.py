"""The terms of table gradients before they are summed, for a step and for norms."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.layout import SUM, plain_layout
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import uncoalesced_parts
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs, check_readable, explicit_inputs
from dense_emb._ops.table_gradient import SPARSE_TABLE_GRADIENT, for_unrounded_rows

NO_TABLE = -1


@dataclass(eq=False)
class Backward:
    """One lookup's backward: what the forward saved, and the gradient of its output."""

    options: LookupOptions
    inputs: Inputs
    output_gradient: Tensor
    max_indices: Tensor | None = None

    def tensors(self) -> tuple[Any, ...]:
        """Some may be None."""
        return *self.inputs, self.output_gradient, self.max_indices

    def held_bytes(self) -> int:
        return sum([t.untyped_storage().nbytes() for t in self.tensors() if t is not None])

    def summed_rows(self, tables: list[int], operator: Any = SPARSE_TABLE_GRADIENT) -> Any:
        """For each of these tables the rows in use, then their unrounded sums. The host waits."""
        own = self.output_gradient, self.max_indices, tables
        return operator(for_unrounded_rows(self.options), self.inputs, *own)


class GradientSource(NamedTuple):
    backward: Backward
    tables: list[int]  # for each table of its layout: its place among the step's, or NO_TABLE


def gradient_source(gradient: Tensor, table: int) -> GradientSource:
    """A dense or sparse COO gradient, as a lookup of one id a bag along its first dimension."""
    if gradient.is_sparse and gradient.sparse_dim() != 1:
        gradient = gradient.to_dense()
    shape = gradient.shape
    rows, width = shape if len(shape) == 2 else (math.prod(shape[:1]), math.prod(shape[1:]))
    if gradient.is_sparse:
        ids, values = uncoalesced_parts(gradient)
        check_readable(ids, None, False, [values])
    elif gradient.layout == torch.strided:
        ids, values = torch.arange(rows, device=gradient.device), gradient
    else:
        raise TypeError(f"a gradient must be dense or sparse COO, not {gradient.layout}")
    if width == 0:  # a layout has no such table
        rows, width, ids = 0, 1, ids[:0]
    if values.dim() != 2 or values.shape[1] != width:
        values = values.reshape(ids.numel(), width)
    options = _one_id_bags(rows, width, gradient.dtype)
    return GradientSource(
        Backward(options, Inputs(ids.reshape(-1, 1), None, None), values), [table]
    )


@functools.lru_cache(4096)
def _one_id_bags(rows: int, width: int, dtype: torch.dtype) -> LookupOptions:
    return LookupOptions(plain_layout([rows, width], [0], [SUM], []), dtype, dtype, False, False)


def by_dtype_and_device(weights: Sequence[Tensor]) -> list[list[int]]:
    """The numbers of the tables that can share a call.

    A GPU's order of addition depends on all of a call's ids. So shards stay apart from replicas,
    which must get the same bits on every rank.
    """
    kinds = defaultdict(list)
    for number, weight in enumerate(weights):
        kinds[weight.dtype, weight.device, getattr(weight, "placements", None)].append(number)
    return list(kinds.values())


def sources_for(sources: list[GradientSource], numbers: list[int], of: int) -> list[GradientSource]:
    """Those that concern these tables, out `of` so many, as if there were no others."""
    for _, tables in sources:
        if min(tables) < NO_TABLE or max(tables) >= of:
            raise ValueError(f"a gradient is for tables {tables}, of {of}")
    if len(numbers) < of:
        places = {number: place for place, number in enumerate(numbers)}
        sources = [GradientSource(b, [places.get(t, NO_TABLE) for t in ts]) for b, ts in sources]
    return [source for source in sources if max(source.tables) != NO_TABLE]


def can_use_kernels(sources: list[GradientSource], weights: Sequence[Tensor]) -> bool:
    tensors = [*weights]
    for backward, _ in sources:
        if backward.options.table_dtype == torch.float64:
            return False
        tensors += backward.tensors()
    return fast_path.can_use_fast_path(weights[0].dtype, tensors) and _ids_agree(sources)


def _ids_agree(sources: list[GradientSource]) -> bool:
    """One call of the kernels cannot take both a shard's own ids and its whole table's."""
    if len(sources) < 2 or not any([b.options.layout.row_shards for b, _ in sources]):
        return True
    shards: dict[int, list[int]] = {}
    for backward, tables in sources:
        layout = backward.options.layout
        for own, table in enumerate(tables):
            shard = layout.row_shards[2 * own : 2 * own + 2] or [0, layout.table_shape(own)[0]]
            if table != NO_TABLE and shards.setdefault(table, shard) != shard:
                return False
    return True


def source_arguments(sources: list[GradientSource], like: Tensor) -> tuple[Any, ...]:
    """`GradientSources` in csrc/torch/summed_sources.h: the sources' batches, end to end."""
    if not sources:
        return [], like.new_empty((0, 0), dtype=torch.int64), None, None, True, None, [], [], []
    backwards = [source.backward for source in sources]
    plans, first = [backward.options.plan for backward in backwards], backwards[0]
    if len(sources) == 1:
        bags = *first.inputs, first.options.include_last_offset, first.max_indices
        return plans, *bags, [first.output_gradient], [], sources[0].tables
    gradients = [backward.output_gradient for backward in backwards]
    if len({gradient.dtype for gradient in gradients}) > 1:
        check_readable(first.inputs.indices, None, False, [*gradients])
        gradients = [gradient.float() for gradient in gradients]
    tables = [table for source in sources for table in source.tables]
    sizes = [size for backward in backwards[:-1] for size in _bags_and_ids(backward)]
    bags = *_join_inputs(backwards), True, _join_max_indices(backwards)
    return plans, *bags, gradients, sizes, tables


def _bags_and_ids(backward: Backward) -> tuple[int, int]:
    ids, offsets, _ = backward.inputs
    bags = len(ids) if offsets is None else len(offsets) - backward.options.include_last_offset
    return bags, ids.numel()


def _join_inputs(backwards: list[Backward]) -> Inputs:
    """[7, 8, 9] at offsets [0, 1, 3], and [2, 2] at [0, 2]  ->  [7, 8, 9, 2, 2] at [0, 1, 3, 5]."""
    all_ids, all_offsets, all_weights = zip(*[b.inputs for b in backwards], strict=True)
    sample_weights = None
    if any([weights is not None for weights in all_weights]):
        pieces = [
            ids.new_ones(ids.numel(), dtype=torch.float32) if weights is None else weights.flatten()
            for ids, weights in zip(all_ids, all_weights, strict=True)
        ]
        sample_weights = torch.cat(pieces)
    spare = [backward.options.layout.spare_indices for backward in backwards]
    is_2d = not any([*spare, *[offsets is not None for offsets in all_offsets]])
    if is_2d and len({ids.shape[1] for ids in all_ids}) == 1:
        ids = torch.cat(all_ids)
        return Inputs(ids, None, None if sample_weights is None else sample_weights.view(ids.shape))
    any_unpooled = any([backward.options.layout.is_unpooled() for backward in backwards])
    flat_ids, ends, ids_before = [], [], 0
    for number, backward in enumerate(backwards):
        ids, offsets, _ = explicit_inputs(backward.inputs, backward.options.include_last_offset)
        if any_unpooled:  # or a bad offset could lead past the rows of such a source's gradient
            offsets = torch.cat([offsets.new_zeros(1), offsets[1:].clamp(0, len(ids))])
        if not spare[number] and number + 1 < len(backwards):
            offsets = offsets[:-1]  # the next source's first entry closes this one's last bag
        flat_ids.append(ids)
        ends.append(offsets + ids_before if ids_before else offsets)
        ids_before += ids.numel()
    return Inputs(torch.cat(flat_ids), torch.cat(ends), sample_weights)


def _join_max_indices(backwards: list[Backward]) -> Tensor | None:
    """After 3 ids, the positions [1, -1, 0] become [4, 2, 3]. The 2 is still none of its own."""
    if not any([backward.options.uses_max for backward in backwards]):
        return None
    parts, ids_before = [], 0
    for backward in backwards:
        ids, size = backward.inputs.indices, backward.output_gradient.numel()
        if backward.options.uses_max and backward.max_indices is not None:
            parts.append(backward.max_indices.flatten() + ids_before)
        else:
            parts.append(ids.new_full([size], -1, dtype=torch.int32))
        ids_before += ids.numel()
    return torch.cat(parts)


def sum_in_torch(sources: list[GradientSource], weights: Sequence[Tensor]) -> list[Any]:
    """The portable form: for each table, the rows in use and their gradients."""
    parts: list[list[Any]] = [[] for _ in weights]
    for backward, tables in sources:
        wanted = [number for number, table in enumerate(tables) if table != NO_TABLE]
        for number in wanted:
            shape, weight = backward.options.layout.table_shape(number), weights[tables[number]]
            if list(weight.shape) != shape and (weight.numel() > 0 or shape[0] > 0):
                raise ValueError(
                    f"weights[{tables[number]}] has shape {list(weight.shape)}, but its gradient "
                    f"has {shape}"
                )
        found = backward.summed_rows(wanted, SPARSE_TABLE_GRADIENT.portable)
        for number, *part in zip(wanted, *found, strict=True):
            parts[tables[number]].append(part)
    return [sum_by_row(own, weight) for own, weight in zip(parts, weights, strict=True)]


def sum_by_row(parts: list[Any], like: Tensor) -> tuple[Tensor, Tensor]:
    """Each part is some distinct rows of a table like `like`, and values for them."""
    none = torch.empty(0, dtype=torch.int64, device=like.device)
    used = torch.cat([none, *[rows for rows, _ in parts]]).unique()
    sums = none.new_zeros([len(used), *like.shape[1:]], dtype=sum_dtype(like.dtype))
    for rows, values in parts:
        if len(rows) > 0:
            sums.index_add_(0, torch.searchsorted(used, rows), values.to(sums.dtype))
    return used, sums
