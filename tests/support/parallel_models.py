"""The module, plans and batches that the tests on several ranks share."""

import lookups
import ranks
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import dense_emb
from dense_emb import Table
from dense_emb.distributed import EmbeddingBagsParallel

ranks.preload("dense_emb.distributed", "torch.distributed.fsdp")

# No size divides by both two and three. On three ranks, the last holds no row of `tiny`, and no
# column of `users` or `tiny`.
TABLES = {
    "users": Table(11, 4, padding_idx=-1),
    "items": Table(13, 7, mode="mean", padding_idx=2),
    "tiny": Table(2, 1, mode="mean"),
    "unread": Table(5, 3),
}
FEATURES = {"history": "items", "user": "users", "flag": "tiny", "item": "items"}
PLANS = {
    "rows": dict.fromkeys(TABLES, "rows"),
    "columns": dict.fromkeys(TABLES, "columns"),
    "mixed": {"users": "rows", "tiny": "columns"},
    "swapped": {"users": "columns", "items": "rows"},
    "none": {},
}


def make_bags(tables=TABLES, features=FEATURES, **options):
    """The same weights on every rank, and in every call."""
    torch.manual_seed(1)
    return dense_emb.EmbeddingBags(tables, features, **options)


def world():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard(bags, plan, mesh=None, **options):
    plan = PLANS[plan] if isinstance(plan, str) else plan
    return parallelize_module(bags, mesh or world(), EmbeddingBagsParallel(plan), **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def random_batch(seed, sizes=5, *, weighted=True, tables=TABLES, features=FEATURES):
    """`sizes` is a fixed batch's size, or a variable batch's `batch_sizes`."""
    torch.manual_seed(seed)
    batch_sizes = None if isinstance(sizes, int) else sizes
    counts = [int(torch.tensor(size).sum()) for size in batch_sizes or [sizes] * len(features)]
    lengths = [torch.randint(6, (count,)) for count in counts]
    rows = [tables[name].num_embeddings for name in features.values()]
    ids = [torch.randint(limit, (int(n.sum()),)) for limit, n in zip(rows, lengths, strict=True)]
    indices, offsets = torch.cat(ids), lookups.offsets_of(torch.cat(lengths).tolist())
    weights = torch.randn(len(indices), requires_grad=True) if weighted else None
    return dense_emb.Batch(indices, offsets, weights, batch_sizes)


def loss_of(output):
    """Its gradient differs from element to element, and depends on the output."""
    return (output.flatten() * torch.linspace(-1, 1, output.numel())).sin().sum()


def step(model, optimizer, batches):
    optimizer.zero_grad()
    (sum(loss_of(model(*batch)) for batch in batches) / len(batches)).backward()
    optimizer.step()


def assert_trains_alike(model, single, batches_of_step, own=0):
    """Trains `model` on batch number `own` of each step, and `single` on all of them."""
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, single)]
    for batches in batches_of_step:
        with torch.no_grad():
            torch.testing.assert_close(model(*batches[own]), single(*batches[own]))
        step(model, optimizers[0], [batches[own]])
        step(single, optimizers[1], batches)
        for ours, expected in zip(model.parameters(), single.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), expected.grad)
            torch.testing.assert_close(whole(ours), expected)


def assert_freshly_drawn(bags):
    """Padding rows are zero, no other value repeats, and all ranks agree on the tables."""
    drawn = []
    for name, weight in bags.weights.items():
        table = whole(weight).detach()
        first = table.clone()
        dist.broadcast(first, 0)
        assert table.equal(first), name
        padding = TABLES[name].padding_idx
        zero_rows = (table == 0).all(1).nonzero().flatten().tolist()
        assert zero_rows == ([] if padding is None else [padding % len(table)]), name
        drawn.append(table[table != 0])
    values = torch.cat(drawn)
    assert len(values.unique()) == len(values)
    assert 0.7 < values.std() < 1.3
