"""`LazyGradient`: a table's `.grad` that is not summed until something needs its elements.

`handlers.py` has the operators that leave it so. Any other makes the dense gradient, which
from then on stands behind the tensor and all its aliases.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._lazy import streams
from dense_emb._lazy.deferred_sum import TERMS_LOCK, DeferredSum, mark_captured
from dense_emb._lazy.wrapper import GradientWrapper
from dense_emb._ops.sources import Backward

_DETACH = torch.ops.aten.detach.default

# Each takes its operator and that operator's arguments. NotImplemented asks for the dense gradient.
HANDLERS: dict[Any, Callable[..., Any]] = {}
ELEMENTWISE = "elementwise"  # the key of the handler for every such operator


class LazyGradient(GradientWrapper):
    """Stands for a table's dense gradient, but holds only its lookups and output gradients."""

    __slots__ = "deferred", "is_new"
    deferred: Any  # a DeferredSum or SparseRows, shared with its aliases
    is_new: bool  # straight from the backward

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH:
            # Autograd detaches each new gradient to make it `.grad`. If no Python code holds it,
            # it can be that itself. `args`, torch and this call count as references.
            is_new, args[0].is_new = args[0].is_new, False
            is_alone = is_new and sys.getrefcount(args[0]) == 3
            return args[0] if is_alone else wrap(args[0], args[0].deferred)
        return _dispatch(op, args, kwargs or {})

    def make_dense(self, cause: object = "an operation") -> Tensor:
        return self.deferred.make_dense(self, cause)

    as_plain = make_dense

    def __coerce_same_metadata_as_tangent__(self, *_: Any) -> Tensor:
        """For a compiled backward that is given this as the gradient of an output."""
        return self.make_dense()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        is_ours = isinstance(value, LazyGradient)
        self.deferred = value.deferred if is_ours else DeferredSum((), value.detach())  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        if not is_lazy(self):
            return repr(self.make_dense())
        return f"LazyGradient(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()  # which also works between the replays of a CUDA graph


def lazy_gradients(backward: Backward, weights: Sequence[int]) -> list[Tensor]:
    """The gradients of the lookup's weight tensors of these numbers."""
    options, indices = backward.options, backward.inputs.indices
    layout, dtype, device = options.layout, options.table_dtype, indices.device
    sizes = layout.weight_shape(0) if layout.flat else layout.table_shapes
    gradients: list[Any] = []
    for weight in weights:
        gradient = LazyGradient.empty(sizes[2 * weight : 2 * weight + 2], None, dtype, device)
        gradient.deferred, gradient.is_new = DeferredSum(((backward, weight, None),)), True
        gradients.append(gradient)
    if capture := streams.current_capture(indices):
        mark_captured([gradient.deferred for gradient in gradients], capture, indices)
    return gradients


def new_gradient(table: Tensor, deferred: DeferredSum) -> Any:
    gradient = LazyGradient.empty(table.shape, table.stride(), table.dtype, table.device)
    gradient.deferred, gradient.is_new = deferred, False
    return gradient


def with_more_rows(gradient: Any, rows: int) -> Tensor:
    """Of a lazy gradient whose table has grown. Its terms keep their tensors."""
    gradient.deferred.require_can_change(gradient)
    terms = []
    for backward, weight, scale in gradient.deferred.terms:
        shapes = backward.options.layout.table_shapes.copy()
        shapes[2 * weight] = rows
        layout = backward.options.layout._replace(table_shapes=shapes)
        options = dataclasses.replace(backward.options, layout=layout)
        terms.append((dataclasses.replace(backward, options=options), weight, scale))
    grown = LazyGradient.empty([rows, gradient.shape[1]], None, gradient.dtype, gradient.device)
    grown.deferred, grown.is_new = gradient.deferred.with_terms(tuple(terms)), False
    return grown


def is_lazy(value: Any) -> bool:
    """Whether it still has its terms."""
    if type(value) is not LazyGradient:
        return False
    return value.deferred.dense is None and type(value.deferred) is DeferredSum


def wrap(like: Any, deferred: Any, strides: Any = None, dtype: Any = None) -> Tensor:
    """A tensor of the class and shape of `like`, and by default of its strides and dtype."""
    if torch.is_inference_mode_enabled() and not like.is_inference():
        with torch.inference_mode(False):  # an alias must be able to share the version counter
            return wrap(like, deferred, strides, dtype)
    wrapper = like.empty(like.shape, strides or like.stride(), dtype or like.dtype, like.device)
    wrapper.deferred, wrapper.is_new = deferred, False
    return wrapper


@torch_private.never_compiled
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(op)
    with TERMS_LOCK:
        result = NotImplemented if handler is None else handler(op, *args, **kwargs)
        if result is NotImplemented and torch.Tag.pointwise in op.tags:
            result = HANDLERS[ELEMENTWISE](op, *args, **kwargs)
    return run_on_dense(op, args, kwargs) if result is NotImplemented else result


def run_on_dense(op: Any, args: Any, kwargs: dict[str, Any], kind: type[Any] = LazyGradient) -> Any:
    def dense(value: Any, place: int | str) -> Any:
        if isinstance(value, list | tuple):
            return [dense(item, place) for item in value]
        is_replayed = is_lazy(value) and not value.deferred.can_change(value)
        if is_replayed and torch_private.only_reads(op, place):
            return value.deferred.summed(value)  # anew after each replay of its CUDA graph
        return value.make_dense(op) if type(value) is kind else value

    dense_args = [dense(value, position) for position, value in enumerate(args)]
    dense_kwargs = {name: dense(value, name) for name, value in kwargs.items()}
    if torch.Tag.inplace_view in op.tags and type(args[0]) is LazyGradient:
        # The likes of `t_` change this tensor's shape, but not its aliases'.
        args[0].data = op(dense_args[0].detach(), *dense_args[1:], **dense_kwargs)
        return args[0]
    return op(*dense_args, **dense_kwargs)
