"""The sharder under `DistributedModelParallel`, on real ranks, against one float64 process."""

import copy
import dataclasses
import functools
import itertools
import unittest.mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

torchrec = pytest.importorskip("torchrec", reason="needs TorchRec")

from keyed_batches import ROWS, TABLES, Batch, configs  # noqa: E402
from sharded_collections import (  # noqa: E402
    KINDS,
    PLANS,
    SHARDER,
    Model,
    gathered,
    key_of,
    local_part,
    plan_for,
    shard,
)
from torchrec import DataType, KeyedJaggedTensor  # noqa: E402
from torchrec.datasets.utils import Batch as Samples  # noqa: E402
from torchrec.distributed import (  # noqa: E402
    DistributedModelParallel,
    comm_ops,
    sharding_plan,
)
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection  # noqa: E402
from torchrec.distributed.fbgemm_qcomm_codec import (  # noqa: E402
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist  # noqa: E402

import dense_emb  # noqa: E402
from dense_emb._runtime import libraries, simulator  # noqa: E402
from dense_emb.torchrec import (  # noqa: E402
    EmbeddingBagCollection,
    load_optimizer_state,
    optimizer_state_dict,
)
from dense_emb.torchrec._checked_input import checked_inverse_indices, checked_lengths  # noqa: E402

MIXED = {"mean": DataType.BF16, "last": DataType.FP16}
OPTIMIZERS = {
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}
EACH_SIZE = pytest.mark.parametrize("size", [2, 3])


def train_beside_float64(model, plan, weighted=False, variable=False, sizes=(3, 3, 3), steps=3):
    """Every rank also trains the whole model, on all the ranks' batches."""
    rank, size = dist.get_rank(), dist.get_world_size()
    exact = {
        name: parameter.detach().double().requires_grad_(parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }
    model = shard(model, plan)
    held, state = dict(model.named_parameters()), model.state_dict()
    optimizers = [torch.optim.SGD(p.values(), lr=0.05, momentum=0.5) for p in (held, exact)]
    for step in range(steps):
        batches = [Batch.random(count, variable) for count in sizes[:size]]
        tables = {name: exact[key_of(name)] for name in TABLES}
        expected = [batch.pooled(tables, weighted) * exact["scale"] for batch in batches]
        keys = list(ROWS)[step + rank :] + list(ROWS)[: step + rank]
        output = model(batches[rank].jagged(keys))
        torch.testing.assert_close(output, expected[rank].float())
        output.sin().sum().backward()
        (torch.cat(expected).sin().sum() / size).backward()
        for name, parameter in held.items():
            if not exact[name].requires_grad:
                assert parameter.grad is None
            elif parameter.numel():
                right = local_part(exact[name].grad, state[name]).to(parameter.dtype)
                # Replicas each round a 16-bit gradient before they add them.
                if parameter.dtype == torch.float32 or isinstance(state[name], ShardedTensor):
                    torch.testing.assert_close(parameter.grad, right)
        if all(parameter.dtype == torch.float32 for parameter in held.values()):
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    for name, parameter in held.items():
        right = local_part(exact[name].detach(), state[name]).to(parameter.dtype)
        torch.testing.assert_close(parameter.detach(), right)
    torch.testing.assert_close(gathered(state), {k: v.to(held[k]) for k, v in exact.items()})


def _every_plan():
    for number, (plan, variable) in enumerate(itertools.product(PLANS, [False, True])):
        for weighted in (False, True):
            print(plan, variable, weighted)
            sizes = (4, 1, 2) if (number // 2 + weighted) % 2 else (3, 3, 3)
            train_beside_float64(Model(weighted), plan, weighted, variable, sizes)


@EACH_SIZE
def test_every_plan_trains_like_one_process(size):
    ranks.run(size, _every_plan)


def _unusual_models():
    for plan, variable in itertools.product(PLANS[1:4], [False, True]):
        print("mixed dtypes", plan, variable)
        train_beside_float64(Model(True, **MIXED), plan, True, variable, steps=1)
    freezings = (PLANS[1], ["last"]), (PLANS[0], ["sum"]), (KINDS, ["sum", "tiny"]), (KINDS, TABLES)
    for plan, frozen in freezings:
        print("frozen", plan)
        model = Model()
        for name in frozen:
            model.bags.embedding_bags[name].requires_grad_(False)
        train_beside_float64(model, plan)
    print("a rank with an empty batch")
    train_beside_float64(Model(), KINDS, sizes=(3, 0))
    print("the planner's plan")
    model = Model()
    kinds = zip(TABLES, KINDS, strict=True)
    constraints = {name: ParameterConstraints(sharding_types=[kind]) for name, kind in kinds}
    train_beside_float64(model, SHARDER.plan(model, constraints=constraints))


def test_mixed_dtypes_frozen_tables_empty_batches_and_planned_models():
    ranks.run(2, _unusual_models)


class Task(Model):
    def forward(self, batch):
        output = self.bags(batch.sparse_features).values() * self.scale
        return output.sin().sum(), output.detach()


def _pipelined():
    whole = Task()
    model = shard(copy.deepcopy(whole), KINDS)
    batches = [Samples(torch.zeros(1), Batch.random(3).jagged(), torch.zeros(1)) for _ in range(4)]
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.05) for m in (model, whole))
    pipeline = TrainPipelineSparseDist(model, ours, torch.device("cpu"))
    stream = iter(batches)
    for batch in batches:
        theirs.zero_grad()
        loss, expected = whole(batch)
        loss.backward()
        theirs.step()
        torch.testing.assert_close(pipeline.progress(stream), expected)
    assert pipeline._pipelined_modules == [model.module.bags]


def test_torchrecs_pipeline_trains_like_one_process():
    ranks.run(2, _pipelined)


def _other_collectives():
    """Quantized and synchronous ones stay TorchRec's."""
    cpu = torch.device("cpu")
    config = QCommsConfig(forward_precision=CommType.FP16, backward_precision=CommType.FP16)
    sharder = type(SHARDER)(qcomm_codecs_registry=get_qcomm_codecs_registry(config, device=cpu))
    features = Batch.random(3).jagged()
    for plan in PLANS[1:4]:
        whole = Model()
        output, exact = shard(copy.deepcopy(whole), plan, sharder)(features), whole(features)
        torch.testing.assert_close(output, exact, rtol=4e-3, atol=4e-3)
        assert (output - exact).abs().max() > 1e-5
    with unittest.mock.patch.object(comm_ops, "USE_SYNC_COLLECTIVES", True):
        train_beside_float64(Model(), KINDS, steps=1)


def test_quantized_and_synchronous_collectives_keep_the_order():
    ranks.run(2, _other_collectives)


def _simulated():
    simulator.simulate(32)
    train_beside_float64(Model(True), KINDS, True, True, steps=2)
    batch = Batch.random(3)
    batch.bags["b"][0], batch.weights["b"][0] = torch.tensor([10]), torch.ones(1)
    with pytest.raises(IndexError, match=r"earlier call.*id 10"):
        shard(Model(), PLANS[2])(batch.jagged())
    _bad_lengths_never_reach_fbgemm()


def _bad_lengths_never_reach_fbgemm():
    """TorchRec checks only its first batch, and a GPU only records what our check finds."""
    model, keys = shard(Model(), PLANS[2]), list(ROWS)[:-1]
    bucketize = torch.ops.fbgemm.block_bucketize_sparse_features
    seen = []

    def checked(lengths, ids, **options):
        # One of the five keys is sent twice, since two tables read it.
        assert lengths.min() >= 0 and lengths.view(6, 2).sum(1).tolist() == [2] * 6
        seen.append(lengths)
        return bucketize(lengths, ids, **options)

    def features(lengths):
        ids, lengths = torch.zeros(10, dtype=torch.int64), torch.tensor([*lengths, *[1] * 6])
        return KeyedJaggedTensor(keys, ids, lengths=lengths, length_per_key=[2] * 5)

    model(features([1, 1, 1, 1]))
    with unittest.mock.patch.object(torch.ops.fbgemm, "block_bucketize_sparse_features", checked):
        for lengths in [1, 1, 1, 10**6], [3, -1, 1, 1], [0, 0, 0, 0], [1, 2, 1, 0]:
            # As on a GPU that is still busy, the fault is not seen until the batch has been sent.
            with unittest.mock.patch("dense_emb.torchrec._checked_input.check_ids") as check:
                check.return_value = torch.zeros(1)
                model(features(lengths))
            assert len(seen) == 1
            seen.clear()
            with pytest.raises((ValueError, IndexError), match="earlier call"):
                model(features(lengths))
            seen.clear()


@pytest.mark.skipif("sim" not in libraries.built(), reason="needs the simulator")
def test_the_gpu_code_trains_and_stops_at_a_bad_id_within_the_step():
    ranks.run(2, _simulated)


def _bad_input():
    for plan in PLANS[:4]:
        model = shard(Model(), plan)
        # 10 lies within the last row-wise block, and 11 is good for one table but not the other.
        for key, bad in (("b", 10), ("b", -1), ("a", 2**32 + 1), ("both", 11), ("d", 2)):
            batch = Batch.random(3)
            batch.bags[key][1], batch.weights[key][1] = torch.tensor([bad]), torch.ones(1)
            with pytest.raises(IndexError, match=f"feature '{key}' has id {bad} "):
                model(batch.jagged())
        assert model(Batch.random(3).jagged()).isfinite().all()
    keys, ids, ones = list(ROWS)[:-1], torch.zeros(5, dtype=torch.int64), [1] * 5
    for lengths, counts, error, message in (
        ([1, 1, 1, 1, 9], None, ValueError, "has 5 values"),
        ([1, 1, 1, 1, 9], ones, ValueError, "offsets"),
        ([2, 0, 1, 1, 1], ones, IndexError, "length_per_key"),
    ):
        with pytest.raises(error, match=message):
            model(
                KeyedJaggedTensor(keys, ids, lengths=torch.tensor(lengths), length_per_key=counts)
            )
    with pytest.raises(ValueError, match="in every batch or in none"):
        model(Batch.random(3, variable=True).jagged())

    model = shard(Model(True), PLANS[2])
    batch = Batch.random(3, variable=True)
    batch.inverse["c"][0] = 5
    with pytest.raises(IndexError, match="'c' of inverse_indices has id 5"):
        model(batch.jagged())
    with pytest.raises(ValueError, match=r"weights of shape \[4\]"):
        model(KeyedJaggedTensor(keys, ids, torch.ones(4), torch.tensor(ones)))
    features = Batch.random(3, variable=True).jagged()
    features.weights().requires_grad_()
    with pytest.raises(ValueError, match="require a gradient"):
        model(features)


def test_bad_input_is_an_error_under_every_sharding():
    ranks.run(3, _bad_input)


def test_a_compiler_keeps_the_checks_and_inverse_indices_are_made_harmless():
    ids, offsets, inverse = torch.tensor([0, 4]), torch.arange(3), torch.tensor([[1, 2, -1]])
    lengths, inverse_indices = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (checked_lengths, checked_inverse_indices)
    )
    assert lengths(ids, offsets, ["a"], [5], [2], [2]).tolist() == [1, 1]
    with pytest.raises(IndexError, match="'a' has id 5"):
        lengths(ids + 1, offsets, ["a"], [5], [2], [2])
    with pytest.raises(IndexError, match="'a' of inverse_indices has id 2"):
        inverse_indices(inverse, ["a"], [2])
    with unittest.mock.patch("dense_emb.torchrec._checked_input.check_ids") as check:
        check.return_value = torch.zeros(1)
        assert checked_inverse_indices(inverse, ["a"], [2]).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_hosts_check_accepts_only_what_the_kernels_accept(dtype):
    def check(ids, offsets):
        ids, offsets = torch.tensor(ids, dtype=dtype), torch.tensor(offsets, dtype=dtype)
        return checked_lengths(ids, offsets, list("abc"), [9, 1, 5], [3, 1, 1], [2, 0, 1]).tolist()

    good, most = [0, 2, 2, 2, 2, 3], torch.iinfo(dtype).max
    with unittest.mock.patch("dense_emb.torchrec._checked_input.check_ids") as kernels:
        assert check([8, 0, 4], good) == [2, 0, 0, 0, 1]
        kernels.assert_not_called()
    for ids, key in ([9, 0, 4], "a"), ([8, -1, 4], "a"), ([0, 0, 5], "c"):
        with pytest.raises(IndexError, match=f"'{key}' has id"):
            check(ids, good)
    for starts in [1, 2, 2, 2, 2], [0, 2, 1, 2, 2], [0, most, -2, 2, 2], [0, 1, 1, 1, 2]:
        with pytest.raises((ValueError, IndexError)):
            check([0, 0, 0], [*starts, 3])


