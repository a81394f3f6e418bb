"""`Embedding` and `embedding`, beside torch's own in float64."""

import copy
import inspect
import io
import warnings

import pytest
import torch
from compiling import forget_other_tests_graphs
from lookups import FLOAT_DTYPES, assert_equal
from models import ONE_OF_EACH_BACKEND
from modes import DispatchWatcher
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_close, is_lazy

import dense_emb
from dense_emb import optim
from dense_emb._modules.embedding import Embedding, embedding

ROWS, WIDTH = 10, 6
IDS = [[1, 2, 9, 2], [5, 5, 2, 7]]
EVERY_OPTION = {"padding_idx": 5, "max_norm": 2.0, "scale_grad_by_freq": True}

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def pair(backend, **options):
    """Our module, and torch's in float64 on the CPU. The padding row is not zero."""
    ours = Embedding(ROWS, WIDTH, device=backend.device, **options)
    nn.init.normal_(ours.weight)
    theirs = nn.Embedding(ROWS, WIDTH, **options).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_same_step(ours, theirs, ids):
    results = []
    for module in ours, theirs:
        output = module(ids.to(module.weight.device))
        gradient = torch.arange(output.numel()).view_as(output).to(output) % 5 - 2
        results.append(
            [output, module.weight, *torch.autograd.grad(output, module.weight, gradient)]
        )
    assert results[0][0].dtype == ours.weight.dtype
    assert results[0][2].is_sparse == getattr(ours, "sparse", False)
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual.to_dense().cpu(), expected.to_dense().to(actual.dtype))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (embedding, nn.functional.embedding),
        (Embedding, nn.Embedding),
        (Embedding.forward, nn.Embedding.forward),
    ],
)
def test_the_signatures_are_torchs(ours, theirs):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert described(ours) == described(theirs)


def test_the_same_seed_gives_the_same_module():
    modules = []
    for kind in Embedding, nn.Embedding:
        torch.manual_seed(1)
        modules.append(kind(ROWS, WIDTH, **EVERY_OPTION))
    assert repr(modules[0]) == repr(modules[1])
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    assert type(Embedding.from_pretrained(torch.ones(2, 2))) is Embedding


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_ids_of_any_shape(backend, index_dtype):
    ids, modules = torch.tensor(IDS, dtype=index_dtype), pair(backend)
    for shaped in (
        ids[0, 0],
        ids[0],
        ids,
        ids.T,
        ids[:, 1],
        ids.expand(3, 2, 4),
        ids[:0],
        ids[:, :0],
    ):
        assert_same_step(*modules, shaped)


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 2},
        {"padding_idx": -1, "sparse": True},
        {"max_norm": 4.5, "norm_type": 1.0},
        EVERY_OPTION,
        EVERY_OPTION | {"dtype": torch.float64},
        *({"dtype": dtype} for dtype in FLOAT_DTYPES),
    ],
    ids=str,
)
def test_options(backend, options):
    assert_same_step(*pair(backend, **options), torch.tensor(IDS))


@pytest.fixture(scope="module")
def torchs_samples():
    pytest.importorskip("expecttest", reason="torch's samples import it")
    from torch.testing._internal.common_methods_invocations import sample_inputs_embedding

    return list(sample_inputs_embedding(None, "cpu", torch.float32, requires_grad=False))


def test_torchs_own_samples(backend, torchs_samples):
    assert len(torchs_samples) >= 10
    for sample in torchs_samples:
        ours = Embedding.from_pretrained(
            sample.input.to(backend.device, copy=True), False, **sample.kwargs
        )
        theirs = nn.Embedding.from_pretrained(sample.input.double(), False, **sample.kwargs)
        if ours.sparse and ours.scale_grad_by_freq:  # whose backward torch lacks
            theirs.sparse = False
        assert_same_step(ours, theirs, *sample.args)


@pytest.mark.parametrize("gradient", ["dense", "sparse", "lazy"])
def test_the_padding_row_is_returned_and_gets_no_gradient(backend, gradient):
    table = backend.tensor([[7.0], [1]], requires_grad=True)
    _optimizer = optim.SGD([table], lazy=gradient == "lazy")
    output = embedding(backend.tensor([0, 1]), table, padding_idx=0, sparse=gradient == "sparse")
    output.backward(backend.tensor([[torch.inf], [3]]))
    assert is_lazy(table.grad) == (gradient == "lazy")
    assert_equal(output, [[7], [1]])
    assert_equal(table.grad, [[0], [3]])


