"""One file gives one `Batch`, whoever reads it. An id is the same in every type that holds it."""

import array
import itertools
import warnings
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest
import torch

from dense_emb import EmbeddingBags, Table

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
csv = pytest.importorskip("pyarrow.csv")
parquet = pytest.importorskip("pyarrow.parquet")


def packer(hashed):
    return EmbeddingBags({"a": Table(2**31 - 1, 1, hashed=hashed)}, device="meta").pack


PACK, HASH = packer(False), packer(True)
CSV_READERS = pd.read_csv, pl.read_csv, csv.read_csv
PARQUET_READERS = pd.read_parquet, pl.read_parquet, parquet.read_table
UUIDS = [UUID(int=0), UUID(int=2**127 + 256), UUID("12345678-1234-5678-1234-567812345678")]


def bags_of(form, pack=PACK):
    batch = pack({"a": form})
    return [batch.indices[a:b].tolist() for a, b in itertools.pairwise(batch.offsets.tolist())]


def assert_same(form, plain, packs=(PACK, HASH)):
    for pack in packs:
        assert bags_of(form, pack) == bags_of(plain, pack), form


def in_lists(values):
    """Bags of five values, whose first is left out by a slice."""
    mask = pa.array([False, False, True, False, False])
    return pa.ListArray.from_arrays([0, 1, 3, 3, 3, 5], values, mask=mask)[1:]


def bags_like_in_lists(values):
    return [values[1:3], None, [], values[3:]]


# A column of each type, with the plain values that it stands for.
SMALL = [9, 7, None, 0, 100]
WIDE = [2**64 - 1, -(2**63), None, -1, 2**63]
BYTES = [UUIDS[0].bytes, UUIDS[1].bytes, None, UUIDS[0].bytes, UUIDS[2].bytes]
TEXT = ["a", "é", None, "a", "a longer string than a view holds"]
COLUMNS = {
    **{
        str(kind): (pa.array(SMALL, kind), SMALL)
        for kind in [
            *(pa.int8(), pa.uint32(), pa.int64(), pa.float32(), pa.float64()),
            *(pa.decimal32(5), pa.decimal64(12, 2), pa.decimal128(20), pa.decimal128(38, 9)),
        ]
    },
    "largest-exact": (pa.array([1, 2**53 - 1, None, 0, 1]), [1, 2**53 - 1, None, 0, 1]),
    "wide": (pa.array(WIDE, pa.decimal128(20)), WIDE),
    "wide-scaled": (pa.array(WIDE, pa.decimal128(30, 4)), WIDE),
    "fixed-bytes": (pa.array(BYTES, pa.binary(16)), BYTES),
    "uuid": (pa.array(BYTES, pa.uuid()), BYTES),
    "text": (pa.array(TEXT), TEXT),
    "categories": (pa.array(TEXT).dictionary_encode(), TEXT),
    "only-nulls": (pa.nulls(5, pa.int64()), [None] * 5),
}
# With default settings it cannot read them at all.
LISTS_THAT_PANDAS_KEEPS_IN_ARROW = "decimal32", "decimal64", "fixed-bytes", "uuid"


def packs_for(plain):
    return (HASH,) if plain in (WIDE, BYTES, TEXT) else (PACK, HASH)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_parquet_file_gives_one_batch(tmp_path, name):
    values, plain = COLUMNS[name]
    for column, expected in (values, plain), (in_lists(values), bags_like_in_lists(plain)):
        parquet.write_table(pa.table({"a": column}), tmp_path / "file", row_group_size=3)
        readers = list(PARQUET_READERS)
        if column is not values and name.startswith(LISTS_THAT_PANDAS_KEEPS_IN_ARROW):
            readers[0] = partial(pd.read_parquet, dtype_backend="pyarrow")
        for read in readers:
            series = read(tmp_path / "file")["a"]
            for form in series, list(series):
                assert_same(form, expected, packs_for(plain))
            assert_same(series[1:], expected[1:], packs_for(plain))


