"""`resize` of a table that something else holds: hooks, a graph, other memory, or a thread."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import ONE_OF_EACH_AND_PORTABLE
from torch import nn
from torch.autograd.graph import get_gradient_edge

from dense_emb import EmbeddingBags, Table, optim

pytestmark = [ONE_OF_EACH_AND_PORTABLE, pytest.mark.usefixtures("small_heap")]


def make_bags(rows=2, **options):
    return EmbeddingBags({"a": Table(rows, 1, init_std=0)}, **options)


def loss_of(bags, *ids):
    return bags(*bags.pack({"a": [list(ids)]}).to(bags.a_weight.device)).sum()


def stepper(kind, weight):
    optimizer = kind([weight], lr=1)

    def step(*_):
        optimizer.step()
        optimizer.zero_grad()

    return step


def from_the_parameter(kind, weight):
    weight.register_post_accumulate_grad_hook(stepper(kind, weight))


def from_its_node(kind, weight):
    node = get_gradient_edge(weight).node
    node.register_hook(stepper(kind, weight))
    return node


def by_torch(kind, weight):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(kind, [weight], {"lr": 1})


def by_torchrec(kind, weight):
    module = pytest.importorskip("torchrec.optim.apply_optimizer_in_backward")
    with pytest.warns(DeprecationWarning):
        module.apply_optimizer_in_backward(kind, [weight], {"lr": 1})


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, optim.RowwiseAdagrad])
@pytest.mark.parametrize("attach", [from_the_parameter, from_its_node, by_torch, by_torchrec])
def test_an_optimizer_in_the_backward_trains_on(attach, kind):
    bags = make_bags()
    _held = attach(kind, bags.a_weight)
    for rows in 3, 4:
        loss_of(bags, 0).backward()
        bags.requires_grad_(rows == 3).resize("a", rows)
    loss_of(bags.requires_grad_(), 0, 3).backward()
    expected = [-1 - 2**-0.5 - 3**-0.5, 0, 0, -1]
    assert bags.a_weight.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_forgotten_fused_optimizer_grows_too(frozen, monkeypatch):
    monkeypatch.undo()  # the whole heap
    bags = make_bags()
    optimizer = torch.optim.Adagrad(bags.parameters(), lr=1, fused=True)
    (gc.freeze if frozen else gc.unfreeze)()
    bags.resize("a", 3)
    assert (gc.get_freeze_count() > 0) == frozen
    assert optimizer.state[bags.a_weight]["sum"].shape == (3, 1)


def test_a_hook_of_the_node_can_still_be_removed():
    bags, calls = make_bags(), []
    node = get_gradient_edge(bags.a_weight).node
    handle = node.register_prehook(calls.append)
    bags.resize("a", 3)
    loss_of(bags, 2).backward()
    handle.remove()
    loss_of(bags, 2).backward()
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
@pytest.mark.parametrize("sparse", [False, True])
def test_between_a_forward_and_its_backward(backend, kind, sparse):
    bags = make_bags(1, sparse=sparse, device=backend.device)
    optimizer, losses = kind(bags.parameters(), lr=1), []
    for rows in 2, 3:
        losses.append(loss_of(bags, 0, rows - 2))
        bags.resize("a", rows, optimizer)
    losses[0].backward()
    (losses[1] + loss_of(bags, 2)).backward()
    optimizer.step()
    assert bags.a_weight.tolist() == [[-3], [-1], [-1]]


def test_an_earlier_backward_that_cannot_be_right_raises():
    bags = make_bags(1)
    penalty = bags.a_weight.square().sum()
    bags.resize("a", 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()
    from_the_parameter(optim.SGD, bags.a_weight)
    loss = loss_of(bags, 0)
    bags.resize("a", 3)
    with pytest.raises(RuntimeError, match="resized between this backward and its forward"):
        loss.backward()
    assert not bags.a_weight.any()


def test_memory_that_others_see_is_refused(tmp_path):
    numpy = pytest.importorskip("numpy")
    flat = torch.zeros(9)
    mapped = numpy.memmap(tmp_path / "numpy", "float32", "w+", shape=(2,))
    for memory, why in [
        (torch.zeros(2).share_memory_(), "shared memory"),
        (torch.from_file(str(tmp_path / "torch"), shared=True, size=2), "memory-mapped"),
        (torch.from_numpy(mapped), "memory-mapped"),
        (flat[3:5], "larger buffer"),
    ]:
        bags = make_bags()
        bags.a_weight = nn.Parameter(memory.view(2, 1))
        with pytest.raises(ValueError, match=f"'a'.*{why}.*clone"):
            bags.resize("a", 3)
        assert bags.a_weight.data_ptr() == memory.data_ptr()
        bags.a_weight.data = bags.a_weight.data.clone()
        bags.resize("a", 3)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_table_that_was_only_read_from_a_file_grows(tmp_path, mmap):
    torch.save({"a_weight": torch.ones(2, 1)}, tmp_path / "file")
    bags = make_bags()
    bags.load_state_dict(torch.load(tmp_path / "file", mmap=mmap), assign=True)
    bags.resize("a", 3)
    assert bags.a_weight.tolist() == [[1], [1], [0]]


@pytest.mark.backends("cpu-baseline", "portable")
@pytest.mark.parametrize("work", ["lookup", "step"])
def test_while_another_thread_uses_the_table(backend, work):
    rows = 140_000  # 36 MB, which malloc returns to the system at once
    bags = EmbeddingBags({"a": Table(rows, 64, init_std=0)})
    batch = bags.pack({"a": torch.randint(rows, (100, 1000))})
    optimizer, started, ended = (
        optim.SGD(bags.parameters(), lr=0),
        *[threading.Event() for _ in "ab"],
    )

    def use():
        while not ended.is_set():
            try:
                output = bags(*batch)
                assert not output.any()
                if work == "step":
                    output.sum().backward()
                    optimizer.step()
            except (ValueError, TypeError, RuntimeError, IndexError):
                assert started.is_set()  # only a call that overlaps a change may be refused
            optimizer.zero_grad()
            started.set()

    with ThreadPoolExecutor(1) as thread:
        used = thread.submit(use)
        try:
            started.wait(60)
            for added in range(1, 6):
                bags.a_weight.data = torch.zeros_like(bags.a_weight)
                bags.resize("a", rows + added)
        finally:
            ended.set()
        used.result()


@pytest.mark.parametrize("by_resize", [False, True])
def test_a_gradient_is_freed_only_when_other_threads_can_no_longer_reach_it(by_resize):
    bags, seen = make_bags(), []
    optimizer = optim.SGD(bags.parameters())
    bags.a_weight.grad = torch.ones_like(bags.a_weight)
    weakref.finalize(bags.a_weight.grad, lambda: seen.append(bags.a_weight.grad))
    bags.resize("a", 9, optimizer) if by_resize else optimizer.zero_grad()
    assert len(seen) == 1
    assert seen[0] is bags.a_weight.grad
