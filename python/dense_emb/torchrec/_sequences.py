"""What `convert` and `quantize` make of TorchRec's `EmbeddingCollection`, in one process."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.fx
import torchrec
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import join_names, table_shapes
from dense_emb._core.layout import plain_layout, unpooled_modes
from dense_emb._core.torch_private import has_forward_hooks
from dense_emb._modules.embedding import Embedding
from dense_emb._modules.quantized import Quantized, Quantizer, decoded_shapes, quantize_one_table
from dense_emb._modules.registry import (
    CONVERT_UNPOOLED,
    QUANTIZE,
    TO_TORCH,
    Change,
    LeftAlone,
    to_class,
)
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb.torchrec import _jagged
from dense_emb.torchrec._collection import is_placed_by_torchrec, refuse_script, warn_of_quantizer

_DEFAULTS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}


class EmbeddingCollection(torchrec.EmbeddingCollection, CheckedLoading):
    """TorchRec's module of this name, with all tables of a dtype in one lookup."""

    if TYPE_CHECKING:  # TorchRec has no types, and `nn.Module` would make its attributes tensors

        def __getattr__(self, name: str) -> Any: ...

    bits = 0
    output_dtype = torch.float32

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Each feature's `[ids, width]` and lengths. Its key is `feature@table` if it is shared.

        The keys of `features` may come in any order, and those that no table reads are ignored.
        """
        names = self._embedding_names_by_table
        weights = [table.weight for table in self.embeddings.values()]
        stored = self._embedding_dim, self.bits, self.output_dtype
        found = _look_up(features, self._feature_names, names, weights, stored, self._need_indices)
        return {name: found[name] for own in names for name in own}

    def apply(self, fn: Callable[[nn.Module], None]) -> "EmbeddingCollection":
        if is_placed_by_torchrec(fn):
            warnings.warn(
                f"DistributedModelParallel left the tables {list(self.embeddings)} whole on every "
                "rank. To shard an EmbeddingCollection, do not give it to dense_emb.convert",
                stacklevel=2,
            )
        return super().apply(fn)

    def __delattr__(self, name: str) -> None:
        warn_of_quantizer(self, name)
        super().__delattr__(name)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script()

    def _table_options(self) -> dict[str, Options]:
        return {f"embeddings.{name}.weight": {} for name in self.embeddings}


class QuantizedEmbeddingCollection(EmbeddingCollection, Quantized):
    """For inference. Each `embeddings.<name>.weight` is `[num_embeddings, bytes]`."""

    def reset_parameters(self) -> None:
        """Leaves the tables alone, since `init_fn` is for floats."""

    def _table_options(self) -> dict[str, Options]:
        return dict.fromkeys(super()._table_options(), self._row_format(self._embedding_dim))


@torch.fx.wrap
def _look_up(
    features: KeyedJaggedTensor,
    keys: list[list[str]],
    names: list[list[str]],
    weights: list[Tensor],
    stored: tuple[int, int, torch.dtype],
    need_indices: bool,
) -> dict[str, JaggedTensor]:
    """`keys` and `names` are those of each table's inputs and outputs."""
    features = maybe_td_to_kjt(features, None)
    width, bits, output_dtype = stored
    counts = _jagged.ids_per_key(features)
    lengths = features.lengths().split(_jagged.batch_sizes_of(features, None))
    found = {}
    for dtype in {weight.dtype: None for weight in weights}:
        tables = [table for table, weight in enumerate(weights) if weight.dtype == dtype]
        own_names = [name for table in tables for name in names[table]]
        own_weights = [weights[table] for table in tables]
        positions = _jagged.find_keys(
            [key for table in tables for key in keys[table]], features.keys(), "features"
        )
        layout = plain_layout(
            decoded_shapes(own_weights, [width] * len(tables))
            if bits
            else table_shapes(own_weights),
            [number for number, table in enumerate(tables) for _ in keys[table]],
            unpooled_modes(len(own_names)),
            _jagged.batch_sizes_of(features, positions)
            if features.variable_stride_per_key()
            else [],
        )
        inputs = _jagged.select(features, positions, weighted=False)
        rows = lookup(
            inputs,
            layout,
            own_weights,
            output_dtype,
            feature_names=join_names(own_names),
            bits=bits,
        )
        places = positions or range(len(own_names))
        own_counts = [counts[place] for place in places]
        # Unlike those of `split`, these pieces may be changed in place, as TorchRec's may.
        pieces = rows.unsafe_split_with_sizes(own_counts), inputs.indices.split(own_counts)
        for name, place, values, ids in zip(own_names, places, *pieces, strict=True):
            found[name] = JaggedTensor(values, ids if need_indices else None, lengths[place])
    return found


# An FX trace holds this function, and no longer the module.
_look_up.__prepare_scriptable__ = refuse_script  # type: ignore[attr-defined]


@CONVERT_UNPOOLED.register(torchrec.EmbeddingCollection)
def _convert(module: Any) -> Change:
    """If it is left alone, its tables are still converted, each by itself."""
    for name, table in module.embeddings.items():
        plain = type(table).forward in (nn.Embedding.forward, Embedding.forward)
        if not plain or has_forward_hooks(table):
            raise LeftAlone(
                f"table {name!r} has hooks or a forward of its own, which one lookup in all tables "
                "would not call"
            )
        for option, default in (_DEFAULTS | {"embedding_dim": module.embedding_dim()}).items():
            if getattr(table, option) != default:
                raise LeftAlone(
                    f"table {name!r} has {option}={getattr(table, option)!r}, which one lookup in "
                    "all tables would not apply"
                )
    return to_class(EmbeddingCollection)


def _quantize(module: Any, quantizer: Quantizer) -> None:
    for table in module.embeddings.values():
        quantize_one_table(table, quantizer)
    quantizer.finish(module, QuantizedEmbeddingCollection)


QUANTIZE.register(EmbeddingCollection)(lambda _: _quantize)
TO_TORCH.register(EmbeddingCollection)(lambda _: to_class(torchrec.EmbeddingCollection))
