"""The sharder, the plans that it accepts, and a way to make one."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder as TorchRecsSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D, ShardingPlan

from dense_emb.torchrec._collection import EmbeddingBagCollection
from dense_emb.torchrec._recipes import Recipe, recipe_for
from dense_emb.torchrec._sharded import ShardedEmbeddingBagCollection, is_column_sharded

_SHARDING_TYPES = ["data_parallel", "table_wise", "row_wise", "column_wise"]
_FUSED_OPTIONS = [
    "cache_params",
    "enforce_hbm",
    "stochastic_rounding",
    "bounds_check_mode",
    "output_dtype",
    "key_value_params",
]


class EmbeddingBagCollectionSharder(TorchRecsSharder):
    """Shards `dense_emb.torchrec.EmbeddingBagCollection` for `DistributedModelParallel`.

    Tables may be data-parallel, table-wise, row-wise or column-wise. All stay on dense_emb's
    kernels. An ordinary optimizer trains them, unless they are given one in the backward.

    Args:
        fused_params: as in TorchRec, an optimizer in the backward for every sharded table:
            `optimizer`, `learning_rate`, `eps` and the like.
        The others are those of TorchRec's sharder.
    """

    def plan(
        self,
        model: nn.Module,
        other_sharders: Sequence[Any] = (),
        process_group: dist.ProcessGroup | None = None,
        **planner_options: Any,
    ) -> ShardingPlan:
        """Runs TorchRec's planner, which on its own refuses model-parallel dense tables.

        Every rank calls it. With a `topology`, it also works without `torch.distributed`.

        Args:
            other_sharders: for the other modules of `model` that are to be sharded.
            planner_options: go to `EmbeddingShardingPlanner`: `constraints`, `batch_size`, ...
        """
        ours = {path: m for path, m in model.named_modules() if type(m) is EmbeddingBagCollection}
        if not ours:
            raise ValueError(
                "model has no dense_emb.torchrec.EmbeddingBagCollection; first call "
                "dense_emb.convert(model)"
            )
        constraints = dict(planner_options.pop("constraints", None) or {})
        for module in ours.values():
            recipes = self._recipes(module)
            for name in module.embedding_bags:
                if name in constraints or name in recipes:
                    given = constraints.get(name, ParameterConstraints())
                    constraints[name] = _for_planner(given, name, recipes.get(name))

        planner = EmbeddingShardingPlanner(constraints=constraints or None, **planner_options)
        sharders = [_PassingForFused(self.fused_params), *other_sharders]
        if dist.is_initialized():
            plan = planner.collective_plan(model, sharders, process_group)
        else:
            plan = planner.plan(model, sharders)
        for path in ours.keys() & plan.plan.keys():
            for sharding in plan.plan[path].values():
                sharding.compute_kernel = "dense"
        return plan

    def shard(
        self,
        module: EmbeddingBagCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingBagCollection:
        """Returns this rank's part of `module`, or refuses a plan that would change its results."""
        if env.process_group is None or isinstance(env, ShardingEnv2D):
            raise ValueError("env must be a ShardingEnv of one process group, and not a 2-D one")
        weights = [bag.weight for bag in module.embedding_bags.values()]
        if len(set(weights)) < len(weights):
            raise ValueError(
                "two tables hold one parameter, which sharding would untie; make them one table "
                "with several feature_names"
            )
        recipes = self._recipes(module)
        for config in module.embedding_bag_configs():
            _check_table(config)
            _check_sharding(config, params.get(config.name), env.world_size)
            _check_kernel(config.name, params[config.name].compute_kernel, recipes.get(config.name))
        recipes = {n: r for n, r in recipes.items() if _can_train(r, n, params[n], env)}
        return ShardedEmbeddingBagCollection(
            module,
            {name: dataclasses.replace(p, compute_kernel="dense") for name, p in params.items()},
            env,
            recipes=recipes,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )

    def _recipes(self, module: EmbeddingBagCollection) -> dict[str, Recipe]:
        """For the tables that are to have an optimizer in the backward."""
        bags = module.embedding_bags.items()
        found = {name: recipe_for(name, bag.weight, self.fused_params) for name, bag in bags}
        return {name: recipe for name, recipe in found.items() if recipe is not None}

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The same four on every device."""
        return list(_SHARDING_TYPES)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Only "dense"."""
        return ["dense"]

    @property
    def module_type(self) -> type[EmbeddingBagCollection]:
        """What it shards: our collection, and not TorchRec's."""
        return EmbeddingBagCollection

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingBagCollection]:
        """What `shard` returns."""
        return ShardedEmbeddingBagCollection


