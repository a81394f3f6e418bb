"""`LazyGradient`: a table's `.grad` that is not summed until something needs its elements.

`lazy_handlers.py` has the operators that leave it so. Any other makes the dense gradient, which
from then on stands behind the tensor and all its aliases.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb._ops import streams, torch_private
from dense_emb._ops.deferred_backward import Backward
from dense_emb._ops.deferred_sum import DeferredSum, mark_captured
from dense_emb._ops.torch_private import make_wrapper, refuse_data_ptr

_DETACH, _STRIDED = torch.ops.aten.detach.default, torch.strided

# Each takes its operator and that operator's arguments. NotImplemented asks for the dense gradient.
HANDLERS: dict[Any, Callable[..., Any]] = {}
ELEMENTWISE = "elementwise"  # the key of the handler for every such operator


def _on_dense(name: str) -> Callable[..., Any]:
    """For a method that reads a tensor's memory without calling an operator."""

    def method(self: "LazyGradient", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.make_dense(name), name)(*args, **kwargs)

    return method


class LazyGradient(Tensor):
    """Stands for a table's dense gradient, but holds only its lookups and output gradients."""

    __slots__ = ("deferred",)
    deferred: Any  # a DeferredSum or SparseRows, shared with its aliases

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH:  # autograd calls this for every table at every step
            return wrap(args[0], args[0].deferred)
        return _dispatch(op, args, kwargs or {})

    def make_dense(self, cause: object = "an operation") -> Tensor:
        return self.deferred.make_dense(self, cause)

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
        return self.detach().clone()

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.make_dense().__cuda_array_interface__

    __reduce_ex__ = _on_dense("__reduce_ex__")
    __array__ = _on_dense("__array__")
    __dlpack__ = _on_dense("__dlpack__")
    apply_ = _on_dense("apply_")
    const_data_ptr = _on_dense("const_data_ptr")
    data_ptr = _on_dense("data_ptr")
    is_shared = _on_dense("is_shared")
    numpy = _on_dense("numpy")
    share_memory_ = _on_dense("share_memory_")
    storage = _on_dense("storage")
    tolist = _on_dense("tolist")
    untyped_storage = _on_dense("untyped_storage")


def _give_memory(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the storage of `source`, without calling an operator."""
    if type(source) is LazyGradient and type(target) is not LazyGradient:
        source.data = source.make_dense("an assignment of .data")


torch_private.before_data_assignment(_give_memory)
torch_private.allow_in_foreach(LazyGradient)  # so that clipping brings all tables at once


def lazy_gradients(backward: Backward, weights: Sequence[int]) -> list[Tensor]:
    """The gradients of the lookup's weight tensors of these numbers."""
    layout, dtype, device = backward.call.layout, backward.call.table_dtype, backward.indices.device
    sizes = layout.weight_shape(0) if layout.flat else layout.table_shapes
    gradients = []
    for weight in weights:
        shape = sizes[2 * weight : 2 * weight + 2]
        gradient = make_wrapper(LazyGradient, shape, None, None, None, dtype, _STRIDED, device)
        refuse_data_ptr(gradient)
        gradient.deferred = DeferredSum(((backward, weight, None),))
        gradients.append(gradient)
    if capture := streams.current_capture(backward.indices):
        mark_captured([gradient.deferred for gradient in gradients], capture, backward.indices)
    return gradients


def is_lazy(value: Any) -> bool:
    """Whether it still has its terms."""
    if type(value) is not LazyGradient:
        return False
    return value.deferred.dense is None and type(value.deferred) is DeferredSum


def wrap(
    like: Tensor,
    deferred: Any,
    strides: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    kind: type[Tensor] = LazyGradient,
) -> Tensor:
    if torch.is_inference_mode_enabled() and not like.is_inference():
        with torch.inference_mode(False):  # an alias must be able to share the version counter
            return wrap(like, deferred, strides, dtype, kind)
    strides, dtype = like.stride() if strides is None else strides, dtype or like.dtype
    # By position, which is quicker. The two Nones are the storage offset and the memory format.
    wrapper = make_wrapper(kind, like.shape, strides, None, None, dtype, _STRIDED, like.device)
    refuse_data_ptr(wrapper)
    wrapper.deferred = deferred
    return wrapper


@torch_private.never_compiled
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(op)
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
