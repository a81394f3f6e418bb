"""The modules that `quantize` makes, against float64 on what their tables decode to.

Compiling an AOTInductor package is slow, so the one of tests/serving has them too.
"""

import pytest
import torch
from compiling import forget_other_tests_graphs
from faults import error_from
from lookups import Lookup, assert_equal, from_bags
from models import ONE_OF_EACH_BACKEND, lookup_of, make_bags, make_batch
from quantized import assert_right, decode
from serving import ANY, BAD_IDS, BAD_OFFSETS, spoiled
from torch import nn

import dense_emb
from dense_emb import Table, quantize

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec:FutureWarning", "ignore:`torch.jit:DeprecationWarning"
)
EACH_ROUTE = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")


def assert_module_is_right(output, module, lookup, widths):
    """`lookup` is one of `module`'s stored tables."""
    assert not output.requires_grad
    tables = [table.cpu() for table in lookup.weights]
    decoded = [decode(t, width, module.bits) for t, width in zip(tables, widths, strict=True)]
    plain = lookup.but(weights=decoded).map_floats(lambda tensor: tensor.detach().cpu())
    plain = plain.but(indices=lookup.indices.cpu(), offsets=lookup.offsets.cpu())
    assert_right(output, plain, tables, module.bits)


def assert_bags_are_right(output, bags, batch, *modes, **options):
    assert_module_is_right(output, bags, lookup_of(bags, batch, *modes, **options), [4, 4])


@EACH_ROUTE
@pytest.mark.parametrize("size", [3, [2, 0, 5], [[1, 2], [3, 0], [2, 2]]])
@pytest.mark.parametrize("modes", [("sum", "mean"), ("max", "sum")])
def test_embedding_bags(backend, bits, size, modes):
    bags = quantize(make_bags(backend.device, modes), bits)
    batch = make_batch(backend.device, size, weighted="max" not in modes)
    assert_bags_are_right(bags(*batch), bags, batch, modes)


@EACH_ROUTE
@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        ({"dtype": torch.bfloat16}, None, torch.float32),
        ({"output_dtype": torch.float16}, None, torch.float16),
        ({"output_dtype": torch.float16}, torch.bfloat16, torch.bfloat16),
        ({}, torch.float64, torch.float64),
    ],
)
def test_the_output_dtype(backend, own, given, expected):
    bags = quantize(make_bags(backend.device, **own), output_dtype=given)
    batch = make_batch(backend.device, weighted=True)
    batch = batch._replace(per_sample_weights=batch.per_sample_weights.double())
    assert_bags_are_right(bags(*batch), bags, batch, output_dtype=expected)


def test_pack_split_and_select(bits):
    tables = {"users": Table(9, 3, hashed=True), "items": Table(20, 6, "mean", padding_idx=-1)}
    features = {"user": "users", "seen": "items", "item": "items"}
    model = dense_emb.EmbeddingBags(tables, features)
    ids = {"user": ["ann", "bo"], "seen": [[1, 19, 2], []], "item": [[4], [5], [6]]}
    bags = quantize(model, bits)
    batch = bags.pack(ids, variable_batch=True)
    assert batch.indices.equal(model.pack(ids, variable_batch=True).indices)
    options = {"feature_table_map": [0, 1, 1], "mode": ["sum", "mean"], "padding_idx": [None, 19]}
    lookup = Lookup(weights=list(bags.weights.values()), **batch._asdict(), **options)
    assert_module_is_right(bags(*batch), bags, lookup, [3, 6])

    pooled = bags.split(bags(*batch), batch.batch_sizes)
    assert [rows.shape for rows in pooled.values()] == [(2, 3), (2, 6), (3, 6)]
    tower = bags.select(["seen", "user"])
    assert tower.weights["items"] is bags.weights["items"]
    output = tower(*tower.pack({name: ids[name] for name in ("seen", "user")}))
    assert output.equal(torch.cat([pooled["seen"], pooled["user"]], dim=1))


@EACH_ROUTE
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_takes_every_form_of_input(backend, bits, mode):
    bag = quantize(dense_emb.EmbeddingBag(9, 5, mode=mode, padding_idx=-1).to(backend.device), bits)
    ids, offsets = backend.tensor([[1, 8, 2], [8, 8, 8], [0, 4, 4]]), backend.tensor([0, 3, 6, 9])
    scales = torch.randn(3, 3, device=backend.device) if mode == "sum" else None
    flat = None if scales is None else scales.flatten()
    nest = torch.nested.nested_tensor_from_jagged
    outputs = [
        bag(ids, per_sample_weights=scales),
        bag(ids.flatten().short(), offsets[:-1].int(), flat),
        bag(nest(ids.flatten(), offsets), None, None if flat is None else nest(flat, offsets)),
    ]
    bag.include_last_offset = True
    outputs.append(bag(ids.flatten(), offsets, flat))
    lookup = Lookup(ids.flatten(), [bag.weight], offsets, mode, None, flat, padding_idx=8)
    for output in outputs:
        assert_module_is_right(output, bag, lookup, [5])


@EACH_ROUTE
@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 3, 2)])
def test_embedding(backend, bits, shape):
    rows = quantize(dense_emb.Embedding(9, 5, device=backend.device), bits)
    ids = torch.randint(9, shape)
    output = rows(ids.to(backend.device))
    assert output.shape == (*shape, 5)
    lookup = from_bags(ids.view(-1, 1).tolist(), [rows.weight])
    assert_module_is_right(output.view(-1, 5), rows, lookup, [5])


def test_embedding_returns_its_padding_row_and_takes_jagged_ids(bits):
    table = torch.tensor([[7.0], [2.0]])
    rows = quantize(dense_emb.Embedding.from_pretrained(table, padding_idx=0), bits)
    ids = torch.nested.nested_tensor([[0, 1], [0]], layout=torch.jagged)
    assert [bag.tolist() for bag in rows(ids).unbind()] == [[[7], [2]], [[7]]]


@EACH_ROUTE
@pytest.mark.parametrize("fault", BAD_IDS)
def test_a_bad_id_has_the_float_modules_message(backend, fault):
    bags, batch = make_bags(backend.device), spoiled(BAD_IDS[fault]).to(backend.device)
    expected = error_from(backend, lambda: bags(*batch), IndexError)
    assert error_from(backend, lambda: quantize(bags)(*batch), IndexError) == expected


@EACH_ROUTE
def test_other_bad_input_has_the_float_modules_error(backend):
    good = make_batch(backend.device)
    spoilt = [spoiled(change).to(backend.device) for change in BAD_OFFSETS.values()]
    spoilt += [
        good._replace(indices=good.indices.float()),
        good._replace(indices=good.indices.tolist()),
        good._replace(offsets=None),
        good._replace(per_sample_weights=good.indices),
        good._replace(per_sample_weights=good.offsets.float()),
        good._replace(batch_sizes=[1, 1, 1]),
    ]

    def error_of(module, batch):
        with pytest.raises((TypeError, ValueError)) as raised:
            module(*batch)
            dense_emb.check_errors()
        return raised.type, str(raised.value)

    bags = make_bags(backend.device)
    for batch in spoilt:
        assert error_of(quantize(bags), batch) == error_of(bags, batch)


def test_the_layers_above_still_train():
    model = quantize(nn.Sequential(dense_emb.EmbeddingBag(9, 4), nn.Linear(4, 1)))
    model(torch.tensor([[1, 2]])).sum().backward()
    assert [parameter.grad is None for parameter in model.parameters()] == [True, False, False]


class Model(nn.Module):
    """A fixed batch at 8 bits; a variable, weighted one at 4; and the drop-ins."""

    def __init__(self, device):
        super().__init__()
        self.fixed = quantize(make_bags(device, ("max", "mean")))
        self.variable = quantize(make_bags(device), 4, output_dtype=torch.bfloat16)
        self.bag = quantize(dense_emb.EmbeddingBag(11, 3, device=device), 4)
        self.rows = quantize(dense_emb.Embedding(11, 3, device=device))

    def variable_batch(self, indices, offsets):
        size = (offsets.size(0) - 1) // 3
        return dense_emb.Batch(indices, offsets, indices.float(), [2 * size, 0, size])

    def forward(self, indices, offsets):
        return (
            self.fixed(indices, offsets),
            self.variable(*self.variable_batch(indices, offsets)),
            self.bag(indices, offsets[:-1]),
            self.rows(indices),
        )

    def check(self, recorded, size):
        batch = make_batch(self.rows.weight.device, size)
        indices, offsets = batch[:2]
        fixed, variable, bag, rows = recorded(indices, offsets)
        assert_bags_are_right(fixed, self.fixed, batch, ("max", "mean"))
        batch = self.variable_batch(indices, offsets)
        assert_bags_are_right(variable, self.variable, batch, output_dtype=torch.bfloat16)
        lookup = Lookup(indices, [self.bag.weight], offsets, "mean")
        assert_module_is_right(bag, self.bag, lookup, [3])
        lookup = Lookup(indices, [self.rows.weight], torch.arange(len(indices) + 1))
        assert_module_is_right(rows, self.rows, lookup, [3])


def export(model):
    example = make_batch(model.rows.weight.device, 3)[:2]
    return torch.export.export(model, example, dynamic_shapes=([ANY], [ANY]))


@ONE_OF_EACH_BACKEND
def test_compile_needs_one_graph_for_every_batch_size(backend):
    forget_other_tests_graphs()
    model = Model(backend.device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    model.check(compiled, 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        model.check(compiled, 20)


@ONE_OF_EACH_BACKEND
def test_an_exported_program_is_saved_and_loaded(backend, tmp_path):
    model = Model(backend.device)
    torch.export.save(export(model), tmp_path / "model.pt2")
    model.check(torch.export.load(tmp_path / "model.pt2").module(), 9)


def test_the_operator_passes_opcheck(bits):
    bags = quantize(make_bags("cpu"), bits)
    indices, offsets, scales, _ = make_batch("cpu", weighted=True)
    layout = [11, 4, 11, 4], [0, 1, 1], [0, 1, 1], [3, 3, -1], None, False
    rest = list(bags.parameters()), bits, scales.detach(), "torch.float16", True, ""
    operator = torch.ops.dense_emb.quantized_pool.default
    torch.library.opcheck(operator, (indices, offsets, *layout, *rest))


def test_torch_fx_traces_the_drop_ins():
    model = quantize(nn.Sequential(dense_emb.EmbeddingBag(9, 4), nn.Linear(4, 1)))
    rows, ids = quantize(dense_emb.Embedding(9, 4)), torch.tensor([[1, 2]])
    for module in model, rows:
        assert_equal(torch.fx.symbolic_trace(module)(ids), module(ids))


def test_torchscript_and_to_torch_say_why_not():
    model = nn.Sequential(quantize(dense_emb.EmbeddingBag(9, 4)))
    with pytest.raises(NotImplementedError, match=r"cannot be scripted; use torch\.export"):
        torch.jit.script(model)
    with pytest.raises(NotImplementedError, match=r"cannot record a quantized lookup"):
        torch.jit.trace(model, torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match=r"convert 0: it is quantized.*Convert the float model"):
        dense_emb.to_torch(model)


def test_onnx_says_why_not():
    pytest.importorskip("onnxscript")
    bags = quantize(make_bags("cpu")).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="quantized tables cannot be exported"):
        torch.onnx.export(bags, make_batch("cpu")[:2], verbose=False)
