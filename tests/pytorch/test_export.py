"""`torch.export` and `torch.jit.trace`."""

import io

import pytest
import torch
from lookups import assert_equal
from models import ONE_OF_EACH_BACKEND, assert_right, lookup_of, make_bags, make_batch

import dense_emb

# A program calls the operators that a module calls. Only its errors can differ in the simulator.
pytestmark = pytest.mark.backends("cpu-baseline", "gpu")
ANY = torch.export.Dim.DYNAMIC
STRICT = pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@STRICT
@pytest.mark.parametrize(
    ("sizes", "modes"),
    [((2, 7), ("sum", "mean")), (([2, 3, 2], [5, 2, 4]), ("max", "mean"))],
    ids=["fixed", "variable"],
)
def test_a_loaded_program_trains_on_another_batch_size(backend, strict, sizes, modes):
    weighted = "max" not in modes
    example, batch = (make_batch(backend.device, size, weighted) for size in sizes)
    shapes = [ANY], [ANY], [ANY] if weighted else None, example.batch_sizes and [ANY] * 3
    bags = make_bags(backend.device, modes)
    program = torch.export.export(bags, tuple(example), dynamic_shapes=shapes, strict=strict)
    loaded = saved_and_loaded(program).module()
    output = loaded(*batch)
    assert_equal(output, bags(*batch))
    assert_right(output, lookup_of(loaded, batch, modes))


@ONE_OF_EACH_BACKEND
def test_a_decomposed_program_with_tied_tables_runs_and_checks_its_ids(backend):
    bags, batch = make_bags(backend.device), make_batch(backend.device)
    bags.b_weight = bags.a_weight
    module = torch.export.export(bags, tuple(batch)).run_decompositions().module()
    assert_equal(module(*batch), bags(*batch))
    with pytest.raises(IndexError, match="11"):
        module(*batch._replace(indices=torch.full_like(batch.indices, 11)))
        dense_emb.check_errors()


@STRICT
def test_embedding_bag(backend, strict):
    bag = dense_emb.EmbeddingBag(11, 4, device=backend.device)
    example, (ids, offsets, *_) = make_batch(backend.device), make_batch(backend.device, 5)
    program = torch.export.export(bag, example[:2], dynamic_shapes=([ANY], [ANY]), strict=strict)
    assert_equal(saved_and_loaded(program).module()(ids, offsets[:-2]), bag(ids, offsets[:-2]))


def test_a_program_refuses_the_transforms_that_it_cannot_serve(backend):
    batch = make_batch(backend.device, weighted=True)
    module = torch.export.export(make_bags(backend.device), tuple(batch)).module()
    weights = batch.per_sample_weights.detach()

    def total(weights):
        return module(*batch._replace(per_sample_weights=weights)).sum()

    with pytest.raises(NotImplementedError):
        torch.func.grad(total)(weights)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(total, (weights,), (weights,))
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        total(torch.autograd.forward_ad.make_dual(weights, weights))


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_jit_trace_records_embedding_bag_for_any_batch(backend):
    bag = dense_emb.EmbeddingBag(11, 4, padding_idx=3, device=backend.device)
    traced = torch.jit.trace(bag, make_batch(backend.device)[:2])
    ids, offsets, *_ = make_batch(backend.device, 5)
    outputs = [module(ids, offsets[:-2]) for module in (traced, bag)]
    assert_equal(*outputs)
    assert_equal(*(torch.autograd.grad(output.sum(), bag.weight)[0] for output in outputs))


@pytest.mark.filterwarnings(
    "ignore:`torch.jit:DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
def test_jit_trace_of_many_tables_is_refused(backend):
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        torch.jit.trace(make_bags(backend.device), make_batch(backend.device)[:2])
