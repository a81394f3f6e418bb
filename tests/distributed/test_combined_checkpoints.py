"""A distributed checkpoint takes every member of a `Combined` along, to any number of ranks."""

import itertools

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_tables import SHARDS, Model, batch, whole, whole_state
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import dense_emb
from dense_emb import optim
from dense_emb.distributed import distribute_tables

pytest.importorskip("numpy", reason="torch needs numpy to save a checkpoint from several ranks")

MEMBERS = {
    "adamw": (optim.RowwiseAdagrad, torch.optim.AdamW),  # which makes its state at its first step
    "stateless": (optim.SparseAdam, torch.optim.SGD),
}
FORMS = {
    "nested": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
    "whole": StateDictOptions(full_state_dict=True),
}
CASES = list(itertools.product(MEMBERS, FORMS))


def build(plan, members, seed):
    torch.manual_seed(seed)
    model = distribute_tables(Model(), SHARDS[plan])
    parts = zip(MEMBERS[members], dense_emb.split_parameters(model), strict=True)
    optimizer = optim.Combined(*[kind(parameters, lr=0.01) for kind, parameters in parts])
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=4)
    return DistributedDataParallel(model), optimizer, scheduler


def step(model, optimizer, seed):
    """On one batch, so that the number of ranks does not matter."""
    model(*batch(seed, 0)).backward()
    optimizer.step()
    optimizer.zero_grad()


def everything(model, optimizer):
    states = [optimizer.state.get(parameter, {}) for parameter in model.parameters()]
    tensors = [{k: whole(v).clone() for k, v in state.items()} for state in states]
    options = [[g["lr"], g.get("betas"), g.get("momentum")] for g in optimizer.param_groups]
    return {name: t.clone() for name, t in whole_state(model).items()}, tensors, options


def save(folder):
    expected = {}
    for members, form in CASES:
        model, optimizer, scheduler = build("mixed", members, seed=0)
        for seed in 0, 2:
            step(model, optimizer, seed)
            scheduler.step()
        state = get_state_dict(model, optimizer, options=FORMS[form])
        if form != "whole":
            dcp.save(
                dict(model=state[0], optimizer=state[1]), checkpoint_id=folder / f"{members}-{form}"
            )
        elif dist.get_rank() == 0:
            torch.save(state, folder / f"{members}-{form}")
        saved = everything(model, optimizer)
        step(model, optimizer, 3)
        expected[members, form] = saved, everything(model, optimizer)
    return expected


def load(folder, plan, expected):
    for members, form in CASES:
        model, optimizer, _ = build(plan, members, seed=1)
        if form == "whole":
            state = torch.load(folder / f"{members}-{form}")
        else:
            state = get_state_dict(model, optimizer, options=FORMS[form])
            assert not optimizer.state[model.module.bags.long_weight]["step"]  # no dense zeros
            dcp.load(
                dict(model=state[0], optimizer=state[1]), checkpoint_id=folder / f"{members}-{form}"
            )
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state[0],
            optim_state_dict=state[1],
            options=FORMS[form],
        )
        saved, a_step_later = expected[members, form]
        torch.testing.assert_close(everything(model, optimizer), saved, rtol=0, atol=0)
        step(model, optimizer, 3)
        torch.testing.assert_close(everything(model, optimizer), a_step_later)


def test_a_fresh_optimizer_resumes_under_another_plan(tmp_path):
    expected = ranks.run(2, save, tmp_path)[0]
    ranks.run(1, load, tmp_path, "replicated", expected)
    ranks.run(2, load, tmp_path, "sharded", expected)
