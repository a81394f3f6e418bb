"""The stored format of a quantized table, to and from floats. csrc/core/lookup.h has it too.

A row is its codes, low bits first, then a scale and a bias. An element is `scale * code + bias`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dense_emb._core.dtypes import sum_dtype
from dense_emb._runtime.memory import prefer_huge_pages, read_ahead

FACTOR_DTYPES = {8: torch.float32, 4: torch.float16}  # of the scale and the bias, by bits

_CHUNK_ELEMENTS = 1 << 20  # of rows held as floats at once


def code_bytes(width: int, bits: int) -> int:
    return (width * bits + 7) // 8


def row_bytes(width: int, bits: int) -> int:
    return code_bytes(width, bits) + 2 * FACTOR_DTYPES[bits].itemsize


def quantize_table(
    table: Tensor,
    bits: int,
    name: str,
    prepare: Callable[[Tensor], None] | None = None,
    row_numbers: Tensor | None = None,
) -> nn.Parameter:
    """From float `[rows, width]` to uint8 `[rows, bytes]`, on the same device.

    Args:
        name: for error messages.
        prepare: may change a copy of some rows, before they are quantized.
        row_numbers: for error messages, if these are only some of a table's rows.
    """
    rows, width = table.shape
    numbers = range(rows) if row_numbers is None else row_numbers
    empty = torch.empty([rows, row_bytes(width, bits)], dtype=torch.uint8, device=table.device)
    stored = nn.Parameter(empty, requires_grad=False)
    if table.is_meta:
        return stored
    prefer_huge_pages(stored)
    step = max(_CHUNK_ELEMENTS // width, 1)
    for first in range(0, rows, step):
        read_ahead(piece := table.detach()[first : first + step])
        values = piece.to(sum_dtype(table.dtype), copy=True, memory_format=torch.contiguous_format)
        if prepare is not None:
            prepare(values)
        factors = _choose_factors(values, bits, name, numbers[first : first + step])
        scale, bias = factors.to(values.dtype).split(1, dim=1)
        values.sub_(bias).div_(scale.where(scale > 0, 1)).round_().clamp_(0, 2**bits - 1)
        parts = [_pack(values.to(torch.uint8), bits), factors.view(torch.uint8)]
        stored[first : first + step] = torch.cat(parts, dim=1)
    return stored


def _choose_factors(values: Tensor, bits: int, name: str, numbers: range | Tensor) -> Tensor:
    """`[rows, 2]`. They are rounded outwards, so that the codes span every value of the row."""
    dtype, steps = FACTOR_DTYPES[bits], 2**bits - 1
    low, high = values.amin(1), values.amax(1)  # NaN, if the row has one
    bias = _round_toward(low, dtype, -torch.inf)
    scale = _round_toward((high - bias) / steps, dtype, torch.inf)
    fits = (scale.float() * steps + bias.float()).isfinite()
    if not fits.all():
        row = int(fits.int().argmin())
        where = f"row {int(numbers[row])} of table {name!r}"
        if not values[row].isfinite().all():
            raise ValueError(f"{where} holds NaN or infinity, so it cannot be quantized")
        raise ValueError(
            f"{where} runs from {float(low[row]):g} to {float(high[row]):g}, which the {dtype} "
            f"scale and bias of {bits} bits cannot hold"
        )
    factors = scale.new_empty(len(scale), 2)  # under autocast, `stack` refuses float16
    factors[:, 0], factors[:, 1] = scale, bias
    return factors


def _round_toward(values: Tensor, dtype: torch.dtype, limit: float) -> Tensor:
    """What overflows `dtype` becomes infinite, whichever way it is rounded."""
    nearest = values.to(dtype)
    short = (nearest < values if limit > 0 else nearest > values) & nearest.isfinite()
    return nearest.nextafter(torch.full_like(nearest, limit)).where(short, nearest)


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    codes = nn.functional.pad(codes, [0, codes.size(1) % 2])
    return codes[:, 0::2] + codes[:, 1::2] * 16


@dataclass
class DecodedTable:
    """Gives the float32 rows that it is indexed with, and decodes no others."""

    stored: Tensor
    width: int
    bits: int
    dtype = torch.float32

    def __getitem__(self, rows: Tensor, /) -> Tensor:
        stored, end = self.stored[rows], code_bytes(self.width, self.bits)
        codes = stored[:, :end]
        if self.bits == 4:
            codes = torch.stack([codes % 16, codes // 16], dim=2).flatten(1)[:, : self.width]
        # The copy aligns them.
        factors = stored[:, end:].clone(memory_format=torch.contiguous_format)
        scale, bias = factors.view(FACTOR_DTYPES[self.bits]).float().split(1, dim=1)
        return codes.float() * scale + bias
