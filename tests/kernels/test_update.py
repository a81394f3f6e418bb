"""An optimizer's step and a gradient's norms, against the float64 reference."""

import dataclasses
import math

import layouts
import pytest
import torch
from lookups import (
    FLOAT_DTYPES,
    KERNEL_DTYPES,
    MODES,
    assert_equal,
    from_bags,
    random_lengths,
    random_lookup,
)
from steps import (
    NORM_ORDERS,
    RULE_NAMES,
    RULES,
    assert_same_tables,
    check_norms,
    check_step,
    copies_of,
    gradient_norms,
    lookup_term,
    new_table,
    step,
    tensor_term,
)

from dense_emb._core.rules import Rule
from dense_emb._ops.sources import NO_TABLE

EVERY_RULE = pytest.mark.parametrize("rule", RULES, ids=RULE_NAMES)
ROWWISE = Rule.ROWWISE_ADAGRAD


def trained(backend, rule, weights, **settings):
    return [new_table(backend, rule, weight, trained=True, **settings) for weight in weights]


def check(backend, rule, lookup, **settings):
    terms = [lookup_term(backend, lookup)]
    tables = trained(backend, rule, lookup.weights, **settings)
    check_step(rule, terms, tables)
    if rule == ROWWISE:  # once is enough
        check_norms(terms, [table.weight for table in tables])


def assert_close(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-6)


@EVERY_RULE
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_width(backend, rule, dtype):
    widths = [1, 2, 3, 4, 7, 8, 13, 16, 24, 31, 64, 100, 128, 136, 257, 1030]
    lengths = [random_lengths(4, 3) for _ in widths]
    check(backend, rule, random_lookup([(6, width) for width in widths], lengths, dtype=dtype))


@EVERY_RULE
def test_rows_wider_than_a_block_of_threads(backend, rule):
    check(backend, rule, random_lookup([(3, 4100), (3, 9001)], [[2, 1], [1, 3]]))


@EVERY_RULE
@pytest.mark.parametrize("batch_sizes", [None, [[3, 0], [1, 4], [2, 2], [5, 1]]], ids=str)
@pytest.mark.parametrize("mode", [*MODES, ["max", "mean", "sum"]], ids=str)
def test_modes_with_shared_tables_padding_and_sample_weights(backend, rule, mode, batch_sizes):
    bags = [sum(sizes) for sizes in batch_sizes] if batch_sizes else [5] * 4
    lookup = random_lookup(
        [(9, 20), (4, 8), (3, 3)],
        [random_lengths(count, 4) for count in bags],
        mode=mode,
        feature_table_map=[0, 1, 0, 1],
        padding_idx=[2, None, None],
        weighted="max" not in mode,
        batch_sizes=batch_sizes,
    )
    check(backend, rule, lookup)


@EVERY_RULE
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_rows_with_thousands_of_ids_beside_rows_with_one(backend, rule, mode):
    lookup = random_lookup([(2, 12), (3000, 5)], [[6] * 500, [3] * 500], mode=mode)
    check(backend, rule, lookup)


@pytest.mark.parametrize("uses", [1023, 1024, 1025, 2048])
def test_a_row_whose_ids_just_fill_a_piece(backend, uses):
    lookup = from_bags([[0]] + [[1]] * uses + [[2]], [torch.randn(4, 6)])
    check(backend, ROWWISE, lookup)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("width", [3, 32, 33, 512, 513])
def test_rows_on_either_side_of_what_the_cpu_updates_at_once(backend, width):
    counts = [1, 2, 9, 10, 11, 15, 16, 17, 33, *[1024, 1025] * (width == 3)]
    weights = [torch.randn(count + 1, width) for count in counts]
    check(backend, ROWWISE, from_bags([range(count) for count in counts], weights))


@pytest.mark.backends("cpu-baseline")
@pytest.mark.parametrize("ids", [8192, 8193])
@pytest.mark.parametrize("rows", [2**13, 2**13 + 1, 2**24 + 1])
def test_a_crowded_sort_bucket_on_either_side_of_the_room_on_the_stack(backend, rows, ids):
    """Ids that come from a sorted vocabulary crowd the first rows."""
    lookup = random_lookup([(2000, 1)], [[ids]], weighted=True)
    term = lookup_term(backend, lookup)
    options = term.source.options
    layout = options.layout._replace(table_shapes=[rows, 1])
    term.source.options = dataclasses.replace(options, layout=layout)
    (norm,) = gradient_norms([term.source], [torch.zeros(()).expand(rows, 1)], 2)
    assert float(norm) == pytest.approx(float(term.exact[0].norm()), rel=1e-5)


