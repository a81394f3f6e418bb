"""Changes that are damaged or do not fit are refused, and change nothing."""

import copy

import pytest
import torch
from publishing import COPIERS, bits_of
from torch import nn

import dense_emb
from dense_emb import Changes, Table, apply_changes
from dense_emb._transforms.changes import message

pytestmark = pytest.mark.usefixtures("small_heap")


def make_model(**second):
    tables = {
        "first": Table(20, 4),
        "second": Table(**dict(num_embeddings=20, embedding_dim=4) | second),
    }
    return nn.Sequential(nn.Linear(2, 2), dense_emb.EmbeddingBags(tables))


def edit(model):
    model[1].resize("first", len(model[1].first_weight) + 3)
    for parameter in model.parameters():
        parameter.data[1::6] += 1


def assert_refused(served, taken, version, match):
    before = bits_of(served)
    with pytest.raises(ValueError, match=match):
        apply_changes(served, taken, version)
    assert bits_of(served) == before


@pytest.mark.parametrize("kind", COPIERS)
def test_damage_to_any_tensor(kind):
    model = make_model()
    changes, served = Changes(model), COPIERS[kind](model)
    version = changes.version
    edit(model)
    taken = changes.take()
    assert len(taken) == 8
    for key, tensor in taken.items():
        others = {name: value for name, value in taken.items() if name != key}
        assert_refused(served, others, version, f"damaged: they lack .'{key}'")
        damaged = [tensor[1:], tensor[None], tensor.double(), tensor + 100, tensor.tolist()]
        damaged += [tensor.to("meta"), tensor.to_sparse(), tensor.view(torch.int8)]
        for byte in range(0, tensor.nbytes, 7):
            damaged.append(tensor.clone())
            damaged[-1].view(-1).view(torch.uint8)[byte] ^= 1 << byte % 8
        for value in damaged:
            assert_refused(served, others | {key: value}, version, f"damaged: '{key}'")
    assert_refused(served, taken | {"more": torch.ones(1)}, version, "did not give .'more'")
    assert_refused(served, model.state_dict(), version, "they lack .'header'")
    apply_changes(served, taken, version)
    assert bits_of(served) == bits_of(COPIERS[kind](model))


def test_skipped_repeated_and_foreign_changes(monkeypatch):
    model, other = make_model(), make_model()
    changes, others, served = Changes(model), Changes(other), dense_emb.quantize(model)
    version = changes.version
    first, second, foreign = [
        edit(m) or c.take() for m, c in [(model, changes)] * 2 + [(other, others)]
    ]
    assert_refused(served, second, version, "skipped")
    assert_refused(served, foreign, version, "another model's")
    version = apply_changes(served, first, version)
    assert_refused(served, first, version, "has them already")
    assert_refused(served, second, str(version), "version holds")
    with monkeypatch.context() as patch:
        patch.setattr(message, "_FORMAT", 2)
        assert_refused(served, second, version, "have format 1, but this dense_emb reads format 2")
    with pytest.raises(TypeError, match="must be a dict from take"):
        apply_changes(served, changes, version)
    assert apply_changes(served, second, torch.tensor(version)) == changes.version


def test_a_copy_of_another_form():
    model = make_model()
    changes, tied, longer = Changes(model), make_model(), make_model().append(nn.PReLU())
    tied[1].second_weight = tied[1].first_weight
    version = changes.version
    edit(model)
    taken = changes.take()
    for served, match in [
        (model[1], r"it lacks \['0.bias'"),
        (longer, r"the model lacks \['2.weight'\]"),
        (make_model().half(), "0.bias is torch.float16"),
        (make_model(num_embeddings=21), r"\[21, 4\], but the model's torch.float32 \[20, 4\]"),
        (dense_emb.quantize(make_model(embedding_dim=3), 4), r"second_weight is .* \[20, 3\]"),
        (make_model(hashed=True), "has hashed=True, but the model's hashed=False"),
        (make_model(padding_idx=0), "has padding_idx=0"),
        (tied, "1.second_weight is tied to 1.first_weight"),
    ]:
        assert_refused(served, taken, version, f"do not fit the copy: .*{match}")

    served, version = dense_emb.quantize(model), changes.version
    model[1].second_weight = nn.Parameter(torch.ones(20, 6))
    assert_refused(served, changes.take(), version, "cannot take the new shape")


