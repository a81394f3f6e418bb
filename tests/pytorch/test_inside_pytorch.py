"""Eager PyTorch's machinery: transforms, modes, copies and files."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from lookups import assert_equal
from models import ONE_OF_EACH_AND_PORTABLE, assert_right, lookup_of, make_bags, make_batch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import dense_emb

pytestmark = ONE_OF_EACH_AND_PORTABLE


@pytest.fixture
def bags(backend):
    return make_bags(backend.device)


@pytest.fixture
def batch(backend):
    return make_batch(backend.device, [2, 5, 3], weighted=True)


def of_floats(lookup, compute=lambda lookup: lookup()):
    """`lookup` as a function of its tables and sample weights."""
    return lambda a, b, w: compute(lookup.but(weights=[a, b], per_sample_weights=w))


def test_func_grad_to_the_second_order_and_vjp(bags, batch):
    def derivatives(function, floats):
        first = torch.func.grad(lambda *t: function(*t).square().sum(), (0, 1, 2))
        second = torch.func.grad(lambda *t: sum(g.square().sum() for g in first(*t)), (0, 1, 2))
        output, pull_back = torch.func.vjp(function, *floats)
        return *first(*floats), *second(*floats), *pull_back(output)

    lookup = lookup_of(bags, batch)
    floats = [torch.randint_like(t, -2, 3) for t in lookup.floats]
    lookup.mode = "sum"  # of small integers, so that float32 makes no error
    expected = derivatives(of_floats(lookup, reference.output), [t.double() for t in floats])
    for left, right in zip(derivatives(of_floats(lookup), floats), expected, strict=True):
        assert right.any()
        assert_equal(left, right)


def test_func_grad_through_functional_call(backend):
    bags, batch = make_bags(backend.device, ("max", "mean")), make_batch(backend.device)
    tables = {name: table.detach() for name, table in bags.named_parameters()}
    found = torch.func.grad(lambda t: torch.func.functional_call(bags, t, batch).sum())(tables)
    bags(*batch).sum().backward()
    for name, table in bags.named_parameters():
        assert_equal(found[name], table.grad)


@pytest.mark.parametrize("dual", range(3))
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_forward_mode_is_refused(bags, batch, dual, grad_enabled):
    lookup = lookup_of(bags, batch)
    floats = [tensor.detach() for tensor in lookup.floats]
    with forward_ad.dual_level(), torch.set_grad_enabled(grad_enabled):
        assert_equal(of_floats(lookup)(*floats), lookup())  # no tangent, nothing to refuse
        floats[dual] = forward_ad.make_dual(floats[dual], torch.ones_like(floats[dual]))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            of_floats(lookup)(*floats)


def test_forward_mode_through_the_backward_is_refused(bags, batch):
    output = bags(*batch)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        output.backward(forward_ad.make_dual(torch.ones_like(output), torch.ones_like(output)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, w: torch.func.jvp(f, (w,), (w,)),
        lambda f, w: torch.vmap(f)(w.expand(0, -1, -1)),
        lambda f, w: torch.func.jacfwd(f)(w),
        lambda f, w: torch.func.functionalize(f)(w),
        lambda f, w: torch.autograd.functional.jacobian(f, w, vectorize=True),
    ],
    ids=["jvp", "empty vmap", "jacfwd", "functionalize", "batched gradients"],
)
def test_other_transforms_are_refused(bags, batch, transform):
    def function(table):
        return torch.func.functional_call(bags, {"a_weight": table}, batch)

    with pytest.raises(RuntimeError, match=r"do not support|Functionalize|Batching rule"):
        transform(function, bags.a_weight.detach())


def test_vmap_over_tables_and_sample_weights_and_a_backward_through_it(bags, batch):
    lookup = lookup_of(bags, batch)
    a, b, weights = lookup.floats
    tables = torch.stack([a, -b, b], dim=1)
    mapped = torch.vmap(of_floats(lookup), (1, None, 0))(tables, b, weights.expand(3, -1))
    looped = torch.stack([of_floats(lookup)(table, b, weights) for table in tables.unbind(1)])
    assert_equal(mapped, looped)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(output.sin().sum(), lookup.floats, retain_graph=True)
            for output in (mapped, looped)
        )
    )


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_per_sample_gradients(backend, mode):
    table = torch.randn(7, 3, device=backend.device)
    samples = torch.randint(7, (4, 2, 5), device=backend.device)

    def gradient(ids, sparse=False):
        return torch.func.grad(
            lambda t: dense_emb.embedding_bag(ids, t, mode=mode, sparse=sparse).square().sum()
        )(table)

    assert_equal(torch.vmap(gradient)(samples), torch.stack([gradient(ids) for ids in samples]))
    with pytest.raises(NotImplementedError, match="sparse=False"):
        torch.vmap(gradient)(samples, sparse=True)


def test_jacrev(bags, batch):
    lookup = lookup_of(bags, batch)
    exact = torch.autograd.functional.jacobian(
        of_floats(lookup, reference.output), tuple(lookup.floats)
    )
    found = torch.func.jacrev(of_floats(lookup), (0, 1, 2))(*lookup.floats)
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(bags, batch, reentrant):
    floats = lookup_of(bags, batch).floats
    expected = torch.autograd.grad(bags(*batch).sin().sum(), floats)
    checkpoint(lambda *a: bags(*a).sin(), *batch, use_reentrant=reentrant).sum().backward()
    for tensor, gradient in zip(floats, expected, strict=True):
        assert_equal(tensor.grad, gradient)


def test_saved_tensors_may_be_moved_away(backend):
    modes = "max", "mean"
    bags, batch = make_bags(backend.device, modes), make_batch(backend.device)
    lookup = lookup_of(bags, batch._replace(indices=batch.indices.clone()), modes)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        output = bags(*batch)
    batch.indices.zero_()
    assert_right(output, lookup)


def test_inference_mode(backend, bags, batch):
    with torch.inference_mode():
        output = bags(*batch)
        made_inside = make_bags(backend.device)
        made_inside.load_state_dict(bags.state_dict())
        assert_equal(made_inside(batch.indices.clone(), *batch[1:]), output)
    assert output.is_inference() and not output.requires_grad
    assert_equal(output, bags(*batch))


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_accumulate_over_batches_with_large_results(backend, sparse):
    """On the CPU a large gradient's memory is reused, but never while `.grad` holds it."""
    table = dense_emb.Table(600, 64)
    bags = dense_emb.EmbeddingBags({"a": table}, sparse=sparse, device=backend.device)
    batches = torch.randint(600, (3, 300, 2), device=backend.device)
    for ids in batches:
        bags(*bags.pack({"a": ids})).sum().backward()
    assert_equal(
        bags.a_weight.grad, batches.flatten().bincount(minlength=600)[:, None].expand(-1, 64)
    )


