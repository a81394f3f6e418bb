"""What commit 56567af stored opens whole, and gives the results that it gave then."""

import importlib

import format_2
import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from format_2 import FOLDER, MODULES, OPTIMIZERS, call_collection, call_flat, take_step
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dense_emb
from dense_emb import compat, optim
from dense_emb._core import stored_names


def load(file):
    if file.startswith("torchrec"):
        pytest.importorskip("torchrec")
    return torch.load(FOLDER / file, weights_only=not file.endswith((".pickle.pt", ".fx.pt")))


def assert_as_stored(name, results):
    """Processors differ in the last bit of a float32 sum. A 16-bit result has no such slack."""
    for result, stored in zip(results, load("expected.pt")[name], strict=True):
        exact = {"rtol": 0, "atol": 0} if stored.itemsize == 2 else {}
        torch.testing.assert_close(result.detach(), stored, **exact)


def assert_module_as_stored(name, module):
    assert_as_stored(name, format_2.output_and_gradients(name, module))


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module(name):
    module = load(f"{name}.pickle.pt")
    fresh = MODULES[name][0]()
    assert type(module) is type(fresh)
    assert repr(module) == repr(fresh)
    assert_module_as_stored(name, module)
    fresh.load_state_dict(module.state_dict())
    assert_module_as_stored(name, fresh)


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict(name):
    state = load(f"{name}.state.pt")
    module = MODULES[name][0]()
    module.load_state_dict(state)
    assert list(module.state_dict()) == list(state)
    assert_module_as_stored(name, module)


@pytest.mark.parametrize("name", format_2.EXPORTED)
def test_an_exported_program(name):
    assert_module_as_stored(name, torch.export.load(FOLDER / f"{name}.exported.pt2").module())


@pytest.mark.parametrize("name", format_2.SCRIPTED)
@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_scripted_program(name):
    assert_module_as_stored(name, torch.jit.load(FOLDER / f"{name}.scripted.pt"))


@pytest.mark.parametrize("name", format_2.FX_TRACED)
def test_a_pickled_fx_graph(name):
    assert_module_as_stored(name, load(f"{name}.fx.pt"))


def test_pack_a_batch_and_a_table():
    pack, batch, table = torch.load(FOLDER / "pack.pt", weights_only=False)
    again = pack(format_2.RAW_IDS, {"y": [[0.5, 2.0], [3.0]]}, variable_batch=True)
    assert type(batch) is dense_emb.Batch
    torch.testing.assert_close(tuple(again), tuple(batch), rtol=0, atol=0)
    assert table == dense_emb.Table(5, 2, "mean", -1, hashed=True, init_std=0.5)


def test_pickled_functions_and_enums():
    enums = [compat.PoolingMode.MEAN, compat.SparseType.BF16]
    functions = [dense_emb.embedding_bags, dense_emb.embedding_bag, dense_emb.embedding]
    expected = [*enums, *functions, dense_emb.convert, dense_emb.quantize]
    assert torch.load(FOLDER / "names.pt", weights_only=False) == expected


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pickled_optimizer_takes_the_same_next_step(name):
    module, optimizer = load(f"{name}.pickle.pt")
    assert type(optimizer) is OPTIMIZERS[name][0]
    take_step(module, optimizer)
    assert_as_stored(name, module.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loaded_optimizer_takes_the_same_next_step(name):
    kind, module_name = OPTIMIZERS[name]
    module = MODULES[module_name][0]()
    optimizer = kind(module.parameters())
    for part, state in zip((module, optimizer), load(f"{name}.state.pt"), strict=True):
        part.load_state_dict(state)
    take_step(module, optimizer)
    assert_as_stored(name, module.parameters())


def resume_bags(bags, optimizer):
    model, state = get_state_dict(bags, optimizer)
    loaded = {"model": model, "optimizer": state}
    dcp.load(loaded, checkpoint_id=FOLDER / "sharded-bags")
    set_state_dict(
        bags, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    output = call_flat(bags)
    take_step(bags, optimizer)
    return output


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_resumes_in_one_process():
    bags = format_2.make_bags()
    output = resume_bags(bags, optim.RowwiseAdagrad(bags.parameters()))
    assert_as_stored("sharded-bags", [output, *bags.parameters()])


def resume_sharded_bags():
    bags, optimizer = format_2.make_sharded_bags(2)
    output = resume_bags(bags, optimizer)
    tables = [table.full_tensor() for table in bags.parameters()]
    assert_as_stored("sharded-bags", [output, *tables])
    pickled = load(f"sharded-bags.rank-{torch.distributed.get_rank()}.pickle.pt")
    assert_as_stored("sharded-bags", [call_flat(pickled), *tables])


def test_a_distributed_checkpoint_and_a_sharded_pickle_open_on_two_ranks():
    pytest.importorskip("numpy")
    ranks.run(2, resume_sharded_bags)


def resume_sharded_collections():
    from dense_emb.torchrec import load_optimizer_state

    for name, in_backward in ("torchrec-sharded", False), ("torchrec-in-backward", True):
        model, optimizer = format_2.make_sharded_collection(in_backward)
        loaded = {"model": model.state_dict()}
        if in_backward:
            loaded["optimizer"] = optimizer.state_dict()
        dcp.load(loaded, checkpoint_id=FOLDER / name)
        model.load_state_dict(loaded["model"])
        if in_backward:
            optimizer.load_state_dict(loaded["optimizer"])
        else:
            load_optimizer_state(model, optimizer, FOLDER / name)
        take_step(model, optimizer, call_collection)
        assert_as_stored(name, [call_collection(model)])


def test_torchrecs_checkpoints_resume():
    pytest.importorskip("torchrec")
    ranks.run(2, resume_sharded_collections)


def test_a_stored_batch_opens_under_weights_only():
    with torch.serialization.safe_globals([dense_emb.Batch, dense_emb.Table]):
        _, batch, table = torch.load(FOLDER / "pack.pt")
    assert (type(batch), type(table)) == (dense_emb.Batch, dense_emb.Table)


@pytest.mark.parametrize("stored", stored_names.MOVED)
def test_each_stored_name_leads_to_its_class_or_function(stored):
    module, _, name = f"dense_emb.{stored}".rpartition(".")
    assert getattr(importlib.import_module(module), name).__name__ == name
