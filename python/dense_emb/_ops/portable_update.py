"""csrc/core/update.h in plain torch, for float64 and for devices without kernels.

It draws the same random bits as the kernels. Like `portable.py`, it waits for the device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dense_emb._core.rules import Rule, TableSettings, UpdateOptions

_LOW_32 = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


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


def new_rows(rule: Rule, options: UpdateOptions, settings: TableSettings, *table: Any) -> NewRows:
    (rows, gradient), scale, counter, weight, *stored_state = table
    stored = weight.detach()  # another thread may replace its memory
    step, lr = int(counter) + 1, float(options.lr)
    step_size = lr / (1 + (step - 1) * options.lr_decay)
    if scale is not None:
        gradient = _scaled(gradient, float(scale))
    is_used = (gradient != 0).any(dim=1)
    rows, gradient = rows[is_used], gradient[is_used]

    weight = stored[rows].to(gradient.dtype)
    if options.decoupled_weight_decay:
        weight = weight * (1 - lr * options.weight_decay)
    elif options.weight_decay != 0:
        gradient = gradient + options.weight_decay * weight

    direction, state = gradient, [tensor[rows] for tensor in stored_state]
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
        weight = _round_stochastically(
            weight, dtype, _random_bits(settings, step, rows, weight.size(1))
        )
    return NewRows(counter, rows, [stored, *stored_state], [weight.to(dtype), *state])


def _mix_bits(bits: _Bits) -> _Bits:
    bits = bits & _LOW_32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _LOW_32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _LOW_32
    return bits ^ bits >> 16


def _random_bits(table: TableSettings, step: int, rows: Tensor, width: int) -> Tensor:
    """32 bits for each element of `rows`, in int64, since torch has few operators for uint32."""
    seed_key = _mix_bits(_mix_bits(table.seed >> 32) + table.seed)
    step_key = _mix_bits(seed_key ^ _mix_bits(step))
    row_keys = _mix_bits(_mix_bits(rows + table.first_row) ^ step_key)
    columns = torch.arange(width, device=rows.device) + table.first_column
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
