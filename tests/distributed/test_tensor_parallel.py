"""`EmbeddingBagsParallel` changes where the tables lie, and nothing else."""

import contextlib
import itertools
import re
from pathlib import Path

import lookups
import pytest
import ranks
import reference
import torch
import torch.distributed as dist
from parallel_models import (
    FEATURES,
    PLANS,
    TABLES,
    assert_freshly_drawn,
    assert_trains_alike,
    loss_of,
    make_bags,
    random_batch,
    shard,
    step,
    whole,
    world,
)
from processes import run_script
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from training import is_lazy

import dense_emb
from dense_emb import Table
from dense_emb._runtime import simulator
from dense_emb.distributed import EmbeddingBagsParallel
from dense_emb.optim import SGD

ranks.preload("torch._functorch.aot_autograd", "torch._inductor.pattern_matcher")

BATCHES = [5, 0, [3, 1, 0, 6], [[2, 0], [1, 3], [0, 0], [4, 1]], [0, 0, 0, 0]]


def assert_matches_reference(bags, batch, tables=TABLES, features=FEATURES):
    """The output and all gradients err by no more than summation and one rounding."""
    full = {weight: whole(weight).detach() for weight in bags.parameters()}
    lookup = lookups.Lookup(
        **batch._asdict(),
        weights=[full[weight] for weight in bags.weights.values()],
        mode=[table.mode for table in tables.values()],
        feature_table_map=[list(tables).index(name) for name in features.values()],
        padding_idx=[table.padding_idx for table in tables.values()],
        output_dtype=bags.output_dtype,
        spare_indices=bags.spare_indices,
    )
    output = bags(*batch)
    assert type(output) is torch.Tensor
    gradient = lookups.random_like(output)
    weights = list(bags.weights.values())
    sample_weights = [] if batch.per_sample_weights is None else [batch.per_sample_weights]
    found = list(torch.autograd.grad(output, weights + sample_weights, gradient))
    of_sample_weights = found.pop() if sample_weights else None
    assert [g.placements for g in found] == [weight.placements for weight in weights]
    results = reference.Results(output, [whole(g) for g in found], of_sample_weights)
    lookups.assert_matches_reference(results, lookup, gradient)


def every_plan_and_batch(warp_width):
    simulator.simulate(warp_width)
    for plan in ["mixed", "rows"] if warp_width else PLANS:
        bags = shard(make_bags(), plan)
        for seed, (sizes, weighted) in enumerate(itertools.product(BATCHES, [True, False])):
            assert_matches_reference(bags, random_batch(seed, sizes, weighted=weighted))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_outputs_and_gradients_match_the_reference(size):
    ranks.run(size, every_plan_and_batch, None)


@pytest.mark.backends("sim32")
def test_the_gpu_code_reads_shards(backend):
    ranks.run(3, every_plan_and_batch, backend.warp_width)


def several_steps():
    for plan in PLANS:
        steps = [[random_batch(seed, sizes)] for seed, sizes in enumerate(BATCHES)]
        assert_trains_alike(shard(make_bags(), plan), make_bags(), steps)


@pytest.mark.parametrize("size", [2, 3])
def test_training_matches_one_process(size):
    ranks.run(size, several_steps)


def every_dtype():
    for dtype, output_dtype in itertools.product(lookups.FLOAT_DTYPES, repeat=2):
        batch = random_batch(0)
        weights = batch.per_sample_weights.detach().to(output_dtype).requires_grad_()
        bags = shard(make_bags(dtype=dtype, output_dtype=output_dtype), "mixed")
        assert_matches_reference(bags, batch._replace(per_sample_weights=weights))


def test_every_dtype():
    ranks.run(2, every_dtype)


def rounded_once():
    # Rounding rank 0's sum first, or float64 by way of float32, would give 256.
    for dtype, rows in (torch.bfloat16, [256, 1, 0.5, 0]), (torch.float64, [256, 1, 2**-30, 0]):
        options = {"dtype": dtype, "output_dtype": torch.bfloat16}
        bags = make_bags({"a": Table(4, 1)}, None, **options)
        bags.load_state_dict({"a_weight": torch.tensor(rows)[:, None]})
        assert shard(bags, {"a": "rows"})(*bags.pack({"a": [[0, 1, 2, 3]]})).item() == 258

        bags = make_bags({"a": Table(1, 4)}, None, **options)
        bags.load_state_dict({"a_weight": torch.tensor([rows])})
        weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        batch = bags.pack({"a": [[0]]}, {"a": weight})
        shard(bags, {"a": "columns"})(*batch).sum().backward()
        assert weight.grad.item() == 258


