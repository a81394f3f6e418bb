"""An `autograd.Function` for each operator.

The output, the table gradient and the sample-weight gradient are the three partial derivatives of
one form that is linear in the output gradient, the tables and the sample weights. So the backward
of each is the other two, to any order.

Each Function takes `(options, *inputs, *own)`, as its operator does. An eager lookup applies it
directly, which also works under `torch.func`. A compiled, exported or scripted one gets here
through the dispatcher.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from dense_emb._autograd.raw_ids import ADMIT_FIRST
from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.layout import MAX, NO_PADDING, NO_ROW
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import (
    arguments_of,
    bare_apply,
    is_recorded,
    is_transformed,
    unwrap_if_dead,
)
from dense_emb._lazy.gradient import lazy_gradients
from dense_emb._lazy.sole_owner import compact_copy, references_to, sole_references
from dense_emb._lazy.sparse_rows import sparse_tensor
from dense_emb._lazy.traced import traced_gradients
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs, check_readable
from dense_emb._ops.operator import Operator
from dense_emb._ops.pool import POOL, pool_at
from dense_emb._ops.sample_weight_gradient import SAMPLE_WEIGHT_GRADIENT
from dense_emb._ops.sources import Backward
from dense_emb._ops.table_gradient import SPARSE_TABLE_GRADIENT, TABLE_GRADIENT

Gradients = tuple[Tensor | None, ...]


def _save_for_pool_backward(ctx: Any, arguments: Any, max_indices: Tensor | None) -> None:
    """Both paths must save the same tensors: checkpointing may recompute on the other one."""
    ctx.options, indices, offsets, sample_weights = arguments[:4]
    ctx.set_materialize_grads(False)
    if max_indices is not None and ctx.options.lazy:
        ctx.max_indices = weakref.ref(max_indices)
    # Only the sample weights' gradient reads the tables. Otherwise they may change meanwhile.
    weights = arguments[4:] if sample_weights is not None and sample_weights.requires_grad else ()
    ctx.save_for_backward(indices, offsets, sample_weights, max_indices, *weights)


def _pool_backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> Gradients:
    needs = ctx.needs_input_grad
    if gradient is None:
        return (None,) * len(needs)
    if gradient.is_sparse:
        gradient = _to_dense(gradient)
    options, needs_weights = ctx.options, needs[4:]
    try:
        indices, offsets, sample_weights, max_indices, *weights = ctx.saved_tensors
    except RuntimeError as error:
        if needs[3] and NO_ROW in options.layout.feature_padding and "inplace" in str(error):
            raise RuntimeError(
                "trainable sample weights need a dynamic table as the forward read it, but it has "
                f"changed. {ADMIT_FIRST}"
            ) from error
        raise
    copies = needs[3] and gradient.stride(-1) != 1 and gradient.stride(0) and any(needs_weights)
    if options.gradient_padding != NO_PADDING:  # never with sample weights
        options = options.for_table_gradient
    defer = options.lazy and _how_to_defer(options, indices, offsets, sample_weights, gradient)
    if defer or options.scale_grad_by_freq or copies:
        check_readable(indices, offsets, options.include_last_offset, [sample_weights, gradient])
    of_sample_weights = None
    if needs[3]:
        gradient = gradient.contiguous() if copies else gradient  # or each operator would copy it
        of_sample_weights = SampleWeightGradient.run(
            options, Inputs(indices, offsets, None), gradient, sample_weights.dtype, *weights
        )
    if options.scale_grad_by_freq:
        sample_weights = _divided_by_frequency(sample_weights, indices, options.table_dtype)
    inputs = Inputs(indices, offsets, sample_weights)
    later = [w for w, lazy in enumerate(options.lazy) if lazy and needs_weights[w]] if defer else []
    at_once = list(needs_weights)
    for weight in later:
        at_once[weight] = False
    of_weights = _weight_gradients(options, inputs, gradient, max_indices, at_once)
    if later:
        # Once the backward has run, the caller may refill whatever it can reach.
        is_plain = fast_path.can_use_fast_path(options.table_dtype, (gradient, indices))
        is_ours = is_plain and references_to(gradient) in sole_references()
        if max_indices is not None and not (is_plain and ctx.max_indices() is max_indices):
            max_indices = max_indices.clone()  # a saved-tensor hook may have given its own buffer
        inputs = Inputs._make([None if tensor is None else tensor.clone() for tensor in inputs])
        gradient = gradient.detach() if is_ours else compact_copy(gradient)
        deferred = defer(Backward(options, inputs, gradient, max_indices), later)
        for weight, lazy_gradient in zip(later, deferred, strict=True):
            of_weights[weight] = lazy_gradient
    return None, None, None, of_sample_weights, *of_weights


def _divided_by_frequency(weights: Tensor | None, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """[7, 2, 7] -> [0.5, 1, 0.5]. Sorting needs neither a counter for each row nor a wait."""
    ids = indices.contiguous()
    in_order = ids.flatten().sort().values
    counts = torch.searchsorted(in_order, ids, right=True) - torch.searchsorted(in_order, ids)
    shares = counts.to(sum_dtype(dtype)).reciprocal()
    return shares if weights is None else shares * weights


def _how_to_defer(options: LookupOptions, *tensors: Tensor | None) -> Any:
    """None if the gradient needs a derivative, or a tracer or subclass has to see it made."""
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
        return None
    if fast_path.PLAIN_TYPES.issuperset(map(type, tensors)):
        return lazy_gradients if not is_recorded() and options.start_pass() else None
    return traced_gradients if options.compiled else None


def _weight_gradients(
    options: LookupOptions, inputs: Inputs, gradient: Tensor, max_indices: Any, needs: list[bool]
) -> list[Tensor | None]:
    """For each weight tensor, its dense or sparse gradient if it needs one."""
    if not any(needs):
        return [None] * len(needs)
    wanted = None if all(needs) else [weight for weight, needed in enumerate(needs) if needed]
    if options.sparse:
        parts = _sparse_rows(options, inputs, gradient, max_indices, wanted)
        shapes = map(options.layout.table_shape, wanted or range(len(needs)))
        gradients = map(_coalesced, *parts, shapes)
    else:
        gradients = iter(TableGradient.run(options, inputs, gradient, max_indices, wanted))
    return [next(gradients) if needed else None for needed in needs]


def _sparse_rows(*arguments: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    results = SparseTableGradient.run(*arguments)
    return results[: len(results) // 2], results[len(results) // 2 :]


def _coalesced(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return sparse_tensor(rows.unsqueeze(0), values, shape)


def _to_dense(gradient: Tensor) -> Tensor:
    """`to_dense` alone loses a lone value whose strides are 0, as after `sum` (seen in 2.13)."""
    gradient = gradient.coalesce()
    values = gradient.values().clone(memory_format=torch.contiguous_format)
    return sparse_tensor(gradient.indices(), values, gradient.shape).to_dense()


class _FastPool(torch.autograd.Function):
    """`Pool`, less what `torch.func` needs of a Function."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        output, max_indices = POOL.fast(arguments[0], arguments[1:4], *arguments[4:])
        _save_for_pool_backward(ctx, arguments, max_indices)
        return output

    backward = staticmethod(_pool_backward)


