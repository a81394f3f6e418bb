"""An optimizer's step, straight from the terms of the gradient. It is never traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb import _C
from dense_emb._core.dtypes import scale_dtype, sum_dtype
from dense_emb._core.rules import Rule, TableSettings, UpdateOptions
from dense_emb._ops import fast_path, portable_update
from dense_emb._ops import sources as terms

# `Writes` in csrc/torch/update_tables.cpp.
_WRITES_NOW, _WRITES_LATER, _WRITES_BY_PORTABLE_PATH = range(3)
_ABSENT = -1

_planned = fast_path.planned_overload("update_tables")


class StepTensors(NamedTuple):
    """Each list has an entry for each table."""

    weights: list[Tensor]  # 2-D, of any strides
    steps: list[Tensor]  # one int64 on the table's device, and no other table's; it grows by 1
    scales: list[Tensor | None]  # one number from 2^-250 to 2^250, for the summed gradient
    # A list for each of the rule's states, contiguous and float32 (float64 for such a table).
    state: list[list[Tensor]]

    def of(self, numbers: list[int]) -> "StepTensors":
        if len(numbers) == len(self.weights):
            return self
        columns: list[Any] = [*self[:3], *self.state]
        weights, steps, scales, *state = [[column[n] for n in numbers] for column in columns]
        return StepTensors(weights, steps, scales, state)


class UpdatePlan:
    """What stays the same from one step to the next. It holds no tensor."""

    def __init__(self, rule: Rule, settings: list[TableSettings], like: Sequence[Tensor]) -> None:
        self._rule, self._settings = rule, settings
        # A seed goes as the same 64 bits, signed.
        signed = [table._replace(seed=(table.seed + 2**63) % 2**64 - 2**63) for table in settings]
        self._calls = [
            (numbers, [setting for number in numbers for setting in signed[number]])
            for numbers in terms.by_dtype_and_device(like)
        ]

    def run(
        self, groups: list[UpdateOptions], sources: list[terms.GradientSource], tensors: StepTensors
    ) -> None:
        """Sums `sources` for each row, and applies the rule where that is not all zeros.

        Every table counts a step. A call that is refused, or runs out of memory, changes nothing.
        Precondition: grad mode is off.
        """
        kernel_calls, written, new_rows = [], [], []
        for numbers, settings in self._calls:
            own = terms.sources_for(sources, numbers, len(tensors.weights))
            weights, steps, scales, states = tensors.of(numbers)
            state = [tensor for column in states for tensor in column]
            described = (
                self._rule,
                weights,
                state,
                steps,
                settings,
                *_numbers(groups, weights, scales),
            )
            if terms.can_use_kernels(own, weights):
                kernel_calls.append((*terms.source_arguments(own, weights[0]), *described))
                written += weights + state + steps
                continue
            _planned(*terms.source_arguments([], weights[0]), *described, _WRITES_BY_PORTABLE_PATH)
            sums = terms.sum_in_torch(own, weights)
            portable_update.check_writable(weights + state + steps)
            for number, *table in zip(numbers, sums, scales, steps, weights, *states, strict=True):
                of_table = self._settings[number]
                options = groups[of_table.group]
                new_rows.append(portable_update.new_rows(self._rule, options, of_table, *table))
        _update_together(kernel_calls)
        torch.autograd.graph.increment_version(written)
        for rows in new_rows:
            rows.write()


def _numbers(groups: list[UpdateOptions], weights: list[Tensor], scales: list[Any]) -> Any:
    """The `options`, `scale_places` and `scalars` of csrc/torch/update_tables.cpp."""
    scalars: list[Tensor] = []
    places = dict.fromkeys(map(id, [None]), _ABSENT)
    for key, scale in dict(zip(map(id, scales), scales, strict=True)).items():
        if scale is not None:
            places[key] = len(scalars)
            scalars.append(scale.to(weights[0].device, scale_dtype(weights[0].device)))
    options: list[float] = []
    for group in groups:
        lr, lr_place = group.lr, _ABSENT
        if isinstance(lr, Tensor) and lr.device == weights[0].device:
            scalars.append(lr.to(sum_dtype(weights[0].dtype)))
            lr, lr_place = 0.0, len(scalars) - 1
        options += float(lr), lr_place, group.lr_decay, *group.betas, group.eps, group.weight_decay
        options += group.decoupled_weight_decay, group.stochastic_rounding
    return options, list(map(places.get, map(id, scales))) if len(places) > 1 else [], scalars


def _update_together(calls: list[tuple[Any, ...]]) -> None:
    """If one of the calls raises, none has written."""
    if len(calls) == 1:
        return _planned(*calls[0], _WRITES_NOW)
    try:
        for arguments in calls:
            _planned(*arguments, _WRITES_LATER)
        _C.finish_queued_updates(True)
    finally:
        _C.finish_queued_updates(False)
