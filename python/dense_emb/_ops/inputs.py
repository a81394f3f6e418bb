"""A batch's tensors, as every operator takes them. TorchScript compiles this file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dense_emb._core.layout import first_bags
from dense_emb._core.torch_private import bare_operator, is_traced

_check_readable = bare_operator(torch.ops.dense_emb.check_readable.default)


class Inputs(NamedTuple):
    indices: Tensor
    offsets: Tensor | None  # None: each row of 2-D `indices` is a bag
    sample_weights: Tensor | None


def explicit_inputs(inputs: Inputs, has_last_offset: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """1-D ids and every offset, as the released schemas take them.

    [[7, 8], [9, 3]], None  ->  [7, 8, 9, 3], [0, 2, 4]
    [7, 8, 9, 3], [0, 3]    ->  [7, 8, 9, 3], [0, 3, 4]
    """
    indices, offsets, sample_weights = inputs
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if offsets is None or not has_last_offset:
            check_readable(indices, offsets, False, [sample_weights])
    if offsets is None:
        if sample_weights is not None:
            sample_weights = sample_weights.flatten()
        starts = torch.arange(indices.size(0) + 1, device=indices.device) * indices.size(1)
        return indices.flatten(), starts, sample_weights
    if not has_last_offset:
        offsets = torch.cat([offsets, offsets.new_full([1], indices.size(0))])
    return indices, offsets, sample_weights


def feature_of_each_id(ids: int, offsets: Tensor, features: int, batch_sizes: list[int]) -> Tensor:
    """Two features with offsets [0, 2, 3, 3, 5] -> [0, 0, 0, 1, 1]. The host does not wait.

    The result names a feature whatever `offsets` holds, since a slice cannot fail.
    """
    if len(batch_sizes) == 0:
        batch = max((offsets.numel() - 1) // features, 1)
        starts = offsets[batch::batch][: features - 1].contiguous()
    else:
        bags = first_bags(0, features, batch_sizes)[1:-1]
        starts = torch.cat([offsets[:0]] + [offsets[bag : bag + 1] for bag in bags])
    positions = torch.arange(ids, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(starts, positions, right=True)


def check_readable(
    indices: Tensor, offsets: Tensor | None, has_last_offset: bool, others: list[Tensor | None]
) -> None:
    """The operators' checks of counts and storage, for code that copies or reads a tensor first.

    torch's own operators would crash on freed storage. No tracer records this, and a script must
    not call it.
    """
    if not is_traced() and _has_own_memory(indices):
        offsets = offsets if _has_own_memory(offsets) else None
        _check_readable(indices, offsets, has_last_offset, list(filter(_has_own_memory, others)))


def _has_own_memory(tensor: Any) -> bool:
    is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
