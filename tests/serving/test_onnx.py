"""`torch.onnx.export` of the modules as they are, run in ONNX Runtime. An export takes seconds."""

import math

import pytest
import torch
from lookups import Lookup, assert_equal, from_bags
from models import lookup_of, make_bags, make_batch
from sequences import LENGTHS, make_sequence_batch, make_sequences, rows_of
from serving import ANY, BAD_IDS, BAD_OFFSETS, assert_output_is_right, spoiled
from torch import nn

import dense_emb
from dense_emb import compat

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
MODES = ("max", "mean")


def export(model, example=(), shapes=None):
    model = model.eval() if isinstance(model, nn.Module) else model
    return torch.onnx.export(
        model, tuple(example), dynamic_shapes=shapes, verbose=False
    ).model_proto


def runner(proto, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        names = [entry.name for entry in session.get_inputs()]
        arrays = [torch.as_tensor(value).detach().numpy() for value in inputs]
        outputs = session.run(None, dict(zip(names, arrays, strict=True)))
        return [torch.from_numpy(output) for output in outputs]

    return run


@pytest.fixture(scope="module")
def exported():
    """Row 3 is padding. Row 9 is NaN in part, and row 10 is as small as can be."""
    torch.manual_seed(0)
    bags = make_bags("cpu", MODES).requires_grad_(False)
    for table in bags.parameters():
        table[3], table[9, 1], table[10] = math.nan, math.nan, -math.inf
    return bags, export(bags, make_batch("cpu")[:2], ([ANY], [ANY]))


@pytest.mark.parametrize("size", [0, 1, 2, 50])
def test_any_batch_size(exported, size):
    bags, proto = exported
    batch = make_batch("cpu", size)
    assert_output_is_right(*runner(proto)(*batch[:2]), lookup_of(bags, batch, MODES))


@pytest.mark.parametrize(
    "bags_of_ids",
    [
        [[], [3], [3, 1, 3, 2], [1, 9, 2], [10], [10, 0], []] * 3,
        [[], []] * 3,
        [[1], [2], [], [], [4], [5]],
    ],
    ids=["padding and non-finite rows", "no ids", "a feature without ids"],
)
def test_special_bags(exported, bags_of_ids):
    bags, proto = exported
    ids = from_bags(bags_of_ids, [])
    batch = dense_emb.Batch(ids.indices, ids.offsets, None, None)
    assert_output_is_right(*runner(proto)(*batch[:2]), lookup_of(bags, batch, MODES))


def test_threads_lose_no_term_of_a_long_bag(exported):
    _, proto = exported
    indices, offsets = torch.randint(3, (60_000,)), torch.arange(4) * 20_000
    assert_equal(*runner(proto, threads=4)(indices, offsets), *runner(proto)(indices, offsets))


def test_the_graph_is_standard_and_has_no_loop(exported):
    _, proto = exported
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    assert "Loop" not in {node.op_type for node in proto.graph.node}


@pytest.mark.parametrize("fault", BAD_IDS | BAD_OFFSETS)
def test_bad_input_fails(exported, fault):
    with pytest.raises(ERRORS.InvalidArgument, match="out of data bounds"):
        runner(exported[1])(*spoiled((BAD_IDS | BAD_OFFSETS)[fault])[:2])


def without_bounds_checks(proto):
    """As a runtime would run it whose Gather reads some row of the tensor for a bad index."""
    unchecked = onnx.ModelProto()
    unchecked.CopyFrom(proto)
    del unchecked.graph.node[:]
    make, nodes = onnx.helper.make_node, unchecked.graph.node
    for number, node in enumerate(proto.graph.node):
        if node.op_type != "Gather":
            nodes.append(node)
            continue
        (data, index), name = node.input, f"unchecked{number}"
        nodes.append(make("Shape", [data], [f"{name}_shape"], end=1))
        nodes.append(make("Squeeze", [f"{name}_shape"], [f"{name}_rows"]))
        nodes.append(make("Mod", [index, f"{name}_rows"], [name]))
        nodes.append(make("Gather", [data, name], node.output))
    return unchecked


def test_bad_input_gives_nan_where_nothing_checks_bounds(exported):
    run = runner(without_bounds_checks(exported[1]))
    assert run(*spoiled({})[:2])[0].isfinite().all()
    for name, change in (BAD_IDS | BAD_OFFSETS).items():
        (output,) = run(*spoiled(change)[:2])
        assert output.numel() and output.isnan().all(), name


def test_a_variable_weighted_batch_in_half_precision():
    options = {"spare_indices": True, "output_dtype": torch.float32}
    bags = make_bags("cpu", dtype=torch.float16, **options)

    def make(sizes):
        ids, offsets, weights, _ = make_batch("cpu", sizes, weighted=True)
        ids, weights = (nn.functional.pad(t.detach(), (0, 2), value=-7) for t in (ids, weights))
        return dense_emb.Batch(ids.int(), offsets.int(), weights, sizes)

    shapes = [ANY], [ANY], [ANY], [[ANY] * 2] * 3
    run = runner(export(bags, make([[2, 3], [4, 2], [3, 5]]), shapes))
    batch = make([[1, 0], [7, 2], [0, 0]])
    sizes = torch.tensor(batch.batch_sizes).flatten()
    assert_output_is_right(*run(*batch[:3], *sizes), lookup_of(bags, batch, **options))
    for wrong in [1, 0, 7, 2, 0, 1], [1, 0, 7, 3, -1, 0], [2, -1, 7, 2, 0, 0]:
        with pytest.raises((ERRORS.InvalidArgument, ERRORS.Fail, ERRORS.RuntimeException)):
            run(*batch[:3], *wrong)


class DropIns(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = dense_emb.EmbeddingBag(11, 3, padding_idx=-1, dtype=torch.float64)
        self.sum = dense_emb.EmbeddingBag(11, 5, mode="sum", include_last_offset=True)
        self.shrunk = dense_emb.EmbeddingBag(11, 4, mode="sum", max_norm=1.5)
        self.tables = compat.DenseTableBatchedEmbeddingBagsCodegen(
            [(11, 4), (12, 2)], [1, 0, 1], use_cpu=True
        )

    def forward(self, indices, offsets, weights, rows):
        return (
            self.mean(indices, offsets[:-1]),
            self.mean(rows),
            self.sum(indices, offsets, weights),
            self.shrunk(indices, offsets[:-1]),
            self.tables(indices, offsets),
        )


def test_the_drop_ins():
    model = DropIns()
    example = *make_batch("cpu", weighted=True)[:3], torch.randint(11, (2, 3))
    run = runner(export(model, example, ([ANY], [ANY], [ANY], [ANY, ANY])))
    indices, offsets, weights, _ = make_batch("cpu", 9, weighted=True)
    rows = torch.randint(11, (5, 4))
    mean = Lookup(indices, [model.mean.weight], offsets, mode="mean", padding_idx=10)
    lookups = [
        mean,
        mean.but(indices=rows.flatten(), offsets=torch.arange(6) * 4),
        Lookup(indices, [model.sum.weight], offsets, per_sample_weights=weights),
        Lookup(indices, [model.shrunk.weight.renorm(2, 0, 1.5)], offsets),
        Lookup(
            indices, model.tables.split_embedding_weights(), offsets, feature_table_map=[1, 0, 1]
        ),
    ]
    for output, lookup in zip(run(indices, offsets, weights, rows), lookups, strict=True):
        assert_output_is_right(output, lookup)


@pytest.mark.parametrize("exported_first", [False, True], ids=["module", "program"])
def test_embedding(exported_first):
    model = dense_emb.Embedding(11, 4, padding_idx=2, scale_grad_by_freq=True).eval()
    nn.init.normal_(model.weight)  # the padding row is returned as it is stored
    example, shapes = (torch.randint(11, (2, 3)),), ([ANY, ANY],)
    if exported_first:
        proto = export(torch.export.export(model, example, dynamic_shapes=shapes))
    else:
        proto = export(model, example, shapes)
        assert "ScatterElements" not in {node.op_type for node in proto.graph.node}
    for ids in torch.arange(11).repeat(5, 1), torch.tensor([[2]]), torch.zeros(0, 3).long():
        assert_equal(*runner(proto)(ids), model.weight[ids])
    for bad in [[0, -1]], [[11, 0]]:
        with pytest.raises(ERRORS.InvalidArgument, match="out of data bounds"):
            runner(proto)(bad)
        assert runner(without_bounds_checks(proto))(bad)[0].isnan().all()


def test_a_program_that_was_exported_from_one_sample():
    bags = make_bags("cpu", MODES).eval()
    program = torch.export.export(bags, make_batch("cpu", 1)[:2], dynamic_shapes=([ANY], [ANY]))
    batch = make_batch("cpu", 5)
    assert_output_is_right(*runner(export(program))(*batch[:2]), lookup_of(bags, batch, MODES))


def test_sequences_take_any_number_of_ids():
    sequences = make_sequences()
    run = runner(export(sequences, make_sequence_batch(sequences)[:2], ([ANY], [ANY])))
    for lengths in LENGTHS.values():
        batch = make_sequence_batch(sequences, lengths)
        assert_equal(*run(*batch[:2]), rows_of(sequences.weights, batch))
    for change in (BAD_IDS | BAD_OFFSETS).values():
        with pytest.raises((ERRORS.InvalidArgument, ERRORS.Fail)):
            run(*spoiled(change)[:2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_torchscript_exporter_is_refused(tmp_path):
    indices, offsets, *_ = make_batch("cpu")
    for module, example in [
        (make_bags("cpu"), (indices, offsets)),
        (dense_emb.EmbeddingBag(11, 4), (indices, offsets)),
        (dense_emb.Embedding(11, 4), (indices,)),
    ]:
        with pytest.raises(NotImplementedError, match="dynamo=True"):
            torch.onnx.export(module, example, tmp_path / "model.onnx", dynamo=False)
