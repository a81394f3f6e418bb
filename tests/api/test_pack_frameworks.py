"""A `Batch` in the loops of Accelerate and Lightning, and as a model's input."""

import pytest
import ranks
import torch
from torch.distributed.utils import _recursive_to
from torch.utils.data import DataLoader, IterableDataset

from dense_emb import Batch, EmbeddingBags, Table

SAMPLES = [[1, 2], [3], [], [], [4, 5, 6], [7], [8, 9], [0, 1, 2, 3]]


def make_bags():
    bags = EmbeddingBags({"a": Table(10, 1)})
    with torch.no_grad():
        bags.a_weight.copy_(torch.arange(10)[:, None])
    return bags


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def loader_of(bags, batch_size, arrange=lambda batch, labels: (batch, labels)):
    def collate(samples):
        return arrange(bags.pack({"a": samples}), torch.tensor([sum(bag) for bag in samples]))

    return DataLoader(Stream(), batch_size, collate_fn=collate)


def sums_under_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(dispatch_batches=False)
    accelerator, bags = Accelerator(cpu=True, dataloader_config=config), make_bags()
    model, loader = accelerator.prepare(bags, loader_of(bags, 2))
    with torch.no_grad():
        sums = [accelerator.gather_for_metrics(model(*batch)) for batch, _ in loader]
    return accelerator.num_processes, torch.cat(sums).flatten().tolist()


@pytest.mark.parametrize("size", [1, 2])
def test_accelerate_gives_every_bag_without_dispatch(size):
    pytest.importorskip("accelerate")
    results = ranks.run(size, sums_under_accelerate, fresh=True)  # accelerate keeps a global state
    assert results == [(size, [sum(bag) for bag in SAMPLES])] * size


@pytest.mark.parametrize(
    "arrange",
    [lambda b, _: b, lambda b, y: (b, y), lambda b, y: {"labels": y, "ids": b}],
    ids=["alone", "first", "last"],
)
@pytest.mark.parametrize("split_batches", [False, True])
def test_accelerate_may_not_cut_a_batch(arrange, split_batches):
    accelerate = pytest.importorskip("accelerate")
    config = accelerate.DataLoaderConfiguration(split_batches=split_batches)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    with pytest.raises(TypeError, match=r"dense_emb\.Batch.*dispatch_batches=False"):
        next(iter(accelerator.prepare(loader_of(make_bags(), 4, arrange))))


@pytest.mark.parametrize("recipe", ["batch_size", "labels-first", None])
def test_lightning_weights_an_epoch_by_samples_or_warns(recipe, tmp_path, recwarn):
    lightning = pytest.importorskip("lightning")
    lightning.pytorch.utilities.data.warning_cache.clear()
    bags = make_bags()

    class Model(lightning.LightningModule):
        def validation_step(self, batch):
            output = bags(*batch["ids"])
            self.log(
                "mean", output.mean(), batch_size=len(output) if recipe == "batch_size" else None
            )

    def arrange(ids, labels):
        return {"labels": labels, "ids": ids} if recipe == "labels-first" else {"ids": ids}

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    )
    (result,) = trainer.validate(Model(), loader_of(bags, 5, arrange), verbose=False)
    if recipe:
        assert result["mean"] == pytest.approx(sum(map(sum, SAMPLES)) / len(SAMPLES))
    else:
        assert any("batch_size=batch_size" in str(warning.message) for warning in recwarn)


def test_accelerate_lightning_and_ddp_move_a_batch():
    movers = [
        pytest.importorskip("accelerate.utils").send_to_device,
        pytest.importorskip("lightning.fabric.utilities").move_data_to_device,
        lambda inputs, device: _recursive_to(inputs, device, False)[0],
    ]
    batch = make_bags().pack({"a": SAMPLES}, {"a": SAMPLES}, variable_batch=True)
    for move in movers:
        (moved,) = move([batch], torch.device("meta"))
        assert type(moved) is Batch and moved.batch_sizes == [len(SAMPLES)]
        assert [(t.is_meta, t.shape) for t in moved[:3]] == [(True, t.shape) for t in batch[:3]]


def test_a_batch_is_a_named_tuple_also_when_compiled():
    bags = make_bags()

    def doubled(batch):
        twos = torch.full(batch.indices.shape, 2.0)
        rebuilt = Batch(offsets=batch.offsets, indices=batch[0])._replace(per_sample_weights=twos)
        return bags(*rebuilt), rebuilt

    for function in doubled, torch.compile(doubled, fullgraph=True, backend="eager"):
        output, batch = function(Batch(**bags.pack({"a": SAMPLES})._asdict()))
        assert type(batch) is Batch
        assert output.flatten().tolist() == [2 * sum(bag) for bag in SAMPLES]
