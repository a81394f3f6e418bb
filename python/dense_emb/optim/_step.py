"""One step: turns parameters of any shape, and gradients of any kind, into tables and sources."""

import math
from typing import Any

from torch import Tensor

from dense_emb._ops.deferred_sum import SourceList
from dense_emb._ops.layout import split_flat
from dense_emb._ops.lazy_gradient import LazyGradient, is_lazy
from dense_emb._ops.marks import flat_table_shapes
from dense_emb._ops.update import (
    GradientSource,
    Rule,
    TableUpdate,
    gradient_source,
    update_tables,
)


class Step:
    """Nothing changes until `run`, which updates every table in one call."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._tables: list[TableUpdate] = []
        self._lazy_sources = SourceList()
        self._other_sources: list[GradientSource] = []
        self._copies_back: list[tuple[Tensor, Tensor]] = []  # target and source

    def add(self, update: TableUpdate, gradient: Tensor) -> bool:
        """`update.weight` may have any shape. Returns whether `gradient` was still lazy."""
        weight, first = update.weight, len(self._tables)
        shape = weight.shape
        if gradient.shape != shape:
            raise ValueError(
                f"a parameter has shape {list(shape)}, but its gradient has "
                f"{list(gradient.shape)}. Call zero_grad after changing a parameter's shape"
            )
        flat_shapes = flat_table_shapes(weight) if len(shape) == 1 else None
        lazy: Any = gradient
        was_lazy = is_lazy(lazy) and (len(shape) == 2 or _has_tables(lazy, flat_shapes))
        if not was_lazy:
            self._add_summed(gradient, flat_shapes)
        else:
            update.gradient_scale = self._lazy_sources.add(lazy.deferred, lazy, first)

        if flat_shapes is not None:
            self._add_flat(update, flat_shapes)
        else:
            self._tables.append(update if len(shape) == 2 else self._as_rows(update))
        return was_lazy

    def run(self) -> None:
        if self._tables:
            sources = self._lazy_sources.finish() + self._other_sources
            update_tables(self._rule, sources, self._tables)
        for target, source in self._copies_back:
            target.copy_(source)

    def _add_summed(self, gradient: Tensor, flat_shapes: list[int] | None) -> None:
        if isinstance(gradient, LazyGradient):
            gradient = gradient.make_dense()
        parts = [gradient] if flat_shapes is None else split_flat(gradient.to_dense(), flat_shapes)
        for table, part in enumerate(parts, len(self._tables)):
            self._other_sources.append(gradient_source(part, table))

    def _as_rows(self, update: TableUpdate) -> TableUpdate:
        weight = update.weight
        shape = math.prod(weight.shape[:1]), math.prod(weight.shape[1:])
        if weight.dim() > 2 and not weight.is_contiguous():  # such as channels last
            weight = weight.contiguous()
            self._copies_back.append((update.weight, weight))
        update.weight = weight.view(shape)
        if self._rule != Rule.ROWWISE_ADAGRAD:
            update.state = [tensor.view(shape) for tensor in update.state]
        return update

    def _add_flat(self, update: TableUpdate, shapes: list[int]) -> None:
        rows = shapes[::2]
        by_row = self._rule == Rule.ROWWISE_ADAGRAD
        states = [s.split(rows) if by_row else split_flat(s, shapes) for s in update.state]
        steps = update.step.repeat(len(rows)).unbind()  # the kernels count for each table
        self._copies_back.append((update.step, steps[0]))
        first_row = update.first_row
        for table, weight in enumerate(split_flat(update.weight, shapes)):
            self._tables.append(
                TableUpdate(
                    weight,
                    [state[table] for state in states],
                    steps[table],
                    update.options,
                    update.seed,
                    update.gradient_scale,
                    first_row,
                )
            )
            first_row += rows[table]


def _has_tables(gradient: LazyGradient, flat_shapes: list[int] | None) -> bool:
    """Whether a flat parameter's lookups saw the tables that the optimizer does."""
    deferred = gradient.deferred
    return not deferred.terms or (deferred.flat_table_shapes() or []) == flat_shapes