def _one_bad_rank():
    batch = Batch.random(3)
    if dist.get_rank() == 1:
        batch.bags["c"][0], batch.weights["c"][0] = torch.tensor([77]), torch.ones(1)
    shard(Model(), PLANS[2])(batch.jagged())


def test_the_rank_with_a_bad_id_names_it_and_the_job_ends():
    with pytest.raises(AssertionError, match=r"rank 1 ---(?s:.*)feature 'c' has id 77"):
        ranks.run(2, _one_bad_rank)


def _placement_only():
    for plan in PLANS[1:4]:
        model = shard(Model(device=torch.device("meta")), plan)
        for name, (rows, width, *_) in TABLES.items():
            weight = model.module.bags.embedding_bags[name].weight
            share = torch.tensor(weight.untyped_storage().nbytes() // 4)
            assert share < rows * width or plan[0] == "table_wise"
            assert weight.abs().le(rows**-0.5).all()
            dist.all_reduce(share)
            assert share == rows * width
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(Batch.random(3).jagged()).sum().backward()
        names = {event.name for event in profile.events()}
        assert "dense_emb::table_gradient" in names
        assert not [name for name in names if "embedding_codegen" in name or "_bag" in name]

    model = nn.Sequential(torchrec.EmbeddingBagCollection(configs(), device=torch.device("meta")))
    with pytest.warns(UserWarning, match="whole on every rank.*EmbeddingBagCollectionSharder"):
        model = DistributedModelParallel(dense_emb.convert(model))
    for weight in model.parameters():  # `nn.EmbeddingBag` would draw them from N(0, 1)
        assert 0.5 < weight.abs().max() * len(weight) ** 0.5 <= 1

    saved = Model().state_dict()
    saved |= {key.replace("bags.", "whole.", 1): value for key, value in saved.items()}
    by_config = dict.fromkeys(TABLES, DataType.BF16)
    for make in (lambda: Model(**by_config), lambda: Model().bfloat16()):
        model = make()
        model.whole = make().bags  # which the plan does not name
        model = shard(model, KINDS)
        for _ in ("initialised", "loaded"):
            tensors = [*model.named_parameters(), *model.state_dict().items()]
            assert {t.dtype for name, t in tensors if name != "scale"} == {torch.bfloat16}
            model.load_state_dict(dict(saved))
        features = Batch.random(3).jagged()
        outputs = [bags(features).values() for bags in (model.module.bags, model.module.whole)]
        torch.testing.assert_close(*outputs)


def test_ranks_hold_only_their_shares_on_our_kernel_in_the_dtype_asked_for():
    ranks.run(2, _placement_only)


def _refusals():
    def changed(table, **changes):
        plan = plan_for(Model(), KINDS)
        plan.plan["bags"][table] = dataclasses.replace(plan.plan["bags"][table], **changes)
        return plan

    lacking = changed("sum")
    del lacking.plan["bags"]["sum"]
    uneven = sharding_plan.row_wise(([2, 0], "cpu"))(torch.empty(2, 12), 2, 2, "cpu", SHARDER)
    for plan, message in (
        (changed("mean", compute_kernel="fused"), "'mean' is given the compute kernel 'fused'"),
        (changed("tiny", sharding_type="table_row_wise"), "table_row_wise"),
        (changed("mean", output_dtype=DataType.FP16), "output_dtype"),
        (changed("tiny", sharding_spec=uneven.sharding_spec), "row-wise shards of table 'tiny'"),
        (lacking, "lacks table 'sum'"),
    ):
        with pytest.raises(ValueError, match=message):
            shard(Model(), plan)

    tied = Model()
    tied.bags.embedding_bags["last"].weight = tied.bags.embedding_bags["tiny"].weight
    for model, message in ((tied, "untie"), (Model().double(), "64")):
        with pytest.raises((ValueError, TypeError), match=message):
            shard(model, changed("sum"))

    model = shard(Model(), KINDS)
    before = gathered(model.state_dict())
    moved = {"mean": changed("mean", ranks=[1]).plan["bags"]["mean"]}
    larger = Model().state_dict() | {key_of("tiny"): torch.zeros(3, 12)}
    other_plan = shard(Model(), PLANS[2]).state_dict()
    for action, message in (
        (lambda: model.reshard({"bags": (0, moved)}, "bags"), "cannot be resharded"),
        (model.module.bags.half, "cannot change dtype"),
        (lambda: model.module.bags.load_state_dict({}, assign=True), "assign=True"),
        (lambda: model.load_state_dict(larger), r"\[3, 12\] in the checkpoint"),
        (lambda: model.load_state_dict(other_plan), "another plan"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            action()
    torch.testing.assert_close(gathered(model.state_dict()), before, rtol=0, atol=0)

    with unittest.mock.patch.object(ShardedEmbeddingBagCollection, "_create_lookups"):
        del ShardedEmbeddingBagCollection._create_lookups
        with pytest.raises(RuntimeError, match=r"_create_lookups.*tested with TorchRec 1\.8"):
            shard(Model(), KINDS)


def test_what_would_change_more_than_placement_is_refused():
    ranks.run(2, _refusals)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_plan_from_the_planner_is_dense(device):
    tables = [torchrec.EmbeddingBagConfig(2**25, 128, f"t{n}") for n in range(3)]
    model = nn.ModuleDict({"bags": EmbeddingBagCollection(tables, device=torch.device("meta"))})
    constraints = {"t0": ParameterConstraints(["row_wise"], compute_kernels=["dense"])}
    for size in (4, 8):
        topology = Topology(size, device, hbm_cap=2**35, ddr_cap=2**35)
        plan = SHARDER.plan(model, topology=topology, constraints=constraints).plan["bags"]
        assert [plan[f"t{n}"].compute_kernel for n in range(3)] == ["dense"] * 3
        assert plan["t0"].sharding_type == "row_wise"
    with pytest.raises(ValueError, match="'fused'"):
        SHARDER.plan(model, constraints={"t1": ParameterConstraints(compute_kernels=["fused"])})
    with pytest.raises(ValueError, match="convert"):
        SHARDER.plan(torchrec.EmbeddingBagCollection(configs()), topology=topology)


def _step(model, optimizer):
    optimizer.zero_grad()
    torch.manual_seed(1)  # one batch for all ranks, so that their number does not matter
    model(Batch.random(5).jagged()).square().sum().backward()
    optimizer.step()


def _everything(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer_state_dict(model, optimizer)}


def _save(folder):
    results = {}
    for name, make in OPTIMIZERS.items():
        model = shard(Model(), KINDS)
        optimizer = make(model.parameters(), lr=0.02)
        for _ in range(2):
            _step(model, optimizer)
        dcp.save(_everything(model, optimizer), checkpoint_id=folder / name)
        saved = gathered(_everything(model, optimizer))
        _step(model, optimizer)
        results[name] = saved, gathered(model.state_dict())

    stranger = torch.optim.Adam(shard(Model(), PLANS[2]).parameters())
    with pytest.raises(ValueError, match="make it after sharding"):
        optimizer_state_dict(model, stranger)
    weight = model.module.bags.embedding_bags[list(TABLES)[2]].weight
    optimizer.state[weight]["by_column"] = torch.zeros(1, weight.shape[1] + 1)
    with pytest.raises(ValueError, match="by_column of"):
        optimizer_state_dict(model, optimizer)
    return results


def _load(folder, plans, results):
    for plan, name in zip(plans, OPTIMIZERS, strict=True):
        path, (saved, stepped) = folder / name, results[name]
        model = shard(Model(), plan) if plan else Model()
        optimizer = OPTIMIZERS[name](model.parameters(), lr=1)
        state = model.state_dict()
        dcp.load({"model": state}, checkpoint_id=path)
        model.load_state_dict(state)
        load_optimizer_state(model, optimizer, path)
        loaded, expected = gathered(_everything(model, optimizer)), dict(saved)
        assert loaded.pop("optimizer/param_groups") == expected.pop("optimizer/param_groups")
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
        _step(model, optimizer)
        torch.testing.assert_close(gathered(model.state_dict()), stepped)


def test_a_checkpoint_moves_to_other_ranks_and_plans_with_the_same_bits(tmp_path):
    results = ranks.run(2, _save, tmp_path)[0]
    # Five parameters, each with its optimizer's state, and the settings.
    assert [len(saved) for saved, _ in results.values()] == [5 * 3 + 1, 5 * 4 + 1, 5 * 2 + 1]
    ranks.run(3, _load, tmp_path, PLANS[1:4], results)
    ranks.run(1, _load, tmp_path, [PLANS[0], None, PLANS[2]], results)
