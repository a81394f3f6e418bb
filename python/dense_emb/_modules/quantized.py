"""What `quantize` makes of `EmbeddingBags`, `EmbeddingSequences`, `EmbeddingBag` and `Embedding`.

Each table is a uint8 parameter without a gradient. Unlike a buffer, it stays tied under `to`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.fx
from torch import Tensor, nn

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import one_table_layout, require_tensor
from dense_emb._core.dtypes import FLOAT_DTYPES
from dense_emb._core.torch_private import parameter_of, registered_tensor, replace_tensor
from dense_emb._modules.embedding import Embedding, one_id_bags
from dense_emb._modules.embedding_bag import EmbeddingBag, bag_inputs, jagged_parts, shrink_rows
from dense_emb._modules.embedding_bags import EmbeddingBags
from dense_emb._modules.embedding_sequences import EmbeddingSequences, NamedSequences
from dense_emb._modules.named_tables import NamedBags, NamedTables
from dense_emb._modules.registry import QUANTIZE, TO_TORCH, LeftAlone, change_class, kind_of
from dense_emb._ops.quantized_rows import quantize_table
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb._tables.rows import is_dtensor
from dense_emb._tables.table import Table

# torch.fx cannot trace branches on shapes, so it takes these whole. Pickled graphs call them.
torch.fx.wrap("_embedding_bag")
torch.fx.wrap("_embedding")


class Quantized(CheckedLoading):
    """A module whose tables have `bits` bits an element, and whose output is of `output_dtype`."""

    bits: int

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        TO_TORCH.register(cls)(_refuse_to_torch)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "a quantized module cannot be scripted; use torch.export or torch.compile"
        )

    def _row_format(self, width: int) -> Options:
        """Rows of several formats have the same number of bytes."""
        return {"bits": self.bits, "embedding_dim": width}


def _refuse_to_torch(_: nn.Module) -> NoReturn:
    raise LeftAlone(
        "it is quantized, and torch's quantized operators lack MEAN, MAX and padding. Convert the "
        "float model"
    )


class QuantizedTables(Quantized, NamedTables):
    """Named tables for inference. Each of its `weights` is `[num_embeddings, bytes]`."""

    _widths: list[int]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"

    def _pool(self, inputs: Any, weights: list[Tensor], batch_sizes: Any) -> Tensor:
        layout = self._layout(decoded_shapes(weights, self._widths), batch_sizes)
        names, dtype = self._feature_names, self.output_dtype
        return lookup(
            inputs, layout, weights, dtype, feature_names=names, bits=self.bits, module=self
        )

    def _table_options(self) -> dict[str, Options]:
        tables = zip(super()._table_options().items(), self._widths, strict=True)
        return {key: options | self._row_format(width) for (key, options), width in tables}

    def _empty_like(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Any:
        empty = kind_of(self)(tables, features, self.output_dtype, self.spare_indices)
        empty.bits, empty._widths = self.bits, [table.embedding_dim for table in tables.values()]
        return empty


class QuantizedEmbeddingBags(QuantizedTables, NamedBags):
    """An `EmbeddingBags` for inference."""


class QuantizedEmbeddingSequences(QuantizedTables, NamedSequences):
    """An `EmbeddingSequences` for inference."""


class QuantizedTable(Quantized):
    """One table, whose `weight` is `[num_embeddings, bytes]`."""

    num_embeddings: int
    embedding_dim: int
    output_dtype: torch.dtype

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"

    def _table_options(self) -> dict[str, Options]:
        return {"weight": self._row_format(self.embedding_dim)}


class QuantizedEmbeddingBag(QuantizedTable):
    """An `EmbeddingBag` for inference."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """As `EmbeddingBag.forward`: `[bags, embedding_dim]`."""
        return _embedding_bag(
            input,
            parameter_of(self, "weight"),
            offsets,
            per_sample_weights,
            width=self.embedding_dim,
            bits=self.bits,
            output_dtype=self.output_dtype,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class QuantizedEmbedding(QuantizedTable):
    """An `Embedding` for inference."""

    def forward(self, input: Tensor) -> Tensor:
        """As `Embedding.forward`: `[*input.shape, embedding_dim]`."""
        weight = parameter_of(self, "weight")
        return _embedding(input, weight, self.embedding_dim, self.bits, self.output_dtype)


def decoded_shapes(weights: list[Tensor], widths: list[int]) -> list[int]:
    """A layout's `table_shapes`. The bytes of a row do not tell an odd 4-bit width."""
    shapes = [0] * (2 * len(widths))
    shapes[::2], shapes[1::2] = [weight.shape[0] for weight in weights], widths
    return shapes


