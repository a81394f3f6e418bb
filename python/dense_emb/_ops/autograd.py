"""Derivatives.

The output, the table gradient and the sample-weight gradient are the three partial derivatives of
one form that is linear in the output gradient, the tables and the sample weights. So the backward
of each is the other two, to any order.

Each operator is an `autograd.Function`. An eager lookup applies it directly, which also works under
`torch.func`. A compiled, exported or scripted one gets here through `registration.py`.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dense_emb._dtypes import sum_dtype
from dense_emb._ops import fast_path, lazy_handlers, portable  # noqa: F401
from dense_emb._ops.call import Call, check_readable, explicit_inputs
from dense_emb._ops.deferred_backward import Backward, compact_copy
from dense_emb._ops.layout import MAX, NO_PADDING
from dense_emb._ops.lazy_gradient import lazy_gradients
from dense_emb._ops.paths import path_for
from dense_emb._ops.sole_owner import references_to, sole_references
from dense_emb._ops.torch_private import bare_apply, is_recorded, is_transformed, unwrap_if_dead
from dense_emb._ops.traced_gradient import traced_gradients

Gradients = tuple[Tensor | None, ...]


def _save_for_pool_backward(
    ctx: Any,
    call: Call,
    indices: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    weights: Sequence[Tensor],
    max_indices: Tensor | None,
) -> None:
    """Both paths must save the same tensors: checkpointing may recompute on the other one."""
    ctx.call = call
    ctx.set_materialize_grads(False)
    if max_indices is not None and call.lazy:
        ctx.max_indices = weakref.ref(max_indices)
    if sample_weights is not None and sample_weights.requires_grad:
        ctx.save_for_backward(indices, offsets, sample_weights, max_indices, *weights)
    else:  # nothing reads the tables, so they may change before the backward
        ctx.save_for_backward(indices, offsets, sample_weights, max_indices)


def _pool_backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> Gradients:
    needs = ctx.needs_input_grad
    if gradient is None:
        return (None,) * len(needs)
    if gradient.is_sparse:
        gradient = _to_dense(gradient)
    call, needs_weights = ctx.call, needs[4:]
    indices, offsets, sample_weights, max_indices, *weights = ctx.saved_tensors
    # Asked again, since a mode or `create_graph` may apply to the backward alone.
    fast = not torch.is_grad_enabled() and fast_path.can_use_fast_path(
        call.table_dtype, (indices, offsets, sample_weights, gradient, *weights)
    )
    path: Any = fast_path if fast else Differentiable
    if call.lazy or call.scale_grad_by_freq:
        check_readable(indices, offsets, call.include_last_offset, [sample_weights, gradient])
    of_sample_weights = None
    if needs[3]:
        if gradient.stride(-1) != 1 and gradient.stride(0) != 0 and any(needs_weights):
            check_readable(indices, offsets, call.include_last_offset, [gradient])
            gradient = gradient.contiguous()  # or each of the two operators would copy it
        of_sample_weights = path.sample_weight_gradient(
            call, indices, offsets, gradient, weights, sample_weights.dtype
        )
    if call.scale_grad_by_freq:
        sample_weights = _divided_by_frequency(sample_weights, indices, call.table_dtype)
    if call.gradient_padding != NO_PADDING:
        layout = call.layout._replace(feature_padding=[call.gradient_padding])
        call = dataclasses.replace(call, layout=layout, plan=None)
    inputs = indices, offsets, sample_weights
    defer = call.lazy and (lazy_gradients if fast else _how_to_defer(call, *inputs, gradient))
    if not defer:
        of_weights = _weight_gradients(path, call, *inputs, gradient, max_indices, needs_weights)
        return None, None, None, of_sample_weights, *of_weights

    at_once = [needed and not lazy for needed, lazy in zip(needs_weights, call.lazy, strict=True)]
    of_weights = list(_weight_gradients(path, call, *inputs, gradient, max_indices, at_once))
    later = [weight for weight, lazy in enumerate(call.lazy) if lazy and needs_weights[weight]]
    if later:
        # Once the backward has run, the caller may refill whatever it can reach.
        is_ours = fast and references_to(gradient) in sole_references()
        if max_indices is not None and not (fast and ctx.max_indices() is max_indices):
            max_indices = max_indices.clone()  # a saved-tensor hook may have given its own buffer
        backward = Backward(
            call,
            indices.clone(),
            None if offsets is None else offsets.clone(),
            None if sample_weights is None else sample_weights.clone(),
            max_indices,
            gradient.detach() if is_ours else compact_copy(gradient),
        )
        for weight, lazy_gradient in zip(later, defer(backward, later), strict=True):
            of_weights[weight] = lazy_gradient
    return None, None, None, of_sample_weights, *of_weights


def _divided_by_frequency(
    sample_weights: Tensor | None, indices: Tensor, table_dtype: torch.dtype
) -> Tensor:
    """Counts by sorting, which needs neither a counter for each row nor a wait for the device."""
    ids = indices.contiguous()
    in_order = ids.flatten().sort().values
    counts = torch.searchsorted(in_order, ids, right=True) - torch.searchsorted(in_order, ids)
    shares = counts.to(sum_dtype(table_dtype)).reciprocal()
    return shares if sample_weights is None else shares * sample_weights


def _how_to_defer(call: Call, *tensors: Tensor | None) -> Callable[..., list[Tensor]] | None:
    """None if the gradient needs a derivative, or a tracer or subclass has to see it made."""
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
        return None
    if all([type(tensor) in fast_path.PLAIN_TYPES for tensor in tensors]):
        return None if is_recorded() else lazy_gradients
    return traced_gradients if call.compiled else None


def _weight_gradients(
    path: Any,
    call: Call,
    indices: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    gradient: Tensor,
    max_indices: Tensor | None,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    """For each weight tensor, its dense or sparse gradient if it needs one."""
    if not any(needs):
        return [None] * len(needs)
    wanted = None if all(needs) else [weight for weight, needed in enumerate(needs) if needed]
    if call.sparse:
        rows, values = path.sparse_table_gradient(
            call, indices, offsets, sample_weights, gradient, max_indices, wanted
        )
        gradients = [
            _coalesced(rows[n], values[n], call.layout.table_shape(table))
            for n, table in enumerate(wanted or range(len(needs)))
        ]
    else:
        gradients = path.table_gradient(
            call, indices, offsets, sample_weights, gradient, max_indices, wanted
        )
    if wanted is None:
        return gradients
    in_order = iter(gradients)
    return [next(in_order) if needed else None for needed in needs]


def _coalesced(rows: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0),
        values,
        shape,
        device=values.device,
        is_coalesced=True,
        check_invariants=False,
    )


def _to_dense(gradient: Tensor) -> Tensor:
    """`to_dense` alone loses a lone value whose strides are 0, as after `sum` (seen in 2.13)."""
    gradient = gradient.coalesce()
    values = gradient.values().clone(memory_format=torch.contiguous_format)
    return torch.sparse_coo_tensor(
        gradient.indices(), values, gradient.shape, device=values.device, check_invariants=False
    ).to_dense()


class _FastPool(torch.autograd.Function):
    """`_Pool`, less what `torch.func` needs of a Function."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        output, max_indices = fast_path.pool(call, indices, offsets, sample_weights, weights)
        _save_for_pool_backward(ctx, call, indices, offsets, sample_weights, weights, max_indices)
        return output

    backward = staticmethod(_pool_backward)


