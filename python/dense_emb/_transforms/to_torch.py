"""`to_torch`: the way back from `convert`."""

from torch import nn

from dense_emb._modules.registry import TO_TORCH, Change, LeftAlone, is_ours, kind_of
from dense_emb._tables.rows import is_dtensor
from dense_emb._transforms.copying import Model, changed_copy


def to_torch(model: Model, *, share: bool = False) -> Model:
    """A copy of `model` whose exported or scripted form loads without dense_emb.

    Each drop-in becomes the module that it replaces. Each `EmbeddingBags` and `EmbeddingSequences`
    becomes a module of torch's own operators, with the same `forward`, shapes and state dict.
    Results agree to rounding. Calls of dense_emb's functions, such as `embedding_bags`, are not
    changed.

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
    if not is_ours(module):
        return None
    kind = kind_of(module)
    try:
        if (handler := TO_TORCH.get(kind)) is None:
            if kind.__module__.startswith("dense_emb."):
                raise LeftAlone(f"torch has no counterpart of {kind.__name__}")
            raise LeftAlone(f"{kind.__name__} is a subclass, which may compute something else")
        if any(map(is_dtensor, module.parameters())):
            raise LeftAlone(
                "its tables are sharded. Load the full state dict into a model in one process"
            )
        return handler(module)
    except LeftAlone as why:
        raise ValueError(f"to_torch cannot convert {name or 'the model'}: {why}") from None
