"""`EmbeddingSequences`: named tables and features, with a row for each id."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.arguments import flatten_batch_sizes
from dense_emb._core.layout import SUM, first_bags
from dense_emb._modules.float_tables import FloatTables
from dense_emb._modules.named_tables import NamedTables
from dense_emb._ops.inputs import Inputs
from dense_emb._tables.table import Table


class NamedSequences(NamedTables):
    """The output has a row for each id."""

    def _mode_of(self, table: Table) -> int:
        return SUM


class EmbeddingSequences(FloatTables, NamedSequences):
    """`EmbeddingBags` without pooling: one call gives `[ids, width]`, in the batch's order.

    Padding gives zeros, and gets no gradient. A table's `mode` plays no part.

    Args:
        tables: the tables, by name, all of one width.
        features, output_dtype, device, dtype: as for `EmbeddingBags`.

    Attributes:
        pack: turns ids given by feature into a `Batch`. It pickles without the tables.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str] | None = None,
        *,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, features, output_dtype, False, device, dtype)
        widths = {name: table.embedding_dim for name, table in tables.items()}
        if len(set(widths.values())) > 1:
            raise ValueError(
                f"the tables have the widths {widths}, but must have one. Make an "
                "EmbeddingSequences for each width"
            )

    def _pool(self, inputs: Inputs, weights: list[Tensor], batch_sizes: Any) -> Tensor:
        indices, offsets, sample_weights = inputs
        assert offsets is not None
        if sample_weights is not None:
            raise ValueError("per_sample_weights cannot be used without pooling")
        count = len(self._features)
        firsts = first_bags(len(offsets) - 1, count, flatten_batch_sizes(batch_sizes, count))
        bags = Inputs(indices, torch.arange(len(indices) + 1, device=indices.device), None)
        rows = super()._pool(bags, weights, offsets[firsts].diff().tolist())
        return rows.view(-1, weights[0].shape[1])

    def _empty_like(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Any:
        return EmbeddingSequences(tables, features, output_dtype=self.output_dtype, device="meta")
