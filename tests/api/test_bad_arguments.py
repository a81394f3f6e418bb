"""Faults that show without reading an id or an offset. The call itself raises, everywhere."""

import pytest
import torch
from lookups import MODES, assert_equal, check, from_bags, random_lookup
from models import ONE_OF_EACH_AND_PORTABLE

import dense_emb

pytestmark = ONE_OF_EACH_AND_PORTABLE

# Each case: changes to a good call of 2 tables, 2 features, 6 bags and 11 ids; then what the
# message must name.
VALUE_ERRORS = {
    "no-tables": ({"weights": []}, ["weights"]),
    "1-D-table": ({"weights": [torch.ones(5, 4), torch.ones(7)]}, ["weights", "7"]),
    "3-D-table": ({"weights": [torch.ones(5, 4), torch.ones(7, 3, 2)]}, ["weights", "7, 3, 2"]),
    "no-columns": ({"weights": [torch.ones(5, 4), torch.ones(7, 0)]}, ["weights", "0"]),
    "2-D-indices": ({"indices": torch.zeros(11, 1, dtype=torch.int64)}, ["indices", "11, 1"]),
    "0-D-indices": ({"indices": torch.tensor(0)}, ["indices"]),
    "2-D-offsets": ({"offsets": torch.zeros(7, 1, dtype=torch.int64)}, ["offsets", "7, 1"]),
    "no-offsets": ({"offsets": torch.zeros(0, dtype=torch.int64)}, ["offsets"]),
    "one-offset-too-few": ({"offsets": torch.arange(6)}, ["offsets", "6", "2", "closing"]),
    "unknown-mode": ({"mode": "median"}, ["mode", "median", "sum", "mean", "max"]),
    "unknown-mode-in-list": ({"mode": ["sum", "SUM"]}, ["mode", "SUM"]),
    "too-few-modes": ({"mode": ["sum"]}, ["mode", "1", "2"]),
    "too-many-modes": ({"mode": MODES}, ["mode", "3", "2"]),
    "map-past-the-end": ({"feature_table_map": [0, 2]}, ["feature_table_map", "2"]),
    "negative-map": ({"feature_table_map": [0, -1]}, ["feature_table_map", "-1"]),
    "empty-map": ({"feature_table_map": []}, ["feature_table_map"]),
    "too-few-weights": ({"per_sample_weights": torch.ones(10)}, ["per_sample_weights", "10", "11"]),
    "too-many-weights": ({"per_sample_weights": torch.ones(12)}, ["per_sample_weights", "12"]),
    "2-D-weights": ({"per_sample_weights": torch.ones(11, 1)}, ["per_sample_weights", "11, 1"]),
    "weighted-max": (
        {"per_sample_weights": torch.ones(11), "mode": ["sum", "max"]},
        ["per_sample_weights", "max"],
    ),
    "too-few-sizes": ({"batch_sizes": [6]}, ["batch_sizes", r"\[6\]", "2"]),
    "too-many-sizes": ({"batch_sizes": [1, 1, 4]}, ["batch_sizes", "1, 1, 4", "2"]),
    "no-sizes": ({"batch_sizes": []}, ["batch_sizes"]),
    "sizes-too-small": ({"batch_sizes": [1, 3]}, ["batch_sizes", "4", "offsets"]),
    "sizes-too-large": ({"batch_sizes": [[4, 1], [3, 1]]}, ["batch_sizes", "9", "offsets"]),
    "negative-size": ({"batch_sizes": [8, -2]}, ["batch_sizes", "-2"]),
    "sizes-that-wrap": ({"batch_sizes": [2**32 + 3, 3]}, ["batch_sizes"]),
    "ragged-ranks": ({"batch_sizes": [[1, 2], [3]]}, ["batch_sizes"]),
    "ragged-ranks-that-divide": ({"batch_sizes": [[1], [1, 2, 2]]}, ["batch_sizes"]),
    "padding-past-the-end": ({"padding_idx": 5}, ["padding_idx", "5"]),
    "padding-before-the-start": ({"padding_idx": [None, -8]}, ["padding_idx", "-8", "7"]),
    "too-few-paddings": ({"padding_idx": [0]}, ["padding_idx", "1", "2"]),
}

