"""Any replica can publish a model's changes. A shard cannot."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from publishing import bits_of
from torch import nn
from torch.distributed.fsdp import fully_shard

import dense_emb
from dense_emb import Changes, Table
from dense_emb.distributed import distribute_tables


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = dense_emb.EmbeddingBags(
            {"user": Table(2, 4, dynamic=True), "item": Table(30, 4)}
        )
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        return self.head(self.bags(*batch))


def publish_on_each_rank():
    model = distribute_tables(Model())
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = dense_emb.optim.SGD(model.parameters(), lr=0.1)
    changes, served = Changes(wrapped), dense_emb.quantize(model)
    versions = [changes.version]
    for step in range(2):
        ids = torch.arange(3) + 10 * step + dist.get_rank()
        batch = model.bags.pack({"user": ids, "item": ids})
        model.bags.admit(batch, optimizer)
        wrapped(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 or step == 1:  # it needs no other rank
            versions.append(dense_emb.apply_changes(served, changes.take(), versions[-1]))
    assert bits_of(served) == bits_of(dense_emb.quantize(model))

    plain = nn.Sequential(dense_emb.Embedding(8, 2))
    with pytest.raises(ValueError, match=r"0\.weight is sharded.*Keep a whole model"):
        Changes(distribute_tables(copy.deepcopy(plain), shard=["0.weight"]))
    with pytest.raises(ValueError, match="the model is sharded"):
        Changes(fully_shard(plain, mesh=dist.device_mesh.init_device_mesh("cpu", (2,))))
    return versions[0], versions[-1]


def test_replicas_agree_and_shards_are_refused():
    first, second = ranks.run(2, publish_on_each_rank)
    assert first == second
    assert first[0] != first[1]


def publish_torchrecs_shards():
    import sharded_collections

    sharded = sharded_collections.shard(sharded_collections.Model(), ["row_wise"] * 4)
    with pytest.raises(ValueError, match="bags is sharded"):
        Changes(sharded)


def test_torchrecs_shards_are_refused():
    pytest.importorskip("torchrec")
    ranks.run(2, publish_torchrecs_shards)
