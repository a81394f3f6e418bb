"""The backward for the sample weights, in the shape of the ids.

It takes `(output_gradient, dtype, *weights)`, and does not read the sample weights of `inputs`.
"""

from typing import Any

from torch import Tensor

from dense_emb._core.dtypes import round_once, sum_dtype
from dense_emb._core.layout import Layout
from dense_emb._core.options import LookupOptions
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.operator import Operator
from dense_emb._ops.portable import blocks_of, split_by_feature, tables_of


class SampleWeightGradient(Operator):
    def to_schema(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Any:
        gradient, dtype, *weights = own
        return gradient, weights, dtype

    def from_schema(self, layout: Layout, gradient: Tensor, weights: Any, dtype: Any) -> Any:
        options = LookupOptions(layout, weights[0].dtype, gradient.dtype)
        return options, None, gradient, dtype, *weights

    def fast(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Tensor:
        return self.planned(options.plan, *inputs[:2], *self.to_schema(options, inputs, *own))

    def traced(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Tensor:
        result = super().traced(options, inputs, *own)
        return result.view(inputs.indices.shape) if inputs.offsets is None else result

    def fake(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Tensor:
        return inputs.indices.new_empty(inputs.indices.shape, dtype=own[1])

    def portable(self, options: LookupOptions, inputs: Inputs, *own: Any) -> Tensor:
        gradient, dtype, *weights = own
        features = split_by_feature(options, inputs, [gradient, *weights])
        tables, wide = tables_of(weights, options.layout), sum_dtype(options.table_dtype)
        result = inputs.indices.new_zeros(inputs.indices.shape, dtype=wide)
        for ids, block in zip(features, blocks_of(gradient, options.layout), strict=True):
            for positions, rows, bags in ids.chunks():
                products = tables[ids.table][rows].to(wide) * block[bags].to(wide)
                result[positions] = products.sum(1) / ids.divisors[bags, 0]
        return round_once(result, dtype)


SAMPLE_WEIGHT_GRADIENT = SampleWeightGradient("sample_weight_gradient")
