"""Which row a hashed id gets. test_pack_forms.py checks that every container agrees."""

import ast
import pickle
import re
from pathlib import Path

import pytest
from lookups import assert_equal

from dense_emb import EmbeddingBags, Table

GUIDE = Path(__file__).parents[2] / "docs" / "reference.md"


def rows_of(ids, rows, padding_idx=None):
    table = Table(rows, 1, padding_idx=padding_idx, hashed=True)
    return EmbeddingBags({"a": table}, device="meta").pack({"a": ids}).indices.tolist()


def documented_vectors():
    pattern = r"^\| `(.+)` \| `(0x[0-9a-f]{16})` \| (\d+) \| (\d+) \|$"
    vectors = re.findall(pattern, GUIDE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    assert len(vectors) >= 8
    return [tuple(map(ast.literal_eval, vector)) for vector in vectors]


@pytest.mark.filterwarnings("ignore:.*holds an empty string")
def test_the_documented_rows():
    for id_, _, row, row_with_padding in documented_vectors():
        assert rows_of([id_], 1000) == [row]
        assert rows_of([id_], 1000, padding_idx=0) == [row_with_padding]


def test_the_documented_hashes_are_those_of_the_reference_library():
    xxhash = pytest.importorskip("xxhash")
    for id_, hash_, row, row_with_padding in documented_vectors():
        data = id_.encode() if isinstance(id_, str) else (id_ % 2**64).to_bytes(8, "little")
        assert xxhash.xxh64_intdigest(data) == hash_
        assert (row, row_with_padding) == (hash_ % 1000, hash_ % 999 + 1)


@pytest.mark.parametrize(("rows", "padding_idx"), [(2, 0), (2, 1), (5, 0), (5, 2), (5, -1)])
def test_the_padding_row_is_stepped_over(rows, padding_idx):
    others = [row for row in range(rows) if row != padding_idx % rows]
    ids = list(range(100))
    assert rows_of(ids, rows, padding_idx) == [others[row] for row in rows_of(ids, rows - 1)]
    assert set(rows_of(ids, rows, padding_idx)) == set(others)


@pytest.mark.parametrize("id_", [2**64, -(2**63) - 1])
def test_an_id_of_more_than_64_bits_is_refused(id_):
    with pytest.raises(ValueError, match=r"'a'.*more than 64 bits"):
        rows_of([id_], 10)


def test_only_the_features_of_hashed_tables_are_hashed(backend):
    tables = {"hashed": Table(1000, 2, hashed=True), "plain": Table(1000, 2)}
    bags = EmbeddingBags(
        tables, {"x": "hashed", "y": "plain", "z": "hashed"}, device=backend.device
    )
    pack = pickle.loads(pickle.dumps(bags.pack))
    ids = backend.tensor([[42]])
    batch = pack({"x": ids, "y": ids, "z": [42]})
    (row,) = rows_of([42], 1000)
    assert batch.indices.tolist() == [row, 42, row] and ids.item() == 42
    assert_equal(bags.split(bags(*batch))["x"][0], bags.hashed_weight[row])
