"""`Combined` does what its members would do side by side, whatever drives it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from training import Model, Reference, Twin, assert_same_parameters, is_lazy

import dense_emb
from dense_emb import optim
from dense_emb.optim import Combined

TABLE_OPTIONS = {"lr": 0.1, "eps": 0.05}


def new_model(device="cpu"):
    torch.manual_seed(0)
    return Model(device)


def combined(model, **options):
    tables, others = dense_emb.split_parameters(model)
    return Combined(
        optim.RowwiseAdagrad(tables, **TABLE_OPTIONS), torch.optim.AdamW(others, 0.01, **options)
    )


def twin_of(model):
    twin = Twin(model)
    tables = Reference(optim.RowwiseAdagrad, twin.bags.parameters(), **TABLE_OPTIONS)
    return twin, tables, torch.optim.AdamW(twin.head.parameters(), 0.01)


def train(seeds, model, *optimizers):
    for seed in seeds:
        model(*model.batch(seed)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_groups_are_the_members(optimizer):
    own = [group for member in optimizer.members for group in member.param_groups]
    assert list(map(id, optimizer.param_groups)) == list(map(id, own))


def test_split_parameters_finds_each_table_once():
    bags = dense_emb.EmbeddingBags({"a": dense_emb.Table(5, 4), "b": dense_emb.Table(6, 4)})
    bags.scale = nn.Parameter(torch.ones(4))
    model = nn.ModuleDict(
        {
            "output": nn.Linear(4, 7),
            "bags": bags,
            "again": bags.select(["a"]),
            "tokens": dense_emb.Embedding(7, 4),
            "frozen": dense_emb.EmbeddingBag(3, 4).requires_grad_(False),
            "flat": dense_emb.compat.DenseTableBatchedEmbeddingBagsCodegen([(3, 4)], use_cpu=True),
            "torchs": nn.Embedding(3, 4),
            "quantized": dense_emb.quantize(dense_emb.Embedding(3, 4)),
        }
    )
    model.output.weight = model.tokens.weight
    names = {parameter: name for name, parameter in model.named_parameters()}
    tables, others = ([names[p] for p in part] for part in dense_emb.split_parameters(model))
    assert tables == [
        *("output.weight", "bags.a_weight", "bags.b_weight", "frozen.weight", "flat.weights")
    ]
    assert others == ["output.bias", "bags.scale", "torchs.weight", "quantized.weight"]
    with pytest.raises(TypeError, match="model is a generator"):
        dense_emb.split_parameters(model.parameters())


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_it_trains_as_its_members_do_and_calls_the_closure_once(backend, set_to_none):
    model = new_model(backend.device)
    optimizer, twin, losses = combined(model), twin_of(model), []

    def closure():
        optimizer.zero_grad(set_to_none)
        losses.append(model(*model.batch(len(losses))))
        losses[-1].backward()
        return losses[-1]

    for _ in range(3):
        with torch.no_grad():
            assert optimizer.step(closure) is losses[-1]
        assert all(is_lazy(table.grad) for table in model.bags.parameters())
    train(range(3), *twin)
    assert_same_parameters(model, twin[0])


def test_what_is_no_set_of_members_is_refused():
    model = new_model()
    tables = optim.SGD(model.bags.parameters())
    with pytest.raises(ValueError, match="at least one"):
        Combined()
    with pytest.raises(TypeError, match="a member is a list"):
        Combined([tables])
    with pytest.raises(ValueError, match="LBFGS calls the closure itself"):
        Combined(tables, torch.optim.LBFGS(model.head.parameters()))
    for other in tables, torch.optim.SGD(model.parameters()), Combined(tables):
        with pytest.raises(ValueError, match=r"shape \[23, 5\] is given twice"):
            Combined(tables, other)


def test_groups_are_added_to_the_last_member_and_never_twice():
    model, extra = new_model(), nn.Linear(2, 2)
    optimizer = combined(model)
    table = model.bags.a_weight
    for params in table, [table], iter([table]), [("name", table)], [model.head.bias]:
        with pytest.raises(ValueError, match="given twice"):
            optimizer.add_param_group({"params": params})
    with pytest.raises(TypeError, match="add_param_group"):
        optimizer.param_groups.append({"params": [extra.bias]})
    optimizer.add_param_group({"params": extra.parameters(), "lr": 0.5})
    assert [len(member.param_groups) for member in optimizer.members] == [1, 2]
    assert optimizer.param_groups[-1]["params"] == [extra.weight, extra.bias]
    assert type(copy.deepcopy(optimizer.param_groups)) is list

    optimizer.members[1].add_param_group({"params": [table]})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="given twice"):
        train([0], model, optimizer)
    assert_equal(model.state_dict(), before)


def one_cycle(optimizer, **options):
    return schedulers.OneCycleLR(optimizer, 0.1, total_steps=8, **options)


def cyclic(optimizer, **options):
    return schedulers.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2, **options)


def two(optimizer):
    return [schedulers.ConstantLR(optimizer), schedulers.ExponentialLR(optimizer, 0.5)]


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.5),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.5),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, two(o), [2]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(two(o)),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.001, anneal_epochs=3),
    "OneCycleLR": lambda o: one_cycle(o, cycle_momentum=isinstance(o, Combined | torch.optim.Adam)),
    "CyclicLR": lambda o: cyclic(o, cycle_momentum=isinstance(o, Combined | torch.optim.Adam)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_drives_every_member_also_after_a_load(name):
    model = new_model()
    optimizer, (twin, *apart) = combined(model), twin_of(model)
    running = [SCHEDULERS[name](each) for each in (optimizer, *apart)]
    for seed in range(5):
        train([seed], model, optimizer)
        train([seed], twin, *apart)
        for scheduler in running:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same_parameters(model, twin)


@pytest.mark.parametrize("schedule", [one_cycle, cyclic])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("first", [optim.SGD, optim.SparseAdam])
def test_momentum_is_cycled_in_the_members_that_have_it(schedule, nested, first):
    def members(model):
        return [
            first(model.bags.parameters()),
            torch.optim.SGD([model.head.weight], momentum=0.5),
            torch.optim.Adam([model.head.bias]),
        ]

    model, other = new_model(), new_model()
    ours, apart = members(model), members(other)
    optimizer = Combined(Combined(*ours[:2]), Combined(ours[2])) if nested else Combined(*ours)
    running = [schedule(o, cycle_momentum=type(o) is not optim.SGD) for o in (optimizer, *apart)]
    for seed in range(4):
        train([seed], model, optimizer)
        train([seed], other, *apart)
        for scheduler in running:
            scheduler.step()
        assert optimizer.param_groups[2]["betas"] == apart[2].param_groups[0]["betas"]
    assert_equal(model.state_dict(), other.state_dict())


def test_momentum_that_no_member_has_cannot_be_cycled():
    model = new_model()
    optimizer = Combined(
        optim.SGD(model.bags.parameters()), torch.optim.Adagrad(model.head.parameters())
    )
    with pytest.raises(ValueError, match="must support momentum"):
        one_cycle(optimizer)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflows", ["bags.b_weight", "head.bias"])
def test_an_overflow_in_one_member_skips_all(fused, overflows):
    model = new_model()
    optimizer, twin = combined(model, fused=fused), twin_of(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for seed in range(3):
        scaler.scale(model(*model.batch(seed))).backward()
        if seed == 1:
            model.get_parameter(overflows).grad.mul_(1e30).mul_(1e30)
        scaler.step(optimizer)
        scaler.update()
        assert all(is_lazy(table.grad) for table in model.bags.parameters())
        optimizer.zero_grad()
    assert scaler.get_scale() == 512
    train([0, 2], *twin)
    assert_same_parameters(model, twin[0])


def test_its_hooks_run_around_its_members():
    model, calls = new_model(), []
    optimizer = combined(model)
    kinds = "step", "state_dict", "load_state_dict"
    for who, each in [("all", optimizer), ("last", optimizer.members[1])]:
        for name in [f"{kind}_{when}" for kind in kinds for when in ("pre", "post")]:
            getattr(each, f"register_{name}_hook")(lambda *_, n=(who, name): calls.append(n))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    train([0], model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    order = ("all", "pre"), ("last", "pre"), ("last", "post"), ("all", "post")
    assert calls == [(who, f"{kind}_{when}") for kind in kinds for who, when in order]


def by_state_dict(model, optimizer, make):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    parts = (model := Model().to(model.head.weight.dtype)), make(model)
    for part, saved in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    return parts


def nested(model):
    a, *tables = model.bags.parameters()
    inner = Combined(torch.optim.SGD([model.head.bias], 0.1), optim.SparseAdam(tables))
    return Combined(optim.Adagrad([a]), inner, torch.optim.Adam([model.head.weight]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [combined, nested])
@pytest.mark.parametrize(
    "resume",
    [
        by_state_dict,
        lambda *parts: copy.deepcopy(parts[:2]),
        lambda *parts: pickle.loads(pickle.dumps(parts[:2])),
    ],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_a_run_resumes_bit_for_bit(resume, make, dtype):
    model = new_model().to(dtype)
    optimizer = make(model)
    schedulers.StepLR(optimizer, 1)  # it wraps `step`, which a copy must not share
    train(range(2), model, optimizer)
    resumed_model, resumed = resume(model, optimizer, make)
    assert_groups_are_the_members(resumed)
    train(range(2, 4), model, optimizer)
    train(range(2, 4), resumed_model, resumed)
    assert_equal(resumed_model.state_dict(), model.state_dict())
    resumed_model(*model.batch(0)).backward()
    assert is_lazy(resumed_model.bags.a_weight.grad)


def test_what_else_a_member_saves_goes_back_to_it():
    def make(loaded):
        optimizer = combined(new_model())
        for number, member in enumerate(optimizer.members):
            member.register_state_dict_post_hook(lambda _, saved, n=number: {**saved, "own": n})
            member.register_load_state_dict_pre_hook(lambda _, saved: loaded.add(saved["own"]))
        return optimizer

    first, second = make(set()), make(loaded := set())
    first.state["epoch"], first.members[1].state["epoch"] = 3, 4
    second.load_state_dict(first.state_dict())
    assert loaded == {0, 1}
    assert [member.state["epoch"] for member in second.members] == [3, 4]


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda saved: saved["param_groups"].pop(), ValueError),
        (lambda saved: saved["state"].update({9: {"step": 1}}), ValueError),
        (lambda saved: saved["state"][0].update(sum=torch.zeros(2)), ValueError),
        (lambda saved: saved["state"][3].pop("exp_avg"), ValueError),
        (lambda saved: saved["state"][4].pop("step"), KeyError),  # after torch's Adam has loaded
    ],
)
def test_a_refused_load_changes_no_member(spoil, error):
    model, untouched, other = new_model(), new_model(), new_model()
    optimizer, expected, source = nested(model), nested(untouched), nested(other)
    train([0], model, optimizer)
    train([0], untouched, expected)
    train([5, 6], other, source)
    saved = copy.deepcopy(source.state_dict())
    for group in saved["param_groups"]:
        group.update(lr=7.0, lazy=False)
    spoil(saved)
    with pytest.raises(error):
        optimizer.load_state_dict(saved)
    train([1], model, optimizer)
    train([1], untouched, expected)
    assert_equal(model.state_dict(), untouched.state_dict())
    model(*model.batch(0)).backward()
    assert all(is_lazy(table.grad) for table in model.bags.parameters())


def test_state_is_a_live_view():
    model = new_model()
    optimizer = combined(model)
    state, (ours, adam), bias = optimizer.state, optimizer.members, model.head.bias
    assert state.get(bias) is None and state.pop(bias, 1) == 1 and bias not in state
    assert len(state) == 3 and state and not adam.state
    assert state[bias] is adam.state[bias]
    train([0], model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert list(map(id, state)) == list(map(id, model.parameters()))
    assert state[model.bags.a_weight] is ours.state[model.bags.a_weight]
    moved = state.pop(bias)
    assert bias not in adam.state
    state[bias] = moved
    assert adam.state[bias] is moved and state.setdefault(bias, {}) is moved
    del state[model.head.weight]
    assert list(map(id, adam.state)) == [id(bias)]
    with pytest.raises(KeyError, match="no member"):
        state[torch.zeros(1)] = {}
    with pytest.raises(KeyError, match="no member"):
        optimizer.state = {torch.zeros(1): {}}
    optimizer.state = state
    assert len(state) == 4
    optimizer.state = {}
    assert not (state or ours.state or adam.state)


@pytest.mark.parametrize("kind", [optim.Adagrad, torch.optim.Adam])
def test_resize_grows_the_state_of_the_member_that_holds_the_table(kind):
    results = []
    for is_combined in True, False:
        model = new_model()
        members = torch.optim.AdamW(model.head.parameters()), kind(model.bags.parameters())
        optimizers = [Combined(*members)] if is_combined else members
        train([0], model, *optimizers)
        model.bags.resize("b", 40, optimizer=optimizers[-1])
        train([1], model, *optimizers)
        results.append([model.state_dict(), members[1].state_dict()["state"]])
    assert_equal(*results)


@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, torch.optim.Adam])
def test_admit_grows_and_evicts_in_each_member(kind):
    results = []
    for is_combined in True, False:
        torch.manual_seed(0)
        table = dense_emb.Table(2, 4, dynamic=True, max_embeddings=8)
        modules = [dense_emb.EmbeddingBags({"t": table}) for _ in range(2)]
        members = kind(modules[0].parameters()), optim.SparseAdam(modules[1].parameters())
        given = [Combined(*members)] * 2 if is_combined else members
        for first in range(0, 18, 3):
            for bags, optimizer in zip(modules, given, strict=True):
                bags.admit(batch := bags.pack({"t": torch.arange(first, first + 4)}), optimizer)
                bags(*batch).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        results.append([bags.state_dict() for bags in modules])
        results[-1] += [member.state_dict()["state"] for member in members]
    assert_equal(*results)


def by_accelerate(optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)


def by_fabric(optimizer):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", devices=1)
    return fabric.setup_optimizers(optimizer)


@pytest.mark.parametrize("wrap", [by_accelerate, by_fabric])
@pytest.mark.parametrize("inside", [False, True])
def test_a_frameworks_wrapper_may_be_around_it_or_its_members(wrap, inside):
    model = new_model()
    optimizer, twin = combined(model), twin_of(model)
    optimizer = Combined(*map(wrap, optimizer.members)) if inside else wrap(optimizer)
    train([0], model, optimizer)
    spoilt = copy.deepcopy(optimizer.state_dict())
    del spoilt["state"][0]["sum"]
    train([1], model, optimizer)
    with pytest.raises(ValueError, match="sum"):
        optimizer.load_state_dict(spoilt)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train([2], model, optimizer)
    train(range(3), *twin)
    assert_same_parameters(model, twin[0])
    model.bags.resize("a", 30, optimizer=optimizer)
    assert optimizer.state[model.bags.a_weight]["sum"].shape == (30,)


def test_a_compiled_step_compiles_torchs_member():
    model, graphs = new_model(), []
    optimizer, twin = combined(model), twin_of(model)
    torch.compiler.reset()
    step = torch.compile(lambda: optimizer.step(), backend=lambda g, _: graphs.append(g) or g)
    for seed in range(3):
        model(*model.batch(seed)).backward()
        step()
        assert all(is_lazy(table.grad) for table in model.bags.parameters())
        optimizer.zero_grad()
    assert len(graphs) == 1
    train(range(3), *twin)
    assert_same_parameters(model, twin[0])


@pytest.mark.parametrize("second", [optim.Adagrad, torch.optim.Adam])
def test_state_in_files_is_loaded_only_if_no_member_refuses(second, tmp_path):
    def make(model):
        a, *others = model.bags.parameters()
        tables = Combined(optim.Adagrad([a]), optim.Adagrad(others))
        tables = tables if second is optim.Adagrad else optim.Adagrad([a, *others])
        return Combined(tables, second(model.head.parameters()))

    source, model = new_model(), new_model("meta")
    train([0], source, trained := make(source))
    model.head.to_empty(device="cpu")
    with dense_emb.TableFiles(model, tmp_path, "x") as files:
        optimizer, spoilt = make(model), copy.deepcopy(trained.state_dict())
        in_file = optimizer.state[model.bags.a_weight]["sum"]
        del spoilt["state"][4]["step"]
        with pytest.raises((ValueError, KeyError), match="step"):
            optimizer.load_state_dict(spoilt)
        assert not in_file.any()
        model.load_state_dict(source.state_dict())
        optimizer.load_state_dict(copy.deepcopy(trained.state_dict()))
        train([1], source, trained)
        train([1], model, optimizer)
        assert_equal(in_file, trained.state[source.bags.a_weight]["sum"])
        assert_equal(model.state_dict(), source.state_dict())
        files.save(optimizer.state_dict())
        optimizer.load_state_dict(files.load())
        assert optimizer.state[model.bags.a_weight]["sum"] is in_file