TYPE_ERRORS = {
    "mixed-tables": (
        {"weights": [torch.ones(5, 4).bfloat16(), torch.ones(7, 3).half()]},
        ["weights", "bfloat16", r"\bfloat16"],
    ),
    "float64-second": (
        {"weights": [torch.ones(5, 4), torch.ones(7, 3).double()]},
        ["weights", "float32", "float64"],
    ),
    "float64-first": (
        {"weights": [torch.ones(5, 4).double(), torch.ones(7, 3)]},
        ["weights", "float32", "float64"],
    ),
    "integer-tables": ({"weights": [torch.ones(5, 4).int()] * 2}, ["weights", "int32", "float32"]),
    "complex-tables": ({"weights": [torch.ones(5, 4).cfloat()] * 2}, ["weights", "complex64"]),
    "float-indices": ({"indices": torch.zeros(11)}, ["indices", "float32", "int64"]),
    "int16-indices": ({"indices": torch.zeros(11).short()}, ["indices", "int16", "int32"]),
    "bool-indices": ({"indices": torch.zeros(11).bool()}, ["indices", "bool"]),
    "float-offsets": ({"offsets": torch.zeros(7)}, ["offsets", "float32", "int64"]),
    "uint8-offsets": ({"offsets": torch.zeros(7).byte()}, ["offsets", "uint8"]),
    "integer-weights": (
        {"per_sample_weights": torch.ones(11).long()},
        ["per_sample_weights", "int64"],
    ),
    "integer-output": ({"output_dtype": torch.int32}, ["output_dtype", "int32"]),
}


def good_lookup():
    return random_lookup([(5, 4), (7, 3)], [[2, 0, 3], [1, 4, 1]])


def assert_refused(backend, error, changes, named):
    def place(value):
        if isinstance(value, list):
            return [place(item) for item in value]
        return value.to(backend.device) if isinstance(value, torch.Tensor) else value

    lookup = good_lookup().on(backend.device)
    lookup()  # whatever a good call leaves cached must not let the bad one through
    with pytest.raises(error) as raised:
        lookup.but(**{name: place(value) for name, value in changes.items()})()
    for pattern in named:
        raised.match(pattern)
    check(backend, good_lookup())


@pytest.mark.parametrize("case", VALUE_ERRORS)
def test_bad_shapes_sizes_and_modes(backend, case):
    assert_refused(backend, ValueError, *VALUE_ERRORS[case])


@pytest.mark.parametrize("case", TYPE_ERRORS)
def test_wrong_or_mixed_dtypes(backend, case):
    assert_refused(backend, TypeError, *TYPE_ERRORS[case])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("batch_sizes", [2.5, 3.5]),
        ("batch_sizes", [3, [1, 2]]),
        ("batch_sizes", [[1, 2], 3]),
        ("batch_sizes", 3),
        ("feature_table_map", [0, 0.5]),
        ("feature_table_map", {0: 1, 1: 0}),
        ("feature_table_map", {0, 1}),
        ("feature_table_map", 1),
        ("padding_idx", 1.5),
        ("padding_idx", False),
        ("padding_idx", torch.tensor(False)),
        ("padding_idx", torch.tensor([0, 1])),
        ("mode", None),
        ("sparse", "false"),
        ("spare_indices", [1]),
        ("indices", [0] * 11),
        ("offsets", None),
        ("weights", torch.ones(5, 4)),
    ],
    ids=lambda value: "tensor" if isinstance(value, torch.Tensor) else str(value),
)
def test_an_argument_of_the_wrong_kind_is_named(backend, option, value):
    assert_refused(backend, (TypeError, ValueError), {option: value}, [option])


def test_integers_may_be_numpys_or_tensors(backend, integer):
    def pool(number):
        pair = [number(1), number(0)]
        options = {"padding_idx": number(-1), "batch_sizes": [number(2), number(4)]}
        return lookup.but(feature_table_map=pair, **options)()

    lookup = random_lookup([(7, 100), (7, 3)], [[2, 0, 3], [1, 4, 1]]).on(backend.device)
    assert_equal(pool(integer), pool(int))


