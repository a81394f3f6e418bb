"""What torch's dispatcher needs for each operator: autograd, shapes, and a portable kernel.

Each function takes the arguments of its operator's schema, with the layout as one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dense_emb._ops import portable, torch_private
from dense_emb._ops.autograd import Differentiable
from dense_emb._ops.call import Call
from dense_emb._ops.general_path import KERNELS, PORTABLE, operators_for
from dense_emb._ops.layout import MAX, Layout
from dense_emb._runtime import libraries

_library = torch.library.Library("dense_emb", "FRAGMENT")

Kernel = Callable[..., Any]


def _register(name: str, *, autograd: Kernel, fake: Kernel, fallback: Kernel) -> None:
    """For an operator and its portable twin. `fallback` serves every device without kernels."""
    for operator in getattr(KERNELS, name), getattr(PORTABLE, name):
        _library.impl(operator, _gathering_layout(autograd), "Autograd")
        _library.impl(operator, _gathering_layout(fallback), "CompositeExplicitAutograd")
        torch.library.register_fake(operator, _gathering_layout(fake))


def _gathering_layout(function: Kernel) -> Kernel:
    """The dispatcher passes every argument by position, and the layout field by field."""
    fields = len(Layout._fields)

    def kernel(indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
        return function(indices, offsets, Layout(*rest[:fields]), *rest[fields:])

    return kernel


def _pool(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    weights: list[Tensor],
    sample_weights: Tensor | None,
    output_dtype: torch.dtype,
    sparse: bool,
    report_faults: bool,
    feature_names: str,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    call = Call(
        layout,
        weights[0].dtype,
        output_dtype,
        sparse=sparse,
        report_faults=report_faults,
        feature_names=feature_names,
        **options,
    )
    return Differentiable.pool(call, indices, offsets, sample_weights, weights)


def _fake_pool(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    weights: list[Tensor],
    sample_weights: Tensor | None,
    output_dtype: torch.dtype,
    sparse: bool,
    report_faults: bool,
    feature_names: str,
) -> tuple[Tensor, Tensor]:
    # One tensor on "meta" sends a call here, which must not pass for a lookup of the others.
    named = {"offsets": offsets, "per_sample_weights": sample_weights}
    named |= {f"weights[{table}]": weight for table, weight in enumerate(weights)}
    for name, tensor in named.items():
        if tensor is not None and tensor.device != indices.device:
            raise ValueError(
                f"{name} is on device {tensor.device}, but indices is on {indices.device}; "
                "all tensors must be on one device"
            )
    shape = layout.output_shape(offsets.numel() - 1)
    if indices.device.type != "meta":
        # An error raised while tracing loses its type, so a negative size is left to the kernel.
        shape = [max(size, 0) if isinstance(size, int) else size for size in shape]
    max_indices = indices.new_empty(
        shape if MAX in layout.feature_modes else [0], dtype=torch.int32
    )
    return indices.new_empty(shape, dtype=output_dtype), max_indices


_register("pool", autograd=_pool, fake=_fake_pool, fallback=portable.pool)


# Two operators compute what `pool` does, and differ in their backward. Only Python runs them.

_POOL_ARGUMENTS = (
    "Tensor indices, Tensor offsets, SymInt[] table_shapes, int[] feature_tables, "
    "int[] feature_modes, SymInt[] feature_padding, SymInt[] batch_sizes, int[] row_shards, "
    "bool flat, bool spare_indices, Tensor[] weights, Tensor? sample_weights, "
    "ScalarType output_dtype, bool sparse, bool report_faults, str feature_names"
)


def _plain_pool(
    indices: Tensor, offsets: Tensor, layout: Layout, weights: list[Tensor], *rest: Any
) -> tuple[Tensor, Tensor]:
    return operators_for(weights[0].dtype).pool(indices, offsets, *layout, weights, *rest)


_SCALED = torch.ops.dense_emb.pool_scaled_by_frequency.default
_library.impl(_SCALED, _gathering_layout(partial(_pool, scale_grad_by_freq=True)), "Autograd")
_library.impl(_SCALED, _gathering_layout(_plain_pool), "CompositeExplicitAutograd")
torch.library.register_fake(_SCALED, _gathering_layout(_fake_pool))


def _lazy_pool(*arguments: Any) -> Tensor:
    """Only `torch.compile` records it, and it is gone once that has traced the backward."""
    *of_pool, scale_grad_by_freq, lazy, _marker = arguments
    return _pool(*of_pool, scale_grad_by_freq=scale_grad_by_freq, lazy=lazy, compiled=True)[0]


_LAZY = _library.define(
    f"lazy_pool({_POOL_ARGUMENTS}, bool scale_grad_by_freq, bool[] lazy, Tensor marker) -> Tensor"
)
_library.impl(_LAZY, _gathering_layout(_lazy_pool), "CompositeImplicitAutograd")


def _table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    call = Call(layout, dtype, output_gradient.dtype)
    return list(
        Differentiable.table_gradient(
            call, indices, offsets, sample_weights, output_gradient, max_indices, wanted
        )
    )


def _fake_table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    return [indices.new_empty(layout.weight_shape(weight), dtype=dtype) for weight in wanted]


_register(
    "table_gradient",
    autograd=_table_gradient,
    fake=_fake_table_gradient,
    fallback=portable.table_gradient,
)


def _sparse_table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> tuple[list[Tensor], list[Tensor]]:
    call = Call(layout, dtype, output_gradient.dtype, sparse=True)
    rows, values = Differentiable.sparse_table_gradient(
        call, indices, offsets, sample_weights, output_gradient, max_indices, wanted
    )
    return list(rows), list(values)


def _fake_sparse_table_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    sample_weights: Tensor | None,
    max_indices: Tensor,
    wanted: list[int],
    dtype: torch.dtype,
) -> tuple[list[Tensor], list[Tensor]]:
    rows, values = [], []
    for table in wanted:
        count = torch.library.get_ctx().new_dynamic_size()
        rows.append(indices.new_empty([count], dtype=torch.int64))
        values.append(indices.new_empty([count, layout.table_shape(table)[1]], dtype=dtype))
    return rows, values


_register(
    "sparse_table_gradient",
    autograd=_sparse_table_gradient,
    fake=_fake_sparse_table_gradient,
    fallback=portable.sparse_table_gradient,
)


def _sample_weight_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    call = Call(layout, weights[0].dtype, output_gradient.dtype)
    return Differentiable.sample_weight_gradient(
        call, indices, offsets, output_gradient, weights, dtype
    )


def _fake_sample_weight_gradient(
    indices: Tensor,
    offsets: Tensor,
    layout: Layout,
    output_gradient: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    return indices.new_empty(indices.shape, dtype=dtype)


_register(
    "sample_weight_gradient",
    autograd=_sample_weight_gradient,
    fake=_fake_sample_weight_gradient,
    fallback=portable.sample_weight_gradient,
)

torch.library.register_fake(torch.ops.dense_emb.check_arguments.default, lambda *_: None)

# The portable path waits. It serves float64, and a GPU whose back end was not built.
_lacks_kernels = libraries.gpu_backend_of_torch() and not libraries.gpu_in_use
for _operator in (
    *PORTABLE,
    _SCALED,
    *(KERNELS if _lacks_kernels else [KERNELS.sparse_table_gradient]),
):
    torch_private.mark_waits_for_device(_operator)
