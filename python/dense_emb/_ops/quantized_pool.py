"""The forward over quantized rows, as tracers see it. Plain calls take `pool`'s planned overload.

Its schema suits an AOTInductor package, which passes a dtype by name and None for an empty list.
"""

from typing import Any

import torch
from torch import Tensor

from dense_emb._core.dtypes import dtype_named
from dense_emb._core.layout import Layout
from dense_emb._core.options import LookupOptions
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs, explicit_inputs
from dense_emb._ops.operator import Operator
from dense_emb._ops.pool import POOL, pool_tables
from dense_emb._ops.quantized_rows import DecodedTable
from dense_emb._runtime import libraries


class QuantizedPool(Operator):
    def __init__(self) -> None:
        super().__init__("quantized_pool", planned="")
        self.check = torch.ops.dense_emb.check_quantized_arguments.default
        torch.library.register_fake(self.check, lambda *_: None)
        fast_path.library.impl(self.overload, torch.library.fallthrough_kernel, "Autograd")

    def schema_arguments(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Any:
        indices, offsets, sample_weights = explicit_inputs(inputs, options.include_last_offset)
        layout = *options.layout[:5], options.layout.spare_indices
        rest = str(options.output_dtype), options.report_faults, options.feature_names
        return indices, offsets, *layout, list(weights), options.bits, sample_weights, *rest

    def take_layout(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        shapes, tables, modes, padding, sizes, spare_indices, *rest = arguments
        return Layout(shapes, tables, modes, padding, sizes or [], [], False, spare_indices), *rest

    def from_schema(self, layout: Layout, weights: list[Tensor], bits: int, *rest: Any) -> Any:
        sample_weights, dtype, _, names = rest
        dtypes = torch.float32, dtype_named(dtype)
        options = LookupOptions(layout, *dtypes, feature_names=names, bits=bits)
        return options, sample_weights, *weights

    def fake(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Tensor:
        return POOL.fake(options, inputs, *weights)[0]

    def portable(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Tensor:
        libraries.warn_if_gpu_backend_is_missing(inputs.indices)
        self.check(*self.schema_arguments(options, inputs, *weights)[:-3])
        stored = zip(weights, options.layout.table_shapes[1::2], strict=True)
        return pool_tables(options, inputs, [DecodedTable(*t, options.bits) for t in stored])[0]


QUANTIZED_POOL = QuantizedPool()
