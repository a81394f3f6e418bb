"""Whether nobody but autograd can reach the gradient that a backward is given.

Then a lazy gradient may keep it without a copy. A hook that kept it shows only in Python's count of
references, another node's input in torch's, and a view in the storage's. What these counts are when
nobody holds it depends on the versions of both, so a tiny backward finds out.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from dense_emb._core import torch_private


def references_to(gradient: Tensor) -> tuple[int, ...] | None:
    """Call it straight from `backward`, as `_Probe` does, since each call adds a reference."""
    storage = gradient.untyped_storage()
    if not _can_be_counted(gradient):
        return None
    if storage.nbytes() > 2 * gradient.nbytes:  # the rest would be kept too
        return None
    base = torch_private.base_of(gradient)
    counts: tuple[int, ...] = sys.getrefcount(gradient), sys.getrefcount(storage)
    counts += torch_private.owners_of(gradient), torch_private.tensors_sharing_memory(gradient)
    return (
        counts if base is None else (*counts, sys.getrefcount(base), torch_private.owners_of(base))
    )


def has_memory_alone(tensor: Tensor) -> bool:
    """For a tensor object that is known to be ours."""
    return _can_be_counted(tensor) and torch_private.tensors_sharing_memory(tensor) == 1


def _can_be_counted(tensor: Tensor) -> bool:
    """Not if its memory may be another's, such as NumPy's or a CUDA graph's."""
    is_replayed = tensor.is_cuda and torch_private.compiler_may_use_cuda_graphs()
    return (
        torch_private.can_count_owners and not is_replayed and tensor.untyped_storage().resizable()
    )


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, found: set[Any]) -> Tensor:
        ctx.found = found
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[None, None]:
        ctx.found.add(references_to(gradient))
        return None, None


@functools.cache
def sole_references() -> frozenset[Any]:
    """Those of a new tensor, and of a view of one.

    Not found at import, because a process that has run a backward cannot fork and run another.
    """
    found: set[Any] = set()
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros(1, 2, device="cpu", requires_grad=True)
        _Probe.apply(leaf, found).neg().sum().backward()
        _Probe.apply(leaf, found).view(2).neg().sum().backward()
    return frozenset(found - {None})


def compact_copy(tensor: Tensor) -> Tensor:
    """A copy in which a broadcast stays one, as the gradient of a `sum` is."""
    if 0 not in tensor.stride():
        return tensor.clone()
    distinct = tuple([slice(None if stride else 1) for stride in tensor.stride()])
    return tensor[distinct].clone().expand(tensor.shape)
