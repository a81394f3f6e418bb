"""Both sides of every size at which all kernels, or the CPU's, change their ways."""

import layouts
import pytest
import torch
from lookups import (
    KERNEL_DTYPES,
    MODES,
    Lookup,
    assert_equal,
    assert_same_bits,
    check,
    offsets_of,
    random_lookup,
    run,
    same_bits,
)
from sizes import around, check_exactly, in_bags, pooled, with_uses
from steps import (
    assert_same_tables,
    check_norms,
    check_step,
    copies_of,
    gradient_norms,
    lookup_term,
    new_table,
    update_tables,
)
from torch.nn.functional import pad

from dense_emb._core.rules import Rule

EACH_MODE = pytest.mark.parametrize("mode", MODES)
CPU = pytest.mark.backends("cpu")


@EACH_MODE
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    "widths",
    [
        pytest.param(range(1, 131), id="1-to-130"),
        pytest.param([*range(8, 290, 8), 320, 504, 512, 520, 1024, 1032, 2056], id="by-8"),
        pytest.param([*range(4, 140, 8), 252, 260, 516], id="by-4"),
        pytest.param([*range(2, 70, 4), 126, 130, 258], id="by-2"),
        pytest.param(around(192, 256, 320, 512, 1024), id="odd-and-wide"),
    ],
)
def test_widths(backend, mode, dtype, widths):
    # A variable batch of 8 bags keeps every feature as aligned as its width allows.
    shapes, lengths = [(4, width) for width in widths], [[0, 9, 1, 2, 0, 0, 0, 0]] * len(widths)
    check(backend, pooled(shapes, lengths, mode, dtype=dtype, batch_sizes=[8] * len(widths)))


@CPU
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_widths_without_sample_weights(backend, mode, dtype, index_dtype):
    # These take a leaner loop, where the rows are float32, or aligned and whole tiles.
    widths = [*range(1, 34), *range(40, 290, 8), *range(37, 530, 8), 320, 384, *around(512), 768]
    lengths = [[0, 9, 1, 2]] * len(widths)
    lookup = random_lookup([(4, width) for width in widths], lengths, dtype=dtype, mode=mode)
    check(backend, lookup.but(indices=lookup.indices.to(index_dtype)))


@CPU
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("width", [1, 16, 64, 256])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_cpu_loop_gives_the_same_bits(backend, mode, width, weighted):
    lookup = random_lookup([(50, width)], [[3, 0, 1, 40]], mode=mode, weighted=weighted)
    lookup.indices.clamp_(min=1)
    expected = check(backend, lookup).output
    for layout in layouts.ALL:
        assert same_bits(lookup.on("cpu", layout)(), expected)
    # Padding takes the last bag to either side of the length from which its rows are listed first.
    for padding in (0, 1024 - 40, 1025 - 40):
        ids = pad(lookup.indices, (0, padding))
        weights = pad(lookup.per_sample_weights, (0, padding)) if weighted else None
        offsets = offsets_of([3, 0, 1, 40 + padding])
        padded = lookup.but(indices=ids, offsets=offsets, per_sample_weights=weights, padding_idx=0)
        assert same_bits(padded(), expected)


@CPU
@pytest.mark.parametrize("width", [16, 64, 128])
@pytest.mark.parametrize("length", [1, 4, 5])
def test_ids_on_either_side_of_a_cpu_prefetch(backend, width, length):
    # Output rows are prefetched 8 ahead, and table rows 20, 24 or 64. Short bags have bursts of 16.
    for ids in around(8, 16, 20, 24, 32, 40, 64, 128):
        check_exactly(backend, random_lookup([(200, width)], [in_bags(ids, length)]))


@CPU
@pytest.mark.parametrize("width", [16, 64, 300])
def test_ids_on_either_side_of_having_the_table_in_a_cpu_cache(backend, width):
    for ids in around(8 * 10):
        check_exactly(backend, random_lookup([(10, width)], [in_bags(ids, 3)]))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_a_different_value_in_each_of_320_columns(backend, dtype):
    check(backend, pooled([(6, 320)], [[1, 3, 0, 70]], dtype=dtype))


@EACH_MODE
@pytest.mark.parametrize("width", [1, 8, 128, 260])
def test_bag_lengths(backend, mode, width):
    lengths = [*range(10), *around(16, 32, 64, 128, 256, 512, 1024, 2048)]
    check_exactly(backend, pooled([(200, width)], [lengths], mode))


@EACH_MODE
@pytest.mark.parametrize("width", [1, 8, 128, 260])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_uses_of_a_row(backend, mode, width, sparse):
    uses = [*range(10), *around(16, 32, 64, 128, 256, 512), 0, 0, *around(1024), 2048, 0]
    lookup = pooled([(len(uses), width)], [in_bags(sum(uses), 16)], mode, sparse=sparse)
    check_exactly(backend, with_uses(lookup, uses))


