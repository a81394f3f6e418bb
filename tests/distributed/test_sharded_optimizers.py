"""`dense_emb.optim` on DTensors gives what it gives in one process, or refuses."""

import itertools

import lookups
import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from parallel_models import TABLES, loss_of, make_bags, random_batch, shard, whole, world
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from training import OPTIMIZERS, Reference, is_lazy

from dense_emb import Table, optim
from dense_emb._runtime import libraries, simulator

BY_ROWS = {"users": "rows", "items": "rows", "tiny": "rows"}  # and one replicated
CASES = [
    *((BY_ROWS, kind, {"weight_decay": 0.1}) for kind in OPTIMIZERS),
    *itertools.product(["columns", "swapped"], [optim.SGD, optim.Adagrad], [{}]),
]
SIZES = [5, [[2, 0], [1, 3], [0, 0], [4, 1]], 0, 3]


def masked_loss(output):
    """Leaves some rows a gradient of zeros in only some ranks' columns."""
    return loss_of(output * (torch.arange(output.shape[-1]) % 7 > 3))


def exact_copy(batch):
    weights = batch.per_sample_weights
    return batch._replace(per_sample_weights=None if weights is None else weights.double())


def assert_still_lazy(bags):
    """An empty column shard has no lookup of its own."""
    shards = [weight.grad.to_local() for weight in bags.parameters()]
    assert [is_lazy(gradient) for gradient in shards] == [s.shape[1] > 0 for s in shards]


def assert_same_tables(bags, exact):
    for ours, expected in zip(bags.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(whole(ours), expected.float())


def train_beside_float64(plan, kind, options, tables=TABLES, weighted=True):
    bags, exact = shard(make_bags(tables), plan), make_bags(tables).double()
    ours = kind(bags.parameters(), lr=0.1, **options)
    reference = Reference(kind, exact.parameters(), lr=0.1, **options)
    scaler = torch.amp.GradScaler("cpu")
    for step, sizes in enumerate(SIZES):
        ours.zero_grad(set_to_none=step % 2 == 0)
        reference.zero_grad()
        for seed in step, step + 10:
            batch = random_batch(seed, sizes, weighted=weighted)
            scaler.scale(masked_loss(bags(*batch))).backward()
            masked_loss(exact(*exact_copy(batch))).backward()
        scaler.unscale_(ours)
        # torch has no largest element for an empty column shard.
        order = [2, 1, 2, "inf" if plan == BY_ROWS else 2][step]
        norm, expected = (clip_grad_norm_(m.parameters(), 0.25, order) for m in (bags, exact))
        assert expected > 0.25 or sizes == 0
        torch.testing.assert_close(whole(norm), expected.float())
        scaler.step(ours)
        scaler.update()
        reference.step()
        assert_still_lazy(bags)
        assert_same_tables(bags, exact)


def train_in_16_bits(model, optimizer, seeds):
    """The output's gradient is given, and adds up exactly, so only the rounding is in question."""
    for seed in seeds:
        optimizer.zero_grad()
        output = model(*random_batch(seed, weighted=False))
        output.backward(torch.randint_like(output, -4, 5))
        optimizer.step()


SUMMED = {name: Table(t.num_embeddings, t.embedding_dim) for name, t in TABLES.items()}


def in_16_bits(route, kind, dtype=torch.bfloat16, **options):
    model = make_bags(SUMMED, dtype=dtype)
    if route == "fsdp":
        model = fully_shard(model, mesh=world())
    elif route == "ddp":
        model = DistributedDataParallel(model)
    elif route == "2-D":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = fully_shard(shard(model, {"items": "rows"}, mesh["tp"]), mesh=mesh["dp"])
    elif route is not None:
        model = shard(model, route)
    return model, kind(model.parameters(), **{"lr": 0.013, "seed": 7} | options)


def everything(model, optimizer):
    state = optimizer.state
    tensors = [t for w in model.parameters() for t in (w, *map(state[w].get, sorted(state[w])))]
    return [whole(tensor).detach().clone() for tensor in tensors]


def assert_same_bits(first, second):
    pairs = zip(everything(*first), everything(*second), strict=True)
    assert all(a.equal(b) and a.dtype == b.dtype for a, b in pairs)


def assert_rounds_as_one_process(route, kind, dtype):
    runs = [in_16_bits(r, kind, dtype) for r in (route, None)]
    other_seed = in_16_bits(None, kind, dtype, seed=8)
    for run in *runs, other_seed:
        train_in_16_bits(*run, range(2))
    assert_same_bits(*runs)
    assert not lookups.same_bits(everything(*runs[0])[0], everything(*other_seed)[0])


def refusals():
    bags = shard(make_bags(), "mixed")
    for kind, options, name in (
        (optim.RowwiseAdagrad, {}, "RowwiseAdagrad"),
        (optim.SparseAdam, {}, "SparseAdam"),
        (optim.SGD, {"weight_decay": 0.1}, "weight_decay"),
    ):
        with pytest.raises(ValueError, match=f"by columns, but {name} needs whole rows"):
            kind(bags.parameters(), **options)
    optimizer = optim.Adagrad(bags.parameters())
    before = everything(bags, optimizer)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    loss_of(bags(*random_batch(0))).backward()
    with pytest.raises(ValueError, match="weight_decay needs whole rows"):
        optimizer.step()
    for other in make_bags(), shard(make_bags(), "swapped"):
        with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
            optimizer.load_state_dict(optim.Adagrad(other.parameters()).state_dict())
    assert all(map(torch.equal, everything(bags, optimizer), before))


def an_overflow_on_one_rank():
    """In the first row of `items`, which follows a table that may be replicated."""
    routes = [shard(make_bags(), plan) for plan in ("rows", {"items": "rows"}, "swapped")]
    for bags in *routes, fully_shard(make_bags(), mesh=world()):
        scale = torch.nn.Parameter(torch.ones(()))
        optimizer = optim.SGD([scale, *bags.parameters()], lr=1)
        scaler, before = torch.amp.GradScaler("cpu"), [whole(p).clone() for p in bags.parameters()]
        output = bags(*bags.pack({"history": [[0]], "user": [[0]], "flag": [[0]], "item": [[12]]}))
        scaler.scale(output[0, 0] * 1e38 + output.sum() * scale).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), scale.item()) == (2**15, 1)
        assert all(map(torch.equal, map(whole, bags.parameters()), before))


