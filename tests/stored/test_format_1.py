"""What commit 3b9a268 stored opens whole. Never write its files again."""

from pathlib import Path

import pytest
import torch
from lookups import assert_equal

import dense_emb
from dense_emb import compat

FOLDER = Path(__file__).parents[1] / "data" / "format-1"
TABLE = torch.tensor([[1.0], [10], [100]])
IDS, OFFSETS = torch.tensor([0, 1, 1, 2]), torch.tensor([0, 2, 4])


def make_bags():
    tables = {"t": dense_emb.Table(3, 1, "mean", padding_idx=0)}
    return dense_emb.EmbeddingBags(tables, {"x": "t", "y": "t"}, output_dtype=torch.float16)


def make_fbgemm():
    return compat.DenseTableBatchedEmbeddingBagsCodegen([(3, 1)], [0, 0], use_cpu=True)


def make_collection():
    torchrec = pytest.importorskip("torchrec")
    from dense_emb.torchrec import EmbeddingBagCollection

    config = torchrec.EmbeddingBagConfig(3, 1, name="t", feature_names=["x", "y"])
    return EmbeddingBagCollection([config])


def call_collection(collection):
    import torchrec

    return collection(torchrec.KeyedJaggedTensor(["x", "y"], IDS, offsets=OFFSETS)).values()


# How to make each module and call it, then its output and its table's gradient.
MODULES = {
    "EmbeddingBags": (make_bags, lambda m: m(IDS, OFFSETS), [[10, 55]], [0, 1.5, 0.5]),
    "EmbeddingBag": (
        lambda: dense_emb.EmbeddingBag(3, 1, mode="sum"),
        lambda m: m(IDS, OFFSETS[:-1]),
        [[11], [110]],
        [1, 2, 1],
    ),
    "fbgemm": (make_fbgemm, lambda m: m(IDS, OFFSETS), [[11, 110]], [1, 2, 1]),
    "torchrec": (make_collection, call_collection, [[11, 110]], [1, 2, 1]),
}
SCRIPTED = ["EmbeddingBag", "fbgemm"]


def filled(name):
    module = MODULES[name][0]()
    (table,) = module.parameters()
    table.detach().copy_(TABLE.view_as(table))
    return module


def assert_trains(name, module):
    _, call, expected_output, expected_gradient = MODULES[name]
    output = call(module)
    assert_equal(output, expected_output)
    (gradient,) = torch.autograd.grad(output.sum(), list(module.parameters()))
    assert_equal(gradient.flatten(), expected_gradient)


def test_a_pickle_opens_and_computes_the_same():
    bags, bag, batch = torch.load(FOLDER / "modules.pt", weights_only=False)
    output = bags(*batch)
    assert output.dtype == torch.float16
    assert_equal(output, [[10, 55]])
    assert_equal(bags.split(bags(*bags.pack({"x": [[2]], "y": [[]]})))["x"], [[100]])
    assert_equal(bag(torch.tensor([[0, 2]])), [[101]])
    bags.reset_parameters()
    assert_equal(bags.weights["t"][0], [0])


def test_a_pickle_has_what_later_releases_added():
    bags = torch.load(FOLDER / "pickle-EmbeddingBags.pt", weights_only=False)
    tower = bags.select(["y"])
    bags.resize("t", 4)
    assert tower.t_weight[3] != 0
    assert_equal(tower(*tower.pack({"y": [2, 3]})), bags.t_weight[2:].half())
    assert "hashed=False, init_std=1.0" in repr(bags)


@pytest.mark.parametrize("name", MODULES)
def test_each_pickled_module_trains(name):
    kind = type(MODULES[name][0]())
    module = torch.load(FOLDER / f"pickle-{name}.pt", weights_only=False)
    assert type(module) is kind
    assert_trains(name, module)


@pytest.mark.parametrize("name", MODULES)
def test_each_state_dict_loads_strictly(name):
    module = MODULES[name][0]()
    module.load_state_dict(torch.load(FOLDER / f"state-{name}.pt"))
    assert_trains(name, module)


def test_pack_and_a_variable_batch():
    pack, batch = torch.load(FOLDER / "pack.pt", weights_only=False)
    bags = filled("EmbeddingBags")
    assert type(batch) is dense_emb.Batch
    assert_equal(bags(*batch), [10, 100, 200])
    assert_equal(bags(*pack({"x": [[2]], "y": [[1]]})), [[100, 10]])


def test_an_exported_program_trains():
    assert_trains("EmbeddingBags", torch.export.load(FOLDER / "exported.pt2").module())


@pytest.mark.parametrize("name", SCRIPTED)
@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_scripted_drop_in_trains(name):
    assert_trains(name, torch.jit.load(FOLDER / f"scripted-{name}.pt"))
