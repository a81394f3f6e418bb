"""`convert`: puts the drop-ins into a finished model."""

import warnings
from collections import Counter

from torch import nn

from dense_emb._core.arguments import as_flag
from dense_emb._modules.registry import CONVERT, CONVERT_UNPOOLED, LeftAlone, is_ours, kind_of
from dense_emb._transforms.copying import Model, require_module


def convert(model: Model, *, embeddings: bool = False) -> Model:
    """Turns the embedding modules in `model`, or `model` itself, into dense_emb's drop-ins.

    It converts `nn.EmbeddingBag`, FBGEMM's `DenseTableBatchedEmbeddingBagsCodegen` and TorchRec's
    `EmbeddingBagCollection`. Each stays the same object, with the same parameters and hooks, so
    optimizers and tied weights are unaffected. A subclass may compute something else, so it is left
    alone, with a warning. If a module is refused, nothing is changed. It also warns if the model
    has no module of these kinds.

    Args:
        embeddings: converts `nn.Embedding` and TorchRec's `EmbeddingCollection` too.

    Returns:
        `model`.
    """
    require_module(model)
    registries = [CONVERT, CONVERT_UNPOOLED] if as_flag(embeddings, "embeddings") else [CONVERT]
    changes, has_found = [], False
    for name, module in model.named_modules():
        kinds = kind_of(module).__mro__
        known = [(kind, found) for kind in kinds for of in registries if (found := of.get(kind))]
        has_found |= bool(known)
        if not known or is_ours(module):
            continue
        kind, handler = known[0]
        try:
            if kind is not kinds[0]:
                raise LeftAlone(
                    f"{kinds[0].__name__} is a subclass, which may compute something else. Derive "
                    "it from dense_emb's module instead"
                )
            changes.append((module, handler(module)))
        except LeftAlone as why:
            warnings.warn(f"convert left {name or 'the model'} alone: {why}", stacklevel=2)
    if not has_found:
        warnings.warn(_nothing_found(model), stacklevel=2)
    for module, change in changes:
        change(module)
    return model


def _nothing_found(model: nn.Module) -> str:
    unpooled = [m for m in model.modules() if any(map(CONVERT_UNPOOLED.get, type(m).__mro__))]
    others = [m for m in model.modules() if m in unpooled or "Embedding" in type(m).__name__]
    counts = Counter(type(module).__name__ for module in others)
    message = "convert found no module to convert"
    if counts:
        message += ". It passed over " + ", ".join(f"{n} {name}" for name, n in counts.items())
    if not all(map(is_ours, unpooled)):
        return f"{message}. To convert nn.Embedding, pass embeddings=True"
    return message
