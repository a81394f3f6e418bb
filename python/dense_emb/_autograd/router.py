"""The router: every module and drop-in calls `lookup`, which chooses the route to the kernels."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting

from dense_emb._autograd import functions
from dense_emb._autograd.distribution import distribution_of
from dense_emb._autograd.tied_tables import merge_tied_tables
from dense_emb._autograd.under_ddp import check_sparse_gradients, warn_of_dense_tables
from dense_emb._core.arguments import as_flag, require_tensor
from dense_emb._core.dtypes import KERNEL_DTYPES, sum_dtype
from dense_emb._core.layout import Layout
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import is_exporting
from dense_emb._lazy.marks import Transient, which_are_lazy
from dense_emb._lazy.traced import MARKER
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs, check_readable, explicit_inputs
from dense_emb._ops.pool import POOL
from dense_emb._ops.quantized_pool import QUANTIZED_POOL

_PLAN = "_dense_emb_plan"


def lookup(
    inputs: Inputs,
    layout: Layout,
    weights: list[Tensor],
    output_dtype: torch.dtype | None = None,
    sparse: bool = False,
    include_last_offset: bool = True,
    report_faults: bool = True,
    feature_names: str = "",
    scale_grad_by_freq: bool = False,
    gradient_padding: int = -1,
    bits: int = 0,
    module: Any = None,
) -> Tensor:
    """Pools a batch. Pass the options by name; TorchScript, which compiles this, cannot demand it.

    Args:
        output_dtype: by default the tables' dtype.
        sparse: gives the tables sparse COO gradients.
        include_last_offset: False if `offsets` lacks its closing entry. It may then be None.
        report_faults: False if the ids are already checked. On a GPU the call then neither records
            a bad id nor raises an earlier one.
        feature_names: for error messages, from `join_names`.
        scale_grad_by_freq: divides each row's gradient by how often its id occurs. For one table.
        gradient_padding: an id that is read, but gets no gradient. For one feature, in eager mode.
        bits: 8 or 4 for quantized tables, whose `layout` has the widths that they decode to.
        module: keeps the plan for the next call. By default the first table does.
    """
    table_dtype = torch.float32 if bits else weights[0].dtype
    if output_dtype is None:
        output_dtype = table_dtype
    indices, offsets, sample_weights = inputs
    if is_scripting():
        # The drop-ins only, which have one weight tensor. A script names each operator it calls.
        ids, ends, scales = explicit_inputs(inputs, include_last_offset)
        if scales is not None and table_dtype != torch.float64 and scales.dtype == torch.float64:
            scales = scales.float()
        rest = weights, scales, output_dtype, sparse, report_faults, feature_names
        if scale_grad_by_freq:
            return torch.ops.dense_emb.pool_scaled_by_frequency(ids, ends, *layout, *rest)[0]
        if table_dtype == torch.float64:
            return torch.ops.dense_emb.portable_pool(ids, ends, *layout, *rest)[0]
        return torch.ops.dense_emb.pool(ids, ends, *layout, *rest)[0]
    else:
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            require_tensor(indices, "indices")
            if include_last_offset or offsets is not None:
                require_tensor(offsets, "offsets")
        sparse = sparse is not False and as_flag(sparse, "sparse")
        if sparse:
            check_sparse_gradients(weights)
        if len(weights) > 1 and not bits:
            layout, weights = merge_tied_tables(layout, weights)
        if sample_weights is not None:
            inputs = _with_narrow_sample_weights(inputs, table_dtype, bits)
        dtype = output_dtype
        if dtype not in KERNEL_DTYPES:
            dtype = _pooled_dtype(output_dtype, table_dtype)
        may_defer = not sparse and torch.is_grad_enabled() and not is_exporting()
        fields: Any = (
            *(layout, table_dtype, dtype, sparse, include_last_offset, report_faults),
            *(feature_names, bool(scale_grad_by_freq), gradient_padding, bits),
            which_are_lazy(weights) if may_defer else None,
        )
        if may_defer:
            warn_of_dense_tables(weights)
        if fast_path.can_use_fast_path(table_dtype, (*inputs, *weights)):
            options = _kept_options(weights[0] if module is None else module, fields)
            output = functions.fast_pool(options, inputs, weights)
        else:
            output = _watched_pool(LookupOptions(*fields), inputs, weights)
        return output if dtype == output_dtype else output.to(output_dtype)


class _Plan(Transient):
    """The options of the last call, whose native form is made once. It holds no tensor."""

    def __init__(self, fields: tuple[Any, ...]) -> None:
        layout = Layout._make(map(copy.copy, fields[0]))  # its lists may change
        self.fields: Any = layout, *fields[1:]
        self.options = LookupOptions(*self.fields)


def _kept_options(holder: Any, fields: tuple[Any, ...]) -> LookupOptions:
    """All that an option or a table's shape, dtype or mark can change is in `fields`."""
    plan = vars(holder).get(_PLAN)
    if type(plan) is not _Plan or plan.fields != fields:
        plan = _Plan(fields)
        if isinstance(holder, (nn.Module, nn.Parameter)):
            vars(holder)[_PLAN] = plan
    return plan.options


def _watched_pool(options: LookupOptions, inputs: Inputs, weights: list[Tensor]) -> Tensor:
    """Through the released schemas: for a tracer, a mode or a subclass, or without kernels."""
    for weight in weights:
        if type(weight).__name__ == "DTensor" and (distribution := distribution_of(weight)):
            return distribution.lookup(options, inputs, weights)
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and torch.jit.is_tracing():
        raise NotImplementedError(
            f"torch.jit.trace cannot record {'a quantized' if options.bits else 'this'} lookup; "
            "use torch.export, or for ONNX, dynamo=True"
        )
    if options.bits:
        return QUANTIZED_POOL.traced(options, inputs, *weights)
    if not is_compiling:
        return functions.Pool.run(options, inputs, *weights)[0]
    # The graph holds the operator with its autograd.
    indices, offsets, sample_weights = inputs
    trained = sample_weights is not None and sample_weights.requires_grad
    if trained and sample_weights.shape != indices.shape:  # type: ignore[union-attr]
        # Lets the kernel raise its error, before tracing the backward raises a worse one.
        inputs = Inputs(indices, offsets, sample_weights.detach())  # type: ignore[union-attr]
    if options.lazy is None:
        return POOL.traced(options, inputs, *weights)[0]
    own = options.scale_grad_by_freq, options.lazy, MARKER
    return torch.ops.dense_emb.lazy_pool(*POOL.schema_arguments(options, inputs, *weights), *own)


# The kernels need no type wider than that of their sums.


def _with_narrow_sample_weights(inputs: Inputs, table_dtype: torch.dtype, bits: int) -> Inputs:
    weights: Any = inputs.sample_weights
    require_tensor(weights, "per_sample_weights")
    if weights.dtype not in KERNEL_DTYPES and weights.is_floating_point():
        check_readable(inputs.indices, None, False, [weights])
        weights = weights.to(sum_dtype(table_dtype))
    return Inputs(inputs.indices, inputs.offsets, weights.detach() if bits else weights)


def _pooled_dtype(output_dtype: torch.dtype, table_dtype: torch.dtype) -> torch.dtype:
    if output_dtype == torch.float64:
        return sum_dtype(table_dtype)
    if output_dtype == table_dtype:
        return output_dtype  # the operator refuses such tables
    raise TypeError(
        f"output_dtype is {output_dtype}, but must be torch.float32, float16, bfloat16 or "
        f"float64; the tables are {table_dtype}"
    )
