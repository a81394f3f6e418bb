"""Times a step of row-wise Adagrad under `distribute_tables`, on CPU ranks of one thread.

It stands beside the same rank's batch with no other rank, and beside TorchRec's fused kernels.
"""

import inspect
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import dense_emb
from dense_emb.distributed import distribute_tables

from ..harness import Contest, Run
from ..inputs import Sample, own_samples, undrawn
from ..loss import training
from ..reference import relative_error, require_close
from ..report import Row
from ..timing import Step
from ..workloads import Workload
from .step import EPS, LR

PLANS = "replicated", "sharded"
TORCHREC_PLANS = "table_wise", "row_wise"


class Trainer:
    """Distributed tables that start as zeros, or undistributed ones in the memory of `like`."""

    def __init__(
        self, workload: Workload, shard: Sequence[str] = (), like: nn.Module | None = None
    ) -> None:
        tables = {
            f"t{number}": dense_emb.Table(feature.rows, feature.width, init_std=0)
            for number, feature in enumerate(workload.features)
        }
        self.bags = dense_emb.EmbeddingBags(tables, device="meta")
        if like is None:
            with undrawn():
                distribute_tables(self.bags, shard).to_empty(device="cpu").reset_parameters()
        else:
            self.bags.load_state_dict(like.state_dict(), assign=True)
        self.optimizer = dense_emb.optim.RowwiseAdagrad(self.bags.parameters(), LR, eps=EPS)

    def forward(self, sample: Sample) -> Tensor:
        ids, lengths, _ = sample  # as TorchRec takes them
        return self.bags(ids, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))

    def step(self, samples: list[Sample]) -> Step:
        def finish(_: Sample) -> None:
            self.optimizer.step()
            self.optimizer.zero_grad()

        pairs = [(sample, [sample[2]]) for sample in samples]
        return training(lambda sample: [self.forward(sample)], pairs, finish)

    def output_after_a_step(self, sample: Sample) -> Tensor:
        self.step([sample])(0)()
        with torch.no_grad():
            return self.forward(sample)


def large_tables(workload: Workload) -> list[str]:
    """Those with more rows than all ranks' batches have ids."""
    features, ranks = enumerate(workload.features), dist.get_world_size()
    return [f"t{n}_weight" for n, f in features if f.rows > ranks * f.batch_size * f.bag_length]


def traffic(step: Step) -> tuple[int, float]:
    """The collectives of one step, and the bytes that this rank sends to others in them."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    signature = inspect.signature(dist.all_to_all_single)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
    ):
        step(0)()
    sent = sum(2 * call.args[0].nbytes * (ranks - 1) / ranks for call in reductions.call_args_list)
    for call in exchanges.call_args_list:
        given = signature.bind(*call.args, **call.kwargs).arguments
        sizes = given.get("input_split_sizes") or [1] * ranks
        sent += given["input"].nbytes * (1 - sizes[rank] / max(sum(sizes), 1))
    return exchanges.call_count + reductions.call_count, sent


def torchrec_steps(workload: Workload, samples: list[Sample], right: Tensor) -> dict[str, Step]:
    from . import sharded

    steps = {}
    for way in TORCHREC_PLANS:
        trainer = sharded.Trainer(sharded.CONTENDERS[1], workload, "rowwise", way)
        error = relative_error(trainer.output_after_a_step(samples[0]), right, torch.float32)
        require_close(f"Beside ours, TorchRec's first step {way}", error)
        steps[f"torchrec {way}"] = trainer.step(samples)
    return steps


def measure(run: Run, workload: Workload) -> Iterator[Row]:
    samples = own_samples(workload)
    replicated, sharded = Trainer(workload), Trainer(workload, large_tables(workload))
    outputs = sharded.output_after_a_step(samples[0]), replicated.output_after_a_step(samples[0])
    require_close("Beside replicas', shards' first step", relative_error(*outputs, torch.float32))
    steps = {"replicated": replicated.step(samples), "sharded": sharded.step(samples)}
    peers = torchrec_steps(workload, samples, outputs[1]) if find_spec("torchrec") else {}
    alone = Trainer(workload, like=replicated.bags).step(samples)

    timed = run.time(Contest("A step", alone, beside=steps | peers, name="alone")).figures
    figures = {name: value for name, value in timed.items() if name.endswith(" ms")}
    figures |= {f"{plan} / alone": timed[f"over {plan}"] for plan in PLANS}
    if peers:
        best = [min(timed[f"{name} ms"] for name in names) for names in (peers, PLANS)]
        figures["over torchrec"] = best[0] / best[1]
    yield Row("A step", workload.name, figures)

    sent: dict[str, float] = {}
    for plan in PLANS:
        collectives, size = traffic(steps[plan])
        sent |= {f"{plan} collectives": collectives, f"{plan} MiB": size / 2**20}
    yield Row("Sent by rank 0 in a step", workload.name, sent)
