"""What a lookup checks while the forward of a `DistributedDataParallel` runs."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dense_emb._core.torch_private import expects_sparse_gradient, running_ddp
from dense_emb._lazy import dense_warning

_expects_sparse: weakref.WeakKeyDictionary[Any, dict[Tensor, bool]] = weakref.WeakKeyDictionary()
_tables_met: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


def reduced_by_running_ddp(weights: Sequence[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling() or (ddp := running_ddp()) is None:
        return []
    if ddp not in _expects_sparse:
        _expects_sparse[ddp] = expects_sparse_gradient(ddp)
    return [weight for weight in weights if weight.requires_grad and weight in _expects_sparse[ddp]]


def warn_of_dense_tables(weights: Sequence[Tensor]) -> None:
    """Once for each wrapper, when the tables that it has met are large together."""
    if not (reduced := reduced_by_running_ddp(weights)):
        return
    met = _tables_met.setdefault(running_ddp(), {})
    before = sum(met.values())
    met.update({id(weight): weight.numel() for weight in reduced})
    if before < dense_warning.MANY_ELEMENTS <= sum(met.values()):
        dense_warning.silence()
        warnings.warn(
            "DistributedDataParallel sends the dense gradients of large tables in every step. To "
            "send only what a step uses, call dense_emb.distributed.distribute_tables(model) "
            "before DDP wraps the model",
            stacklevel=3,
        )


def check_sparse_gradients(weights: Sequence[Tensor]) -> None:
    """DDP reduces a sparse gradient only for an `nn.Embedding` or `nn.EmbeddingBag`, and on gloo.

    This raises in the forward, where DDP would fail in the backward and not say why.
    """
    for weight in reduced_by_running_ddp(weights) if torch.is_grad_enabled() else ():
        ddp = running_ddp()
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
