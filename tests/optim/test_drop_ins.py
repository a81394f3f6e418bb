"""The optimizers on the tables of the FBGEMM and TorchRec drop-ins."""

import copy

import pytest
import torch
from torch import nn
from training import OPTIMIZERS, Reference, assert_close, is_lazy

import dense_emb
from dense_emb import optim
from dense_emb.compat import DenseTableBatchedEmbeddingBagsCodegen, PoolingMode

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")

OPTIONS = {"lr": 0.1, "weight_decay": 0.2}
BAGS = [[1, 3], [3], [0, 2], [], [3, 3], [1]]  # two for each of three features
FEATURE_TABLES = [0, 1, 0]


def batch(device):
    offsets = torch.tensor([0, *map(len, BAGS)], device=device).cumsum(0)
    return torch.tensor([id_ for bag in BAGS for id_ in bag], device=device), offsets


def reference_loss(tables, pooled=True):
    rows = [tables[FEATURE_TABLES[n // 2]][bag] for n, bag in enumerate(BAGS)]
    return sum((r.sum(0) if pooled else r).square().sum() for r in rows)


def two_steps(optimizer, loss):
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 2.0)
        optimizer.step()


def check(kind, module, loss, tables_of, *, pooled=True, lazy=True):
    twins = [nn.Parameter(table.detach().cpu().double()) for table in tables_of()]
    options = OPTIONS if kind is optim.SGD else OPTIONS | {"eps": 0.05}
    optimizer = kind(module.parameters(), **options, lazy=lazy)
    two_steps(optimizer, loss)
    two_steps(Reference(kind, twins, **options), lambda: reference_loss(twins, pooled))
    assert all(is_lazy(p.grad) == lazy for p in module.parameters())
    assert all(state["step"] == 2 for state in optimizer.state.values())
    for table, twin in zip(tables_of(), twins, strict=True):
        assert_close(table, twin)


def check_flat(kind, module, **options):
    inputs = batch(module.weights.device)
    tables_of = module.split_embedding_weights
    check(kind, module, lambda: module(*inputs).square().sum(), tables_of, **options)


def flat(backend, widths=(3, 5), **options):
    specs = [(5, widths[0]), (4, widths[1])]
    module = DenseTableBatchedEmbeddingBagsCodegen(specs, FEATURE_TABLES, use_cpu=True, **options)
    return module.to(backend.device)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_flat_parameter_trains_table_by_table(backend, kind, lazy):
    check_flat(kind, flat(backend), lazy=lazy)


def test_a_flat_parameter_without_pooling(backend):
    module = flat(backend, (3, 3), pooling_mode=PoolingMode.NONE)
    check_flat(optim.RowwiseAdagrad, module, pooled=False)


def test_a_flat_parameter_that_is_copied_or_replaced(backend):
    module = flat(backend)
    check_flat(optim.RowwiseAdagrad, copy.deepcopy(module))
    module.load_state_dict(flat(backend).state_dict(), assign=True)
    check_flat(optim.RowwiseAdagrad, module)
    module.weights = nn.Parameter(torch.randn_like(module.weights))
    check_flat(optim.RowwiseAdagrad, module)
    module.to("meta").to_empty(device=backend.device).reset_parameters()
    check_flat(optim.RowwiseAdagrad, module)


@pytest.mark.backends("cpu-baseline", "gpu")
def test_a_flat_parameter_under_torch_compile(backend):
    module = flat(backend)
    module.compile(backend="aot_eager", fullgraph=True)
    check_flat(optim.RowwiseAdagrad, module)


@pytest.mark.parametrize("converted", [False, True])
def test_the_torchrec_collection(backend, converted):
    torchrec = pytest.importorskip("torchrec")
    from dense_emb.torchrec import EmbeddingBagCollection

    configs = [
        torchrec.EmbeddingBagConfig(5, 3, "a", feature_names=["x", "z"]),
        torchrec.EmbeddingBagConfig(4, 5, "b", feature_names=["y"]),
    ]
    kind = torchrec.EmbeddingBagCollection if converted else EmbeddingBagCollection
    module = dense_emb.convert(kind(configs, device=backend.device))
    ids, offsets = batch(backend.device)
    features = torchrec.KeyedJaggedTensor(["x", "y", "z"], ids, offsets=offsets)

    def loss():
        return module(features).values().square().sum()

    check(optim.RowwiseAdagrad, module, loss, module.parameters)


@pytest.mark.parametrize("kind", [optim.SGD, optim.RowwiseAdagrad])
def test_one_flat_table_steps_alike_on_a_lazy_and_a_dense_gradient(backend, kind):
    stepped = []
    for lazy in True, False:
        torch.manual_seed(0)
        module = DenseTableBatchedEmbeddingBagsCodegen([(8, 4)], use_cpu=True).to(backend.device)
        optimizer = kind(module.parameters(), lazy=lazy, **OPTIONS)
        module(*batch(backend.device)).square().sum().backward()
        with pytest.raises(IndexError):
            module.weights.grad.norm(dim=1)
        optimizer.step()
        stepped.append(module.weights)
    assert_close(*stepped)
