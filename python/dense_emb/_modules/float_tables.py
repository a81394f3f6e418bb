"""What `EmbeddingBags` and `EmbeddingSequences` share: named tables that can be trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._autograd.distribution import distribution_of
from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import as_int, padding_row, table_shapes
from dense_emb._core.dtypes import check_float_dtype
from dense_emb._core.torch_private import never_compiled
from dense_emb._data.packing import Batch
from dense_emb._modules.named_tables import NamedTables
from dense_emb._ops.inputs import Inputs
from dense_emb._tables.rows import TableRows, is_dtensor
from dense_emb._tables.table import Table
from dense_emb._tables.vocabulary import Vocabulary


class FloatTables(NamedTables):
    """Makes each table a float parameter, and gives `reset_parameters`, `admit` and `resize`."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str] | None,
        output_dtype: torch.dtype | None,
        spare_indices: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        features = {name: name for name in tables} if features is None else features
        _check_names(tables, features)
        check_float_dtype(dtype, "dtype")
        check_float_dtype(output_dtype, "output_dtype")
        super().__init__(tables, features, output_dtype, spare_indices)
        self.sparse = False

        for name, table in zip(self._weight_names, tables.values(), strict=True):
            shape = table.num_embeddings, table.embedding_dim
            self.register_parameter(
                name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            )
        for name, table in tables.items():
            if table.dynamic:
                vocabulary = Vocabulary(table.num_embeddings, table.min_count > 1, device)
                self.add_module(f"{name}_vocabulary", vocabulary)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the tables from N(0, init_std²), and zeroes their padding rows.

        A dynamic table forgets its ids. With distributed tables, every rank must call it.
        """
        for (name, table), weight in zip(self._tables.items(), self.weights.values(), strict=True):
            if table.dynamic:
                getattr(self, f"{name}_vocabulary").reset_parameters()
                TableRows(weight).clear()
            else:
                TableRows(weight).reset(table.init_std)
        # Only now, since tied tables may have different padding rows.
        for table, weight in zip(self._tables.values(), self.weights.values(), strict=True):
            if table.padding_idx is not None:
                TableRows(weight).zero_row(padding_row(table.padding_idx, table.num_embeddings))

    def admit(self, batch: Batch, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Gives a row to each of the batch's raw ids that has now been seen `min_count` times.

        A table that is full doubles, or at `max_embeddings` evicts the ids unseen for longest. A
        call that raises has changed nothing. Under `distribute_tables`, every rank must call it.

        Args:
            optimizer: the one that trains the tables. Its state starts afresh for the new rows.

        Raises:
            ValueError: if another optimizer's state would be left stale.
            RuntimeError: if `max_embeddings` cannot hold this batch's ids, together with those
                whose gradient is still to be applied.

        Example:
            >>> bags.admit(batch, optimizer)
            >>> loss_of(bags(*batch)).backward()
        """
        if torch.compiler.is_dynamo_compiling():
            return _admit_outside_graph(self, batch, optimizer)
        if self._raw_ids is not None:
            self._raw_ids.admit(self, batch, optimizer)

    def resize(
        self, table: str, num_embeddings: int, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Grows a table to `[num_embeddings, embedding_dim]`.

        The old rows and the padding row stay where they are. New rows are drawn with `init_std`.
        The parameter stays the same object, so selections and tied tables grow too.

        Args:
            optimizer: the one that trains the table. Its state is kept, and starts afresh for the
                new rows. One that steps in the backward is found without this.

        Raises:
            ValueError: for a table that is hashed, sharded, parametrized, in shared memory or a
                mapped file, or a view of a larger buffer.

        Example:
            >>> bags.resize("items", len(bags.weights["items"]) + 500, optimizer)
        """
        if table not in self._tables:
            raise ValueError(f"table is {table!r}, but the tables are {list(self._tables)}")
        rows = as_int(num_embeddings, "num_embeddings")
        weight = self._stored_weight(table, "resized")
        if any(t.hashed and self._registered_weight(n) is weight for n, t in self._tables.items()):
            raise ValueError(f"table {table!r} is hashed, so a new size would move every id")
        vocabularies = self._vocabularies()
        if any(name != table and self._registered_weight(name) is weight for name in vocabularies):
            raise ValueError(f"table {table!r} is tied to a dynamic table")
        TableRows(weight).grow(table, self._tables[table], rows, optimizer, vocabularies.get(table))

    def _pool(self, inputs: Inputs, weights: list[Tensor], batch_sizes: Any) -> Tensor:
        layout = self._layout(table_shapes(weights), batch_sizes)
        others = [weight for weight in weights if type(weight) is not nn.Parameter]
        if others and any([is_dtensor(w) and not distribution_of(w) for w in others]):
            raise TypeError(
                "a table is a DTensor, which needs dense_emb.distributed.EmbeddingBagsParallel. "
                "Under fully_shard, call the module itself, not its forward, and shard a module "
                "that holds both it and its selections"
            )
        names, dtype, sparse = self._feature_names, self.output_dtype, self.sparse
        return lookup(inputs, layout, weights, dtype, sparse, feature_names=names, module=self)

    def _width(self, table: str) -> int:
        """As in `forward`, the parameter decides, since it may have been replaced by another."""
        weight = self._registered_weight(table)
        return super()._width(table) if weight is None else weight.shape[1]


_admit_outside_graph = never_compiled(FloatTables.admit)


def _check_names(tables: Mapping[str, Table], features: Mapping[str, str]) -> None:
    if not isinstance(tables, Mapping) or not isinstance(features, Mapping):
        raise TypeError("tables and features must be dicts, keyed by name")
    if not tables or not features:
        raise ValueError("tables and features must each have at least one entry")
    for name, table in tables.items():
        if not isinstance(name, str) or "." in name:
            raise ValueError(f"tables has the name {name!r}, but needs strings without a dot")
        if not isinstance(table, Table):
            raise TypeError(f"tables[{name!r}] is a {type(table).__name__}, but must be a Table")
    for feature, name in features.items():
        if name not in tables:
            raise ValueError(
                f"features[{feature!r}] is {name!r}, but the tables are {list(tables)}"
            )
