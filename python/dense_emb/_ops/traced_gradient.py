"""Lazy gradients under `torch.compile`.

The compiler takes a tensor subclass apart, returns its plain tensors from the backward graph, and
puts them together again when that has run. `TracedGradient` is the subclass that it traces, and
what is put together is a `LazyGradient`. That one hides its parts on purpose: a graph that took it
as an input would lose what `mul_` or `add_` do to its terms.
"""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb._ops import dense_warning, streams, torch_private
from dense_emb._ops.call import Call
from dense_emb._ops.deferred_backward import TENSOR_FIELDS, Backward, compact_copy
from dense_emb._ops.deferred_sum import DeferredSum, Term, mark_captured, with_strides_of
from dense_emb._ops.lazy_gradient import LazyGradient, run_on_dense, wrap
from dense_emb._ops.sole_owner import is_borrowed

aten = torch.ops.aten


class Marker(Tensor):
    """The compiler looks for subclasses in a backward only if the forward takes or returns one."""

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _new_marker(args[0].part) if op is aten.detach.default else NotImplemented

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["part"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> Tensor:
        return _new_marker(parts["part"])

    def __repr__(self) -> str:  # type: ignore[override]
        return "Marker()"


def _new_marker(part: Tensor) -> Tensor:
    marker = torch_private.make_wrapper(Marker, (0,), dtype=part.dtype, device="cpu")
    marker.part = part  # the compiler needs one, and never reads it
    return marker


with torch.inference_mode(False):
    MARKER = _new_marker(torch.empty(0, device="cpu")) if torch_private.has_wrappers else None


class TracedGradient(Tensor):
    """Within one backward, autograd only adds gradients up. Anything else makes them dense."""

    deferred: DeferredSum

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.view.default and list(args[0].shape) == args[1]:  # as DTensor takes a shard
            op, args = aten.alias.default, args[:1]
        if all([type(argument) is cls for argument in args]) and not kwargs:
            if op in (aten.detach.default, aten.alias.default):
                return wrap(args[0], args[0].deferred, kind=cls)
            if op is aten.add.Tensor:
                terms = args[0].deferred.terms + args[1].deferred.terms
                return wrap(args[0], DeferredSum(terms), kind=cls)
        return run_on_dense(op, args, kwargs or {}, kind=cls)

    def make_dense(self, cause: object) -> Tensor:
        dense_warning.note(self, "another use of a table in a compiled graph")
        terms = [backward.dense_gradient(weight) for backward, weight, _ in self.deferred.terms]
        return with_strides_of(self, functools.reduce(torch.add, terms))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        parts, calls = {}, []
        for term, (backward, weight, _) in enumerate(self.deferred.terms):
            for name in (*TENSOR_FIELDS, "batch_sizes"):
                if (tensor := getattr(backward, name)) is not None:
                    parts[f"{name}_{term}"] = tensor
            calls.append((_without_symbols(backward.call), weight))
        vars(self).update(parts)
        return list(parts), calls

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], calls: Any, shape: Any, strides: Any) -> Any:
        is_real = type(parts["output_gradient_0"]) is Tensor
        terms: list[Term] = []
        for term, (call, weight) in enumerate(calls):
            tensors = [parts.get(f"{name}_{term}") for name in (*TENSOR_FIELDS, "batch_sizes")]
            backward = _real_backward(call, *tensors) if is_real else _Traced(call, *tensors)
            terms.append((backward, weight, None))
        gradient = torch_private.make_wrapper(
            LazyGradient if is_real else TracedGradient,
            shape,
            strides,
            dtype=calls[0][0].table_dtype,
            device=parts["indices_0"].device,
        )
        torch_private.refuse_data_ptr(gradient)
        gradient.deferred = DeferredSum(tuple(terms))
        if is_real and (capture := streams.current_capture(gradient)):
            mark_captured([gradient.deferred], capture, gradient)
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedGradient(size={tuple(self.shape)})"


class _Traced(Backward):
    """Batch sizes that change from call to call can leave a graph only in a tensor."""

    def __init__(self, call: Call, *tensors: Any) -> None:
        *own, self.batch_sizes = tensors
        super().__init__(call, *own)


def traced_gradients(backward: Backward, weights: Sequence[int]) -> list[Tensor]:
    """`lazy_gradients`, while the compiler traces."""
    call = backward.call
    sizes = None
    if any([isinstance(size, torch.SymInt) for size in call.layout.batch_sizes]):
        # `torch.tensor` would fix them at their present values.
        sizes = torch.cat(
            [torch.full([1], n, dtype=torch.int64, device="cpu") for n in call.layout.batch_sizes]
        )
    traced = _Traced(call, *[getattr(backward, name) for name in TENSOR_FIELDS], sizes)
    gradients = []
    for weight in weights:
        gradient = torch_private.make_wrapper(
            TracedGradient,
            call.layout.weight_shape(weight),
            dtype=call.table_dtype,
            device=backward.indices.device,
        )
        gradient.deferred = DeferredSum(((traced, weight, None),))
        gradients.append(gradient)
    return gradients


def _without_symbols(call: Call) -> Call:
    """What stays the same whenever the graph runs."""
    layout = call.layout._replace(
        table_shapes=[int(size) for size in call.layout.table_shapes],
        feature_padding=[int(row) for row in call.layout.feature_padding],
        batch_sizes=[n if type(n) is int else 0 for n in call.layout.batch_sizes],
    )
    return dataclasses.replace(call, layout=layout, plan=None)


# The compiler puts each table's gradient together on its own. This finds those of one lookup, so
# that a step reads it once. The ids are fresh copies, whose `id` stands while a Backward has them.
_backwards: weakref.WeakValueDictionary[tuple[int, ...], Backward] = weakref.WeakValueDictionary()


def _real_backward(call: Call, *tensors: Any) -> Backward:
    *own, batch_sizes = tensors
    key = tuple(map(id, own))
    if batch_sizes is not None:
        call = dataclasses.replace(
            call, layout=call.layout._replace(batch_sizes=batch_sizes.tolist())
        )
    backward = _backwards.get(key)
    if backward is None or dataclasses.replace(backward.call, plan=None) != call:
        backward = _backwards[key] = Backward(dataclasses.replace(call), *own)
        torch_private.after_backward(lambda: _copy_shared_tensors(key, backward))
    return backward


def _copy_shared_tensors(key: tuple[int, ...], backward: Backward) -> None:
    """The graph has made them for us, but a CUDA graph writes its outputs again at each replay."""
    _backwards.pop(key, None)
    for name in TENSOR_FIELDS:
        if getattr(backward, name) is not None:
            setattr(backward, name, alias := getattr(backward, name).detach())
            is_counted = torch_private.can_count_owners and not is_borrowed(alias)
            if not is_counted or torch_private.tensors_sharing_memory(alias) > 1:
                setattr(backward, name, compact_copy(alias))
