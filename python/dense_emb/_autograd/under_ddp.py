"""DDP reduces a sparse gradient only for an `nn.Embedding` or `nn.EmbeddingBag`, and on gloo."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dense_emb._core.torch_private import expects_sparse_gradient, running_ddp

_expects_sparse: weakref.WeakKeyDictionary[Any, dict[Tensor, bool]] = weakref.WeakKeyDictionary()


def check_sparse_gradients(weights: Sequence[Tensor]) -> None:
    """Raises in the forward, where DDP would fail in the backward and not say why."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    if (ddp := running_ddp()) is None:
        return
    if ddp not in _expects_sparse:
        _expects_sparse[ddp] = expects_sparse_gradient(ddp)
    for weight in weights:
        if not weight.requires_grad or weight not in _expects_sparse[ddp]:
            continue
        if (backend := _backend(ddp.process_group, weight.device)) != "gloo":
            cause = f"{backend} has no sparse all-reduce for DistributedDataParallel"
        elif not _expects_sparse[ddp][weight]:
            cause = "DistributedDataParallel expects a dense gradient from this module"
        else:
            continue
        raise ValueError(
            f"sparse is True, but {cause}. Use sparse=False, and dense_emb.optim to update only "
            "the rows in use"
        )


def _backend(group: Any, device: torch.device) -> str:
    name = str(dist.get_backend(group))
    if name != dist.Backend.UNDEFINED and ":" not in name:
        return name
    by_device = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return by_device.get(device.type, name)
