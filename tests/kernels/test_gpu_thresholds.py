"""Both sides of every size at which the GPU kernels change their ways."""

import pytest
import reference
import steps
import torch
from lookups import KERNEL_DTYPES, MODES, random_lengths, random_lookup, same_bits
from sizes import around, check_exactly, in_bags, pooled, with_uses

import dense_emb

EACH_MODE = pytest.mark.parametrize("mode", MODES)
GPU = pytest.mark.backends("sim", "gpu")
# For costly tests of code that never looks at the warp width.
GPU_AT_ONE_WIDTH = pytest.mark.backends("sim64", "gpu")


def check_row_wise_step(backend, lookup):
    rule = steps.Rule.ROWWISE_ADAGRAD
    tables = [steps.new_table(backend, rule, weight, trained=True) for weight in lookup.weights]
    terms = [steps.lookup_term(backend, lookup)]
    steps.check_norms(terms, [table.weight for table in tables])
    steps.check_step(rule, terms, tables)


@GPU
@EACH_MODE
def test_a_wide_table_raises_the_length_from_which_a_bag_is_cut(backend, mode):
    lengths = [around(300, 4 * 300), [257, 0, 1, 2, 301, 3]]
    check_exactly(backend, pooled([(50, 600), (50, 3)], lengths, mode))


@GPU
@EACH_MODE
def test_a_long_bag_with_more_pieces_than_a_block_has_groups(backend, mode):
    check_exactly(backend, pooled([(3000, 65)], [[4 * 1024, 4 * 1024 + 1]], mode))


@pytest.mark.large
@GPU_AT_ONE_WIDTH
def test_more_long_bags_than_blocks(backend):
    check_exactly(backend, pooled([(50, 1)], [[257] * 2049]))


@GPU
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize(("ids", "bags"), [(4096, 64), (4097, 65), (640, 10), (641, 10)])
def test_a_long_bag_on_either_side_of_a_small_call(backend, mode, ids, bags):
    check_exactly(backend, pooled([(50, 6)], [[ids - bags + 1] + [1] * (bags - 1)], mode))


@GPU
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize(("bags", "longest"), [(1820, 2), (1821, 2), (2731, 0), (2731, 24)])
def test_a_group_streams_through_several_short_bags(backend, mode, bags, longest):
    # 288 threads a bag: a group takes a second bag from 2 * 2^18 threads on.
    lengths = random_lengths(bags, longest)
    lengths[9] = 300  # a long bag breaks the stream
    lookup = pooled([(5, 257)], [lengths], mode, padding_idx=0).on(backend.device)
    torch.testing.assert_close(lookup().cpu(), reference.output(lookup).float())


@GPU
@pytest.mark.parametrize("features", [23, 24, 32, 33, 36, 37, 256, 257])
def test_features_on_either_side_of_an_upload_and_of_a_set(backend, features):
    # 32 descriptors travel as arguments (23 of a step's), and 36 of the forward's fill a page.
    # Each 256 slices share their blocks by work, which the long bags make uneven.
    lengths = [[40 * (feature % 7 == 3), 1, 0] * 3 for feature in range(features)]
    lookup = pooled([(9, 1 + 128 * (feature % 50 == 3)) for feature in range(features)], lengths)
    check_exactly(backend, lookup)
    if features < 34:
        check_row_wise_step(backend, lookup)


@GPU
@pytest.mark.parametrize(
    ("ids", "bags"), [*((ids, 300) for ids in around(1024, 4096, 5120)), (50, 8192), (50, 8193)]
)
def test_either_side_of_a_sort_by_one_block(backend, ids, bags):
    lengths = torch.randint(bags, (ids,)).bincount(minlength=bags).tolist()
    check_exactly(backend, pooled([(700, 2)], [lengths], "mean", padding_idx=5))


@GPU
@pytest.mark.parametrize("ids", [1, 256, 257, 768, 769, 3840, 3841, 4096])
@pytest.mark.parametrize("rows", [15, 16, 2**16 - 1, 2**16])
def test_one_block_sorts_any_share_by_any_digits(backend, ids, rows):
    # A thread takes 1, 3, 5 and so on to 17 ids. Padding has the largest key.
    lookup = pooled([(rows, 1)], [in_bags(ids, 50)], padding_idx=1, sparse=True)
    lookup.indices[-4:] = torch.tensor([1, 0, 1, rows - 1])[-ids:]
    check_exactly(backend, lookup)


