"""`to_torch`: the same results from torch's operators, in a copy of the model."""

import io
import math
import pickle

import pytest
import torch
from lookups import FLOAT_DTYPES, assert_equal, from_bags
from models import assert_right, lookup_of, make_bags, make_batch
from processes import python
from serving import ANY, BAD_IDS, BAD_OFFSETS, assert_output_is_right, spoiled
from torch import nn
from torch.nn.utils import parametrize, prune

import dense_emb
from dense_emb import compat, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FORMS = pytest.mark.parametrize("form", [lambda m: m, torch.jit.script], ids=["eager", "scripted"])


class Splitter(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(
        self,
        indices,
        offsets,
        weights: torch.Tensor | None,
        sizes: list[int] | list[list[int]] | None,
    ):
        output = self.bags(indices, offsets, weights, sizes)
        return output, self.bags.split(output, sizes)


@DEVICES
@FORMS
@pytest.mark.parametrize("size", [0, 1, 7, [2, 0, 5], [[1, 2], [0, 3], [4, 0]]], ids=str)
@pytest.mark.parametrize("modes", [("sum", "mean"), ("mean", "max")], ids="-".join)
def test_outputs_and_gradients(device, form, size, modes):
    bags, batch = make_bags(device, modes), make_batch(device, size, weighted="max" not in modes)
    output, by_feature = form(Splitter(to_torch(bags, share=True)))(*batch)
    torch.testing.assert_close(by_feature, bags.split(output, batch.batch_sizes), rtol=0, atol=0)
    assert_right(output, lookup_of(bags, batch, modes))


@FORMS
@pytest.mark.parametrize("output_dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_dtypes_and_spare_ids(form, dtype, output_dtype):
    options = {"output_dtype": output_dtype, "spare_indices": True}
    bags = make_bags("cpu", dtype=dtype, **options)
    indices, offsets, *_ = make_batch("cpu", 9)
    batch = dense_emb.Batch(nn.functional.pad(indices, (0, 3), value=-5), offsets.int(), None, None)
    assert_output_is_right(form(to_torch(bags))(*batch), lookup_of(bags, batch, **options))


def test_half_rows_are_summed_in_float32():
    bags = dense_emb.EmbeddingBags({"a": dense_emb.Table(1, 1)}, dtype=torch.bfloat16)
    nn.init.ones_(bags.a_weight)
    assert_equal(to_torch(bags)(*bags.pack({"a": [[0] * 1024]})), [[1024]])


def test_non_finite_rows_reach_only_their_own_bags():
    modes = "mean", "max"
    bags = make_bags("cpu", modes)
    with torch.no_grad():
        for table in bags.parameters():
            table[3], table[9, 1], table[10], table[5] = math.nan, math.nan, -math.inf, table[4]
    ids = from_bags([[3], [3, 1], [1, 9, 2], [10], [], [5, 4]] * 3, [])
    batch = dense_emb.Batch(ids.indices, ids.offsets, None, None)
    assert_right(to_torch(bags, share=True)(*batch), lookup_of(bags, batch, modes))


def test_sparse_gradients_stay_sparse():
    bags, batch = make_bags("cpu", sparse=True), make_batch("cpu", 6)
    ours, torchs = (
        torch.autograd.grad(module(*batch).sum(), module.b_weight)[0].coalesce()
        for module in (bags, to_torch(bags))
    )
    torch.testing.assert_close(torchs, ours)


@pytest.mark.parametrize("fault", BAD_IDS | BAD_OFFSETS)
def test_bad_ids_and_offsets_raise(fault):
    plain, batch = to_torch(make_bags("cpu")), spoiled((BAD_IDS | BAD_OFFSETS)[fault])
    error, words = (
        (IndexError, "out of range") if fault in BAD_IDS else (ValueError, "offsets must")
    )
    with pytest.raises(error, match=words):
        plain(*batch)
    with pytest.raises((RuntimeError, torch.jit.Error), match=words):
        torch.jit.script(plain)(*batch)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"indices": torch.ones(6)}, TypeError, "indices is torch.float32"),
        ({"indices": [1, 2]}, TypeError, "indices is a list"),
        ({"offsets": torch.zeros(1, 7).long()}, ValueError, "offsets is 2-D"),
        ({"offsets": torch.zeros(0).long()}, ValueError, "offsets is empty"),
        ({"per_sample_weights": torch.ones(5)}, ValueError, "the shape of indices"),
        ({"per_sample_weights": torch.ones(6).long()}, TypeError, "must hold floats"),
        ({"per_sample_weights": torch.ones(6)}, ValueError, "mode 'max'"),
        ({"batch_sizes": [2, 2]}, ValueError, "each of the 3 features"),
        ({"batch_sizes": [2, 2, 3]}, ValueError, "the 7 bags"),
        ({"batch_sizes": [4, -1, 3]}, ValueError, "0 or more"),
    ],
)
def test_bad_arguments_raise(change, error, words):
    with pytest.raises(error, match=words):
        to_torch(make_bags("cpu", ("sum", "max")))(*spoiled({})._replace(**change))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        torch.jit.trace(to_torch(make_bags("cpu")), make_batch("cpu")[:2])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = make_bags("cpu", ("max", "mean"))
        self.bag = dense_emb.EmbeddingBag(11, 4, include_last_offset=True, padding_idx=2)
        self.rows = dense_emb.Embedding(11, 4, padding_idx=2)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, indices, offsets):
        pooled = self.bags.split(self.bags(indices, offsets))
        bags = self.norm(self.bag(indices, offsets))
        return torch.cat([pooled["z"], pooled["x"], bags, self.rows(indices)])


