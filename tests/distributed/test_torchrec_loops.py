"""torch's and TorchRec's own clipping, loss scaling and checkpoints, under the TorchRec sharder."""

import copy
import functools
import itertools
import math

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torch.nn.utils import clip_grad_norm_
from training import is_lazy

pytest.importorskip("torchrec", reason="needs TorchRec")

from keyed_batches import TABLES, Batch
from sharded_collections import KINDS, PLANS, Model, gathered, key_of, shard
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

from dense_emb import optim

TABLE_WISE, ROW_WISE, COLUMN_WISE = PLANS[1:4]


def keyed(model, make):
    return KeyedOptimizerWrapper(dict(model.named_parameters()), make)


def torchs_clipping(model, optimizer, order, **options):
    norm = clip_grad_norm_(model.parameters(), 0.5, order, **options)
    optimizer.step()
    return norm


def torchrecs_clipping(model, optimizer, order, **options):
    clipping = GradientClippingOptimizer(optimizer, GradientClipping.NORM, 0.5, order, **options)
    clipping.step()
    return clipping.last_total_grad_norm


def torchrecs_global_clipping(model, optimizer, order):
    groups = {p: [dist.group.WORLD] for p in model.parameters() if hasattr(p.grad, "group")}
    options = {"enable_global_grad_clip": True, "param_to_pgs": groups}
    return torchrecs_clipping(model, optimizer, order, **options)


CLIPPINGS = [
    (torchs_clipping, 2),
    (functools.partial(torchs_clipping, foreach=False), math.inf),
    (torchrecs_clipping, math.inf),
    (torchrecs_clipping, 1),
    (torchrecs_global_clipping, 2),
    (torchrecs_global_clipping, math.inf),
]


def clips_and_scales_as_one_process(plan, kind):
    model, rank, size = Model(), dist.get_rank(), dist.get_world_size()
    exact = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    model = shard(model, plan)
    optimizer = keyed(model, functools.partial(kind, lr=0.1))
    reference = torch.optim.SGD(exact.values(), lr=0.1)
    for number, (clip, order) in enumerate(CLIPPINGS):
        model.zero_grad(set_to_none=number % 2 == 0)
        reference.zero_grad()
        for _ in range(2):
            batches = [Batch.random(3, False) for _ in range(size)]
            tables = {name: exact[key_of(name)] for name in TABLES}
            pooled = torch.cat([batch.pooled(tables, False) for batch in batches])
            ((pooled * exact["scale"]).sin().sum() / size).backward()
            (model(batches[rank].jagged()).sin().sum() * 4).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad / 2
            parameter.grad.data.div_(2)
        expected = clip_grad_norm_(exact.values(), 0.5, order)
        assert expected > 0.5
        torch.testing.assert_close(clip(model, optimizer, order), expected.float())
        reference.step()
    for bag, placed in zip(model.module.bags.embedding_bags.values(), plan, strict=True):
        if placed != "data_parallel" and bag.weight.numel():
            assert is_lazy(bag.weight.grad) == (kind is optim.SGD)
    expected = {name: table.float() for name, table in exact.items()}
    torch.testing.assert_close(gathered(model.state_dict()), expected)

    # Only the tables' gradients overflow, and only in one column of one sample.
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for bad in math.inf, math.nan, 1:
        optimizer.zero_grad()
        before, scale = gathered(model.state_dict()), scaler.get_scale()
        features = Batch.random(8, False).jagged()
        pooled = model.module.bags(features).values()
        factor = torch.ones_like(pooled)
        factor[pooled[:, -1].abs().argmax(), -1] = bad if rank == 0 else 1
        scaler.scale((pooled * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == (scale if bad == 1 else scale / 2)
        after = gathered(model.state_dict())
        assert all(after[key].equal(before[key]) for key in before) == (bad != 1)


def refusals():
    def backward(model):
        model(Batch.random(4).jagged()).sum().backward()

    model = Model()
    early = torch.optim.SGD(model.parameters())
    backward(model := shard(model, ROW_WISE))
    with pytest.raises(ValueError, match="optimizer after sharding"):
        early.step()
    with pytest.raises(ValueError, match=r"Adafactor.*dense_emb"):
        torch.optim.Adafactor(model.parameters()).step()
    other = shard(Model(), COLUMN_WISE)
    with pytest.raises(ValueError, match="another plan"):
        optim.Adagrad(other.parameters()).load_state_dict(
            optim.Adagrad(model.parameters()).state_dict()
        )

    backward(model := shard(Model(), TABLE_WISE))
    before = gathered(model.state_dict())
    torch.optim.Adafactor(model.parameters()).step()
    assert not any(table.equal(before[k]) for k, table in gathered(model.state_dict()).items())

    model = Model()
    in_backward(torch.optim.SGD, model.bags.parameters(), {"lr": 0.1})
    model = shard(model, TABLE_WISE)
    before = gathered(model.state_dict())
    loss = model.module.bags(Batch.random(4).jagged()).values().sum()
    with pytest.raises(RuntimeError, match=r"GradScaler.*dense_emb"):
        torch.amp.GradScaler("cpu").scale(loss).backward()
    torch.testing.assert_close(gathered(model.state_dict()), before, rtol=0, atol=0)
    backward(model)


def loops():
    for plan, kind in itertools.product([*PLANS[1:4], KINDS], [optim.SGD, torch.optim.SGD]):
        print(plan, kind)
        clips_and_scales_as_one_process(plan, kind)
    refusals()


def test_every_rank_clips_and_skips_alike():
    ranks.run(3, loops)


# The optimizer, the plan that saves it on two ranks, and the plan that loads it on three.
MOVES = [
    (optim.Adagrad, COLUMN_WISE, KINDS),
    (optim.RowwiseAdagrad, ROW_WISE, TABLE_WISE),
    (optim.SparseAdam, TABLE_WISE, ROW_WISE),
    (torch.optim.Adam, KINDS, COLUMN_WISE),
    (torch.optim.Adagrad, ROW_WISE, TABLE_WISE),
    (functools.partial(torch.optim.SGD, momentum=0.9), ROW_WISE, COLUMN_WISE),
    (RowWiseAdagrad, TABLE_WISE, ROW_WISE),
]
ROUTES = ["direct", "keyed", "get_state_dict"]


class Run:
    def __init__(self, kind, plan, route):
        self.model, self.route = Model(), route
        self.model.scale.data = self.model.scale.data[None]  # RowWiseAdagrad takes only matrices
        self.model = shard(self.model, plan) if plan else self.model
        trained = dict(self.model.named_parameters())
        make = functools.partial(kind, lr=0.02)
        if route == "keyed":
            self.optimizer = CombinedOptimizer([KeyedOptimizerWrapper(trained, make)])
        else:
            self.optimizer = make(trained.values())

    def step(self, seed):
        self.optimizer.zero_grad()
        torch.manual_seed(seed)  # one batch for all ranks, so that their number does not matter
        self.model(Batch.random(5).jagged()).sin().sum().backward()
        self.optimizer.step()

    def state(self):
        if self.route == "get_state_dict":
            weights, state = get_state_dict(self.model.module, self.optimizer)
            return {"model": weights, "optimizer": state}
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state):
        if self.route == "get_state_dict":
            saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.model.module, self.optimizer, **saved)
        else:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])