@pytest.mark.parametrize(
    "bad",
    [torch.ones(7, 3).half(), torch.ones(7, 0), torch.ones(7, 3).to_sparse()],
    ids=["dtype", "width", "layout"],
)
def test_a_table_keeps_its_number_after_one_that_is_listed_twice(backend, bad):
    lookup = good_lookup().on(backend.device)
    weights = [lookup.weights[0], lookup.weights[0], bad.to(backend.device)]
    with pytest.raises((TypeError, ValueError), match=r"^weights\[2\]"):
        lookup.but(weights=weights, feature_table_map=[0, 2])()


@pytest.mark.parametrize("stray", ["indices", "offsets", "per_sample_weights", "weights"])
def test_mixed_devices(backend, stray):
    lookup = good_lookup().but(per_sample_weights=torch.ones(11)).on(backend.device)
    other = "cpu" if backend.name == "gpu" else "meta"
    if stray == "weights":
        lookup.weights[1] = lookup.weights[1].to(other)
    else:
        setattr(lookup, stray, getattr(lookup, stray).to(other))
    with pytest.raises(ValueError, match=stray) as raised:
        lookup()
    raised.match(other)
    raised.match(backend.device.type)


@pytest.mark.parametrize(("argument", "length"), [("indices", 2**31), ("offsets", 2**31 + 1)])
def test_too_many_ids_or_bags_are_refused_at_once(backend, argument, length):
    lookup = from_bags([[]], [torch.ones(1, 1)], spare_indices=True).on(backend.device)
    with pytest.raises(ValueError, match=r"2147483647|2\^31 - 1"):
        lookup.but(**{argument: backend.tensor([0]).expand(length)})()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_drop_ins_refuse_too_many_before_they_copy_any(backend, dtype):
    table, zero = backend.tensor([[1.0]], dtype=dtype), backend.tensor([0])
    # No machine could copy this many, so a late refusal would be an out-of-memory error.
    many = zero.expand(2**50)
    pairs = backend.tensor([0, 0]).expand(2**50, 2)
    for call in [
        lambda: dense_emb.embedding_bag(zero, table, many),
        lambda: dense_emb.embedding_bag(zero, table, zero.short().expand(2**50)),
        lambda: dense_emb.embedding_bag(zero.short().expand(2**50), table, zero),
        lambda: dense_emb.embedding_bag(pairs, table),
        lambda: dense_emb.embedding_bag(pairs[:, :0], table),
        lambda: dense_emb.embedding_bag(many, table, zero, max_norm=1.0),
        lambda: dense_emb.embedding_bag(pairs, table, max_norm=1.0),
        lambda: dense_emb.embedding(many, table, max_norm=1.0),
        lambda: dense_emb.embedding(pairs, table),
    ]:
        with pytest.raises(ValueError, match=r"2\^31 - 1"):
            call()


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("place", [0, 1])
def test_a_table_of_torchs_quantized_dtype_is_named(backend, place):
    lookup = good_lookup().on(backend.device)
    lookup.weights[place] = torch.quantize_per_tensor(lookup.weights[place], 1.0, 0, torch.qint8)
    with pytest.raises(TypeError, match=rf"(?i)weights\[{place}\].*qint8.*dense_emb.quantize"):
        lookup()


@pytest.mark.parametrize("rows", [[2**32 - 1], [2**31, 2**31 - 1], [2**32 + 5]], ids=str)
def test_too_many_rows_are_refused_at_once(backend, rows):
    tables = [backend.tensor([[1.0]]).expand(count, 1) for count in rows]
    with pytest.raises(ValueError, match=r"4294967294|2\^32 - 2"):
        from_bags([[0]] * len(rows), []).on(backend.device).but(weights=tables)()


@pytest.mark.parametrize("rows", [[2**32 - 2], [2**31, 2**31 - 2]], ids=str)
@pytest.mark.backends("cpu", "sim", "portable", "gpu")
def test_the_most_rows_allowed(backend, rows):
    tables = [backend.tensor([[3.0]]).expand(count, 1).requires_grad_() for count in rows]
    lookup = from_bags([[count - 1, 0] for count in rows], [], sparse=True).on(backend.device)
    output = lookup.but(weights=tables)()
    assert_equal(output, [[6] * len(rows)])
    for gradient, count in zip(torch.autograd.grad(output.sum(), tables), rows, strict=True):
        assert gradient._indices().tolist() == [[0, count - 1]]
        assert_equal(gradient._values(), [[1], [1]])
