"""A call like the last one rebuilds nothing, and a plan notices every change."""

import copy
import gc
import io
import weakref

import pytest
import torch
from lookups import assert_equal
from torch import nn
from training import Model, Reference, Twin, assert_close, assert_same_parameters, is_lazy

import dense_emb
from dense_emb import _C, compat, optim
from dense_emb.optim import _base

pytestmark = pytest.mark.backends("cpu-baseline", "gpu")

OPTIONS = {"lr": 0.1, "eps": 0.1}


@pytest.fixture
def plans_made(monkeypatch):
    made = []

    def count(owner, name):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(name) or make(*given))

    count(_C, "Plan")
    count(_base, "StepPlan")
    return made


def step(model, optimizer, seed=0):
    model(*model.batch(seed)).backward()
    optimizer.step()
    model.zero_grad()


def test_training_with_a_scheduler_and_clipping_makes_no_new_plan(backend, plans_made):
    model = Model(backend.device)
    optimizer = optim.RowwiseAdagrad(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for seed in range(4):
        plans_made.clear()
        model(*model.batch(seed)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        assert ("StepPlan" in plans_made) == (seed == 0)
        assert ("Plan" in plans_made) == (seed == 0)


def test_every_kind_of_module_keeps_its_plan(backend, plans_made):
    ids = backend.tensor([[0, 1], [1, 1]])
    flat = ids.flatten(), backend.tensor([0, 2, 4])
    bags = dense_emb.EmbeddingBags({"a": dense_emb.Table(2, 1)}, {"x": "a", "y": "a"})
    calls = [
        (bags, flat),
        (bags.select(["y"]), flat),
        (bags.select(["y", "x"]), (*flat, None, [1, 1])),
        (dense_emb.quantize(bags), flat),
        (dense_emb.EmbeddingBag(2, 1), [ids]),
        (dense_emb.Embedding(2, 1, padding_idx=0), [ids]),
        (compat.DenseTableBatchedEmbeddingBagsCodegen([(2, 1)]), flat),
    ]
    for is_first in True, False:
        plans_made.clear()
        for module, arguments in calls:
            output = module.to(backend.device)(*arguments)
            if output.requires_grad:
                output.sum().backward()
        assert bool(plans_made) == is_first


def replace_table(model, optimizer):
    old = model.bags.b_weight
    model.bags.b_weight = new = nn.Parameter(old.detach() * 2)
    parameters = optimizer.param_groups[0]["params"]
    parameters[[p is old for p in parameters].index(True)] = new


def replace_data(model, _):
    model.bags.a_weight.data = model.bags.a_weight.data.T.contiguous().T * 0.5
    model.head.bias.data = model.head.bias.data + 1


def grow(model, optimizer):
    model.bags.resize("a", 30, None if isinstance(optimizer, Reference) else optimizer)
    model.bags.a_weight.detach()[23:] = 1


def load(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    step(model, optimizer, 5)
    optimizer.load_state_dict(saved)


def add_group(model, optimizer):
    optimizer.add_param_group({"params": [model.bags.c_weight], "lr": 0.5})


def set_option(name, value):
    return lambda _, optimizer: optimizer.param_groups[0].update({name: value})


CHANGES = {
    "replaced table": replace_table,
    "replaced data": replace_data,
    "cast": lambda model, _: model.double(),
    "moved": lambda model, _: model.cpu(),
    "resized": grow,
    "frozen": lambda model, _: model.bags.a_weight.requires_grad_(False),
    "tied": lambda model, _: setattr(model.bags, "b_weight", model.bags.a_weight),
    "loaded state": load,
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "new group": add_group,
    "reordered": lambda _, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "rate": set_option("lr", 0.7),
    "rate as a tensor": set_option("lr", torch.tensor(0.5, dtype=torch.float64)),
    "decay": set_option("weight_decay", 0.3),
    "eps": set_option("eps", 2.0),
    "betas": set_option("betas", (0.5, 0.6)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_notices(backend, change):
    model = Model(backend.device)
    twin = Twin(model)
    for side, make in (
        (model, optim.SparseAdam),
        (twin, lambda *p, **o: Reference(optim.SparseAdam, *p, **o)),
    ):
        trained = [p for p in side.parameters() if p is not side.bags.c_weight]
        optimizer = make(trained, **OPTIONS)
        for seed in range(4):
            if seed == 2:
                CHANGES[change](side, optimizer)
            step(side, optimizer, seed)
    assert_same_parameters(model, twin)


def test_options_that_are_changed_in_place(backend):
    model = Model(backend.device)
    twin, results = Twin(model), []
    for side in model, twin:
        options = {"lr": torch.tensor(0.125), "betas": [0.9, 0.99], "eps": 0.1}
        kind = optim.SparseAdam
        tables = side.parameters()
        optimizer = kind(tables, **options) if side is model else Reference(kind, tables, **options)
        step(side, optimizer)
        options["lr"].fill_(0.5)
        options["betas"][0] = 0.25
        step(side, optimizer, 1)
        results.append(side.bags.a_weight)
    assert_close(*results)


def test_a_lookup_notices_its_options_its_optimizer_and_its_tables_shape(backend):
    bags = dense_emb.EmbeddingBags({"a": dense_emb.Table(2, 1)}, device=backend.device)
    batch = backend.tensor([1, 1]), backend.tensor([0, 2])

    def gradient():
        return torch.autograd.grad(bags(*batch).sum(), bags.a_weight)[0]

    assert not is_lazy(gradient())
    optimizer = optim.SGD(bags.parameters())
    assert is_lazy(gradient())
    del optimizer
    assert not is_lazy(gradient())
    bags.sparse = True
    assert gradient().is_sparse
    bags.output_dtype = torch.bfloat16
    assert bags(*batch).dtype == torch.bfloat16
    bags.spare_indices = True
    bags.a_weight.data = backend.tensor([[1.0, 2], [3, 4], [5, 6]]).half()
    assert_equal(bags(backend.tensor([2, 7]), backend.tensor([0, 1])), [[5, 6]])


def test_a_list_of_a_layout_that_is_changed_in_place(backend):
    module = compat.DenseTableBatchedEmbeddingBagsCodegen([(1, 1), (1, 1)]).to(backend.device)
    batch = backend.tensor([0, 0]), backend.tensor([0, 1, 2])
    before = module(*batch)
    module.feature_table_map.reverse()
    assert_equal(module(*batch), before.flip(1))


def test_a_backward_outlives_its_plan(backend):
    bag = dense_emb.EmbeddingBag(3, 1, mode="sum", device=backend.device)
    output = bag(backend.tensor([[0, 1, 1]]))
    bag.mode = "mean"
    bag(backend.tensor([[2]]))
    output.sum().backward()
    assert_equal(bag.weight.grad, [[1], [2], [0]])


def test_plans_keep_no_state_or_table_alive_and_are_not_stored(backend):
    model = Model(backend.device)
    model.one_table = dense_emb.EmbeddingBag(3, 1, device=backend.device)
    model.one_table(backend.tensor([[1]]))
    optimizer = optim.Adagrad(model.parameters())
    step(model, optimizer)
    file = io.BytesIO()
    torch.save([model, optimizer], file)
    assert b"Plan" not in file.getvalue()
    sums = weakref.ref(optimizer.state[model.bags.a_weight]["sum"])
    optimizer.state.clear()
    assert sums() is None
    table = weakref.ref(model.bags.a_weight)
    model.bags.a_weight = nn.Parameter(model.bags.a_weight.detach().clone())
    del optimizer
    gc.collect()
    assert table() is None