@pytest.mark.parametrize("changed", ["indices", "offsets", "per_sample_weights", "table"])
def test_changing_an_input_before_the_backward_raises(bags, batch, changed):
    output = bags(*batch)
    (bags.a_weight if changed == "table" else getattr(batch, changed)).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_construction_on_the_meta_device(backend, batch):
    with torch.device("meta"):
        bags = make_bags(None)
    shape_only = bags(*batch.to("meta"))
    shape_only.sum().backward(inputs=[bags.a_weight])
    assert shape_only.is_meta and bags.a_weight.grad.shape == (11, 4)
    with pytest.raises(ValueError, match="device"):
        bags(*batch)

    bags.zero_grad()
    bags.to_empty(device=backend.device).reset_parameters()
    assert bags.b_weight.any(dim=1).tolist() == [row != 3 for row in range(11)]
    output = bags(*batch)
    assert output.shape == shape_only.shape
    assert_right(output, lookup_of(bags, batch))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_to(backend, batch, dtype):
    bags = make_bags("cpu")
    bags(*make_batch("cpu"))
    bags.to(backend.device, dtype)
    assert bags.a_weight.dtype == dtype
    assert_right(bags(*batch), lookup_of(bags, batch))


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), through_torch_save],
    ids=["deepcopy", "pickle", "torch.save"],
)


@COPIES
def test_a_copy_has_tables_of_its_own_and_keeps_its_ties(bags, batch, duplicate):
    bags.b_weight = bags.a_weight
    expected = bags(*batch)
    copied = duplicate(bags)
    bags.a_weight.detach().zero_()
    assert copied.a_weight is copied.b_weight
    assert copied.pack == bags.pack
    assert_equal(copied(*batch), expected)
    assert_right(copied(*batch), lookup_of(copied, batch))


@COPIES
def test_a_copy_of_embedding_bag(duplicate):
    bag, ids = dense_emb.EmbeddingBag(5, 3, mode="max"), torch.tensor([[1, 4]])
    copied = duplicate(bag)
    assert type(copied) is dense_emb.EmbeddingBag
    assert_equal(copied(ids), bag(ids))


@pytest.mark.parametrize("keep", [copy.deepcopy, through_torch_save, torch.Tensor.share_memory_])
def test_a_large_output_can_be_copied_saved_and_shared(keep):
    table, ids = torch.randn(300, 64), torch.arange(300)[:, None]
    kept = keep(dense_emb.embedding_bag(ids, table))
    dense_emb.embedding_bag(ids, -table)  # takes the first output's memory, if that is free
    assert_equal(kept, table)


def test_safetensors(backend, bags, batch, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    files.save_model(bags, tmp_path / "bags.safetensors")
    loaded = make_bags(backend.device)
    files.load_model(loaded, tmp_path / "bags.safetensors")
    assert_equal(loaded(*batch), bags(*batch))


def test_threads_share_a_module_each_in_its_own_mode(backend, bags):
    def work(number):
        with torch.set_grad_enabled(number % 2 == 0):
            output = bags(*batches[number])
        assert output.requires_grad == (number % 2 == 0)
        return torch.autograd.grad(output.sum(), bags.a_weight)[0] if number % 2 == 0 else output

    batches = [make_batch(backend.device, size) for size in range(2, 26)]
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(work, range(len(batches)))):
            assert_equal(result, work(number))
