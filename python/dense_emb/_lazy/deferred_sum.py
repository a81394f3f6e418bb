"""A table gradient that has not been summed yet: what a `LazyGradient` holds.

Methods take the tensor that it stands for as `like`, for its shape, strides, dtype and device.

A replay of a CUDA graph refills the terms that were captured, but runs no Python. So outside its
own capture a sum can be read, and scaled through a tensor that each replay resets. Any other change
is refused.
"""

import copy
import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.dtypes import scale_dtype, sum_dtype
from dense_emb._core.layout import join_output, split_flat, split_output
from dense_emb._core.rules import Rule, TableSettings, UpdateOptions
from dense_emb._lazy import dense_warning, streams
from dense_emb._ops.inputs import feature_of_each_id
from dense_emb._ops.sources import NO_TABLE, Backward, GradientSource, gradient_source
from dense_emb._ops.table_gradient import TABLE_GRADIENT
from dense_emb._ops.update_tables import StepTensors, UpdatePlan

# The gradient that a backward gives the weight tensor of that number, times a scale if not None.
# A scale is a 0-D tensor of our own, which nothing changes.
Term = tuple[Backward, int, Tensor | None]

_SPARE_BYTES = 1 << 16  # that terms may take, beyond twice the dense gradient
_BACKWARD_BYTES = 2048  # about what Python and torch take for one, beside its tensors' elements
_MAX_RESCALED_TERMS = 64  # a running mean rescales all its terms for each new one
_ADDITION = UpdateOptions(lr=-1, stochastic_rounding=False)

# Even a read can replace terms by the dense gradient, while another thread adds or takes them.
TERMS_LOCK = threading.RLock()


class _Record:
    """Of a backward that is being accumulated."""

    def __init__(self, backward: Backward) -> None:
        self.nbytes = _BACKWARD_BYTES + backward.held_bytes()
        self.holders: dict[weakref.ref[Any], int] = {}  # sums that begin with it, and their sizes


_records: weakref.WeakKeyDictionary[Backward, _Record] = weakref.WeakKeyDictionary()


def _record_of(backward: Backward) -> _Record:
    return _records.get(backward) or _records.setdefault(backward, _Record(backward))


class DeferredSum:
    """`scale` times the sum of `terms`; or `dense`, once its elements have been needed."""

    __slots__ = (
        "__weakref__",
        "capture",
        "dense",
        "held_bytes",
        "is_of_file",
        "replay_scale",
        "scale",
        "terms",
    )

    def __init__(self, terms: tuple[Term, ...] = (), dense: Tensor | None = None) -> None:
        self.terms = terms
        self.dense = dense
        self.scale: Tensor | None = None
        self.held_bytes = 0  # by the terms, or 0 if not yet counted
        self.capture = 0  # that made it, or 0
        self.replay_scale: Tensor | None = None
        self.is_of_file = False  # then it is dense only if that takes less memory than the terms

    def current_scale(self, like: Tensor) -> Tensor | None:
        """Whatever reads the terms multiplies their sum by this."""
        if self.scale is not None:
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
        shapes = [backward.options.layout.table_shapes for backward, _, _ in self.terms]
        return shapes[0] if shapes and shapes.count(shapes[0]) == len(shapes) else None

    def fits_flat(self, table_shapes: list[int]) -> bool:
        return not self.terms or self.flat_table_shapes() == table_shapes

    def with_terms(self, terms: tuple[Term, ...]) -> "DeferredSum":
        """With the same scale."""
        other = copy.copy(self)
        other.terms = terms
        return other

    def take(self, is_taken: Callable[[Backward], bool]) -> "DeferredSum":
        """Removes these terms, and returns them with their scales."""
        taken = _times(tuple([term for term in self.terms if is_taken(term[0])]), self.scale)
        self.terms, self.held_bytes = tuple([t for t in self.terms if not is_taken(t[0])]), 0
        return DeferredSum(taken)

    def extend(self, terms: tuple[Term, ...]) -> None:
        """`add`, without ever becoming dense."""
        self.terms, self.scale, self.held_bytes = _times(self.terms, self.scale) + terms, None, 0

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
        is_slow = is_rescaled and count > _MAX_RESCALED_TERMS and not self.is_of_file
        if self._holds_too_much(like) or is_slow:
            self.make_dense(like, cause=None)

    def _count_bytes(self) -> int:
        return self.held_bytes or sum(
            [_record_of(backward).nbytes for backward, _, _ in self.terms]
        )

    def _holds_too_much(self, like: Tensor) -> bool:
        """Tables that accumulate together share their terms, and so their dense sizes add up."""
        first, this = self.terms[0][0], weakref.ref(self)
        holders = _record_of(first).holders
        is_known, holders[this] = this in holders, like.nbytes
        needed = (self.held_bytes - _SPARE_BYTES) // 2
        if needed <= like.nbytes:
            return False
        if not is_known:  # the lookup's other tables may not have been added to yet
            return needed > first.options.layout.flat_size() * like.itemsize
        dense_bytes = 0
        for reference, size in holders.items():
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
                (self.with_terms((term,)), split_flat(target, term[0].options.layout.table_shapes))
                for term in self.terms
            ]
        for part, tables in parts:
            sources = SourceList()
            scales = [sources.add(part, like, 0)] * len(tables)
            steps = list(torch.zeros(len(tables), dtype=torch.int64, device=like.device))
            plan = UpdatePlan(Rule.SGD, [TableSettings()] * len(tables), tables)
            with torch.no_grad():
                plan.run([_ADDITION], sources.finish(), StepTensors(tables, steps, scales, []))

    def summed(self, like: Tensor) -> Tensor:
        """A new dense tensor."""
        if len(self.terms) == 1 and self.terms[0][2] is None and self.current_scale(like) is None:
            total = dense_gradient(*self.terms[0][:2])
        else:
            total = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
            self.add_to(total, like)
        return with_strides_of(like, total)

    def make_dense(self, like: Tensor, cause: object) -> Tensor:
        """`cause` is the operator or method that needs it, for the optimizers' warning."""
        with TERMS_LOCK:
            if self.dense is None:
                if self.is_of_file and cause is not None:
                    raise RuntimeError(
                        f"{cause} needs the dense gradient of a table that is in a file. Use "
                        "dense_emb.optim alone on it, clip_grad_norm_, or grad.to_sparse(1)"
                    )
                self.require_can_change(like)
                with torch.inference_mode(False), torch.no_grad():
                    self.dense = self.summed(like)
                self.terms, self.scale = (), None
                if cause is not None:
                    dense_warning.note(like, cause)
            return self.dense


