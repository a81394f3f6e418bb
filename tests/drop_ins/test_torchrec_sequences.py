"""What `convert` makes of TorchRec's `EmbeddingCollection`, beside TorchRec's own."""

import copy
import pickle

import pytest
import torch

torchrec = pytest.importorskip("torchrec", reason="needs TorchRec")

from faults import error_from  # noqa: E402
from quantized import decode  # noqa: E402
from serving import ANY  # noqa: E402
from torch import nn  # noqa: E402
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor  # noqa: E402
from training import assert_close, is_lazy  # noqa: E402

import dense_emb  # noqa: E402

KEYS = ["shared", "unread", "item", "tag"]
LENGTHS = [2, 0, 1, 1, 0, 3, 2, 1]


def make(device="cpu", data_type=DataType.FP32, **options):
    """TorchRec's module, and a converted copy."""
    tables = [
        EmbeddingConfig(9, 4, "films", feature_names=["item", "shared"]),
        EmbeddingConfig(7, 4, "tags", feature_names=["shared", "tag"], data_type=data_type),
    ]
    theirs = EmbeddingCollection(tables, **options).to(device)
    return theirs, dense_emb.convert(copy.deepcopy(theirs), embeddings=True)


def features(lengths=LENGTHS, keys=KEYS, **options):
    ids = torch.randint(7, (sum(lengths),))
    return KeyedJaggedTensor(keys, ids, lengths=torch.tensor(lengths), **options)


def parts(output):
    return [(key, (j.values(), j.lengths(), j.weights_or_none())) for key, j in output.items()]


def assert_same(ours, theirs, **tolerance):
    assert list(ours) == list(theirs) == ["item", "shared@films", "shared@tags", "tag"]
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(dict(parts(ours)), dict(parts(theirs)), **tolerance)


def loss_of(output):
    return sum(jagged.values().mul_(2).sin().sum() for jagged in output.values())


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
@pytest.mark.parametrize("options", [{}, {"data_type": DataType.FP16, "need_indices": True}])
def test_outputs_keys_and_state_are_torchrecs(backend, options):
    theirs, ours = make(backend.device, **options)
    assert type(ours) is not EmbeddingCollection
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    variable = features(stride_per_key_per_rank=[[1], [3], [0], [4]])
    for batch in features(), features([0] * 4), variable:
        batch = batch.to(backend.device)
        assert_same(ours(batch), theirs(batch))


def test_keys_in_the_tables_order_and_a_table_with_its_own_name():
    theirs = EmbeddingCollection([EmbeddingConfig(7, 2, name) for name in "ab"], need_indices=True)
    ours, batch = dense_emb.convert(copy.deepcopy(theirs), embeddings=True), features(keys=[*"ab"])
    torch.testing.assert_close(dict(parts(ours(batch))), dict(parts(theirs(batch))))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_lazy(compiled):
    torch.compiler.reset()
    theirs, ours = make()
    optimizers = torch.optim.SGD(theirs.parameters(), 1), dense_emb.optim.SGD(ours.parameters(), 1)
    batch = features().sync()

    def our_loss(batch):
        return loss_of(ours(batch))

    loss_of(theirs(batch)).backward()
    torch.compile(our_loss, fullgraph=True, backend="aot_eager", disable=not compiled)(
        batch
    ).backward()
    assert all(is_lazy(table.grad) for table in ours.parameters())
    for optimizer in optimizers:
        optimizer.step()
    for table, right in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(table, right)


@pytest.mark.backends("cpu-baseline")
def test_bad_input_is_named(backend):
    _, ours = make()
    batch = features()
    batch.values()[0] = 8  # a row of "films", but not of "tags"
    assert "feature 'shared@tags' has id 8" in error_from(backend, lambda: ours(batch), IndexError)
    with pytest.raises(KeyError, match="also read"):
        ours(features(keys=["item", "tag"]))
    with pytest.raises(ValueError, match="lengths add up"):
        ours(KeyedJaggedTensor(KEYS, batch.values()[1:], lengths=batch.lengths()))


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized(bits):
    theirs, ours = make()
    quantized = dense_emb.quantize(ours, bits)
    theirs.load_state_dict({k: decode(t, 4, bits) for k, t in quantized.state_dict().items()})
    batch = features()
    assert_same(pickle.loads(pickle.dumps(quantized))(batch), theirs(batch), rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match="it is quantized"):
        dense_emb.to_torch(quantized)


class FromTensors(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, ids, lengths):
        found = self.collection(KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        return {key: jagged.values() for key, jagged in found.items()}


@pytest.mark.parametrize(
    "form", [lambda module: module, dense_emb.quantize], ids=["float", "8 bits"]
)
def test_an_exported_program_takes_any_lengths(form):
    model, example = FromTensors(form(make()[1])), features()
    shapes = [ANY], [ANY]
    program = torch.export.export(
        model, (example.values(), example.lengths()), dynamic_shapes=shapes
    )
    batch = features([0, 5, 1, 0, 0, 0, 0, 0, 0, 1, 1, 4])
    inputs = batch.values(), batch.lengths()
    torch.testing.assert_close(program.module()(*inputs), model(*inputs), rtol=0, atol=0)


def test_fx_and_the_way_back():
    theirs, ours = make()
    batch, back = features(), dense_emb.to_torch(ours)
    assert type(back) is EmbeddingCollection
    assert b"dense_emb" not in pickle.dumps(back)
    for module in back, torchrec.fx.symbolic_trace(ours):
        assert_same(module(batch), theirs(batch))
    with pytest.raises(NotImplementedError, match="cannot be scripted"):
        torch.jit.script(ours)


def test_a_collection_with_a_changed_table_keeps_calling_its_tables():
    theirs, _ = make()
    theirs.embeddings["tags"].padding_idx = 0
    with pytest.warns(UserWarning, match="table 'tags' has padding_idx=0"):
        dense_emb.convert(theirs, embeddings=True)
    assert type(theirs) is EmbeddingCollection
    assert type(theirs.embeddings["tags"]) is dense_emb.Embedding
    assert dense_emb.quantize(theirs).embeddings["tags"].bits == 8


def test_a_collection_with_a_table_of_another_width_keeps_calling_its_tables():
    theirs, _ = make()
    theirs.embeddings["tags"] = torch.nn.Embedding(theirs.embeddings["tags"].num_embeddings, 3)
    expected = theirs(batch := features())
    with pytest.warns(UserWarning, match="table 'tags' has embedding_dim=3"):
        dense_emb.convert(theirs, embeddings=True)
    assert_same(theirs(batch), expected)


def test_a_quantized_copy_follows_the_changes():
    _, ours = make()
    changes, batch = dense_emb.Changes(ours), features()
    served, version = dense_emb.quantize(ours), changes.version
    loss_of(ours(batch)).backward()
    dense_emb.optim.SGD(ours.parameters(), 1).step()
    dense_emb.apply_changes(served, changes.take(), version)
    assert_same(served(batch), dense_emb.quantize(ours)(batch))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchrecs_quantizer_says_that_it_passes_it_over():
    from torchrec.inference.modules import quantize_embeddings

    with pytest.warns(UserWarning, match="left dense_emb's EmbeddingCollection in floating point"):
        quantize_embeddings(FromTensors(make()[1]), torch.qint8, inplace=False)