WITHOUT_DENSE_EMB = """
import sys, torch
sys.modules["dense_emb"] = None  # importing it now fails
folder = sys.argv[1]
cases, bad = torch.load(f"{folder}/cases.pt")
exported = torch.export.load(f"{folder}/model.pt2").module(check_guards=False)
for model in exported, torch.jit.load(f"{folder}/model.pt"):
    for inputs, expected in cases:
        torch.testing.assert_close(model(*inputs), expected)
    for inputs in bad:
        try:
            model(*inputs)
        except (IndexError, RuntimeError, torch.jit.Error):
            continue
        sys.exit(f"{inputs} did not raise")
"""


def test_exports_and_scripts_load_without_dense_emb(tmp_path):
    model = Model().eval()
    plain = to_torch(model)
    program = torch.export.export(plain, make_batch("cpu")[:2], dynamic_shapes=([ANY], [ANY]))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.jit.script(plain).save(tmp_path / "model.pt")
    batches = [tuple(make_batch("cpu", size)[:2]) for size in (1, 8)]
    bad = [tuple(spoiled(change)[:2]) for change in (BAD_IDS | BAD_OFFSETS).values()]
    torch.save(([(ids, model(*ids).detach()) for ids in batches], bad), tmp_path / "cases.pt")
    process = python("-c", WITHOUT_DENSE_EMB, tmp_path, imported="torch._dynamo")
    assert process.returncode == 0, process.stderr


def test_a_loaded_script_follows_its_parameters():
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(to_torch(make_bags("cpu"))), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue())).double()
    other, batch = make_bags("cpu", dtype=torch.float64), make_batch("cpu", 5)
    loaded.load_state_dict(other.state_dict())
    assert_output_is_right(loaded(*batch), lookup_of(other, batch))


def test_a_sharing_copy_shares_parameters_and_nothing_else():
    model = Model()
    model.again, model.bag.weight = model.bags, model.bags.a_weight
    seen = []
    model.bags.register_forward_hook(lambda module, *_: seen.append(module))
    kinds = [type(module) for module in model.modules()]
    plain = to_torch(model, share=True)
    assert list(plain.state_dict()) == list(model.state_dict())
    assert list(map(id, plain.parameters())) == list(map(id, model.parameters()))
    assert (type(plain.bag), type(plain.rows)) == (nn.EmbeddingBag, nn.Embedding)
    assert plain.again is plain.bags

    plain(*make_batch("cpu")[:2])
    plain.eval()
    assert seen == [plain.bags]
    assert [type(module) for module in model.modules()] == kinds
    assert model.training and model.bags.training
    assert (plain.norm.num_batches_tracked, model.norm.num_batches_tracked) == (1, 0)


