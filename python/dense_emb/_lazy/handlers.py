"""The operators that leave a `LazyGradient` lazy, by who calls them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dense_emb._core import torch_private
from dense_emb._core.dtypes import scale_dtype, sum_dtype
from dense_emb._lazy import dense_warning, streams
from dense_emb._lazy.deferred_sum import SourceList, new_sum, scale_sums
from dense_emb._lazy.gradient import ELEMENTWISE, HANDLERS, LazyGradient, is_lazy, wrap
from dense_emb._lazy.sparse_rows import SparseRows, sum_rows
from dense_emb._ops.gradient_norms import NORM_ORDERS, gradient_norms

Handler = Callable[..., Any]


def _handles(*names: str) -> Callable[[Handler], Handler]:
    """An operator that this torch lacks needs no handler."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(filter(None, map(torch_private.aten, names)), handler))
        return handler

    return register


# Autograd accumulates gradients, and copies one if a hook has kept it or the table is transposed.


@_handles("alias", "view")  # DTensor takes a shard as a view
def _alias(op: Any, gradient: LazyGradient, shape: list[int] | None = None) -> Any:
    is_alias = shape is None or shape == list(gradient.shape)
    return wrap(gradient, gradient.deferred) if is_alias else NotImplemented


@_handles("new_empty_strided")
def _new_empty(op: Any, like: Any, shape: list[int], strides: list[int], **options: Any) -> Any:
    same_dtype = options.get("dtype") in (None, like.dtype)
    same_kind = same_dtype and options.get("device") in (None, like.device)
    if not (is_lazy(like) and same_kind and list(like.shape) == shape):
        return NotImplemented
    return wrap(like, new_sum(like), strides)


