"""What every module of named tables and features has, however it stores and pools its rows."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dense_emb._core.arguments import (
    BatchSizes,
    as_flag,
    flatten_batch_sizes,
    join_names,
    mode_number,
    padding_row,
    require_tensor,
)
from dense_emb._core.commits import Commit
from dense_emb._core.layout import NO_ROW, Layout, output_shape, split_output
from dense_emb._core.torch_private import parameters_of, registered_tensor
from dense_emb._data.packing import Packer
from dense_emb._modules.dynamic_tables import RawIds
from dense_emb._ops.inputs import Inputs
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb._tables.loading_dynamic import prepare_loading
from dense_emb._tables.selections import SharedTables
from dense_emb._tables.table import Table
from dense_emb._tables.vocabulary import Vocabulary

Self = TypeVar("Self", bound="NamedTables")


class NamedTables(SharedTables, CheckedLoading):
    """Gives `forward`, `pack`, `select` and `weights`.

    A subclass registers a parameter or buffer under each of `_weight_names`, and defines `_pool`
    and `_empty_like`. It derives from `NamedBags` or `NamedSequences`, which decides its output.
    """

    __jit_unused_properties__ = ["weights"]  # noqa: RUF012
    _raw_ids: RawIds | None = None  # unless a feature reads a dynamic table

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str],
        output_dtype: torch.dtype | None,
        spare_indices: bool,
    ) -> None:
        super().__init__()
        self.output_dtype, self.spare_indices = output_dtype, spare_indices
        self._tables = dict(tables)  # as first described: see `_current_tables`
        self._features = dict(features)

        numbers = {name: number for number, name in enumerate(tables)}
        read = [tables[name] for name in features.values()]
        self._weight_names = [f"{name}_weight" for name in tables]
        self._feature_names = join_names(list(features))
        self._feature_tables = [numbers[name] for name in features.values()]
        self._feature_modes = [self._mode_of(table) for table in read]
        self._feature_padding = [
            NO_ROW if t.dynamic else padding_row(t.padding_idx, t.num_embeddings) for t in read
        ]
        described = zip(features, read, self._feature_padding, strict=True)
        hashed = [(name, t.num_embeddings, padding) for name, t, padding in described if t.hashed]
        dynamic = [name for name, table in features.items() if tables[table].dynamic]
        self.pack = Packer(tuple(features), tuple(hashed), tuple(dynamic))
        if dynamic:
            self._raw_ids = RawIds(tables, features)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """Looks up a `Batch`'s fields.

        Bags give `[batch, sum of the features' widths]`, or 1-D with `batch_sizes`, as
        `embedding_bags` does. Sequences give `[ids, width]`.
        """
        self._require_current_weights()
        inputs = Inputs(indices, offsets, per_sample_weights)
        if self._raw_ids is not None:
            return self._raw_ids.look_up(self, inputs, batch_sizes)
        return self._pool(inputs, parameters_of(self, self._weight_names), batch_sizes)

    @property
    def weights(self) -> Mapping[str, nn.Parameter]:
        """Each table's `[num_embeddings, embedding_dim]` parameter, by the table's name."""
        return _Weights(self)

    def vocabulary(self, table: str) -> tuple[Tensor, Tensor]:
        """The ids that have a row in a dynamic table, and their rows: two 1-D int64 tensors."""
        vocabularies = self._vocabularies()
        if table not in vocabularies:
            raise ValueError(f"table is {table!r}, but the dynamic tables are {list(vocabularies)}")
        rows = vocabularies[table].has_id().nonzero().squeeze(1)
        return vocabularies[table].ids[rows], rows

    def select(self: Self, features: Iterable[str]) -> Self:
        """A module with just these features, in this order, and the tables that they read.

        The tables are shared, and stay so when either module's parameter is replaced, as by
        `to_empty`, `load_state_dict(assign=True)` or sharding.

        Example:
            >>> user_tower = bags.select(["user", "history"])
            >>> user_tower(*user_tower.pack({"user": [3], "history": [[7, 8]]}))
        """
        if isinstance(features, str | Set) or not isinstance(features, Iterable):
            raise TypeError(f"features is {features!r}, but must be a list of names, in order")
        names = list(features)
        if unknown := [name for name in names if name not in self._features]:
            raise ValueError(f"features has {unknown}, but there are only {list(self._features)}")
        if not names or len(set(names)) < len(names):
            raise ValueError(f"features is {names}, but must name one or more features, each once")
        chosen = {name: self._features[name] for name in names}
        read = set(chosen.values())
        tables = {name: table for name, table in self._tables.items() if name in read}
        stored = {f"{name}_weight": self._stored_weight(name, "shared") for name in tables}
        selection = self._empty_like(tables, chosen)
        for name, weight in stored.items():
            setattr(selection, name, weight)
        for name, vocabulary in self._vocabularies().items():
            if name in tables:
                selection.add_module(f"{name}_vocabulary", vocabulary)
        self._share_with(selection)
        return selection.train(self.training)

    def extra_repr(self) -> str:
        lines = [f"{name}: {table}" for name, table in self._current_tables().items()]
        return "\n".join([*lines, f"features={self._features}"])

    def _mode_of(self, table: Table) -> int:
        raise NotImplementedError

    def _pool(self, inputs: Inputs, weights: list[Tensor], batch_sizes: Any) -> Tensor:
        raise NotImplementedError

    def _layout(self, shapes: list[int], batch_sizes: Any) -> Layout:
        features = self._feature_tables, self._feature_modes, self._feature_padding
        sizes = flatten_batch_sizes(batch_sizes, len(self._features))
        return Layout(
            shapes, *features, sizes, [], False, as_flag(self.spare_indices, "spare_indices")
        )

    def _empty_like(self: Self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Self:
        """A module with this one's options, whose tables are on the meta device."""
        raise NotImplementedError

    def _table_options(self) -> dict[str, Options]:
        return {
            key: {"hashed": table.hashed, "padding_idx": _padding_from_start(table)}
            | ({"dynamic": True} if table.dynamic else {})
            for key, table in zip(self._weight_names, self._tables.values(), strict=True)
        }

    def _vocabularies(self) -> dict[str, Vocabulary]:
        return {n: getattr(self, f"{n}_vocabulary") for n, t in self._tables.items() if t.dynamic}

    def _prepare_loading(self, state: dict[str, Any], prefix: str) -> Commit:
        return prepare_loading(self, self._tables, state, prefix)

    def _width(self, table: str) -> int:
        return self._tables[table].embedding_dim

    def _registered_weight(self, table: str) -> Tensor | None:
        """None if the table is parametrized or pruned, or if FSDP has flattened it."""
        weight = registered_tensor(self, f"{table}_weight")
        return weight if weight is not None and weight.dim() == 2 else None

    def _stored_weight(self, table: str, purpose: str) -> Tensor:
        self._require_current_weights()
        weight = self._registered_weight(table)
        if weight is None:
            raise ValueError(
                f"table {table!r} cannot be {purpose}, since it is computed from other parameters, "
                "as by a parametrization or FSDP"
            )
        return weight

    def _current_tables(self) -> dict[str, Table]:
        """The tables with the rows that they have now. Any module that shares one may grow it."""
        tables = dict(self._tables)
        for name, table in self._tables.items():
            weight = self._registered_weight(name)
            if weight is not None and len(weight) > table.num_embeddings and not table.hashed:
                tables[name] = dataclasses.replace(
                    table, num_embeddings=len(weight), padding_idx=_padding_from_start(table)
                )
        return tables


