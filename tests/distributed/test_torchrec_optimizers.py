"""`dense_emb.optim` under the TorchRec sharder: after the backward, and in it."""

import copy
import itertools

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from training import Reference, is_lazy

torchrec = pytest.importorskip("torchrec", reason="needs TorchRec")

from fbgemm_gpu.split_embedding_configs import EmbOptimType  # noqa: E402
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode  # noqa: E402
from keyed_batches import TABLES, Batch, configs  # noqa: E402
from sharded_collections import KINDS, PLANS, SHARDER, Model, gathered, key_of, plan_for, shard  # noqa: E402
from torchrec.distributed import embeddingbag  # noqa: E402
from torchrec.distributed.planner import Topology  # noqa: E402
from torchrec.optim import RowWiseAdagrad  # noqa: E402
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward  # noqa: E402
from torchrec.optim.optimizers import in_backward_optimizer_filter  # noqa: E402

from dense_emb import optim  # noqa: E402
from dense_emb._lazy.dense_warning import DenseWatch  # noqa: E402
from dense_emb._runtime import libraries, simulator  # noqa: E402
from dense_emb.torchrec import (  # noqa: E402
    EmbeddingBagCollection,
    EmbeddingBagCollectionSharder,
    clip_grad_norm_,
    load_optimizer_state,
    optimizer_state_dict,
)

TABLE_WISE, ROW_WISE, COLUMN_WISE = PLANS[1:4]
WHOLE_ROWS = ["row_wise", "table_wise", "row_wise", "table_wise"]
ANY_SHARDS = ["row_wise", "column_wise", "table_wise", "column_wise"]


def in_float64(model):
    return {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}


def backward_beside_float64(model, exact, variable=False, factor=1):
    """Every rank also takes the whole model's gradient, from all the ranks' batches."""
    batches = [Batch.random(3 + rank, variable) for rank in range(dist.get_world_size())]
    tables = {name: exact[key_of(name)] for name in TABLES}
    expected = torch.cat([batch.pooled(tables, False) for batch in batches]) * exact["scale"]
    (expected.sin().sum() * factor / len(batches)).backward()
    (model(batches[dist.get_rank()].jagged()).sin().sum() * factor).backward()


def assert_same_tables(model, exact):
    torch.testing.assert_close(
        gathered(model.state_dict()), {k: v.float() for k, v in exact.items()}
    )


def train_beside_float64(plan, kind, variable=False, **options):
    model = Model()
    exact, model = in_float64(model), shard(model, plan)
    ours = kind(model.parameters(), lr=0.05, **options)
    reference = Reference(kind, exact.values(), lr=0.05, **options)
    for order in 2, 1, "inf":
        for _ in range(2):
            backward_beside_float64(model, exact, variable)
        expected = torch.nn.utils.clip_grad_norm_(exact.values(), 0.5, order)
        assert expected > 0.5
        torch.testing.assert_close(clip_grad_norm_(model, 0.5, order), expected.float())
        ours.step()
        for name, placed in zip(TABLES, plan, strict=True):
            gradient = model.module.bags.embedding_bags[name].weight.grad
            assert len(gradient) == 0 or is_lazy(gradient) == (placed != "data_parallel")
        reference.step()
        for optimizer in ours, reference:
            optimizer.zero_grad()
    assert_same_tables(model, exact)


def summing_model(kind=EmbeddingBagCollection, dtype=torch.float32):
    """The same tables in every call. Without MEAN, small whole gradients add up exactly."""
    torch.manual_seed(1)
    tables = configs()
    for config in tables:
        config.pooling = torchrec.PoolingType.SUM
    model = Model()
    model.bags = kind(tables).to(dtype)
    del model.scale
    model.scale = 1
    return model


def exact_steps(model, optimizer, seeds):
    """Every rank has one batch, and only one gives it a gradient: any number of them agree."""
    is_sharded = hasattr(model, "fused_optimizer")
    share = dist.get_world_size() * (dist.get_rank() == 0) if is_sharded else 1
    for seed in seeds:
        torch.manual_seed(seed)
        optimizer.zero_grad()
        output = model(Batch.random(5).jagged())
        output.backward(torch.randint_like(output, -4, 5) * share)
        optimizer.step()


def in_16_bits(plan, kind, fused, **options):
    model, options = summing_model(dtype=torch.bfloat16), {"lr": 0.013} | options
    if fused and plan:
        in_backward(kind, model.bags.parameters(), options)
        model = shard(model, plan)
        return model, model.fused_optimizer
    model = shard(model, plan) if plan else model
    return model, kind(model.parameters(), **options)


def assert_same_bits(model, single):
    torch.testing.assert_close(gathered(model.state_dict()), single.state_dict(), rtol=0, atol=0)


