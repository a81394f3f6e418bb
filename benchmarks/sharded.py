"""Times a training step under our TorchRec sharder and under TorchRec's own, on CPU ranks.

python -m benchmarks.sharded
python -m benchmarks.sharded --sharding row_wise --workloads uniform text

Both update their tables in the backward. Each rank has one thread and batches of its own.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingPlan

import dense_emb.torchrec

from .inputs import join_inputs, join_outputs, make_batches
from .loss import backward, fresh
from .options import positive
from .report import describe_machine
from .training import EPS, LR
from .workloads import Workload, large

CPU = torch.device("cpu")
BATCHES = 4  # on each rank
RULES = {
    "sgd": (torch.optim.SGD, {"lr": LR}),
    "adagrad": (torch.optim.Adagrad, {"lr": LR, "eps": EPS}),
    "rowwise": (torchrec.optim.RowWiseAdagrad, {"lr": LR, "eps": EPS}),
}
CONTENDERS = [
    (dense_emb.torchrec.EmbeddingBagCollection, dense_emb.torchrec.EmbeddingBagCollectionSharder),
    (torchrec.EmbeddingBagCollection, embeddingbag.EmbeddingBagCollectionSharder),
]

Sample = tuple[Tensor, Tensor, Tensor]  # ids, lengths and the output's gradient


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

    def step(self, sample: Sample) -> None:
        backward([self.forward(sample).values()], fresh([sample[2]]))

    def output_after_a_step(self, sample: Sample) -> Tensor:
        """By key, since the contenders order their columns differently."""
        pooled = self.forward(sample)
        torch.cat([pooled[key] for key in self.keys], dim=1).backward(sample[2])
        with torch.no_grad():
            pooled = self.forward(sample)
            return torch.cat([pooled[key] for key in self.keys], dim=1)


def own_samples(workload: Workload) -> list[Sample]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    samples = []
    for batch in make_batches(workload, CPU, BATCHES * ranks)[rank::ranks]:
        ids, offsets, _ = join_inputs(batch)
        gradient = join_outputs(workload, [bags.output_gradient for bags in batch])
        samples.append((ids, offsets.diff(), gradient))
    return samples


def medians(trainers: list[Trainer], samples: list[Sample], rounds: int) -> list[float]:
    """Seconds for a step. The trainers take turns, and the ranks take each turn together."""
    times: dict[Trainer, list[float]] = {trainer: [] for trainer in trainers}
    for done in range(rounds):
        for trainer in trainers[:: -1 if done % 2 else 1]:
            trainer.step(samples[-1])  # untimed: pays for what the other left behind
            dist.barrier()
            started = time.perf_counter()
            for sample in samples:
                trainer.step(sample)
            dist.barrier()
            times[trainer].append((time.perf_counter() - started) / len(samples))
    return list(map(statistics.median, times.values()))


def measure(options: argparse.Namespace) -> None:
    """Every rank calls this, and the first prints a row for each workload and optimizer."""
    for workload in large(gpu=False):
        if workload.name not in options.workloads:
            continue
        workload = workload.scaled(options.scale)
        samples = own_samples(workload)
        for rule in options.optimizers:
            trainers = [Trainer(c, workload, rule, options.sharding) for c in CONTENDERS]
            output, expected = (trainer.output_after_a_step(samples[0]) for trainer in trainers)
            if not (output - expected).abs().max() < 1e-4 * expected.abs().max():
                raise SystemExit(f"{workload.name}, {rule}: the first steps differ")
            ours, theirs = medians(trainers, samples, options.rounds)
            if dist.get_rank() == 0:
                cells = f"{ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2f}"
                print(f"| {workload.name} | {rule} | {cells} |", flush=True)
            del trainers  # before the next tables are made


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    names = [workload.name for workload in large(gpu=False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sharding", choices=["table_wise", "row_wise"], default="table_wise")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--optimizers", nargs="+", choices=list(RULES), default=["rowwise"])
    parser.add_argument("--scale", type=positive, default=1.0, help="of the rows and the batch")
    parser.add_argument("--rounds", type=int, default=5, help=f"of {BATCHES} steps each")
    return parser.parse_args(arguments)


def _run_rank(rank: int, options: argparse.Namespace, store: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(options.ranks))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=options.ranks)
    if rank == 0:
        print(describe_machine(CPU))
        print(f"{options.ranks} ranks on gloo, {options.sharding}\n")
        print("| Workload | Optimizer | dense_emb, ms | TorchRec, ms | Speed-up |")
        print("|---|---|---|---|---|")
    measure(options)
    dist.destroy_process_group()


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (options, Path(folder) / "store"), options.ranks)


if __name__ == "__main__":
    main()
