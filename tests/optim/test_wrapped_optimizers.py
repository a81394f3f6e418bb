"""What frameworks do to an optimizer: they replace its parameters, and write its state."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from training import (
    OPTIMIZERS,
    Model,
    Reference,
    Twin,
    assert_close,
    assert_same_parameters,
    is_lazy,
)

import dense_emb
from dense_emb import optim

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")


def options_of(kind):
    return {"lr": 0.1} | ({} if kind is optim.SGD else {"eps": 0.05})


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(*model.batch(seed)).backward()
        optimizer.step()


def trained_twin(kind, model, steps):
    twin = Twin(model)
    train(twin, Reference(kind, twin.parameters(), **options_of(kind)), range(steps))
    return twin


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("saved_first", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_replaced_parameters_get_state_and_the_first_are_freed(backend, kind, saved_first, loaded):
    first, model = Model(), Model(backend.device)
    twin, first_table = trained_twin(kind, model, 2), weakref.ref(first.bags.a_weight)
    optimizer = kind(first.parameters(), **options_of(kind))
    if loaded:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = list(model.parameters())
    del first
    if saved_first:
        assert list(optimizer.state_dict()["state"]) == list(range(5))
    train(model, optimizer, [0])
    gc.collect()
    assert first_table() is None
    assert optimizer.state.keys() == set(model.parameters())
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1])
    assert is_lazy(model.bags.a_weight.grad)
    assert_same_parameters(model, twin)


def test_a_group_that_is_hidden_for_a_while_keeps_its_state(backend):
    model = Model(backend.device)
    twin = trained_twin(optim.SparseAdam, model, 2)
    groups = [{"params": part.parameters()} for part in (model.bags, model.head)]
    optimizer = optim.SparseAdam(groups, **options_of(optim.SparseAdam))
    for seed in range(2):
        model.zero_grad()
        model(*model.batch(seed)).backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
            assert len(optimizer.state_dict()["state"]) == len(group["params"])
    assert_same_parameters(model, twin)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_flattened_table_trains_only_where_rows_do_not_matter(
    backend, kind, weight_decay, in_place
):
    table, bias = (nn.Parameter(torch.ones(s, device=backend.device)) for s in [(6, 4), 24])
    options = options_of(kind) | {"weight_decay": weight_decay}
    optimizer, twin = kind([table, bias], **options), nn.Parameter(table.detach().cpu().double())
    flat = table if in_place else nn.Parameter()
    flat.data = table.data.flatten()
    optimizer.param_groups[0]["params"] = [flat]
    optimizer.load_state_dict(optimizer.state_dict())
    twin.grad = torch.arange(24.0).view(6, 4).double()
    flat.grad = twin.grad.flatten().to(flat)
    if kind in (optim.SGD, optim.Adagrad) and not weight_decay:
        optimizer.step()
        Reference(kind, [twin], **options).step()
    else:
        with pytest.raises(ValueError, match="needs whole rows, but a parameter has been flat"):
            optimizer.step()
    assert_close(flat.view(6, 4), twin)


ONE_STEP = torch.tensor(1)
STEP_FORMS = [int, float, lambda n: n.float().cpu(), lambda n: n.int().view(1), lambda _: ONE_STEP]
STATE_FORMS = [
    lambda s: s,
    lambda s: s.double().cpu(),
    lambda s: s[..., None],
    lambda s: torch.stack([s, s], dim=-1)[..., 0],
    lambda s: nn.Parameter(s.t().contiguous().t()),
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_that_a_wrapper_has_written(backend, kind):
    start = Model(backend.device)
    twin = trained_twin(kind, start, 3)
    forms = [(f, STATE_FORMS[0]) for f in STEP_FORMS] + [(torch.clone, f) for f in STATE_FORMS]
    for step_form, state_form in forms:
        model = copy.deepcopy(start)
        optimizer = kind(model.parameters(), **options_of(kind))
        train(model, optimizer, [0])
        for parameter, state in optimizer.state.items():
            written = {k: (step_form if k == "step" else state_form)(v) for k, v in state.items()}
            optimizer.state[parameter] = written | {"note": "kept"}
        assert optimizer.state_dict()["state"][0]["step"] == 1
        train(model, optimizer, [1, 2])
        assert_same_parameters(model, twin)
        assert [(s["step"], s["note"]) for s in optimizer.state.values()] == [(3, "kept")] * 5


@pytest.mark.parametrize("step", [-1, 0.5, float("nan"), "1"])
def test_a_step_that_is_no_count_is_refused(step):
    table = nn.Parameter(torch.ones(2, 2))
    optimizer, table.grad = optim.SparseAdam([table]), torch.ones(2, 2)
    optimizer.state[table]["step"] = step
    with pytest.raises(ValueError, match="must be a whole number"):
        optimizer.step()
    assert (table == 1).all()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_keys_of_the_users_own_are_saved_and_loaded(backend, kind):
    model = Model(backend.device)
    twin, table = trained_twin(kind, model, 2), model.bags.a_weight
    optimizer, loaded = (kind(model.parameters(), **options_of(kind)) for _ in range(2))
    own = {"epoch": 1, "schedule": {"step": 0.5}}
    optimizer.state.update(own)
    optimizer.state[table] = {"note": "kept"}
    train(model, optimizer, [0])
    loaded.load_state_dict(optimizer.state_dict())
    train(model, loaded, [1])
    assert {key: loaded.state[key] for key in own} == own
    assert loaded.state[table]["note"] == "kept"
    assert_same_parameters(model, twin)
    loaded.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr is -1"):
        loaded.step()


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.RowwiseAdagrad])
def test_share_memory(kind):
    model = Model().share_memory()
    twin, optimizer = trained_twin(kind, model, 2), kind(model.parameters(), **options_of(kind))
    optimizer.share_memory()
    train(model, optimizer, [0, 1])
    assert [state["sum"].is_shared() for state in optimizer.state.values()] == [True] * 5
    assert_same_parameters(model, twin)


def test_a_run_of_torchrecs_rowwise_adagrad_goes_on(backend):
    theirs = pytest.importorskip("torchrec.optim").RowWiseAdagrad
    model = Model(backend.device)
    twin = Twin(model)
    first = theirs(model.bags.parameters(), lr=0.1, lr_decay=0.3, eps=0.05)
    train(model, first, [0])
    optimizer = optim.RowwiseAdagrad(model.bags.parameters())
    optimizer.load_state_dict(first.state_dict())
    train(model, optimizer, [1])
    train(twin, theirs(twin.bags.parameters(), lr=0.1, lr_decay=0.3, eps=0.05), [0, 1])
    assert_same_parameters(model, twin)


@pytest.mark.parametrize("saved_first", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_table_that_grows_before_its_first_step(backend, kind, saved_first):
    table = nn.Parameter(torch.ones(2, 3, device=backend.device))
    twin = nn.Parameter(torch.ones(4, 3, dtype=torch.float64))
    options = options_of(kind)
    if "Adagrad" in kind.__name__:
        options["initial_accumulator_value"] = 0.1
    optimizer = kind([table], **options)
    optimizer.step()
    table.data = table.data.repeat(2, 1)
    if saved_first:
        with torch.inference_mode():
            saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
    dense_emb.embedding(backend.tensor([3]), table).sum().backward()
    twin[3].sum().backward()
    optimizer.step()
    Reference(kind, [twin], **options).step()
    assert_close(table, twin)


def through_accelerate(model, optimizer):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    return accelerator.prepare(model, optimizer)[1]


def through_fabric(model, optimizer):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", devices=1)
    return fabric.setup(model, optimizer)[1]


@pytest.mark.parametrize("wrap", [through_accelerate, through_fabric])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_accelerates_and_lightnings_wrappers(kind, wrap):
    model = Model()
    twin, optimizer = (
        trained_twin(kind, model, 3),
        kind(model.head.parameters(), **options_of(kind)),
    )
    wrapped = wrap(model, optimizer)
    wrapped.add_param_group({"params": model.bags.parameters()})
    train(model, wrapped, [0])
    wrapped.load_state_dict(copy.deepcopy(wrapped.state_dict()))
    train(model, wrapped, [1])
    del wrapped
    gc.collect()
    train(model, optimizer, [2])
    assert is_lazy(model.bags.a_weight.grad)
    assert_same_parameters(model, twin)
