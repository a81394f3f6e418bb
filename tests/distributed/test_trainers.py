"""Lightning's and Accelerate's DDP, with `distribute_tables`, train as one process does."""

import pytest
import ranks
import torch
import torch.distributed as dist
from distributed_tables import OPTIONS, SHARDS, Model, Twin, batch, whole_state
from training import Reference, is_lazy

from dense_emb import optim
from dense_emb.distributed import distribute_tables

SEEDS, MAX_NORM = range(4), 2.0  # two steps, of two batches each


def new_model():
    torch.manual_seed(0)
    return Model()


def assert_trained_as_one_process(model):
    twin, size = Twin(new_model().state_dict()), dist.get_world_size()
    optimizer = Reference(optim.RowwiseAdagrad, twin.parameters(), **OPTIONS)
    for seed in SEEDS:
        (sum(twin(*batch(seed, rank)) for rank in range(size)) / size / 2).backward()
        if seed % 2:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(
        whole_state(model), whole_state(twin), check_dtype=False, rtol=1e-5, atol=1e-5
    )


def under_accelerate(plan):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = distribute_tables(new_model(), SHARDS[plan])
    optimizer = optim.RowwiseAdagrad(model.parameters(), **OPTIONS)
    wrapped, optimizer = accelerator.prepare(model, optimizer)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    for seed in SEEDS:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(*batch(seed, dist.get_rank())))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(wrapped.parameters(), MAX_NORM)
            assert is_lazy(model.bags.long_weight.grad)
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_as_one_process(model)


def under_lightning(plan, folder):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Started(LightningEnvironment):
        creates_processes_externally, main_port = True, 0  # the ranks have their group already

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def setup(self, stage):
            distribute_tables(self, [f"model.{name}" for name in SHARDS[plan]])

        def training_step(self, seed):
            return self.model(*batch(seed, self.global_rank))

        def on_before_optimizer_step(self, optimizer):
            assert is_lazy(self.model.bags.long_weight.grad)

        def configure_optimizers(self):
            return optim.RowwiseAdagrad(self.parameters(), **OPTIONS)

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        plugins=[Started()],
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=MAX_NORM,
        barebones=True,
    )
    trainer.fit(module, SEEDS)
    assert_trained_as_one_process(module.model)
    path = folder / "last.ckpt"
    if plan == "replicated":
        trainer.save_checkpoint(path)
        assert torch.load(path)["state_dict"]["model.sequence.weight"].equal(
            module.model.sequence.weight
        )
    elif dist.get_rank() == 0:  # the rank that Lightning saves on
        trainer.strategy.barrier = lambda *_: None
        with pytest.raises(RuntimeError, match="only this rank's rows"):
            trainer.save_checkpoint(path)
        assert not path.exists()


@pytest.mark.parametrize("plan", ["replicated", "mixed"])
def test_accelerate(plan):
    pytest.importorskip("accelerate")
    ranks.run(2, under_accelerate, plan, fresh=True)


@pytest.mark.parametrize("plan", ["replicated", "mixed"])
def test_lightning(plan, tmp_path):
    pytest.importorskip("lightning")
    ranks.run(2, under_lightning, plan, tmp_path, fresh=True)
