"""`EmbeddingBags`: named tables and features, with a row for each bag."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.arguments import table_shapes
from dense_emb._modules.float_tables import FloatTables
from dense_emb._modules.named_tables import NamedBags
from dense_emb._ops.inputs import Inputs
from dense_emb._tables.table import Table


class EmbeddingBags(FloatTables, NamedBags):
    """Pooled lookups in many tables, in one call.

    Each table is a parameter named `<table>_weight`. `reset_parameters` gives its first values.

    Args:
        tables: the tables, by name.
        features: the table that each feature reads, by name, in the order of the input and the
            output. By default each table has one feature, of the same name.
        output_dtype, spare_indices, sparse: as in `embedding_bags`.
        device, dtype: of the tables.

    Attributes:
        pack: turns ids given by feature into a `Batch`. It pickles without the tables.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str] | None = None,
        *,
        output_dtype: torch.dtype | None = None,
        spare_indices: bool = False,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, features, output_dtype, spare_indices, device, dtype)
        self.sparse = sparse
        self._sharded_lookup: Callable[..., Tensor] | None = None  # EmbeddingBagsParallel sets it

    def _pool(self, inputs: Inputs, weights: list[Tensor], batch_sizes: Any) -> Tensor:
        if self._sharded_lookup is None:
            return super()._pool(inputs, weights, batch_sizes)
        layout = self._layout(table_shapes(weights), batch_sizes)
        options = self.output_dtype, self.sparse, self._feature_names
        return self._sharded_lookup(inputs, layout, weights, *options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_sharded_lookup":  # it goes with the sharded tables
            for relative in self._relatives():
                if set(relative._weight_names) <= set(self._weight_names):
                    vars(relative)[name] = value

    def _empty_like(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Any:
        empty = EmbeddingBags(
            tables,
            features,
            output_dtype=self.output_dtype,
            spare_indices=self.spare_indices,
            sparse=self.sparse,
            device="meta",
        )
        empty._sharded_lookup = self._sharded_lookup
        return empty
