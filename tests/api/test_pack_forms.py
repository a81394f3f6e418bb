"""`pack` reads NumPy, pandas and Arrow as it reads lists, whatever their layout and nulls."""

import itertools
import random

import pytest
import torch
from processes import run_script

from dense_emb import EmbeddingBags, Table

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
xxhash = pytest.importorskip("xxhash")

pytestmark = pytest.mark.filterwarnings("ignore:.*holds an empty string")

ROWS = 2**31 - 1
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def packer(names="a", **options):
    return EmbeddingBags(dict.fromkeys(names, Table(ROWS, 1, **options)), device="meta").pack


PACK, HASH = packer(), packer(hashed=True)


def row_of(id_):
    data = id_.encode() if isinstance(id_, str) else (id_ % 2**64).to_bytes(8, "little")
    return xxhash.xxh64_intdigest(data) % ROWS


def bags_in(batch, values=None):
    values = (batch.indices if values is None else values).tolist()
    assert batch.offsets[0] == 0 and batch.offsets[-1] == len(values)
    return [values[start:end] for start, end in itertools.pairwise(batch.offsets.tolist())]


def without_nulls(bags, convert=lambda value: value):
    return [[convert(value) for value in bag or [] if value is not None] for bag in bags]


def arrow_type(values):
    return pa.array([value for value in values if value is not None] or [0]).type


# Forms of a flat list. Those in the second dict can hold nulls.


def reversed_view(values):
    return np.array(values[::-1])[::-1]


