"""Row checksums, against Python's integers."""

import itertools

import pytest
import torch

from dense_emb._ops import row_checksums as operator
from dense_emb._ops.row_checksums import changed_rows, digest, row_checksums


def by_integers(row):
    data, total = bytes(row.tolist()), 0
    for place, start in enumerate(range(0, len(data), 16), 1):
        first, second = (int.from_bytes(data[at : at + 8], "little") for at in (start, start + 8))
        first ^= place * 0x9E3779B97F4A7C15 % 2**64
        second ^= place * 0xB7E151628AED2A6B % 2**64
        high, low = divmod(first * second, 2**64)
        total += high ^ low
    return (total + 2**63) % 2**64 - 2**63


def differing_rows(rows, known):
    """Also checks the rest of what `changed_rows` gives."""
    numbers, values, checksums, added = changed_rows(rows, known)
    now, every_row = row_checksums(rows), torch.arange(len(rows), device=rows.device)
    assert values.is_contiguous()
    assert values.dtype == rows.dtype
    assert values.equal(rows[numbers])
    assert checksums.equal(now[numbers])
    assert (digest(every_row, known) + added - digest(every_row, now)) % 2**64 == 0
    return numbers


def test_rows_of_every_length_and_alignment(backend):
    lengths = [*range(35), 48, 63, 64, 65, 80, 128, 256, 260, 511, 512, 528, 1008, 1024, 1040, 1100]
    for length, skipped in itertools.product(lengths, [0, 1, 4]):
        whole = torch.randint(256, (11, length + skipped), dtype=torch.uint8)
        whole[0], whole[1] = 0, 255
        rows = whole.to(backend.device)[:, skipped:]
        checksums = row_checksums(rows)
        assert checksums.tolist() == [by_integers(row) for row in rows], (length, skipped)
        checksums[[2, 10]] ^= 1 << length % 63
        assert differing_rows(rows, checksums).tolist() == [2, 10]
    assert row_checksums(rows[:0]).shape == differing_rows(rows[:0], checksums[:0]).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_strides_do_not_matter(backend, dtype, monkeypatch):
    monkeypatch.setattr(operator, "_CHUNK_BYTES", 100)
    whole = torch.randn(9, 4, 6, device=backend.device).relu().to(dtype)
    views = whole, whole.mT, whole[::2, 1], whole[:, 1, :1], whole[0].T, whole[:, 0, 0]
    for rows in *views, whole[0, :1].T, whole[0, 0].expand(7, 6), whole[:, :0]:
        flat = rows.new_empty(rows.numel()).copy_(rows.flatten()).view(torch.uint8)
        expected = [by_integers(row) for row in flat.view(len(rows), len(flat) // len(rows))]
        assert row_checksums(rows).tolist() == expected
        known = backend.tensor([*expected[:-1], 1])
        assert differing_rows(rows, known).tolist() == [len(rows) - 1]


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
def test_many_rows_at_any_thread_count(backend, set_threads):
    table = torch.randn(1000 if backend.warp_width else 40_000, 16)
    expected = operator._in_torch(table.view(torch.uint8), None)
    for threads in 1, 3:
        set_threads(threads)
        assert row_checksums(table.to(backend.device)).cpu().equal(expected)
        for share in 0, 0.3, 1:
            differs = torch.rand(len(table)) < share
            found = differing_rows(
                table.to(backend.device), (expected + differs).to(backend.device)
            )
            assert found.cpu().equal(differs.nonzero().squeeze(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("start", ["random", "zeros", "counting"])
def test_edits_that_cancel_in_a_sum_all_give_other_checksums(dtype, start):
    starts = {"random": torch.randn(24), "zeros": torch.zeros(24), "counting": torch.arange(24)}
    row = starts[start].to(dtype)
    edited = [row]
    for i, j in itertools.product(range(24), repeat=2):
        swapped, flipped, moved = row.clone(), row.clone(), row.clone()
        swapped[[i, j]] = row[[j, i]]
        flipped[[i, j]] = -row[[i, j]]  # which makes -0.0 of 0.0
        moved[i] += 0.5
        moved[j] -= 0.5
        edited += [swapped, flipped, moved, row.roll(i), -row]
    distinct = torch.stack(edited).view(torch.uint8).unique(dim=0)
    assert len(distinct) > 800
    assert len(row_checksums(distinct).unique()) == len(distinct)


def test_no_two_flipped_bits_cancel():
    single = (torch.eye(512).view(512, 64, 8) @ 2.0 ** torch.arange(8)).to(torch.uint8)
    first, second = torch.triu_indices(512, 512, 1)
    flips = torch.cat([single[:1] * 0, single, single[first] ^ single[second]])
    for row in torch.zeros(16), torch.ones(16), torch.randn(16):
        assert len(row_checksums(row.view(torch.uint8) ^ flips).unique()) == len(flips)


def test_the_operator_checks_its_arguments():
    rows, known = torch.zeros(4, 6, dtype=torch.uint8), torch.zeros(8, dtype=torch.int64)
    for bad in rows.float(), rows[0], rows.T:
        with pytest.raises(ValueError, match="rows must be 2-D uint8"):
            torch.ops.dense_emb.row_checksums.planned(bad, None)
    for bad in known[:3], known[::2], known[:4].int():
        with pytest.raises(ValueError, match="known must be contiguous int64"):
            torch.ops.dense_emb.row_checksums.planned(rows, bad)