class NamedBags(NamedTables):
    """The output has a row for each bag."""

    def split(self, output: Tensor, batch_sizes: BatchSizes | None = None) -> dict[str, Tensor]:
        """Each feature's `[batch, width]`: a view, or with several ranks their blocks joined."""
        require_tensor(output, "output")
        widths = [self._width(name) for name in self._features.values()]
        sizes = flatten_batch_sizes(batch_sizes, len(widths))
        if any([size < 0 for size in sizes]):
            raise ValueError(f"batch_sizes is {batch_sizes}, but every size must be 0 or more")
        bags = output.shape[0] * len(widths) if output.dim() else 0
        expected = output_shape(bags, widths, sizes)
        if list(output.shape) != expected:
            raise ValueError(
                f"output has shape {list(output.shape)}, but with batch_sizes={batch_sizes} it "
                f"must have {expected if sizes else f'[batch, {sum(widths)}]'}"
            )
        return dict(zip(self._features, split_output(output, widths, sizes), strict=True))

    def _mode_of(self, table: Table) -> int:
        return mode_number(table.mode)


def _padding_from_start(table: Table) -> int | None:
    padding = table.padding_idx
    return None if padding is None else padding_row(padding, table.num_embeddings)


class _Weights(Mapping[str, Any]):
    """A view, so that finding one table takes no longer when there are many."""

    def __init__(self, module: NamedTables) -> None:
        self._module = module

    def __getitem__(self, table: str) -> Any:
        if table not in self._module._tables:
            raise KeyError(table)
        self._module._require_current_weights()
        return getattr(self._module, f"{table}_weight")

    def __iter__(self) -> Iterator[str]:
        return iter(self._module._tables)

    def __len__(self) -> int:
        return len(self._module._tables)

    def __repr__(self) -> str:
        return repr(dict(self))
