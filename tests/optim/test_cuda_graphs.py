"""Lazy gradients across the edge of a CUDA graph's capture, and across streams.

The simulator stands in for a capture: a recorder notes each operator, and a replay runs them again
into the same tensors, with none of dense_emb's Python.
"""

import contextlib
import itertools

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import Model, Reference, Twin, assert_close, assert_same_parameters, is_lazy

from dense_emb import optim
from dense_emb._runtime import simulator

pytestmark = pytest.mark.backends("sim32", "gpu")

_captures = itertools.count(1)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and its own operators come here
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            if not op.is_view:
                again = op(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


@contextlib.contextmanager
def capture(backend):
    if backend.name == "gpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return
    simulator.simulate(32, capturing=next(_captures))
    try:
        with Recorder() as recorder:
            yield recorder
    finally:
        simulator.simulate(32)


@pytest.fixture
def training(backend):
    """Warmed up on a side stream, as a capture needs."""
    model = Model(backend.device)
    optimizer, batch = optim.SGD(model.bags.parameters(), lr=0.5), model.batch(0)
    with torch.cuda.stream(torch.cuda.Stream()) if backend.name == "gpu" else torch.enable_grad():
        model(*batch).backward()
        torch.cuda.synchronize() if backend.name == "gpu" else None
    model.zero_grad()
    return model, optimizer, batch


@pytest.mark.parametrize("passes", [1, 2])
def test_torchs_recipe_for_mixed_precision(backend, training, passes):
    model, optimizer, batch = training
    twin = Twin(model)
    reference = Reference(optim.SGD, twin.bags.parameters(), lr=0.5)
    scaler = torch.amp.GradScaler(backend.device.type)
    scaler.scale(torch.ones((), device=backend.device))
    with capture(backend) as graph:
        for _ in range(passes):
            scaler.scale(model(*batch)).backward()
    for seed in range(1, 5):
        batch[0].copy_(model.batch(seed)[0])
        graph.replay()
        scaler.unscale_(optimizer)
        norm = clip_grad_norm_(model.bags.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()

        twin.zero_grad()
        (passes * twin(*twin.batch(seed))).backward()
        assert_close(norm, clip_grad_norm_(twin.bags.parameters(), 0.5))
        reference.step()
        gradient, expected = model.bags.a_weight.grad, twin.bags.a_weight.grad
        assert_close(gradient.clone(), expected)
        assert_close(gradient.abs().max(), expected.abs().max())
        assert_close(gradient * 2, expected * 2)
        assert is_lazy(gradient)
    assert_same_parameters(model, twin)


def test_gradients_that_a_graphed_callable_hands_out_after_each_replay(backend, training):
    """`make_graphed_callables` captures `autograd.grad`, and returns aliases of its results."""
    model, optimizer, batch = training
    twin, tables = Twin(model), list(model.bags.parameters())
    reference = Reference(optim.SGD, twin.bags.parameters(), lr=0.5)
    with capture(backend) as graph:
        static = torch.autograd.grad(model(*batch), tables)

    class Graphed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *_: graph.replay() or tables[0].new_zeros(()))
        backward = staticmethod(lambda ctx, _: tuple(gradient.detach() for gradient in static))

    for seed in range(1, 5):
        batch[0].copy_(model.batch(seed)[0])
        kept = []  # autograd then copies the gradient
        with tables[0].register_hook(kept.append):
            Graphed.apply(*tables).backward()
        assert is_lazy(tables[1].grad)
        twin(*twin.batch(seed)).backward()
        for bags, stepping in (model.bags, optimizer), (twin.bags, reference):
            clip_grad_norm_(bags.parameters(), 0.1)
            stepping.step()
            stepping.zero_grad()
    assert_same_parameters(model, twin)


def test_changes_that_a_replay_would_not_undo_are_refused(backend, training):
    model, _, batch = training
    with capture(backend) as graph:
        model(*batch).backward()
    graph.replay()
    gradient = model.bags.a_weight.grad
    before = gradient.clone()
    for change in (
        gradient.zero_,
        lambda: gradient.clamp_(0, 1),
        lambda: gradient[0],
        lambda: model(*batch).backward(),
    ):
        with pytest.raises(RuntimeError, match=r"edge of a CUDA graph's capture.*lazy=False"):
            change()
    assert gradient.clone().equal(before)


@pytest.mark.backends("sim32")  # an error ends a real capture in errors of its own
@pytest.mark.parametrize("made_in_a_capture", [False, True])
def test_a_capture_cannot_add_to_an_earlier_gradient(backend, training, made_in_a_capture):
    model, optimizer, batch = training
    with capture(backend) if made_in_a_capture else contextlib.nullcontext():
        model(*batch).backward()
    refused = [lambda: model(*batch).backward()]
    refused += [] if made_in_a_capture else [optimizer.step, model.bags.a_weight.grad.norm]
    for use in refused:
        with capture(backend), pytest.raises(RuntimeError, match="edge of a CUDA graph's capture"):
            use()
    with capture(backend):
        optimizer.zero_grad(set_to_none=False)
        model(*batch).backward()
    assert is_lazy(model.bags.a_weight.grad)


@pytest.mark.backends("cpu-baseline", "gpu")
def test_record_stream_leaves_it_lazy(backend, training):
    model, _, batch = training
    model(*batch).backward()
    model.bags.a_weight.grad.record_stream(torch.Stream(device=backend.device))
    assert is_lazy(model.bags.a_weight.grad)


@pytest.mark.gpu
def test_a_side_stream_cannot_reuse_what_a_queued_step_still_reads():
    model, side = Model("cuda"), torch.cuda.Stream()
    twin, optimizer = Twin(model), optim.SGD(model.bags.parameters(), lr=0.5)
    batch = model.batch(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        model(*batch).backward()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    optimizer.step()
    optimizer.zero_grad()
    with torch.cuda.stream(side):
        spoilers = [torch.full([64], torch.nan, device="cuda") for _ in range(100)]
    twin(*twin.batch(0)).backward()
    Reference(optim.SGD, twin.bags.parameters(), lr=0.5).step()
    assert_same_parameters(model, twin)
    del spoilers
