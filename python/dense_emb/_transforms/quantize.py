"""`quantize`: which modules it changes, and how."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from dense_emb._core.dtypes import check_float_dtype
from dense_emb._core.torch_private import registered_tensor
from dense_emb._modules.quantized import Quantized, Quantizer, why_not_quantizable
from dense_emb._modules.registry import (
    CONVERT,
    CONVERT_UNPOOLED,
    QUANTIZE,
    Change,
    is_ours,
    kind_of,
)
from dense_emb._ops.quantized_rows import FACTOR_DTYPES
from dense_emb._transforms.copying import Model, changed_copy


def quantize(
    model: Model, bits: int = 8, *, output_dtype: torch.dtype | None = None, share: bool = False
) -> Model:
    """A copy of `model` for inference, whose tables have `bits` bits an element.

    Each of dense_emb's modules, but for FBGEMM's drop-in, becomes one with the same `forward`,
    which gives no gradient. Its tables keep their keys in the state dict, as uint8 `[rows, bytes]`.
    A warning names any other table.

    A model on the meta device can be quantized, and then take a quantized state dict with
    `assign=True`.

    Args:
        bits: 8 or 4. Each row also has its own scale and bias.
        output_dtype: by default a module's own `output_dtype`, or else float32.
        share: saves memory, by having the copy hold `model`'s very parameters, but for the tables.
            Training or converting either then changes both.

    Returns:
        The copy. `model` stays as it is.

    Raises:
        ValueError: for a row that is not finite or is too large for its scale and bias, and for a
            table that is sharded or is computed from other parameters.
    """
    if type(bits) is not int or bits not in FACTOR_DTYPES:
        raise ValueError(f"bits is {bits!r}, but must be 8 or 4")
    check_float_dtype(output_dtype, "output_dtype")
    quantizer, left = Quantizer(bits, output_dtype, {}), []
    replaced: dict[nn.Module, list[str]] = {}  # the tables, of which no copy is needed
    spoken_for: set[nn.Module] = set()  # by the collection that holds them

    def choose(name: str, module: Any) -> Change | None:
        if module in spoken_for:
            return None
        if (handler := QUANTIZE.get(kind_of(module))) is None:
            if why := _why_left(module, bits):
                spoken_for.update(getattr(module, "embedding_bags", nn.ModuleDict()).modules())
                left.append(f"{name or 'the model'}, {why}")
            return None
        for key in module._table_options():
            path, _, own_name = key.rpartition(".")
            owner, full_name = module.get_submodule(path), f"{name}.{key}".removeprefix(".")
            table: Any = registered_tensor(owner, own_name)
            if why := why_not_quantizable(table):
                raise ValueError(f"table {full_name!r} cannot be quantized: {why}")
            quantizer.names.setdefault(table, full_name)
            replaced.setdefault(owner, []).append(own_name)
            spoken_for.add(owner)
        return partial(handler(module), quantizer=quantizer)

    result = changed_copy(model, choose, share, replaced)
    if left:
        warnings.warn(f"quantize left these as they were: {'; '.join(left)}", stacklevel=2)
    elif not any(isinstance(module, Quantized) for module in result.modules()):
        warnings.warn("quantize found no table to quantize", stacklevel=2)
    return result


def _why_left(module: nn.Module, bits: int) -> str | None:
    """None for a module that is no table, or is as it should be."""
    kind = kind_of(module)
    if isinstance(module, Quantized):
        return None if module.bits == bits else f"which already has {module.bits} bits"
    if "TableBatchedEmbedding" in kind.__name__:
        return "which is FBGEMM's kind of module. Load its tables into a dense_emb.EmbeddingBags"
    convertible = [base for base in kind.__mro__ if CONVERT.get(base) or CONVERT_UNPOOLED.get(base)]
    if CONVERT_UNPOOLED.get(kind) and not isinstance(module, nn.Embedding):
        return None  # a collection that calls its tables, each of which has its own turn
    if kind in convertible:
        return "which needs dense_emb.convert(model, embeddings=True) first"
    is_table = (convertible or is_ours(module)) and next(module.parameters(), None) is not None
    return f"a {kind.__name__}, which has no quantized form" if is_table else None
