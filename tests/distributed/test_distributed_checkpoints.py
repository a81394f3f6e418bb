"""A checkpoint moves between plans and numbers of ranks, and brings nothing but values."""

import itertools

import lookups
import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from parallel_models import make_bags, random_batch, shard, step, whole, world
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dense_emb.optim import SparseAdam

pytest.importorskip("numpy", reason="torch needs numpy to save a checkpoint from several ranks")

SAVED = ["mixed", "fsdp"]


def place(bags, route):
    if route == "fsdp":
        return fully_shard(bags, mesh=world())
    if route == "2-D":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return fully_shard(shard(bags, "swapped", mesh["tp"]), mesh=mesh["dp"])
    if route == "ddp":
        return DistributedDataParallel(bags)
    return bags if route == "plain" else shard(bags, route)


def with_optimizer(route):
    model = place(make_bags(), route)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def everything(model, optimizer):
    """Copies of each table, its step count and its two moments."""
    names = "step", "exp_avg", "exp_avg_sq"
    tensors = [t for w in model.parameters() for t in (w, *(optimizer.state[w][n] for n in names))]
    return [whole(tensor).detach().clone() for tensor in tensors]


def save(folder):
    states = {}
    for route in SAVED:
        model, optimizer = with_optimizer(route)
        for seed in range(3):
            step(model, optimizer, [random_batch(seed)])
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / route)
        saved = everything(model, optimizer)
        step(model, optimizer, [random_batch(3)])
        states[route] = saved, everything(model, optimizer)
    return states


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The folder, and by route the state as it was saved and a step later."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, ranks.run(2, save, folder)[0]


def load(folder, states, moves):
    for source, route in moves:
        model, optimizer = with_optimizer(route)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / source)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        saved, a_step_later = states[source]
        assert all(map(lookups.same_bits, everything(model, optimizer), saved)), (source, route)
        step(model, optimizer, [random_batch(3)])
        torch.testing.assert_close(everything(model, optimizer), a_step_later)


def test_from_two_ranks_to_one(checkpoints):
    ranks.run(1, load, *checkpoints, list(itertools.product(SAVED, ["plain", "swapped"])))


def test_from_two_ranks_to_three(checkpoints):
    moves = [("mixed", "swapped"), ("mixed", "fsdp"), ("mixed", "ddp"), ("fsdp", "columns")]
    ranks.run(3, load, *checkpoints, moves)


def test_from_two_ranks_to_a_mesh_of_two_by_two(checkpoints):
    ranks.run(4, load, *checkpoints, [("mixed", "2-D")])


def load_another_dtype(folder, states):
    saved = dict(zip(make_bags().state_dict(), states["mixed"][0][::4], strict=True))
    single = make_bags(dtype=torch.bfloat16)
    single.load_state_dict(saved)
    batch = random_batch(0)

    for route, sharded_file in itertools.product(["swapped", "fsdp"], [True, False]):
        bags = place(make_bags(dtype=torch.bfloat16, device="meta"), route)
        bags.to_empty(device="cpu")
        bags.reset_parameters()
        assert {weight.to_local().dtype for weight in bags.parameters()} == {torch.bfloat16}
        if sharded_file:
            dcp.load({"model": get_model_state_dict(bags)}, checkpoint_id=folder / "mixed")
        else:
            set_model_state_dict(bags, dict(saved), options=StateDictOptions(full_state_dict=True))
        assert all(map(lookups.same_bits, map(whole, bags.parameters()), single.parameters()))
        torch.testing.assert_close(bags(*batch), single(*batch))


def test_sharded_and_whole_tables_keep_the_dtype_asked_for(checkpoints):
    ranks.run(3, load_another_dtype, *checkpoints)


def by_parameter_number(folder):
    models = make_bags(), make_bags()
    saved, loaded = (SparseAdam(bags.parameters()) for bags in models)
    step(models[0], saved, [random_batch(0)])
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    state = loaded.state_dict()
    dcp.load(state, checkpoint_id=folder)
    loaded.load_state_dict(state)
    torch.testing.assert_close(loaded.state_dict()["state"], saved.state_dict()["state"])


def test_a_step_count_that_is_no_tensor_comes_back(tmp_path):
    ranks.run(1, by_parameter_number, tmp_path)
