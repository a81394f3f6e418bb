"""`EmbeddingBag` and `embedding_bag`, beside torch's own in float64."""

import inspect
import io

import pytest
import torch
from compiling import forget_other_tests_graphs
from lookups import FLOAT_DTYPES, MODES, assert_equal
from torch import nn

import dense_emb

ROWS, WIDTH = 10, 6
IDS = [1, 2, 9, 2, 5, 5, 0, 7]
STARTS = [0, 0, 3, 4, 8]  # the first and last bags are empty


def pair(backend, **options):
    """Our module, and torch's in float64 with the same table."""
    ours = dense_emb.EmbeddingBag(ROWS, WIDTH, device=backend.device, **options)
    # On a GPU, torch's `max_norm` never shrinks a row by this norm.
    device = "cpu" if options.get("norm_type") == torch.inf else backend.device
    theirs = nn.EmbeddingBag(ROWS, WIDTH, device=device, **options).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.to_dense().cpu(), theirs.to_dense().to("cpu", ours.dtype))


def assert_same_step(ours, theirs, ids, offsets=None, sample_weights=None, shape=lambda t: t):
    """`shape` gives the flat ids and sample weights the form under test."""
    results = []
    for module in (ours, theirs):
        leaves, weights = [module.weight], None
        if sample_weights is not None:
            leaves.append(sample_weights.to(module.weight).requires_grad_())
            weights = shape(leaves[1])
        device = module.weight.device
        starts = None if offsets is None else offsets.to(device)
        output = module(shape(ids.to(device)), starts, weights)
        gradient = torch.arange(output.numel()).view_as(output).to(output) % 5 - 2
        results.append([output, module.weight, *torch.autograd.grad(output, leaves, gradient)])
    assert results[0][0].dtype == ours.weight.dtype
    assert results[0][2].layout == results[1][2].layout
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dense_emb.embedding_bag, nn.functional.embedding_bag),
        (dense_emb.EmbeddingBag, nn.EmbeddingBag),
        (dense_emb.EmbeddingBag.forward, nn.EmbeddingBag.forward),
    ],
)
def test_the_signatures_are_torchs(ours, theirs):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert described(ours) == described(theirs)