def save(folder):
    results = []
    for number, ((kind, plan, _), route) in enumerate(itertools.product(MOVES, ROUTES)):
        run = Run(kind, plan, route)
        for seed in range(2):
            run.step(seed)
        dcp.save(run.state(), checkpoint_id=folder / str(number))
        saved = copy.deepcopy(gathered(run.state()["optimizer"]["state"]))
        run.step(2)
        results.append((saved, gathered(run.model.state_dict())))
    if dist.get_rank() == 0:
        torch.save(results, folder / "results")


def load(folder):
    results = torch.load(folder / "results")
    for number, ((kind, _, plan), route) in enumerate(itertools.product(MOVES, ROUTES)):
        print(kind, route)
        run, (saved, stepped) = Run(kind, plan, route), results[number]
        if not run.optimizer.state and route != "get_state_dict":
            run.step(9)  # torch's checkpoints fill only the state that exists
        state = run.state()
        dcp.load(state, checkpoint_id=folder / str(number))
        run.load(state)
        loaded = gathered(run.state()["optimizer"]["state"])
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        run.step(2)
        torch.testing.assert_close(gathered(run.model.state_dict()), stepped)

    # One process's state dict loads too.
    single, run = (Run(optim.Adagrad, plan, "direct") for plan in (None, KINDS))
    single.step(0)
    run.load(copy.deepcopy(single.state()))
    for each in single, run:
        each.step(1)
    torch.testing.assert_close(gathered(run.model.state_dict()), single.model.state_dict())

    # So does a rank's own, with plain tensors, and 1-D ones for tables that lie elsewhere.
    run = Run(optim.Adagrad, TABLE_WISE, "direct")
    state = run.optimizer.state_dict()
    for number, parameter in enumerate(run.model.parameters()):
        state["state"][number]["sum"] = torch.ones(parameter.shape if len(parameter) else 0)
    run.optimizer.load_state_dict(state)
    assert all(run.optimizer.state[p]["sum"].equal(p * 0 + 1) for p in run.model.parameters())


def test_an_optimizers_own_state_dict_comes_back_whole(tmp_path):
    ranks.run(2, save, tmp_path)
    ranks.run(3, load, tmp_path)
