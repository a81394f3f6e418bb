"""Copies follow the ids that dynamic tables admit and evict."""

import copy
import random

import pytest
import torch
from publishing import COPIERS, Copies, bits_of
from torch import nn

import dense_emb
from dense_emb import Changes, Table, apply_changes, optim
from dense_emb._transforms.changes import message

pytestmark = pytest.mark.usefixtures("small_heap")

IDS = [0, -1, 2**63 - 1, *range(2**40, 2**40 + 150)]


def make_model(device=None):
    tables = {
        "growing": Table(2, 4, dynamic=True, min_count=2),
        "evicting": Table(8, 3, dynamic=True, max_embeddings=48),
        "hashed": Table(9, 2, hashed=True),
    }
    bags = dense_emb.EmbeddingBags(tables, device=device)
    return nn.ModuleList([bags, bags.select(["evicting"])])


def batch_of(bags, ids):
    return bags.pack(dict.fromkeys(bags.weights, ids)).to(next(bags.parameters()).device)


def train(model, optimizer, ids):
    batch = batch_of(model[0], ids)
    model[0].admit(batch, optimizer)
    model[0](*batch).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def output(model):
    return torch.cat([bags(*batch_of(bags, IDS)) for bags in model], 1)


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
def test_a_random_stream(backend):
    def made_for_inference(model):
        with torch.inference_mode():
            return dense_emb.quantize(model)

    rng, model = random.Random(0), make_model(backend.device)
    optimizer, keys = optim.RowwiseAdagrad(model.parameters(), lr=0.1), set()
    copies = Copies(model, COPIERS | {"8 bits": made_for_inference})
    for _ in range(10):
        for _ in range(rng.choice([1, 1, 2, 6])):
            train(model, optimizer, rng.choices(IDS, k=rng.randint(1, 12)))
        keys |= copies.publish(output).keys()
    assert {"0.growing_vocabulary:ids", "0.evicting_vocabulary:freed"} <= keys
    assert len(model[0].growing_weight) > 16


def test_rows_that_no_id_has_are_not_shipped():
    bags = dense_emb.EmbeddingBags({"user": Table(64, 4, dynamic=True)})
    bags.admit(batch_of(bags, IDS[:64]))
    copies = Copies(bags)
    bags.admit(batch_of(bags, IDS[:64]))  # only when they were last seen
    assert copies.publish().keys() == {"header"}
    bags.admit(batch_of(bags, IDS[60:66]))
    taken = copies.publish()
    assert len(bags.user_weight) == 128
    assert taken["user_weight:rows"].tolist() == taken["user_vocabulary:rows"].tolist() == [64, 65]


def test_either_side_restarts_and_the_model_rolls_back():
    model = make_model()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    train(model, optimizer, IDS[:5] * 2)
    copies, checkpoint = Copies(model), copy.deepcopy(model.state_dict())
    version, restarted = copies.version, make_model()
    assert Changes(restarted).version != version
    restarted.load_state_dict(checkpoint)
    assert Changes(restarted).version == version

    with torch.device("meta"):
        server = dense_emb.quantize(make_model())
    server.load_state_dict(copy.deepcopy(copies.served["8 bits"].state_dict()), assign=True)
    copies.served["8 bits"] = server
    train(model, optimizer, IDS[3:40] * 2)
    copies.publish(output)
    model.load_state_dict(checkpoint)
    copies.publish(output)
    assert copies.version == version


def test_ids_and_seeds_are_part_of_a_model():
    bags = dense_emb.EmbeddingBags({"user": Table(4, 2, dynamic=True, init_std=0)})
    twin, other = copy.deepcopy(bags), copy.deepcopy(bags)
    other.reset_parameters()
    changes, twins = Changes(bags), Changes(twin)
    version = changes.version
    assert twins.version == version != Changes(other).version
    bags.admit(batch_of(bags, [7]))
    twin.admit(batch_of(bags, [0]))
    taken = changes.take()
    assert "user_vocabulary:ids" in twins.take()
    assert len({version, changes.version, twins.version}) == 3
    with pytest.raises(ValueError, match="user_vocabulary has seed="):
        apply_changes(other, taken, version)


