"""What `quantize` makes of `EmbeddingBags`, `EmbeddingBag` and `Embedding`. Pickles name this file.

Each table is a uint8 parameter without a gradient. Unlike a buffer, it stays tied under `to`.
"""

from collections.abc import Mapping
from typing import NoReturn

import torch
import torch.fx
from torch import Tensor, nn

from dense_emb._arguments import (
    BatchSizes,
    as_flag,
    flatten_batch_sizes,
    one_table_layout,
    require_tensor,
)
from dense_emb._embedding import one_id_bags
from dense_emb._embedding_bag import bag_inputs, require_jagged
from dense_emb._loading import CheckedLoading, Options
from dense_emb._module import Table
from dense_emb._named_tables import NamedTables
from dense_emb._ops.layout import Layout
from dense_emb._ops.torch_private import parameter_of, parameters_of
from dense_emb._quantized.lookup import quantized_lookup

# torch.fx cannot trace branches on shapes, so it takes these whole.
torch.fx.wrap("_embedding_bag")
torch.fx.wrap("_embedding")


class Quantized(CheckedLoading):
    """A module whose tables have `bits` bits an element, and whose output is of `output_dtype`."""

    bits: int
    output_dtype: torch.dtype

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "a quantized module cannot be scripted; use torch.export or torch.compile"
        )

    def _row_format(self, width: int) -> Options:
        """Rows of several formats have the same number of bytes."""
        return {"bits": self.bits, "embedding_dim": width}


class QuantizedEmbeddingBags(Quantized, NamedTables):
    """An `EmbeddingBags` for inference. Each of its `weights` is `[num_embeddings, bytes]`."""

    spare_indices: bool
    _widths: list[int]

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """As `EmbeddingBags.forward`: `[batch, sum of the features' widths]`, or 1-D."""
        self._require_current_weights()
        weights = parameters_of(self, self._weight_names)
        layout = Layout(
            decoded_shapes(weights, self._widths),
            self._feature_tables,
            self._feature_modes,
            self._feature_padding,
            flatten_batch_sizes(batch_sizes, len(self._features)),
            row_shards=[],
            flat=False,
            spare_indices=as_flag(self.spare_indices, "spare_indices"),
        )
        return quantized_lookup(
            indices,
            offsets,
            layout,
            weights,
            per_sample_weights,
            bits=self.bits,
            output_dtype=self.output_dtype,
            feature_names=self._feature_names,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"

    def _table_options(self) -> dict[str, Options]:
        tables = zip(super()._table_options().items(), self._widths, strict=True)
        return {key: options | self._row_format(width) for (key, options), width in tables}

    def _empty_like(
        self, tables: Mapping[str, Table], features: Mapping[str, str]
    ) -> "QuantizedEmbeddingBags":
        empty = QuantizedEmbeddingBags(tables, features)
        empty.bits, empty.output_dtype = self.bits, self.output_dtype
        empty.spare_indices = self.spare_indices
        empty._widths = [table.embedding_dim for table in tables.values()]
        return empty


class QuantizedTable(Quantized):
    """One table, whose `weight` is `[num_embeddings, bytes]`."""

    weight: nn.Parameter
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"

    def _table_options(self) -> dict[str, Options]:
        return {"weight": self._row_format(self.embedding_dim)}


class QuantizedEmbeddingBag(QuantizedTable):
    """An `EmbeddingBag` for inference."""

    mode: str
    include_last_offset: bool

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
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
    shapes[::2] = [weight.shape[0] for weight in weights]
    shapes[1::2] = widths
    return shapes


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    *,
    width: int,
    bits: int,
    output_dtype: torch.dtype,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    input, offsets, sample_weights, include_last_offset = bag_inputs(
        input, offsets, sample_weights, include_last_offset
    )
    return quantized_lookup(
        input,
        offsets,
        one_table_layout([weight.shape[0], width], mode, padding_idx),
        [weight],
        sample_weights,
        bits=bits,
        output_dtype=output_dtype,
        include_last_offset=bool(include_last_offset),
    )


def _embedding(
    input: Tensor, weight: Tensor, width: int, bits: int, output_dtype: torch.dtype
) -> Tensor:
    require_tensor(input, "input")
    if input.is_nested:
        require_jagged(input)
        input = input.contiguous()  # which closes the gaps of a narrowed one
        rows = _embedding(input.values(), weight, width, bits, output_dtype)
        return torch.nested.nested_tensor_from_jagged(rows, input.offsets())  # type: ignore[attr-defined]
    rows = quantized_lookup(
        one_id_bags(input),
        None,
        one_table_layout([weight.shape[0], width], "sum", None),
        [weight],
        bits=bits,
        output_dtype=output_dtype,
        include_last_offset=False,
    )
    return rows.view(*input.shape, width)
