"""Plain eager calls take the fast path. Nothing but speed may show it."""

import contextlib
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from lookups import (
    KERNEL_DTYPES,
    assert_equal,
    assert_same_bits,
    random_like,
    random_lookup,
    run,
    same_bits,
)
from modes import DispatchWatcher, FunctionWatcher, Subclass
from processes import python
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dense_emb
from dense_emb import _C, compat
from dense_emb._core import torch_private
from dense_emb._ops import fast_path
from dense_emb._ops.pool import POOL
from dense_emb._ops.sample_weight_gradient import SAMPLE_WEIGHT_GRADIENT
from dense_emb._ops.table_gradient import SPARSE_TABLE_GRADIENT, TABLE_GRADIENT

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "gpu")


@pytest.fixture
def fast_calls(monkeypatch):
    """The name of each operator that is called on the fast path."""
    calls = []

    def record(operator, name):
        fast = operator.fast
        monkeypatch.setattr(operator, "fast", lambda *given: calls.append(name) or fast(*given))

    for operator in POOL, TABLE_GRADIENT, SPARSE_TABLE_GRADIENT, SAMPLE_WEIGHT_GRADIENT:
        record(operator, operator.overload.name().removeprefix("dense_emb::"))
    return calls


def turn_off_fast_path(monkeypatch):
    monkeypatch.setattr(fast_path, "can_use_fast_path", lambda *_: False)


@pytest.fixture
def table(backend):
    return backend.tensor([[1.0], [10], [100]], requires_grad=True)


@pytest.fixture
def ids(backend):
    return backend.tensor([[0, 1], [1, 1]])


def summed(ids, table, **options):
    return dense_emb.embedding_bag(ids, table, mode="sum", **options)


def a_lookup(**options):
    return random_lookup([(7, 4), (9, 3)], [[2, 0, 3], [1, 4, 0]], weighted=True).but(**options)


FORMS = {
    "closed": ([3, 0, 4, 4, 1, 3], [0, 0, 4, 6], True),
    "open": ([3, 0, 4, 4, 1, 3], [0, 0, 4], False),
    "2-D": ([[3, 0], [4, 4], [1, 3]], None, False),
}


def inputs_of(backend, form):
    """Three bags of six ids in all, in one of torch's forms."""
    ids, offsets, closed = FORMS[form]
    return backend.tensor(ids), offsets and backend.tensor(offsets), closed


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("mode", "weighted"),
    [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("max", False)],
)
@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sparse", [False, True])
def test_both_paths_give_the_same_bits(
    backend, monkeypatch, fast_calls, dtype, mode, weighted, padding_idx, form, sparse
):
    ids, offsets, closed = inputs_of(backend, form)
    bag = dense_emb.EmbeddingBag(
        5,
        12,
        mode=mode,
        sparse=sparse,
        include_last_offset=closed,
        padding_idx=padding_idx,
        dtype=dtype,
    ).to(backend.device)
    weights = torch.randn(ids.shape).to(bag.weight.data).requires_grad_() if weighted else None
    gradient = torch.randn(3, 12).to(bag.weight.data)

    def step():
        output = bag(ids, offsets, weights)
        with torch.no_grad():
            assert same_bits(bag(ids, offsets, weights), output)
        gradients = torch.autograd.grad(output, [bag.weight, *[weights] * weighted], gradient)
        assert gradients[0].is_sparse == sparse
        return output, *(each.to_dense() for each in gradients)

    fast = step()
    turn_off_fast_path(monkeypatch)
    assert all(map(same_bits, fast, step()))
    last = "sparse_table_gradient" if sparse else "table_gradient"
    assert fast_calls == ["pool", "pool", *["sample_weight_gradient"] * weighted, last]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("batch_sizes", [None, [3, 3]])
def test_both_paths_give_many_tables_the_same_bits(
    backend, monkeypatch, fast_calls, sparse, batch_sizes
):
    lookup = a_lookup(
        sparse=sparse, batch_sizes=batch_sizes, padding_idx=[None, 2], output_dtype=torch.bfloat16
    )

    def step():
        torch.manual_seed(0)
        return run(backend, lookup, random_like)

    fast = step()
    turn_off_fast_path(monkeypatch)
    assert_same_bits(step(), fast)
    assert len(fast_calls) == 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", [1, 2])
