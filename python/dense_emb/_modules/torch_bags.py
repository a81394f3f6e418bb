"""What `to_torch` makes of the modules of named tables. TorchScript compiles this file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from dense_emb._core.arguments import flatten_any_batch_sizes, require_tensor
from dense_emb._core.layout import Layout, split_output
from dense_emb._core.torch_private import parameters_of
from dense_emb._modules.embedding_bags import EmbeddingBags
from dense_emb._modules.embedding_sequences import EmbeddingSequences
from dense_emb._modules.float_tables import FloatTables
from dense_emb._modules.registry import TO_TORCH, kind_of, to_class
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.torch_lookup import torch_lookup
from dense_emb._tables.table import Table


class TorchTables(FloatTables):
    """Named tables whose lookup is made of torch's own operators."""

    output_dtype: torch.dtype | None

    def __prepare_scriptable__(self) -> "TorchTables":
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
        """As the `forward` of the module that it was."""
        if is_scripting():
            weights = self._scripted_weights
        else:
            if torch.jit.is_tracing():
                raise NotImplementedError(
                    "torch.jit.trace would fix each feature's number of ids; use torch.export or "
                    "torch.jit.script"
                )
            self._require_current_weights()
            require_tensor(indices, "indices")
            require_tensor(offsets, "offsets")
            weights = parameters_of(self, self._weight_names)
        none: list[int] = []  # the tables have their own shapes
        features = self._feature_tables, self._feature_modes, self._feature_padding
        sizes = flatten_any_batch_sizes(batch_sizes, len(self._feature_tables))
        layout = Layout(none, *features, sizes, none, False, bool(self.spare_indices))
        inputs, dtype = Inputs(indices, offsets, per_sample_weights), self.output_dtype
        return torch_lookup(inputs, layout, weights, dtype, bool(self.sparse))

    def _empty_like(self, tables: Mapping[str, Table], features: Mapping[str, str]) -> Any:
        empty = super()._empty_like(tables, features)
        empty.__class__ = kind_of(self)
        return empty


class TorchEmbeddingBags(TorchTables, EmbeddingBags):
    """An `EmbeddingBags` whose lookup is made of torch's own operators."""

    def split(  # type: ignore[override]
        self, output: Tensor, batch_sizes: list[int] | list[list[int]] | None = None
    ) -> dict[str, Tensor]:
        """As `EmbeddingBags.split`: each feature's `[batch, width]`."""
        if not is_scripting():
            return super().split(output, batch_sizes)
        else:
            widths = [self._scripted_weights[table].size(1) for table in self._feature_tables]
            pieces = split_output(output, widths, flatten_any_batch_sizes(batch_sizes, len(widths)))
            return {name: pieces[f] for f, name in enumerate(self._scripted_features)}


class TorchEmbeddingSequences(TorchTables, EmbeddingSequences):
    """An `EmbeddingSequences` whose lookup is made of torch's own operators."""


TO_TORCH.register(EmbeddingBags, TorchEmbeddingBags)(lambda _: to_class(TorchEmbeddingBags))
TO_TORCH.register(EmbeddingSequences, TorchEmbeddingSequences)(
    lambda _: to_class(TorchEmbeddingSequences)
)
