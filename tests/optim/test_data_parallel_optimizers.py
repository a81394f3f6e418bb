"""Under DDP, FSDP and ZeRO the optimizers give one process's result, or refuse."""

import copy
import itertools

import pytest
import ranks
import torch
import torch.distributed as dist
from lookups import same_bits
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import OPTIMIZERS, Model, Reference, Twin, assert_close, assert_same_parameters

from dense_emb import compat, optim

WRAPPERS = (
    DistributedDataParallel,
    lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    fully_shard,
)


def options_of(kind, weight_decay=0.1):
    return {"lr": 0.1, "weight_decay": weight_decay} | ({} if kind is optim.SGD else {"eps": 0.05})


def new_model():
    torch.manual_seed(0)
    model = Model()
    return model, Twin(model)


def reload(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())


def train_beside(twin, reference, wrapped, optimizer, after_step=reload):
    for step in range(3):
        wrapped(*twin.batch(2 * step + dist.get_rank())).backward()
        (sum(twin(*twin.batch(2 * step + rank)) for rank in range(2)) / 2).backward()
        for one in optimizer, reference:
            one.step()
            one.zero_grad(set_to_none=step == 0)
        after_step(optimizer)


def train_under_ddp_and_fsdp2():
    for wrap, kind, optimizer_first in itertools.product(WRAPPERS, OPTIMIZERS, [False, True]):
        model, twin = new_model()
        if optimizer_first:  # as in Accelerate
            optimizer = kind(model.parameters(), **options_of(kind))
            wrapped = wrap(model)
            optimizer.param_groups[0]["params"] = list(wrapped.parameters())
        else:
            wrapped = wrap(model)
            optimizer = kind(wrapped.parameters(), **options_of(kind))
        train_beside(
            twin, Reference(kind, twin.parameters(), **options_of(kind)), wrapped, optimizer
        )
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(ours.full_tensor() if wrap is fully_shard else ours, theirs)


def train_under_fsdp1(kind, weight_decay, optimizer_first, **how):
    model, twin = new_model()
    options = options_of(kind, weight_decay)
    optimizer = kind(model.parameters(), **options) if optimizer_first else None
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **how)
    optimizer = optimizer or kind(wrapped.parameters(), **options)

    def reload_whole(optimizer):
        saved = FullyShardedDataParallel.optim_state_dict(wrapped, optimizer)
        optimizer.load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(wrapped, optimizer, saved)
        )

    after_step = reload if "sharding_strategy" in how else reload_whole
    train_beside(
        twin, Reference(kind, twin.parameters(), **options), wrapped, optimizer, after_step
    )
    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_same_parameters(model, twin)


def train_or_refuse_under_fsdp1():
    for kind, weight_decay in itertools.product(OPTIMIZERS, [0, 0.1]):
        for original, optimizer_first in (False, False), (True, False), (True, True):
            arguments = kind, weight_decay, optimizer_first
            if kind in (optim.SGD, optim.Adagrad) and not weight_decay:
                train_under_fsdp1(*arguments, use_orig_params=original)
            else:
                with pytest.raises(ValueError, match=r"dense_emb.* whole rows.* flattened"):
                    train_under_fsdp1(*arguments, use_orig_params=original)
        unsharded = {"use_orig_params": True, "sharding_strategy": ShardingStrategy.NO_SHARD}
        train_under_fsdp1(kind, weight_decay, False, **unsharded)


def train_or_refuse_fbgemms_flat_parameter():
    def fsdp1(module):
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)

    batch = torch.tensor([0, 2, 1, 3]), torch.tensor([0, 2, 4])
    for wrap, kind in itertools.product([fully_shard, fsdp1], OPTIMIZERS):
        whole = compat.DenseTableBatchedEmbeddingBagsCodegen([(5, 3), (4, 5)], use_cpu=True)
        wrapped = wrap(copy.deepcopy(whole))
        if kind not in (optim.SGD, optim.Adagrad):
            with pytest.raises(ValueError, match="needs whole rows"):
                kind(wrapped.parameters())
            continue
        for module in whole, wrapped:
            optimizer = kind(module.parameters(), lr=0.1)
            module(*batch).square().sum().backward()
            optimizer.step()
        assert_close(wrapped(*batch), whole(*batch))


def train_under_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def whole_state(optimizer):
        optimizer.consolidate_state_dict(to=0)
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        return copy.deepcopy(saved[0])

    def steps(model, optimizer, seeds):
        for seed in seeds:
            optimizer.zero_grad()
            model(*model.batch(seed)).backward()
            optimizer.step()

    for kind, as_views in itertools.product(OPTIMIZERS, [False, True]):
        model, twin = new_model()
        options = options_of(kind)
        how = {"optimizer_class": kind, "parameters_as_bucket_view": as_views, **options}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), **how)
        reference, wrapped = Reference(kind, twin.parameters(), **options), WRAPPERS[0](model)
        train_beside(
            twin, reference, wrapped, optimizer, lambda o: o.load_state_dict(whole_state(o))
        )
        assert_same_parameters(model, twin)

        # Each rank numbers its own parameters, and so its random bits, from the start.
        model = new_model()[0].bfloat16()
        for _ in range(2):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), **how)
            steps(model, optimizer, [0, 1])
        resumed = copy.deepcopy(model)
        loaded = ZeroRedundancyOptimizer(resumed.parameters(), **how)
        loaded.load_state_dict(whole_state(optimizer))
        steps(model, optimizer, [2, 3])
        steps(resumed, loaded, [2, 3])
        assert all(map(same_bits, model.parameters(), resumed.parameters()))
        replicas = [None, None]
        dist.all_gather_object(replicas, list(model.parameters()))
        assert all(map(same_bits, *replicas))


def train_under_each():
    train_under_ddp_and_fsdp2()
    train_or_refuse_under_fsdp1()
    train_or_refuse_fbgemms_flat_parameter()
    train_under_zero()


def test_two_ranks_train_as_one_process():
    pytest.importorskip("numpy")
    ranks.run(2, train_under_each)
