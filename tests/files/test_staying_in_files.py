"""Whatever would take a table out of its file, or allocate all of it, is right or is refused."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import ranks
import torch
from table_files import assert_same, build, loss_of, optimizer_for, state_of, train, twin_of
from torch import nn
from torch.nn.utils import parametrize

import dense_emb
from dense_emb import TableFiles


@pytest.fixture
def model():
    return build()


@pytest.fixture(autouse=True)
def files(model, tmp_path):
    with TableFiles(model, tmp_path / "live", "x") as opened:
        yield opened


@pytest.fixture(params=["", "swap", "overwrite"])
def conversion(request):
    """torch's ways of giving a module converted or loaded parameters."""
    name = f"set_{request.param}_module_params_on_conversion"
    choose = getattr(torch.__future__, name) if request.param else lambda _: None
    choose(True)
    yield
    choose(False)


def assert_in_files(files, model, optimizer, folder):
    train(model, optimizer)
    files.save(state_of(model, optimizer), copy_to=folder)
    other = build()
    with TableFiles(other, folder, "r+") as copied:
        others = optimizer_for(other, type(optimizer).__name__)
        assert_same(other.bags, model.bags)
        for ours, theirs in zip(model.bags.parameters(), other.bags.parameters(), strict=True):
            torch.testing.assert_close(optimizer.state[ours], others.state[theirs], rtol=0, atol=0)
        assert copied.load().keys() == {"model", "optimizer"}


REFUSED = {
    "to a dtype": (lambda m, _: m.half(), "stays torch.float32"),
    "to a device": (lambda m, _: m.to("meta"), "on the CPU"),
    "share the model": (lambda m, _: m.share_memory(), "shared memory"),
    "share the table": (lambda m, _: m.bags.items_weight.share_memory_(), "shared memory"),
    "share the state": (lambda _, o: o.share_memory(), "shared memory"),
    "send the model": (lambda m, _: ForkingPickler.dumps(m), "shared memory"),
    "copy the model": (lambda m, _: copy.deepcopy(m), "deep copy"),
    "copy its state": (lambda m, _: copy.deepcopy(m.state_dict()), "deep copy"),
    "copy the optimizer": (lambda _, o: copy.deepcopy(o), "deep copy"),
    "copy the sums": (lambda _, o: copy.deepcopy(o.state_dict()), "deep copy"),
    "pickle": (lambda m, _: pickle.dumps(m), "pickle"),
    "to_torch": (lambda m, _: dense_emb.to_torch(m), "share=True"),
    "resize": (lambda m, o: m.bags.resize("items", 400, o), "cannot grow"),
    "reset": (lambda m, _: m.bags.reset_parameters(), "only when the file is made"),
    "load meta": (lambda m, _: m.load_state_dict(build().state_dict(), assign=True), "meta"),
    "load more": (lambda m, _: m.load_state_dict(build("cpu", rows=400).state_dict()), "mismatch"),
    "load hashed": (lambda m, _: m.load_state_dict(build("cpu", hashed=True).state_dict()), "hash"),
    "open twice": (lambda m, _: TableFiles(m, "anywhere", "r"), "already in"),
    "not lazy": (lambda m, _: optimizer_for(m, lazy=False), "lazy=True"),
}


@pytest.mark.parametrize("action", REFUSED)
def test_a_refusal_changes_nothing(files, model, tmp_path, action):
    call, words = REFUSED[action]
    optimizer, twin = optimizer_for(model), twin_of(model)
    with pytest.raises((ValueError, RuntimeError), match=words):
        call(model, optimizer)
    assert_same(model, twin)
    assert_in_files(files, model, optimizer, tmp_path / "copy")


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_are_written_into_the_files(files, model, tmp_path, conversion, assign):
    source = build("cpu")
    sources = optimizer_for(source, "SparseAdam")
    train(source, sources)
    table = model.bags.items_weight
    model.float().to("cpu").load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    optimizer = optimizer_for(model, "SparseAdam")
    optimizer.load_state_dict(copy.deepcopy(sources.state_dict()))
    assert model.bags.items_weight is table
    assert_in_files(files, model, optimizer, tmp_path / "copy")
    train(source, sources)
    assert_same(model, source)
    assert_same(optimizer, sources)


