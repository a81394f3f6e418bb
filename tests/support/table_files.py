"""A small model whose tables are in files, beside its twin in memory."""

import torch
from torch import nn

import dense_emb

RULES = "SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"
WITH_OPTIMIZERS = "torch._dynamo"  # which a first optimizer would take seconds to import


def build(device="meta", dtype=None, rows=301, **options):
    options = {"padding_idx": 2, "init_std": 0.5} | options
    tables = {"items": dense_emb.Table(rows, 8, **options), "a/b": dense_emb.Table(5, 4)}
    bags = dense_emb.EmbeddingBags(tables, device=device, dtype=dtype, output_dtype=torch.float32)
    return nn.ModuleDict({"bags": bags, "head": nn.Linear(12, 1)})


def twin_of(model):
    twin = build("cpu", model.bags.items_weight.dtype)
    twin.load_state_dict(model.state_dict())
    return twin


def loss_of(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = {
        name: torch.randint(len(weight), (6, 3), generator=generator)
        for name, weight in model.bags.weights.items()
    }
    return model.head(model.bags(*model.bags.pack(ids))).square().mean()


def train(model, optimizer, seeds=(0, 1)):
    for seed in seeds:
        loss_of(model, seed).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def optimizer_for(model, rule="RowwiseAdagrad", **options):
    return getattr(dense_emb.optim, rule)(model.parameters(), lr=0.05, **options)


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def assert_same(ours, theirs):
    """Of two modules or two optimizers, bit for bit."""
    ours, theirs = (part.state_dict() for part in (ours, theirs))
    torch.testing.assert_close(ours.get("state", ours), theirs.get("state", theirs), rtol=0, atol=0)


def make_saved(folder, rule="RowwiseAdagrad"):
    """Returns a twin in memory of what it has trained and saved."""
    model = build()
    with dense_emb.TableFiles(model, folder, "x") as files:
        optimizer = optimizer_for(model, rule)
        train(model, optimizer)
        files.save(state_of(model, optimizer))
        return twin_of(model)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
