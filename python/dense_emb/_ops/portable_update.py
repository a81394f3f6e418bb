"""csrc/core/update.h in plain torch, for float64 and for devices without kernels.

It draws the same random bits as the kernels. Like `portable.py`, it waits for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dense_emb._dtypes import sum_dtype
from dense_emb._ops import portable
from dense_emb._ops.call import explicit_inputs
from dense_emb._ops.rules import Rule, TableUpdate
from dense_emb._ops.sources import NO_TABLE, GradientSource

_LOW_32 = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


def sum_sources(
    sources: Sequence[GradientSource], weights: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """For each table, the rows in use and their gradients."""
    dtype = sum_dtype(weights[0].dtype)
    all_rows = [[weight.new_empty([0], dtype=torch.int64)] for weight in weights]
    all_terms = [[weight.new_empty([0, weight.size(1)], dtype=dtype)] for weight in weights]
    for source in sources:
        ids, offsets, sample_weights = explicit_inputs(
            source.indices, source.offsets, source.sample_weights, source.call.include_last_offset
        )
        wanted = [n for n, table in enumerate(source.tables) if table != NO_TABLE]
        for number in wanted:
            _check_shape(source, number, weights[source.tables[number]])
        found = portable.sparse_table_gradient(
            ids,
            offsets,
            source.call.layout,
            source.output_gradient,
            sample_weights,
            ids if source.max_indices is None else source.max_indices,  # only MAX reads them
            wanted,
            dtype,
        )
        for number, rows, terms in zip(wanted, *found, strict=True):
            if len(rows) > 0:
                all_rows[source.tables[number]].append(rows)
                all_terms[source.tables[number]].append(terms)
    return [_sum_by_row(*parts) for parts in zip(all_rows, all_terms, strict=True)]


def _check_shape(source: GradientSource, number: int, weight: Tensor) -> None:
    shape = source.call.layout.table_shape(number)
    if list(weight.shape) != shape and (weight.numel() > 0 or shape[0] > 0):
        raise ValueError(
            f"weights[{source.tables[number]}] has shape {list(weight.shape)}, but its gradient "
            f"has {shape}"
        )


def _sum_by_row(rows: list[Tensor], terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    used = torch.cat(rows).unique()
    sums = terms[0].new_zeros([len(used), terms[0].size(1)])
    for some_rows, some_terms in zip(rows[1:], terms[1:], strict=True):
        sums.index_add_(0, torch.searchsorted(used, some_rows), some_terms)
    return used, sums


def norm(gradient: Tensor, order: float, scale: Tensor | None) -> Tensor:
    """The gradient is brought near 1 first, and Python's floats take its norm back."""
    value, factors = 0.0, (1.0, 1.0)
    if gradient.numel() > 0:
        _, exponent = math.frexp(float(gradient.abs().max()))
        factors = 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)
        sizes = gradient.abs() / factors[0] / factors[1]
        value = float(sizes.max() if order == math.inf else sizes.pow(order).sum() ** (1 / order))
    value = value * factors[0] * (1 if scale is None else abs(float(scale))) * factors[1]
    return torch.tensor(value, dtype=gradient.dtype, device="cpu").to(gradient.device)


def _scaled(gradient: Tensor, scale: float) -> Tensor:
    limits = torch.finfo(torch.float32)
    if gradient.dtype == torch.float64 or limits.tiny <= abs(scale) <= limits.max:
        return gradient * scale
    prescale = 2.0**126 if abs(scale) > 1 else 2.0**-126
    return gradient * prescale * (scale / prescale)


class NewRows(NamedTuple):
    """A table's step, worked out but not yet written."""

    step: Tensor
    rows: Tensor
    targets: list[Tensor]  # the weight and its state
    values: list[Tensor]

    def write(self) -> None:
        self.step.add_(1)
        for target, values in zip(self.targets, self.values, strict=True):
            target.index_put_((self.rows,), values)


def check_writable(targets: Sequence[Tensor]) -> None:
    """Asking for an address also gives a copy-on-write tensor its own memory."""
    addresses = [address for t in targets if t.numel() > 0 and (address := t.data_ptr())]
    if len(set(addresses)) < len(addresses):
        raise ValueError(
            "two tables, or their states, share their memory; give the optimizer one of them"
        )


def new_rows(rule: Rule, table: TableUpdate, rows: Tensor, gradient: Tensor) -> NewRows:
    options = table.options
    stored = table.weight.detach()  # another thread may replace its memory
    step, lr = int(table.step) + 1, float(options.lr)
    step_size = lr / (1 + (step - 1) * options.lr_decay)
    if table.gradient_scale is not None:
        gradient = _scaled(gradient, float(table.gradient_scale))
    is_used = (gradient != 0).any(dim=1)
    rows, gradient = rows[is_used], gradient[is_used]

    weight = stored[rows].to(gradient.dtype)
    if options.decoupled_weight_decay:
        weight = weight * (1 - lr * options.weight_decay)
    elif options.weight_decay != 0:
        gradient = gradient + options.weight_decay * weight

    direction, state = gradient, [tensor[rows] for tensor in table.state]
    if rule == Rule.ADAGRAD:
        state[0] += gradient * gradient
        direction = gradient / (state[0].sqrt() + options.eps)
    elif rule == Rule.ROWWISE_ADAGRAD:
        state[0] += (gradient * gradient).mean(dim=1)
        direction = gradient / (state[0].sqrt() + options.eps)[:, None]
    elif rule == Rule.SPARSE_ADAM:
        beta1, beta2 = options.betas
        mean, square = state
        mean += (gradient - mean) * (1 - beta1)
        square += (gradient * gradient - square) * (1 - beta2)
        direction = mean / (square.sqrt() + options.eps)
        step_size *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
    weight = weight - step_size * direction

    dtype = stored.dtype
    if options.stochastic_rounding and dtype.itemsize == 2:
        weight = _round_stochastically(weight, dtype, _random_bits(table, step, rows))
    return NewRows(table.step, rows, [stored, *table.state], [weight.to(dtype), *state])


def _mix_bits(bits: _Bits) -> _Bits:
    bits = bits & _LOW_32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _LOW_32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _LOW_32
    return bits ^ bits >> 16


def _random_bits(table: TableUpdate, step: int, rows: Tensor) -> Tensor:
    """32 bits for each element of `rows`, in int64, since torch has few operators for uint32."""
    seed_key = _mix_bits(_mix_bits(table.seed >> 32) + table.seed)
    step_key = _mix_bits(seed_key ^ _mix_bits(step))
    row_keys = _mix_bits(_mix_bits(rows + table.first_row) ^ step_key)
    columns = torch.arange(table.weight.size(1), device=rows.device) + table.first_column
    return _mix_bits(row_keys[:, None] + columns * 0x9E3779B9)


def _round_stochastically(values: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    magnitudes = values.abs()
    dropped_bits = 13 if dtype == torch.float16 else 16
    shift = torch.zeros_like(values)
    if dtype == torch.float16:  # subnormals have the spacing of the numbers just above them
        shift = shift.masked_fill(magnitudes < 2**-14, 2**-14)
    bits = (magnitudes + shift).view(torch.int32) + (random >> 32 - dropped_bits).int()
    rounded = (bits & -(1 << dropped_bits)).view(torch.float32) - shift
    return rounded.copysign(values).where(values.isfinite(), values)