def _embedding_bag(input: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
    inputs, has_last = bag_inputs(input, rest[0], rest[1], options["include_last_offset"])
    shape, dtype = [weight.shape[0], options["width"]], options["output_dtype"]
    layout = one_table_layout(shape, options["mode"], options["padding_idx"])
    return lookup(inputs, layout, [weight], dtype, False, has_last, bits=options["bits"])


def _embedding(input: Tensor, weight: Tensor, width: int, bits: int, dtype: torch.dtype) -> Tensor:
    require_tensor(input, "input")
    if input.is_nested:
        ids, offsets = jagged_parts(input)
        return torch.nested.nested_tensor_from_jagged(
            _embedding(ids, weight, width, bits, dtype), offsets
        )
    layout = one_table_layout([weight.shape[0], width], "sum", None)
    rows = lookup(one_id_bags(input), layout, [weight], dtype, include_last_offset=False, bits=bits)
    return rows.view(*input.shape, width)


@dataclasses.dataclass
class Quantizer:
    """What the changes of one `quantize` share."""

    bits: int
    output_dtype: torch.dtype | None
    names: dict[Tensor, str]  # of the model's tables, for error messages
    # So that tied tables stay tied. A tensor hashes by identity, and as a key it stays alive.
    done: dict[tuple[Any, ...], nn.Parameter] = dataclasses.field(default_factory=dict)

    def replace(self, module: nn.Module, key: str, norm: tuple[float, float] | None = None) -> int:
        """Quantizes one parameter, and returns its width. `norm` is `max_norm` and `norm_type`."""
        table: Any = registered_tensor(module, key)

        def shrink(rows: Tensor) -> None:
            if norm is not None:  # as each row would have been, when it was first read
                shrink_rows(rows, torch.arange(len(rows), device=rows.device), *norm)

        if (table, norm) not in self.done:
            self.done[table, norm] = quantize_table(table, self.bits, self.names[table], shrink)
        replace_tensor(module, key, self.done[table, norm])  # each selection has its own turn
        return table.shape[1]

    def finish(self, module: Any, kind: type[nn.Module]) -> None:
        own = getattr(module, "output_dtype", None)
        module.bits, module.output_dtype = self.bits, self.output_dtype or own or torch.float32
        change_class(module, kind)


def why_not_quantizable(table: Tensor | None) -> str | None:
    if table is None:
        return "it is computed from other parameters. Remove its parametrization or pruning first"
    if is_dtensor(table):
        return "it is sharded. Load the full state dict into a model in one process"
    if table.dtype not in FLOAT_DTYPES or table.dim() != 2 or table.shape[1] == 0:
        return f"it is {table.dtype} of shape {list(table.shape)}, not float [rows, width]"
    return None


def _quantize_named_tables(module: Any, quantizer: Quantizer) -> None:
    module._require_current_weights()
    tables = module._current_tables()
    module._widths = [quantizer.replace(module, key) for key in module._weight_names]
    module._tables = {
        name: dataclasses.replace(table, embedding_dim=width)
        for (name, table), width in zip(tables.items(), module._widths, strict=True)
    }
    pools = isinstance(module, NamedBags)
    quantizer.finish(module, QuantizedEmbeddingBags if pools else QuantizedEmbeddingSequences)


def quantize_one_table(module: Any, quantizer: Quantizer) -> None:
    if isinstance(module, Quantized):  # a collection's, which the model may hold elsewhere too
        return
    norm = None if module.max_norm is None else (module.max_norm, module.norm_type)
    module.embedding_dim = quantizer.replace(module, "weight", norm)
    module.num_embeddings = len(module.weight)
    pools = isinstance(module, nn.EmbeddingBag)
    quantizer.finish(module, QuantizedEmbeddingBag if pools else QuantizedEmbedding)


QUANTIZE.register(EmbeddingBags, EmbeddingSequences)(lambda _: _quantize_named_tables)
QUANTIZE.register(EmbeddingBag, Embedding)(lambda _: quantize_one_table)
