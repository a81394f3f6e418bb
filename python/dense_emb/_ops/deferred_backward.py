"""One lookup's backward, put off until a step. Nobody else can reach the tensors that it holds."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dense_emb._dtypes import sum_dtype
from dense_emb._ops import streams
from dense_emb._ops.call import Call
from dense_emb._ops.layout import join_output, split_output
from dense_emb._ops.paths import path_for
from dense_emb._ops.update import GradientSource

TENSOR_FIELDS = "indices", "offsets", "sample_weights", "max_indices", "output_gradient"

_OBJECT_BYTES = 2048  # about what Python and torch take for one, beside its tensors' elements


@dataclass(eq=False)
class Backward:
    """The lookup's tables share it."""

    call: Call
    indices: Tensor
    offsets: Tensor | None
    sample_weights: Tensor | None
    max_indices: Tensor | None
    output_gradient: Tensor
    # The accumulating gradients whose first term this is, and the bytes that each has when dense.
    holders: dict[weakref.ref[Any], int] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        return [t for name in TENSOR_FIELDS if (t := getattr(self, name)) is not None]

    @functools.cached_property
    def nbytes(self) -> int:
        return _OBJECT_BYTES + sum([t.untyped_storage().nbytes() for t in self.tensors()])

    def source(self, tables: Sequence[int]) -> GradientSource:
        if self.indices.is_cuda:
            streams.keep_for_current_stream(self.tensors())
        return GradientSource(
            self.call,
            self.indices,
            self.offsets,
            self.sample_weights,
            self.max_indices,
            self.output_gradient,
            tables,
        )

    def dense_gradient(self, weight: int) -> Tensor:
        path, tensors = self._path()
        return path.table_gradient(self.call, *tensors, [weight])[0]

    def summed_rows(self, tables: list[int]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """For each of these tables, the rows in use and their unrounded sums. The host waits."""
        path, tensors = self._path()
        layout, dtype = self.call.layout._replace(flat=False), sum_dtype(self.call.table_dtype)
        call = dataclasses.replace(self.call, layout=layout, table_dtype=dtype, plan=None)
        return path.sparse_table_gradient(call, *tensors, tables)

    def _path(self) -> tuple[Any, tuple[Tensor | None, ...]]:
        if self.indices.is_cuda and type(self.indices) is Tensor:
            streams.keep_for_current_stream(self.tensors())
        inputs = self.indices, self.offsets, self.sample_weights
        tensors = *inputs, self.output_gradient, self.max_indices
        return path_for(self.call, *tensors), tensors


def compact_copy(tensor: Tensor) -> Tensor:
    """A copy in which a broadcast stays one, as the gradient of a `sum` is."""
    if 0 not in tensor.stride():
        return tensor.clone()
    distinct = tuple([slice(None if stride else 1) for stride in tensor.stride()])
    return tensor[distinct].clone().expand(tensor.shape)


def scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    """In the scale's precision, since it may lie outside float32's range."""
    return values if scale is None else (values.to(scale.dtype) * scale).to(values.dtype)


def scale_source(source: GradientSource, scales: dict[int, Tensor]) -> None:
    """Multiplies a copy of the output gradient. `scales` is by the number of the weight tensor."""
    layout, dtype = source.call.layout, sum_dtype(source.call.table_dtype)
    blocks = split_output(source.output_gradient, layout.feature_widths(), layout.batch_sizes)
    blocks = [
        scaled(block.to(dtype), scales.get(0 if layout.flat else table))
        for block, table in zip(blocks, layout.feature_tables, strict=True)
    ]
    source.output_gradient = join_output(blocks, layout.batch_sizes)
    source.call = dataclasses.replace(source.call, output_dtype=dtype, plan=None)