_apply_fast_pool = bare_apply(_FastPool)


def fast_pool(
    call: Call,
    indices: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    weights: Sequence[Tensor],
) -> Tensor:
    """The output, with autograd. Precondition: `can_use_fast_path`."""
    if torch.is_grad_enabled():
        for tensor in (*weights, sample_weights):
            if tensor is not None and tensor.requires_grad:
                if sample_weights is not None:
                    sample_weights = unwrap_if_dead(sample_weights)
                tables = map(unwrap_if_dead, weights)
                return _apply_fast_pool(call, indices, offsets, sample_weights, *tables)
    return fast_path.pool(call, indices, offsets, sample_weights, weights)[0]


class Differentiable:
    """The functions of `general_path.py`, with autograd."""

    @staticmethod
    def pool(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        weights: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor]:
        return _Pool.run(call, indices, offsets, sample_weights, *weights)

    @staticmethod
    def table_gradient(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        output_gradient: Tensor,
        max_indices: Tensor | None,
        wanted: list[int] | None,
    ) -> Sequence[Tensor]:
        return _TableGradient.run(
            call, indices, offsets, sample_weights, output_gradient, max_indices, wanted
        )

    @staticmethod
    def sparse_table_gradient(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        output_gradient: Tensor,
        max_indices: Tensor | None,
        wanted: list[int] | None,
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = _SparseTableGradient.run(
            call, indices, offsets, sample_weights, output_gradient, max_indices, wanted
        )
        return results[: len(results) // 2], results[len(results) // 2 :]

    @staticmethod
    def sample_weight_gradient(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        output_gradient: Tensor,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        return _SampleWeightGradient.run(call, indices, offsets, dtype, output_gradient, *weights)


class _Function(torch.autograd.Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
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
        results = [cls.run(*entry) for entry in zip(*entries, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


class _Pool(_Function):
    @staticmethod
    def forward(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        path = path_for(call, indices, offsets, sample_weights, *weights)
        output, max_indices = path.pool(call, indices, offsets, sample_weights, weights)
        if max_indices is None:
            max_indices = indices.new_empty([0], dtype=torch.int32)
        return output, max_indices

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, indices, offsets, sample_weights, *weights = inputs
        max_indices = output[1] if MAX in call.layout.feature_modes else None
        _save_for_pool_backward(ctx, call, indices, offsets, sample_weights, weights, max_indices)

    backward = staticmethod(_pool_backward)


class _TableGradient(_Function):
    @staticmethod
    def forward(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        gradient: Tensor,
        max_indices: Tensor | None,
        wanted: list[int] | None,
    ) -> tuple[Tensor, ...]:
        path = path_for(call, indices, offsets, sample_weights, gradient, max_indices)
        return tuple(
            path.table_gradient(
                call, indices, offsets, sample_weights, gradient, max_indices, wanted
            )
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors, ctx.wanted = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        indices, offsets, sample_weights, gradient, max_indices = ctx.saved_tensors
        needs_sample_weights, needs_gradient = ctx.needs_input_grad[3:5]
        call, layout = ctx.call, ctx.call.layout
        by_weight = dict(zip(layout.weight_numbers(ctx.wanted), given, strict=True))
        weights = [
            by_weight[w] if w in by_weight else given[0].new_zeros(()).expand(layout.table_shape(w))
            for w in layout.weight_numbers()
        ]
        of_gradient = of_sample_weights = None
        if needs_gradient and MAX in layout.feature_modes:
            ids, all_offsets, _ = explicit_inputs(indices, offsets, None, call.include_last_offset)
            pooled = portable.pool_at(ids, all_offsets, layout, weights, None, max_indices)
            of_gradient = pooled.to(gradient.dtype)
        elif needs_gradient:
            derived = _for_second_derivative(call, gradient.dtype)
            of_gradient, _ = Differentiable.pool(derived, indices, offsets, sample_weights, weights)
        if needs_sample_weights:
            of_sample_weights = Differentiable.sample_weight_gradient(
                call, indices, offsets, gradient, weights, sample_weights.dtype
            )
        return None, None, None, of_sample_weights, of_gradient, None, None


class _SparseTableGradient(_Function):
    @staticmethod
    def forward(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        gradient: Tensor,
        max_indices: Tensor | None,
        wanted: list[int] | None,
    ) -> tuple[Tensor, ...]:
        path = path_for(call, indices, offsets, sample_weights, gradient, max_indices)
        rows, values = path.sparse_table_gradient(
            call, indices, offsets, sample_weights, gradient, max_indices, wanted
        )
        return (*rows, *values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        raise NotImplementedError("a sparse gradient has no second derivative; use sparse=False")

    @classmethod
    def vmap(cls, *_: Any) -> NoReturn:
        raise NotImplementedError("vmap cannot stack sparse gradients; use sparse=False")


class _SampleWeightGradient(_Function):
    @staticmethod
    def forward(
        call: Call,
        indices: Tensor,
        offsets: Tensor | None,
        dtype: torch.dtype,
        gradient: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        path = path_for(call, indices, offsets, gradient, *weights)
        return path.sample_weight_gradient(call, indices, offsets, gradient, weights, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, indices, offsets, _, gradient, *weights = inputs
        ctx.save_for_backward(indices, offsets, gradient, *weights)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Gradients:
        indices, offsets, gradient, *weights = ctx.saved_tensors
        needs_gradient, *needs_weights = ctx.needs_input_grad[4:]
        call = _for_second_derivative(ctx.call, gradient.dtype)
        of_gradient = None
        if needs_gradient:
            of_gradient, _ = Differentiable.pool(call, indices, offsets, given[0], weights)
        of_weights = _weight_gradients(
            Differentiable, call, indices, offsets, given[0], gradient, None, needs_weights
        )
        return None, None, None, None, of_gradient, *of_weights


def _for_second_derivative(call: Call, output_dtype: torch.dtype) -> Call:
    """Dense, and as in any backward, it neither records a fault nor raises an earlier one."""
    return Call(
        call.layout,
        call.table_dtype,
        output_dtype,
        include_last_offset=call.include_last_offset,
        report_faults=False,
    )