def test_a_table_read_pooled_and_unpooled_gets_one_update(backend):
    bags = dense_emb.EmbeddingBags({"items": dense_emb.Table(3, 1)}, device=backend.device)
    table = nn.init.ones_(bags.weights["items"])
    optimizer = optim.Adagrad(bags.parameters(), lr=0.5)
    pooled = bags(*bags.pack({"items": [[0, 1]]}).to(backend.device))
    (3 * pooled.sum() - embedding(backend.tensor([[1, 2]]), table).sum()).backward()
    assert is_lazy(table.grad)
    optimizer.step()
    assert_equal(optimizer.state[table]["sum"], [[9], [4], [1]])
    assert_close(table, [[0.5], [0.5], [1.5]])


def test_a_jagged_input_gives_a_jagged_output(backend):
    table = backend.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    ids = torch.nested.nested_tensor_from_jagged(
        backend.tensor([1, 0, 1]), backend.tensor([0, 1, 3])
    )
    output = embedding(ids, table)
    assert output.shape == (*ids.shape, 2)
    assert_equal(output.unbind()[1], [[1, 2], [3, 4]])
    output.values().sum().backward()
    assert_equal(table.grad, [[1, 1], [2, 2]])


def test_the_output_may_be_changed_in_place_and_keeps_its_hooks(backend):
    table, seen = backend.tensor([[1.0]], requires_grad=True), []
    output = embedding(backend.tensor([[0]]), table)
    output.register_hook(seen.append)
    output.mul_(3).sum().backward()
    assert len(seen) == 1
    assert_equal(table.grad, [[3]])


@pytest.mark.parametrize("bad_id", [-1, ROWS])
def test_a_bad_id_raises_and_max_norm_changes_nothing(backend, bad_id):
    module = Embedding(ROWS, WIDTH, device=backend.device, **EVERY_OPTION)
    before = module.weight.clone()
    with pytest.raises(IndexError, match=str(bad_id)):
        module(backend.tensor([1, bad_id]))
        dense_emb.check_errors()
    assert_equal(module.weight, before)


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"input": [0, 1]}, TypeError, "input"),
        ({"input": torch.ones(2)}, TypeError, "float32"),
        ({"input": torch.tensor([0], device="meta")}, ValueError, "device"),
        ({"weight": torch.ones(2)}, ValueError, "weight"),
        ({"weight": torch.ones(2, 3, dtype=torch.int64)}, TypeError, "int64"),
        ({"padding_idx": 2}, ValueError, "padding_idx"),
    ],
)
def test_bad_arguments(changes, error, named):
    arguments = {"input": torch.tensor([0]), "weight": torch.ones(2, 3), "max_norm": 1.0} | changes
    with pytest.raises(error, match=named):
        embedding(**arguments)
    assert (arguments["weight"] == 1).all()


@pytest.mark.backends("cpu", "sim", "gpu")
def test_neither_torchs_operator_is_called_nor_are_offsets_built(backend):
    module = Embedding(ROWS, WIDTH, padding_idx=5, scale_grad_by_freq=True, device=backend.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(backend.tensor([[1]])).sum().backward()
    names = {event.name for event in profile.events()}
    assert any(name.startswith("dense_emb::") for name in names)
    assert not [name for name in names if name.startswith("aten::") and "embedding" in name]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        embedding(backend.tensor(IDS), module.weight, padding_idx=5).sum().backward()
    assert "aten::arange" not in {event.name for event in profile.events()}


def saved_script(module, ids):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def compiled(module, ids):
    forget_other_tests_graphs()
    module.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    return module


def compiled_with_lazy_gradient(module, ids):
    module.optimizer = optim.SGD(module.parameters())
    compiled(module, ids)(ids).sum().backward()
    assert is_lazy(module.weight.grad)
    return module


def exported(module, ids):
    return torch.export.export(module, (ids,)).module()


def decomposed(module, ids):
    return torch.export.export(module, (ids,), strict=True).run_decompositions().module()


def traced_by_fx(module, ids):
    model = torch.fx.symbolic_trace(nn.Sequential(module))
    model.weight = module.weight
    return model


@ONE_OF_EACH_BACKEND
@pytest.mark.parametrize(
    "record",
    [
        saved_script,
        torch.jit.trace,
        compiled,
        compiled_with_lazy_gradient,
        exported,
        decomposed,
        traced_by_fx,
    ],
)
def test_a_recorded_program_keeps_padding_and_frequencies(backend, record):
    padding = None if record is decomposed else 5  # torch's decomposition drops every `detach`
    ours, theirs = pair(backend, padding_idx=padding, scale_grad_by_freq=True)
    ids = backend.tensor(IDS)
    assert_same_step(record(ours, ids.flip(0)), theirs, ids)


@ONE_OF_EACH_BACKEND
def test_transforms_and_second_derivatives(backend):
    ids, table = backend.tensor(IDS), torch.randn(ROWS, 2, device=backend.device)

    def results(function, table):
        def loss(table, ids):
            return function(ids, table, padding_idx=5).sin().sum()

        by_sample = torch.vmap(torch.func.grad(loss), (None, 0))(table, ids)
        return by_sample, torch.func.jacrev(torch.func.grad(loss))(table, ids)

    expected = results(nn.functional.embedding, table.double())
    for ours, theirs in zip(results(embedding, table), expected, strict=True):
        assert_close(ours, theirs)


@ONE_OF_EACH_BACKEND
def test_a_checkpoint_recomputed_under_a_mode(backend):
    ours, theirs = pair(backend, padding_idx=5, scale_grad_by_freq=True)
    output = checkpoint(ours, backend.tensor(IDS), use_reentrant=False)
    with DispatchWatcher():
        output.sum().backward()
    theirs(torch.tensor(IDS)).sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)