# The optimizer, the plan that saves it on two ranks, and the plan that loads it on three.
MOVES = [(optim.Adagrad, COLUMN_WISE, ANY_SHARDS), (optim.RowwiseAdagrad, WHOLE_ROWS, ROW_WISE)]


def state_of(model, optimizer, fused):
    state = optimizer.state_dict() if fused else optimizer_state_dict(model, optimizer)
    return {"model": model.state_dict(), "optimizer": state}


def rounds_as_one_process_and_saves(folder):
    for (kind, plan, _), fused in itertools.product(MOVES, [False, True]):
        runs = [in_16_bits(p, kind, fused) for p in (plan, None)]
        for run in runs:
            exact_steps(*run, range(2))
        assert_same_bits(runs[0][0], runs[1][0])
        dcp.save(state_of(*runs[0], fused), checkpoint_id=folder / f"{kind.__name__}{fused}")


def resumes_with_the_same_bits(folder):
    for (kind, _, plan), fused in itertools.product(MOVES, [False, True]):
        path, single = folder / f"{kind.__name__}{fused}", in_16_bits(None, kind, fused)
        model, optimizer = in_16_bits(plan, kind, fused)
        state = state_of(model, optimizer, fused) if fused else {"model": model.state_dict()}
        dcp.load(state, checkpoint_id=path)
        model.load_state_dict(state["model"])
        if fused:
            optimizer.load_state_dict(state["optimizer"])
        else:
            load_optimizer_state(model, optimizer, path)
        exact_steps(model, optimizer, range(2, 4))
        exact_steps(*single, range(4))
        assert_same_bits(model, single[0])