@GPU
@EACH_MODE
@pytest.mark.parametrize("shape", [(4095, 1), (4097, 1), (585, 7), (587, 7), (17, 256), (17, 257)])
def test_implied_lengths_give_what_their_offsets_do(backend, mode, shape):
    bags = dense_emb.EmbeddingBag(9, 4, mode=mode, padding_idx=2, device=backend.device)
    ids = torch.randint(9, shape).to(backend.device)
    offsets = torch.arange(0, ids.numel(), shape[1], device=backend.device)
    gradient = torch.randn(shape[0], 4).to(backend.device)
    for weights in [None, torch.randn(shape).to(backend.device)][: 1 + (mode == "sum")]:
        results = []
        for inputs, view in ([ids, None], shape), ([ids.view(-1), offsets], -1):
            own = [] if weights is None else [weights.view(view).requires_grad_()]
            output = bags(*inputs, *own)
            gradients = torch.autograd.grad(output, [bags.weight, *own], gradient)
            results.append([output, *gradients])
        assert all(map(same_bits, *results))


@GPU_AT_ONE_WIDTH
@pytest.mark.parametrize("rows", around(2**8, 2**16))
def test_rows_on_either_side_of_another_key_bit(backend, rows):
    # Too many ids for one block. Padding has the largest key.
    lookup = pooled([(rows, 1)], [[50] * 100], padding_idx=1, sparse=True)
    lookup.indices[:4] = torch.tensor([rows - 1, 1, 0, 1])
    check_exactly(backend, lookup)


@GPU
@EACH_MODE
@pytest.mark.parametrize("ids", [*around(128, 256), 640])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_ids_on_either_side_of_a_backward_chunk(backend, mode, ids, sparse):
    # The first table ends with the first chunk, where there is one.
    lengths = [[min(ids, 128)], in_bags(max(ids - 128, 0), 8)]
    lookup = pooled([(2, 8), (40, 3)], lengths, mode, sparse=sparse, padding_idx=[None, 7])
    check_exactly(backend, lookup.but(batch_sizes=[len(feature) for feature in lengths]))


