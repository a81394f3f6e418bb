"""A 64-bit checksum of each row's bytes, the same on every back end. See csrc/core/checksum.h.

A row is all that follows a tensor's first dimension, in row-major order whatever its strides.
"""

import math

import torch
from torch import Tensor

from dense_emb._ops import fast_path

_planned = fast_path.planned_overload("row_checksums")

_KEYS = 0x9E3779B97F4A7C15 - 2**64, 0xB7E151628AED2A6B - 2**64  # as int64
_CHUNK_BYTES = 1 << 22  # of rows copied at once


def row_checksums(rows: Tensor) -> Tensor:
    """int64 `[rows]`."""
    return _check(rows.detach(), None)


def differing_rows(rows: Tensor, known: Tensor) -> Tensor:
    """In rising order, the rows whose checksums are not these. The host waits."""
    return _check(rows.detach(), known).nonzero().squeeze(1)


def _check(rows: Tensor, known: Tensor | None) -> Tensor:
    """The checksums, or with `known` whether each differs."""
    check = _planned if fast_path.can_use_fast_path(torch.float32, [rows]) else _in_torch
    step = max(_CHUNK_BYTES // max(math.prod(rows.shape[1:]) * rows.element_size(), 1), 1)
    if len(rows) <= step or (check is _planned and rows[0].is_contiguous()):
        return check(_as_bytes(rows), known)
    chunks = [slice(first, first + step) for first in range(0, len(rows), step)]
    return torch.cat([_check(rows[c], None if known is None else known[c]) for c in chunks])


def _as_bytes(rows: Tensor) -> Tensor:
    """`[rows, bytes]`: a view, if each row is contiguous."""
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
