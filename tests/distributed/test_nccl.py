"""Each way to train on several ranks: under NCCL on every card, and under gloo on the CPU.

Every rank also trains whole float64 tables on the CPU, in plain torch, on all the ranks' batches.
"""

import importlib.util

import pytest
import ranks
import torch
import torch.distributed as dist
from distributed_tables import SHARDS, Pair
from parallel_models import FEATURES, TABLES, make_bags, random_batch, shard, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import dense_emb

pytestmark = pytest.mark.backends("cpu-baseline", "gpu")

STEPS, LR, MAX_NORM = 3, 0.1, 2.0


@pytest.fixture(params=["one rank", "several ranks"])
def on_ranks(request, backend):
    kind = backend.device.type
    most = torch.cuda.device_count() if kind == "cuda" else 2
    if request.param == "several ranks" and most == 1:
        pytest.skip("needs two GPUs")
    size = 1 if request.param == "one rank" else most
    return lambda body: ranks.run(size, body, kind, device_type=kind)


def own_device(kind):
    return torch.device(kind, dist.get_rank()) if kind == "cuda" else torch.device(kind)


def assert_close(actual, exact):
    torch.testing.assert_close(actual.detach().cpu(), exact.detach().float())


def pooled(tables, batch):
    offsets, blocks = batch.offsets.tolist(), []
    samples = (len(offsets) - 1) // len(FEATURES)
    for feature, name in enumerate(FEATURES.values()):
        rows, table = [], TABLES[name]
        for bag in range(feature * samples, (feature + 1) * samples):
            ids = batch.indices[offsets[bag] : offsets[bag + 1]]
            if table.padding_idx is not None:
                ids = ids[ids != table.padding_idx % table.num_embeddings]
            rows.append(
                tables[name][ids].sum(0) / (max(len(ids), 1) if table.mode == "mean" else 1)
            )
        blocks.append(torch.stack(rows))
    return torch.cat(blocks, dim=1)


def train(kind, wrap, own_batches):
    """With torch's optimizer and with ours, and with clipping."""
    device, rank = own_device(kind), dist.get_rank() * own_batches
    mesh = init_device_mesh(kind, (dist.get_world_size(),))
    for optimizer_class in torch.optim.SGD, dense_emb.optim.SGD:
        bags = make_bags()
        exact = {name: w.detach().double().requires_grad_() for name, w in bags.weights.items()}
        model = wrap(bags.to(device), mesh)
        optimizers = optimizer_class(model.parameters(), lr=LR), torch.optim.SGD(exact.values(), LR)
        for step in range(STEPS):
            seeds = range(100 * step, 100 * step + (mesh.size() if own_batches else 1))
            batches = [random_batch(seed, weighted=False) for seed in seeds]
            expected = [pooled(exact, batch) for batch in batches]
            output = model(*batches[rank].to(device))
            assert_close(output, expected[rank])
            output.sin().sum().backward()
            (torch.cat(expected).sin().sum() / len(batches)).backward()
            norm = clip_grad_norm_(model.parameters(), MAX_NORM)
            assert_close(whole(norm), clip_grad_norm_(exact.values(), MAX_NORM))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for name, weight in bags.weights.items():
            assert_close(whole(weight), exact[name])
    dense_emb.check_errors()


def under_ddp(kind):
    train(kind, lambda bags, _: DistributedDataParallel(bags), own_batches=True)


def under_fsdp(kind):
    train(kind, lambda bags, mesh: fully_shard(bags, mesh=mesh), own_batches=True)


def by_rows(kind):
    train(kind, lambda bags, mesh: shard(bags, "rows", mesh), own_batches=False)


def by_columns(kind):
    train(kind, lambda bags, mesh: shard(bags, "columns", mesh), own_batches=False)


@pytest.mark.parametrize("body", [under_ddp, under_fsdp, by_rows, by_columns])
def test_training_matches_one_process(on_ranks, body):
    on_ranks(body)


def under_distribute_tables(kind):
    for plan in SHARDS:
        pair = Pair(plan)
        for seed in range(4):
            pair.backward(seed)
            if seed % 2:
                norms = [clip_grad_norm_(m.parameters(), MAX_NORM) for m in (pair.model, pair.twin)]
                assert_close(*norms)
                pair.step()
        assert pair.model.head.weight.device.type == kind
        pair.check()


def test_distributed_tables_train_like_one_process(on_ranks):
    on_ranks(under_distribute_tables)


def under_torchrec(kind):
    import keyed_batches
    from sharded_collections import KINDS, SHARDER, Model, key_of, local_part
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    device, rank, size = own_device(kind), dist.get_rank(), dist.get_world_size()
    options = {"table_wise": {"rank": size - 1}, "column_wise": {"ranks": [size - 1, 0]}}
    for sharding in KINDS:
        print(sharding)
        torch.manual_seed(0)
        model = Model(weighted=True)
        exact = {key: p.detach().double().requires_grad_() for key, p in model.named_parameters()}
        tables = {name: exact[key_of(name)] for name in keyed_batches.TABLES}
        placement = getattr(sharding_plan, sharding)(**options.get(sharding, {}))
        plan = sharding_plan.construct_module_sharding_plan(
            model.bags, dict.fromkeys(tables, placement), SHARDER, size, size, kind
        )
        model = DistributedModelParallel(
            model.to(device), device=device, plan=ShardingPlan({"bags": plan}), sharders=[SHARDER]
        )
        held = dict(model.named_parameters())
        optimizers = dense_emb.optim.SGD(held.values(), LR), torch.optim.SGD(exact.values(), LR)
        for step in range(STEPS):
            torch.manual_seed(step)
            batches = [keyed_batches.Batch.random(3) for _ in range(size)]
            expected = [batch.pooled(tables, True) * exact["scale"] for batch in batches]
            output = model(batches[rank].jagged().to(device))
            assert_close(output, expected[rank])
            output.sin().mean().backward()
            torch.cat(expected).sin().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        state = model.state_dict()
        for key, parameter in held.items():
            assert_close(parameter, local_part(exact[key], state[key]))
    dense_emb.check_errors()


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")
def test_each_torchrec_sharding_trains_like_one_process(on_ranks):
    on_ranks(under_torchrec)
