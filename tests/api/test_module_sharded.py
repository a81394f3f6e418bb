"""`init_std`, `select` and `resize` on several ranks."""

import gc

import pytest
import ranks
import torch
import torch.distributed as dist
from parallel_models import make_bags, shard, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from dense_emb import EmbeddingBags, Table

IDS, OFFSETS = torch.tensor([1]), torch.tensor([0, 1])


def check_sharded_tables():
    bags = make_bags({"a": Table(1000, 100, init_std=0.1)}, {"x": "a", "y": "a"})
    early = bags.select(["x", "y"]).select(["y"])
    bags = shard(bags, {"a": "rows"})
    bags.reset_parameters()
    table = whole(bags.a_weight)
    assert table.std().item() == pytest.approx(0.1, rel=0.014)  # six standard errors

    for tower in early, bags.select(["y"]):
        assert tower.a_weight is bags.a_weight
        assert torch.equal(tower(*tower.pack({"y": [1, 999]})), table[[1, 999]])
    with pytest.raises(ValueError, match="'a' is sharded"):
        bags.resize("a", 2000)


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = EmbeddingBags({"a": Table(4, 2, init_std=0)}, {"x": "a", "y": "a"})
        self.x, self.y = self.bags.select(["x"]), self.bags.select(["y"])

    def forward(self):
        return self.x(IDS, OFFSETS) + self.y(IDS, OFFSETS)


def check_fsdp():
    cpu, mesh = torch.device("cpu"), init_device_mesh("cpu", (2,))
    for wrap in (
        lambda module: fully_shard(module, mesh=mesh),
        lambda module: FullyShardedDataParallel(module, device_id=cpu),
        lambda module: FullyShardedDataParallel(module, device_id=cpu, use_orig_params=True),
    ):
        model = wrap(Towers())
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model().sum().backward()
        optimizer.step()
        assert model().tolist() == [[-4, -4]]

        model = Towers()
        wrap(model.bags)
        with pytest.raises((TypeError, RuntimeError, ValueError), match=r"holds both|must be 2-D"):
            model()


def check_growth_inside_ddp():
    torch.manual_seed(dist.get_rank())
    bags = EmbeddingBags({"a": Table(2, 3)})
    wrapper = DistributedDataParallel(bags)
    optimizer = ZeroRedundancyOptimizer(bags.parameters(), torch.optim.Adagrad, lr=0.5)
    unrelated = DistributedDataParallel(torch.nn.Linear(1, 1))
    gc.freeze()
    bags.resize("a", 4, optimizer)
    with pytest.raises(RuntimeError, match=r"dense_emb.*resized.*Wrap the model again"):
        wrapper(IDS, OFFSETS)
    unrelated(torch.ones(1))

    again = DistributedDataParallel(wrapper.module)
    before = bags.a_weight.detach().clone()
    again(IDS + 1 + dist.get_rank(), OFFSETS).sum().backward()
    optimizer.step()
    torch.testing.assert_close(before - bags.a_weight, torch.tensor([[0, 0, 0.5, 0.5]] * 3).T)
    return bags.a_weight.tolist()


def on_each_rank():
    check_sharded_tables()
    check_fsdp()
    return check_growth_inside_ddp()


def test_selections_and_growth_on_two_ranks():
    first, second = ranks.run(2, on_each_rank)
    assert first == second
