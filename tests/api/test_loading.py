"""A state dict whose rows would mean something else is refused, and changes nothing."""

import copy
import io

import format_2
import pytest
import torch
from torch import nn

import dense_emb
from dense_emb import EmbeddingBags, Table, quantize, to_torch


def bags_with(table):
    return nn.Sequential(EmbeddingBags({"first": Table(3, 8), "a": table}))


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_refused(module, state, error, text):
    before = copy.deepcopy(module.state_dict())
    for options in {}, {"assign": True}, {"strict": False}:
        with pytest.raises(error, match=text):
            module.load_state_dict(state, **options)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def make_collection(width):
    torchrec = pytest.importorskip("torchrec")
    tables = [torchrec.EmbeddingBagConfig(5, width, name, feature_names=[name]) for name in "ab"]
    return dense_emb.convert(torchrec.EmbeddingBagCollection(tables))


MAKERS = {
    "bags": lambda width: EmbeddingBags({"a": Table(5, width)}),
    "selection": lambda width: bags_with(Table(5, width))[0].select(["a"]),
    "bag": lambda width: dense_emb.convert(nn.EmbeddingBag(5, width)),
    "embedding": lambda width: dense_emb.Embedding(5, width),
    "torchrec": make_collection,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_rows_of_another_format_and_the_same_shape(make):
    four_bits = through_a_file(quantize(make(8), 4))
    assert_refused(make(8), four_bits, TypeError, r"uint8.*dense_emb\.quantize")
    assert_refused(make(8), dict(four_bits), TypeError, "uint8")
    assert_refused(quantize(make(8), 4), make(8).state_dict(), TypeError, "must be torch.uint8")
    assert_refused(quantize(make(7), 4), four_bits, RuntimeError, "dim=8, but .*dim=7")
    eight_bits = through_a_file(quantize(make(4), 8))
    assert_refused(quantize(make(16), 4), eight_bits, RuntimeError, "bits=8.*bits=4")


def test_bytes_are_no_flat_table():
    module = format_2.make_fbgemm()
    state = module.state_dict()
    assert_refused(module, state | {"weights": state["weights"].byte()}, TypeError, "uint8")


@pytest.mark.parametrize("change", [lambda model: model, quantize, to_torch])
@pytest.mark.parametrize(
    ("saved", "built", "text"),
    [
        (Table(5, 2, hashed=True), Table(5, 2), "hashed=True, but .*hashed=False"),
        (Table(5, 2), Table(5, 2, hashed=True), "hashed=False, but .*hashed=True"),
        (Table(5, 2, "sum", 0, hashed=True), Table(5, 2, hashed=True), "idx=0, but .*idx=None"),
        (Table(5, 2, "sum", 0), Table(5, 2, "sum", -1), "idx=0, but .*idx=4"),
    ],
)
def test_other_options(change, saved, built, text):
    state, module = through_a_file(change(bags_with(saved))), change(bags_with(built))
    assert_refused(module, state, RuntimeError, f"0.a_weight: it was saved with .*{text}")
    module.load_state_dict(dict(state))
    assert module[0].a_weight.equal(state["0.a_weight"])


def test_a_grown_table():
    first = Table(4, 2, padding_idx=-1)
    grown = bags_with(first)
    grown[0].resize("a", 9)
    state = through_a_file(grown)
    for given in state, dict(state):
        assert_refused(bags_with(first), given, RuntimeError, r"9 rows.* 4\..*resize\('a', 9\)")
    assert_refused(bags_with(Table(9, 2, padding_idx=-1)), state, RuntimeError, "idx=3, .*idx=8")

    resized_by_a_hook = bags_with(first)
    resized_by_a_hook[0].register_load_state_dict_pre_hook(lambda bags, *_: bags.resize("a", 9))
    for module in resized_by_a_hook, bags_with(Table(9, 2, padding_idx=3)):
        module.load_state_dict(state)
        assert module[0].a_weight.equal(grown[0].a_weight)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_scripted_flat_table_raises_after_loading_another_layout():
    module = format_2.make_fbgemm()
    scripted = torch.jit.script(module)
    state, expected = copy.deepcopy(scripted.state_dict()), format_2.call_flat(module)
    for _ in range(4):  # the interpreter optimizes after a few calls
        format_2.call_flat(scripted)
    scripted.load_state_dict(state | type(module)([(9, 3), (7, 4)], use_cpu=True).state_dict())
    with pytest.raises(torch.jit.Error, match="other embedding_specs"):
        format_2.call_flat(scripted)
    scripted.load_state_dict(state)
    assert format_2.call_flat(scripted).equal(expected)
