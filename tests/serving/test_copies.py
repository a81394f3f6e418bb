"""What `quantize` and `to_torch` return is independent of the model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import dense_emb
from dense_emb import EmbeddingBags, Table, quantize, to_torch


def make_model(rows=5):
    bags = EmbeddingBags({"a": Table(rows, 4)})
    layers = {"bag": dense_emb.EmbeddingBag(rows, 4), "rows": dense_emb.Embedding(rows, 4)}
    return nn.ModuleDict({"tower": bags.select(["a"]), "bags": bags, **layers})


def assert_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("make_copy", [quantize, to_torch])
def test_neither_changes_the_other(make_copy):
    model = make_model()
    model["head"], model["norm"] = nn.Linear(4, 5), nn.BatchNorm1d(4)
    model.head.weight = model.rows.weight
    prune.l1_unstructured(model.head, "bias", 1)
    best, original = make_copy(model), copy.deepcopy(model.state_dict())
    assert best.head.bias.data_ptr() != model.head.bias.data_ptr()
    best.half().to_empty(device="cpu")
    assert_state(model, original)
    assert best.tower.a_weight is best.bags.a_weight

    best = make_copy(model)
    kept = copy.deepcopy(best.state_dict())
    for tensor in model.state_dict().values():
        tensor.add_(1)
    model.bags.resize("a", 9)
    assert_state(best, kept)


@pytest.mark.parametrize("make_copy", [quantize, to_torch])
def test_share_must_be_a_flag(make_copy):
    with pytest.raises(TypeError, match="share is 'no'"):
        make_copy(make_model(), share="no")


def test_quantize_makes_no_float_copy_of_a_table():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            is_new = isinstance(result, torch.Tensor) and not operator.is_view
            if is_new and result.is_floating_point():
                sizes.append(result.numel())
            return result

    model, sizes = make_model(rows=300_000), []
    with Copies():
        quantize(model)
    assert 0 < max(sizes) < model.bag.weight.numel()