@_handles("copy_")
def _copy_(op: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not (is_lazy(target) and _can_be_a_term(source) and _are_alike(target, source)):
        return NotImplemented
    if target.deferred is not source.deferred:
        target.deferred.zero(target)
        target.deferred.add(source.deferred, None, target)
    return target


@_handles("add.Tensor", "sub.Tensor")
def _add(op: Any, first: Any, second: Any, *, alpha: Any = 1) -> Any:
    if not _are_alike(first, second):
        return NotImplemented
    if _can_be_a_term(first) and _can_be_a_term(second):
        total = wrap(first, new_sum(first))
        _copy_(op, total, first)
        return _add_(op, total, second, alpha=alpha)
    lazy, other = (first, second) if is_lazy(first) else (second, first)
    if op is not torch.ops.aten.add.Tensor or alpha != 1 or not is_lazy(lazy):
        return NotImplemented
    dense_warning.note(lazy, op)
    if len(lazy.deferred.terms) == 1 and torch_private.running_backward() >= 0:
        lazy.deferred.terms[0][0].options.note_dense_use()
    return lazy.deferred.summed(lazy).add_(other)


@_handles("add_.Tensor", "sub_.Tensor")
def _add_(op: Any, target: Any, source: Any, *, alpha: Any = 1) -> Any:
    if not (is_lazy(source) and _are_alike(target, source)):
        return NotImplemented
    alpha = -alpha if op.__name__.startswith("sub") else alpha
    scale = None if alpha == 1 else _as_scale(alpha, source)
    if is_lazy(target) and _can_be_a_term(source) and (alpha == 1 or scale is not None):
        target.deferred.add(source.deferred, scale, target)
        return target
    if alpha != 1 or not (target.dim() == 2 or target.is_contiguous()):
        return NotImplemented
    if type(target) is LazyGradient:
        source.deferred.add_to(target.make_dense(op), source)
    else:
        dense_warning.note(source, op)
        source.deferred.add_to(target, source)
    return target


def _can_be_a_term(gradient: Any) -> bool:
    """A later replay of a CUDA graph would change what its terms hold."""
    return is_lazy(gradient) and gradient.deferred.can_change(gradient)


def _are_alike(first: Any, second: Any) -> bool:
    kinds = Tensor, LazyGradient
    return (
        type(first) in kinds
        and type(second) in kinds
        and (first.shape, first.dtype, first.device, first.layout)
        == (second.shape, second.dtype, second.device, second.layout)
    )


# `zero_grad(set_to_none=False)`, and loops that use several streams.


@_handles("zero_")
def _zero_(op: Any, gradient: LazyGradient) -> Any:
    if not is_lazy(gradient):
        return NotImplemented  # it may have views, which must see the zeros
    gradient.deferred.zero(gradient)
    return gradient


@_handles("_foreach_zero_")
def _zero_each(op: Any, gradients: list[Tensor]) -> None:
    for gradient in gradients:
        gradient.zero_()
    increment_version(gradients)  # which a foreach operator leaves to its kernel


@_handles("record_stream")
def _record_stream(op: Any, gradient: LazyGradient, stream: Any) -> Any:
    """Whatever reads the terms tells the allocator of its own stream."""
    return None if is_lazy(gradient) else NotImplemented


# Clipping and `GradScaler` multiply by a number, as do loops that average over micro-batches.


def _as_scale(number: Any, like: Tensor) -> Tensor | None:
    """A copy of `number`, or None if a lazy gradient cannot be scaled by it."""
    dtype = scale_dtype(like.device)
    if type(number) is Tensor and number.numel() == 1 and number.dim() <= like.dim():
        if number.device == like.device and not number.is_complex():
            return number.detach().reshape(()).to(dtype, copy=True)
        number = number.item() if number.is_cpu else None  # a copy would wait for the device
    if not (isinstance(number, int | float) and math.isfinite(number)):
        return None
    return torch.full((), number, dtype=dtype, device=like.device)


def _scale_(op: Any, gradients: Sequence[Any], number: Any) -> bool:
    """Multiplies or divides all of these lazy gradients, or none."""
    divides = "div" in op.__name__
    sums = [gradient.deferred for gradient in gradients]
    has_aliases = len(set(map(id, sums))) < len(sums)  # which are scaled once for each
    if has_aliases or len({gradient.device for gradient in gradients}) > 1:
        return False
    scale = _as_scale(number, gradients[0])
    if scale is None or (divides and not isinstance(number, Tensor) and number == 0):
        return False
    scale_sums(sums, scale.reciprocal_() if divides else scale)
    return True


@_handles("mul_.Tensor", "mul_.Scalar", "div_.Tensor", "div_.Scalar", "neg_")
def _scale_in_place(op: Any, gradient: Any, number: Any = -1) -> Any:
    return gradient if is_lazy(gradient) and _scale_(op, [gradient], number) else NotImplemented


@_handles("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar", "neg")
def _scale(op: Any, gradient: Any, number: Any = -1) -> Any:
    if op is torch.ops.aten.mul.Tensor and is_lazy(number):
        gradient, number = number, gradient
    promotes = isinstance(number, Tensor) and number.dim() > 0
    if not _can_be_a_term(gradient) or (promotes and number.dtype != gradient.dtype):
        return NotImplemented
    return _scale_in_place(op, _copy_(op, wrap(gradient, new_sum(gradient)), gradient), number)


@_handles(*[f"_foreach_{name}_.{kind}" for name in ("mul", "div") for kind in ("Tensor", "Scalar")])
def _scale_each(op: Any, gradients: list[Any], number: Any) -> Any:
    lazy, others = _partition(gradients)
    if not lazy or not _scale_(op, lazy, number):
        return NotImplemented
    increment_version(lazy)
    return op(others, number) if others else None


@_handles("_amp_foreach_non_finite_check_and_unscale_")
def _unscale_(op: Any, gradients: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    lazy, others = _partition(gradients)
    if not lazy or not all(map(_has_one_layout, lazy)):
        return NotImplemented
    largest = torch.stack(_norms(lazy, math.inf)).to(lazy[0].dtype)
    if not _scale_(op, lazy, inverse_scale):
        return NotImplemented
    found_inf.masked_fill_(~largest.isfinite().all(), 1)
    return op(others, found_inf, inverse_scale) if others else None


@_handles("_foreach_norm.Scalar")
def _each_norm(op: Any, gradients: list[Any], order: Any = 2, dtype: Any = None) -> Any:
    lazy, others = _partition(gradients)
    if not (lazy and all([_has_norm_kernel(gradient, order, dtype) for gradient in lazy])):
        return [torch.linalg.vector_norm(gradient, order, dtype=dtype) for gradient in gradients]
    norms = _norms(lazy, order)
    if dtype is None:  # `to` takes a microsecond, even with nothing to do
        norms = [n if g.itemsize > 2 else n.to(g.dtype) for n, g in zip(norms, lazy, strict=True)]
    if not others:
        return norms
    of_lazy, of_others = iter(norms), iter(op(others, order, dtype))
    return [next(of_lazy if is_lazy(gradient) else of_others) for gradient in gradients]


@_handles("linalg_vector_norm")
def _norm(
    op: Any, gradient: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    is_whole, dtype = _is_whole(gradient, dim) and not keepdim, options.get("dtype")
    if is_whole and is_lazy(gradient) and _has_norm_kernel(gradient, order, dtype):
        return _each_norm(op, [gradient], order, dtype)[0]

    def of_all(part: SparseRows) -> Any:
        if order <= 0:
            return NotImplemented
        used = len(part.rows)
        others = part.values[used:] * part.unused ** (1 / order)
        return op(torch.cat([part.values[:used], others]), order, dim, keepdim, **options)

    return _reduce(gradient, dim, of_all, lambda rows: op(rows, order, dim, keepdim, **options))


def _partition(gradients: list[Any]) -> tuple[list[LazyGradient], list[Tensor]]:
    lazy = list(filter(is_lazy, gradients))
    return lazy, [] if len(lazy) == len(gradients) else [g for g in gradients if not is_lazy(g)]


def _has_one_layout(gradient: LazyGradient) -> bool:
    deferred = gradient.deferred
    return gradient.dim() == 2 or not deferred.terms or deferred.flat_table_shapes() is not None


def _has_norm_kernel(gradient: LazyGradient, order: Any, dtype: Any) -> bool:
    has_dtype = dtype is None or dtype == sum_dtype(gradient.dtype)
    return order in NORM_ORDERS and has_dtype and _has_one_layout(gradient)


def _norms(gradients: list[LazyGradient], order: float) -> list[Tensor]:
    """In one pass over all their lookups. Precondition: each `_has_one_layout`."""
    sources = SourceList()
    tables: list[Tensor] = []
    scales: list[Tensor | None] = []
    starts: list[int] = []
    for gradient in gradients:
        starts.append(len(tables))
        scale = sources.add(gradient.deferred, gradient, len(tables))
        sizes: Sequence[int] = gradient.shape
        if len(sizes) == 1:
            sizes = gradient.deferred.flat_table_shapes() or [0, 1]
        for first in range(0, len(sizes), 2):
            tables.append(_shaped_like(*sizes[first : first + 2], gradient.dtype, gradient.device))
            scales.append(scale)
    norms = gradient_norms(sources.finish(), tables, order, scales)
    if len(tables) == len(gradients):
        return norms
    wide = scale_dtype(norms[0].device)  # in which their squares fit
    return [
        torch.linalg.vector_norm(torch.stack(norms[start:end]), order, dtype=wide).to(norms[start])
        for start, end in itertools.pairwise([*starts, len(tables)])
    ]


@functools.lru_cache(1024)
def _shaped_like(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table of one element's memory, for `gradient_norms`, which does not read it."""
    return torch.empty_strided((rows, width), (0, 0), dtype=dtype, device=device)


# Loops that check or log their gradients. These sum the rows in use: see `sparse_rows.py`.


def _has_rows(value: Any) -> bool:
    """Not during a capture, in which the host may not wait."""
    is_sparse = type(value) is LazyGradient and value.deferred.dense is None
    return is_sparse and not streams.current_capture(value)


def _rows(gradient: Any) -> SparseRows:
    return sum_rows(gradient.deferred, gradient) if is_lazy(gradient) else gradient.deferred


def _elementwise(op: Any, *args: Any, **options: Any) -> Any:
    tensors = [t for t in (*args, *options.values()) if isinstance(t, Tensor) and t.dim() > 0]
    if op is torch.ops.aten.clone.default or not torch_private.only_reads(op):
        return NotImplemented
    if not (tensors and all([_has_rows(t) and t.shape == tensors[0].shape for t in tensors])):
        return NotImplemented
    parts = {key: _rows(tensor) for key, tensor in {id(t): t for t in tensors}.items()}
    first, *others = parts.values()
    if not all([other.rows.equal(first.rows) for other in others]):
        return NotImplemented

    def values_of(argument: Any) -> Any:
        return parts[id(argument)].values if id(argument) in parts else argument

    values = op(*map(values_of, args), **{k: values_of(v) for k, v in options.items()})
    if not isinstance(values, Tensor):
        return NotImplemented
    return wrap(tensors[0], SparseRows(first.rows, values, first.unused), dtype=values.dtype)


HANDLERS[ELEMENTWISE] = _elementwise


@_handles("_to_copy")
def _cast(op: Any, gradient: Any, **options: Any) -> Any:
    return _elementwise(op, gradient, **options) if list(options) == ["dtype"] else NotImplemented


def _is_whole(gradient: Tensor, dim: Any) -> bool:
    dims = gradient.dim()
    return not dim or sorted([d + dims * (d < 0) for d in dim]) == list(range(dims))


def _reduce(gradient: Any, dim: Any, of_all: Handler, of_each_row: Handler) -> Any:
    dims = [dim] if isinstance(dim, int) else dim
    is_whole = _is_whole(gradient, dims)
    if not _has_rows(gradient) or not (is_whole or (gradient.dim() == 2 and dims in ([1], [-1]))):
        return NotImplemented
    part = _rows(gradient)
    return of_all(part) if is_whole else part.spread(of_each_row(part.values))


@_handles("any", "any.dim", "all", "all.dim", "max", "min", "amax", "amin")
def _extreme(op: Any, gradient: Any, *args: Any) -> Any:
    """A row that is repeated changes none of these."""
    dim = args[0] if args else None
    return _reduce(gradient, dim, lambda part: op(part.values, *args), lambda rows: op(rows, *args))


@_handles("sum", "sum.dim_IntList", "mean", "mean.dim", "count_nonzero")
def _sum(op: Any, gradient: Any, *args: Any, **options: Any) -> Any:
    def of_all(part: SparseRows) -> Tensor:
        like = op(part.values[:1], *args, **options)
        if op is torch.ops.aten.count_nonzero.default:
            return part.total(op)
        dtype = sum_dtype(like.dtype) if like.is_floating_point() else like.dtype
        total = part.total(lambda rows: rows.sum(dtype=dtype))
        return like.copy_(total / gradient.numel() if "mean" in op.__name__ else total)

    dim = args[0] if args else None
    return _reduce(gradient, dim, of_all, lambda rows: op(rows, *args, **options))


@_handles("index.Tensor")
def _index(op: Any, gradient: Any, indices: list[Any]) -> Any:
    ids, rows = indices[0], len(gradient)
    is_ids = type(ids) is Tensor and ids.dtype in (torch.int32, torch.int64)
    if not (_has_rows(gradient) and is_ids and len(indices) == 1):
        return NotImplemented
    if ((ids < -rows) | (ids >= rows)).any():
        raise IndexError(f"an index is out of bounds for dimension 0 with size {rows}")
    return _rows(gradient).select(ids.to(gradient.device, torch.int64) % max(rows, 1))


@_handles("_to_sparse", "_to_sparse.sparse_dim")
def _to_sparse(op: Any, gradient: Any, *args: Any, **options: Any) -> Any:
    if not _has_rows(gradient) or options.get("layout") not in (None, torch.sparse_coo):
        return NotImplemented
    return _rows(gradient).to_sparse(lambda rows: op(rows, *args, **options), gradient)
