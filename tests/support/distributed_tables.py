"""A model for `distribute_tables`, beside its twin: one float64 process on all ranks' batches."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import Reference

import dense_emb
from dense_emb import Table, optim
from dense_emb.distributed import distribute_tables

# Between them they take every form in which a gradient is sent.
TABLES = {
    "long": Table(101, 3, "sum", padding_idx=60),
    "mean": Table(50, 4, "mean", padding_idx=0),
    "max": Table(41, 2, "max", padding_idx=-1),
    "single": Table(97, 5),
    "tiny": Table(2, 3),
}
FEATURES = {name: name for name in TABLES} | {"again": "long"}
LENGTHS = {"long": 6, "mean": 4, "max": 4, "single": 1, "tiny": 3, "again": 2}
OPTIONS = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.01}
SHARDS = {
    "replicated": [],
    "mixed": ["bags.mean_weight", "bags.long_weight"],
    "sharded": [f"bags.{name}_weight" for name in TABLES] + ["sequence.weight"],
}


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bags = dense_emb.EmbeddingBags(TABLES, FEATURES, output_dtype=torch.float32, **options)
        self.sequence = dense_emb.Embedding(30, 2, padding_idx=20, **options)
        self.head = nn.Linear(22, 1, device=options.get("device"))

    def pool(self, bags):
        return self.bags(*self.bags.pack(bags).to(self.head.weight.device))

    def read(self, ids):
        return self.sequence(ids.to(self.head.weight.device)).float()

    def forward(self, bags, ids):
        """The sum of the samples' losses."""
        return self.head(torch.cat([self.pool(bags), self.read(ids).sum(1)], 1)).square().sum() / 8


class Twin(Model):
    """In torch's own operators."""

    def __init__(self, state):
        super().__init__()
        self.double().load_state_dict(state)

    def pool(self, bags):
        blocks = []
        for feature, name in FEATURES.items():
            table, weight = TABLES[name], self.bags.weights[name]
            padding = (
                None if table.padding_idx is None else table.padding_idx % table.num_embeddings
            )
            reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[table.mode]
            rows = [weight[[i for i in bag if i != padding]] for bag in bags[feature]]
            pooled = [reduce(own, 0) if len(own) else own.sum(0) for own in rows]
            blocks.append(torch.stack(pooled) if pooled else weight[:0])
        return torch.cat(blocks, 1)

    def read(self, ids):
        return nn.functional.embedding(ids, self.sequence.weight, padding_idx=20)


def batch(seed, rank):
    """Of another size on each rank, and sometimes empty."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    size = (4, 0, 7, 3)[(seed + rank) % 4]

    def draw(limit, *shape):
        return torch.randint(limit, shape, generator=generator)

    def bags(feature):
        rows, most = TABLES[FEATURES[feature]].num_embeddings, LENGTHS[feature]
        return [draw(rows, 1 if most == 1 else int(draw(most + 1))).tolist() for _ in range(size)]

    return {feature: bags(feature) for feature in FEATURES}, draw(30, size, 3)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def whole_state(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


class Pair:
    """A distributed model and its twin, each with an optimizer."""

    def __init__(self, plan, kind=optim.RowwiseAdagrad, **options):
        torch.manual_seed(0)
        first_values = copy.deepcopy(Model(**options).state_dict())
        torch.manual_seed(dist.get_rank())
        self.model = distribute_tables(Model(**options).to(device()), SHARDS[plan])
        self.wrapped = DistributedDataParallel(self.model)
        self.twin = Twin(first_values)
        self.optimizer = kind(self.model.parameters(), **OPTIONS)
        self.reference = Reference(kind, self.twin.parameters(), **OPTIONS)

    def backward(self, seed, factor=1.0):
        """DDP's convention is the mean over the ranks."""
        ranks = dist.get_world_size()
        (self.wrapped(*batch(seed, dist.get_rank())) * factor).backward()
        (sum(self.twin(*batch(seed, rank)) for rank in range(ranks)) / ranks).backward()

    def step(self):
        for optimizer in self.optimizer, self.reference:
            optimizer.step()
            optimizer.zero_grad()

    def check(self, tolerance=1e-5):
        ours, theirs = whole_state(self.model), whole_state(self.twin)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)
        assert_same_on_every_rank(ours)


def assert_same_on_every_rank(tensors):
    for name, tensor in tensors.items():
        first = tensor.to(device(), copy=True)
        dist.broadcast(first, 0)
        assert first.cpu().equal(tensor), name
