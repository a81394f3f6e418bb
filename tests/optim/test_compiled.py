"""Lazy gradients under `torch.compile`."""

import pytest
import torch
from compiling import reset_compiler_on_torch_2_11
from models import make_bags, make_batch
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from training import Model, Reference, Twin, assert_close, assert_same_parameters, is_lazy

from dense_emb import optim
from dense_emb._ops.update_tables import UpdatePlan

pytestmark = pytest.mark.backends("cpu-baseline", "gpu")

OPTIONS = {"lr": 0.1, "eps": 0.1}


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.fixture
def source_counts(monkeypatch):
    """How many lookups each step has read."""
    counts, run = [], UpdatePlan.run

    def counting(plan, groups, sources, tensors):
        if groups[0].lr > 0:  # and not an addition to a dense gradient
            counts.append(len(sources))
        run(plan, groups, sources, tensors)

    monkeypatch.setattr(UpdatePlan, "run", counting)
    return counts


def one_lookup(model, first, second):
    return model(*first)


def two_lookups(model, first, second):
    return model(*first) * model(*second)


def checkpointed(model, first, second):
    return checkpoint(two_lookups, model, first, second, use_reentrant=False)


def with_a_penalty(model, first, second):
    return two_lookups(model, first, second) + model.bags.a_weight.square().mean()


@pytest.mark.parametrize(
    ("compiler", "loss", "sources"),
    [
        ("eager", one_lookup, 2),
        ("aot_eager", one_lookup, 2),
        ("aot_eager", checkpointed, 4),
        ("aot_eager", with_a_penalty, 5),
        ("inductor", two_lookups, 4),
    ],
)
def test_accumulating_and_clipping(backend, source_counts, compiler, loss, sources):
    def train(model, optimizer, loss):
        buffers = model.batch(0), model.batch(0)
        for step in range(2):
            optimizer.zero_grad()
            for part in range(2):
                for seed, (indices, _) in enumerate(buffers, 4 * step + 2 * part):
                    indices.copy_(model.batch(seed)[0])
                loss(model, *buffers).backward()
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    model = Model(backend.device)
    twin = Twin(model)
    optimizer = optim.Adagrad(model.bags.parameters(), **OPTIONS)
    train(model, optimizer, torch.compile(loss, backend=compiler, fullgraph=True))
    train(twin, Reference(optim.Adagrad, twin.bags.parameters(), **OPTIONS), loss)
    assert_same_parameters(model, twin)
    lazy = [is_lazy(p.grad) for p in model.bags.parameters()]
    assert lazy == [loss is not with_a_penalty, True, True]
    assert source_counts == [sources] * 2


def test_a_whole_step_in_one_compiled_function(backend):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(*batch).backward()
        model.bags.a_weight.grad.mul_(3)
        clip_grad_norm_(list(model.parameters()), 0.5)
        optimizer.step()

    model = Model(backend.device)
    twin = Twin(model)
    ours = optim.Adagrad(model.parameters(), **OPTIONS)
    theirs = Reference(optim.Adagrad, twin.parameters(), **OPTIONS)
    compiled = torch.compile(step, backend="aot_eager")
    for seed in range(2):
        compiled(model, ours, model.batch(seed))
        step(twin, theirs, twin.batch(seed))
    assert_same_parameters(model, twin)
    assert all(is_lazy(p.grad) for p in model.bags.parameters())


@pytest.mark.parametrize("sizes", [[2, 7, 3], [[2, 2, 2], [5, 3, 2], [2, 9, 9]]], ids=str)
def test_changing_batch_sizes_need_no_new_graph(backend, sizes):
    bags = make_bags(backend.device)
    twin = make_bags(backend.device, dtype=torch.float64)
    twin.load_state_dict(bags.state_dict())
    optimizer = optim.SGD(bags.parameters(), lr=0.5)
    compiled = torch.compile(bags, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, size in enumerate(sizes):
        batch = make_batch(backend.device, size, weighted=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            compiled(*batch).sum().backward()
        twin(*batch).sum().backward()
    assert all(is_lazy(p.grad) for p in bags.parameters())
    optimizer.step()
    for ours, theirs in zip(bags.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs - 0.5 * theirs.grad)


def test_a_graph_follows_the_optimizer_and_an_export_ignores_it(backend):
    model = Model(backend.device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    def gradient_is_lazy():
        reset_compiler_on_torch_2_11()
        model.zero_grad()
        compiled(*model.batch(0)).backward()
        return is_lazy(model.bags.a_weight.grad)

    assert not gradient_is_lazy()
    optimizer = optim.SGD(model.parameters())
    assert gradient_is_lazy()
    for strict in False, True:
        graph = torch.export.export(model, model.batch(0), strict=strict).graph
        assert graph.find_nodes(op="call_function", target=torch.ops.dense_emb.pool.default)
    del optimizer
    assert not gradient_is_lazy()


def test_compiled_autograd(backend):
    model = Model(backend.device)
    twin = Twin(model)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for seed in range(2):
        loss = model(*model.batch(seed))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        twin(*twin.batch(seed)).backward()
    optimizer.step()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert_same_parameters(model, twin)