def test_ids_that_do_not_fit_the_copy_change_nothing():
    bags = dense_emb.EmbeddingBags({"user": Table(4, 2, dynamic=True)})
    changes, served = Changes(bags), dense_emb.quantize(bags)
    version, before = changes.version, bits_of(served)
    bags.admit(batch_of(bags, IDS[:6]))
    taken = message.decode(changes.take())
    taken.tensors["user_vocabulary:ids"][:] = 5
    with pytest.raises(ValueError, match="an id two rows"):
        apply_changes(served, message.encode(taken), version)
    assert bits_of(served) == before


def test_a_model_that_is_reset_or_loads_another_run():
    model, other = make_model(), make_model()
    train(other, optim.SGD(other.parameters(), lr=0.1), IDS[:20] * 2)
    with torch.inference_mode():
        for_inference = dense_emb.quantize(model)
    copies = Copies(model)
    copies.served["8 bits"] = for_inference
    for edit in (
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model[0].reset_parameters(),
        lambda: train(model, optim.SGD(model.parameters(), lr=0.1), IDS[5:30] * 2),
        lambda: model.load_state_dict(make_model().state_dict()),
    ):
        edit()
        copies.publish(output)
        for served in copies.served.values():
            assert served[0].growing_vocabulary.seed == model[0].growing_vocabulary.seed
    make_model().load_state_dict(copies.served["float"].state_dict())  # which checks it


def test_a_copy_made_between_takes_would_keep_an_evicted_id():
    bags = dense_emb.EmbeddingBags({"user": Table(4, 2, dynamic=True, max_embeddings=4)})
    changes = Changes(bags)
    bags.admit(batch_of(bags, IDS[:4]))
    served, version = dense_emb.quantize(bags), changes.version
    before = bits_of(served)
    bags.admit(batch_of(bags, IDS[4:8]))
    with pytest.raises(ValueError, match="user_vocabulary is not that of version"):
        apply_changes(served, changes.take(), version)
    assert bits_of(served) == before


def test_a_float_copy_has_a_backward_once_it_has_ids():
    bags = dense_emb.EmbeddingBags({"user": Table(4, 2, dynamic=True)})
    copies = Copies(bags)
    bags.admit(batch := batch_of(bags, [7]))
    copies.publish()
    copies.served["float"](*batch).sum().backward()
    assert copies.served["float"].user_weight.grad.to_dense().sum() == 2


def test_an_exported_program_is_told_the_way_out():
    bags = dense_emb.EmbeddingBags({"user": Table(4, 2, dynamic=True)})
    changes, program = Changes(bags), torch.export.export(bags, batch_of(bags, [7, 8])[:2])
    with pytest.raises(ValueError, match="to the module that it was exported from"):
        apply_changes(program.module(), changes.take(), changes.version)


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
def test_the_id_zero_is_told_from_a_free_row(backend):
    table = Table(3, 2, dynamic=True, init_std=0)  # so only the ids differ
    bags = dense_emb.EmbeddingBags({"user": table}, device=backend.device)
    states = [copy.deepcopy(bags.state_dict())]
    for ids in [[0]], [[5], [0]], [[5], [6]], [IDS[1:10], [0]], [IDS[1:20], [0]], [[0], IDS[1:20]]:
        bags.load_state_dict(states[0])
        for group in ids:
            bags.admit(batch_of(bags, group))
        states.append(copy.deepcopy(bags.state_dict()))
    copies = Copies(bags, {"float": copy.deepcopy})
    for state in states + random.Random(0).choices(states, k=20):
        bags.load_state_dict(state)
        copies.publish()
