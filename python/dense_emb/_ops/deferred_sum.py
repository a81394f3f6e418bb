"""A table gradient that has not been summed yet: what a `LazyGradient` holds.

Methods take the tensor that it stands for as `like`, for its shape, strides, dtype and device.

A replay of a CUDA graph refills the terms that were captured, but runs no Python. So outside its
own capture a sum can be read, and scaled through a tensor that each replay resets. Any other change
is refused.
"""

import copy
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from dense_emb._dtypes import scale_dtype
from dense_emb._ops import dense_warning, streams
from dense_emb._ops.deferred_backward import Backward, scale_source
from dense_emb._ops.layout import split_flat
from dense_emb._ops.update import (
    NO_TABLE,
    GradientSource,
    Rule,
    TableUpdate,
    UpdateOptions,
    update_tables,
)

# The gradient that a backward gives the weight tensor of that number, times a scale if not None.
# A scale is a 0-D tensor of our own, which nothing changes.
Term = tuple[Backward, int, Tensor | None]

_SPARE_BYTES = 1 << 16  # that terms may take, beyond twice the dense gradient
_MAX_RESCALED_TERMS = 64  # a running mean rescales all its terms for each new one
_ADDITION = UpdateOptions(lr=-1, stochastic_rounding=False)


class DeferredSum:
    """`scale` times the sum of `terms`; or `dense`, once its elements have been needed."""

    __slots__ = "__weakref__", "capture", "dense", "held_bytes", "replay_scale", "scale", "terms"

    def __init__(self, terms: tuple[Term, ...] = (), dense: Tensor | None = None) -> None:
        self.terms = terms
        self.dense = dense
        self.scale: Tensor | None = None
        self.held_bytes = 0  # by the terms, or 0 if not yet counted
        self.capture = 0  # that made it, or 0
        self.replay_scale: Tensor | None = None

    def current_scale(self, like: Tensor) -> Tensor | None:
        """Whatever reads the terms multiplies their sum by this."""
        if like.is_cuda and self.scale is not None:
            streams.keep_for_current_stream([self.scale])
        if self.capture == streams.current_capture(like):
            return self.scale
        if self.replay_scale is None:
            raise _across_captures()
        return self.replay_scale * (1 if self.scale is None else self.scale)

    def can_change(self, like: Tensor) -> bool:
        return self.capture == streams.current_capture(like)

    def require_can_change(self, like: Tensor) -> None:
        if not self.can_change(like):
            raise _across_captures()

    def flat_table_shapes(self) -> list[int] | None:
        """Those of a flat parameter, if all its lookups cut it into the same tables."""
        shapes = [backward.call.layout.table_shapes for backward, _, _ in self.terms]
        return shapes[0] if shapes and shapes.count(shapes[0]) == len(shapes) else None

    def with_terms(self, terms: tuple[Term, ...]) -> "DeferredSum":
        """For reading only."""
        other = copy.copy(self)
        other.terms = terms
        return other

    def zero(self, like: Tensor) -> None:
        if capture := streams.current_capture(like):
            mark_captured([self], capture, like)
        self.require_can_change(like)
        self.terms, self.scale, self.held_bytes = (), None, 0

    def add(self, other: "DeferredSum", alpha: Tensor | None, like: Tensor) -> None:
        """Adds `alpha * other`. Terms that take too much memory become the dense gradient."""
        self.require_can_change(like)
        other.require_can_change(like)
        scale = _product(other.scale, alpha)
        if not self.terms:
            self.terms, self.scale, self.held_bytes = other.terms, scale, other.held_bytes
            return
        held_bytes, count = self._count_bytes() + other._count_bytes(), len(self.terms)
        is_rescaled = scale is not self.scale
        if is_rescaled:
            self.terms = _times(self.terms, self.scale) + _times(other.terms, scale)
            count, self.scale = 0 if self.scale is None else count, None
        else:
            self.terms += other.terms
        self.held_bytes = held_bytes
        if self._holds_too_much(like) or (is_rescaled and count > _MAX_RESCALED_TERMS):
            self.make_dense(like, cause=None)

    def _count_bytes(self) -> int:
        return self.held_bytes or sum([backward.nbytes for backward, _, _ in self.terms])

    def _holds_too_much(self, like: Tensor) -> bool:
        """Tables that accumulate together share their terms, and so their dense sizes add up."""
        first, this = self.terms[0][0], weakref.ref(self)
        is_known, first.holders[this] = this in first.holders, like.nbytes
        needed = (self.held_bytes - _SPARE_BYTES) // 2
        if needed <= like.nbytes:
            return False
        if not is_known:  # the lookup's other tables may not have been added to yet
            return needed > first.call.layout.flat_size() * like.itemsize
        dense_bytes = 0
        for reference, size in first.holders.items():
            if (holder := reference()) and holder.terms and holder.terms[0][0] is first:
                dense_bytes += size
                if dense_bytes >= needed:
                    return False
        return True

    def add_to(self, target: Tensor, like: Tensor) -> None:
        """Adds to the rows in use of a dense tensor, which is contiguous if it is flat."""
        if target.dim() == 2:
            parts = [(self, [target])] if self.terms else []
        elif shapes := self.flat_table_shapes():
            parts = [(self, split_flat(target, shapes))]
        else:
            parts = [
                (self.with_terms((term,)), split_flat(target, term[0].call.layout.table_shapes))
                for term in self.terms
            ]
        for part, tables in parts:
            sources = SourceList()
            scale = sources.add(part, like, 0)
            steps = torch.zeros(len(tables), dtype=torch.int64, device=like.device).unbind()
            updates = [
                TableUpdate(table, [], step, _ADDITION, gradient_scale=scale)
                for table, step in zip(tables, steps, strict=True)
            ]
            update_tables(Rule.SGD, sources.finish(), updates)

    def summed(self, like: Tensor) -> Tensor:
        """A new dense tensor."""
        if len(self.terms) == 1 and self.terms[0][2] is None and self.current_scale(like) is None:
            backward, weight, _ = self.terms[0]
            total = backward.dense_gradient(weight)
        else:
            total = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
            self.add_to(total, like)
        return with_strides_of(like, total)

    def make_dense(self, like: Tensor, cause: object) -> Tensor:
        """`cause` is the operator or method that needs it, for the optimizers' warning."""
        if self.dense is None:
            self.require_can_change(like)
            with torch.inference_mode(False), torch.no_grad():
                self.dense = self.summed(like)
            self.terms, self.scale = (), None
            if cause is not None:
                dense_warning.note(like, cause)
        return self.dense


