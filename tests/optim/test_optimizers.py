"""The optimizers' rules and options, on every kind of gradient and parameter."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from lookups import HALF_DTYPES, assert_equal, bytes_allocated_by, same_bits
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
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


def ones(backend, rows, width, dtype=torch.float32):
    return nn.Parameter(torch.ones(rows, width, dtype=dtype, device=backend.device))


def give_gradient(table, ids, gradients):
    """One bag for each id."""
    ids = torch.tensor(ids, device=table.device)[:, None]
    output = dense_emb.embedding_bag(ids, table, mode="sum")
    output.backward(torch.as_tensor(gradients).to(output).expand_as(output))


def train(model, optimizer, steps=range(3)):
    for seed in steps:
        optimizer.zero_grad()
        model(*model.batch(seed)).backward()
        optimizer.step()


OWN_OPTIONS = {
    optim.SGD: {},
    optim.Adagrad: {"lr_decay": 0.3, "initial_accumulator_value": 0.2, "eps": 0.05},
    optim.RowwiseAdagrad: {"lr_decay": 0.3, "initial_accumulator_value": 0.2, "eps": 0.05},
    optim.SparseAdam: {"betas": (0.7, 0.8), "eps": 0.05},
}


@pytest.mark.parametrize("gradient", ["lazy", "sparse", "dense"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_kind_of_gradient_gives_the_rule(backend, kind, gradient):
    def groups(model):
        a, *others = model.parameters()
        return [{"params": [a], "lr": 0.2, "decoupled_weight_decay": True}, {"params": others}]

    model = Model(backend.device, sparse=gradient == "sparse")
    twin, options = Twin(model), {"lr": 0.1, "weight_decay": 0.3, **OWN_OPTIONS[kind]}
    train(model, kind(groups(model), **options, lazy=gradient != "dense"))
    train(twin, Reference(kind, groups(twin), **options))
    assert_same_parameters(model, twin)
    assert is_lazy(model.bags.a_weight.grad) == (gradient == "lazy")
    assert model.bags.a_weight.grad.is_sparse == (gradient == "sparse")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_parameters_of_any_shape_and_strides(backend, kind, dtype):
    def tensors():
        torch.manual_seed(0)
        whole = [torch.randn(s).to(backend.device, dtype) for s in [(), (5,), (0, 3), (3, 0)]]
        image, table = (torch.randn(s).to(backend.device, dtype) for s in [(3, 2, 2, 2), (6, 8)])
        return [*whole, image.to(memory_format=torch.channels_last), table[:3].T, table[3:, ::2]]

    ours = [nn.Parameter(tensor) for tensor in tensors()]
    theirs = [nn.Parameter(tensor.cpu().double()) for tensor in tensors()]
    options = {"lr": 0.1, **OWN_OPTIONS[kind]}
    optimizers = kind(ours, **options), Reference(kind, theirs, **options)
    for _ in range(2):
        for parameter, twin in zip(ours, theirs, strict=True):
            parameter.grad = torch.randn(parameter.shape).to(parameter)
            twin.grad = parameter.grad.cpu().double()
        for optimizer in optimizers:
            optimizer.step()
    for parameter, twin in zip(ours, theirs, strict=True):
        assert_close(parameter, twin)


def test_a_transposed_table_keeps_its_gradient_lazy(backend):
    table = nn.Parameter(torch.ones(2, 3, device=backend.device).T)
    optimizer = optim.SGD([table], lr=0.5)
    give_gradient(table, [2], [[1, 2]])
    assert is_lazy(table.grad)
    optimizer.step()
    assert_equal(table, [[1, 1], [1, 1], [0.5, 0]])
    assert_equal(table.grad.T.view(-1), [0, 0, 1, 0, 0, 2])


def test_only_the_optimizers_tables_are_lazy_and_only_while_it_lives(backend):
    def lazy_tables(model):
        model.zero_grad()
        model(*model.batch(0)).backward()
        return [is_lazy(p.grad) for p in model.bags.parameters()]

    model = Model(backend.device)
    a, b, c = model.bags.parameters()
    first = optim.SGD([{"params": [a]}, {"params": [b], "lazy": False}])
    assert lazy_tables(model) == [True, False, False]
    second = optim.SGD([a])
    second.add_param_group({"params": [c]})
    assert lazy_tables(model) == [True, False, True]
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert lazy_tables(copied) == [False, False, False]
    file = io.BytesIO()
    torch.save(a, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).equal(a)
    copied, _kept = copy.deepcopy((model, second))
    assert lazy_tables(copied) == [True, False, True]
    del second
    assert lazy_tables(model) == [True, False, False]
    first.param_groups[0]["lazy"], first.param_groups[1]["lazy"] = False, True
    first.step()
    assert lazy_tables(model) == [False, True, False]


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
def test_a_step_allocates_nothing_of_the_tables_size(backend):
    table = ones(backend, 1 << 18, 8)
    optimizer = optim.RowwiseAdagrad([table])

    def step():
        give_gradient(table, [5, 7, 5], 1.0)
        nn.utils.clip_grad_norm_([table], 1.0)
        optimizer.step()

    assert sum(bytes_allocated_by(step).values()) < table.nbytes / 100
    optimizer.zero_grad()
    give_gradient(table, [1], 1.0)
    assert bytes_allocated_by(table.grad.clone)["results"] >= table.nbytes


@pytest.mark.backends("cpu-baseline")
def test_a_large_gradient_made_dense_is_reported_once(backend):
    small, large, layer = ones(backend, 9, 4), ones(backend, 1 << 16, 64), ones(backend, 2048, 2048)
    optimizer = optim.SGD([small, large, layer])
    layer.grad = torch.zeros_like(layer)
    counts = []
    for penalised in small, large, large:
        small.grad = large.grad = None
        for table in small, large:
            give_gradient(table, [1], 1.0)
        penalised[0].sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
        counts.append(
            sum("4,194,304 elements in all, was made dense" in str(w.message) for w in caught)
        )
        assert len(caught) == counts[-1]
    assert counts == [0, 1, 0]


@pytest.mark.backends("cpu-baseline", "gpu")
def test_a_parameter_whose_gradient_is_a_view_of_a_large_output_gradient(backend):
    table, shift = ones(backend, 1, 1 << 17), ones(backend, 1, 1 << 17)
    optimizers = torch.optim.SGD([shift], lr=1), optim.SGD([table], lr=1)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=4)
    for _ in range(2):
        output = dense_emb.embedding_bag(backend.tensor([[0]]), table) + shift.view(1, -1)
        scaler.scale((output * 2).sum()).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert is_lazy(table.grad)
    assert_equal(table.unique(), [-3])


def test_refilled_sample_weights_and_a_variable_batch(backend):
    tables = [ones(backend, 3, 2), ones(backend, 2, 1)]
    optimizer = optim.SGD(tables, lr=1)
    weights = backend.tensor([1.0, 2, 3, 4], requires_grad=True)
    output = dense_emb.embedding_bags(
        backend.tensor([0, 2, 2, 1]),
        tables,
        backend.tensor([0, 2, 3, 4]),
        per_sample_weights=weights,
        batch_sizes=[2, 1],
    )
    output.backward(backend.tensor([1.0, 2, 10, 20, 5]))
    weights.detach().zero_()
    assert all(is_lazy(table.grad) for table in tables)
    optimizer.step()
    assert_equal(weights.grad, [3, 3, 30, 5])
    assert_equal(tables[0], [[0, -1], [1, 1], [-31, -63]])
    assert_equal(tables[1], [[1], [-19]])


def test_a_closure_and_hooks(backend):
    table, seen = ones(backend, 2, 1), []
    optimizer = optim.SGD([table], lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: seen.append(table[1].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(table[1].item()))
    with torch.no_grad():
        assert optimizer.step(lambda: give_gradient(table, [1], 1.0) or "loss") == "loss"
    assert seen == [1, 0.75]


def test_the_state_follows_a_model_that_is_built_later_or_changes_dtype(backend):
    model = Model("meta")
    optimizer = optim.SparseAdam(model.parameters(), lr=0.1, eps=0.05)
    twin = Twin(Model())
    for parameter, values in zip(model.parameters(), twin.parameters(), strict=True):
        torch.utils.swap_tensors(parameter, nn.Parameter(values.to(backend.device, torch.float32)))
    train(model, optimizer, [0])
    train(model.double(), optimizer, [1, 2])
    train(twin, Reference(optim.SparseAdam, twin.parameters(), lr=0.1, eps=0.05))
    assert_same_parameters(model, twin)
    assert is_lazy(model.bags.a_weight.grad)


# Tables start as ones.


def test_a_shared_row_is_summed_and_then_squared(backend):
    table = ones(backend, 1, 4)
    optimizer = optim.RowwiseAdagrad([table], lr=0.5)
    ids, offsets = backend.tensor([0, 0]), backend.tensor([0, 1, 2])
    output = dense_emb.embedding_bags(ids, [table], offsets, feature_table_map=[0, 0])
    output.backward(backend.tensor([[1.0, 2, 0, 0, 2, 2, 0, 0]]))
    optimizer.step()
    assert_close(table, [[0.4, 0.2, 1, 1]])


def test_accumulated_gradients_make_one_update(backend):
    table = ones(backend, 1, 1)
    optimizer = optim.Adagrad([table], lr=0.5)
    give_gradient(table, [0], 3.0)
    give_gradient(table, [0], 1.0)
    optimizer.step()
    assert_close(table, [[0.5]])


@pytest.mark.parametrize(("decoupled", "expected"), [(False, 0.9), (True, 1.09)])
def test_decay_leaves_rows_without_a_gradient_alone(backend, decoupled, expected):
    table = ones(backend, 3, 2)
    optimizer = optim.RowwiseAdagrad(
        [table], lr=0.1, weight_decay=0.1, decoupled_weight_decay=decoupled
    )
    give_gradient(table, [0, 2, 2], [[-0.05], [1], [-1]])
    optimizer.step()
    assert_close(table, [[expected] * 2, [1, 1], [1, 1]])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_new_rate_holds_at_once(backend, as_tensor):
    table = ones(backend, 1, 1)
    optimizer = optim.SGD([table], lr=backend.tensor(0.5) if as_tensor else 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    give_gradient(table, [0], 1.0)
    scheduler.step()
    optimizer.step()
    assert_equal(table, [[0.75]])


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
def test_updates_below_the_spacing_of_float16_count_on_average(backend):
    table = ones(backend, 1, 256, torch.float16)
    optimizer = optim.SGD([table], lr=2**-13)
    give_gradient(table, [0], -1.0)
    for _ in range(512):
        optimizer.step()
    # Each element moves 2^-10 with chance 1/8, so the mean has a deviation of 4.6e-4.
    assert table.double().mean().item() == pytest.approx(1.0625, abs=2e-3)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_the_random_bits_follow_the_seed_and_the_place(backend, dtype):
    def stepped(**options):
        tables = [ones(backend, 1, 64, dtype) for _ in range(2)]
        optimizer = optim.SGD(tables, lr=torch.finfo(dtype).eps / 4, **options)
        for table in tables:
            give_gradient(table, [0], -1.0)
        before = torch.get_rng_state()
        optimizer.step()
        assert torch.get_rng_state().equal(before)
        return tables

    first, second = stepped()
    assert same_bits(first, stepped()[0])
    assert not same_bits(first, second)
    assert not same_bits(first, stepped(seed=1)[0])
    assert_equal(stepped(stochastic_rounding=False)[0].unique(), [1])


def renew(optimizer, table):
    return type(optimizer)([table], lr=1e-4)


def renew_as_accelerate_does(optimizer, table):
    optimizer = renew(optimizer, table)
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


def clear_state(optimizer, _):
    optimizer.state.clear()
    return optimizer


@pytest.mark.backends("cpu-baseline", "portable", "gpu")
@pytest.mark.parametrize("restart", [renew, renew_as_accelerate_does, clear_state, "made first"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_new_optimizers_do_not_repeat_a_tables_random_bits(backend, kind, restart):
    table = ones(backend, 1, 512, torch.bfloat16)
    optimizers = [kind([table], lr=1e-4) for _ in range(300 if restart == "made first" else 1)]
    give_gradient(table, [0], 1.0)
    for number in range(300):
        if callable(restart):
            optimizers.append(restart(optimizers[-1], table))
        optimizers[number].step()
    # The first step of every rule is 1e-4, so an element moves 2^-8 with chance 0.0256. Its
    # deviation is 0.0107, and that of the mean 0.0005.
    assert table.double().mean().item() == pytest.approx(0.97, abs=2e-3)
    assert table.double().std().item() < 0.013


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_of_several_optimizers_repeats_and_resumes(backend, kind):
    def run(interrupt):
        table = ones(backend, 1, 64, torch.bfloat16)
        for _ in range(3):
            optimizer = kind([table], lr=1e-3)
            for _ in range(2):
                table, optimizer = interrupt(table, optimizer)
                table.grad = torch.ones_like(table)
                optimizer.step()
            assert optimizer.state[table]["step"] == 2
            table, optimizer = interrupt(table, optimizer)
        return table

    def load(table, optimizer):
        table = nn.Parameter(table.detach().clone())
        loaded = kind([table])
        loaded.load_state_dict(optimizer.state_dict())
        return table, loaded

    def make_another(table, optimizer):
        kind([table])
        return table, optimizer

    expected = run(lambda *both: both)
    for interrupt in load, make_another, lambda *both: pickle.loads(pickle.dumps(both)):
        assert same_bits(run(interrupt), expected)


def test_a_table_that_holds_its_optimizer_is_freed():
    def make():
        table = nn.Parameter(torch.ones(2, 2))
        table.optimizer = optim.Adagrad([table])  # as for a step in the backward
        return weakref.ref(table)

    table = make()
    gc.collect()
    assert table() is None


def test_a_groups_own_keys_are_no_options(backend):
    table = ones(backend, 1, 1)
    optimizer = optim.SGD([{"params": [table], "lr_decay": 0.75, "betas": None}], lr=0.25)
    give_gradient(table, [0], 1.0)
    optimizer.step()
    optimizer.step()
    assert_equal(table, [[0.5]])


@pytest.mark.backends("sim32", "gpu")
def test_a_bad_id_found_after_the_step_changes_no_row(backend):
    table = ones(backend, 3, 1)
    optimizer = optim.SGD([table], lr=1)
    give_gradient(table, [3, 1, -1], 1.0)
    optimizer.step()
    with pytest.raises(IndexError):
        dense_emb.check_errors()
    assert_equal(table, [[1], [0], [1]])


def spoil_option(name, value):
    return lambda optimizer, _: optimizer.param_groups[1].update({name: value})


def grow(_, table):
    table.data = table.data.repeat(2, 1)


def grow_with_gradient(optimizer, table):
    grow(optimizer, table)
    table.grad = None
    optimizer.state[table]["step"] += 1  # before its first step, a table may grow
    give_gradient(table, [0], 1.0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_option("lr", -1), "lr is -1.0"),
        (spoil_option("betas", (1, 0.5)), "betas is"),
        (spoil_option("maximize", True), "maximize is True"),
        (grow, "has shape"),
        (grow_with_gradient, "pass the optimizer to resize"),
    ],
)
def test_a_refused_step_changes_no_table_and_no_state(backend, spoil, message):
    good, bad = ones(backend, 2, 2, torch.bfloat16), ones(backend, 2, 2)
    optimizer = optim.SparseAdam([{"params": [good]}, {"params": [bad]}], lr=0.5)
    for table in good, bad:
        give_gradient(table, [1], 1.0)
    spoil(optimizer, bad)
    steps = [int(optimizer.state[table]["step"]) for table in (good, bad)]
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert (good == 1).all()
    assert (bad == 1).all()
    assert [state["step"] for state in optimizer.state.values()] == steps
    assert not any(s["exp_avg"].any() or s["exp_avg_sq"].any() for s in optimizer.state.values())


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (optim.SGD, {"lr": -0.1}, ValueError, "lr is -0.1"),
        (optim.SGD, {"lr": float("nan")}, ValueError, "lr is nan"),
        (optim.SGD, {"lr": "0.1"}, TypeError, "lr is '0.1'"),
        (optim.SGD, {"lr": torch.ones(2)}, ValueError, "one number"),
        (optim.SGD, {"momentum": 0.9}, (TypeError, ValueError), "momentum"),
        (optim.SGD, {"differentiable": True}, (TypeError, ValueError), "differentiable"),
        (optim.SGD, {"seed": 0.5}, ValueError, "seed holds 0.5"),
        (optim.SGD, {"lazy": "no"}, TypeError, "lazy is 'no'"),
        (optim.SGD, {"weight_decay": -1}, ValueError, "weight_decay is -1"),
        (optim.Adagrad, {"lr_decay": -1}, ValueError, "lr_decay is -1"),
        (optim.Adagrad, {"eps": -1}, ValueError, "eps is -1"),
        (optim.RowwiseAdagrad, {"initial_accumulator_value": -1}, ValueError, "initial_acc"),
        (optim.SparseAdam, {"betas": (0.9,)}, ValueError, "betas is"),
    ],
)
def test_bad_options_are_refused_as_arguments_and_in_groups(kind, options, error, message):
    tables = [nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    with pytest.raises(error, match=message):
        kind(tables, **options)
    optimizer = kind(tables[:1])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": tables[1:], **options})
    assert len(optimizer.param_groups) == len(optimizer.state) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_parameters_are_refused():
    table = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match="lists a parameter twice"):
        optim.SGD([table, table])
    for tensor in table.to(torch.complex64), table.long(), table.to_sparse():
        with pytest.raises(TypeError, match="must be a dense tensor of"):
            optim.SGD([tensor.detach()])


@pytest.mark.gpu
@pytest.mark.skipif((torch.version.hip or "").startswith("7.0."), reason="ROCm 7.0 cannot capture")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_whole_step_in_a_cuda_graph(kind):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(*batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    model, lr = Model("cuda"), torch.tensor(0.1, device="cuda")
    twin, batch = Twin(model), model.batch(0)
    optimizer = kind(model.parameters(), lr=lr, **OWN_OPTIONS[kind])
    reference = Reference(kind, twin.parameters(), lr=0.1, **OWN_OPTIONS[kind])
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, optimizer, batch)
    step(twin, reference, twin.batch(0))
    with torch.cuda.graph(graph, stream=stream):
        step(model, optimizer, batch)
    for seed, rate in (1, 0.2), (2, 0.05):
        batch[0].copy_(model.batch(seed)[0])
        lr.fill_(rate)
        graph.replay()
        reference.param_groups[0]["lr"] = rate
        step(twin, reference, twin.batch(seed))
    dense_emb.check_errors()
    assert_same_parameters(model, twin)


def test_a_profiler_and_global_hooks_see_the_step():
    optimizer, seen = optim.SGD([nn.Parameter(torch.ones(1, 1))]), []
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
    for register in register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer] * 2