@pytest.mark.parametrize(("value", "match"), [(torch.nan, "holds NaN"), (-1e6, "runs from")])
def test_a_row_that_cannot_be_quantized(value, match):
    model = make_model()
    changes, served = Changes(model), dense_emb.quantize(model, 4)
    version = changes.version
    edit(model)
    model[1].second_weight.data[13, 2] = value
    assert_refused(served, changes.take(), version, f"row 13 of table '1.second_weight' {match}")


def test_a_table_that_other_processes_read_cannot_grow():
    model = make_model()
    changes, served = Changes(model), dense_emb.quantize(model).share_memory()
    version = changes.version
    edit(model)
    assert_refused(served, changes.take(), version, "shared memory")


def test_changes_never_undo_the_training_of_a_shared_parameter():
    model = make_model()
    changes, served = Changes(model), dense_emb.quantize(model, share=True)
    version = changes.version
    edit(model)
    version = apply_changes(served, changes.take(), version)
    assert bits_of(served) == bits_of(dense_emb.quantize(model))
    edit(model)
    taken = changes.take()
    edit(model)
    assert_refused(served, taken, version, "shares 0.weight .* without share=True")


def test_what_no_copy_could_follow():
    model = make_model()
    changes, served = Changes(model), copy.deepcopy(model)
    version, bias, second = changes.version, model[0].bias, model[1].second_weight
    model[1].first_weight.data[3] = 1
    for module, name, wrong, right, match in [
        (model[0], "bias", None, bias, "0.bias was torch.float32, and is now absent"),
        (model[0], "bias", nn.Parameter(bias.half()), bias, "is now torch.float16"),
        (model[1], "second_weight", model[1].first_weight, second, "tied to 1.first_weight"),
    ]:
        setattr(module, name, wrong)
        with pytest.raises(ValueError, match=f"{match}.*Make a new Changes"):
            changes.take()
        setattr(module, name, right)
    apply_changes(served, changes.take(), version)
    assert bits_of(served) == bits_of(model)


def test_models_whose_changes_cannot_be_found():
    with_sparse = make_model()
    with_sparse.register_buffer("graph", torch.eye(3).to_sparse())
    for model, match in [
        (make_model().to("meta"), "0.weight has no values yet"),
        (nn.LazyLinear(3), "weight has no values yet"),
        (with_sparse, "graph is not a plain dense tensor"),
    ]:
        with pytest.raises(ValueError, match=match):
            Changes(model)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        Changes(with_sparse.state_dict())


@pytest.mark.parametrize("kind", COPIERS)
def test_a_copy_that_is_not_of_its_version(kind):
    model = make_model()
    changes, stale = Changes(model), COPIERS[kind](model)
    model[0].weight.data += 1
    changes.take()
    version = changes.version
    model[0].weight.data += 1
    between_takes = COPIERS[kind](model)
    model[0].weight.data += 1
    ahead, taken = COPIERS[kind](model), changes.take()
    for served in stale, between_takes, COPIERS[kind](make_model()):
        assert_refused(served, taken, version, r"0.weight is not that of .* right after a take")
    apply_changes(ahead, taken, version)
    assert bits_of(ahead) == bits_of(COPIERS[kind](model))

    model[0].weight.data += 1
    assert_refused(model, taken, version, "0.weight is not that of")  # it would undo the step


def test_what_a_copys_forward_writes_is_no_reason_to_refuse():
    model = nn.Sequential(dense_emb.Embedding(6, 4, max_norm=0.5), nn.BatchNorm1d(4))
    changes, served = Changes(model), copy.deepcopy(model)
    version = changes.version
    served(torch.arange(6))
    model[0].weight.data += 1
    model(torch.arange(6).repeat(2))
    apply_changes(served, changes.take(), version)
    assert served[0].weight.equal(model[0].weight)
    assert served[1].running_mean.equal(model[1].running_mean)
