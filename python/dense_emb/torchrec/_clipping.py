"""Clipping by the norm of all ranks' shards."""

import torch
from torch import Tensor, nn

from dense_emb._transforms.copying import require_module
from dense_emb.torchrec._sharded import ShardedEmbeddingBagCollection


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """torch's function of this name, on all the parameters of a sharded model.

    Every rank calls it, between the backward and the step. Lazy gradients stay lazy. Tables with
    an optimizer in the backward have no gradient by then, and do not count.

    Args:
        model: a `DistributedModelParallel`, or a model that holds sharded collections.
        norm_type: the order of the norm: above 0, or `inf`.

    Returns:
        The norm before clipping: a 0-D float32 tensor, the same on every rank.
    """
    require_module(model)
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type is {norm_type}, but must be above 0")
    if not any(isinstance(module, ShardedEmbeddingBagCollection) for module in model.modules()):
        raise ValueError("model has no collection that dense_emb's sharder has sharded")
    parameters = [p for p in model.parameters() if p.grad is not None and p.grad.numel() > 0]
    return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type).float()
