"""`torch.compile`."""

import pytest
import torch
from compiling import forget_other_tests_graphs
from lookups import assert_equal, random_lookup
from models import ONE_OF_EACH_BACKEND, assert_right, lookup_of, make_bags, make_batch

import dense_emb

pytestmark = ONE_OF_EACH_BACKEND


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    forget_other_tests_graphs()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize(
    ("sizes", "modes", "weighted"),
    [
        ([2, 7, 3, 40], ("sum", "mean"), True),
        ([4, 2, 11], ("max", "mean"), False),
        ([[2, 2, 2], [5, 3, 2], [2, 9, 9]], ("max", "sum"), False),
        ([[[2, 3], [4, 2], [2, 2]], [[7, 2], [3, 3], [2, 5]]], ("sum", "mean"), True),
    ],
    ids=["fixed", "fixed-max", "variable-max", "ranks"],
)
def test_changing_batch_sizes_need_no_new_graph(backend, sizes, modes, weighted):
    bags = make_bags(backend.device, modes)

    def step(batch):
        output = bags(*batch)
        return output, bags.split(output, batch.batch_sizes)["y"]

    step = compiled(step, dynamic=True)
    for number, size in enumerate(sizes):
        batch = make_batch(backend.device, size, weighted)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            output, part = step(batch)
        assert_equal(part, bags.split(output, batch.batch_sizes)["y"])
        assert_right(output, lookup_of(bags, batch, modes))


def test_tables_tied_and_untied_after_compiling(backend):
    torch.compiler.reset()  # a graph for untied tables would round each one's gradient apart
    bags, batch = make_bags(backend.device, dtype=torch.bfloat16), make_batch(backend.device, 9)
    module = compiled(bags)
    for table in (bags.a_weight, bags.b_weight):
        bags.b_weight = table
        assert_right(module(*batch), lookup_of(bags, batch))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_the_function_with_every_option_and_a_table_listed_twice(backend, dtype):
    lookup = random_lookup(
        [(5, 3), (5, 3), (4, 2), (2, 2)],
        [[2, 3], [4], [0, 1, 2]],
        dtype=dtype,
        weighted=True,
        mode=["mean", "sum", "sum", "sum"],
        feature_table_map=[1, 0, 2],
        batch_sizes=[2, 1, 3],
        padding_idx=[None, -1, 0, None],
        output_dtype=torch.float32,
        spare_indices=True,
    )
    lookup.weights[1] = lookup.weights[0]
    lookup.offsets[-1] -= 1
    placed = lookup.on(backend.device)
    assert_right(compiled(dense_emb.embedding_bags)(**vars(placed)), placed)


def test_autocast_changes_nothing(backend):
    bags, batch = make_bags(backend.device), make_batch(backend.device, weighted=True)
    for module in (bags, compiled(bags)):
        with torch.autocast(backend.device.type, torch.bfloat16):
            output = module(*batch)
            assert output.dtype == torch.float32
            assert_right(output, lookup_of(bags, batch))


def test_checkpointing_inside_a_graph(backend):
    bags, batch = make_bags(backend.device), make_batch(backend.device, weighted=True)
    step = compiled(lambda *a: torch.utils.checkpoint.checkpoint(bags, *a, use_reentrant=False))
    assert_right(step(*batch), lookup_of(bags, batch))


@pytest.mark.backends("cpu-baseline", "gpu")
def test_compiled_autograd_after_an_eager_forward(backend):
    bags, batch = make_bags(backend.device), make_batch(backend.device, weighted=True)
    output = bags(*batch)
    with torch._dynamo.compiled_autograd._enable(compiled):
        assert_right(output, lookup_of(bags, batch))


def test_sparse_gradients(backend):
    bags, batch = make_bags(backend.device, sparse=True), make_batch(backend.device)
    assert_right(compiled(bags)(*batch), lookup_of(bags, batch, sparse=True))


def test_a_nested_input(backend):
    bag, batch = dense_emb.EmbeddingBag(11, 4, device=backend.device), make_batch(backend.device)
    nested = torch.nested.nested_tensor_from_jagged(batch.indices, batch.offsets)
    assert_equal(compiled(bag)(nested), bag(batch.indices, batch.offsets[:-1]))


def test_changing_the_ids_before_the_backward_raises(backend):
    batch = make_batch(backend.device)
    output = compiled(make_bags(backend.device))(*batch)
    batch.indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("field", "spoil", "error", "named"),
    [
        ("indices", lambda ids: ids + 11, IndexError, "11"),
        ("indices", torch.Tensor.float, TypeError, "indices"),
        ("offsets", lambda offsets: offsets.flip(0), ValueError, "offsets"),
        ("offsets", lambda offsets: offsets[:0], ValueError, "offsets"),
        ("per_sample_weights", lambda w: w[1:].detach().requires_grad_(), ValueError, "per_sample"),
        ("batch_sizes", lambda _: [-9, 2, 2], ValueError, "batch_sizes"),
    ],
)
def test_errors_keep_their_type(backend, field, spoil, error, named):
    batch = make_batch(backend.device, weighted=True)
    batch = batch._replace(**{field: spoil(getattr(batch, field))})
    with pytest.raises(error, match=named):
        compiled(make_bags(backend.device), dynamic=False)(*batch)
        dense_emb.check_errors()


def test_an_error_found_in_python_keeps_its_type_without_fullgraph(backend):
    batch = make_batch(backend.device)._replace(batch_sizes=[3, 3])
    with pytest.raises(ValueError, match="batch_sizes"):
        compiled(make_bags(backend.device), fullgraph=False)(*batch)


def test_func_grad_without_fullgraph(backend):
    bags, batch = make_bags(backend.device), make_batch(backend.device)
    gradient = torch.func.grad(lambda p: torch.func.functional_call(bags, p, batch).square().sum())
    tables = dict(bags.named_parameters())
    torch.testing.assert_close(compiled(gradient, fullgraph=False)(tables), gradient(tables))


def test_inductor_trains_a_model_with_large_results(backend):
    """Inductor reuses our results' memory, which from 64 KiB up on the CPU is not torch's own."""
    tables = {"a": dense_emb.Table(300, 64, "mean"), "b": dense_emb.Table(300, 64)}
    bags = dense_emb.EmbeddingBags(tables, device=backend.device)
    bags.b_weight = bags.a_weight

    def model(ids, offsets, weights):
        return (bags(ids % 300, offsets, weights.abs()).relu() * 2).t().contiguous()

    module = compiled(model, backend="inductor", dynamic=True)
    for number, size in enumerate([130, 257, 2]):
        ids = torch.randint(1000, (4 * size,), device=backend.device)
        offsets = torch.arange(0, 4 * size + 1, 2, device=backend.device)
        weights = torch.randn(4 * size, device=backend.device, requires_grad=True)
        results = []
        for function in (module, model):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                output = function(ids, offsets, weights)
            results.append([output, *torch.autograd.grad(output.sum(), [bags.a_weight, weights])])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_drop_ins_padding_may_be_numpys_integer(backend):
    padding = pytest.importorskip("numpy").int64(1)
    bag = dense_emb.EmbeddingBag(4, 2, padding_idx=padding, device=backend.device)
    assert_equal(compiled(bag)(backend.tensor([[1, 3]])), bag.weight[3:])
