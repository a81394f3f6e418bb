"""The model and plans that the tests of the TorchRec sharder share."""

import itertools

import ranks
import torch
import torch.distributed as dist
from keyed_batches import OUTPUT_KEYS, TABLES, configs
from torch import nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardedTensor, ShardingPlan

from dense_emb.torchrec import EmbeddingBagCollection, EmbeddingBagCollectionSharder

# Importing FBGEMM starts CUDA where there is a GPU, and a forked rank could then not use it.
if not torch.cuda.is_available():
    ranks.preload("dense_emb.torchrec", "torchrec.distributed")

KINDS = ["data_parallel", "table_wise", "row_wise", "column_wise"]
PLANS = [*([kind] * 4 for kind in KINDS), KINDS, [*KINDS[1:], KINDS[0]]]
SHARDER = EmbeddingBagCollectionSharder()


class Model(nn.Module):
    def __init__(self, weighted=False, device=None, **data_types):
        super().__init__()
        self.bags = EmbeddingBagCollection(configs(**data_types), weighted, device)
        self.scale = nn.Parameter(torch.linspace(1, 2, 88))

    def forward(self, features):
        pooled = self.bags(features)
        assert pooled.keys() == OUTPUT_KEYS
        return pooled.values() * self.scale


def key_of(table):
    return f"bags.embedding_bags.{table}.weight"


def plan_for(model, kinds, sharder=SHARDER):
    size = dist.get_world_size()
    placements = {}
    for number, (name, kind) in enumerate(zip(TABLES, kinds, strict=True)):
        options = {
            # With three ranks, the last holds no table.
            "table_wise": {"rank": number // 3},
            # Out of order, and with two ranks two shards share one.
            "column_wise": {"ranks": [1, 0] if name == "sum" else [size - 1, 0, 1]},
        }
        placements[name] = getattr(sharding_plan, kind)(**options.get(kind, {}))
    tables = sharding_plan.construct_module_sharding_plan(
        model.bags, placements, sharder, device_type="cpu"
    )
    return ShardingPlan({"bags": tables})


def shard(model, plan, sharder=SHARDER):
    plan = plan if isinstance(plan, ShardingPlan) else plan_for(model, plan)
    with torch.random.fork_rng():  # the ranks draw unequal amounts here, but must stay in step
        return DistributedModelParallel(model, plan=plan, sharders=[sharder])


def local_part(whole, like):
    """Of the whole table, what a rank's parameter holds. `like` is from its state dict."""
    if not isinstance(like, ShardedTensor):
        return whole
    parts = []
    for piece in like.local_shards():
        (top, left), (rows, width) = piece.metadata.shard_offsets, piece.metadata.shard_sizes
        parts.append(whole[top : top + rows, left : left + width])
    return torch.cat(parts) if parts else whole[:0]


def gathered(state):
    """A nested state dict with whole tables in it, the same on every rank that has them."""
    parts = [None] * dist.get_world_size()
    flat = dict(_flatten(state))
    dist.all_gather_object(
        parts,
        {
            key: (value.size(), value.dtype, value.local_shards())
            if isinstance(value, ShardedTensor)
            else [value]
            for key, value in flat.items()
        },
    )
    whole = {}
    for key, part in itertools.chain(*map(dict.items, parts)):
        if isinstance(part, list):
            whole[key] = part[0]
            continue
        table = whole.setdefault(key, torch.full(part[0], torch.nan, dtype=part[1]))
        for piece in part[2]:
            window = zip(piece.metadata.shard_offsets, piece.metadata.shard_sizes, strict=True)
            table[tuple(slice(start, start + size) for start, size in window)] = piece.tensor
    return whole


def _flatten(state, prefix=""):
    for key, value in state.items():
        yield from (
            _flatten(value, f"{prefix}{key}/")
            if isinstance(value, dict)
            else [(prefix + key, value)]
        )
