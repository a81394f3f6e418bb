"""A 64-bit checksum of each row's bytes, the same on every back end. See csrc/core/checksum.h.

A row is all that follows a tensor's first dimension, in row-major order whatever its strides.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dense_emb._ops import fast_path
from dense_emb._ops.operator import Kernel
from dense_emb._runtime.memory import is_in_file, read_ahead

_row_checksums = fast_path.planned_overload("row_checksums")
_changed_rows = fast_path.planned_overload("changed_rows")

_KEYS = 0x9E3779B97F4A7C15 - 2**64, 0xB7E151628AED2A6B - 2**64  # as int64
_CHUNK_BYTES = 1 << 22  # of rows copied, or read from a file, at once
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


class ChangedRows(NamedTuple):
    numbers: Tensor  # rising
    values: Tensor  # a contiguous copy
    checksums: Tensor  # of the copy, so that a write by another thread is found the next time
    added: int  # to the `digest` of all rows' checksums, modulo 2**64


def row_checksums(rows: Tensor) -> Tensor:
    """int64 `[rows]`."""
    return _check(rows, None)


def checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor, taken as one row."""
    return int(_kernel_for(tensor)(_as_bytes(tensor.view(1, tensor.numel())), None))


def digest(numbers: Tensor, words: Tensor) -> int:
    """Of an int64 word for each row. It is a sum over rows, so a change costs only its own."""
    return int(row_checksums(torch.stack([numbers, words], 1)).sum())


def changed_rows(rows: Tensor, known: Tensor) -> ChangedRows:
    """The rows whose checksums are not these. The host waits."""
    has_kernel = rows.is_cpu and _kernel_for(rows) is _row_checksums
    if has_kernel and rows.is_contiguous() and rows.numel() and not is_in_file(rows):
        numbers, values, checksums, added = _changed_rows(_as_bytes(rows), known)
        values = values.view(rows.dtype).view(-1, *rows.shape[1:])
        return ChangedRows(numbers, values, checksums, added)
    numbers = _check(rows, known).nonzero().squeeze(1)
    values = as_bits(rows).index_select(0, numbers).contiguous().view(rows.dtype)
    checksums = row_checksums(values)
    added = digest(numbers, checksums) - digest(numbers, known[numbers])
    return ChangedRows(numbers, values, checksums, added)


def as_bits(tensor: Tensor) -> Tensor:
    """A view of a dtype that torch can index, as it cannot uint16 or float8."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _kernel_for(rows: Tensor) -> Kernel:
    return _row_checksums if fast_path.can_use_fast_path(torch.float32, [rows]) else _in_torch


def _check(rows: Tensor, known: Tensor | None) -> Tensor:
    """The checksums, or with `known` whether each differs."""
    kernel, count = _kernel_for(rows), rows.shape[0]
    step = max(_CHUNK_BYTES * count // max(rows.nbytes, 1), 1)
    if count <= step or (
        kernel is _row_checksums and rows[0].is_contiguous() and not is_in_file(rows)
    ):
        read_ahead(rows)
        return kernel(_as_bytes(rows), known)
    chunks = [slice(first, first + step) for first in range(0, count, step)]
    return torch.cat([_check(rows[c], None if known is None else known[c]) for c in chunks])


def _as_bytes(rows: Tensor) -> Tensor:
    """`[rows, bytes]`: a view, if each row is contiguous."""
    if rows.dim() != 2:
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    if rows.stride(1) != 1 or rows.numel() == 0:
        rows = rows.new_empty(rows.shape).copy_(rows)
    return rows.view(torch.uint8)


def _in_torch(rows: Tensor, known: Tensor | None) -> Tensor:
    """int64 arithmetic wraps, as the kernels' unsigned arithmetic does."""
    count, pieces = len(rows), max(-(-rows.shape[1] // 16), 1)
    padded = rows.new_zeros(count, pieces * 16)
    padded[:, : rows.shape[1]] = rows
    words = padded.view(torch.int64)
    places = torch.arange(1, pieces + 1, device=rows.device)
    first, second = (words[:, half::2] ^ places * key for half, key in enumerate(_KEYS))
    terms = first * second ^ _high_product(first, second)
    checksums = terms.sum(1) if rows.shape[1] else terms.new_zeros(count)
    return checksums if known is None else checksums != known


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper 64 bits of the unsigned product."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    carry, middle = _halves(a_high * b_low + _halves(a_low * b_low)[0])
    return a_high * b_high + carry + _halves(a_low * b_high + middle)[0]


def _halves(words: Tensor) -> tuple[Tensor, Tensor]:
    return words >> 32 & 0xFFFFFFFF, words & 0xFFFFFFFF