def test_more_tables_than_a_kernel_takes_as_arguments(backend):
    check(backend, ROWWISE, random_lookup([(5, 1 + t % 9) for t in range(70)], [[2, 1]] * 70))


@pytest.mark.parametrize("rule", [ROWWISE, Rule.SPARSE_ADAM], ids=RULE_NAMES[2:])
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_table_strides(backend, rule, layout):
    for dtype in (torch.float32, torch.bfloat16):
        lookup = random_lookup([(5, 24), (4, 5), (3, 1)], [[2, 3]] * 3, dtype=dtype)
        tables = trained(backend, rule, lookup.weights, layout=layout, weight_decay=0.1)
        check_step(rule, [lookup_term(backend, lookup)], tables)
        for table in tables:  # the gaps are still NaN
            whole = table.weight.new_empty(0).set_(table.weight.untyped_storage())
            assert whole.isfinite().sum() == table.weight.numel()


@pytest.mark.parametrize("layout", layouts.ALL + layouts.BROADCASTS)
def test_any_strides_of_the_output_gradient(backend, layout):
    lookup = random_lookup([(5, 8), (4, 5)], [[2, 3, 1]] * 2)
    terms = [lookup_term(backend, lookup, gradient_layout=layout) for _ in range(2)]
    check_step(ROWWISE, terms, trained(backend, ROWWISE, lookup.weights))


