"""`distribute_tables` gives what one process gives on all ranks' batches."""

import contextlib
import copy
import io
import os
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_tables import (
    OPTIONS,
    SHARDS,
    Model,
    Pair,
    assert_same_on_every_rank,
    batch,
    whole,
    whole_state,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from training import OPTIMIZERS, assert_close, is_lazy

import dense_emb
from dense_emb import Table, compat, optim
from dense_emb._runtime import libraries, simulator
from dense_emb.distributed import distribute_tables

PLANS = pytest.mark.parametrize("plan", SHARDS)


def tables_are_lazy(model):
    return all(is_lazy(p.grad) for p in [*model.bags.parameters(), model.sequence.weight])


def accumulating_and_clipping(pair):
    for step, order in enumerate([2, "inf", 1]):
        with pair.wrapped.no_sync() if step % 2 else contextlib.nullcontext():
            pair.backward(2 * step)
        pair.backward(2 * step + 1)
        norm = clip_grad_norm_(pair.model.parameters(), 2.0, order)
        assert_close(norm, clip_grad_norm_(pair.twin.parameters(), 2.0, order))
        assert tables_are_lazy(pair.model)
        pair.step()


def scaling_between_passes_and_zeroing_in_place(pair):
    for seed in range(3):
        pair.backward(seed)
        for parameter in *pair.model.parameters(), *pair.twin.parameters():
            parameter.grad.mul_(0.5) if seed else parameter.grad.zero_()
    for ours, theirs in zip(pair.model.parameters(), pair.twin.parameters(), strict=True):
        assert_close(whole(ours.grad.abs().sum()), theirs.grad.abs().sum())
    pair.step()


def an_overflow_on_one_rank(pair):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**70)
    bags, ids = batch(0, 0)
    pooled = pair.model.pool(bags)[:, :3].sum() * (torch.inf if dist.get_rank() == 0 else 1)
    scaler.scale(pooled + pair.model.read(ids).sum()).backward()
    scaler.step(pair.optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**69
    pair.optimizer.zero_grad()
    pair.backward(2, factor=scaler.scale(torch.ones(())))
    scaler.step(pair.optimizer)
    pair.optimizer.zero_grad()
    pair.step()


def checkpointing(pair):
    pool = pair.model.pool
    one = torch.ones((), requires_grad=True)
    for reentrant in False, True:
        pair.model.pool = lambda bags, reentrant=reentrant: checkpoint(
            lambda x: pool(bags) * x, one, use_reentrant=reentrant
        )
        pair.backward(3)
        pair.step()


LOOPS = [
    accumulating_and_clipping,
    scaling_between_passes_and_zeroing_in_place,
    an_overflow_on_one_rank,
    checkpointing,
]


def in_each_loop(plan):
    for kind, loop in zip(OPTIMIZERS[1:] + OPTIMIZERS[2:3], LOOPS, strict=True):
        pair = Pair(plan, kind)
        pair.check()
        loop(pair)
        pair.check()


def with_torchs_optimizers(plan):
    for kind, options in (
        (torch.optim.Adam, {"eps": 0.1, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.5, "foreach": True}),
    ):
        pair = Pair(plan)
        groups = [{"params": [parameter]} for parameter in pair.model.parameters()]
        pair.optimizer = kind(groups, lr=0.05, **options)
        pair.reference = kind(pair.twin.parameters(), lr=0.05, **options)
        for seed in range(4):
            pair.backward(seed)
            if seed % 2:
                assert not is_lazy(pair.model.bags.long_weight.grad)
                for side in pair.model, pair.twin:
                    clip_grad_norm_(side.parameters(), 2.0)
                    nn.utils.clip_grad_value_(side.parameters(), 0.1)
                pair.step()
        pair.check()


def with_16_bits_and_compiled(plan):
    pair = Pair(plan, dtype=torch.bfloat16)
    pair.backward(2)
    pair.step()
    pair.check(tolerance=2**-7)

    torch.compiler.reset()
    pair = Pair(plan)
    pair.model.bags.compile(backend="aot_eager", fullgraph=plan == "replicated")
    pair.model.sequence.compile(backend="aot_eager")
    pair.backward(2)
    assert tables_are_lazy(pair.model)
    pair.step()
    pair.check()


def with_weights_variable_batches_and_ties(plan):
    def make():
        tables = {"a": Table(9, 2, "mean", 4), "b": Table(9, 2, "mean", 4), "c": Table(5, 3)}
        bags = dense_emb.EmbeddingBags(tables, spare_indices=True)
        bags.b_weight = bags.a_weight
        return bags

    def loss(bags, rank):
        sizes = [[1, rank], [2, 0], [0, 1]]
        offsets = torch.arange(5 + rank) * 2
        ids = (torch.arange(int(offsets[-1]) + 3) * (rank + 2)) % 5
        weights = torch.linspace(-1, 2, len(ids), dtype=bags.a_weight.dtype).requires_grad_()
        output = bags(ids, offsets, weights, sizes)
        (output * torch.arange(len(output))).square().sum().backward()
        return output, weights.grad

    torch.manual_seed(0)
    bags, rank, size = make(), dist.get_rank(), dist.get_world_size()
    twin = copy.deepcopy(bags).double()
    shard = {"replicated": [], "mixed": ["b_weight"], "sharded": ["a_weight", "c_weight"]}[plan]
    _optimizer = optim.SGD(distribute_tables(bags, shard).parameters())
    assert bags.a_weight is bags.b_weight
    results, expected = loss(bags, rank), [loss(twin, other) for other in range(size)]
    torch.testing.assert_close(results, expected[rank], check_dtype=False, rtol=1e-5, atol=1e-4)
    for ours, theirs in zip(bags.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(
            whole(ours.grad), theirs.grad.float() / size, rtol=1e-5, atol=1e-4
        )


def with_a_growing_replica(plan):
    tables = {"grows": Table(2, 1), "other": Table(4, 1)}
    bags = distribute_tables(dense_emb.EmbeddingBags(tables), ["other_weight"] * bool(SHARDS[plan]))
    optimizer, rank, size = (
        optim.Adagrad(bags.parameters(), 1),
        dist.get_rank(),
        dist.get_world_size(),
    )
    torch.manual_seed(rank)
    bags.resize("grows", 2 + size, optimizer)
    before = bags.grows_weight.detach().clone()
    assert_same_on_every_rank({"grows": before})
    bags(*bags.pack({"grows": [2 + rank], "other": [0]})).sum().backward()
    optimizer.step()
    assert_close((before - bags.grows_weight).flatten(), [0, 0] + [1] * size)


def on_a_back_end(warp_width, cases, plan):
    simulator.simulate(warp_width)
    for case in cases:
        case(plan)


@PLANS
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("warp_width", [None, 32], ids=["cpu", "sim32"])
def test_the_loop_stays_the_users(plan, size, warp_width):
    if warp_width and "sim" not in libraries.built():
        pytest.skip("the simulator was not built")
    cases = [in_each_loop, with_16_bits_and_compiled, with_weights_variable_batches_and_ties]
    ranks.run(size, on_a_back_end, warp_width, [*cases, with_a_growing_replica], plan)


@PLANS
def test_torchs_optimizers(plan):
    ranks.run(3, with_torchs_optimizers, plan)


def replicas():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.ModuleDict(
        {
            "bags": dense_emb.EmbeddingBags({"a": Table(50, 1, init_std=0)}),
            "flat": compat.DenseTableBatchedEmbeddingBagsCodegen([(3, 1), (4, 2)], use_cpu=True),
            "grows": dense_emb.EmbeddingBags({"a": Table(2, 1)}),
            "layer": nn.Linear(1, 1),
        }
    )
    table = distribute_tables(model).bags.a_weight
    optimizer = optim.SGD([table, model.flat.weights, model.grows.a_weight], lr=1)

    def look_up(*ids):
        return model.bags(torch.tensor(ids), torch.tensor([0, len(ids)])).sum()

    if rank == 0:  # evaluation needs no other rank
        with torch.no_grad():
            look_up(1)
    (look_up(1, 2, 2) if rank == 0 else model.layer.bias.sum()).backward()  # unused on rank 1
    assert is_lazy(table.grad)
    assert model.flat.weights.grad is None
    (look_up(3) + (4 * table[5].sum() if rank == 1 else 0)).backward()  # a penalty on rank 1
    look_up(6 + rank).backward()
    assert_close(table.grad[:8, 0], [0, 0.5, 1, 1, 0, 2, 0.5, 0.5])

    before = model.flat.weights.detach().clone()
    model.flat(torch.tensor([rank, 3]), torch.tensor([0, 1, 2])).sum().backward()
    optimizer.step()
    assert_close(before - model.flat.weights, [0.5, 0.5, 0, 0, 0, 0, 0, 0, 0, 1, 1])

    optimizer.zero_grad()
    model.grows.resize("a", 9, optimizer)
    model.grows(torch.tensor([7 + rank]), torch.tensor([0, 1])).sum().backward()
    assert_close(model.grows.a_weight.grad[6:, 0], [0, 0.5, 0.5])
    model.bags.a_weight = table = nn.Parameter(torch.randn(50, 1))
    look_up(rank).backward()
    assert_close(table.grad[:3, 0], [0.5, 0.5, 0])
    del model["layer"]
    assert_same_on_every_rank(whole_state(model))
    scripted = torch.jit.script(dense_emb.to_torch(model.bags))
    assert_close(scripted(torch.tensor([4]), torch.tensor([0, 1])), table[4:5])

    bag = distribute_tables(dense_emb.EmbeddingBag(9, 1))
    bag.extra = nn.Parameter(torch.ones(()))  # the table is the wrapped module's own parameter
    bag.register_forward_hook(lambda module, _, output: output * module.extra)
    _optimizer, wrapped = optim.SGD(bag.parameters()), DistributedDataParallel(bag)
    wrapped(torch.tensor([[rank]])).sum().backward()
    assert is_lazy(bag.weight.grad)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_replicas_that_are_unused_penalised_flat_grown_or_replaced():
    ranks.run(2, replicas)


def from_meta(plan):
    torch.manual_seed(0)  # so that shards would be equal if each rank drew as the others do
    model = distribute_tables(Model(device="meta"), SHARDS[plan]).to_empty(device="cpu")
    for module in model.children():
        module.reset_parameters()
    return model, optim.SparseAdam(model.parameters(), **OPTIONS)


def resume(plan, folder, save):
    model, optimizer = from_meta(plan)
    first = whole_state(model)
    assert_same_on_every_rank(first)
    assert len(first["sequence.weight"].unique()) == 59
    assert not first["sequence.weight"][20].any()

    def step(seed):  # one batch on all ranks, so that their number does not matter
        model(*batch(seed, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()

    if save:
        step(0)
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    if save:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    at_checkpoint = copy.deepcopy(whole_state(model))
    step(2)
    return at_checkpoint, whole_state(model)


def die(plan, folder, in_a_save):
    model, _ = from_meta(plan)
    loss = model(*batch(0, 0))
    if dist.get_rank() == 1 and not in_a_save:
        os._exit(0)
    loss.backward()
    if dist.get_rank() == 1:
        dcp.FileSystemWriter.write_data = lambda *_: os._exit(0)
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def test_a_checkpoint_moves_between_plans_and_ranks_and_outlives_a_killed_rank(tmp_path):
    pytest.importorskip("numpy")
    saved, stepped = ranks.run(2, resume, "mixed", tmp_path / "first", True)[0]
    for in_a_save in False, True:
        with pytest.raises(AssertionError):  # and no TimeoutError
            ranks.run(2, die, "mixed", tmp_path / "second", in_a_save, fresh=True)
    assert not (tmp_path / "second" / ".metadata").exists()
    for size, plan in (2, "mixed"), (1, "replicated"), (3, "sharded"):
        loaded, again = ranks.run(size, resume, plan, tmp_path / "first", False)[0]
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        torch.testing.assert_close(again, stepped, **({"rtol": 0, "atol": 0} if size == 2 else {}))


def misuse():
    rank = dist.get_rank()

    def refuses(words, model=None, shard=(), error=ValueError):
        with pytest.raises(error, match=words):
            distribute_tables(Model() if model is None else model, shard)

    refuses("the same shard on every rank", shard=SHARDS["mixed"][:rank])
    refuses("shard names" if rank else "rank 1 raised", shard=["x"] * rank, error=Exception)
    refuses("must be a list", shard="bags.long_weight", error=TypeError)
    refuses("no table", nn.Embedding(2, 2))
    refuses("sparse=True", dense_emb.Embedding(2, 2, sparse=True))
    refuses("max_norm", dense_emb.Embedding(2, 2, max_norm=1.0))
    refuses("before DistributedDataParallel", DistributedDataParallel(Model()))
    refuses("already distributed", distribute_tables(Model()), ["bags.long_weight"])
    refuses("already distributed", distribute_tables(Model()).bags)
    refuses("added after", distribute_tables(nn.Sequential(Model())).append(Model()))
    tied = nn.Sequential(dense_emb.Embedding(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    refuses("tied to the layer", tied, ["0.weight"])

    model = Model()
    distribute_tables(model.bags)
    with pytest.raises(RuntimeError, match="would still reduce a table"):
        DistributedDataParallel(model)(*batch(0, 0))
    with pytest.raises(RuntimeError, match="is a copy"):
        DistributedDataParallel(copy.deepcopy(distribute_tables(Model())))(*batch(0, 0))

    model = Model()
    early = optim.SGD(model.parameters())
    distribute_tables(model, ["sequence.weight"])
    table, ids = model.sequence.weight, torch.tensor([1])
    model.sequence(ids).sum().backward()
    with pytest.raises(ValueError, match="optimizer after sharding"):
        early.step()
    with pytest.raises(
        IndexError if rank else RuntimeError, match="30" if rank else "rank 1 raised"
    ):
        model.sequence(ids * 30**rank)
    with pytest.raises(RuntimeError, match="but not on rank"):
        model.sequence(ids) if rank else model.pool(batch(0, 0)[0]).sum().backward()
    with pytest.raises(NotImplementedError, match="Call backward"):
        torch.autograd.grad(model.sequence(ids).sum(), table)
    with pytest.raises(RuntimeError, match="such as a penalty"):
        table.square().sum().backward()
    for saved in model, model.state_dict():
        with pytest.raises(RuntimeError, match="only this rank's rows"):
            torch.save(saved, io.BytesIO())

    model = distribute_tables(Model())
    optimizer = optim.SGD(model.sequence.parameters())
    model.sequence.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match="Step after the backward"):
        model.sequence(ids).sum().backward()


def test_misuse_raises_on_every_rank():
    ranks.run(2, misuse)


def four_rows(*shard):
    return distribute_tables(dense_emb.Embedding(4, 1), shard)


def what_could_part_the_ranks_silently():
    rank, ids = dist.get_rank(), torch.tensor([0])

    def fail(_):
        raise MemoryError

    for shard in [], ["weight"]:
        model, factor = four_rows(*shard), torch.ones(1, requires_grad=True).clone()
        factor.register_hook(fail)
        with pytest.raises(MemoryError):
            (factor * model(ids)).sum().backward()
        model.zero_grad()
        model(ids + 3).sum().backward()
        assert whole(model.weight.grad).flatten().tolist() == [0, 0, 0, 1]

        two_models = four_rows(*shard), four_rows(*shard)
        with pytest.raises(RuntimeError, match="but not on rank"):
            two_models[rank](ids).sum().backward()
    with pytest.raises(RuntimeError, match="copy of one whose tables"):
        copy.deepcopy(model)(ids)

    model(ids).add_(1).sum().backward()  # the output may be changed in place

    model = four_rows()
    nn.init.constant_(model.weight, rank)
    with pytest.raises(RuntimeError, match="differs from rank to rank"):
        model(ids).sum().backward()

    model = distribute_tables(Model())
    nn.init.constant_(model.sequence.weight, rank + 7)  # as if rank 0 alone had loaded it
    wrapped = DistributedDataParallel(model)
    wrapped(*batch(0, 0)).backward()
    assert (model.sequence.weight == 7).all()
    with torch.no_grad():
        assert copy.deepcopy(wrapped)(*batch(0, 0)) == model(*batch(0, 0))
    with pytest.raises(NotImplementedError, match="empty batches"), wrapped.join():
        wrapped(*batch(0, 0))

    model = distribute_tables(Model())
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match="the mesh of DDP's process_group"):
        DistributedDataParallel(model, process_group=alone)(*batch(0, 0))
    model.sequence = nn.Embedding(30, 2)
    with pytest.raises(RuntimeError, match="was replaced"):
        DistributedDataParallel(model)(*batch(0, 0))


def test_failed_passes_several_models_and_changes_after_the_call():
    ranks.run(2, what_could_part_the_ranks_silently, fresh=True)


def traffic(rows, shard):
    """The bytes of each collective of a step."""
    sizes, sent = [], dist.all_to_all_single
    tables = {f"t{n}": Table(rows, 4) for n in range(6)}
    bags = distribute_tables(
        dense_emb.EmbeddingBags(tables), [f"t{n}_weight" for n in range(shard)]
    )
    _optimizer = optim.SGD(bags.parameters())
    given = torch.arange(600) % 10 * (rows // 10), torch.arange(61) * 10
    bags(*given).sum().backward()  # the first also compares the replicas
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_to_all_single", lambda *a, **k: sizes.append(a[1].nbytes) or sent(*a, **k)
        )
        patch.delattr(dist, "all_reduce")
        bags(*given).sum().backward()
    return sizes


def few_collectives_whose_size_follows_the_batch():
    for shard, collectives in (0, 2), (1, 5), (6, 5):
        small, large = traffic(1000, shard), traffic(9000, shard)
        assert len(small) == collectives
        assert sum(large) <= sum(small) + 128  # the digits of the tables' sizes


def told_once():
    for rows, told in ((1 << 22) - 1, 0), (1 << 22, 1):
        model = dense_emb.Embedding(rows, 1)
        wrapped, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                wrapped(torch.tensor([1])).sum().backward()
                optimizer.step()
        assert ["distribute_tables(model)" in str(w.message) for w in caught] == [True] * told


def test_what_is_sent_and_what_a_user_of_plain_ddp_is_told():
    ranks.run(2, few_collectives_whose_size_follows_the_batch)
    ranks.run(2, told_once)
