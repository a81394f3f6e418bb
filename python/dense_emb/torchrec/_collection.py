"""`EmbeddingBagCollection`, in one process."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torchrec
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import join_names, mode_number, table_shapes
from dense_emb._core.layout import SUM, plain_layout, split_output
from dense_emb._core.torch_private import has_forward_hooks
from dense_emb._modules.embedding_bag import EmbeddingBag
from dense_emb._modules.registry import CONVERT, TO_TORCH, change_class, to_drop_in
from dense_emb._ops.inputs import Inputs
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb.torchrec import _jagged

DTYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
}


class EmbeddingBagCollection(torchrec.EmbeddingBagCollection, CheckedLoading):
    """TorchRec's module of this name, with all tables of a dtype in one lookup.

    Each table is the `[num_embeddings, embedding_dim]` parameter `embedding_bags.<name>.weight`.

    Args:
        tables: the tables. Their `data_type` is FP32, FP16 or BF16, their `pooling` SUM or MEAN.
        is_weighted: scales each row by its entry in the input's `weights()`.
        device: of the tables.
    """

    if TYPE_CHECKING:  # TorchRec has no types, and `nn.Module` would make its attributes tensors

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        tables: list[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | None = None,
    ) -> None:
        _check_configs(tables)
        super().__init__(tables, is_weighted, device)
        for config in tables:
            if config.data_type == DataType.BF16:  # TorchRec made it float16
                self.embedding_bags[config.name].bfloat16()
                self._initialize(config)
        self._keys = [name for names in get_embedding_names_by_table(tables) for name in names]
        read = [
            (table, config) for table, config in enumerate(tables) for _ in config.feature_names
        ]
        self._widths = [config.embedding_dim for _, config in read]
        self._reads = _jagged.Reads(
            keys=[key for config in tables for key in config.feature_names],
            tables=[table for table, _ in read],
            modes=[mode_of(config) for _, config in read],
            names=join_names(self._keys),
            weighted=is_weighted,
        )

    @classmethod
    def _from_torchrec(cls, module: torchrec.EmbeddingBagCollection) -> "EmbeddingBagCollection":
        """Holds `module`'s own Parameters."""
        ours = cls(module.embedding_bag_configs(), module.is_weighted(), torch.device("meta"))
        for name, bag in module.embedding_bags.items():
            # Ours reads `weight` and never calls the bag, so pruning's hook, for one, would stop.
            plain = type(bag).forward in (nn.EmbeddingBag.forward, EmbeddingBag.forward)
            if not plain or has_forward_hooks(bag):
                raise ValueError(
                    f"table {name!r} has hooks or a forward of its own, which dense_emb's "
                    "collection would not call, so it cannot be converted"
                )
            for option in ("mode", "padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
                if getattr(bag, option) != getattr(ours.embedding_bags[name], option):
                    raise ValueError(
                        f"table {name!r} has {option}={getattr(bag, option)!r}, which its "
                        "EmbeddingBagConfig does not describe, so it cannot be converted"
                    )
        ours.embedding_bags = module.embedding_bags
        ours.training, ours._device = module.training, module.device
        return ours

    @property
    def device(self) -> torch.device:
        """Where the tables are now."""
        return next((weight.device for weight in self.parameters()), self._device)

    def reset_parameters(self) -> None:
        """Calls each table's `init_fn`."""
        for config in self.embedding_bag_configs():
            self._initialize(config)

    def apply(self, fn: Callable[[nn.Module], None]) -> "EmbeddingBagCollection":
        if not is_placed_by_torchrec(fn):
            return super().apply(fn)
        configs = self.embedding_bag_configs()
        on_meta = [config for config in configs if self.embedding_bags[config.name].weight.is_meta]
        super().apply(fn)  # which draws those as `nn.EmbeddingBag` does
        for config in on_meta:
            self._initialize(config)
        if configs:
            warnings.warn(
                f"DistributedModelParallel left the tables {list(self.embedding_bags)} whole on "
                "every rank. To shard them, give it dense_emb.torchrec."
                "EmbeddingBagCollectionSharder() and that sharder's plan",
                stacklevel=2,
            )
        return self

    def __delattr__(self, name: str) -> None:
        warn_of_quantizer(self, name)
        super().__delattr__(name)

    def _table_options(self) -> dict[str, Options]:
        return {f"embedding_bags.{name}.weight": {} for name in self.embedding_bags}

    def _initialize(self, config: EmbeddingBagConfig) -> None:
        weight = self.embedding_bags[config.name].weight
        if not weight.is_meta:
            config.init_fn(weight)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Returns float32 values of `[batch, sum of the features' widths]`, in the tables' order.

        The keys of `features` may come in any order, and those that no table reads are ignored.
        Keys may differ in batch size if there are `inverse_indices`.
        """
        weights = [bag.weight for bag in self.embedding_bags.values()]
        values = _pool_batch(features, self._reads, weights, self._widths)
        return KeyedTensor(keys=self._keys, length_per_key=self._widths, values=values)

    def __prepare_scriptable__(self) -> None:
        refuse_script()


def is_placed_by_torchrec(applied: Callable[[nn.Module], None]) -> bool:
    """Only by `apply` does `DistributedModelParallel` show that it has left a module unsharded."""
    return getattr(applied, "__module__", "") == "torchrec.distributed.model_parallel"


def warn_of_quantizer(module: nn.Module, deleted: str) -> None:
    """The quantizers go by exact class. Their last act is to take `qconfig` from what they kept."""
    if deleted == "qconfig":
        warnings.warn(
            f"the quantizer left dense_emb's {type(module).__name__} in floating point. Use "
            "dense_emb.quantize(model), or give the quantizer dense_emb.to_torch(model)",
            stacklevel=3,
        )


def refuse_script() -> NoReturn:
    raise NotImplementedError(
        "dense_emb's TorchRec collections cannot be scripted, even after an FX trace. Use "
        "torch.compile, or start from dense_emb.to_torch(model)"
    )


def mode_of(config: EmbeddingBagConfig) -> int:
    return mode_number(config.pooling.value.lower())


def _check_configs(tables: list[EmbeddingBagConfig]) -> None:
    for config in tables:
        if config.data_type not in DTYPES:
            raise TypeError(
                f"table {config.name!r} has data_type {config.data_type}, but must have FP32, "
                "FP16 or BF16"
            )


@torch.fx.wrap
def _pool_batch(
    features: KeyedJaggedTensor, reads: _jagged.Reads, weights: list[Tensor], widths: list[int]
) -> Tensor:
    def pool(batch: KeyedJaggedTensor, positions: list[int] | None, sizes: list[int]) -> Tensor:
        return _jagged.pool(batch, positions, reads, weights, sizes)

    return pool_keys(features, reads.keys, widths, pool)


# An FX trace holds this function, and no longer the module.
_pool_batch.__prepare_scriptable__ = refuse_script  # type: ignore[attr-defined]


def pool_keys(
    features: KeyedJaggedTensor,
    keys: list[str],
    widths: list[int],
    pool: Callable[[KeyedJaggedTensor, list[int] | None, list[int]], Tensor],
) -> Tensor:
    """A collection's output. `pool` takes the batch, the keys' positions and their batch sizes."""
    features = maybe_td_to_kjt(features, None)
    if not keys:
        inverse = features.inverse_indices_or_none()
        batch = features.stride() if inverse is None else inverse[1].size(1)
        return features.values().new_empty([batch, 0], dtype=torch.float32)
    positions = _jagged.find_keys(keys, features.keys(), "features")
    inverse = _jagged.inverse_indices_of(features, keys)
    if inverse is None:
        if features.variable_stride_per_key():
            _jagged.require_one_batch_size(keys, _jagged.batch_sizes_of(features, positions))
        return pool(features, positions, [])

    # The pooled bags are the tables of a second lookup, whose ids are the inverse indices.
    sizes = _jagged.batch_sizes_of(features, positions)
    pooled = split_output(pool(features, positions, sizes), widths, sizes)
    layout = plain_layout(table_shapes(pooled), list(range(len(keys))), [SUM] * len(keys), [])
    offsets = torch.arange(inverse.numel() + 1, device=inverse.device)
    names = _jagged.names_of_inverse_indices(keys)
    return lookup(Inputs(inverse.flatten(), offsets, None), layout, pooled, feature_names=names)


def _to_torchrec(module: Any) -> None:
    module._device = module.device  # TorchRec's does not follow the tables
    del module._reads  # or a pickle would name dense_emb
    change_class(module, torchrec.EmbeddingBagCollection)


_make = EmbeddingBagCollection._from_torchrec
CONVERT.register(torchrec.EmbeddingBagCollection)(lambda module: to_drop_in(module, _make))
TO_TORCH.register(EmbeddingBagCollection)(lambda _: _to_torchrec)