def test_missing_offsets_are_never_built(backend, form, order):
    ids, offsets, closed = inputs_of(backend, form)
    table, weights = (
        torch.randn(s, device=backend.device, requires_grad=True) for s in ((5, 4), ids.shape)
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = summed(
            ids, table, offsets=offsets, per_sample_weights=weights, include_last_offset=closed
        )
        gradients = torch.autograd.grad(
            output.square().sum(), [table, weights], create_graph=order == 2
        )
        if order == 2:
            sum(gradient.square().sum() for gradient in gradients).backward()
    names = {event.name for event in profile.events()}
    assert "dense_emb::table_gradient" in names
    assert not names & {"aten::cat", "aten::arange", "aten::full", "aten::new_full"}


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives_in_each_form(backend, monkeypatch, form):
    ids, offsets, closed = inputs_of(backend, form)
    floats = [
        torch.randn(s, device=backend.device, requires_grad=True) for s in ((5, 4), ids.shape)
    ]

    def second():
        output = summed(
            ids,
            floats[0],
            offsets=offsets,
            per_sample_weights=floats[1],
            include_last_offset=closed,
        )
        first = torch.autograd.grad(output.square().sum(), floats, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), floats)

    fast = second()
    turn_off_fast_path(monkeypatch)
    assert all(map(same_bits, fast, second()))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (300, 1), (2, 700)])
@pytest.mark.parametrize("transposed", [False, True])
def test_2d_ids_of_any_shape_and_strides(backend, table, shape, transposed):
    ids = torch.randint(3, shape, device=backend.device)
    ids = ids.T.contiguous().T if transposed else ids
    weights = torch.ones_like(ids, dtype=torch.float32, requires_grad=True)
    output = summed(ids, table, per_sample_weights=weights)
    output.sum().backward()
    assert_equal(output, table[ids].sum(1))
    assert_equal(weights.grad, table[ids][..., 0])
    assert_equal(table.grad[:, 0], ids.flatten().bincount(minlength=3))


@pytest.mark.parametrize("mode", [compat.PoolingMode.SUM, compat.PoolingMode.MEAN])
@pytest.mark.parametrize("output_dtype", [compat.SparseType.FP32, compat.SparseType.BF16])
@pytest.mark.parametrize("weighted", [False, True])
def test_both_paths_give_flat_tables_the_same_bits(
    backend, monkeypatch, fast_calls, mode, output_dtype, weighted
):
    bags = compat.DenseTableBatchedEmbeddingBagsCodegen(
        [(5, 4), (7, 3)], [1, 0, 1], pooling_mode=mode, use_cpu=True, output_dtype=output_dtype
    ).to(backend.device)
    ids, offsets = backend.tensor([6, 0, 4, 4, 1, 3, 2]), backend.tensor([0, 0, 2, 3, 5, 5, 7])
    weights = torch.randn(7, device=backend.device) if weighted else None

    def step():
        output = bags(ids, offsets, weights)
        return output, *torch.autograd.grad(output, bags.weights, output)

    fast = step()
    turn_off_fast_path(monkeypatch)
    assert all(map(same_bits, fast, step()))
    assert len(fast_calls) == 2


def test_the_handle_of_a_dead_plan_is_refused(ids, table):
    plan = _C.Plan([3, 1], [0], [0], [-1], [], [], False, False, 0, 0, 0, False, True, "")
    arguments = plan.handle, ids, None, None, [table]
    assert_equal(torch.ops.dense_emb.pool.planned(*arguments), [[11], [20]])
    del plan
    with pytest.raises(ValueError, match="no plan"):
        torch.ops.dense_emb.pool.planned(*arguments)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_default_device_leaves_it_on(ids, table, fast_calls, sparse):
    with torch.device("meta"):
        output = summed(ids, table, sparse=sparse)
        output.sum().backward()
        assert len(fast_calls) == 2
        with FunctionWatcher():
            summed(ids, table)
        assert len(fast_calls) == 2
    assert_equal(table.grad, [[1], [3], [0]])


