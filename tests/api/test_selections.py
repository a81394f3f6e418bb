"""A selection follows its source's tables, or raises."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from dense_emb import EmbeddingBags, Table, quantize, to_torch


def make_bags():
    return EmbeddingBags({"a": Table(4, 2), "b": Table(50_000, 2)}, {"x": "a", "y": "a", "z": "b"})


def read(tower):
    return tower(*tower.pack({name: [1] for name in tower.pack.features}))


def assign(module):
    state = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    module.load_state_dict(state, assign=True)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    "replace", [assign, lambda module: module.to("meta").to_empty(device="cpu")]
)
@pytest.mark.parametrize(
    "change", [lambda model: model, pickled, copy.deepcopy, quantize, to_torch]
)
def test_whichever_is_replaced_all_follow(replace, change):
    bags = make_bags()
    model = change(nn.ModuleList([bags.select(["x", "z"]).select(["x"]), bags, bags.select(["y"])]))
    outside, first = model[1].select(["y"]), bags.a_weight
    for module in model, *model:
        old = model[1].a_weight
        replace(module)
        assert model[1].a_weight is not old
        assert all(tower.a_weight is model[1].a_weight for tower in (*model, outside))
    assert model[1] is bags or bags.a_weight is first


def test_a_model_built_on_the_meta_device():
    with torch.device("meta"):
        bags = make_bags()
        tower = bags.select(["x"])
    state = make_bags().state_dict()
    bags.load_state_dict(state, assign=True)
    assert read(tower).equal(state["a_weight"][1:2])


def test_a_selection_holds_nothing_else_of_its_source():
    bags = make_bags()
    tower, source = bags.select(["x"]), weakref.ref(bags)
    assert len(pickle.dumps(tower)) < bags.b_weight.nbytes / 10
    alone = pickled(tower)
    bags.a_weight = nn.Parameter(torch.ones(4, 2))
    assert read(tower).tolist() == [[1, 1]] != read(alone).tolist()
    del bags
    assert source() is None


def test_a_selection_raises_while_its_source_computes_the_table():
    bags = make_bags()
    tower, other = bags.select(["x"]), bags.select(["z"])
    prune.l1_unstructured(bags, "a_weight", 1.0)
    for use in read, quantize, lambda tower: tower.weights["a"], lambda tower: tower.select(["x"]):
        with pytest.raises(RuntimeError, match=r"a_weight.*pruning"):
            use(tower)
    prune.remove(bags, "a_weight")
    assert read(tower).tolist() == [[0, 0]]
    parametrizations.weight_norm(bags, "b_weight")
    with pytest.raises(RuntimeError, match="b_weight"):
        read(other)


def test_a_selection_compiles_and_takes_stand_ins():
    bags = make_bags()
    tower, weight = bags.select(["x"]), bags.a_weight
    batch = tuple(tower.pack({"x": [1]})[:2])
    assert torch.func.functional_call(tower, {"a_weight": torch.ones(4, 2)}, batch).sum() == 2
    assert torch.export.export(tower, batch).module()(*batch).equal(weight[1:2])
    assert tower.a_weight is bags.a_weight is weight
    compiled = torch.compile(tower, fullgraph=True, backend="eager")
    compiled(*batch)
    bags.a_weight = nn.Parameter(torch.ones(4, 2))
    assert compiled(*batch).sum() == 2
