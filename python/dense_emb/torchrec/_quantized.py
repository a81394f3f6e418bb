"""What `quantize` makes of an `EmbeddingBagCollection`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface

from dense_emb._autograd.router import lookup
from dense_emb._core.layout import plain_layout
from dense_emb._modules.quantized import Quantized, Quantizer, decoded_shapes, quantize_one_table
from dense_emb._modules.registry import QUANTIZE
from dense_emb._tables.loading import Options
from dense_emb.torchrec import _jagged
from dense_emb.torchrec._collection import EmbeddingBagCollection, pool_keys


# Python changes the class of an object only to one whose first bases lead to the same root.
class QuantizedEmbeddingBagCollection(EmbeddingBagCollectionInterface, Quantized):
    """An `EmbeddingBagCollection` for inference, in one process.

    Each table is the `[num_embeddings, bytes]` parameter `embedding_bags.<name>.weight`.
    """

    embedding_bags: nn.ModuleDict
    output_dtype: torch.dtype
    _device: torch.device
    _embedding_bag_configs: list[EmbeddingBagConfig]
    _keys: list[str]
    _reads: _jagged.Reads
    _widths: list[int]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """As `EmbeddingBagCollection.forward`: values of `[batch, sum of the features' widths]`."""
        bags: Iterable[Any] = self.embedding_bags.values()
        weights, widths = [bag.weight for bag in bags], [bag.embedding_dim for bag in bags]
        values = _pool_batch(features, self._reads, weights, widths, self.bits, self.output_dtype)
        return KeyedTensor(keys=self._keys, length_per_key=self._widths, values=values)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """Those of the float tables."""
        return self._embedding_bag_configs

    def _table_options(self) -> dict[str, Options]:
        bags: Iterable[tuple[str, Any]] = self.embedding_bags.items()
        return {f"embedding_bags.{n}.weight": self._row_format(b.embedding_dim) for n, b in bags}

    def is_weighted(self) -> bool:
        return self._reads.weighted

    @property
    def device(self) -> torch.device:
        """Where the tables are now."""
        return next((weight.device for weight in self.parameters()), self._device)


@torch.fx.wrap
def _pool_batch(
    features: KeyedJaggedTensor,
    reads: _jagged.Reads,
    weights: list[Tensor],
    table_widths: list[int],
    bits: int,
    output_dtype: torch.dtype,
) -> Tensor:
    def pool(given: KeyedJaggedTensor, positions: list[int] | None, sizes: list[int]) -> Tensor:
        layout = plain_layout(
            decoded_shapes(weights, table_widths), reads.tables, reads.modes, sizes
        )
        inputs = _jagged.select(given, positions, reads.weighted)
        return lookup(inputs, layout, weights, output_dtype, feature_names=reads.names, bits=bits)

    return pool_keys(features, reads.keys, [table_widths[table] for table in reads.tables], pool)


def _quantize(module: Any, quantizer: Quantizer) -> None:
    for bag in module.embedding_bags.values():
        quantize_one_table(bag, quantizer)
    quantizer.finish(module, QuantizedEmbeddingBagCollection)


QUANTIZE.register(EmbeddingBagCollection)(lambda _: _quantize)