PRIVATE_NAMES = re.findall(r'_find\("(.+)"\)', Path(torch_private.__file__).read_text())


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_without_a_private_name_of_torch_it_is_off(ids, table, fast_calls, name):
    assert torch_private.missing == []
    owner, attribute = re.fullmatch(r"(.+)[:.](\w+)", name).groups()
    try:
        with pytest.MonkeyPatch.context() as patch:  # torch itself needs the name afterwards
            patch.delattr(pkgutil.resolve_name(owner), attribute)
            importlib.reload(torch_private)
        assert torch_private.missing == [name]
        summed(ids, table).sum().backward()
    finally:
        importlib.reload(torch_private)
    assert_equal(table.grad, [[1], [3], [0]])
    assert not fast_calls


def test_the_package_imports_and_trains_without_any_of_those_names():
    script = f"""
import contextlib, pkgutil, re, pytest, torch, torch._dynamo
with pytest.MonkeyPatch.context() as patch:
    for name in {PRIVATE_NAMES}:
        owner, attribute = re.fullmatch(r"(.+)[:.](\\w+)", name).groups()
        patch.delattr(pkgutil.resolve_name(owner), attribute)
    import dense_emb.__main__
assert len(dense_emb._core.torch_private.missing) == {len(PRIVATE_NAMES)}
assert dense_emb.__main__.main() == 0
bag = dense_emb.EmbeddingBag(3, 1, mode="sum")
for module in bag, torch.compile(bag, backend="aot_eager", fullgraph=True):
    module(torch.tensor([[0, 2]])).sum().backward()
assert bag.weight.grad.tolist() == [[2], [0], [2]]
"""
    process = python("-c", script)
    assert process.returncode == 0, process.stderr


def test_the_package_imports_and_trains_under_a_torch_that_lacks_private_operators():
    run_on_import = """
import re, torch, torch._dynamo
namespace = type(torch.ops.aten)
find = namespace.__getattribute__

def without_private_operators(self, name):
    if self is torch.ops.aten and re.match("_(foreach|amp|to|unsafe|has)_", name):
        raise AttributeError(name)
    return find(self, name)

namespace.__getattribute__, fallback = without_private_operators, namespace.__getattr__
del namespace.__getattr__
namespace.__getattr__ = lambda self, name: (
    without_private_operators(self, name) if name[:1] == "_" else fallback(self, name)
)
import dense_emb
del namespace.__getattribute__
namespace.__getattr__ = fallback

table = dense_emb.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
optimizer = dense_emb.optim.SGD(table.parameters(), lr=1)
(4 * table(torch.tensor([1]))).sum().backward()
assert repr(table.weight.grad).startswith("LazyGradient")
torch.nn.utils.clip_grad_norm_(table.parameters(), 2)
optimizer.step()
torch.testing.assert_close(table.weight.flatten(), torch.tensor([0.0, -2, 0]))
"""
    process = python("-c", run_on_import)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("flag", [None, 0, torch.tensor(False)], ids=str)
def test_a_flag_may_be_false_in_other_ways(flag):
    lookup = a_lookup()
    assert_equal(lookup.but(spare_indices=flag, sparse=flag)(), lookup())


def test_names_in_any_script_reach_the_message():
    bags = dense_emb.EmbeddingBags({"t": dense_emb.Table(3, 2)}, {"größe,s1,": "t", "商品": "t"})
    with pytest.raises(IndexError, match="'商品'"):
        bags(torch.tensor([0, 3]), torch.tensor([0, 1, 2]))


def test_false_is_not_taken_for_a_remembered_row_0(ids, table):
    assert_equal(summed(ids, table, padding_idx=0), [[10], [20]])
    with pytest.raises(ValueError, match="padding_idx"):
        summed(ids, table, padding_idx=False)


@pytest.mark.parametrize("watcher", [DispatchWatcher, FunctionWatcher])
def test_a_mode_sees_the_plain_operator(ids, table, watcher):
    with watcher() as mode:
        summed(ids, table)
    assert {name for name in mode.seen if "dense_emb" in name} == {"dense_emb.pool.default"}


