"""What `quantize` stores, what it refuses, and what it leaves alone."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
from models import make_bags, make_batch
from quantized import decode, terms_of
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import dense_emb
from dense_emb import compat, quantize


def stored(rows, bits):
    table = torch.as_tensor(rows)
    return quantize(dense_emb.Embedding.from_pretrained(table), bits).weight


def make_model(device="cpu"):
    return nn.ModuleDict(
        {
            "bags": make_bags(device),
            "bag": dense_emb.EmbeddingBag(11, 5, device=device),
            "rows": dense_emb.Embedding(11, 8, device=device),
            "linear": nn.Linear(8, 11, device=device),
        }
    )


def outputs_of(model, batch):
    ids = batch.indices
    return [model.bags(*batch), model.bag(ids, batch.offsets[:-1]), model.rows(ids)]


def assert_same_outputs(model, other):
    batch = make_batch("cpu")
    torch.testing.assert_close(outputs_of(model, batch), outputs_of(other, batch), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [1, 2, 7, 16])
def test_each_element_is_within_half_a_step(bits, dtype, width):
    spreads, centres = torch.logspace(-6, 3, 40)[:, None], torch.randn(40, 1) * 3
    table = (torch.randn(40, width) * spreads + centres).to(dtype).t().contiguous().t()
    rows, table = stored(table, bits), table.double()
    factor = torch.finfo({8: torch.float32, 4: torch.float16}[bits])
    assert rows.dtype == torch.uint8
    assert rows.shape == (40, math.ceil(width * bits / 8) + factor.bits // 4)

    # The bias is at most one of its own steps below the row, and the scale one above the range's.
    low, high = table.aminmax(dim=1, keepdim=True)
    span = high - low + factor.eps * (low.abs() + factor.tiny)
    step = span / (2**bits - 1) * (1 + factor.eps) + factor.eps * factor.tiny
    assert ((decode(rows, width, bits) - table).abs() <= step / 2 + span * 2**-22).all()


def test_constant_rows_are_exact(bits):
    table = [[0.0] * 5, [-3.0] * 5]
    assert decode(stored(table, bits), 5, bits).tolist() == table


def test_an_odd_width_of_four_bits_is_padded_by_one_code():
    rows = stored([[0.0, 15, 7], [15, 0, 1]], 4)
    assert rows.tolist() == [[0xF0, 0x07, 0, 0x3C, 0, 0], [0x0F, 0x01, 0, 0x3C, 0, 0]]


def test_torch_reads_our_rows_and_we_read_its_rows(bits):
    name = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}[bits]
    prepack, unpack = (getattr(torch.ops.quantized, f"{name}_{op}") for op in ("prepack", "unpack"))
    table = torch.randn(9, 12)
    module = quantize(dense_emb.Embedding.from_pretrained(table), bits)
    torch.testing.assert_close(unpack(module.weight), decode(module.weight, 12, bits).float())
    module.load_state_dict({"weight": prepack(table)})
    torch.testing.assert_close(module(torch.arange(9)), unpack(prepack(table)))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_is_named(bits, value):
    model = nn.Sequential(dense_emb.EmbeddingBags({"items": dense_emb.Table(270_000, 4)}))
    model[0].weights["items"].detach()[269_000] = torch.tensor([1, value, 2, 3])
    with pytest.raises(ValueError, match=r"row 269000 of table '0\.items_weight' holds NaN or inf"):
        quantize(model, bits)


@pytest.mark.parametrize(
    ("bits", "row"), [(4, [-90_000, 90_000]), (4, [0, 1e6]), (4, [7e4, 7e4]), (8, [-3e38, 3e38])]
)
def test_a_row_too_large_for_its_scale_and_bias_is_named(bits, row):
    with pytest.raises(ValueError, match=r"row 1 of table 'weight' runs from .* cannot hold"):
        stored([[0.0, 1.0], row], bits)


def test_the_widest_row_of_four_bits():
    row = [[-65504.0, 14 * 65504]]
    assert sum(terms_of(stored(row, 4), 2, 4)).tolist() == row


class LargestNewFloats(TorchDispatchMode):
    def __init__(self, table):
        super().__init__()
        self.table, self.elements = table.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_float and result.untyped_storage().data_ptr() != self.table:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.backends("portable")
def test_neither_quantizing_nor_a_lookup_holds_a_table_of_floats(backend, bits):
    bag = dense_emb.EmbeddingBag(2**17, 32, max_norm=5, dtype=torch.bfloat16)
    with LargestNewFloats(bag.weight) as largest:
        quantized = quantize(bag, bits)
    assert 0 < largest.elements <= bag.weight.numel() // 4
    with LargestNewFloats(bag.weight) as largest:
        quantized(torch.tensor([[1, 2, 3]]))
    assert largest.elements == 3 * 32


def test_the_model_is_unchanged_and_its_other_parameters_can_be_shared(bits):
    model = make_model()
    before = copy.deepcopy(model)
    quantized = quantize(model, bits, share=True)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    assert quantized.linear.weight is model.linear.weight
    assert list(quantized.state_dict()) == list(model.state_dict())
    assert repr(quantized).count(f"bits={bits}") == 3


def test_tied_tables_stay_tied_and_a_tied_layer_keeps_its_floats():
    model = make_model()
    model.bags.b_weight, model.linear.weight = model.bags.a_weight, model.rows.weight
    model["tower"] = model.bags.select(["y"])
    quantized = quantize(model).to("cpu", torch.float32)
    assert quantized.bags.a_weight is quantized.bags.b_weight is quantized.tower.b_weight
    assert quantized.linear.weight.equal(model.rows.weight)


def test_max_norm_is_applied_to_the_copy():
    bag = dense_emb.EmbeddingBag.from_pretrained(torch.tensor([[3.0, 4], [0.3, 0.4]]), max_norm=1)
    expected = torch.tensor([[0.6, 0.8], [0.3, 0.4]])
    torch.testing.assert_close(quantize(bag)(torch.tensor([[0], [1]])), expected)
    assert bag.weight[0].tolist() == [3, 4]


def test_a_model_in_training_can_be_quantized_and_train_on():
    bags, batch = make_bags("cpu"), make_batch("cpu")
    optimizer = dense_emb.optim.SGD(bags.parameters(), lr=1)
    bags.resize("a", 20, optimizer)
    bags(*batch).sum().backward()
    quantized = quantize(bags)
    before = quantized(*batch)
    optimizer.step()
    assert quantized.weights["a"].shape == (20, 12)
    assert quantized(*batch).equal(before)
    assert not quantize(bags)(*batch).equal(before)


def test_a_server_needs_no_float_tables(bits):
    trained, file = quantize(make_model(), bits), io.BytesIO()
    torch.save(trained.state_dict(), file)
    served = quantize(make_model("meta"), bits)
    assert all(parameter.is_meta for parameter in served.parameters())
    assert served.bags(*make_batch("cpu").to("meta")).shape == (2, 12)
    served.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert_same_outputs(served, trained)


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_of_other_tables_is_refused(assign):
    rows = dense_emb.Embedding(3, 8)  # whose 4-bit rows have 8 bytes
    with pytest.raises(TypeError, match=r"weight is torch\.float32, but .* must be torch\.uint8"):
        quantize(rows, 4).load_state_dict(rows.state_dict(), assign=assign)
    with pytest.raises(RuntimeError, match="size mismatch"):
        quantize(rows, 4).load_state_dict(quantize(rows, 8).state_dict(), assign=assign)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_pickle_and_copy(bits, clone):
    quantized = quantize(make_model(), bits)
    assert_same_outputs(clone(quantized), quantized)


def test_one_warning_names_every_other_table():
    class Subclass(dense_emb.EmbeddingBag):
        pass

    model = make_model()
    model["plain"], model["sub"] = nn.Embedding(3, 2), Subclass(3, 2)
    model["flat"] = compat.DenseTableBatchedEmbeddingBagsCodegen([(3, 4)], use_cpu=True)
    model["done"] = quantize(make_bags("cpu"), 4)
    text = r"plain, which needs .*convert.*; sub, a Subclass.*; flat, .*; done, .* has 4 bits$"
    with pytest.warns(UserWarning, match=text) as caught:
        quantized = quantize(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert quantized.plain.weight.equal(model.plain.weight)
    assert quantized.bag.weight.dtype == torch.uint8


def test_a_model_without_tables_warns_and_a_quantized_one_does_not():
    with pytest.warns(UserWarning, match="found no table"):
        quantize(nn.Linear(2, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        once = quantize(make_model())
        assert_same_outputs(quantize(once), once)


@pytest.mark.parametrize(
    "compute", [parametrizations.weight_norm, lambda bag: prune.identity(bag, "weight")]
)
def test_a_computed_table_is_refused(compute):
    with pytest.raises(ValueError, match=r"'0\.weight' cannot be quantized: it is computed"):
        quantize(nn.Sequential(compute(dense_emb.EmbeddingBag(3, 2))))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"bits": 2}, ValueError, "bits is 2, but must be 8 or 4"),
        ({"bits": torch.qint8}, ValueError, "must be 8 or 4"),
        ({"output_dtype": torch.int8}, TypeError, "output_dtype is torch.int8"),
        ({"model": torch.ones(2, 2)}, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        quantize(**{"model": make_bags("cpu")} | arguments)
