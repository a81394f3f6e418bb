"""Checks a batch before TorchRec sends it to the shards.

It must happen here, since row-wise bucketizing renumbers the ids, bad ones too. On a GPU a fault is
only recorded, and the batch goes on to FBGEMM's kernels, which trust it. So what they read is also
made harmless, on the device.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.arguments import join_names
from dense_emb._modules.ids import check_ids
from dense_emb._ops.inputs import Inputs, check_readable
from dense_emb.torchrec._jagged import names_of_inverse_indices


def checked_lengths(
    ids: Tensor,
    offsets: Any,
    keys: list[str],
    rows: list[int],
    batch_sizes: list[int],
    counts: list[int],
) -> Tensor:
    """The bags' lengths. Whatever `offsets` holds, each key's add up to its entry in `counts`.

    Precondition: `counts` add up to the number of ids, and `batch_sizes` to the number of bags.
    """
    if any([count > 0 and size == 0 for count, size in zip(counts, batch_sizes, strict=True)]):
        raise ValueError(
            f"features has the batch sizes {batch_sizes}, but its keys' lengths add up to {counts}"
        )
    if ids.is_cpu and not torch.compiler.is_compiling():
        lengths = _lengths_if_good(ids, offsets, rows, batch_sizes, counts)
        if lengths is not None:
            return lengths
    zeros = check_ids(Inputs(ids, offsets, None), rows, batch_sizes, _float(ids), join_names(keys))
    first_bags = _send([0, *itertools.accumulate(batch_sizes)], offsets)
    starts = _send([0, *itertools.accumulate(counts)], offsets)
    excess = offsets[first_bags] - starts
    # `length_per_key` may have been given by hand. Only a difference of 0 is a row of these tables.
    names = "\n".join([f"{key!r} of (lengths - length_per_key)" for key in keys])
    more_zeros = _check_each(excess[1:], [1] * len(keys), names)

    lengths = offsets.diff()
    # A compiler would drop the checks if nothing used their zeros.
    is_good = (lengths >= 0).all() & (offsets >= 0).all() & ~excess.any()
    is_good &= zeros.sum() == more_zeros.sum()
    one_bag_each = offsets.new_zeros(offsets.shape)
    one_bag_each.index_add_(0, first_bags[:-1], starts.diff().to(offsets.dtype))
    return lengths.where(is_good, one_bag_each[:-1])


def _lengths_if_good(
    ids: Tensor, offsets: Tensor, rows: list[int], batch_sizes: list[int], counts: list[int]
) -> Tensor | None:
    """The host can read a CPU's batch, and needs the kernels only to say what is wrong with it."""
    for tensor in ids, offsets:
        is_integers = tensor.dtype in (torch.int32, torch.int64)
        if not (is_integers and tensor.is_cpu and tensor.dim() == 1 and tensor.numel()):
            return None
    check_readable(ids, offsets, True, [])
    starts = offsets[[0, *itertools.accumulate(batch_sizes)]].tolist()
    if starts != [0, *itertools.accumulate(counts)]:
        return None
    lengths, (least, largest) = offsets.diff(), map(int, ids.aminmax())
    if least < 0 or lengths.min() < 0 or offsets.min() < 0:  # a difference may have wrapped around
        return None
    for (start, end), limit in zip(itertools.pairwise(starts), rows, strict=True):
        if limit <= largest and start < end and int(ids[start:end].max()) >= limit:
            return None
    return lengths


def checked_inverse_indices(inverse: Tensor, keys: list[str], batch_sizes: list[int]) -> Tensor:
    """`[keys, batch]`. Whatever `inverse` holds, each result is one of its key's bags."""
    if inverse.numel() > 0 and 0 in batch_sizes:
        raise IndexError(
            f"feature {keys[batch_sizes.index(0)]!r} of inverse_indices names a bag, but has none"
        )
    zeros = _check_each(inverse.flatten(), batch_sizes, names_of_inverse_indices(keys))
    is_good = (inverse >= 0) & (inverse < _send(batch_sizes, inverse)[:, None])
    return inverse.where(is_good, zeros.sum().to(inverse.dtype))


def _check_each(ids: Tensor, rows: list[int], names: str) -> Tensor:
    offsets = torch.arange(len(ids) + 1, device=ids.device)
    return check_ids(Inputs(ids, offsets, None), rows, [], _float(ids), names)


def _float(like: Tensor) -> Tensor:
    return like.new_empty([0], dtype=torch.float32)


def _send(numbers: list[int], like: Tensor) -> Tensor:
    """`torch.tensor(numbers, device=like.device)`, which would wait for the device."""
    return torch.tensor(numbers, device="cpu").to(like.device, non_blocking=True)
