"""A copy that takes a model's changes equals a fresh copy."""

import copy
import io
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from example_runs import CHECKOUT
from publishing import COPIERS, Copies, bits_of
from torch import nn

import dense_emb
from dense_emb import Changes, Table, apply_changes, compat, optim
from dense_emb._transforms.changes import publish

pytestmark = pytest.mark.usefixtures("small_heap")

FLOAT = {"float": copy.deepcopy}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        tables = {"user": Table(40, 8, padding_idx=-1), "word": Table(64, 5, "max", hashed=True)}
        self.bags = dense_emb.EmbeddingBags(tables)
        self.tower = self.bags.select(["user"])
        self.sequences = dense_emb.EmbeddingSequences({"seen": Table(30, 3)})
        self.bag = dense_emb.EmbeddingBag(40, 8)
        self.bag.weight = self.bags.user_weight
        self.tokens = dense_emb.Embedding(20, 13)
        self.norm = nn.BatchNorm1d(13)
        self.scores = nn.Linear(13, 20)
        self.scores.weight = self.tokens.weight

    def forward(self, ids):
        batch = self.bags.pack({"user": ids.cpu(), "word": ids.cpu()}).to(ids.device)
        pooled = (self.bags(*batch) + self.tokens(ids % 20)).to(self.scores.weight.dtype)
        seen = self.sequences(*self.sequences.pack({"seen": ids.cpu() % 30}).to(ids.device))
        return torch.cat([self.scores(self.norm(pooled)), self.bag(ids[:, None]), seen], 1)


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.randint(40, (6,)).to(model.norm.weight.device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def output(model):
    return model.eval()(torch.arange(len(model.bag.weight), device=model.bag.weight.device))


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_copies_follow_training_and_growth(backend, dtype):
    model = Model().to(backend.device, dtype)
    copies, optimizer = Copies(model), torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        train(model, optimizer)
        if step == 1:
            model.bags.resize("user", 47, optimizer)
        copies.publish(output)
    assert copies.served["4 bits"].bag.num_embeddings == 47
    assert copies.publish().keys() == {"header"}


def test_no_way_of_changing_is_missed():
    model = Model()
    model.register_buffer("hidden", torch.zeros(3), persistent=False)
    copies, table = Copies(model), model.bags.word_weight.data
    edits = [
        lambda: table[3].zero_(),
        lambda: table[3, 1].neg_(),  # -0.0
        lambda: table.copy_(table[[1, 0, *range(2, 64)]]),
        lambda: table[5].copy_(table[5].flip(0)),
        lambda: table[6, :2].neg_(),
        lambda: table.view(torch.int32)[63, 4].add_(1),
        lambda: setattr(model.bags, "word_weight", nn.Parameter(torch.randn(5, 64).T)),
        lambda: model.bags.word_weight.data[7, 2].add_(1),
        lambda: model.load_state_dict(Model().state_dict()),
        lambda: train(model, optim.RowwiseAdagrad(model.bags.parameters(), lr=0.1)),
        lambda: model.hidden.add_(1),
    ]
    versions = {copies.version}
    for edit in edits:
        edit()
        copies.publish()
        versions.add(copies.version)
    assert len(versions) == len(edits) + 1


def test_tensors_of_any_dtype_shape_and_strides():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    dtypes = torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex64, torch.complex128
    for number, dtype in enumerate(dtypes):
        model.register_buffer(f"of_{number}", torch.zeros(3, 2, dtype=dtype))
    model.register_buffer("expanded", torch.arange(3.0).expand(4, 3))
    model.register_buffer("cache", torch.empty(0))
    copies = Copies(model, FLOAT)
    for number, dtype in enumerate(dtypes):
        getattr(model, f"of_{number}")[1] = torch.ones(2).to(dtype)
    model.weight.data[2, 1, 0, 1] = torch.nan
    model.expanded = model.expanded.contiguous().index_fill_(0, torch.tensor(2), 7)
    for shape in (5,), (2,), (), (3, 2), (4, 2), (2, 2), (2, 2, 2), (3, 2, 2), (0, 2), (2, 0):
        model.cache = torch.ones(shape)
        copies.publish()


@pytest.mark.parametrize("norm_type", [1.0, 2.0, 3.0])
def test_max_norm_is_applied_as_quantize_does(norm_type):
    model = nn.ModuleList(
        [
            dense_emb.Embedding(50, 19, max_norm=1.5, norm_type=norm_type),
            dense_emb.Embedding(50, 19),
        ]
    )
    model[1].weight = model[0].weight  # which `quantize` unties
    copies = Copies(model)
    model[0].weight.data[::7] *= 3
    assert copies.publish().keys() == {"header", "0.weight:rows", "0.weight:values"}


def test_a_flat_parameter_is_published_by_rows():
    model = compat.DenseTableBatchedEmbeddingBagsCodegen([(30, 4), (0, 2), (20, 7)], use_cpu=True)
    copies = Copies(model, FLOAT | {"script": lambda m: torch.jit.script(copy.deepcopy(m))})
    model.split_embedding_weights()[2][11, 6] = 5
    taken = copies.publish()
    assert taken["weights[2]:rows"].tolist() == [11]
    assert taken["weights[2]:values"].shape == (1, 7)


def test_torchrecs_collections():
    torchrec = pytest.importorskip("torchrec")
    from keyed_batches import configs

    tables = [torchrec.EmbeddingConfig(9, 4, "seen", feature_names=["seen"])]
    peers = torchrec.EmbeddingBagCollection(configs()), torchrec.EmbeddingCollection(tables)
    model = dense_emb.convert(nn.ModuleList(peers), embeddings=True)
    copies = Copies(model)
    for weight in model.parameters():
        weight.data[1] += 1
    copies.publish()


def test_other_kinds_of_copy():
    def made_for_inference(model):
        with torch.inference_mode():
            return dense_emb.quantize(model)

    def loaded(model):
        with torch.device("meta"):
            empty = Model()
        empty.bags.resize("user", len(model.bag.weight))
        empty.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        return empty

    model = Model()
    copies = Copies(model, {"inference": made_for_inference, "loaded": loaded})
    for rows, mode in (45, False), (50, True), (50, False):
        train(model)
        model.bags.resize("user", rows)
        with torch.inference_mode(mode):
            copies.publish(output)

    small = dense_emb.quantize(model)
    relayed = Copies(small, FLOAT)
    train(model)
    apply_changes(small, copies.changes.take(), copies.version)
    assert "bags.word_weight:rows" in relayed.publish()


def test_tables_in_files(tmp_path):
    model = dense_emb.EmbeddingBags({"user": Table(300_000, 4)})  # more than one piece
    served, version = dense_emb.quantize(model), Changes(model).version
    with dense_emb.TableFiles(model, tmp_path / "model", "x"):
        changes = Changes(model)
        model.user_weight.data[[3, 299_999]] += 1
        taken, expected = changes.take(), dense_emb.quantize(model).user_weight
    with dense_emb.TableFiles(served, tmp_path / "served", "x") as files:
        files.save({})
    with dense_emb.TableFiles(served, tmp_path / "served"), pytest.raises(ValueError, match="only"):
        apply_changes(served, taken, version)
    with dense_emb.TableFiles(served, tmp_path / "served", "r+") as files:
        apply_changes(served, taken, version)
        files.save({})
    with dense_emb.TableFiles(served, tmp_path / "served", "r+"):
        assert served.user_weight.equal(expected)
        model.user_weight = nn.Parameter(torch.zeros(300_001, 4))
        version = changes.version
        with pytest.raises(ValueError, match="is in a file, and cannot take the new shape"):
            apply_changes(served, changes.take(), version)


def test_wrappers_do_not_count():
    model = nn.Sequential(dense_emb.Embedding(9, 4), nn.Linear(4, 2))
    served, ids = dense_emb.quantize(model), torch.arange(9)
    compiled = torch.compile(served, backend="eager", fullgraph=True)
    exported = torch.export.export(copy.deepcopy(model), (ids,)).module()
    before, version = compiled(ids), Changes(model).version
    changes = Changes(torch.compile(nn.Sequential(torch.compile(model[0]), model[1])))
    model[0].weight.data[3] += 1
    taken = changes.take()
    assert apply_changes(compiled, taken, version) == apply_changes(exported, taken, version)
    assert compiled(ids).equal(dense_emb.quantize(model)(ids))
    assert exported(ids).equal(model(ids))
    assert not compiled(ids).equal(before)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_copy_on_another_device(devices):
    def moved(copier):
        return lambda model: copier(copy.deepcopy(model).to(devices[1]))

    model = Model().to(devices[0])
    copies = Copies(model, {kind: moved(copier) for kind, copier in COPIERS.items()})
    train(model)
    model.to(devices[1]).bags.resize("user", 47)
    copies.publish(output)


def test_the_version_is_that_of_the_contents_alone(backend, set_threads):
    bags = dense_emb.EmbeddingBags({"user": Table(3000, 7)}, device=backend.device)
    bags.user_weight.data.copy_(torch.arange(21_000).view(3000, 7) % 101)
    for threads in 1, 3:
        set_threads(threads)
        assert Changes(bags).version == 669783331773914265  # a server may have stored it


def test_only_changed_rows_are_shipped_and_they_can_be_saved():
    safetensors = pytest.importorskip("safetensors.torch")
    model = Model()
    model.bags.resize("user", 100_000)
    changes, served = Changes(model), dense_emb.quantize(model)
    version, rows = changes.version, torch.randperm(100_000)[:2000]
    model.bag.weight.data[rows] += 1
    model.scores.bias.data += 1
    taken, expected = changes.take(), bits_of(dense_emb.quantize(model))
    assert sum(t.untyped_storage().nbytes() for t in taken.values()) < 2000 * (32 + 8)
    assert all(type(t) is torch.Tensor and not t.requires_grad for t in taken.values())

    for parameter in model.parameters():
        parameter.data.zero_()
    torch.save(safetensors.load(safetensors.save(taken)), file := io.BytesIO())
    apply_changes(served, torch.load(io.BytesIO(file.getvalue())), version)
    assert bits_of(served) == expected


def test_what_was_taken_is_the_callers_own():
    model = Model()
    copies = Copies(model)
    for _ in range(2):
        train(model)
        for tensor in copies.publish().values():
            tensor.zero_()
    assert copies.publish().keys() == {"header"}


def test_under_autocast():
    copies = Copies(model := Model())
    train(model)
    with torch.autocast("cpu"):
        copies.publish()


def test_a_backward_notices_that_its_copy_has_changed():
    copies = Copies(model := Model(), FLOAT)
    loss = copies.served["float"](torch.arange(4)).sum()
    train(model)
    apply_changes(copies.served["float"], copies.changes.take(), copies.version)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_take_that_fails_loses_nothing(monkeypatch):
    def out_of_memory(_):
        raise MemoryError

    model = Model()
    copies = Copies(model)
    train(model)
    model.bags.resize("user", 50)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(publish, "encode", out_of_memory)  # its last allocation
        copies.changes.take()
    assert copies.changes.version == copies.version
    copies.publish()


@pytest.mark.parametrize("kind", ["float", "8 bits"])
def test_the_documented_server_never_shows_half_an_update(kind):
    page, names = CHECKOUT / "docs/publishing.md", {"torch": torch, "dense_emb": dense_emb}
    exec(re.search(r"```python\n(import threading\n.*?)```", page.read_text(), re.DOTALL)[1], names)
    bags = dense_emb.EmbeddingBags({f"t{n}": Table(64, 8, init_std=0) for n in range(10)})
    changes, done = Changes(bags), threading.Event()
    server = names["Server"](COPIERS[kind](bags), changes.version)
    batch = bags.pack({name: [0, 63] for name in bags.weights})

    def look_up_again(module, inputs, first):
        time.sleep(0.03)  # in which an update that did not wait would land
        return torch.cat([first, module.forward(*inputs)])

    server.model.register_forward_hook(look_up_again)

    updates = []
    for step in range(1, 9):
        bags.resize("t3", 64 + step // 5)
        for weight in bags.parameters():
            weight.data.fill_(step)
        updates.append(changes.take())

    def read():
        seen = []
        while not done.is_set():
            seen += [server.score(*batch).unique().tolist()]
        return seen

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for step, update in enumerate(updates, 1):
                server.update(update)
                assert server.score(*batch).unique().tolist() == [step]
        finally:
            done.set()
    seen = [reader.result() for reader in readers]
    assert all(values == sorted(values) and all(len(v) == 1 for v in values) for values in seen)
    assert len({v[0] for values in seen for v in values}) > 1