def misaligned(values):
    array = np.array(values)
    records = np.zeros(len(values), [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def big_endian(values):
    array = np.array(values)
    return array.astype(array.dtype.newbyteorder(">"))


def masked(values):
    filler = next((value for value in values if value is not None), 0)
    data = [filler if value is None else value for value in values]
    return np.ma.array(data[::-1], mask=[value is None for value in values[::-1]])[::-1]


def series(values, **options):
    return pd.Series(values, index=range(len(values), 0, -1), **options)


def sliced(make):
    """Starts in the middle of a byte of the null bitmap."""
    return lambda entries: make(entries[:11] + entries + entries[:2])[len(entries[:11]) :][
        : len(entries)
    ]


def chunked(make):
    def chunks(entries):
        whole, cut = make(entries), len(entries) // 3
        return pa.chunked_array([whole[:cut], whole[:0], whole[cut:]])

    return chunks


def arrow(values):
    return pa.array(values, arrow_type(values))


def other_strings(kind):
    return lambda values: arrow(values).cast(
        kind if arrow_type(values) == pa.string() else arrow_type(values)
    )


FLAT = {
    "numpy": np.array,
    "reversed": reversed_view,
    "misaligned": misaligned,
    "big-endian": big_endian,
    "numpy-scalars": lambda values: list(np.array(values)),
    "series": series,
    "index": pd.Index,
}
FLAT_WITH_NULLS = {
    "list": list,
    "tuple": tuple,
    "objects": lambda values: np.array(values, dtype=object),
    "masked": masked,
    "nullable": lambda values: series(pd.array(values)),
    "nullable-array": pd.array,
    "nullable-as-list": lambda values: pd.array(values).tolist(),
    "object-series": lambda values: series(values, dtype=object),
    "categorical": lambda values: series(pd.array(values)).astype("category"),
    "arrow-series": lambda values: series(pd.arrays.ArrowExtensionArray(arrow(values))),
    "arrow": arrow,
    "arrow-scalars": lambda values: list(arrow(values)),
    "sliced": sliced(arrow),
    "chunked": chunked(arrow),
    "large": sliced(other_strings(pa.large_string())),
    "binary": other_strings(pa.binary()),
    "views": sliced(other_strings(pa.string_view())),
    "dictionary": sliced(lambda values: arrow(values).dictionary_encode()),
    "null-in-dictionary": lambda values: arrow(values).dictionary_encode("encode"),
}

# Forms of a list of bags.


def flatten(bags):
    return [value for bag in bags for value in bag or []]


def lengths_of(bags):
    return [len(bag or []) for bag in bags]


def arrow_lists(kind):
    return lambda bags: pa.array(bags, kind(arrow_type(flatten(bags))))


def each_bag(make):
    return lambda bags: [None if bag is None else make(bag) for bag in bags]


def pair(make_values, make_lengths):
    return lambda bags: (make_values(flatten(bags)), make_lengths(lengths_of(bags)))


def nulls_that_hide_values(bags):
    """A null list may span values, and the values may be a slice themselves."""
    filled = [flatten(bags)[:2] if bag is None else bag for bag in bags]
    offsets = [0, *itertools.accumulate(map(len, filled))]
    mask = pa.array([bag is None for bag in bags])
    return pa.ListArray.from_arrays(offsets, sliced(arrow)(flatten(filled)), mask=mask)


def views_out_of_order(bags):
    return arrow_lists(pa.list_view)(bags[::-1]).take(list(range(len(bags)))[::-1])


RAGGED = {
    "arrays": each_bag(np.array),
    "reversed-arrays": each_bag(reversed_view),
    "series-of-arrays": lambda bags: arrow_lists(pa.list_)(bags).to_pandas(),
    "pair": pair(np.array, np.array),
    "tensor-lengths": pair(reversed_view, torch.tensor),
}
RAGGED_WITH_NULLS = {
    "lists": list,
    "tuples": lambda bags: tuple(each_bag(tuple)(bags)),
    "masked-arrays": each_bag(masked),
    "arrow-arrays": each_bag(arrow),
    "series-of-lists": lambda bags: series(
        [np.nan if b is None else b for b in bags], dtype=object
    ),
    "arrow-series": lambda b: series(pd.arrays.ArrowExtensionArray(arrow_lists(pa.list_)(b))),
    "arrow": arrow_lists(pa.list_),
    "sliced": sliced(arrow_lists(pa.list_)),
    "chunked": chunked(arrow_lists(pa.list_)),
    "large": sliced(arrow_lists(pa.large_list)),
    "large-views": sliced(arrow_lists(pa.large_list_view)),
    "views-out-of-order": views_out_of_order,
    "nulls-that-hide-values": nulls_that_hide_values,
    "arrow-pair": pair(chunked(arrow), series),
}


def draw(kind, count, nulls, rng):
    makers = {
        "rows": lambda: rng.randrange(ROWS),
        "integers": lambda: rng.randrange(-(2**63), 2**63),
        "strings": lambda: "".join(rng.choices("aé語😀 ", k=rng.randrange(15))),
        "weights": lambda: rng.randrange(1000) / 8 + 1 / 16,
    }
    return [None if nulls and rng.random() < 0.2 else makers[kind]() for _ in range(count)]


def check(kind, form, bags):
    if kind == "weights":
        ids = [bag and [None if value is None else 0 for value in bag] for bag in bags]
        batch = PACK({"a": ids}, {"a": form})
        assert bags_in(batch, batch.per_sample_weights) == without_nulls(bags)
    elif kind == "rows":
        assert bags_in(PACK({"a": form})) == without_nulls(bags)
    else:
        assert bags_in(HASH({"a": form})) == without_nulls(bags, row_of)


KINDS = ["rows", "integers", "strings", "weights"]


@pytest.mark.parametrize("name", FLAT | FLAT_WITH_NULLS)
def test_flat_forms(name):
    rng = random.Random(0)
    # From 256 values on, a run is read when the batch is joined.
    for kind, count, nulls in itertools.product(KINDS, (0, 3, 255, 256), {False, name not in FLAT}):
        values = draw(kind, count, nulls, rng)
        check(kind, (FLAT | FLAT_WITH_NULLS)[name](values), [[value] for value in values])


@pytest.mark.parametrize("name", RAGGED | RAGGED_WITH_NULLS)
def test_ragged_forms(name):
    rng = random.Random(0)
    for kind, nulls in itertools.product(KINDS, {False, name not in RAGGED}):
        lengths = [2, 0, None, 255, 256, 1, None, 300, *rng.choices([None, 0, 1, 3], k=12)]
        bags = [None if count is None else draw(kind, count, nulls, rng) for count in lengths]
        check(kind, (RAGGED | RAGGED_WITH_NULLS)[name](bags), bags)


@pytest.mark.parametrize("shape", [(3, 2), (300, 1), (1, 300), (2, 300), (2, 0)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matrices(kind, shape):
    rng = random.Random(0)
    bags = [draw(kind, shape[1], False, rng) for _ in range(shape[0])]
    array = np.array(bags)
    for form in array, np.asfortranarray(array), array[::-1, ::-1].copy()[::-1, ::-1]:
        check(kind, form, bags)
    check(kind, array.astype(object), bags)
    check(kind, np.broadcast_to(array[:1], shape), bags[:1] * shape[0])

    mask = np.arange(array.size).reshape(shape) % 3 == 0
    holed = np.ma.array(array, mask=mask)
    check(kind, holed, holed.tolist())
    fixed_size = sliced(arrow_lists(lambda values: pa.list_(values, shape[1])))
    for some in bags, [None, *holed.tolist()]:
        check(kind, fixed_size(some), some)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_every_integer_dtype_keeps_its_extremes(dtype):
    extremes = [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    rows = [min(value, 2**63 - 1) for value in extremes]

    def forms(values):
        array = np.array(values, dtype)
        tensor = torch.from_numpy(array)
        return array, list(array), pa.array(array), pd.array(array), tensor, list(tensor[:, None])

    for form in forms(rows):
        assert PACK({"a": form}).indices.tolist() == rows
    for form in forms(extremes):
        assert HASH({"a": form}).indices.tolist() == list(map(row_of, extremes))
    for form in forms([0, 1, 100]):
        assert PACK({"a": [1, 2, 3]}, {"a": form}).per_sample_weights.tolist() == [0, 1, 100]
    for lengths in np.array([2, 1], dtype), torch.tensor([2, 1]).to(getattr(torch, dtype)):
        assert bags_in(PACK({"a": (torch.arange(3), lengths)})) == [[0, 1], [2]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_sample_weights_keep_their_precision(dtype):
    weights = np.array([0.1, -6e-8, np.inf], dtype)
    for form in weights, pa.array(weights):
        packed = PACK({"a": [1, 2, 3]}, {"a": form}).per_sample_weights
        assert packed.tolist() == weights.tolist()
        assert packed.dtype == (torch.float64 if dtype == "float64" else torch.float32)


def test_strings_of_every_length_have_the_published_hash():
    texts = [bytes(random.Random(size).choices(range(1, 256), k=size)) for size in range(101)]
    expected = [xxhash.xxh64_intdigest(text) % ROWS for text in texts]
    for form in texts, np.array(texts), pa.array(texts):
        assert HASH({"a": form}).indices.tolist() == expected


def test_unicode_is_hashed_as_utf8():
    texts = [chr(code) + "." for code in (0, 127, 128, 2047, 2048, 0xD7FF, 0xE000, 65535, 65536)]
    for form in texts, np.array(texts):
        assert HASH({"a": form}).indices.tolist() == list(map(row_of, texts))
    for form in ["\ud800"], np.array(["\ud800"]):
        with pytest.raises(ValueError, match=r"'a'.*invalid Unicode"):
            HASH({"a": form})


@pytest.mark.parametrize("last", [[[8], [9]], torch.tensor([[8], [9]])], ids=["list", "tensor"])
def test_features_of_different_forms_are_joined(last):
    ids = {"a": np.array([1, 2], "int32"), "b": pa.array([[3, 4], None]), "c": last}
    batch = packer("abc")(ids, {"b": pa.array([[0.5, 2], None])})
    assert bags_in(batch) == [[1], [2], [3, 4], [], [8], [9]]
    assert batch.per_sample_weights.tolist() == [1, 1, 0.5, 2, 1, 1]


def test_a_batch_shares_no_memory_with_its_input():
    ids, weights = np.arange(1000), np.ones(1000)
    batch = PACK({"a": ids}, {"a": weights})
    ids[:] = weights[:] = 0
    assert batch.indices.tolist() == list(range(1000))
    assert batch.per_sample_weights.all()


def test_arrow_memory_is_given_back_also_after_a_refusal():
    before = pa.total_allocated_bytes()
    for make in arrow, chunked(arrow):
        PACK({"a": make(list(range(1000)))})
        with pytest.raises(TypeError):
            PACK({"a": make([0.5] * 1000)})
    assert pa.total_allocated_bytes() == before


def test_a_column_of_only_nulls_has_empty_bags():
    for form in pa.nulls(2), pa.array([[None], []]), pd.Series([None, None]), [None, None]:
        assert bags_in(PACK({"a": form})) == [[], []]


def test_nan_among_ids_is_missing_as_pandas_means_it():
    forms = ["42", np.nan], np.array(["42", np.nan], object), [["42", np.nan], np.nan]
    for form in forms:
        assert bags_in(HASH({"a": form})) == [[xxhash.xxh64_intdigest(b"42") % ROWS], []]


def test_nan_among_sample_weights_is_a_weight():
    assert PACK({"a": [1]}, {"a": [np.nan]}).per_sample_weights.isnan().tolist() == [True]


DATES = np.array(["2020-01-01"], "datetime64[ns]")
HUGE = np.broadcast_to(np.int8(1), 2**31)
REFUSED = {
    "fractions": (np.array([1.5]), TypeError, r"ndarray of float64\) holds floats"),
    "rounded": (pd.Series([2**53 + 1, None]), TypeError, "Series of float64.*'Int64'"),
    "arrow-fractions": (pa.array([[1.5]]), TypeError, "list<item: double>.*floats"),
    "bools": (np.array([True]), TypeError, "bool"),
    "arrow-bools": (pa.array([True]), TypeError, "bool.*neither numbers nor strings"),
    "complex": (np.array([1j]), ValueError, "complex"),
    "dates": (DATES, TypeError, "datetime64"),
    "date-scalars": (list(DATES), TypeError, "datetime64"),
    "date-bags": ([DATES], TypeError, "datetime64"),
    "date-series": (pd.Series(DATES), TypeError, "datetime64"),
    "arrow-dates": (pa.array(DATES), TypeError, "timestamp"),
    "strings": (pd.Series(["1"]), ValueError, "hashed=True"),
    "past-int64": (np.array([2**63], "uint64"), ValueError, str(2**63)),
    "past-int64-late": (pa.array([0] * 300 + [2**63], pa.uint64()), ValueError, str(2**63)),
    "0-D": (np.array(1), ValueError, "0 dimensions"),
    "3-D": (np.zeros((1, 1, 1), int), ValueError, "3 dimensions"),
    "2-D-bag": ([np.zeros((1, 1), int)], ValueError, "2 dimensions"),
    "lists-of-lists": (pa.array([[[1]]]), TypeError, "neither numbers nor strings"),
    "frame": (pd.DataFrame({"a": [1]}), ValueError, "one of its columns"),
    "table": (pa.table({"a": [1]}), ValueError, "one of its columns"),
    "one-array-in-a-tuple": ((np.array([1]),), ValueError, "two of them"),
    "three-arrays": ((np.array([1]),) * 3, ValueError, "two of them"),
    "array-and-list": ((np.array([1]), [1]), ValueError, "two of them"),
    "two-bags-in-a-tuple": ((np.array([1, 2]), np.array([3, 4])), ValueError, "length of 3"),
    "null-length": ((np.array([1]), pa.array([1, None])), ValueError, "null"),
    "nested-values": ((pa.array([[1]]), np.array([1])), ValueError, "1-D values"),
    "lengths-that-wrap": ((np.array([1]), np.array([2**63 - 1] * 2 + [3])), ValueError, "length"),
    "too-many-ids": (HUGE[None], ValueError, r"2\^31 - 1"),
    "too-many-bags": (HUGE[:, None][:, :0], ValueError, r"2\^31 - 1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_feature_its_fault_and_the_forms_that_work(name):
    form, error, fault = REFUSED[name]
    with pytest.raises(error, match=rf"ids\['a'\].*{fault}.*\npack takes"):
        PACK({"a": form})


def test_the_limit_is_on_all_features_together():
    with pytest.raises(ValueError, match=r"2147483648 ids.*2\^31 - 1"):
        packer("ab")({"a": HUGE[None, 1:], "b": [0]})


def test_numpy_pandas_and_arrow_are_not_needed():
    run_script(
        """
        import sys

        assert "pandas" not in sys.modules and "pyarrow" not in sys.modules
        sys.modules.update(numpy=None, pandas=None, pyarrow=None)
        bags = dense_emb.EmbeddingBags(dict.fromkeys("ab", dense_emb.Table(9, 1, hashed=True)))
        batch = bags.pack({"a": range(7, 9), "b": torch.tensor([7, 8])}, {"a": [0.5, 2]})
        assert torch.equal(*batch.indices.chunk(2))
        """
    )