def test_sums_over_ranks_are_rounded_once():
    ranks.run(2, rounded_once)


def max_by_columns():
    tables = TABLES | {"items": Table(13, 4, "max", padding_idx=0), "tiny": Table(2, 3, "max")}
    bags = shard(make_bags(tables), {"items": "columns", "users": "rows"})
    for sizes in BATCHES:
        assert_matches_reference(bags, random_batch(0, sizes, weighted=False), tables)


def tied_tables():
    tables = {"a": Table(7, 5, padding_idx=0), "b": Table(7, 5, "mean", padding_idx=6)}
    features = {"a": "a", "b": "b"}
    for way in "rows", "columns":
        bags = make_bags(tables, features, dtype=torch.bfloat16)
        bags.b_weight = bags.a_weight
        with pytest.raises(ValueError, match="'a' and 'b' are tied"):
            shard(bags, {"a": way})
        shard(bags, {"a": way, "b": way})
        assert bags.a_weight is bags.b_weight
        batch = random_batch(0, 20, tables=tables, features=features)
        assert_matches_reference(bags, batch, tables, features)
        bags.reset_parameters()
        assert not whole(bags.a_weight)[[0, 6]].any()


def spare_indices():
    indices, offsets, *_ = random_batch(0)
    indices = torch.cat([indices, torch.full([3], 100 + dist.get_rank())]).int()
    weights = torch.randn(len(indices), requires_grad=True)
    bags = shard(make_bags(spare_indices=True), "mixed")
    batch = random_batch(0)._replace(
        indices=indices, offsets=offsets.int(), per_sample_weights=weights
    )
    assert_matches_reference(bags, batch)


def frozen_tables():
    bags = make_bags()
    bags.users_weight.requires_grad_(False)
    shard(bags, "rows")(*random_batch(0)).sum().backward()
    assert [weight.grad is None for weight in bags.parameters()] == [True, False, False, False]


def second_derivatives():
    results = []
    for bags in shard(make_bags(), "mixed"), make_bags():
        batch = random_batch(0)
        loss = loss_of(bags(*batch))
        (first,) = torch.autograd.grad(loss, batch.per_sample_weights, create_graph=True)
        first.square().sum().backward()
        results.append([batch.per_sample_weights.grad, *(whole(w.grad) for w in bags.parameters())])
    torch.testing.assert_close(*results)


def output_split_by_rank():
    mesh, batch = world(), random_batch(0)
    bags, single = shard(make_bags(), "mixed", mesh), make_bags()
    own_samples = DTensor.from_local(bags(*batch), mesh).redistribute(mesh, [Shard(0)]).to_local()
    own_samples.sin().sum().backward()
    single(*batch).sin().sum().backward()
    for ours, expected in zip(bags.parameters(), single.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), expected.grad)


def compiled():
    bags = shard(make_bags(), "mixed")
    bags.compile(fullgraph=True, backend="aot_eager")
    assert_matches_reference(bags, random_batch(0, 5))

    single = make_bags()
    optimizers = [SGD(model.parameters(), lr=0.1) for model in (bags, single)]
    assert_matches_reference(bags, random_batch(0, [3, 1, 0, 6]))
    for model, optimizer in zip((bags, single), optimizers, strict=True):
        step(model, optimizer, [random_batch(0, [3, 1, 0, 6])])
    assert is_lazy(bags.users_weight.grad.to_local())
    torch.testing.assert_close([whole(w) for w in bags.parameters()], list(single.parameters()))


@pytest.mark.parametrize(
    "case",
    [
        max_by_columns,
        tied_tables,
        spare_indices,
        frozen_tables,
        second_derivatives,
        output_split_by_rank,
    ],
)
def test_options_keep_their_meaning(case):
    ranks.run(3, case)


def test_it_compiles_whole():
    ranks.run(2, compiled)