def test_the_meta_device_gives_the_shape():
    module = Embedding(ROWS, WIDTH, padding_idx=0, scale_grad_by_freq=True, device="meta")
    assert module(torch.tensor(IDS, device="meta")).shape == (2, 4, WIDTH)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(ROWS, 8, padding_idx=5), nn.Embedding(4, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.output = nn.Linear(8, ROWS, bias=False)
        self.output.weight = self.tokens.weight

    def forward(self, ids):
        hidden = self.tokens(ids)
        hidden += self.positions(torch.arange(4, device=ids.device))
        return nn.functional.cross_entropy(self.output(self.layer(hidden)).mT, ids.roll(1, 1))


class TableForEachFeature(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, width) for width in (1, 3, 4, 8))
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        rows = [table(ids[:, n : n + 1]) for n, table in enumerate(self.tables)]
        return self.head(torch.cat(rows, dim=2)).square().mean()


@pytest.mark.parametrize("kind", [Transformer, TableForEachFeature])
def test_a_converted_model_trains_to_the_same_losses(backend, kind):
    def losses(model, optimizer):
        for ids in torch.randint(ROWS, (5, 6, 4), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            loss = model(ids.to(next(model.parameters()).device))
            loss.backward()
            optimizer.step()
            yield loss.detach()

    original = kind().double()
    model = dense_emb.convert(
        copy.deepcopy(original).to(backend.device, torch.float32), embeddings=True
    )
    assert {type(m) for m in model.modules() if isinstance(m, nn.Embedding)} == {Embedding}
    ours = list(losses(model, optim.SGD(model.parameters(), lr=0.05)))
    theirs = list(losses(original, torch.optim.SGD(original.parameters(), lr=0.05)))
    assert_close(torch.stack(ours), torch.stack(theirs))


def test_convert_says_what_it_passed_over():
    model = nn.ModuleList([nn.Embedding(2, 2), nn.Embedding(2, 2), nn.Linear(2, 2)])
    with pytest.warns(UserWarning, match=r"passed over 2 Embedding\. .* pass embeddings=True"):
        dense_emb.convert(model)
    assert type(model[0]) is nn.Embedding
    with pytest.warns(UserWarning, match="found no module to convert$"):
        dense_emb.convert(model[2], embeddings=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dense_emb.convert(dense_emb.convert(model, embeddings=True), embeddings=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_an_integer_table_gives_its_rows(backend, dtype):
    table, ids = backend.tensor([[2**62 + 1, 0], [3, 4]]).to(dtype), backend.tensor([[1, 0, 1]])
    module = Embedding.from_pretrained(table, padding_idx=1)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for rows in module(ids), compiled(ids), torch.jit.script(module)(ids), embedding(ids, table):
        assert rows.dtype == dtype and torch.equal(rows, table[ids])


def test_convert_leaves_subclasses_and_integer_tables_alone():
    class Scaled(nn.Embedding):
        pass

    model = nn.ModuleList([Scaled(2, 2), nn.Embedding.from_pretrained(torch.tensor([[1, 2]]))])
    with pytest.warns(UserWarning, match="convert left") as caught:
        dense_emb.convert(model, embeddings=True)
    assert ["subclass" in str(warning.message) for warning in caught] == [True, False]
    assert [type(module) for module in model] == [Scaled, nn.Embedding]