@GPU_AT_ONE_WIDTH
@pytest.mark.parametrize(
    ("mode", "dtype", "chunk"),
    [("sum", torch.float32, 512), ("sum", torch.bfloat16, 384), ("max", torch.float32, 320)],
    ids=str,
)
@pytest.mark.parametrize("extra_ids", [-1, 0])
def test_ids_on_either_side_of_full_chunks(backend, mode, dtype, chunk, extra_ids):
    ids = 512 * chunk + extra_ids
    uses = [chunk, chunk - 1, chunk + 2, *[1] * 700, ids // 2, *[3] * 100]
    uses.append(ids - sum(uses))
    lookup = random_lookup([(len(uses), 2)], [in_bags(ids, 200)], mode=mode, dtype=dtype)
    check_exactly(backend, with_uses(lookup, uses))


@GPU_AT_ONE_WIDTH
@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("width", [10488, 10492])
def test_partial_sums_on_either_side_of_a_panel_of_columns(backend, mode, width):
    # 205 chunks may keep 10,488 columns each.
    lookup = pooled([(3, 5), (3, width)], [[3250] * 8, [20] * 8], mode)
    check_exactly(backend, lookup)
    check_row_wise_step(backend, lookup)


@GPU_AT_ONE_WIDTH
def test_a_row_whose_first_panel_is_zeros(backend):
    rule, lookup = steps.Rule.SPARSE_ADAM, pooled([(3, 4), (3, 10492)], [[3250] * 8, [20] * 8])
    gradient = torch.zeros(8, 4 + 10492)
    gradient[:, -1] = 1
    tables = [steps.new_table(backend, rule, weight, trained=True) for weight in lookup.weights]
    steps.check_step(rule, [steps.lookup_term(backend, lookup, gradient=gradient)], tables)


@GPU
@pytest.mark.parametrize(
    ("mode", "widths"), [("sum", [31, 33, 62, 66, 128, 132, 256, 260]), ("max", [33, 64, 66, 132])]
)
def test_updated_rows_on_either_side_of_one_tile(backend, mode, widths):
    # A variable batch of 4 bags keeps every feature as aligned as its width allows.
    shapes, lengths = [(20, width) for width in widths], [[3, 0, 150, 1]] * len(widths)
    check_row_wise_step(backend, pooled(shapes, lengths, mode, batch_sizes=[4] * len(widths)))


def check_step_with_tiles_of_zeros(backend, rule, width, uses, **options):
    """Row r has `uses[r]` ids, each a bag. Its gradient is zeros, but for one or two columns."""
    rows, ids = len(uses), sum(uses)
    lookup = with_uses(random_lookup([(rows, width), (3, 4)], [[1] * ids, [0] * ids]), uses)
    pattern = torch.zeros(rows, width + 4)
    columns = [[], [0], [width - 1], [width // 2], [0, width - 1], [255], [256]]
    for row in range(rows):
        pattern[row, columns[row % len(columns)]] = 1 + row % 3
    terms = [steps.lookup_term(backend, lookup, gradient=pattern[lookup.indices])]
    tables = [steps.new_table(backend, rule, w, trained=True, **options) for w in lookup.weights]
    steps.check_step(rule, terms, tables)


@GPU
@pytest.mark.parametrize("rule", steps.RULES, ids=steps.RULE_NAMES)
@pytest.mark.parametrize("width", [257, 516])
@pytest.mark.parametrize("weight_decay", [0, 0.5])
def test_tiles_of_zeros_in_a_wide_row(backend, rule, width, weight_decay):
    # Runs lie inside chunks, end with them, and cross them.
    uses = [1] * 7 + [121, 128, 130, 300, 100, 129, 140] + [2] * 7
    check_step_with_tiles_of_zeros(backend, rule, width, uses, weight_decay=weight_decay)


@GPU
def test_adagrad_without_eps_divides_zero_by_zero_in_every_tile(backend):
    rule, lookup = steps.Rule.ADAGRAD, random_lookup([(1, 600)], [[1]])
    gradient = torch.eye(600)[300:301]
    table = steps.new_table(backend, rule, lookup.weights[0], eps=0)
    steps.step(rule, [steps.lookup_term(backend, lookup, gradient=gradient)], [table])
    assert table.weight.isnan().cpu().equal(gradient == 0)


@GPU
@pytest.mark.parametrize("rule", steps.RULES, ids=steps.RULE_NAMES)
@pytest.mark.parametrize("output_dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_a_step_on_either_side_of_aligned_rows(backend, rule, dtype, output_dtype):
    def misaligned(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    lookup = pooled([(9, 8), (5, 132)], [[70, 1, 0, 9]] * 2, dtype=dtype, output_dtype=output_dtype)
    terms = [steps.lookup_term(backend, lookup)]
    tables = [steps.new_table(backend, rule, weight, trained=True) for weight in lookup.weights]
    odd_table, odd_state = steps.copies_of(tables), steps.copies_of(tables)
    odd_table[1].weight = misaligned(odd_table[1].weight)
    odd_state[0].state[-1:] = map(misaligned, odd_state[0].state[-1:])
    for each in tables, odd_table, odd_state:
        steps.check_step(rule, terms, each)


@GPU_AT_ONE_WIDTH
@pytest.mark.parametrize("ids", [4096, 4097])
def test_ids_on_either_side_of_a_second_part_of_a_norm(backend, ids):
    check_row_wise_step(backend, pooled([(9000, 2), (5, 3)], [[ids - 1], [1]]))


@GPU
@pytest.mark.parametrize(("rows", "width"), [(2048, 1), (2048, 32), (1024, 64), (1, 65536)])
def test_unused_rows_on_either_side_of_a_block_of_zeros(backend, rows, width):
    # A block zeroes 2,048 rows or 256 KiB. The used rows lie at its edges.
    lookup = pooled([(2 * rows + 1, width), (rows, width)], [[2, 1], [0, 0]])
    check_exactly(backend, lookup.but(indices=torch.tensor([rows - 1, rows, rows])))
