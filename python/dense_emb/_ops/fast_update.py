"""Calls the operators for a step and for norms. `tables` share one dtype and one device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dense_emb import _C
from dense_emb._dtypes import scale_dtype, sum_dtype
from dense_emb._ops.call import check_readable, explicit_inputs
from dense_emb._ops.fast_path import attach_plan, find_operator
from dense_emb._ops.rules import Rule, TableUpdate, UpdateOptions
from dense_emb._ops.sources import GradientSource

# `Writes` in csrc/torch/operators.h.
WRITES_NOW, WRITES_LATER, WRITES_BY_PORTABLE_PATH = range(3)

_ABSENT = -1

update_tables = find_operator("update_tables")
gradient_norms = find_operator("gradient_norms")


def update_together(calls: Sequence[tuple[Any, ...]]) -> None:
    """Calls `update_tables` with each of `calls`. If one of them raises, none has written."""
    if len(calls) == 1:
        return update_tables(*calls[0], WRITES_NOW)
    try:
        for arguments in calls:
            update_tables(*arguments, WRITES_LATER)
        _C.finish_queued_updates(True)
    finally:
        _C.finish_queued_updates(False)


def source_arguments(sources: Sequence[GradientSource], weight: Tensor) -> tuple[Any, ...]:
    """The first arguments of both operators: `GradientSources` in csrc/torch/operators.h."""
    plans = [(source.call.plan or attach_plan(source.call)).handle for source in sources]
    if len(sources) == 1:
        only = sources[0]
        return (
            plans,
            only.indices,
            only.offsets,
            only.sample_weights,
            only.call.include_last_offset,
            only.max_indices,
            [only.output_gradient],
            only.tables,
        )
    if not sources:
        no_bags = torch.empty((0, 0), dtype=torch.int64, device=weight.device)
        return [], no_bags, None, None, True, None, [], []
    for source in sources:
        others = [source.sample_weights, source.max_indices, source.output_gradient]
        check_readable(source.indices, source.offsets, source.call.include_last_offset, others)
    gradients = [source.output_gradient for source in sources]
    if len({gradient.dtype for gradient in gradients}) > 1:
        gradients = [gradient.float() for gradient in gradients]
    indices, offsets = _join_bags(sources)
    sample_weights = _join_sample_weights(sources)
    if sample_weights is not None and offsets is None:
        sample_weights = sample_weights.view(indices.shape)
    tables = [table for source in sources for table in source.tables]
    max_indices = _join_max_indices(sources)
    return plans, indices, offsets, sample_weights, True, max_indices, gradients, tables


def _join_bags(sources: Sequence[GradientSource]) -> tuple[Tensor, Tensor | None]:
    bag_shape = sources[0].indices.shape[1:]
    if all(
        source.offsets is None
        and source.indices.shape[1:] == bag_shape
        and not source.call.layout.spare_indices
        for source in sources
    ):
        return torch.cat([source.indices for source in sources]), None
    all_ids, all_offsets, ids_before = [], [], 0
    for number, source in enumerate(sources, 1):
        ids, offsets, _ = explicit_inputs(
            source.indices, source.offsets, None, source.call.include_last_offset
        )
        if not source.call.layout.spare_indices and number < len(sources):
            offsets = offsets[:-1]  # the next source's first entry closes this one's last bag
        all_ids.append(ids)
        all_offsets.append(offsets + ids_before if ids_before else offsets)
        ids_before += ids.numel()
    return torch.cat(all_ids), torch.cat(all_offsets)


def _join_sample_weights(sources: Sequence[GradientSource]) -> Tensor | None:
    if all(source.sample_weights is None for source in sources):
        return None
    return torch.cat(
        [
            source.indices.new_ones(source.indices.numel(), dtype=torch.float32)
            if source.sample_weights is None
            else source.sample_weights.flatten()
            for source in sources
        ]
    )


def _join_max_indices(sources: Sequence[GradientSource]) -> Tensor | None:
    """A -1 moves with the rest, and so still lies before every id of its source."""
    if not any(source.call.plan and source.call.plan.uses_max for source in sources):
        return None
    parts, ids_before = [], 0
    for source in sources:
        if source.call.plan and source.call.plan.uses_max and source.max_indices is not None:
            parts.append(source.max_indices.flatten() + ids_before)
        else:
            size = source.output_gradient.numel()
            parts.append(source.indices.new_full([size], -1, dtype=torch.int32))
        ids_before += source.indices.numel()
    return torch.cat(parts)


def table_arguments(
    rule: Rule, tables: Sequence[TableUpdate]
) -> tuple[tuple[Any, ...], list[Tensor]]:
    """`TableUpdates` in csrc/torch/operators.h, and the tensors that the step writes."""
    device = tables[0].weight.device
    lr_type, scale_type = sum_dtype(tables[0].weight.dtype), scale_dtype(device)
    state: list[Tensor] = []
    options: list[float] = []
    settings: list[int] = []
    scalars: list[Tensor] = []
    places: dict[tuple[int, torch.dtype], int] = {}

    def place_of(scalar: Tensor, dtype: torch.dtype) -> int:
        key = id(scalar), dtype
        if key not in places:
            places[key] = len(scalars)
            scalars.append(scalar.to(device, dtype))
        return places[key]

    shared: UpdateOptions | None = None
    group = lr_place = _ABSENT
    for table in tables:
        if table.options is not shared:
            shared, group = table.options, group + 1
            lr, lr_place = shared.lr, _ABSENT
            if isinstance(lr, Tensor) and lr.device == device:
                lr_place, lr = place_of(lr, lr_type), 0.0
            options += (
                float(lr),
                shared.lr_decay,
                *shared.betas,
                shared.eps,
                shared.weight_decay,
                shared.decoupled_weight_decay,
                shared.stochastic_rounding,
            )
        state += table.state
        scale = table.gradient_scale
        settings += (
            group,
            table.seed
            if table.seed < 1 << 63
            else table.seed - (1 << 64),  # the same 64 bits, signed
            table.first_row,
            table.first_column,
            lr_place,
            _ABSENT if scale is None else place_of(scale, scale_type),
        )
    weights, steps = [table.weight for table in tables], [table.step for table in tables]
    return (int(rule), weights, state, steps, options, settings, scalars), weights + state + steps