_apply_fast_pool = bare_apply(_FastPool)


def fast_pool(options: LookupOptions, inputs: Inputs, weights: Sequence[Tensor]) -> Tensor:
    """The output, with autograd. Precondition: `can_use_fast_path`."""
    if torch.is_grad_enabled():
        indices, offsets, scales = inputs
        for tensor in (*weights, scales):
            if tensor is not None and tensor.requires_grad:
                scales = None if scales is None else unwrap_if_dead(scales)
                tables = map(unwrap_if_dead, weights)
                return _apply_fast_pool(options, indices, offsets, scales, *tables)
    return POOL.fast(options, inputs, *weights)[0]


def _call(operator: Operator, arguments: tuple[Any, ...]) -> Any:
    return operator(arguments[0], Inputs(*arguments[1:4]), *arguments[4:])


class _Function(torch.autograd.Function):
    @classmethod
    def run(cls, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        return cls.run_flat(options, *inputs, *own)

    @classmethod
    def run_flat(cls, *arguments: Any) -> Any:
        # Forward-mode AD must reach `apply` to be refused; past it, tangents would be dropped.
        if is_transformed():
            return cls.apply(*arguments)
        if torch.is_grad_enabled() and any(
            isinstance(given, Tensor) and given.requires_grad for given in arguments
        ):
            alive = [unwrap_if_dead(a) if isinstance(a, Tensor) else a for a in arguments]
            return bare_apply(cls)(*alive)
        return cls.forward(*arguments)

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise NotImplementedError("dense_emb's lookups do not support forward-mode AD")

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
        """One call for each entry, as for torch's own embedding_bag."""
        if info.batch_size == 0:
            raise NotImplementedError("dense_emb's lookups do not support vmap over no entries")
        entries = [
            argument.unbind(dim) if isinstance(dim, int) else [argument] * info.batch_size
            for argument, dim in zip(arguments, in_dims, strict=True)
        ]
        results = [cls.run_flat(*entry) for entry in zip(*entries, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


class Pool(_Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        output, at = _call(POOL, arguments)
        return output, arguments[1].new_empty([0], dtype=torch.int32) if at is None else at

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        uses_max = MAX in inputs[0].layout.feature_modes
        _save_for_pool_backward(ctx, inputs, output[1] if uses_max else None)

    backward = staticmethod(_pool_backward)


class TableGradient(_Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_call(TABLE_GRADIENT, arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, *tensors, ctx.wanted = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        indices, offsets, sample_weights, gradient, max_indices = ctx.saved_tensors
        inputs, bags = Inputs(indices, offsets, sample_weights), Inputs(indices, offsets, None)
        needs_sample_weights, needs_gradient = ctx.needs_input_grad[3:5]
        options, layout = _for_second_derivative(ctx.options, gradient), ctx.options.layout
        by_weight = dict(zip(layout.weight_numbers(ctx.wanted), given, strict=True))
        weights = [
            by_weight[w] if w in by_weight else given[0].new_zeros(()).expand(layout.table_shape(w))
            for w in layout.weight_numbers()
        ]
        of_gradient = of_sample_weights = None
        if needs_gradient and options.uses_max:
            of_gradient = pool_at(options, bags, weights, max_indices).to(gradient.dtype)
        elif needs_gradient:
            of_gradient, _ = Pool.run(options, inputs, *weights)
        if needs_sample_weights:
            own = gradient, sample_weights.dtype, *weights
            of_sample_weights = SampleWeightGradient.run(options, bags, *own)
        return None, None, None, of_sample_weights, of_gradient, None, None


class SparseTableGradient(_Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        rows, values = _call(SPARSE_TABLE_GRADIENT, arguments)
        return *rows, *values

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        raise NotImplementedError("a sparse gradient has no second derivative; use sparse=False")

    @classmethod
    def vmap(cls, *_: Any) -> NoReturn:
        raise NotImplementedError("vmap cannot stack sparse gradients; use sparse=False")


class SampleWeightGradient(_Function):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _call(SAMPLE_WEIGHT_GRADIENT, arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, indices, offsets, _, gradient, _, *weights = inputs
        ctx.save_for_backward(indices, offsets, gradient, *weights)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        indices, offsets, gradient, *weights = ctx.saved_tensors
        needs_gradient, _, *needs_weights = ctx.needs_input_grad[4:]
        options = _for_second_derivative(ctx.options, gradient)
        inputs = Inputs(indices, offsets, given[0])
        of_gradient = Pool.run(options, inputs, *weights)[0] if needs_gradient else None
        of_weights = _weight_gradients(options, inputs, gradient, None, needs_weights)
        return None, None, None, None, of_gradient, None, *of_weights


def _for_second_derivative(options: LookupOptions, gradient: Tensor) -> LookupOptions:
    """Dense, and as in any backward, it neither records a fault nor raises an earlier one."""
    dtypes = options.table_dtype, gradient.dtype
    return LookupOptions(options.layout, *dtypes, False, options.include_last_offset, False)


def _lazy_pool(*arguments: Any) -> Tensor:
    """Only `torch.compile` records it, and it is gone once that has traced the backward."""
    *of_pool, by_frequency, lazy, _marker = arguments

    def run(options: LookupOptions, *rest: Any) -> Tensor:
        options = replace(options, scale_grad_by_freq=by_frequency, lazy=lazy, compiled=True)
        return Pool.run(options, *rest)[0]

    return POOL.as_kernel(run)(*of_pool)


POOL.register_autograd(Pool.run)
TABLE_GRADIENT.register_autograd(TableGradient.run)
SPARSE_TABLE_GRADIENT.register_autograd(_sparse_rows)
SAMPLE_WEIGHT_GRADIENT.register_autograd(SampleWeightGradient.run)

_OWN_ARGUMENTS = "bool scale_grad_by_freq, bool[] lazy, Tensor marker"
fast_path.library.define(f"lazy_pool({arguments_of(POOL.overload)}, {_OWN_ARGUMENTS}) -> Tensor")
fast_path.library.impl("lazy_pool", _lazy_pool, "CompositeImplicitAutograd")
