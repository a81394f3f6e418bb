"""Times a training step under our TorchRec sharder and under TorchRec's own, on CPU ranks.

Both update their tables in the backward. Each rank has one thread and batches of its own.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingPlan

import dense_emb.torchrec

from ..harness import Contest, Run
from ..inputs import Sample, own_samples
from ..loss import training
from ..reference import relative_error, require_close
from ..timing import Step
from ..workloads import Workload
from .step import EPS, LR

CPU = torch.device("cpu")
RULES = {
    "sgd": (torch.optim.SGD, {"lr": LR}),
    "adagrad": (torch.optim.Adagrad, {"lr": LR, "eps": EPS}),
    "rowwise": (torchrec.optim.RowWiseAdagrad, {"lr": LR, "eps": EPS}),
}
CONTENDERS = [
    (dense_emb.torchrec.EmbeddingBagCollection, dense_emb.torchrec.EmbeddingBagCollectionSharder),
    (torchrec.EmbeddingBagCollection, embeddingbag.EmbeddingBagCollectionSharder),
]


class Trainer:
    """One contender's sharded tables, which start as zeros."""

    def __init__(self, contender: tuple[type, type], workload: Workload, rule: str, way: str):
        collection, sharder = contender[0], contender[1]()
        self.keys = [f"t{number}" for number in range(len(workload.features))]
        tables = [
            torchrec.EmbeddingBagConfig(f.rows, f.width, key, init_fn=nn.init.zeros_)
            for key, f in zip(self.keys, workload.features, strict=True)
        ]
        bags = collection(tables, device=torch.device("meta"))
        kind, options = RULES[rule]
        _apply_optimizer_in_backward(kind, bags.parameters(), dict(options))
        places = {
            key: sharding_plan.table_wise(number % dist.get_world_size())
            if way == "table_wise"
            else sharding_plan.row_wise()
            for number, key in enumerate(self.keys)
        }
        plan = sharding_plan.construct_module_sharding_plan(
            bags, places, sharder, device_type="cpu"
        )
        self.model = DistributedModelParallel(
            bags, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    def forward(self, sample: Sample) -> torchrec.KeyedTensor:
        ids, lengths, _ = sample
        return self.model(torchrec.KeyedJaggedTensor(self.keys, ids, lengths=lengths)).wait()

    def step(self, samples: list[Sample]) -> Step:
        pairs = [(sample, [sample[2]]) for sample in samples]
        return training(lambda sample: [self.forward(sample).values()], pairs)

    def output_after_a_step(self, sample: Sample) -> Tensor:
        """By key, since the contenders order their columns differently."""
        pooled = self.forward(sample)
        torch.cat([pooled[key] for key in self.keys], dim=1).backward(sample[2])
        with torch.no_grad():
            pooled = self.forward(sample)
            return torch.cat([pooled[key] for key in self.keys], dim=1)


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    samples, way = own_samples(workload), run.options.sharding
    for rule in run.options.fused:
        ours, theirs = (Trainer(contender, workload, rule, way) for contender in CONTENDERS)
        outputs = ours.output_after_a_step(samples[0]), theirs.output_after_a_step(samples[0])
        require_close("Beside TorchRec's, our first step", relative_error(*outputs, torch.float32))
        yield Contest(f"{rule}, {way}", ours.step(samples), {"torchrec": theirs.step(samples)})
        del ours, theirs  # before the next tables are made
