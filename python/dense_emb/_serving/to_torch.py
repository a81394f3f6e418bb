"""`to_torch`: the way back from `convert`."""

import sys
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from dense_emb import compat
from dense_emb._convert import become, change_class, is_ours
from dense_emb._embedding import Embedding
from dense_emb._embedding_bag import EmbeddingBag
from dense_emb._initialization import is_dtensor
from dense_emb._module import EmbeddingBags
from dense_emb._quantized.modules import Quantized
from dense_emb._serving.copying import Change, Model, changed_copy
from dense_emb._serving.torch_bags import TorchEmbeddingBags


def to_torch(model: Model, *, share: bool = False) -> Model:
    """A copy of `model` whose exported or scripted form loads without dense_emb.

    Each drop-in becomes the module that it replaces. Each `EmbeddingBags` becomes a module of
    torch's own operators, with the same `forward`, shapes and state dict. Results agree to
    rounding. Calls of dense_emb's functions, such as `embedding_bags`, are not changed.

    Args:
        share: saves memory, by having the copy hold `model`'s very parameters. Training or
            converting either then changes both.

    Returns:
        The copy. `model` stays as it is.

    Raises:
        ValueError: for a module that torch cannot express, such as a sharded or quantized one.
    """
    return changed_copy(model, _choose_change, share)


def _choose_change(name: str, module: nn.Module) -> Change | None:
    kind = parametrize.type_before_parametrizations(module)
    if kind is TorchEmbeddingBags or not is_ours(module):
        return None
    changes = _changes()
    why = _why_not(module) if kind in changes else _why_no_counterpart(kind)
    if why:
        raise ValueError(f"to_torch cannot convert {name or 'the model'}: {why}")
    return changes[kind]


def _changes() -> dict[type, Change]:
    changes: dict[type, Change] = {
        EmbeddingBags: partial(change_class, kind=TorchEmbeddingBags),
        EmbeddingBag: partial(change_class, kind=nn.EmbeddingBag),
        Embedding: partial(change_class, kind=nn.Embedding),
        compat.DenseTableBatchedEmbeddingBagsCodegen: _to_fbgemm,
    }
    # A model cannot hold a drop-in that nobody has imported, and importing TorchRec takes seconds.
    if ours := sys.modules.get("dense_emb.torchrec"):
        changes[ours.EmbeddingBagCollection] = _to_torchrec
    return changes


def _why_no_counterpart(kind: type) -> str:
    if issubclass(kind, Quantized):
        return (
            "it is quantized, and torch's quantized operators lack MEAN, MAX and padding. "
            "Convert the float model"
        )
    if kind.__module__.startswith("dense_emb."):
        return f"torch has no counterpart of {kind.__name__}"
    return f"{kind.__name__} is a subclass, which may compute something else"


def _why_not(module: Any) -> str | None:
    if any(is_dtensor(type(parameter)) for parameter in module.parameters()):
        return "its tables are sharded. Load the full state dict into a model in one process"
    if isinstance(module, EmbeddingBag | Embedding) and module.sparse:
        if module.scale_grad_by_freq or getattr(module, "mode", None) == "max":
            return "torch takes sparse=True neither with mode 'max' nor with scale_grad_by_freq"
    elif isinstance(module, compat.DenseTableBatchedEmbeddingBagsCodegen):
        if module.pooling_mode == compat.PoolingMode.NONE:
            return "FBGEMM's CPU build ignores PoolingMode.NONE"
        if module._output_dtype != module.weights.dtype:
            return "FBGEMM's CPU build ignores an output_dtype that differs from the tables'"
        if module.weights.dtype not in (torch.float32, torch.float16):
            return f"FBGEMM cannot read {module.weights.dtype} tables"
        if len(module.feature_table_map) < len(module.embedding_specs):
            return "FBGEMM needs at least as many features as tables"
    return None


def _to_fbgemm(module: Any) -> None:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    weights = module.weights
    precision = fbgemm.SparseType.from_dtype(weights.dtype)
    with torch.random.fork_rng(devices=[]):  # it draws tables of its own
        peer = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(
            module.embedding_specs,
            module.feature_table_map,
            weights_precision=precision,
            pooling_mode=fbgemm.PoolingMode(module.pooling_mode),
            use_cpu=not weights.is_cuda,
            output_dtype=precision,
        )
    peer.weights = weights
    del module._row_limits
    become(module, peer.to(weights.device))


def _to_torchrec(module: Any) -> None:
    import torchrec

    module._device = module.device  # TorchRec's does not follow the tables
    del module._reads  # or a pickle would name dense_emb
    change_class(module, torchrec.EmbeddingBagCollection)
