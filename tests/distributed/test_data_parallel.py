"""`EmbeddingBags` under DDP and FSDP2, where each rank has a batch of its own."""

from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from parallel_models import (
    assert_freshly_drawn,
    assert_trains_alike,
    loss_of,
    make_bags,
    random_batch,
    shard,
    whole,
    world,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import dense_emb

# By step, then rank. Rank 1 meets an empty variable batch, and rank 0 an empty fixed one.
SIZES = [
    [[3, 1, 0, 6], [1, 4, 2, 2], [0, 2, 5, 1]],
    [[2, 2, 1, 1], [0, 0, 0, 0], [1, 0, 0, 3]],
    [0, 4, 7],
]


def batches_of_step(size):
    return [
        [random_batch(10 * step + rank, by_rank[rank]) for rank in range(size)]
        for step, by_rank in enumerate(SIZES)
    ]


def under_ddp(bags):
    return DistributedDataParallel(bags)


def under_fsdp(bags, **options):
    return fully_shard(bags, mesh=world(), **options)


def trains_alike(wrap):
    for tied in False, True:
        models = make_bags(), make_bags()
        for bags in models if tied else ():
            bags.unread_weight = bags.items_weight
        steps = batches_of_step(dist.get_world_size())
        assert_trains_alike(wrap(models[0]), models[1], steps, dist.get_rank())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("wrap", [under_ddp, under_fsdp])
def test_training_matches_one_process(wrap, size):
    ranks.run(size, trains_alike, wrap)


def sparse_gradients():
    batch = random_batch(dist.get_rank())
    model = under_ddp(make_bags(sparse=True))
    with pytest.raises(ValueError, match=r"DistributedDataParallel.*sparse=False"):
        model(*batch)
    with torch.no_grad():
        assert model(*batch).equal(make_bags()(*batch))
    with pytest.raises(RuntimeError, match="Sparse"):
        under_fsdp(make_bags(sparse=True))(*batch).sum().backward()

    model = under_ddp(dense_emb.EmbeddingBag(4, 1, sparse=True))
    model(torch.tensor([[dist.get_rank()]])).sum().backward()
    assert model.module.weight.grad.is_sparse
    assert model.module.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 0]

    on_nccl = [model, under_ddp(dense_emb.Embedding(4, 1, sparse=True))]
    for name in "nccl", "cuda:gloo,cpu:nccl":
        with (
            mock.patch.object(dist, "get_backend", return_value=name),
            mock.patch.object(dist, "get_backend_config", return_value=name),
        ):
            for refused in on_nccl:
                with pytest.raises(ValueError, match=r"nccl has no sparse.*False.*dense_emb"):
                    refused(torch.tensor([[0]]))
    with mock.patch.object(dist, "get_backend", return_value="undefined"):
        assert model(torch.tensor([[0]])).shape == (1, 1)


def test_sparse_gradients_are_refused_where_they_cannot_be_reduced():
    ranks.run(2, sparse_gradients)


def from_meta():
    for seed in 0, dist.get_rank():
        bags = under_fsdp(make_bags(device="meta"))
        bags.to_empty(device="cpu")
        torch.manual_seed(seed)
        bags.reset_parameters()
        assert_freshly_drawn(bags)
    single = make_bags()
    single.load_state_dict({name: whole(table) for name, table in bags.state_dict().items()})
    assert_trains_alike(bags, single, batches_of_step(3), dist.get_rank())
    return [weight.to_local().shape[0] for weight in bags.parameters()]


def test_fsdp_starts_from_the_meta_device_and_holds_a_share():
    assert ranks.run(3, from_meta) == [[4, 5, 1, 2], [4, 5, 1, 2], [3, 3, 0, 1]]


def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    bags, single = under_fsdp(make_bags(), mp_policy=policy), make_bags().bfloat16()
    gradients = []
    for rank, batch in enumerate(batches_of_step(2)[0]):
        # FSDP2 casts floating-point inputs too.
        expected = single(*batch._replace(per_sample_weights=batch.per_sample_weights.bfloat16()))
        gradients.append(torch.autograd.grad(loss_of(expected), list(single.parameters())))
        if rank == dist.get_rank():
            output = bags(*batch)
            torch.testing.assert_close(output, expected, rtol=0, atol=0)
    loss_of(output).backward()
    for weight, first, second in zip(bags.parameters(), *gradients, strict=True):
        assert weight.dtype == torch.float32
        torch.testing.assert_close(whole(weight.grad), (first.float() + second.float()) / 2)


def test_fsdp_mixed_precision():
    ranks.run(2, mixed_precision)


def two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    # FSDP2 cannot reduce an empty gradient, so these plans leave no shard empty.
    for plan in {"users": "rows", "items": "columns"}, "swapped":
        bags = fully_shard(shard(make_bags(), plan, mesh["tp"]), mesh=mesh["dp"])
        assert_trains_alike(bags, make_bags(), batches_of_step(2), mesh.get_local_rank("dp"))

        bags = fully_shard(shard(make_bags(device="meta"), plan, mesh["tp"]), mesh=mesh["dp"])
        bags.to_empty(device="cpu")
        torch.manual_seed(dist.get_rank())
        bags.reset_parameters()
        assert_freshly_drawn(bags)


def test_fsdp_over_the_style():
    ranks.run(4, two_dimensions)
