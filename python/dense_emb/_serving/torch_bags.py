"""What `to_torch` makes of an `EmbeddingBags`. TorchScript compiles this file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from dense_emb._arguments import flatten_batch_sizes, require_tensor
from dense_emb._module import EmbeddingBags, Table
from dense_emb._ops.layout import Layout, split_output
from dense_emb._ops.torch_private import parameters_of
from dense_emb._serving.torch_lookup import torch_lookup
from dense_emb.compat import _flatten as _flatten_by_rank


class TorchEmbeddingBags(EmbeddingBags):
    """An `EmbeddingBags` whose lookup is made of torch's own operators."""

    output_dtype: torch.dtype | None

    def __prepare_scriptable__(self) -> "TorchEmbeddingBags":
        # A script cannot find a parameter by a name that is not written in its source.
        self._scripted_weights = [self._stored_weight(name, "scripted") for name in self._tables]
        self._scripted_features = list(self._features)
        return self

    def forward(  # type: ignore[override]
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: list[int] | list[list[int]] | None = None,
    ) -> Tensor:
        """As `EmbeddingBags.forward`: `[batch, sum of the features' widths]`, or 1-D."""
        if is_scripting():
            weights = self._scripted_weights
        else:
            if torch.jit.is_tracing():
                raise NotImplementedError(
                    "torch.jit.trace would fix each feature's number of ids; use torch.export or "
                    "torch.jit.script"
                )
            require_tensor(indices, "indices")
            require_tensor(offsets, "offsets")
            self._require_current_weights()
            weights = parameters_of(self, self._weight_names)
        none: list[int] = []
        layout = Layout(
            none,  # the tables have their own shapes
            self._feature_tables,
            self._feature_modes,
            self._feature_padding,
            _flatten(batch_sizes, len(self._feature_tables)),
            none,
            False,
            bool(self.spare_indices),
        )
        dtype = self.output_dtype
        return torch_lookup(
            indices,
            offsets,
            layout,
            weights,
            per_sample_weights,
            weights[0].dtype if dtype is None else dtype,
            bool(self.sparse),
        )

    def split(  # type: ignore[override]
        self, output: Tensor, batch_sizes: list[int] | list[list[int]] | None = None
    ) -> dict[str, Tensor]:
        """As `EmbeddingBags.split`: each feature's `[batch, width]`."""
        if not is_scripting():
            return super().split(output, batch_sizes)
        else:
            widths = [self._scripted_weights[table].size(1) for table in self._feature_tables]
            pieces = split_output(output, widths, _flatten(batch_sizes, len(widths)))
            return {name: pieces[f] for f, name in enumerate(self._scripted_features)}

    def _empty_like(
        self, tables: Mapping[str, Table], features: Mapping[str, str]
    ) -> "TorchEmbeddingBags":
        empty: Any = super()._empty_like(tables, features)
        empty.__class__ = TorchEmbeddingBags
        return empty


def _flatten(batch_sizes: list[int] | list[list[int]] | None, features: int) -> list[int]:
    if not is_scripting():
        return flatten_batch_sizes(batch_sizes, features)
    else:
        if batch_sizes is None:
            none: list[int] = []
            return none
        by_rank: list[list[int]] = []
        if torch.jit.isinstance(batch_sizes, list[int]):
            by_rank = [[size] for size in batch_sizes]  # type: ignore[list-item]
        elif torch.jit.isinstance(batch_sizes, list[list[int]]):
            by_rank = batch_sizes  # type: ignore[assignment]
        return _flatten_by_rank(by_rank, features)