def with_strides_of(like: Tensor, dense: Tensor) -> Tensor:
    if dense.stride() == like.stride():
        return dense
    return dense.new_empty_strided(like.shape, like.stride()).copy_(dense)


def new_sum(like: Tensor) -> DeferredSum:
    """Of no terms."""
    empty = DeferredSum()
    empty.zero(like)
    return empty


def mark_captured(sums: Sequence[DeferredSum], capture: int, like: Tensor) -> None:
    with torch.inference_mode(False):
        ones = torch.ones(len(sums), dtype=scale_dtype(like.device), device=like.device)
    for deferred, one in zip(sums, ones.unbind(), strict=True):
        deferred.capture, deferred.replay_scale = capture, one


def scale_sums(sums: Sequence[DeferredSum], factor: Tensor) -> None:
    """Sums that shared a scale still do. All are on the device of `factor`."""
    capture = streams.current_capture(factor)
    if any([s.capture != capture and s.replay_scale is None for s in sums]):
        raise _across_captures()
    earlier = {id(deferred.scale): deferred.scale for deferred in sums}
    products = {key: _product(scale, factor) for key, scale in earlier.items()}
    for deferred in sums:
        if deferred.capture == capture:
            deferred.scale = products[id(deferred.scale)]
        elif deferred.replay_scale is not None:
            deferred.replay_scale.mul_(factor)


def _product(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first * second


def _times(terms: tuple[Term, ...], factor: Tensor | None) -> tuple[Term, ...]:
    if factor is None:
        return terms
    return tuple([(backward, weight, _product(scale, factor)) for backward, weight, scale in terms])


def _across_captures() -> RuntimeError:
    return RuntimeError(
        "a lazy gradient of dense_emb crosses the edge of a CUDA graph's capture, where a replay "
        "would not repeat what is done to it. Call zero_grad(set_to_none=True) before you capture "
        "the backward, and between replays only scale, clip, read or step on the gradient; or give "
        "the optimizer lazy=False"
    )


class SourceList:
    """Turns the terms of many tables into the sources of one step, one for each lookup."""

    def __init__(self) -> None:
        self._sources: list[GradientSource] = []
        self._latest: dict[Backward, tuple[int, list[int]]] = {}  # a source's number and tables
        self._scales: dict[int, dict[int, Tensor]] = {}  # by source, then weight tensor

    def add(self, deferred: DeferredSum, like: Tensor, first_table: int) -> Tensor | None:
        """`first_table` is the weight tensor's place in the step. Returns the scale of its sum."""
        for backward, weight, scale in deferred.terms:
            latest = self._latest.get(backward)
            if latest is None or latest[1][weight] != NO_TABLE:  # or the step has this term twice
                tables = [NO_TABLE] * (len(backward.call.layout.table_shapes) // 2)
                latest = self._latest[backward] = len(self._sources), tables
                self._sources.append(backward.source(tables))
            number, tables = latest
            if backward.call.layout.flat:
                tables[:] = range(first_table, first_table + len(tables))
            else:
                tables[weight] = first_table
            if scale is not None:
                self._scales.setdefault(number, {})[weight] = scale
        return deferred.current_scale(like)

    def finish(self) -> list[GradientSource]:
        for number, scales in self._scales.items():
            scale_source(self._sources[number], scales)
        return self._sources
