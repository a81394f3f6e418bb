"""TorchRec's sharded collection, with our lookups in it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection as TorchRecsSharded
from torchrec.distributed.types import ParameterSharding, ShardedTensor, ShardingEnv, ShardingType
from torchrec.optim import CombinedOptimizer
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from dense_emb._lazy.shard_gradient import keep_gradient_sharded
from dense_emb._tables.rows import TableRows
from dense_emb.optim._replaced import note_replacement
from dense_emb.torchrec import _hooks, _jagged, _patches
from dense_emb.torchrec._checked_input import checked_inverse_indices, checked_lengths
from dense_emb.torchrec._collection import DTYPES, EmbeddingBagCollection
from dense_emb.torchrec._column_order import ColumnOrder, InOrder
from dense_emb.torchrec._in_backward import InBackward
from dense_emb.torchrec._output_dists import FlatAllToAll, SumOnArrival, UnevenSum
from dense_emb.torchrec._recipes import Recipe
from dense_emb.torchrec._sharded_state import local_windows, table_of, whole_shape
from dense_emb.torchrec._shards import LocalShards

_ROW_WISE = ShardingType.ROW_WISE.value
_SENT_ALL_TO_ALL = ShardingType.TABLE_WISE.value, ShardingType.COLUMN_WISE.value


class ShardedEmbeddingBagCollection(TorchRecsSharded):
    """Gives what the unsharded module gives, under any plan. TorchRec moves the data."""

    def __init__(
        self,
        module: EmbeddingBagCollection,
        plan: dict[str, ParameterSharding],
        env: ShardingEnv,
        *,
        recipes: Mapping[str, Recipe],
        **options: Any,
    ) -> None:
        """`recipes` names the tables that have an optimizer in the backward."""
        _hooks.require(TorchRecsSharded, "_create_lookups", "_initialize_torch_state")
        super().__init__(_without_weights(module), plan, env, **options)
        _hooks.require(self, "embedding_bags", "_output_dists", "_has_mean_pooling_callback")
        _hooks.require(self, "_optim")
        if not all(isinstance(getattr(x, "module", x), LocalShards) for x in self._lookups):
            raise _hooks.missing("a call to _create_lookups")
        _patches.install()
        self._make_stand_ins(module, list(recipes))
        self._take_weights(module)
        self._mark_shards(list(recipes))
        self._optim = self._optimizers_in_backward(recipes)
        for name, bag in module.embedding_bags.items():
            self.embedding_bags[name].weight.requires_grad_(bag.weight.requires_grad)
            note_replacement(bag.weight, self.embedding_bags[name].weight)
        self._order = ColumnOrder(module._keys, module._widths, self._embedding_shardings)
        self._wrap_output_dists()

        # The order in which TorchRec sends keys, so that it need not permute them again.
        sent = [key for sharding in self._embedding_shardings for key in sharding.feature_names()]
        self._keys = list(dict.fromkeys(sent))
        configs = module.embedding_bag_configs()
        read = [(key, configs[t]) for key, t in zip(*module._reads[:2], strict=True)]
        rows = dict.fromkeys(self._keys, max(config.num_embeddings for config in configs))
        for key, config in read:
            rows[key] = min(rows[key], config.num_embeddings)
        self._key_rows = list(rows.values())
        self._variable_batch: bool | None = None

        # TorchRec's own row-wise MEAN divides by the sum of the sample weights, and divides the
        # features of other sharding types too.
        self._has_mean_pooling_callback = False
        self._row_wise_means = {
            name: self._keys.index(key)
            for name, (key, config) in zip(module._keys, read, strict=True)
            if config.pooling == PoolingType.MEAN
            and self.module_sharding_plan[config.name].sharding_type == _ROW_WISE
        }

    @property
    def unsharded_module_type(self) -> type[EmbeddingBagCollection]:
        return EmbeddingBagCollection

    def _create_lookups(self) -> None:
        _hooks.require(self, "_sharding_types", "_embedding_shardings", "_lookups", "_is_weighted")
        _hooks.require(self, "_device", "_env")
        for kind, sharding in zip(self._sharding_types, self._embedding_shardings, strict=True):
            _hooks.require(sharding, "_grouped_embedding_configs")
            groups = sharding._grouped_embedding_configs
            place = self._device, self._env.process_group
            self._lookups.append(LocalShards(groups, kind == _ROW_WISE, self._is_weighted, *place))

    def _wrap_output_dists(self) -> None:
        group, dists = self._env.process_group, self._output_dists
        on_gloo = (
            torch.device(self._device or "cpu").type == "cpu" or dist.get_backend(group) == "gloo"
        )
        sends_plainly = self._env.world_size > 1 and not self.qcomm_codecs_registry
        for at, sharding in enumerate(self._embedding_shardings):
            if self._sharding_types[at] == _ROW_WISE and on_gloo:
                widths = sharding.embedding_dims()
                dists[at] = UnevenSum(dists[at], widths, group, self._device)
                if sends_plainly:
                    dists[at] = SumOnArrival(dists[at], [sum(widths)] * group.size(), group)
            elif self._sharding_types[at] in _SENT_ALL_TO_ALL and sends_plainly:
                _hooks.require(sharding, "_emb_dim_per_rank_per_feature")
                dists[at] = FlatAllToAll(dists[at], self._order.expect_by_rank(at, sharding), group)

    def _make_stand_ins(self, module: EmbeddingBagCollection, in_backward: list[str]) -> None:
        """A table with no shard on this rank gets a parameter of no rows, but else like a shard."""
        lookups = dict(zip(self._sharding_types, self._lookups, strict=True))
        for name, bag in module.embedding_bags.items():
            if self.embedding_bags[name].weight.dim() == 1:
                empty = bag.weight.new_empty([0, bag.weight.shape[1]], device=self._device or "cpu")
                self.embedding_bags[name].weight = stand_in = nn.Parameter(empty)
                self.embedding_bags[name].register_load_state_dict_pre_hook(_load_no_rows)
                # Nobody clips in the backward. One gradient is enough for every rank to step.
                if name not in in_backward[1:]:
                    lookup = lookups[self.module_sharding_plan[name].sharding_type]
                    lookup.stand_ins.append(stand_in)

    def _take_weights(self, module: EmbeddingBagCollection) -> None:
        if module.device.type != "meta":
            self.load_state_dict(module.embedding_bags.state_dict(prefix="embedding_bags."))
        for name in module.embedding_bags:
            weight = self.embedding_bags[name].weight
            if self.module_sharding_plan[name].sharding_type == ShardingType.DATA_PARALLEL.value:
                dist.broadcast(weight.data, group=self._env.process_group, group_src=0)

    def _mark_shards(self, in_backward: list[str]) -> None:
        """Tells optimizers and gradients where this rank's shards lie in their tables."""
        tables = self.state_dict()
        starts: dict[str, list[tuple[int, int]]] = {}
        for lookup in self._lookups:
            if isinstance(lookup, LocalShards):  # a data-parallel one is inside DDP
                starts |= lookup.starts_by_table()
        for name, sharding in self.module_sharding_plan.items():
            if sharding.sharding_type != ShardingType.DATA_PARALLEL.value:
                weight = self.embedding_bags[name].weight
                TableRows(weight).mark_shards(
                    starts.get(name, []), by_columns=is_column_sharded(sharding)
                )
                table_of[weight] = tables[f"embedding_bags.{name}.weight"]
                if name not in in_backward:
                    keep_gradient_sharded(weight, self._env.process_group)

    def _optimizers_in_backward(self, recipes: Mapping[str, Recipe]) -> CombinedOptimizer:
        in_backward, tables = InBackward(), self.state_dict()
        optimizers = []
        for name, recipe in recipes.items():
            table = tables[f"embedding_bags.{name}.weight"]
            optimizers.append(
                in_backward.add(name, self.embedding_bags[name].weight, table, recipe)
            )
        return CombinedOptimizer(optimizers)

    def input_dist(self, ctx: Any, features: KeyedJaggedTensor) -> Any:
        features = self._normalized(maybe_td_to_kjt(features, None))
        if self._row_wise_means:
            ctx.divisor = self._mean_divisors(features)
        return super().input_dist(ctx, features)

    def output_dist(self, ctx: Any, output: list[Tensor]) -> Any:
        return self._with_finish(super().output_dist(ctx, output), ctx)

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return self._with_finish(super().compute_and_output_dist(ctx, input), ctx)

    def _normalized(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """TorchRec takes the keys and the form of its first batch for those of every later one."""
        positions = _jagged.find_keys(self._keys, features.keys(), "features")
        sizes = _jagged.batch_sizes_of(features, positions)
        inverse = _jagged.inverse_indices_of(features, self._keys)
        ids, offsets, sample_weights = _jagged.select(features, positions, self._is_weighted)
        if sample_weights is not None and sample_weights.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "the weights of features require a gradient, but TorchRec sends none back from "
                "the shards. Detach them, or leave this collection unsharded"
            )
        if inverse is None:
            _jagged.require_one_batch_size(self._keys, sizes)
        if self._variable_batch not in (None, inverse is not None):
            raise ValueError(
                "a sharded collection needs inverse_indices in every batch or in none, because "
                "TorchRec sets up its collectives for the first"
            )
        counts = _jagged.ids_per_key(features)
        counts = counts if positions is None else [counts[position] for position in positions]
        lengths = checked_lengths(ids, offsets, self._keys, self._key_rows, sizes, counts)
        if inverse is not None:
            inverse = checked_inverse_indices(inverse, self._keys, sizes)
        self._variable_batch = inverse is not None
        return KeyedJaggedTensor(
            self._keys,
            ids,
            sample_weights,
            lengths=lengths,
            length_per_key=counts,
            stride_per_key_per_rank=None if inverse is None else [[size] for size in sizes],
            inverse_indices=None if inverse is None else (self._keys, inverse),
        )

    def _mean_divisors(self, features: KeyedJaggedTensor) -> Tensor:
        """`[row-wise MEAN features, batch, 1]`."""
        lengths = features.lengths().split(features.stride_per_key())
        counts = []
        for key in self._row_wise_means.values():
            count = lengths[key]
            if self._variable_batch:
                count = count[features.inverse_indices()[1][key]]
            counts.append(count)
        return torch.stack(counts).clamp(min=1)[:, :, None]

    def _with_finish(self, awaitable: Any, ctx: Any) -> Any:
        if not ctx.variable_batch_per_feature:
            awaitable = InOrder(awaitable, self._order)
        awaitable.callbacks.append(functools.partial(self._finish, divisors=ctx.divisor))
        return awaitable

    def _finish(self, pooled: KeyedTensor, divisors: Tensor | None) -> KeyedTensor:
        """Divides row-wise MEAN, and puts the columns of a variable batch back in order."""
        if divisors is None and pooled.keys() == self._order.keys:
            return pooled
        blocks = pooled.to_dict()
        if divisors is not None:
            for name, divisor in zip(self._row_wise_means, divisors, strict=True):
                blocks[name] = blocks[name] / divisor
        values = torch.cat([blocks[name] for name in self._order.keys], dim=1)
        return KeyedTensor(self._order.keys, self._order.widths, values)

    # The optimizer, the lookups and the state dict share each parameter. What would part them
    # is refused.

    def update_shards(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            "the tables cannot be resharded in place: the optimizer would go on training the old "
            "shards. Save a checkpoint, shard the model under the new plan, and load it"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for lookup in self._lookups:
            for weight in lookup.parameters():
                changed = fn(weight.new_empty([0]))
                if (changed.dtype, changed.device) != (weight.dtype, weight.device):
                    raise NotImplementedError(
                        "a sharded collection cannot change dtype or device; do it before sharding"
                    )
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if rest[0].get("assign_to_params_buffers"):
            raise NotImplementedError("a sharded collection cannot be loaded with assign=True")
        ours = self.state_dict(prefix=prefix)
        for key in ours.keys() & state_dict.keys():
            saved = state_dict[key]
            if whole_shape(saved) != whole_shape(ours[key]):
                raise ValueError(
                    f"{key} has shape {whole_shape(saved)} in the checkpoint, but "
                    f"{whole_shape(ours[key])} in the model"
                )
            if isinstance(saved, ShardedTensor) and local_windows(saved) != local_windows(
                ours[key]
            ):
                raise ValueError(
                    f"{key} was sharded under another plan; load it through "
                    "torch.distributed.checkpoint"
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _load_no_rows(bag: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """TorchRec hands a stand-in a 1-D tensor."""
    if f"{prefix}weight" in state_dict:
        state_dict[f"{prefix}weight"] = bag.weight


def is_column_sharded(sharding: ParameterSharding) -> bool:
    """Whether some shard holds only a part of each row."""
    shards = sharding.sharding_spec.shards if sharding.sharding_spec else []
    return any(shard.shard_offsets[1] > 0 for shard in shards)


def _without_weights(module: EmbeddingBagCollection) -> EmbeddingBagCollection:
    """What TorchRec builds the shards from. It would take any optimizer on a weight for FBGEMM's.

    The configs get the weights' dtypes, since they do not follow `module.to(dtype)`.
    """
    data_types = {dtype: data_type for data_type, dtype in DTYPES.items()}
    configs = []
    for config in module.embedding_bag_configs():
        dtype = module.embedding_bags[config.name].weight.dtype
        if dtype not in data_types:
            raise TypeError(
                f"table {config.name!r} is {dtype}, but a sharded table must be torch.float32, "
                "float16 or bfloat16"
            )
        configs.append(dataclasses.replace(config, data_type=data_types[dtype]))
    return EmbeddingBagCollection(configs, module.is_weighted(), torch.device("meta"))