def test_the_same_seed_gives_the_same_module_and_states_load_both_ways():
    modules = []
    for kind in (dense_emb.EmbeddingBag, nn.EmbeddingBag):
        torch.manual_seed(1)
        modules.append(kind(ROWS, WIDTH, max_norm=2.0, mode="sum", padding_idx=-1))
    ours, theirs = modules
    assert repr(ours) == repr(theirs)
    assert ours.weight.equal(theirs.weight)
    assert vars(ours).keys() == vars(theirs).keys()
    for source, target in ((ours, theirs), (theirs, ours)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert target.weight.equal(source.weight)


@pytest.mark.parametrize("freeze", [True, False])
def test_from_pretrained(freeze):
    table = torch.tensor([[1.0, 2], [3, 4]])
    bag = dense_emb.EmbeddingBag.from_pretrained(table, freeze, mode="sum")
    assert type(bag) is dense_emb.EmbeddingBag
    assert bag.weight.data_ptr() == table.data_ptr()
    output = bag(torch.tensor([[0, 1]]))
    assert output.requires_grad != freeze
    assert_equal(output, [[4, 6]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_flat_input(backend, mode, closed, padding_idx):
    modules = pair(backend, mode=mode, include_last_offset=closed, padding_idx=padding_idx)
    assert_same_step(*modules, backend.tensor(IDS), backend.tensor(STARTS + [len(IDS)] * closed))


def jagged(offsets):
    return lambda values: torch.nested.nested_tensor_from_jagged(values, offsets)


@pytest.mark.parametrize("form", ["flat", "2-D", "transposed", "nested"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_form_of_input(backend, form, index_dtype, weighted):
    offsets = backend.tensor([*STARTS, len(IDS)], dtype=index_dtype)
    shape = {
        "flat": lambda t: t,
        "2-D": lambda t: t.view(2, 4),
        "transposed": lambda t: t.view(2, 4).t(),
        "nested": jagged(offsets),
    }[form]
    assert_same_step(
        *pair(backend, mode="sum"),
        backend.tensor(IDS, dtype=index_dtype),
        offsets[:-1] if form == "flat" else None,
        torch.randn(len(IDS)) if weighted else None,
        shape,
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_narrow_integers(backend, dtype):
    modules, ids, offsets = pair(backend), backend.tensor(IDS * 40), backend.tensor([0, 100])
    assert_same_step(*modules, ids.to(dtype), offsets)
    assert_same_step(*modules, ids, offsets.to(dtype))


def test_include_last_offset_does_not_concern_a_2d_input(backend):
    assert_same_step(*pair(backend, include_last_offset=True), backend.tensor(IDS).view(4, 2))


def test_the_gaps_of_a_narrowed_nested_tensor_are_not_read(backend):
    offsets, lengths = backend.tensor([0, 3, 6]), backend.tensor([2, 1])
    ids, weights = (
        torch.nested.nested_tensor_from_jagged(backend.tensor(values), offsets, lengths)
        for values in ([0, 1, -7, 2, -7, -7], [1.0, 2, 9, 3, 9, 9])
    )
    table = backend.tensor([[1.0], [10], [100]])
    output = dense_emb.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)
    assert_equal(output, [[21], [300]])


@pytest.mark.parametrize(
    ("shape", "offsets", "bags"),
    [((0,), [0, 0], 2), ((0,), [], 0), ((0, 3), None, 0), ((3, 0), None, 3)],
)
def test_no_ids(backend, shape, offsets, bags):
    bag = dense_emb.EmbeddingBag(ROWS, WIDTH, max_norm=1.0, device=backend.device)
    offsets = None if offsets is None else backend.tensor(offsets, dtype=torch.int64)
    output = bag(torch.zeros(shape, dtype=torch.int64, device=backend.device), offsets)
    output.sum().backward()
    assert_equal(output, torch.zeros(bags, WIDTH))
    assert_equal(bag.weight.grad, torch.zeros(ROWS, WIDTH))


@pytest.mark.parametrize(
    "options",
    [
        {"sparse": True},
        {"sparse": True, "mode": "sum", "padding_idx": 5},
        {"max_norm": 2.2},
        {"max_norm": 4.5, "norm_type": 1.0, "mode": "max"},
        {"max_norm": 1.2, "norm_type": torch.inf, "padding_idx": 2},
        *({"dtype": dtype, "mode": "sum"} for dtype in FLOAT_DTYPES),
    ],
    ids=str,
)
def test_options(backend, options):
    assert_same_step(*pair(backend, **options), backend.tensor(IDS), backend.tensor(STARTS))


@pytest.mark.parametrize("sparse", [False, True])
def test_scaling_by_frequency_counts_each_id(backend, sparse):
    """torch's own operator gives [1, 0, 0.25, 0, 0.25]."""
    bag = dense_emb.EmbeddingBag(5, 1, scale_grad_by_freq=True, mode="sum", sparse=sparse)
    bag.to(backend.device)(backend.tensor([0, 0, 0, 0, 2, 4]), backend.tensor([0])).backward()
    assert_equal(bag.weight.grad, [[1], [0], [1], [0], [1]])


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_scaling_by_frequency_with_other_options(backend, mode):
    ours, theirs = pair(backend, mode=mode, max_norm=2.0, padding_idx=9)
    ours.scale_grad_by_freq = True
    counts = backend.tensor(IDS).bincount(minlength=ROWS).clamp(min=1)
    theirs.weight.register_hook(lambda gradient: gradient / counts[:, None])
    weights = torch.randn(len(IDS)) if mode == "sum" else None
    assert_same_step(ours, theirs, backend.tensor(IDS), backend.tensor(STARTS), weights)


def test_scaling_by_frequency_has_the_usual_checks(backend):
    bag = dense_emb.EmbeddingBag(5, 1, scale_grad_by_freq=True, device=backend.device)
    with pytest.raises(ValueError, match="offsets"):
        bag(backend.tensor([1, 2]), backend.tensor([], dtype=torch.int64))
        dense_emb.check_errors()


def test_max_norm_changes_only_the_long_rows_that_are_read(backend):
    table = backend.tensor([[3.0, 4], [0.3, 0.4], [6, 8]], dtype=torch.bfloat16)
    before = table.clone()
    dense_emb.embedding_bag(backend.tensor([[0, 1, 0]]), table, max_norm=2.5)
    assert_equal(table[0], [1.5, 2])
    assert_equal(table[1:], before[1:])


@pytest.mark.parametrize("bad_id", [-1, ROWS])
def test_a_bad_id_raises_and_max_norm_changes_nothing(backend, bad_id):
    bag = dense_emb.EmbeddingBag(ROWS, WIDTH, max_norm=0.1, device=backend.device)
    before = bag.weight.clone()
    with pytest.raises(IndexError, match=str(bad_id)):
        bag(backend.tensor([[1, bad_id]]))
        dense_emb.check_errors()
    assert_equal(bag.weight, before)


def test_attributes_are_read_at_each_call(backend):
    modules = pair(backend)
    table = torch.randn(ROWS + 1, 3, device=backend.device)
    for module in modules:
        module(backend.tensor([IDS]))
        module.mode, module.padding_idx = "max", 5
        module.weight = nn.Parameter(table.to(module.weight))
    assert_same_step(*modules, backend.tensor([[ROWS, 5, 1]]))


def test_what_torch_refuses_but_has_one_meaning(backend):
    table = backend.tensor([[1.0], [3]], requires_grad=True)
    ids, offsets = backend.tensor([0, 1], dtype=torch.int32), backend.tensor([0])
    weights = backend.tensor([2, 4], dtype=torch.float16)
    assert_equal(dense_emb.embedding_bag(ids, table, offsets, per_sample_weights=weights), [[7]])
    dense_emb.embedding_bag(ids, table, offsets, mode="max", sparse=True).backward()
    assert table.grad.is_sparse
    assert_equal(table.grad, [[0], [1]])


def test_torchs_operator_is_not_called(backend):
    bag = dense_emb.EmbeddingBag(ROWS, WIDTH, 1.0, scale_grad_by_freq=True, device=backend.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bag(backend.tensor([IDS])).sum().backward()
    names = {event.name for event in profile.events()}
    assert any(name.startswith("dense_emb::") for name in names)
    assert not [name for name in names if name.startswith("aten::") and "embedding" in name]


@pytest.mark.parametrize(
    ("offsets", "closed"), [([1, 2], False), ([0, 4], False), ([0, 2, 1], False), ([0, 2], True)]
)
def test_bad_offsets(backend, offsets, closed):
    bag = dense_emb.EmbeddingBag(3, 1, include_last_offset=closed, device=backend.device)
    with pytest.raises(ValueError, match="offsets"):
        bag(backend.tensor([0, 1, 2]), backend.tensor(offsets))
        dense_emb.check_errors()


FLAT, SQUARE = torch.tensor([0, 1]), torch.tensor([[0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"offsets": None}, ValueError, "offsets"),
        ({"offsets": SQUARE}, ValueError, "offsets"),
        ({"offsets": [0]}, TypeError, "offsets"),
        ({"offsets": FLAT.float()}, TypeError, "offsets"),
        ({"input": [0, 1]}, TypeError, "input"),
        ({"input": FLAT.float(), "max_norm": 1.0}, TypeError, "float32"),
        ({"input": SQUARE}, ValueError, "offsets must be None"),
        ({"input": SQUARE[None], "offsets": None}, ValueError, "3-D"),
        ({"weight": torch.ones(2)}, ValueError, "weight"),
        ({"weight": 5 * SQUARE, "max_norm": 1.0}, TypeError, "int64"),
        ({"input": FLAT.to("meta"), "max_norm": 1.0}, ValueError, "device"),
        ({"mode": "max", "scale_grad_by_freq": True, "max_norm": 1.0}, ValueError, "by_freq"),
        ({"offsets": None, "scale_grad_by_freq": True}, ValueError, "offsets"),
        ({"mode": "min"}, ValueError, "'min'"),
        ({"padding_idx": 2}, ValueError, "padding_idx"),
        ({"per_sample_weights": torch.ones(3)}, ValueError, "per_sample_weights"),
        ({"per_sample_weights": torch.ones(2), "mode": "max"}, ValueError, "max"),
        (
            {"input": SQUARE, "offsets": None, "per_sample_weights": torch.ones(1, 4)},
            ValueError,
            "per_sample_weights",
        ),
    ],
)
def test_bad_arguments(changes, error, named):
    arguments = {"input": FLAT, "weight": torch.ones(2, 3), "offsets": FLAT} | changes
    before = arguments["weight"].clone()
    with pytest.raises(error, match=named):
        dense_emb.embedding_bag(**arguments)
    assert arguments["weight"].equal(before)


def saved_and_loaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [{"mode": "max", "padding_idx": 2, "max_norm": 2.0}, {"dtype": torch.float64, "sparse": True}],
    ids=str,
)
def test_script(backend, options):
    ours, theirs = pair(backend, **options)
    scripted = saved_and_loaded(torch.jit.script(ours))
    assert_same_step(scripted, theirs, backend.tensor(IDS), backend.tensor(STARTS))
    assert_same_step(scripted, theirs, backend.tensor([IDS]))


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_script_with_sample_weights(backend):
    ours, theirs = pair(backend, mode="sum")
    scripted = torch.jit.script(ours)
    ids, weights = backend.tensor([IDS]), torch.randn(1, len(IDS), device=backend.device)
    assert_same_step(scripted, theirs, ids, None, weights)
    assert_equal(scripted(ids, None, weights.double()), ours(ids, None, weights))


def test_fx_traces_a_model_that_holds_it(backend):
    ours, theirs = pair(backend)
    model = torch.fx.symbolic_trace(nn.Sequential(ours))
    assert_close(model(backend.tensor([IDS])), theirs(backend.tensor([IDS])))


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
@pytest.mark.parametrize("options", [{}, {"max_norm": 2.0, "padding_idx": 2}], ids=str)
def test_compile_needs_one_graph_for_any_batch(backend, options):
    forget_other_tests_graphs()
    ours, theirs = pair(backend, **options)
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_step(ours, theirs, backend.tensor(IDS), backend.tensor(STARTS))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(ours, theirs, backend.tensor([3, 4, 4, 8]), backend.tensor([0, 1]))