def matches_torchrecs_fused_kernels(plan, kind, options, fused_params=None):
    models = []
    for collection, sharder in (
        (EmbeddingBagCollection, EmbeddingBagCollectionSharder),
        (torchrec.EmbeddingBagCollection, embeddingbag.EmbeddingBagCollectionSharder),
    ):
        model = summing_model(collection)
        first = copy.deepcopy(model.state_dict())
        if kind is not None:
            apply_optimizer_in_backward(kind, model.bags.parameters(), dict(options))
        placed = plan_for(model, plan, sharder())
        for table in placed.plan["bags"].values() if fused_params else ():
            table.compute_kernel = "fused"
        model = shard(model, placed, sharder(fused_params=copy.copy(fused_params)))
        model.load_state_dict(copy.copy(first))
        assert not list(in_backward_optimizer_filter(model.named_parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(model.fused_optimizer, 0.5)
        for step in range(3):
            torch.manual_seed(10 * step + dist.get_rank())
            model.fused_optimizer.zero_grad()
            features = Batch.random(4).jagged()
            features.weights().fill_(1)  # TorchRec's sharder uses them even without is_weighted
            pooled = model.module.bags(features).to_dict()
            sum([pooled[key].sin().sum() for key in sorted(pooled)]).backward()
            model.fused_optimizer.step()
            scheduler.step()
        state = gathered(model.fused_optimizer.state_dict())
        state = {key: value for key, value in state.items() if not key.endswith(".step")}
        models.append(gathered(model.state_dict()) | state)
    assert {p.compute_kernel for p in model.plan.plan["bags"].values()} == {"fused"}
    assert not any(models[0][key_of(name)].equal(first[key_of(name)]) for name in TABLES)
    torch.testing.assert_close(*models)


def adam_in_the_backward():
    """FBGEMM has no Adam on the CPU. With gradients near `eps`, it matters where that is added."""
    torch.manual_seed(0)
    model = Model()
    exact = in_float64(model)
    in_backward(torch.optim.Adam, model.bags.parameters(), {"betas": (0.8, 0.9), "weight_decay": 1})
    model = shard(model, WHOLE_ROWS)
    tables = [exact[key_of(name)] for name in TABLES]
    reference = torch.optim.AdamW(tables, lr=0.01, betas=(0.8, 0.9), weight_decay=1)
    for _ in range(3):
        backward_beside_float64(model, exact, factor=1e-8)
        before = [[t.clone() for t in (w, *reference.state[w].values())] for w in tables]
        reference.step()
        with torch.no_grad():  # takes back what it did to the rows that were not in use
            for table, (weight, *state) in zip(tables, before, strict=True):
                unused = ~table.grad.any(1)
                table[unused] = weight[unused]
                for key, old in zip(["exp_avg", "exp_avg_sq"], state[1:], strict=False):
                    reference.state[table][key][unused] = old[unused]
        reference.zero_grad()
    assert_same_tables(model, exact)
    assert all(weight.grad is None for weight in model.module.bags.parameters())


def decay_in_the_backward(mode):
    """Against float64, since FBGEMM on the CPU ignores the decay of a table with one feature."""
    torch.manual_seed(0)
    model, options = Model(), {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.1}
    exact = in_float64(model)
    in_backward(RowWiseAdagrad, model.bags.parameters(), options | {"weight_decay_mode": mode})
    model = shard(model, WHOLE_ROWS)
    options["decoupled_weight_decay"] = mode == WeightDecayMode.DECOUPLE
    reference = Reference(optim.RowwiseAdagrad, [exact[key_of(name)] for name in TABLES], **options)
    for _ in range(3):
        backward_beside_float64(model, exact)
        reference.step()
        reference.zero_grad()
    assert_same_tables(model, exact)


def refusals():
    def with_optimizer(kind, **options):
        model = Model()
        in_backward(kind, model.bags.parameters(), options)
        return model

    for model, plan, message in (
        (with_optimizer(RowWiseAdagrad), COLUMN_WISE, "'sum' is sharded by columns"),
        (with_optimizer(torch.optim.Adam), ANY_SHARDS, "'mean' is sharded by columns"),
        (with_optimizer(torch.optim.RMSprop), ROW_WISE, "RMSprop in its backward"),
        (with_optimizer(torch.optim.SGD, momentum=0.9), ROW_WISE, "momentum=0.9"),
        (with_optimizer(torch.optim.Adagrad, weight_decay=0.1), ROW_WISE, "weight_decay=0.1"),
        (with_optimizer(torchrec.optim.SGD, max_gradient=1), ROW_WISE, "max_gradient=1"),
    ):
        with pytest.raises(ValueError, match=message):
            shard(model, plan)
    with pytest.warns(UserWarning, match="'sum' is data-parallel"):
        model = shard(with_optimizer(torch.optim.SGD), KINDS)
    left = [name for name, _ in in_backward_optimizer_filter(model.named_parameters())]
    assert left == ["scale", key_of("sum")]
    # The last of three ranks holds no column of this table, and must refuse as well.
    weight = shard(Model(), COLUMN_WISE).module.bags.embedding_bags["sum"].weight
    with pytest.raises(ValueError, match="RowwiseAdagrad needs whole rows"):
        optim.RowwiseAdagrad([weight])
    with pytest.raises(ValueError, match="no collection"):
        clip_grad_norm_(Model(), 1)


def on_two_ranks(folder):
    watch = DenseWatch()
    rowwise = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 0.5}
    for case in (
        (ANY_SHARDS, torch.optim.SGD, {}),
        (ANY_SHARDS, torch.optim.Adagrad, {"lr": 0.1}),
        (WHOLE_ROWS, RowWiseAdagrad, {"lr": 0.1}),
        (TABLE_WISE, None, {}, rowwise),
    ):
        print(case)
        matches_torchrecs_fused_kernels(*case)
    adam_in_the_backward()
    for mode in WeightDecayMode.L2, WeightDecayMode.DECOUPLE:
        decay_in_the_backward(mode)
    rounds_as_one_process_and_saves(folder)
    assert not watch.shapes
    train_beside_float64(COLUMN_WISE, optim.Adagrad, variable=True)
    train_beside_float64(KINDS, optim.SGD)


def on_three_ranks(folder):
    resumes_with_the_same_bits(folder)
    train_beside_float64(WHOLE_ROWS, optim.RowwiseAdagrad, weight_decay=0.1)
    train_beside_float64(WHOLE_ROWS, optim.SparseAdam, variable=True)
    refusals()


def test_training_matches_one_process_and_torchrec_and_goes_through_checkpoints(tmp_path):
    ranks.run(2, on_two_ranks, tmp_path)
    ranks.run(3, on_three_ranks, tmp_path)


def simulated():
    simulator.simulate(32)
    train_beside_float64(ANY_SHARDS, optim.Adagrad)
    matches_torchrecs_fused_kernels(WHOLE_ROWS, RowWiseAdagrad, {"lr": 0.1})


@pytest.mark.skipif("sim" not in libraries.built(), reason="needs the simulator")
def test_the_gpu_code_updates_shards():
    ranks.run(2, simulated)


def test_the_planner_places_tables_where_their_optimizer_in_the_backward_works():
    def kinds_for(optimizer):
        shapes = {"small": (10, 16), "wide": (2**20, 1024)}
        tables = [torchrec.EmbeddingBagConfig(*shape, name) for name, shape in shapes.items()]
        bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        if optimizer is not None:
            in_backward(optimizer, bags.parameters(), {})
        plan = SHARDER.plan(torch.nn.ModuleDict({"bags": bags}), topology=Topology(8, "cuda"))
        return {table.sharding_type for table in plan.plan["bags"].values()}

    assert kinds_for(None) == {"data_parallel", "column_wise"}
    assert kinds_for(torch.optim.SGD) & {"data_parallel", "column_wise"} == {"column_wise"}
    assert kinds_for(RowWiseAdagrad) <= {"table_wise", "row_wise"}