def test_a_state_dict_is_whole_and_may_lack_a_table(model):
    torch.save(model.state_dict(), stream := io.BytesIO())
    stream.seek(0)
    state = torch.load(stream)
    assert state.pop("bags.items_weight").equal(model.bags.items_weight)
    assert model.load_state_dict(state, strict=False) == (["bags.items_weight"], [])


def test_a_table_or_state_that_was_given_other_memory_is_noticed(files, model):
    optimizer, table = optimizer_for(model), model.bags.items_weight
    state, own = optimizer.state[table], table.data
    table.data = own.clone()
    for refused in lambda: train(model, optimizer), lambda: files.save({}):
        with pytest.raises(ValueError, match="would not reach"):
            refused()
    table.data, state["sum"] = own, state["sum"].clone()
    with pytest.raises(ValueError, match="no longer in its file"):
        train(model, optimizer)
    model.bags.items_weight = nn.Parameter(own.clone())
    with pytest.raises(ValueError, match="would not reach"):
        files.save({})


def test_only_our_optimizers_train_a_table(model, tmp_path):
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(RuntimeError, match=r"only an optimizer of dense_emb\.optim"):
        train(model, optimizer)
    assert not optimizer.state

    early = build("cpu")
    optimizer = optimizer_for(early)
    with TableFiles(early, tmp_path / "early", "x"), pytest.raises(RuntimeError, match="after"):
        train(early, optimizer)


def test_a_gradient_never_becomes_dense(model):
    optimizer, table = optimizer_for(model), model.bags.items_weight
    with pytest.raises(RuntimeError, match="given a dense gradient"):
        (loss_of(model) + table.square().sum()).backward()
    optimizer.zero_grad()
    loss_of(model).backward()
    for refused in (
        lambda: nn.utils.clip_grad_value_(table, 1),
        lambda: table.grad.flatten(),
        torch.optim.SGD([table]).step,
    ):
        with pytest.raises(RuntimeError, match="needs the dense gradient"):
            refused()


@pytest.mark.parametrize("sparse", [False, True])
def test_passes_accumulate_as_in_memory(model, sparse):
    twin = twin_of(model)
    for each in model, twin:
        each.bags.sparse, optimizer = sparse, optimizer_for(each)
        for _ in range(2):
            for seed in range(40):  # enough for the terms to outgrow so small a table
                loss_of(each, seed).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_same(model, twin)


def test_compiled_and_exported_models_use_the_files(files, model, tmp_path):
    twin = twin_of(model)
    model.bags.compile(backend="aot_eager", fullgraph=True)
    assert_in_files(files, model, optimizer_for(model), tmp_path / "copy")
    train(twin, optimizer_for(twin))
    assert_same(model, twin)
    batch = tuple(model.bags.pack({"items": [[1, 3]], "a/b": [[4]]})[:2])
    exported = torch.export.export(dense_emb.to_torch(model, share=True).bags, batch)
    torch.testing.assert_close(exported.module()(*batch), twin.bags(*batch))


def test_models_that_cannot_have_files_are_refused(tmp_path):
    tied = nn.Sequential(dense_emb.Embedding(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    computed = dense_emb.Embedding(4, 4)
    parametrize.register_parametrization(computed, "weight", nn.Tanh())
    for words, model in {
        "tied to the layer '1'": tied,
        "computed": computed,
        "convert": nn.Embedding(4, 4),
        "empty": dense_emb.Embedding(0, 4),
        "FBGEMM": dense_emb.compat.DenseTableBatchedEmbeddingBagsCodegen([(4, 4)], use_cpu=True),
        "dynamic": dense_emb.EmbeddingBags({"t": dense_emb.Table(4, 4, dynamic=True)}),
        "no values": dense_emb.quantize(build()),
    }.items():
        with pytest.raises(ValueError, match=words):
            TableFiles(model, tmp_path / "new", "x")
        assert not (tmp_path / "new").exists()


def refuse_distribution(folder):
    from dense_emb.distributed import distribute_tables

    model = build()
    with TableFiles(model, folder / "first", "x"), pytest.raises(ValueError, match="one writer"):
        distribute_tables(model)
    with pytest.raises(ValueError, match="it is distributed"):
        TableFiles(distribute_tables(build("cpu")), folder / "second", "x")


def test_tables_in_files_are_not_distributed(tmp_path):
    ranks.run(1, refuse_distribution, tmp_path)