def test_a_mode_around_only_the_backward_sees_the_plain_operator(ids, table):
    loss = summed(ids, table).sum()
    with DispatchWatcher() as mode:
        loss.backward()
    assert {n for n in mode.seen if "dense_emb" in n} == {"dense_emb.table_gradient.default"}
    assert_equal(table.grad, [[1], [3], [0]])


def test_a_subclass_keeps_its_type(ids, table):
    assert type(summed(ids.as_subclass(Subclass), table)) is Subclass
    assert type(summed(ids, table.as_subclass(Subclass))) is Subclass


@pytest.mark.parametrize("watched", ["neither", "forward", "backward"])
@pytest.mark.parametrize("weights", ["none", "constant", "trained"])
@pytest.mark.parametrize("offsets", [None, [0, 2]], ids=["2-D", "open"])
def test_checkpointing_may_take_the_other_path_the_second_time(
    backend, ids, table, watched, weights, offsets
):
    def during(part):
        return DispatchWatcher() if part == watched else contextlib.nullcontext()

    if offsets:
        ids, offsets = ids.flatten(), backend.tensor(offsets)
    ones = torch.ones_like(ids, dtype=torch.float32, requires_grad=weights == "trained")
    options = {"offsets": offsets, "per_sample_weights": None if weights == "none" else ones}
    with during("forward"):
        output = checkpoint(summed, ids, table, use_reentrant=False, **options)
    with during("backward"):
        output.sum().backward()
    assert_equal(table.grad, [[1], [3], [0]])
    if weights == "trained":
        assert_equal(ones.grad.flatten(), [1, 10, 10, 10])


def test_a_second_derivative(ids, table, fast_calls):
    (first,) = torch.autograd.grad(summed(ids, table).square().sum(), table, create_graph=True)
    assert_equal(first, [[22], [102], [0]])
    assert_equal(torch.autograd.grad(first.sum(), table)[0], [[4], [12], [0]])
    assert fast_calls


def test_transforms(ids, table):
    assert_equal(torch.func.grad(lambda t: summed(ids, t).sum())(table), [[1], [3], [0]])
    assert_equal(torch.vmap(summed, (0, None))(ids[:, None], table), [[[11]], [[20]]])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        summed(ids, forward_ad.make_dual(table.detach(), torch.ones_like(table)))


def test_vmap_over_only_the_backward(backend, ids, table):
    output = summed(ids, table)
    rows = torch.eye(2, device=backend.device)[..., None]
    jacobian = torch.vmap(lambda row: torch.autograd.grad(output, table, row)[0])(rows)
    assert_equal(jacobian[..., 0], [[1, 1, 0], [0, 2, 0]])


def test_a_table_that_has_outlived_its_transform(ids, table):
    escaped = []
    torch.func.grad(lambda t: escaped.append(t) or t.sum())(table)
    summed(ids, escaped[0]).sum().backward()
    assert_equal(table.grad, [[1], [3], [0]])


def test_compiled_autograd(ids, table):
    torch.compiler.reset()
    loss = summed(ids, table).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_equal(table.grad, [[1], [3], [0]])


@pytest.mark.parametrize("changed", ["input", "offsets", "per_sample_weights"])
def test_changing_an_input_before_the_backward_raises(backend, table, changed):
    given = {"input": [0, 1], "offsets": [0, 2], "per_sample_weights": [1.0, 1.0]}
    inputs = {name: backend.tensor(values) for name, values in given.items()}
    output = dense_emb.embedding_bag(weight=table, include_last_offset=True, **inputs)
    inputs[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_the_table_and_the_output_may_change_before_the_backward(ids, table):
    output = summed(ids, table).mul_(2)
    table.detach().zero_()
    output.sum().backward()
    assert_equal(table.grad, [[2], [6], [0]])


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_sparse_output_gradient_of_one_value(backend, ids, table, sparse):
    output = summed(ids, table, sparse=sparse)
    torch.nn.functional.embedding(backend.tensor([1]), output, sparse=True).sum().backward()
    assert_equal(table.grad, [[0], [2], [0]])


def test_no_output_gradient_gives_no_table_gradient(ids, table):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda _, gradient: None)

    Stop.apply(summed(ids, table)).sum().backward()
    assert table.grad is None