def test_selections_pickles_and_second_copies_use_only_torch():
    plain = to_torch(make_bags("cpu"))
    for module in plain.select(["z", "y", "x"]), pickle.loads(pickle.dumps(plain)), to_torch(plain):
        batch = module.pack({"x": [[1]], "y": [[2]], "z": [[4, 5]]})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            module(*batch)
        assert {event.name.split("::")[0] for event in profile.events()} == {"aten"}


def test_parametrized_and_pruned_tables():
    model, inputs = Model().eval(), make_batch("cpu")[:2]
    parametrize.register_parametrization(model.bag, "weight", nn.Tanh())
    parametrize.register_parametrization(model.bags, "a_weight", nn.Tanh())
    prune.l1_unstructured(model.bags, "b_weight", 0.5)
    plain = to_torch(model)
    assert not isinstance(plain.bag, dense_emb.EmbeddingBag)
    assert isinstance(model.bag, dense_emb.EmbeddingBag)
    torch.testing.assert_close(plain(*inputs), model(*inputs))


def test_a_computed_table_is_not_frozen_into_a_script():
    bags = make_bags("cpu")
    parametrize.register_parametrization(bags, "a_weight", nn.Tanh())
    with pytest.raises(ValueError, match="'a' cannot be scripted"):
        torch.jit.script(to_torch(bags))


class Subclass(dense_emb.EmbeddingBag):
    pass


def fbgemm_drop_in(**options):
    specs = [(11, 4), (12, 4)]
    return compat.DenseTableBatchedEmbeddingBagsCodegen(specs, use_cpu=True, **options)


@pytest.mark.parametrize(
    ("module", "why"),
    [
        (Subclass(3, 2), "Subclass is a subclass"),
        (dense_emb.EmbeddingBag(3, 2, mode="max", sparse=True), "sparse=True"),
        (dense_emb.Embedding(3, 2, scale_grad_by_freq=True, sparse=True), "sparse=True"),
        (fbgemm_drop_in(pooling_mode=compat.PoolingMode.NONE), "NONE"),
        (fbgemm_drop_in(output_dtype=compat.SparseType.FP16), "output_dtype"),
        (fbgemm_drop_in(output_dtype=compat.SparseType.BF16).bfloat16(), "bfloat16"),
        (fbgemm_drop_in(feature_table_map=[1]), "as many features as tables"),
    ],
)
def test_what_torch_cannot_express_is_refused(module, why):
    with pytest.raises(ValueError, match=f"cannot convert inner: .*{why}"):
        to_torch(nn.ModuleDict({"inner": module}))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is a dict"):
        to_torch({})


def test_the_fbgemm_drop_in_becomes_fbgemms_module():
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    ours = fbgemm_drop_in(feature_table_map=[1, 0, 1], pooling_mode=compat.PoolingMode.MEAN)
    inputs, random_state = make_batch("cpu", 5)[:2], torch.get_rng_state()
    theirs = to_torch(ours)
    assert torch.get_rng_state().equal(random_state)
    assert type(theirs) is fbgemm.DenseTableBatchedEmbeddingBagsCodegen
    assert theirs.weights.data_ptr() != ours.weights.data_ptr()
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict())
    torch.testing.assert_close(theirs(*inputs), ours(*inputs))
    assert b"dense_emb." not in pickle.dumps(theirs)


def test_the_torchrec_drop_in_becomes_torchrecs_module():
    torchrec = pytest.importorskip("torchrec")
    table = torchrec.EmbeddingBagConfig(
        num_embeddings=11, embedding_dim=4, name="a", feature_names=["x", "y", "z"]
    )
    ours = dense_emb.convert(torchrec.EmbeddingBagCollection([table]))
    indices, offsets, *_ = make_batch("cpu", 5)
    batch = torchrec.KeyedJaggedTensor(["x", "y", "z"], indices, offsets=offsets)
    theirs = to_torch(ours)
    assert type(theirs) is torchrec.EmbeddingBagCollection
    assert theirs.device == ours.device
    torch.testing.assert_close(theirs(batch).values(), ours(batch).values())
    assert b"dense_emb." not in pickle.dumps(theirs)
