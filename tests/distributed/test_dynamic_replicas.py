"""Replicas of a dynamic table admit alike, and as one process would on all ranks' batches."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dynamic import assert_same_bits, batch_of, dynamic_bags, rows_by_id, snapshot
from dynamic import train as train_on
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import dense_emb
from dense_emb import Table, optim
from dense_emb.distributed import EmbeddingBagsParallel, distribute_tables, resize_for_checkpoint


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        tables = {
            "user": Table(2, 4, "mean", dynamic=True, min_count=2),
            "day": Table(7, 4),
            "item": Table(8, 4, dynamic=True, max_embeddings=64),
        }
        features = {"item": "item", "user": "user", "day": "day", "seen": "item"}
        self.bags = dense_emb.EmbeddingBags(tables, features, device=device)
        self.head = nn.Linear(16, 1, device=device)

    def forward(self, batch):
        return self.head(self.bags(*batch)).square().sum()


def samples(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    size = (step + rank) % 4  # sometimes none
    ids = torch.randint(30, (size, 5), generator=generator) + 15 * step
    return {
        "item": ids[:, :1] << 40,
        "user": -ids[:, :3] // 4,
        "day": ids[:, :1] % 7,
        "seen": ids << 40,
    }


def optimizer_of(model):
    tables, others = dense_emb.split_parameters(model)
    return optim.Combined(optim.RowwiseAdagrad(tables, lr=0.1), torch.optim.Adam(others))


def train(wrapped, model, optimizer, steps, of_ranks):
    for step in steps:
        parts = [samples(step, rank) for rank in of_ranks]
        batch = model.bags.pack({name: torch.cat([p[name] for p in parts]) for name in parts[0]})
        model.bags.admit(batch, optimizer)
        (wrapped(batch) / len(of_ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_and_resume(folder, shard):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone = Model()
    torch.manual_seed(rank)
    model = distribute_tables(Model(), shard)
    wrapped, optimizer = DistributedDataParallel(model), optimizer_of(model)
    train(alone, alone, optimizer_of(alone), range(16), range(size))
    train(wrapped, model, optimizer, range(5), [rank])
    saved = dict(zip(["model", "optimizer"], get_state_dict(wrapped, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder)
    train(wrapped, model, optimizer, range(5, 16), [rank])
    assert len(model.bags.item_weight) == 64 and 0 not in rows_by_id(model.bags, "item")
    assert_same_bits(dict(model.named_buffers()), dict(alone.named_buffers()))
    for name in "user", "item":
        torch.testing.assert_close(model.bags.weights[name], alone.bags.weights[name])

    resumed = distribute_tables(Model("meta"), shard).to_empty(device="cpu")
    resumed.bags.reset_parameters()
    resumed.head.reset_parameters()
    wrapped, optimizer = DistributedDataParallel(resumed), optimizer_of(resumed)
    resize_for_checkpoint(wrapped, folder)
    state = dict(zip(["model", "optimizer"], get_state_dict(wrapped, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        wrapped, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(wrapped, resumed, optimizer, range(5, 16), [rank])
    own = [{k: v for k, v in m.state_dict().items() if "day" not in k} for m in (model, resumed)]
    assert_same_bits(*own)
    return own[0]


@pytest.mark.parametrize("shard", [[], ["bags.day_weight"]])
def test_replicas_train_like_one_process_and_resume(tmp_path, shard):
    assert_same_bits(*ranks.run(2, train_and_resume, tmp_path, shard))


def meet_trouble():
    rank = dist.get_rank()
    bags = distribute_tables(dynamic_bags(3, max_embeddings=3))
    for id in 1, 2, 3:
        bags.admit(batch_of(bags, [id]))
    loss = bags(*batch_of(bags, [1] if rank else [])).sum()  # which protects id 1 on both ranks
    bags.admit(batch_of(bags, [4]))
    assert rows_by_id(bags).keys() == {1, 3, 4}
    loss.backward()
    bags.zero_grad()

    forgotten = optim.Adagrad(bags.parameters())
    train_on(bags, forgotten, [4])
    before = snapshot(bags)
    with pytest.raises(ValueError if rank else RuntimeError, match="offsets" if rank else "rank 1"):
        bags.admit((torch.tensor([3]), torch.tensor([0, 1 + rank])))
    with pytest.raises(RuntimeError, match="too few"):
        bags.admit(batch_of(bags, [10 + rank, 20 + rank]))
    with pytest.raises(ValueError if rank else RuntimeError, match="stale" if rank else "rank 1"):
        bags.admit(batch_of(bags, [3, 9]), None if rank else forgotten)
    assert_same_bits(snapshot(bags), before)

    if rank == 0:
        bags.load_state_dict(dynamic_bags(3).state_dict())
    with pytest.raises(RuntimeError, match="differs from rank to rank"):
        bags.admit(batch_of(bags, [1]))

    with pytest.raises(ValueError, match="dynamic, so it can only be replicated"):
        distribute_tables(dynamic_bags(), ["t_weight"])
    with pytest.raises(ValueError, match="dynamic, so it cannot be sharded"):
        parallelize_module(dynamic_bags(), init_device_mesh("cpu", (2,)), EmbeddingBagsParallel({}))
    with pytest.raises(ValueError, match="min_count=3"):
        distribute_tables(dynamic_bags(min_count=2 + rank))
    torch.manual_seed(rank)
    tied = nn.ModuleList([dynamic_bags(), dynamic_bags()])
    tied[1].t_weight = tied[0].t_weight
    distribute_tables(tied)[0].admit(batch := batch_of(tied[0], [rank]))
    with pytest.raises(ValueError, match="tie t_vocabulary as well"):
        tied[1].admit(batch)
    sharded = dynamic_bags()
    sharded.admit(batch := batch_of(sharded, [rank]))
    fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
    for call in lambda: sharded.admit(batch), lambda: sharded(*batch):
        with pytest.raises(ValueError, match="dynamic, so it cannot be sharded"):
            call()
    frozen = Model()
    frozen.bags.requires_grad_(False)
    for unexchanged in Model(), frozen, copy.deepcopy(distribute_tables(Model())):
        unexchanged.bags.admit(batch := unexchanged.bags.pack(samples(1, rank)))
        with pytest.raises(RuntimeError, match="distribute_tables"):
            DistributedDataParallel(unexchanged)(batch)


def test_trouble_on_one_rank_reaches_all():
    ranks.run(2, meet_trouble)
