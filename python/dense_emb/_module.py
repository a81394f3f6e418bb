"""`EmbeddingBags`: named tables and features."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._arguments import (
    BatchSizes,
    as_flag,
    as_int,
    flatten_batch_sizes,
    mode_number,
    padding_row,
    table_shapes,
)
from dense_emb._dtypes import FLOAT_DTYPES
from dense_emb._initialization import draw_normal, is_dtensor, zero_row
from dense_emb._named_tables import NamedTables
from dense_emb._ops.layout import NO_PADDING, Layout
from dense_emb._ops.lookup import lookup
from dense_emb._ops.torch_private import parameters_of
from dense_emb._resizing import grow

_MAX_ROWS = 2**32 - 2  # of one lookup, over all its tables


@dataclass(frozen=True)
class Table:
    """A table of `[num_embeddings, embedding_dim]`, and how its bags are pooled.

    Args:
        mode: "sum", "mean" or "max".
        padding_idx: a row that is left out of every bag. A negative one counts from the end.
        hashed: has `pack` turn any 64-bit integer or string into a row, other than the padding row.
            Different ids may get the same row.
        init_std: the standard deviation of the table's first values.
    """

    num_embeddings: int
    embedding_dim: int
    mode: str = "sum"
    padding_idx: int | None = None
    _: KW_ONLY
    hashed: bool = False
    init_std: float = 1.0

    def __post_init__(self) -> None:
        # Plain ints from here on, since numpy's overflow in products.
        for name, least in ("num_embeddings", 0), ("embedding_dim", 1):
            size = as_int(getattr(self, name), name)
            if size < least:
                raise ValueError(f"{name} is {size}, but must be {least} or more")
            object.__setattr__(self, name, size)
        if self.padding_idx is not None:
            object.__setattr__(self, "padding_idx", as_int(self.padding_idx, "padding_idx"))
        mode_number(self.mode)
        padding_row(self.padding_idx, self.num_embeddings)
        object.__setattr__(self, "hashed", as_flag(self.hashed, "hashed"))
        if self.hashed and self.num_embeddings <= (self.padding_idx is not None):
            raise ValueError(
                f"num_embeddings is {self.num_embeddings}, but a hashed table needs a row that is "
                "not for padding"
            )
        std = self.init_std
        if isinstance(std, bool) or not isinstance(std, numbers.Real) or not 0 <= std < math.inf:
            raise ValueError(f"init_std is {std!r}, but must be a finite number, 0 or more")
        object.__setattr__(self, "init_std", float(std))


class EmbeddingBags(NamedTables):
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
        features = {name: name for name in tables} if features is None else features
        _check_names(tables, features)
        _check_dtype(dtype, "dtype")
        _check_dtype(output_dtype, "output_dtype")
        super().__init__(tables, features)
        self.output_dtype = output_dtype
        self.spare_indices = spare_indices
        self.sparse = sparse
        self._sharded_lookup: Callable[..., Tensor] | None = None  # EmbeddingBagsParallel sets it

        for name, table in zip(self._weight_names, tables.values(), strict=True):
            shape = table.num_embeddings, table.embedding_dim
            self.register_parameter(
                name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the tables from N(0, init_std²), and zeroes their padding rows.

        With sharded tables, every rank must call it.
        """
        for table, weight in zip(self._tables.values(), self.weights.values(), strict=True):
            draw_normal(weight, table.init_std)
        # Only now, since tied tables may have different padding rows.
        for table, weight in zip(self._tables.values(), self.weights.values(), strict=True):
            padding = padding_row(table.padding_idx, table.num_embeddings)
            if padding != NO_PADDING:
                zero_row(weight, padding)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        """Takes a `Batch`'s fields, and returns what `embedding_bags` does.

        That is `[batch, sum of the features' widths]`, or 1-D with `batch_sizes`.
        """
        self._require_current_weights()
        weights = parameters_of(self, self._weight_names)
        layout = Layout(
            table_shapes(weights),
            self._feature_tables,
            self._feature_modes,
            self._feature_padding,
            flatten_batch_sizes(batch_sizes, len(self._features)),
            row_shards=[],
            flat=False,
            spare_indices=as_flag(self.spare_indices, "spare_indices"),
        )
        if self._sharded_lookup is None and any(map(is_dtensor, set(map(type, weights)))):
            raise TypeError(
                "a table is a DTensor, which needs dense_emb.distributed.EmbeddingBagsParallel. "
                "Under fully_shard, call the module itself, not its forward, and shard a module "
                "that holds both it and its selections"
            )
        pool = lookup if self._sharded_lookup is None else self._sharded_lookup
        return pool(
            indices,
            offsets,
            layout,
            weights,
            per_sample_weights,
            output_dtype=self.output_dtype,
            sparse=self.sparse,
            feature_names=self._feature_names,
        )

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
        if is_dtensor(type(weight)):
            raise ValueError(f"table {table!r} is sharded. Resize it before it is sharded")
        if any(t.hashed and self._registered_weight(n) is weight for n, t in self._tables.items()):
            raise ValueError(f"table {table!r} is hashed, so a new size would move every id")
        if not len(weight) <= rows <= _MAX_ROWS:
            raise ValueError(
                f"num_embeddings is {rows}, but table {table!r} has {len(weight)} rows, and can "
                f"only grow, to at most {_MAX_ROWS}"
            )
        grow(table, weight, rows, self._tables[table].init_std, optimizer)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_sharded_lookup":  # it goes with the sharded tables
            for relative in self._relatives():
                if set(relative._weight_names) <= set(self._weight_names):
                    vars(relative)[name] = value

    def _empty_like(
        self, tables: Mapping[str, Table], features: Mapping[str, str]
    ) -> "EmbeddingBags":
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

    def _width(self, table: str) -> int:
        """As in `forward`, the parameter decides, since it may have been replaced by another."""
        weight = self._registered_weight(table)
        return super()._width(table) if weight is None else weight.shape[1]


def _check_dtype(dtype: torch.dtype | None, name: str) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {dtype}, but must be torch.float32, float16, bfloat16 or float64"
        )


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