# The optimizer, the route that saves it on two ranks, and those that load it on three.
MOVES = [
    (optim.Adagrad, "mixed", ["swapped", "fsdp", None]),
    (optim.RowwiseAdagrad, "rows", [BY_ROWS, "none", None]),
    (optim.SparseAdam, "fsdp", ["rows"]),
    (optim.SGD, "columns", ["rows"]),
]


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def on_two_ranks(folder):
    refusals()
    an_overflow_on_one_rank()
    for route in "fsdp", "ddp":
        assert_rounds_as_one_process(route, optim.RowwiseAdagrad, torch.bfloat16)
    for kind, route, _ in MOVES:
        run = in_16_bits(route, kind)
        train_in_16_bits(*run, range(2))
        dcp.save(state_of(*run), checkpoint_id=folder / kind.__name__)


def on_three_ranks(folder):
    for plan, kind, options in CASES:
        print(plan, kind, options)
        train_beside_float64(plan, kind, options)
    with_max = TABLES | {"items": Table(13, 7, "max")}
    train_beside_float64("columns", optim.Adagrad, {}, with_max, weighted=False)
    assert_rounds_as_one_process("rows", optim.SparseAdam, torch.float16)
    assert_rounds_as_one_process("columns", optim.Adagrad, torch.bfloat16)

    for kind, _, routes in MOVES:
        single = in_16_bits(None, kind)
        train_in_16_bits(*single, range(4))
        for route in routes:
            print(kind, "loaded as", route)
            run = in_16_bits(route, kind, lr=1, seed=0)
            state = state_of(*run)
            dcp.load(state, checkpoint_id=folder / kind.__name__)
            set_state_dict(
                *run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            if route == "fsdp":  # whose mean of three equal gradients is not exact
                saved = in_16_bits(None, kind)
                train_in_16_bits(*saved, range(2))
                assert_same_bits(run, saved)
            else:
                train_in_16_bits(*run, range(2, 4))
                assert_same_bits(run, single)


def test_training_clipping_rounding_and_checkpoints_match_one_process(tmp_path):
    pytest.importorskip("numpy", reason="torch needs numpy to save a checkpoint from several ranks")
    ranks.run(2, on_two_ranks, tmp_path)
    ranks.run(3, on_three_ranks, tmp_path)


def simulated():
    simulator.simulate(32)
    train_beside_float64(BY_ROWS, optim.RowwiseAdagrad, {"weight_decay": 0.1})
    assert_rounds_as_one_process("swapped", optim.Adagrad, torch.bfloat16)


@pytest.mark.skipif("sim" not in libraries.built(), reason="needs the simulator")
def test_the_gpu_code_updates_shards():
    ranks.run(2, simulated)


def test_fsdp_over_row_shards_rounds_as_one_process():
    ranks.run(4, assert_rounds_as_one_process, "2-D", optim.RowwiseAdagrad, torch.bfloat16)