@pytest.mark.parametrize(
    ("cells", "plain"),
    [
        ("5,,0,9007199254740991", [5, None, 0, 2**53 - 1]),
        ("5.0,,-0.0,1e3", [5, None, 0, 1000]),
        (",,", [None] * 3),
    ],
)
def test_a_csv_file_gives_one_batch(tmp_path, cells, plain):
    (tmp_path / "file").write_text("a,b\n" + "".join(f"{cell},1\n" for cell in cells.split(",")))
    for read in CSV_READERS:
        assert_same(read(tmp_path / "file")["a"], plain)


def test_a_blank_cell_that_became_a_string_keeps_its_row_and_warns_once(tmp_path):
    (tmp_path / "file").write_text("a,b\nann,1\n,1\n")
    *nulls, blank = (read(tmp_path / "file")["a"] for read in CSV_READERS)
    options = csv.ConvertOptions(strings_can_be_null=True)
    nulls.append(csv.read_csv(tmp_path / "file", convert_options=options)["a"])
    pack = packer(True)
    with pytest.warns(UserWarning, match="'a'.*blank cell.*strings_can_be_null") as caught:
        for form in nulls:
            assert_same(form, ["ann", None], [pack])
        assert not caught
        for _ in range(2):
            assert bags_of(blank, pack)[1] == [0xEF46DB3751D8E999 % (2**31 - 1)]
    assert [warning.filename for warning in caught] == [__file__]


def test_numbers_mixed_with_strings_are_refused(tmp_path):
    (tmp_path / "file").write_text("a,b\n" + "5,1\n" * 300_000 + "x,1\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        long = pd.read_csv(tmp_path / "file")["a"]
    mixed = [5, "5"]
    for form in (
        *(long, mixed, [mixed], [[5.0], [b"x"]], np.array(mixed, object), pd.Categorical(mixed)),
        [np.arange(300), pa.array(["5"])],
        [torch.tensor([5]), ["5"]],
        pl.Series(mixed, dtype=pl.Object),
        (pd.Series(mixed), np.array([1, 1])),
    ):
        with pytest.raises(ValueError, match=r"'a'.*mixes numbers with strings.*dtype=str"):
            HASH({"a": form})


def float_forms(values):
    """Forms with a bag for each of the floats."""
    arrow, bags = pa.array(values), values[:, None]
    swapped = values.astype(values.dtype.newbyteorder())
    yield from (values, bags, list(values), list(bags), swapped, list(swapped[:, None]))
    yield from (np.ma.array(values), list(np.ma.array(bags)), pd.Series(values))
    yield from (arrow, list(arrow), pa.FixedSizeListArray.from_arrays(arrow, 1))
    yield from (list(pa.FixedSizeListArray.from_arrays(arrow, 1)), pc.run_end_encode(arrow))
    yield from (pl.Series(values), (values, np.ones(len(values), int)))
    for make in pl.Series, pd.Series, pa.array, lambda bag: pa.chunked_array([bag]):
        yield [make(bag) for bag in bags]
    if values.itemsize > 2:
        yield from (pd.array(values), pd.Categorical(values), [pd.Categorical(b) for b in bags])
        yield array.array(values.dtype.char, values)
        yield [array.array(values.dtype.char, bag) for bag in bags]
    if values.itemsize == 8:
        yield from (values.tolist(), bags.tolist())


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("float32", 24), ("float64", 53)])
def test_a_float_is_its_integer_as_long_as_it_is_exact(dtype, bits):
    limit = 2**bits
    for form in float_forms(np.array([limit - 1, np.nan, -0.0, 1 - limit], dtype)):
        assert_same(form, [limit - 1, None, 0, 1 - limit])
    causes = dict.fromkeys([limit, -limit], rf"{dtype} is exact only below 2\^{bits}.*'Int64'")
    causes |= dict.fromkeys([0.5, np.inf, -np.inf], "not a whole number")
    for (value, cause), pack in itertools.product(causes.items(), (PACK, HASH)):
        for form in float_forms(np.array([1, value], dtype)):
            with pytest.raises(TypeError, match=cause):
                pack({"a": form})


