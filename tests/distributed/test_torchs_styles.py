"""`Embedding` under torch's `RowwiseParallel` and `ColwiseParallel`."""

import itertools

import pytest
import ranks
import torch
import torch.distributed as dist
from parallel_models import whole, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from training import OPTIMIZERS, Reference, is_lazy

import dense_emb
from dense_emb import optim
from dense_emb._runtime import libraries, simulator

STYLES = RowwiseParallel, ColwiseParallel
SHAPES = (11, 7), (2, 2)  # on three ranks, the last holds nothing of the second


def table(kind, shape=SHAPES[0], **options):
    """The padding row is not zero."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return kind.from_pretrained(weight, freeze=False, **options)


def sharded(style, shape=SHAPES[0], **options):
    """Takes and gives whole tensors."""
    plan = style(input_layouts=Replicate(), output_layouts=Replicate())
    return parallelize_module(table(dense_emb.Embedding, shape, **options), world(), plan)


def part(tensor, placement):
    return distribute_tensor(tensor, world(), [placement], src_data_rank=None).to_local()


def every_layout_gives_what_torch_gives():
    inputs = None, Replicate(), Shard(0), Shard(1)
    outputs = None, Replicate(), Shard(0), Shard(1), Shard(2)
    ids = torch.randint(11, (6, 6))
    for style, given, wanted, local in itertools.product(STYLES, inputs, outputs, [True, False]):
        results = []
        for kind in dense_emb.Embedding, nn.Embedding:
            plan = style(input_layouts=given, output_layouts=wanted, use_local_output=local)
            module = parallelize_module(table(kind, padding_idx=6), world(), plan)
            output = module(part(ids, plan.input_layouts[0]))
            output.sin().sum().backward()
            assert isinstance(output, DTensor) != local
            results.append((getattr(output, "placements", 0), output, module.weight.grad))
        assert results[0][0] == results[1][0]
        assert_close(*([whole(tensor) for tensor in result[1:]] for result in results))


def assert_same_pass(ours, exact, ids, call=None):
    output, expected = (ours if call is None else call)(ids), exact(ids.long())
    assert_close(output, expected.to(output.dtype))
    gradient = torch.randn_like(output)
    output.backward(gradient)
    expected.backward(gradient.double())


def options_give_what_one_process_gives():
    choices = {}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}
    for style, shape, options in itertools.product(STYLES, SHAPES, choices):
        ours, exact = sharded(style, shape, **options), table(nn.Embedding, shape, **options)
        exact.double()
        for sizes, dtype in ((), torch.int64), ((0,), torch.int64), ((2, 1, 4), torch.int32):
            assert_same_pass(ours, exact, torch.randint(shape[0], sizes, dtype=dtype))
        assert_close(whole(ours.weight.grad), exact.weight.grad.float())
        assert_close(whole(ours.weight), exact.weight.float())


def training_stays_lazy(backend=None):
    cases = [(RowwiseParallel, kind) for kind in OPTIMIZERS] + [(ColwiseParallel, optim.Adagrad)]
    for style, kind in cases[2::2] if backend else cases:
        ours, exact = sharded(style, padding_idx=6), table(nn.Embedding, padding_idx=6).double()
        optimizers = kind(ours.parameters(), lr=0.1), Reference(kind, exact.parameters(), lr=0.1)
        call = backend and torch.compile(ours, backend=backend, fullgraph=True)
        for _ in range(2):
            assert_same_pass(ours, exact, torch.tensor([[6, 0, 10], [5, 5, 7]]), call)
            assert_same_pass(ours, exact, torch.randint(11, (2, 3)), call)
            for module, optimizer in zip((ours, exact), optimizers, strict=True):
                nn.utils.clip_grad_norm_(module.parameters(), 0.5)
                optimizer.step()
            assert is_lazy(ours.weight.grad.to_local())
            assert_close(whole(ours.weight), exact.weight.float())
            for optimizer in optimizers:
                optimizer.zero_grad()


def a_partial_output_and_a_partial_gradient():
    plan = RowwiseParallel(
        input_layouts=Replicate(), output_layouts=Partial(), use_local_output=False
    )
    ours, ids = parallelize_module(table(dense_emb.Embedding), world(), plan), torch.arange(11)
    output = ours(ids)
    assert_close(whole(output), table(nn.Embedding).weight)
    gradient = DTensor.from_local(torch.randn(11, 7) * dist.get_rank(), world(), [Partial()])
    output.backward(gradient)
    assert_close(whole(ours.weight.grad), whole(gradient))


def an_overflow_on_one_rank_skips_every_step():
    ours, scale = sharded(RowwiseParallel), nn.Parameter(distribute_tensor(torch.ones(1), world()))
    optimizer, scaler = optim.SGD([scale, ours.weight], lr=0.1), torch.amp.GradScaler("cpu")
    loss = (ours(torch.tensor([0, 10])) * torch.tensor([[1], [1e36]])).sum()
    scaler.scale(loss + scale.to_local().sum()).backward()
    scaler.step(optimizer)
    assert torch.equal(whole(ours.weight), table(nn.Embedding).weight)
    assert scale.to_local() == 1


def bad_input_raises_on_every_rank():
    for style in STYLES:
        for shape, options, bad in itertools.product(SHAPES, [{}, {"max_norm": 0.1}], [-1, 11]):
            ours = sharded(style, shape, **options)
            with pytest.raises(IndexError, match=str(bad)):
                ours(torch.tensor([0, bad]))
            assert torch.equal(whole(ours.weight), table(nn.Embedding, shape).weight)
        with pytest.raises(TypeError, match="int32 or"):
            sharded(style, max_norm=1.0)(torch.tensor([0.5]))
        with pytest.raises(ValueError, match="sparse is True"):
            sharded(style, sparse=True)(torch.tensor([0]))
    ids = distribute_tensor(torch.tensor([0]), world())
    with pytest.raises(ValueError, match="weight must be one"):
        table(dense_emb.Embedding)(ids)
    with pytest.raises(ValueError, match="sharded or replicated"):
        dense_emb.embedding(ids, DTensor.from_local(torch.ones(2, 2), world(), [Partial()]))


def on_ranks():
    every_layout_gives_what_torch_gives()
    options_give_what_one_process_gives()
    training_stays_lazy()
    a_partial_output_and_a_partial_gradient()
    an_overflow_on_one_rank_skips_every_step()
    bad_input_raises_on_every_rank()


@pytest.mark.parametrize("size", [2, 3])
def test_the_styles_give_what_they_give_with_torchs_module(size):
    ranks.run(size, on_ranks)


def test_compiled():
    ranks.run(2, training_stays_lazy, "aot_eager", fresh=True)  # where it is the first call


def simulated():
    simulator.simulate(32)
    options_give_what_one_process_gives()
    training_stays_lazy()


@pytest.mark.skipif("sim" not in libraries.built(), reason="needs the simulator")
def test_the_gpu_code_reads_shards():
    ranks.run(3, simulated)


def on_a_2d_mesh():
    mesh, ids = init_device_mesh("cpu", (2, 2)), torch.randint(11, (5, 3))
    for placements in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
        exact = table(nn.Embedding, padding_idx=6).double()
        weight = distribute_tensor(exact.weight.detach(), mesh, placements).requires_grad_()
        output = dense_emb.embedding(distribute_tensor(ids, mesh, [Shard(0), Shard(1)]), weight, 6)
        for dim, placement in enumerate(placements):
            assert output.placements[dim].is_shard(dim) == placement.is_replicate()
        assert_close(whole(output), exact(ids))
        whole(output).sin().sum().backward()
        exact(ids).sin().sum().backward()
        assert_close(whole(weight.grad), exact.weight.grad)


def test_any_placements_on_a_2d_mesh():
    ranks.run(4, on_a_2d_mesh)
