"""Lazy gradients under `torch.compile`.

The compiler takes a tensor subclass apart, returns its plain tensors from the backward graph, and
puts them together again when that has run. `TracedGradient` is the subclass that it traces, and
what is put together is a `LazyGradient`. That one hides its parts on purpose: a graph that took it
as an input would lose what `mul_` or `add_` do to its terms.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.options import LookupOptions
from dense_emb._lazy import dense_warning, streams
from dense_emb._lazy.deferred_sum import (
    DeferredSum,
    dense_gradient,
    mark_captured,
    with_strides_of,
)
from dense_emb._lazy.gradient import LazyGradient, run_on_dense, wrap
from dense_emb._lazy.sole_owner import compact_copy, has_memory_alone
from dense_emb._lazy.wrapper import Wrapper
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.sources import Backward

aten = torch.ops.aten


class Marker(Wrapper):
    """The compiler looks for subclasses in a backward only if the forward takes or returns one."""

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
    marker: Any = Marker.empty([0], None, part.dtype, torch.device("cpu"))
    marker.part = part  # the compiler needs one, and never reads it
    return marker


with torch.inference_mode(False):
    MARKER = _new_marker(torch.empty(0, device="cpu")) if torch_private.has_wrappers else None


class TracedGradient(Wrapper):
    """Within one backward, autograd only adds gradients up. Anything else makes them dense."""

    deferred: DeferredSum

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.view.default and list(args[0].shape) == args[1]:  # as DTensor takes a shard
            op, args = aten.alias.default, args[:1]
        if all([type(argument) is cls for argument in args]) and not kwargs:
            if op in (aten.detach.default, aten.alias.default):
                return wrap(args[0], args[0].deferred)
            if op is aten.add.Tensor:
                terms = args[0].deferred.terms + args[1].deferred.terms
                return wrap(args[0], DeferredSum(terms))
        return run_on_dense(op, args, kwargs or {}, kind=cls)

    def make_dense(self, cause: object) -> Tensor:
        dense_warning.note(self, "another use of a table in a compiled graph")
        terms = [dense_gradient(backward, weight) for backward, weight, _ in self.deferred.terms]
        return with_strides_of(self, functools.reduce(torch.add, terms))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        parts, described = {}, []
        for term, (backward, weight, _) in enumerate(self.deferred.terms):
            for place, tensor in enumerate((*backward.tensors(), backward.sizes)):  # type: ignore[attr-defined]
                if tensor is not None:
                    parts[f"part_{term}_{place}"] = tensor
            described.append((_without_symbols(backward.options), weight))
        vars(self).update(parts)
        return list(parts), described

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], described: Any, *geometry: Any) -> Any:
        ids, terms = parts["part_0_0"], []
        is_real = type(ids) is Tensor
        for term, (options, weight) in enumerate(described):
            *inputs, gradient, at, sizes = [parts.get(f"part_{term}_{n}") for n in range(6)]
            backward = _Traced(options, Inputs._make(inputs), gradient, at, sizes=sizes)  # type: ignore[arg-type]
            terms.append((_real_backward(backward) if is_real else backward, weight, None))
        kind: Any = LazyGradient if is_real else TracedGradient
        result = kind.empty(*geometry, described[0][0].table_dtype, ids.device)
        result.deferred, result.is_new = DeferredSum(tuple(terms)), False
        if is_real and (capture := streams.current_capture(ids)):
            mark_captured([result.deferred], capture, ids)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedGradient(size={tuple(self.shape)})"


@dataclasses.dataclass(eq=False)
class _Traced(Backward):
    """Sizes that change from call to call can leave a graph only in a tensor."""

    sizes: Tensor | None = None  # the layout's `table_shapes`, then its `batch_sizes`


def traced_gradients(backward: Backward, weights: Sequence[int]) -> list[Tensor]:
    """`lazy_gradients`, while the compiler traces."""
    traced, layout = _Traced(**vars(backward)), backward.options.layout
    sizes = [*layout.table_shapes, *layout.batch_sizes]
    if any([isinstance(size, torch.SymInt) for size in sizes]):
        # `torch.tensor` would fix them at their present values.
        traced.sizes = torch.cat(
            [torch.full([1], n, dtype=torch.int64, device="cpu") for n in sizes]
        )
    kind = backward.options.table_dtype, backward.inputs.indices.device
    gradients: list[Any] = [
        TracedGradient.empty(layout.weight_shape(w), None, *kind) for w in weights
    ]
    for gradient, weight in zip(gradients, weights, strict=True):
        gradient.deferred = DeferredSum(((traced, weight, None),))
    return gradients


def _without_symbols(options: LookupOptions) -> LookupOptions:
    """What stays the same whenever the graph runs."""
    layout = options.layout._replace(
        table_shapes=[n if type(n) is int else 0 for n in options.layout.table_shapes],
        feature_padding=[int(row) for row in options.layout.feature_padding],
        batch_sizes=[n if type(n) is int else 0 for n in options.layout.batch_sizes],
    )
    return dataclasses.replace(options, layout=layout)


# The compiler puts each table's gradient together on its own. This finds those of one lookup, so
# that a step reads it once. The ids are fresh copies, whose `id` stands while a Backward has them.
_backwards: weakref.WeakValueDictionary[tuple[int, ...], Backward] = weakref.WeakValueDictionary()


def _real_backward(given: _Traced) -> Backward:
    key, layout = tuple(map(id, given.tensors())), given.options.layout
    if given.sizes is not None:
        sizes, count = given.sizes.tolist(), len(layout.table_shapes)
        layout = layout._replace(table_shapes=sizes[:count], batch_sizes=sizes[count:])
    given.options = dataclasses.replace(given.options, layout=layout)
    if (found := _backwards.get(key)) is not None and found.options == given.options:
        return found
    _backwards[key] = given
    torch_private.after_backward(lambda: _copy_shared_tensors(key, given))
    return given


def _copy_shared_tensors(key: tuple[int, ...], backward: Backward) -> None:
    """The graph has made them for us, but a CUDA graph writes its outputs again at each replay."""

    def change_each(change: Callable[[Tensor], Tensor]) -> None:
        changed = [None if tensor is None else change(tensor) for tensor in backward.tensors()]
        *inputs, backward.output_gradient, backward.max_indices = changed  # type: ignore[assignment]
        backward.inputs = Inputs._make(inputs)

    _backwards.pop(key, None)
    change_each(Tensor.detach)  # so that the originals live on only if another holds them
    change_each(lambda alias: alias if has_memory_alone(alias) else compact_copy(alias))