class Recorder(TorchDispatchMode):
    """The operators that reach plain tensors, each with the size of its largest result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*arguments, **(keywords or {}))
        tensors = [t for t in torch.utils._pytree.tree_leaves(result) if type(t) is torch.Tensor]
        self.calls.append((operator.name(), max([t.numel() for t in tensors], default=0)))
        return result

    def sizes(self, name):
        return [size for called, size in self.calls if name in called]


def shares(source):
    tables = {"tall": Table(3001, 8, padding_idx=5), "wide": Table(1000, 25), "small": Table(9, 2)}
    plan = {"tall": "rows", "wide": "columns"}
    bags = shard(make_bags(tables, None), plan, src_data_rank=source)
    batch = random_batch(0, 4, tables=tables, features={name: name for name in tables})
    optimizer = torch.optim.Adagrad(bags.parameters())
    bags(*batch)
    with Recorder() as recorder:
        bags(*batch).sum().backward()
        optimizer.step()
    # The batch's checksums, row sums, columns, some of the output's gradient, and the sample
    # weights' gradient.
    assert recorder.sizes("c10d") == [4, 4 * 8, 4 * 9, 256, len(batch.indices)]
    with recorder:
        bags.reset_parameters()
    assert max(recorder.sizes("")) <= 1000 * 9
    held = [(w, w.grad, optimizer.state[w]["sum"]) for w in bags.parameters()]
    return [{t.to_local().untyped_storage().nbytes() // 4 for t in three} for three in held]


@pytest.mark.parametrize("source", [0, None])
def test_each_rank_holds_only_its_share_and_sends_only_outputs(source):
    most = [{1001 * 8}, {1000 * 9}, {9 * 2}]
    assert ranks.run(3, shares, source) == [most, most, [{999 * 8}, {1000 * 7}, {9 * 2}]]


def first_values():
    for plan, seed in itertools.product(PLANS, [0, dist.get_rank()]):
        bags = shard(make_bags(device="meta"), plan)
        bags.reset_parameters()
        assert all(weight.to_local().is_meta for weight in bags.parameters())
        bags.to_empty(device="cpu")
        torch.manual_seed(seed)
        bags.reset_parameters()
        assert_freshly_drawn(bags)
        assert_matches_reference(bags, random_batch(0))

    bags = make_bags()
    bags.items_weight.detach().add_(dist.get_rank())
    assert whole(shard(bags, "mixed").items_weight).equal(make_bags().items_weight)


def test_initialization():
    ranks.run(3, first_values)


def planned_again():
    bags = shard(make_bags(), "mixed")
    before = list(bags.parameters())
    shard(bags, "mixed")
    with pytest.raises(ValueError, match="'users' is already placed"):
        shard(bags, "swapped")
    assert all(old is new for old, new in zip(before, bags.parameters(), strict=True))
    with Recorder() as recorder:
        bags(*random_batch(0)).sum().backward()
    assert len(recorder.sizes("dense_emb::pool")) == 1
    assert len(recorder.sizes("dense_emb::table_gradient")) == 1
    assert not recorder.sizes("embedding")
    assert_matches_reference(bags, random_batch(0))


def test_planning_again_keeps_our_kernels_or_is_refused():
    ranks.run(2, planned_again)


def bad_batches():
    bags = shard(make_bags(), "rows")
    with pytest.raises(ValueError, match="the same batch on every rank"):
        bags(*random_batch(dist.get_rank()))
    for plan, bad_id in itertools.product(PLANS, [2, -1]):
        bags = shard(make_bags(), plan)
        with pytest.raises(IndexError, match=f"'flag'.*{bad_id}.*2 rows"):
            bags(*bags.pack({name: [[bad_id if name == "flag" else 0]] for name in FEATURES}))
        batch = random_batch(0)
        with pytest.raises(ValueError, match="closing entry"):
            bags(*batch._replace(offsets=batch.offsets[:-1]))
        with pytest.raises(TypeError, match="per_sample_weights"):
            bags(*batch._replace(per_sample_weights=batch.indices))
        assert_matches_reference(bags, batch)


def test_every_rank_refuses_a_bad_batch_and_then_goes_on():
    ranks.run(3, bad_batches)


def other_batches():
    """Each differs from the first in one way."""
    first = make_bags().pack({name: [[0, 1], [1]] for name in FEATURES})
    first = first._replace(per_sample_weights=torch.ones(12))
    ids, offsets, weights = first.indices.clone(), first.offsets.clone(), torch.ones(12)
    ids[:2], offsets[1], weights[5] = torch.tensor([2, 0]), 1, 1 + 2**-23
    variable = first._replace(batch_sizes=[2, 2, 2, 2])
    return [
        (first, first._replace(indices=ids), "indices"),
        (first, first._replace(offsets=offsets), "offsets"),
        (first, first._replace(per_sample_weights=weights), "per_sample_weights"),
        (first, first._replace(per_sample_weights=None), "per_sample_weights"),
        (first, random_batch(0, 7), "batch sizes"),
        (variable, variable._replace(batch_sizes=[1, 3, 2, 2]), "batch sizes"),
    ]


def unequal_batches():
    for plan, backend in ("mixed", None), ("none", None), ("mixed", "aot_eager"):
        bags, single = shard(make_bags(), plan), make_bags()
        if backend:
            bags.compile(fullgraph=True, backend=backend, dynamic=False)
        for first, other, part in other_batches():
            torch.testing.assert_close(bags(*first), single(*first))
            with pytest.raises(ValueError, match=f"ranks' {part}.*dense_emb.*same batch"):
                bags(*(other if dist.get_rank() else first))
        torch.compiler.reset()
        first, rank = other_batches()[0][0], dist.get_rank()
        (bags(*first).sum() * (1 + rank / 32)).backward()
        for loss in bags(*first).sum() * (1 + rank / 8), bags(*first)[rank].sum():
            with pytest.raises(ValueError, match="gradient differs from rank to rank"):
                loss.backward()


def stale_parameters():
    bags, head = make_bags(), torch.nn.Linear(4, 11)
    head.weight = bags.users_weight
    early = torch.optim.SGD(bags.parameters())
    shard(bags, "rows")(*random_batch(0)).sum().backward()
    with pytest.raises(ValueError, match="optimizer after sharding"):
        early.step()
    with pytest.raises(RuntimeError, match="Tie them after sharding"):
        head(torch.ones(4)).sum().backward()


def misuse():
    unequal_batches()
    stale_parameters()


def test_unequal_batches_and_replaced_parameters_are_refused():
    ranks.run(2, misuse)


@contextlib.contextmanager
def refused(error, match, bags):
    before = list(bags.parameters())
    with pytest.raises(error, match=match):
        yield bags
    assert all(old is new for old, new in zip(before, bags.parameters(), strict=True))


def bad_plans():
    with refused(ValueError, r"names \['user'\]", make_bags()) as bags:
        shard(bags, {"items": "rows", "user": "rows"})
    with refused(ValueError, "'max'", make_bags(TABLES | {"tiny": Table(2, 1, "max")})) as bags:
        shard(bags, "rows")
    with refused(ValueError, "sparse", make_bags(sparse=True)) as bags:
        shard(bags, "rows")
    with refused(ValueError, "2 dimensions", make_bags()) as bags:
        shard(bags, "rows", init_device_mesh("cpu", (1, 2)))
    with refused(TypeError, "Linear", torch.nn.Linear(2, 2)) as layer:
        shard(layer, "none")
    with refused(ValueError, "before fully_shard", fully_shard(make_bags(), mesh=world())) as bags:
        shard(bags, "rows")


def test_a_bad_plan_is_refused_and_changes_nothing():
    ranks.run(2, bad_plans)
    with pytest.raises(ValueError, match="'rows' or 'columns'"):
        EmbeddingBagsParallel({"users": "row"})
    with pytest.raises(TypeError, match="dict"):
        EmbeddingBagsParallel(["users"])


def without_the_style():
    by_hand = make_bags()
    by_hand.items_weight = torch.nn.Parameter(
        distribute_tensor(by_hand.items_weight, world(), [Shard(0)])
    )
    for bags in by_hand, distribute_module(make_bags(), world()):
        with pytest.raises(TypeError, match=r"needs dense_emb\.distributed\.EmbeddingBagsParallel"):
            bags(*random_batch(0))


def test_dtensor_tables_need_the_style():
    ranks.run(2, without_the_style)


def documented():
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    source = "".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL))

    def ranker():
        bags = dense_emb.EmbeddingBags({"users": dense_emb.Table(5, 2)})
        return torch.nn.ModuleDict({"bags": bags, "mlp": torch.nn.Linear(2, 1)})

    names = {"Ranker": ranker, "device": "cpu"}
    exec(re.sub(r"dist.init_process_group.*", "", source), names)
    own = list(range(1 + 2 * dist.get_rank()))
    assert list(names["in_step"](own, "empty")) == [*own, "empty", "empty"][:3]
    shard = names["model"].module.bags.users_weight.to_local()
    return shard.shape, names["bags"](*names["batch"]).shape


def test_the_documented_code_runs():
    assert ranks.run(2, documented) == [((3, 2), (1, 136)), ((2, 2), (1, 136))]


def test_dense_emb_alone_does_not_import_dtensor():
    run_script("""
        import sys
        dense_emb.EmbeddingBags({"a": dense_emb.Table(2, 2, padding_idx=0)})
        assert "torch.distributed.tensor" not in sys.modules
    """)