class _PassingForFused(EmbeddingBagCollectionSharder):
    """Shown only to the planner, which places a fused table as a dense one should be placed."""

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["dense" if sharding_type == "data_parallel" else "fused"]


def _check_kernel(name: str, kernel: str, recipe: Recipe | None) -> None:
    """TorchRec's own plans say "fused" of a table with an optimizer in the backward."""
    if kernel != "dense" and (kernel != "fused" or recipe is None):
        raise ValueError(
            f"table {name!r} is given the compute kernel {kernel!r}, but dense_emb's tables stay "
            "on 'dense'. EmbeddingBagCollectionSharder().plan(model) makes such a plan"
        )


def _for_planner(
    given: ParameterConstraints, name: str, recipe: Recipe | None
) -> ParameterConstraints:
    for kernel in given.compute_kernels or []:
        _check_kernel(name, kernel, recipe)
    kinds = given.sharding_types
    if recipe is not None and not kinds:
        kinds = ["table_wise", "row_wise", *([] if recipe.needs_whole_rows() else ["column_wise"])]
    return dataclasses.replace(given, compute_kernels=None, sharding_types=kinds)


def _can_train(recipe: Recipe, name: str, sharding: ParameterSharding, env: ShardingEnv) -> bool:
    if sharding.sharding_type == "data_parallel":
        warnings.warn(
            f"table {name!r} is data-parallel, so as in TorchRec it gets no optimizer in the "
            "backward. Give it to the optimizer of the dense parameters",
            stacklevel=2,
        )
        return False
    if recipe.needs_whole_rows() and is_column_sharded(sharding):
        raise ValueError(
            f"table {name!r} is sharded by columns, but {recipe.needs_whole_rows()}, in its "
            "backward, needs whole rows. Shard it table-wise or row-wise"
        )
    if env.output_dtensor:
        raise NotImplementedError("an optimizer in the backward needs output_dtensor to be off")
    return True


def _check_table(config: EmbeddingBagConfig) -> None:
    options = "use_virtual_table", "total_num_buckets", "num_embeddings_post_pruning"
    for option in (*options, "stash_weights", "enable_embedding_update"):
        if getattr(config, option, None):
            raise ValueError(f"table {config.name!r} sets {option}, which dense_emb does not have")


def _check_sharding(
    config: EmbeddingBagConfig, sharding: ParameterSharding | None, ranks: int
) -> None:
    table = f"table {config.name!r}"
    if sharding is None:
        raise ValueError(f"the plan lacks {table}, but must name every table of a collection")
    if sharding.sharding_type not in _SHARDING_TYPES:
        raise ValueError(
            f"{table} is sharded {sharding.sharding_type}, but must be one of {_SHARDING_TYPES}"
        )
    for option in _FUSED_OPTIONS:
        if getattr(sharding, option, None) is not None:
            raise ValueError(f"the plan sets {option} for {table}, which dense_emb's tables lack")

    shards = sharding.sharding_spec.shards if sharding.sharding_spec else []
    if sharding.sharding_type == "row_wise":
        # TorchRec sends ids to the ranks by this rule, whatever the plan says.
        block = -(-config.num_embeddings // ranks)
        even = [(min(rank * block, config.num_embeddings), rank) for rank in range(ranks)]
        if [(s.shard_offsets[0], r) for s, r in zip(shards, sharding.ranks, strict=True)] != even:
            raise ValueError(f"the row-wise shards of {table} must have {block} rows, rank by rank")
    elif sharding.sharding_type == "column_wise":
        widths = {(r, s.shard_sizes[1]) for s, r in zip(shards, sharding.ranks, strict=True)}
        if len(widths) > len(set(sharding.ranks)):
            raise ValueError(f"the shards of {table} that share a rank must have one width")
