"""`quantize`: which modules it changes, and how."""

import dataclasses
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dense_emb._convert import change_class, is_ours
from dense_emb._dtypes import FLOAT_DTYPES
from dense_emb._embedding import Embedding
from dense_emb._embedding_bag import EmbeddingBag, shrink_rows
from dense_emb._initialization import is_dtensor
from dense_emb._module import EmbeddingBags, _check_dtype
from dense_emb._ops.torch_private import registered_tensor, replace_tensor
from dense_emb._quantized import modules
from dense_emb._quantized.rows import FACTOR_DTYPES, quantize_table
from dense_emb._serving.copying import Change, Model, changed_copy


def quantize(
    model: Model, bits: int = 8, *, output_dtype: torch.dtype | None = None, share: bool = False
) -> Model:
    """A copy of `model` for inference, whose tables have `bits` bits an element.

    Each of dense_emb's `EmbeddingBags`, `EmbeddingBag`, `Embedding` and `EmbeddingBagCollection`
    becomes a module with the same `forward`, which gives no gradient. Its tables keep their keys in
    the state dict, as uint8 `[rows, bytes]`. A warning names any other table.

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
    _check_dtype(output_dtype, "output_dtype")
    quantizer = _Quantizer(bits, output_dtype)
    result = changed_copy(model, quantizer.choose, share, quantizer.replaced)
    if quantizer.left:
        warnings.warn(
            f"quantize left these as they were: {'; '.join(quantizer.left)}", stacklevel=2
        )
    elif not any(isinstance(module, modules.Quantized) for module in result.modules()):
        warnings.warn("quantize found no table to quantize", stacklevel=2)
    return result


class _Quantizer:
    def __init__(self, bits: int, output_dtype: torch.dtype | None) -> None:
        self.left: list[str] = []
        self.replaced: dict[nn.Module, list[str]] = {}  # the tables, of which no copy is needed
        self._bits = bits
        self._output_dtype = output_dtype
        self._tables: dict[tuple[Any, ...], nn.Parameter] = {}  # so that tied tables stay tied
        self._inner: set[nn.Module] = set()  # of collections, which speak for them

    def choose(self, name: str, module: Any) -> Change | None:
        kind = parametrize.type_before_parametrizations(module)
        prefix = f"{name}." if name else ""
        if module in self._inner:
            return None
        if kind is EmbeddingBags:
            self.replaced[module] = module._weight_names
            return lambda copy: self._change_named_tables(copy, prefix)
        if kind in (EmbeddingBag, Embedding):
            self.replaced[module] = ["weight"]
            return lambda copy: self._change_table(copy, prefix)
        # A model cannot hold a drop-in that nobody has imported, and importing it takes seconds.
        ours = sys.modules.get("dense_emb.torchrec")
        if ours and kind is ours.EmbeddingBagCollection:
            self._inner.update(module.modules())
            self.replaced.update({bag: ["weight"] for bag in module.embedding_bags.values()})
            return lambda copy: self._change_collection(copy, prefix)
        if why := self._why_left(module, kind):
            self._inner.update(getattr(module, "embedding_bags", nn.ModuleDict()).modules())
            self.left.append(f"{name or 'the model'}, {why}")
        return None

    def _why_left(self, module: nn.Module, kind: type) -> str | None:
        """None for a module that is no table, or is as it should be."""
        if isinstance(module, modules.Quantized):
            return None if module.bits == self._bits else f"which already has {module.bits} bits"
        if "TableBatchedEmbedding" in kind.__name__:
            return (
                "which is FBGEMM's kind of module. Load its tables into a dense_emb.EmbeddingBags"
            )
        if kind in (nn.Embedding, nn.EmbeddingBag) or (
            kind.__name__ == "EmbeddingBagCollection" and not is_ours(module)
        ):
            return "which needs dense_emb.convert(model, embeddings=True) first"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or is_ours(module):
            has_tables = next(module.parameters(), None) is not None
            return f"a {kind.__name__}, which has no quantized form" if has_tables else None
        return None

    def _change_named_tables(self, module: Any, prefix: str) -> None:
        module._require_current_weights()
        tables = module._current_tables()
        module._widths = [self._replace(module, key, prefix) for key in module._weight_names]
        module._tables = {
            name: dataclasses.replace(table, embedding_dim=width)
            for (name, table), width in zip(tables.items(), module._widths, strict=True)
        }
        self._become(module, modules.QuantizedEmbeddingBags)

    def _change_table(self, module: Any, prefix: str) -> None:
        norm = None if module.max_norm is None else (module.max_norm, module.norm_type)
        module.embedding_dim = self._replace(module, "weight", prefix, norm)
        module.num_embeddings = len(module.weight)
        pools = isinstance(module, nn.EmbeddingBag)
        self._become(module, modules.QuantizedEmbeddingBag if pools else modules.QuantizedEmbedding)

    def _change_collection(self, module: Any, prefix: str) -> None:
        from dense_emb.torchrec._quantized import QuantizedEmbeddingBagCollection

        for name, bag in module.embedding_bags.items():
            if not isinstance(bag, modules.Quantized):  # the model may hold it elsewhere too
                self._change_table(bag, f"{prefix}embedding_bags.{name}.")
        self._become(module, QuantizedEmbeddingBagCollection)

    def _become(self, module: Any, kind: type[nn.Module]) -> None:
        module.bits = self._bits
        own = getattr(module, "output_dtype", None)
        module.output_dtype = self._output_dtype or own or torch.float32
        change_class(module, kind)

    def _replace(
        self, module: nn.Module, key: str, prefix: str, norm: tuple[float, float] | None = None
    ) -> int:
        """Quantizes one parameter, and returns its width. `norm` is `max_norm` and `norm_type`."""
        table = _plain_table(module, key, prefix + key)

        def shrink(rows: Tensor) -> None:
            if norm is not None:  # as each row would have been, when it was first read
                shrink_rows(rows, torch.arange(len(rows), device=rows.device), *norm)

        # A tensor hashes by identity, and as a key it stays alive.
        if (table, norm) not in self._tables:
            self._tables[table, norm] = quantize_table(table, self._bits, prefix + key, shrink)
        replace_tensor(module, key, self._tables[table, norm])  # each selection has its own turn
        return table.shape[1]


def _plain_table(module: nn.Module, key: str, name: str) -> Tensor:
    table = registered_tensor(module, key)
    if table is None:
        why = "it is computed from other parameters. Remove its parametrization or pruning first"
    elif is_dtensor(type(table)):
        why = "it is sharded. Load the full state dict into a model in one process"
    elif table.dtype not in FLOAT_DTYPES or table.dim() != 2 or table.shape[1] == 0:
        why = f"it is {table.dtype} of shape {list(table.shape)}, not float [rows, width]"
    else:
        return table
    raise ValueError(f"table {name!r} cannot be quantized: {why}")