@pytest.mark.parametrize("table_dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("output_dtype", KERNEL_DTYPES, ids=str)
def test_the_output_may_have_another_dtype(backend, table_dtype, output_dtype):
    lookup = random_lookup([(5, 20)], [[2, 3]], dtype=table_dtype, output_dtype=output_dtype)
    check(backend, ROWWISE, lookup, stochastic_rounding=False)


@EVERY_RULE
def test_each_table_has_its_own_options(backend, rule):
    settings = [
        {"weight_decay": 0.3},
        {"weight_decay": 0.3, "decoupled_weight_decay": True},
        {"lr": 0.7, "lr_decay": 0.5, "eps": 0.25, "betas": (0.5, 0.75)},
        {"lr": backend.tensor(0.25), "weight_decay": 0.3, "decoupled_weight_decay": True},
        {"lr": torch.tensor([0.5], dtype=torch.float64)},
        {"gradient_scale": backend.tensor(0.125), "weight_decay": 0.3},
        {"gradient_scale": torch.tensor([3.0], dtype=torch.float64)},
        {"gradient_scale": backend.tensor(0.0), "weight_decay": 0.3},
    ]
    lookup = random_lookup([(6, 21)] * len(settings), [[2, 1]] * len(settings))
    tables = [
        new_table(backend, rule, weight, trained=True, **own)
        for weight, own in zip(lookup.weights, settings, strict=True)
    ]
    for _ in range(2):
        check_step(rule, [lookup_term(backend, lookup)], tables)


@EVERY_RULE
@pytest.mark.parametrize("width", [1, 5, 40, 600])
def test_only_a_row_whose_sum_is_all_zeros_is_left_alone(backend, rule, width):
    gradient = torch.zeros(5, width)
    gradient[1], gradient[2], gradient[3, -1], gradient[4, width // 2] = 2, -2, 1, -1
    lookup = from_bags([[0], [1], [1], [2], [3]], [torch.randn(5, width)])
    terms = [lookup_term(backend, lookup, gradient=gradient)]
    check_step(rule, terms, trained(backend, rule, lookup.weights, weight_decay=0.5))


@EVERY_RULE
def test_tables_without_a_gradient_still_count_the_step(backend, rule):
    weights = [torch.randn(shape) for shape in [(4, 3), (0, 3), (4, 0), (2, 2)]]
    tables = trained(backend, rule, weights, weight_decay=0.5)
    empty = [tensor_term(backend, torch.zeros(weights[t].shape), t) for t in (1, 2)]
    no_ids = lookup_term(backend, from_bags([[], []], weights[:1]))
    no_bags = lookup_term(backend, from_bags([], weights[:1]))
    some = lookup_term(backend, from_bags([[1]], weights[:1]))
    for terms in ([], empty, [no_ids], [no_bags], [no_bags, some, no_ids, no_bags]):
        check_step(rule, terms, tables)
        check_norms(terms, [table.weight for table in tables])


def test_a_table_of_the_lookup_may_be_left_out(backend):
    lookup = random_lookup([(5, 4), (6, 40), (7, 8)], [[2, 3]] * 3, mode=["sum", "max", "mean"])
    terms = [lookup_term(backend, lookup, [1, NO_TABLE, 0])]
    tables = trained(backend, ROWWISE, lookup.weights[::-2])
    check_step(ROWWISE, terms, tables)
    check_norms(terms, [table.weight for table in tables])


def uncoalesced(rows, shape, dtype=torch.float32):
    values = torch.randn(len(rows), shape[1]).to(dtype)
    return torch.sparse_coo_tensor([rows], values, shape, check_invariants=True)


@EVERY_RULE
@pytest.mark.parametrize("backwards", [False, True], ids=["forwards", "backwards"])
def test_sources_of_every_kind_are_summed_before_the_rule(backend, rule, backwards):
    shapes = [(7, 12), (5, 3)]
    spare = random_lookup(shapes, [[2, 1], [0, 3]], spare_indices=True, mode="mean")
    spare.indices = torch.cat([spare.indices, torch.tensor([4, 4])])
    narrow = random_lookup(shapes[::-1], [[1, 2, 2]] * 2, weighted=True, padding_idx=1)
    narrow.indices, narrow.offsets = narrow.indices.int(), narrow.offsets.int()
    variable = random_lookup(shapes, [[3], [0, 2, 2]], batch_sizes=[1, 3], mode=["sum", "max"])
    terms = [
        lookup_term(backend, spare),
        lookup_term(backend, narrow, [1, 0]),
        lookup_term(backend, random_lookup(shapes[:1], [[3, 0, 2]], mode="max")),
        tensor_term(backend, uncoalesced([6, 0, 6], shapes[0])),
        lookup_term(backend, variable.but(output_dtype=torch.bfloat16)),
        tensor_term(backend, torch.randn(shapes[1]), 1),
    ][:: -1 if backwards else 1]
    tables = trained(backend, rule, spare.weights)
    check_step(rule, terms, tables)
    check_norms(terms, [table.weight for table in tables])


@pytest.mark.parametrize("lengths", [(2,), (2, 2), (2, 3)], ids=str)
@pytest.mark.parametrize("form", ["two-dimensional", "no closing offset"])
def test_the_other_forms_of_offsets(backend, form, lengths):
    lookups = [random_lookup([(9, 4)], [[n] * 3], weighted=i == 0) for i, n in enumerate(lengths)]
    terms = [lookup_term(backend, lookup) for lookup in lookups]
    for source in (term.source for term in terms):
        source.options = dataclasses.replace(source.options, include_last_offset=False)
        if form == "no closing offset":
            source.offsets = source.offsets[:-1]
        else:
            source.indices, source.offsets = source.indices.view(3, -1), None
            if source.sample_weights is not None:
                source.sample_weights = source.sample_weights.view(3, -1)
    check_step(ROWWISE, terms, trained(backend, ROWWISE, lookups[0].weights))


@EVERY_RULE
def test_tables_of_every_dtype_with_dense_and_sparse_gradients(backend, rule):
    weights = [torch.randn(6, 5).to(dtype) for dtype in FLOAT_DTYPES * 2]
    terms = [
        tensor_term(
            backend, torch.randn_like(w) if t < 4 else uncoalesced([4, 1, 4], (6, 5), w.dtype), t
        )
        for t, w in enumerate(weights)
    ]
    tables = trained(backend, rule, weights)
    check_step(rule, terms, tables)
    check_norms(terms, [table.weight for table in tables])


def on_row_shard(term, first, end):
    """The same lookup, of which this rank holds only rows [first, end)."""
    options = term.source.options
    rows, width = options.layout.table_shapes
    layout = options.layout._replace(table_shapes=[end - first, width], row_shards=[first, rows])
    source = dataclasses.replace(term.source, options=dataclasses.replace(options, layout=layout))
    return type(term)(source, {0: term.exact[0][first:end]}, {0: term.error[0][first:end]})


@pytest.mark.parametrize("with_own_ids", [False, True])
def test_a_row_shard_takes_its_share(backend, with_own_ids):
    lookup = random_lookup([(12, 6)], [[5, 0, 7, 4]], mode="mean", padding_idx=5)
    terms = [on_row_shard(lookup_term(backend, lookup), 4, 9) for _ in range(2)]
    terms += [tensor_term(backend, uncoalesced([1], (5, 6)))] * with_own_ids
    check_step(ROWWISE, terms, trained(backend, ROWWISE, [lookup.weights[0][4:9]], first_row=4))


@pytest.mark.parametrize("width", [1, 5, 40])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_gradient_that_is_not_finite_shows_in_its_own_norm_and_row(backend, value, width):
    lookup = from_bags([[0], [1], [2999]] * 2, [torch.ones(3000, width), torch.ones(3000, width)])
    term = lookup_term(backend, lookup, gradient=torch.ones(3, 2 * width))
    term.source.output_gradient[1] = 0
    term.source.output_gradient[1, width - 1] = value
    tables = [new_table(backend, Rule.SGD, weight, lr=1) for weight in lookup.weights]
    for order in NORM_ORDERS:
        norms = gradient_norms([term.source], [table.weight for table in tables], order)
        assert_equal(norms[0], abs(value))
        assert norms[1].isfinite()
    step(Rule.SGD, [term], tables)
    assert_equal(tables[0].weight[:3, -1], [0, -value, 1])


@pytest.mark.backends("cpu", "sim", "gpu")
def test_no_row_changes_for_a_bad_id(backend):
    lookup = from_bags([[1, 2], [3, 0, 0]], [torch.ones(4, 2)])
    term = lookup_term(backend, lookup, gradient=torch.ones(2, 2))
    term.source.indices[1:] = backend.tensor([4, 3, -1, 2**32])
    tables = [new_table(backend, Rule.SGD, lookup.weights[0], lr=1)]
    step(Rule.SGD, [term], tables)
    assert_equal(tables[0].weight[:, 0], [1, 0, 1, 0])


def test_a_shared_row_is_summed_and_then_squared(backend):
    lookup = from_bags([[0], [0]], [torch.ones(1, 4)], feature_table_map=[0, 0])
    term = lookup_term(backend, lookup, gradient=[[1, 2, 0, 0, 2, 2, 0, 0]])
    tables = [new_table(backend, ROWWISE, lookup.weights[0], lr=0.5)]
    step(ROWWISE, [term], tables)
    assert_close(tables[0].weight, [[0.4, 0.2, 1, 1]])


@pytest.mark.parametrize(("decoupled", "expected"), [(False, 0.9), (True, 1.09)])
def test_weight_decay_touches_only_the_rows_in_use(backend, decoupled, expected):
    options = {"weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    tables = [new_table(backend, ROWWISE, torch.ones(2, 1), **options)]
    step(ROWWISE, [tensor_term(backend, torch.tensor([[-0.05], [0]]))], tables)
    assert_close(tables[0].weight, [[expected], [1]])


@pytest.mark.parametrize(
    ("rule", "optimizer", "options"),
    [
        (Rule.SGD, torch.optim.SGD, {}),
        (Rule.ADAGRAD, torch.optim.Adagrad, {"lr_decay": 0.3, "eps": 0.01}),
        (Rule.SPARSE_ADAM, torch.optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 0.01}),
    ],
    ids=["sgd", "adagrad", "sparse_adam"],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_several_steps_match_torchs_optimizer(backend, rule, optimizer, options):
    weight = torch.randn(8, 5, requires_grad=True)
    theirs = optimizer([weight], lr=0.1, **options)
    tables = [new_table(backend, rule, weight, **options)]
    for _ in range(4):
        weight.grad = uncoalesced(torch.randint(8, (5,)).tolist(), (8, 5))
        step(rule, [tensor_term(backend, weight.grad)], tables)
        theirs.step()
    torch.testing.assert_close(tables[0].weight.cpu(), weight.detach())


@pytest.mark.backends("cpu")
@EVERY_RULE
def test_the_bits_do_not_depend_on_the_number_of_threads(backend, rule, set_threads):
    lookup = random_lookup([(5, 72), (4000, 72)], [[9] * 600] * 2, dtype=torch.bfloat16)
    terms = [lookup_term(backend, lookup)]
    start = trained(backend, rule, lookup.weights)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        tables = copies_of(start)
        step(rule, terms, tables)
        results.append((tables, gradient_norms([terms[0].source], lookup.weights, 2)))
    assert_same_tables(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
