"""The forward: `POOL(options, inputs, *weights)` gives the output and `max_indices`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.dtypes import round_once, sum_dtype
from dense_emb._core.layout import MAX, Layout, join_output
from dense_emb._core.options import LookupOptions
from dense_emb._ops import fast_path
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.operator import Kernel, Operator
from dense_emb._ops.portable import FeatureIds, split_by_feature, tables_of
from dense_emb._runtime import libraries


class Pool(Operator):
    def __init__(self) -> None:
        super().__init__("pool")
        self.planned_with_max = fast_path.planned_overload("pool", "planned_with_max_indices")
        # It computes what `pool` does, and differs in its backward.
        self.by_frequency = torch.ops.dense_emb.pool_scaled_by_frequency.default
        self.register(self.by_frequency, self.traced)
        torch_private.mark_waits_for_device(self.by_frequency)  # it takes float64 too
        torch.library.register_fake(torch.ops.dense_emb.check_arguments.default, lambda *_: None)

    def register_autograd(self, function: Kernel) -> None:
        def by_frequency(options: LookupOptions, *rest: Any) -> Any:
            return function(replace(options, scale_grad_by_freq=True), *rest)

        super().register_autograd(function)
        fast_path.library.impl(self.by_frequency, self.as_kernel(by_frequency), "Autograd")

    def to_schema(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Any:
        flags = options.sparse, options.report_faults, options.feature_names
        return list(weights), inputs.sample_weights, options.output_dtype, *flags

    def from_schema(self, layout: Layout, weights: list[Tensor], *rest: Any) -> Any:
        sample_weights, output_dtype, sparse, *faults = rest
        options = LookupOptions(layout, weights[0].dtype, output_dtype, sparse, True, *faults)
        return options, sample_weights, *weights

    def fast(self, options: LookupOptions, inputs: Sequence[Any], *weights: Tensor) -> Any:
        if options.uses_max:
            return self.planned_with_max(options.plan, *inputs, weights)
        return self.planned(options.plan, *inputs, weights), None

    def traced(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Any:
        if options.scale_grad_by_freq:
            return self.by_frequency(*self.schema_arguments(options, inputs, *weights))
        return super().traced(options, inputs, *weights)

    def fake(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Any:
        indices, offsets, sample_weights = inputs
        assert offsets is not None
        # One tensor on "meta" sends a call here, which must not pass for a lookup of the others.
        named = {"offsets": offsets, "per_sample_weights": sample_weights}
        named |= {f"weights[{table}]": weight for table, weight in enumerate(weights)}
        for name, tensor in named.items():
            if tensor is not None and tensor.device != indices.device:
                raise ValueError(
                    f"{name} is on device {tensor.device}, but indices is on {indices.device}; "
                    "all tensors must be on one device"
                )
        shape = options.layout.output_shape(offsets.numel() - 1, indices.numel())
        if indices.device.type != "meta":
            # An error raised while tracing loses its type, so a negative size is the kernel's.
            shape = [max(size, 0) if isinstance(size, int) else size for size in shape]
        max_indices = indices.new_empty(shape if options.uses_max else [0], dtype=torch.int32)
        return indices.new_empty(shape, dtype=options.output_dtype), max_indices

    def portable(self, options: LookupOptions, inputs: Inputs, *weights: Tensor) -> Any:
        libraries.warn_if_gpu_backend_is_missing(inputs.indices)
        held = [weight.detach() for weight in weights]  # another thread may replace their memory
        torch.ops.dense_emb.check_arguments(*inputs[:2], *options.layout, held, inputs[2])
        return pool_tables(options, inputs, tables_of(held, options.layout))


def pool_tables(options: LookupOptions, inputs: Inputs, tables: Sequence[Any]) -> Any:
    """A table need only have a `dtype`, and give the rows that it is indexed with."""
    features, sizes = split_by_feature(options, inputs), options.layout.batch_sizes
    max_indices = inputs.indices.new_empty([0], dtype=torch.int32)
    if options.uses_max:
        max_indices = join_output([_find_max(ids, tables[ids.table]) for ids in features], sizes)
    return round_once(
        _sum_bags(features, tables, options.layout), options.output_dtype
    ), max_indices


def pool_at(options: LookupOptions, inputs: Inputs, weights: list[Tensor], at: Tensor) -> Tensor:
    """Pools with `max_indices` given, and is differentiable: MAX's second derivative."""
    features = split_by_feature(options, inputs, weights, at)
    return _sum_bags(features, tables_of(weights, options.layout), options.layout)


def _sum_bags(features: list[FeatureIds], tables: Sequence[Any], layout: Layout) -> Tensor:
    pooled = []
    for ids in features:
        table = tables[ids.table]
        sums = ids.rows.new_zeros([len(ids.divisors), ids.width], dtype=sum_dtype(table.dtype))
        for positions, rows, bags in ids.chunks():
            sums.index_add_(0, bags, ids.weighted(table[rows].to(sums.dtype), positions, bags))
        pooled.append(sums / ids.divisors)
    return torch.cat(pooled) if layout.is_unpooled() else join_output(pooled, layout.batch_sizes)


def _find_max(ids: FeatureIds, table: Any) -> Tensor:
    """Sets and returns the feature's `max_indices`, which are -1 where there is none."""
    shape, none_yet = (len(ids.divisors), ids.width), torch.iinfo(torch.int32).max
    found = ids.rows.new_full(shape, none_yet, dtype=torch.int32)
    if ids.mode == MAX:
        best = ids.rows.new_full(shape, -torch.inf, dtype=table.dtype)
        for _, rows, bags in ids.chunks():
            best.scatter_reduce_(0, bags[:, None].expand(-1, ids.width), table[rows], "amax")
        for positions, rows, bags in ids.chunks():
            values = table[rows]
            ties = positions.int()[:, None].where((values == best[bags]) | values.isnan(), none_yet)
            found.scatter_reduce_(0, bags[:, None].expand(-1, ids.width), ties, "amin")
    ids.max_indices = found.where(found != none_yet, -1)
    return ids.max_indices


POOL = Pool()
