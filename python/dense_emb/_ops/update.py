"""An optimizer's step and a gradient's norms, straight from the terms of the gradient.

Neither function is differentiable, and neither may be traced: call them outside `torch.compile`.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dense_emb._ops import fast_path, fast_update, portable_update
from dense_emb._ops.rules import Rule, TableUpdate, UpdateOptions
from dense_emb._ops.sources import NO_TABLE, GradientSource, gradient_source

__all__ = [
    "NORM_ORDERS",
    "NO_TABLE",
    "GradientSource",
    "Rule",
    "TableUpdate",
    "UpdateOptions",
    "gradient_norms",
    "gradient_source",
    "update_tables",
]

NORM_ORDERS = (1, 2, math.inf)


@dataclasses.dataclass(slots=True)
class _Group:
    """The tables of one dtype and device, and their sources, which count only these tables."""

    numbers: list[int]
    weights: list[Tensor]
    sources: Sequence[GradientSource]

    def can_use_kernels(self) -> bool:
        tensors: list[Tensor | None] = [*self.weights]
        for source in self.sources:
            if source.call.table_dtype == torch.float64:
                return False
            tensors += source.indices, source.offsets, source.sample_weights, source.output_gradient
        return fast_path.can_use_fast_path(self.weights[0].dtype, tensors) and self._ids_agree()

    def _ids_agree(self) -> bool:
        """One call of the kernels cannot take both a shard's own ids and its whole table's."""
        if len(self.sources) < 2 or not any(s.call.layout.row_shards for s in self.sources):
            return True
        shards: dict[int, list[int]] = {}
        for source in self.sources:
            layout = source.call.layout
            for own, table in enumerate(source.tables):
                shard = layout.row_shards[2 * own : 2 * own + 2] or [0, layout.table_shape(own)[0]]
                if table != NO_TABLE and shards.setdefault(table, shard) != shard:
                    return False
        return True


def update_tables(
    rule: Rule, sources: Sequence[GradientSource], tables: Sequence[TableUpdate]
) -> None:
    """Sums `sources` for each row, and applies `rule` to the rows whose sum is not all zeros.

    Every table counts a step. The tables may differ in dtype and device. A call that is refused, or
    runs out of memory, changes nothing.
    """
    if torch.is_grad_enabled():
        with torch.no_grad():
            return update_tables(rule, sources, tables)
    groups = _group(sources, [table.weight for table in tables])
    kernel_calls = []
    written: list[Tensor] = []
    new_rows: list[portable_update.NewRows] = []
    for group in groups:
        own = [tables[number] for number in group.numbers]
        use_kernels = group.can_use_kernels()
        described, targets = fast_update.table_arguments(rule, own)
        given = group.sources if use_kernels else []
        arguments = fast_update.source_arguments(given, own[0].weight) + described
        if use_kernels:
            kernel_calls.append(arguments)
            written += targets
        else:
            fast_update.update_tables(*arguments, fast_update.WRITES_BY_PORTABLE_PATH)
            sums = portable_update.sum_sources(group.sources, group.weights)
            portable_update.check_writable(targets)
            for table, (rows, gradient) in zip(own, sums, strict=True):
                new_rows.append(portable_update.new_rows(rule, table, rows, gradient))

    fast_update.update_together(kernel_calls)
    torch.autograd.graph.increment_version(written)
    for each in new_rows:
        each.write()


def gradient_norms(
    sources: Sequence[GradientSource],
    weights: Sequence[Tensor],
    order: float,
    scales: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """The norm of each table's summed gradient: a 0-D float32 (or float64) tensor on its device.

    Only the shape, dtype and device of the 2-D `weights` are read. `order` is in NORM_ORDERS.
    A table's scale is a 0-D tensor on its device, which multiplies its gradient. Only the scaled
    norm need fit the result's dtype.
    """
    if order not in NORM_ORDERS:
        raise ValueError(f"order is {order}, but must be 1, 2 or inf")
    norms: dict[int, Tensor] = {}
    with torch.no_grad():
        for group in _group(sources, weights):
            own = [scales[number] if scales else None for number in group.numbers]
            found: Sequence[Tensor]
            if group.can_use_kernels():
                arguments = fast_update.source_arguments(group.sources, group.weights[0])
                unscaled = fast_update.gradient_norms(*arguments, group.weights, order)
                found = _scale_norms(unscaled, own).float().unbind()
            else:
                sums = portable_update.sum_sources(group.sources, group.weights)
                found = [
                    portable_update.norm(gradient, order, scale)
                    for (_, gradient), scale in zip(sums, own, strict=True)
                ]
            norms.update(zip(group.numbers, found, strict=True))
    return [norms[number] for number in range(len(weights))]


def _scale_norms(norms: Tensor, scales: list[Tensor | None]) -> Tensor:
    first = scales[0]
    if all([scale is first for scale in scales]):
        return norms if first is None else norms.mul_(first).abs_()
    one = norms.new_ones(())
    return norms.mul_(torch.stack([one if scale is None else scale for scale in scales])).abs_()


def _group(sources: Sequence[GradientSource], weights: Sequence[Tensor]) -> list[_Group]:
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for number, weight in enumerate(weights):
        kinds[weight.dtype, weight.device].append(number)
    for source in sources:
        if min(source.tables) < NO_TABLE or max(source.tables) >= len(weights):
            raise ValueError(f"a gradient is for tables {source.tables}, of {len(weights)}")
    groups = []
    for numbers in kinds.values():
        own = sources if len(kinds) == 1 else _renumber(sources, numbers)
        own = [source for source in own if max(source.tables) != NO_TABLE]
        groups.append(_Group(numbers, [weights[number] for number in numbers], own))
    return groups


def _renumber(sources: Sequence[GradientSource], numbers: list[int]) -> list[GradientSource]:
    places = {number: place for place, number in enumerate(numbers)}
    return [
        dataclasses.replace(source, tables=[places.get(table, NO_TABLE) for table in source.tables])
        for source in sources
    ]
