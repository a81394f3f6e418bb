"""What ONNX export and AOTInductor get in place of `pool`, which neither can use.

Both start by tracing a program again to remove its mutations, and the operator is replaced there.
So every module is served, and so is a program that was exported and saved earlier.
"""

from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.dtypes import dtype_named
from dense_emb._core.options import LookupOptions
from dense_emb._modules.dynamic_tables import WITHOUT_VOCABULARY
from dense_emb._ops.fast_path import has_kernels
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.pool import POOL
from dense_emb._ops.portable import tables_of
from dense_emb._ops.quantized_pool import QUANTIZED_POOL
from dense_emb._ops.torch_lookup import torch_lookup


def _for_onnx(options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Tensor:
    if options.layout.row_shards:
        raise NotImplementedError(
            "sharded tables cannot be exported to ONNX. Load the full state dict into a model in "
            "one process, and export that"
        )
    tables = tables_of(weights, options.layout)
    return torch_lookup(inputs, options.layout, tables, options.output_dtype, sparse=False)


def _for_aot_inductor(options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Tensor:
    _require_kernels(inputs.indices, options.table_dtype)
    *same, dtype, _, report_faults, names = POOL.schema_arguments(options, inputs, *weights)
    return torch.ops.dense_emb.aot_pool(*same, str(dtype), report_faults, names)


def _require_kernels(indices: Tensor, table_dtype: torch.dtype) -> None:
    if table_dtype == torch.float64 or not has_kernels(indices):
        raise NotImplementedError(
            f"there are no kernels for {table_dtype} tables on {indices.device}, and an "
            "AOTInductor package cannot take the portable path. Export dense_emb.to_torch(model) "
            "of a model with float tables"
        )


def _fake_aot_pool(indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    layout, _, _, dtype, _, _ = POOL.take_layout(rest)
    shape = layout.output_shape(offsets.numel() - 1, indices.numel())
    return indices.new_empty(shape, dtype=dtype_named(dtype))


def _rewrite(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    is_onnx = torch.onnx.is_in_onnx_export()
    if not (is_onnx or torch_private.is_aot_inductor_compiling()):
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    with mode:
        output = POOL.as_kernel(_for_onnx if is_onnx else _for_aot_inductor)(*arguments)
        # Only a backward reads `max_indices`, and neither runtime has one.
        return output, arguments[0].new_empty([0], dtype=torch.int32)


def _check_quantized(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """A package can call this operator as it is."""
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "quantized tables cannot be exported to ONNX, whose operators cannot read the scale "
            "and bias that lie in a row's bytes. Export the float model, or use AOTInductor"
        )
    if torch_private.is_aot_inductor_compiling():
        _require_kernels(arguments[0], torch.uint8)
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def _check_dynamic(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """A package can call this operator as it is."""
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "dynamic tables cannot be exported to ONNX, which has no operator that searches a hash "
            f"table. {WITHOUT_VOCABULARY}"
        )
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


torch_private.intercept_functionalization(torch.ops.dense_emb.find_rows.default, _check_dynamic)
torch_private.intercept_functionalization(QUANTIZED_POOL.overload, _check_quantized)
torch.library.register_fake(torch.ops.dense_emb.aot_pool.default, _fake_aot_pool)
for _operator in *POOL.overloads, POOL.by_frequency:
    torch_private.intercept_functionalization(_operator, _rewrite)