def test_one_row_used_100_times_and_the_others_once(backend):
    uses = [1] * 40 + [100] + [1] * 40
    lookup = with_uses(random_lookup([(81, 8)], [[1] * 180]), uses)
    gradient = check(backend, lookup, gradient_layout=torch.ones_like).table_gradients[0]
    assert gradient.tolist() == [[count] * 8 for count in uses]


@pytest.mark.parametrize("bags", around(32, 256, 512, 1024))
@pytest.mark.parametrize("length", [0, 1])
def test_batch_sizes(backend, bags, length):
    check_exactly(backend, pooled([(2000, 1), (2000, 12)], [[length] * bags, [1] * bags]))


@CPU
@EACH_MODE
@pytest.mark.parametrize("bags", around(1639))
def test_bags_on_either_side_of_a_cpu_task(backend, mode, bags):
    # A task is 512 KiB, and a row read or written counts 64 bytes more than its own 96.
    check_exactly(backend, pooled([(bags * 10 // 3, 24)], [[1] * bags], mode))


def check_every_destination(backend, lookup):
    """A dense gradient, a sparse one, a step and the norms."""
    for sparse in (False, True):
        check_exactly(backend, lookup.but(sparse=sparse))
    terms = [lookup_term(backend, lookup)]
    tables = [new_table(backend, Rule.ROWWISE_ADAGRAD, w, trained=True) for w in lookup.weights]
    check_step(Rule.ROWWISE_ADAGRAD, terms, tables)
    check_norms(terms, lookup.weights)


@CPU
@pytest.mark.parametrize("ids", [*around((1 << 20) // 68), *around(2 * 8192, 3 * 8192)])
@pytest.mark.parametrize("rows", [3, 256, 257, 140_000])
def test_ids_on_either_side_of_a_cpu_bucket(backend, ids, rows):
    # A table is split by its work if it is alone, and by its ids if a second one has far more work.
    shapes = [(rows, 1), (9, 1024)][: 1 if ids < 16_000 else 2]
    lengths = [[ids - 70, 70], [600, 600]][: len(shapes)]
    check_every_destination(backend, random_lookup(shapes, lengths))


@pytest.mark.backends("cpu-baseline")
@pytest.mark.parametrize("ids", [256 * 8192, 256 * 8192 + 1])
def test_ids_on_either_side_of_the_most_cpu_buckets(backend, ids):
    check_exactly(backend, random_lookup([(257, 1)], [in_bags(ids, 64)], sparse=True))


@CPU
@EACH_MODE
@pytest.mark.parametrize("padding", [None, 1])
def test_a_cpu_chunk_ends_within_a_bag_or_between_features(backend, mode, padding):
    # A chunk is 8,192 ids of one table. Its first and third end with a feature, and one has no ids.
    lengths = [[0, 8190, 2], [1, 2, 3], [0, 0, 0], [100, 16_284, 0], [0, 5, 0]]
    options = {"feature_table_map": [0, 1, 0, 0, 0], "padding_idx": padding}
    check_every_destination(backend, pooled([(4000, 34), (5, 2)], lengths, mode, **options))


@CPU
@pytest.mark.parametrize("rows", [*around(64 * 72, 64**2 * 72, 64**3 * 72, 64**4 * 72), 2**32 - 2])
def test_rows_on_either_side_of_another_cpu_bitmap(backend, rows):
    # A bitmap has a word for each id, and 64 more. These rows differ in high bits or in low ones.
    ids = torch.tensor([rows - 1, 0, rows // 2, 64, rows - 2, 0, 63, rows - 1])
    table = torch.ones(1, 1).expand(rows, 1).requires_grad_()
    output = Lookup(ids, [table], torch.arange(9), sparse=True)()
    (gradient,) = torch.autograd.grad(output, table, 2.0 ** torch.arange(8)[:, None])
    assert gradient._indices().tolist() == [[0, 63, 64, rows // 2, rows - 2, rows - 1]]
    assert gradient._values().flatten().tolist() == [34, 64, 8, 4, 16, 129]


@CPU
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("rows", "most_uses"), [(2048, 1024), (2049, 1024), (2048, 1025)])
def test_cpu_slots_give_the_bits_of_registers(backend, dtype, weighted, rows, most_uses):
    # Slots take rows of up to 32 columns, 256 KiB of them, unless one has more than 1,024 terms.
    uses = [most_uses, 3, 2] + [1] * (rows - 3)
    lengths = [in_bags(sum(uses), 5)]
    wide = random_lookup([(rows, 33)], lengths, dtype=dtype, weighted=weighted, sparse=True)
    wide = with_uses(wide, uses)
    gradient = torch.randn(len(lengths[0]), 33).to(dtype)
    expected = run(backend, wide, lambda _: gradient).table_gradients[0]._values()
    for width in (1, 2, 3, 5, 8, 9, 16, 17, 31, 32):
        narrow = wide.but(weights=[wide.weights[0][:, :width]])
        results = run(backend, narrow, lambda output: gradient[:, : output.shape[1]])
        assert same_bits(results.table_gradients[0]._values(), expected[:, :width])
    check_every_destination(backend, narrow)


@CPU
@pytest.mark.parametrize("rows_in_use", around(1100))
@pytest.mark.parametrize("uses", [[1], [2], [1, 1, 3]], ids=["once", "twice", "mixed"])
def test_on_either_side_of_half_the_rows_in_use(backend, rows_in_use, uses):
    # With fewer, the CPU takes the rows that have one id first, in windows of 1,024.
    uses = (uses * rows_in_use)[:rows_in_use]
    lookup = random_lookup([(2200, 36)], [in_bags(sum(uses), 3)])
    check_every_destination(backend, with_uses(lookup, uses))


@CPU
@pytest.mark.parametrize("rows", [100, 20_000])
@pytest.mark.parametrize("last", [-1, -2, -3], ids=["in-order", "repeated", "falling"])
def test_ids_that_are_in_order_or_nearly(backend, rows, last):
    lookup = random_lookup([(rows, 9)], [[1] * rows]).but(indices=torch.arange(rows))
    lookup.indices[-1] = rows + last
    check_every_destination(backend, lookup)


@CPU
@pytest.mark.parametrize(("width", "mode"), [(4, "sum"), (72, "mean"), (72, "max")])
def test_threads_share_a_crowded_cpu_bucket(backend, set_threads, width, mode):
    # Ids are numbered by their frequency, so the first bucket has most of them.
    lookup = pooled([(40_000, width), (7, width)], [[10] * 4000, [1] * 4000], mode)
    lookup.indices[:40_000] = (40_000 ** torch.rand(40_000) ** 2).long() - 1
    sources = [lookup_term(backend, lookup).source]
    start = [new_table(backend, Rule.ADAGRAD, weight, trained=True) for weight in lookup.weights]
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        tables = copies_of(start)
        update_tables(Rule.ADAGRAD, sources, tables)
        norms = torch.stack(gradient_norms(sources, lookup.weights, 2))
        results.append((tables, norms, run(backend, lookup), run(backend, lookup.but(sparse=True))))
    for tables, norms, dense, sparse in results[1:]:
        assert_same_tables(tables, results[0][0])
        assert same_bits(norms, results[0][1])
        assert_same_bits(dense, results[0][2])
        assert_same_bits(sparse, results[0][3])
    check_every_destination(backend, lookup)


@CPU
@pytest.mark.parametrize(
    ("width", "uses"), [(64, [1, 1025, 1024, 1030, 0, 2049, 3000, 5]), (2**14, [1025, 3])]
)
def test_threads_share_the_pieces_of_a_hot_row(backend, set_threads, width, uses):
    # One bucket has all these rows. The pieces of the wide one span many tasks.
    lookup = pooled([(4096 if width == 64 else 2, width)], [in_bags(sum(uses), 100)], sparse=True)
    lookup = with_uses(lookup, uses)
    alone = run(backend, lookup)
    set_threads(3)
    assert_same_bits(run(backend, lookup), alone)


@pytest.mark.backends("cpu-baseline")
@pytest.mark.parametrize("uses", [64 * 1024, 64 * 1024 + 1])
def test_hot_rows_on_either_side_of_the_room_for_their_pieces(backend, set_threads, uses):
    set_threads(2)
    table = torch.ones(1, 2**14, requires_grad=True)
    output = Lookup(torch.zeros(uses).long(), [table], torch.tensor([0, uses]), sparse=True)()
    output.sum().backward()
    assert (table.grad._values() == uses).all()


@CPU
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    ("width", "length"),
    [*((16, n) for n in around(8192)), (500, 1024), (500, 1025), (8192, 1030), (8193, 1030)],
)
def test_threads_share_the_pieces_of_a_long_bag(backend, set_threads, mode, width, length):
    # Above 1 MiB of work. With a padding id, even one that never comes, one thread sums it.
    set_threads(2)
    lookup = pooled([(20, width)], [[2, length, 3]], mode)
    lookup.indices.clamp_(min=1)
    assert same_bits(lookup(), lookup.but(padding_idx=0)())
    lookup.indices[[1020, length]] = 20
    with pytest.raises(IndexError, match=r"\b1020\b"):
        lookup()


@CPU
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("lengths", [[1] * 90, [1] * 10 + [0, 2] + [1] * 78], ids=["all", "most"])
def test_bags_of_one_id(backend, dtype, lengths):
    widths = [*range(1, 10), *around(16, 32, 64)]
    lookup = random_lookup([(50, width) for width in widths], [lengths] * len(widths), dtype=dtype)
    check(backend, lookup)
    check(backend, lookup.but(sparse=True), layout=layouts.transposed)
    lookup.indices[3 * 90 + 7] = 50
    with pytest.raises(IndexError, match=r"\b277\b"):
        lookup()


@CPU
@pytest.mark.parametrize("entry", around(2**15))
def test_offsets_on_either_side_of_a_cpu_task(backend, entry):
    lookup = random_lookup([(5, 1)], [[1] * (2**15 + 2)])
    check(backend, lookup)
    lookup.offsets[entry] -= 2
    with pytest.raises(ValueError, match=rf"offsets\[{entry}\]"):
        lookup()


@CPU
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("rows", around((512 << 10) // 32))
def test_tables_on_either_side_of_needing_cpu_buckets(backend, mode, rows):
    uses = [*range(10), *around(512, 1024), 0, 2048]
    lookup = with_uses(pooled([(rows, 8)], [in_bags(sum(uses), 16)], mode, padding_idx=3), uses)
    lookup.indices[0] = rows - 1
    check_exactly(backend, lookup)


@CPU
@pytest.mark.parametrize("steps", around((4 << 20) // 128))
def test_work_on_either_side_of_needing_cpu_buckets(backend, steps):
    # Each id and each bag counts 64 bytes more than a row's own 64. The other table stays small.
    lengths = [[steps - 2 - 100, 100], [3, 4]]
    check_exactly(backend, pooled([(50, 16), (9, 5)], lengths))


@pytest.mark.parametrize("rows", [2, *around(2**8, 2**11, 2**16), 2**22, 2**22 + 1])
def test_row_counts_on_either_side_of_a_sort_digit(backend, rows):
    lookup = pooled([(rows, 1)], [[4] * 20], padding_idx=1, sparse=True)
    # Pairs of rows that differ in the highest bit alone, and padding, whose key is the largest.
    low = (rows - 1) - (1 << (rows - 1).bit_length() - 1)
    lookup.indices[:8] = torch.tensor([rows - 1, low, 1, 0] * 2)
    results = run(backend, lookup.map_floats(torch.ones_like))
    used, uses = lookup.indices[lookup.indices != 1].unique(return_counts=True)
    assert_equal(results.table_gradients[0]._indices()[0], used)
    assert_equal(results.table_gradients[0]._values()[:, 0], uses)


@CPU
@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("extra_rows", [0, 1])
def test_gradients_on_either_side_of_bypassing_the_cpu_cache(backend, mode, extra_rows):
    rows = (16 << 20) // 12 + extra_rows
    # Gaps from none to several cache lines, at every alignment, and one long run.
    ids = torch.cat([torch.arange(60).cumsum(0), torch.full((1100,), rows - 2)])
    lookup = Lookup(ids, [torch.zeros(rows, 3)], torch.arange(len(ids) + 1), mode=mode)
    gradient = run(backend, lookup).table_gradients[0]
    assert torch.equal(gradient, ids.bincount(minlength=rows).float()[:, None].expand(-1, 3))


@pytest.mark.backends("portable")
@EACH_MODE
@pytest.mark.parametrize("ids", [256, 257])
def test_ids_on_either_side_of_a_portable_chunk(backend, mode, ids):
    check(backend, pooled([(300, 2**20 // 256)], [[3, ids - 3]], mode))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[:2], ids=str)
def test_gradients_of_every_size_around_a_block_of_zeros(backend, dtype):
    rows = [*range(1, 10), *around(8192, 16384), 16384 + 8]
    check(backend, random_lookup([(count, 1) for count in rows], [[1]] * len(rows), dtype=dtype))


@CPU
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("extra_bags", [0, 1])
@pytest.mark.parametrize("streamed", [(480,), (256, 224)], ids=["overlapping", "whole-tiles"])
def test_outputs_on_either_side_of_bypassing_the_cpu_cache(backend, dtype, extra_bags, streamed):
    # The last two features' rows are not whole cache lines, and so are not streamed.
    tables = [torch.randn(50, width).to(dtype) for width in (*streamed, 3, 29)]
    bags = (16 << 20) // (512 * dtype.itemsize) + extra_bags
    ids = torch.randint(50, (len(tables), bags))
    output = Lookup(ids.flatten(), tables, torch.arange(ids.numel() + 1))()
    assert output.equal(torch.cat([t[i] for t, i in zip(tables, ids, strict=True)], dim=1))