def test_long_runs_of_floats():
    assert_same(np.arange(600.0).reshape(2, 300), np.arange(600).reshape(2, 300))


def test_float_tensors_are_not_ids():
    for form in torch.ones(1), [torch.ones(1)], [torch.ones(1), [1]], [torch.tensor(1.0)]:
        with pytest.raises(TypeError, match="float32 in place of integers"):
            PACK({"a": form})


def test_the_weight_of_a_nan_id_is_left_out():
    for ids in [np.array([1, np.nan, 2])], pa.array([[1, np.nan, 2]]):
        assert PACK({"a": ids}, {"a": [[3, 4, 5]]}).per_sample_weights.tolist() == [3, 5]


def wide_forms(values):
    for kind in pa.decimal128(38), pa.decimal128(38, 3), pa.decimal256(76), pa.decimal256(76, 40):
        yield pa.array(values, kind)
    yield [value and Decimal(value) for value in values]
    yield pl.Series(values, dtype=pl.Int128)
    if all(value is None or value >= 0 for value in values):
        yield pl.Series(values, dtype=pl.UInt128)


def test_a_wide_type_holds_ids_of_up_to_64_bits():
    for values in WIDE, [1, None, 2**64 - 1]:
        for form in wide_forms(values):
            assert_same(form[1:], values[1:], [HASH])
            with pytest.raises(ValueError, match="past int64"):
                PACK({"a": form})
    for value in 2**64, -(2**63) - 1, -(2**64), 2**100:
        for form in wide_forms([value]):
            with pytest.raises(ValueError, match="more than 64 bits"):
                HASH({"a": form})
    assert_same(pl.Series([[1, None], None], dtype=pl.List(pl.Int128)), [[1], []])
    assert_same(pa.array([Decimal("-5e2")], pa.decimal128(3, -2)), [-500])
    assert_same([Decimal("NaN"), Decimal("-0.00")], [None, 0])


def test_a_decimal_with_a_fraction_is_a_sample_weight_but_no_id():
    values = [Decimal("1.00000000000000000001"), Decimal("-0.25")]
    for form in values, pa.array(values):
        assert PACK({"a": [1, 2]}, {"a": form}).per_sample_weights.tolist() == [1, -0.25]
        with pytest.raises(TypeError, match=r"1\.0+1, which is not a whole number"):
            PACK({"a": form})


def test_a_uuid_is_its_bytes():
    plain = [id_.bytes for id_ in UUIDS]
    for form in UUIDS, pd.Series(UUIDS), pl.Series(UUIDS, dtype=pl.Object):
        assert_same(form, plain, [HASH])
        assert_same([form], [plain], [HASH])


@pytest.mark.parametrize("run_end", [pa.int16(), pa.int32(), pa.int64()], ids=str)
@pytest.mark.parametrize("name", ["int64", "double", "wide", "fixed-bytes", "text"])
def test_encoded_values_and_lists(name, run_end):
    values, plain = COLUMNS[name]
    packs = packs_for(plain)
    for inner, entries in (values[1:], plain[1:]), (in_lists(values), bags_like_in_lists(plain)):
        codes = [0, 0, 0, 1, 2, 2, 3, 3]
        runs = pa.RunEndEncodedArray.from_arrays(pa.array([3, 4, 6, 8], run_end), inner)
        expected = [entries[code] for code in codes]
        for start, end in itertools.combinations(range(9), 2):
            assert_same(runs[start:end], expected[start:end], packs)
        coded = pa.DictionaryArray.from_arrays([*codes, None], inner)
        assert_same(coded[2:], [*expected[2:], None], packs)
        if not pa.types.is_list(inner.type):
            assert_same(in_lists(runs[2:7]), bags_like_in_lists(expected[2:7]), packs)
            assert_same([runs[2:]], [expected[2:]], packs)
