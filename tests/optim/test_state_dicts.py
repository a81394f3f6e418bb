"""Saving and resuming, also to and from torch's optimizers."""

import copy
import io

import pytest
import torch
from lookups import same_bits
from torch import nn
from training import OPTIMIZERS, Model, Twin, assert_close, assert_same_parameters

import dense_emb
from dense_emb import optim

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "gpu")


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(*model.batch(seed)).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_bfloat16_run_matches_bit_for_bit(backend, kind):
    model = Model(backend.device).bfloat16()
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, seed=2**63 + 7)
    train(model, optimizer, [0, 1])
    resumed = copy.deepcopy(model)
    loaded = kind(resumed.parameters())
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    assert loaded.param_groups[0].keys() - optimizer.param_groups[0].keys() == set()
    train(model, optimizer, [2, 3])
    train(resumed, loaded, [2, 3])
    assert all(map(same_bits, model.parameters(), resumed.parameters()))
    for ours, theirs in zip(optimizer.state.values(), loaded.state.values(), strict=True):
        assert ours["step"] == theirs["step"] == 4
        for name in ours.keys() - {"step"}:
            assert theirs[name].dtype == torch.float32
            assert same_bits(ours[name], theirs[name])


def test_sparse_adam_resumes_with_its_step(backend):
    bag = dense_emb.EmbeddingBag.from_pretrained(backend.tensor([[1.0]]), freeze=False)
    optimizer = optim.SparseAdam(bag.parameters(), lr=0.1)
    bag(backend.tensor([[0]])).backward()
    for _ in range(3):
        optimizer.step()
    saved, optimizer = optimizer.state_dict(), optim.SparseAdam(bag.parameters())
    optimizer.load_state_dict(through_a_file(saved))
    optimizer.step()
    assert_close(bag.weight, [[0.6]])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 0.2, "eps": 0.05}),
        ("SparseAdam", {"betas": (0.7, 0.8), "eps": 0.05}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_run_moves_between_our_optimizer_and_torchs(backend, name, options):
    ours, torchs = getattr(optim, name), getattr(torch.optim, name)
    model = Model(backend.device, sparse=True)
    twin = Twin(model)
    optimizer = torchs(model.bags.parameters(), lr=0.1, **options)
    for seed, kind in enumerate([ours, torchs, ours]):
        train(model, optimizer, [seed])
        saved, optimizer = optimizer.state_dict(), kind(model.bags.parameters())
        optimizer.load_state_dict(through_a_file(saved))
    train(model, optimizer, [3])

    for table in twin.bags.parameters():
        table.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.to_sparse(1)))
    train(twin, torchs(twin.bags.parameters(), lr=0.1, **options), range(4))
    assert_same_parameters(model, twin)


@pytest.mark.parametrize(
    ("kind", "make_other", "message"),
    [
        (optim.SGD, lambda p: torch.optim.SGD(p, momentum=0.9), "momentum is 0.9"),
        (optim.Adagrad, lambda p: torch.optim.Adagrad(p, maximize=True), "maximize is True"),
        (optim.RowwiseAdagrad, optim.Adagrad, r"has shape \[3, 2\], but .* needs \[3\]"),
        (optim.SparseAdam, lambda p: torch.optim.Adam(p, amsgrad=True), "amsgrad is True"),
        (optim.SparseAdam, optim.Adagrad, "needs .*exp_avg"),
        (optim.SGD, lambda p: optim.SGD([*p, nn.Parameter()]), r"groups of \[2\] parameters"),
    ],
)
def test_a_refused_state_dict_changes_nothing(kind, make_other, message):
    parameters = [nn.Parameter(torch.ones(3, 2))]
    optimizer = kind(parameters, lr=0.5)
    parameters[0].grad = torch.ones(3, 2)
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make_other(parameters).state_dict())
    after = optimizer.state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)


def test_hooks_see_the_state():
    table, seen = nn.Parameter(torch.ones(1, 1, dtype=torch.float16)), []
    optimizer = optim.Adagrad([table])
    other = {"state": {0: {"step": 1, "sum": torch.tensor([[1e6]])}}}
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved | other)
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[table]["sum"].item())
    )
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert seen == [1e6]