def dense_gradient(backward: Backward, weight: int) -> Tensor:
    streams.keep_for_current_stream(backward.tensors())
    own = backward.output_gradient, backward.max_indices, [weight]
    return TABLE_GRADIENT(backward.options, backward.inputs, *own)[0]


def scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    """In the scale's precision, since it may lie outside float32's range."""
    return values if scale is None else (values.to(scale.dtype) * scale).to(values.dtype)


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
    """Turns the gradients of many tables into the sources of one step, one for each lookup."""

    def __init__(self) -> None:
        self.summed: list[GradientSource] = []  # of the gradients that were not lazy
        self._sources: list[GradientSource] = []
        self._latest: dict[Backward, GradientSource] = {}
        self._scales: dict[int, dict[int, Tensor]] = {}  # by the source's `id`, then weight tensor

    def add(self, deferred: DeferredSum, like: Tensor, first_table: int) -> Tensor | None:
        """`first_table` is the weight tensor's place in the step. Returns the scale of its sum."""
        for backward, weight, scale in deferred.terms:
            source, layout = self._latest.get(backward), backward.options.layout
            if source is None or source.tables[weight] != NO_TABLE:  # or it has this term twice
                tables = [NO_TABLE] * (len(layout.table_shapes) // 2)
                source = self._latest[backward] = GradientSource(backward, tables)
                self._sources.append(source)
                streams.keep_for_current_stream(backward.tensors())
            if layout.flat:
                source.tables[:] = range(first_table, first_table + len(source.tables))
            else:
                source.tables[weight] = first_table
            if scale is not None:
                self._scales.setdefault(id(source), {})[weight] = scale
        return deferred.current_scale(like)

    def add_gradient(self, gradient: Any, table: int) -> Tensor | None:
        """`add`, for the lazy, dense or sparse gradient of one table."""
        deferred = getattr(gradient, "deferred", None)
        if type(deferred) is DeferredSum and deferred.dense is None:
            return self.add(deferred, gradient, table)
        self.summed.append(gradient_source(gradient.make_dense() if deferred else gradient, table))
        return None

    def finish(self) -> list[GradientSource]:
        return [_scaled_source(s, self._scales.get(id(s))) for s in self._sources] + self.summed


def _scaled_source(source: GradientSource, scales: dict[int, Tensor] | None) -> GradientSource:
    """With a copy of the output gradient, in which each table's part has its own scale."""
    if scales is None:
        return source
    backward, layout = source.backward, source.backward.options.layout
    dtype = sum_dtype(backward.options.table_dtype)
    gradient = backward.output_gradient.to(dtype)
    own = [scales.get(0 if layout.flat else table) for table in layout.feature_tables]
    if layout.is_unpooled():
        offsets: Any = backward.inputs.offsets
        one = torch.ones_like(next(iter(scales.values())))
        factors = torch.stack([one if scale is None else scale for scale in own])
        features = feature_of_each_id(len(gradient), offsets, len(own), layout.batch_sizes)
        gradient = scaled(gradient, factors[features, None])
    else:
        blocks = split_output(gradient, layout.feature_widths(), layout.batch_sizes)
        gradient = join_output(list(map(scaled, blocks, own)), layout.batch_sizes)
    return source._replace(backward=dataclasses.replace(backward, output_gradient=gradient))
