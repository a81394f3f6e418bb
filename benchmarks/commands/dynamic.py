"""Times steps of row-wise Adagrad on raw ids, with every dynamic table full."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dense_emb

from ..contenders import DenseEmb, import_or_leave_out
from ..harness import Contest, Run
from ..inputs import Batch, join_inputs, join_outputs, make_weights
from ..loss import training
from ..reference import WrongResult
from ..report import Row
from ..timing import Step, in_turn
from ..workloads import Workload

LR = 0.01
NEW_SHARE = 0.05
# TorchRec admits and evicts once in so many steps. Each of our tables evicts in the first of them.
STREAM_STEPS = 100


def scattered(numbers: Tensor) -> Tensor:
    """Distinct ids that look random. TorchRec's must not be negative."""
    product = numbers * 0x5851F42D4C957F2D & 2**62 - 1
    return (product ^ product >> 31) * 0x14057B7EF767814F & 2**62 - 1


PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "consecutive": lambda numbers: numbers,
    "multiples of 2^32": lambda numbers: numbers << 32,
    "equal low bits": lambda numbers: numbers * 0x5851F42D4C957F2D << 24 | 5,
}


def measure(run: Run, workload: Workload) -> Iterator[Contest | Row]:
    batches, plain = run.batches(), DenseEmb(workload, make_weights(workload, run.device))
    optimizer = dense_emb.optim.RowwiseAdagrad(plain.parameters, LR)
    plain_step = plain.training([*map(plain.prepare, batches)], optimizer.step, optimizer.zero_grad)
    ours = Dynamic(workload, run.device, scattered)
    known = [*map(ours.with_raw_ids, batches)]
    ours.check(known[0])
    yield Contest("Known ids", ours.training(known), beside={"plain": plain_step})

    yield _patterns(run, batches)

    # The smallest tables get room for a batch's new ids.
    features = [
        replace(f, rows=max(f.rows, 2 * f.batch_size * f.bag_length + 16))
        for f in workload.features
    ]
    if features != workload.features:
        ours = Dynamic(replace(workload, features=features), run.device, scattered)
    yield _stream(run, ours, batches, plain_step)


class Dynamic:
    def __init__(self, workload: Workload, device: Any, raw: Callable[[Tensor], Tensor]) -> None:
        self.workload, self.raw = workload, raw
        tables = {
            f"t{n}": dense_emb.Table(
                f.rows, f.width, workload.mode, dynamic=True, max_embeddings=f.rows
            )
            for n, f in enumerate(workload.features)
        }
        self.bags = dense_emb.EmbeddingBags(tables, device=device, dtype=workload.dtype)
        for name, table in tables.items():
            one = self.bags.select([name])
            one.admit(one.pack({name: raw(torch.arange(table.num_embeddings, device=device))}))
        self.optimizer = dense_emb.optim.RowwiseAdagrad(self.bags.parameters(), LR)

    def with_raw_ids(self, batch: Batch) -> Batch:
        return [replace(bags, ids=self.raw(bags.ids)) for bags in batch]

    @torch.no_grad()
    def check(self, batch: Batch) -> None:
        """Against torch's lookup, in the rows that the vocabulary lists."""
        blocks = []
        for (name, table), bags in zip(self.bags.weights.items(), batch, strict=True):
            ids, rows = self.bags.vocabulary(name)  # the first ids get their rows in order
            found = rows[torch.searchsorted(ids, bags.ids)]
            options: Any = {"mode": self.workload.mode, "include_last_offset": True}
            blocks.append(torch.nn.functional.embedding_bag(found, table, bags.offsets, **options))
        output = self.bags(*self.arguments(batch))
        if not torch.allclose(output, join_outputs(self.workload, blocks), rtol=1e-4, atol=1e-3):
            raise WrongResult("A dynamic table's output differs from torch's")

    def arguments(self, batch: Batch) -> Any:
        return *join_inputs(batch), self.workload.batch_sizes

    def training(self, batches: list[Batch]) -> Step:
        def forward(arguments: Any) -> list[Tensor]:
            self.bags.admit(arguments, self.optimizer)
            return [self.bags(*arguments)]

        def finish(_: Any) -> None:
            self.optimizer.step()
            self.optimizer.zero_grad()

        samples = [(self.arguments(b), [_gradient(self.workload, b)]) for b in batches]
        return training(forward, samples, finish)


def _gradient(workload: Workload, batch: Batch) -> Tensor:
    return join_outputs(workload, [bags.output_gradient for bags in batch])


def _patterns(run: Run, batches: list[Batch]) -> Contest:
    """`admit` alone, for the feature with the most ids."""
    most = max(range(len(batches[0])), key=lambda feature: len(batches[0][feature].ids))
    workload = replace(run.workload, features=[replace(run.workload.features[most], width=1)])

    def admitting(raw: Callable[[Tensor], Tensor]) -> Step:
        one = Dynamic(workload, run.device, raw)
        calls = [[one.arguments(one.with_raw_ids([batch[most]]))] for batch in batches]
        return in_turn(one.bags.admit, calls)

    beside = {name: admitting(raw) for name, raw in PATTERNS.items()}
    ids = len(batches[0][most].ids)
    return Contest(
        "admit of known ids", admitting(scattered), beside=beside, name="random", ids=ids
    )


def _stream(run: Run, ours: Dynamic, batches: list[Batch], plain_step: Step) -> Row:
    steps = 4 if run.options.quick else STREAM_STEPS
    contenders: dict[str, Callable[[list[Batch]], Step]] = {"dense_emb": ours.training}
    with run.admitting("TorchRec"):
        contenders["TorchRec"] = ManagedCollisions(ours.workload, run.device, steps).training
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    generator, unseen = torch.Generator(run.device).manual_seed(2), 2**40
    for first in range(0, steps, len(batches)):
        stream = []
        for batch in batches[: steps - first]:
            mixed = []
            for bags in batch:
                is_new = (
                    torch.rand(len(bags.ids), generator=generator, device=run.device) < NEW_SHARE
                )
                mixed.append(replace(bags, ids=(is_new.cumsum(0) + unseen).where(is_new, bags.ids)))
                unseen += len(bags.ids)
            stream.append(ours.with_raw_ids(mixed))
        for name, make in contenders.items():
            step = make(stream)
            seconds[name] += [_seconds(step(turn), run.device) for turn in range(len(stream))]

    mean = statistics.fmean(seconds["dense_emb"])
    figures = {"plain steps": mean / run.stopwatch.medians({"plain": plain_step})["plain"]}
    for name, times in seconds.items():
        for title, of in (
            ("mean", statistics.fmean),
            ("median", statistics.median),
            ("slowest", max),
        ):
            figures[f"{name}'s {title} ms"] = 1e3 * of(times)
    if "TorchRec" in seconds:
        figures["over TorchRec"] = statistics.fmean(seconds["TorchRec"]) / mean
    rows = sum(feature.rows for feature in ours.workload.features)
    figures["bytes a row"] = sum(buffer.nbytes for buffer in ours.bags.buffers()) / rows
    return Row(f"A stream with {NEW_SHARE:.0%} new ids", run.workload.name, figures)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class ManagedCollisions:
    """TorchRec's `MCHManagedCollisionModule` for each table, before one fused collection."""

    def __init__(self, workload: Workload, device: torch.device, interval: int) -> None:
        self.torchrec = torchrec = import_or_leave_out("torchrec")
        collisions = import_or_leave_out("torchrec.modules.mc_modules")
        fused = import_or_leave_out("torchrec.modules.fused_embedding_modules")
        self.workload, self.names = workload, [f"t{n}" for n in range(len(workload.features))]
        configs, modules = [], {}
        for name, feature in zip(self.names, workload.features, strict=True):
            shape = {"num_embeddings": feature.rows, "embedding_dim": feature.width}
            pooling = torchrec.PoolingType[workload.mode.upper()]
            configs.append(
                torchrec.EmbeddingBagConfig(
                    name=name, feature_names=[name], pooling=pooling, **shape
                )
            )
            policy = collisions.LRU_EvictionPolicy()
            modules[name] = collisions.MCHManagedCollisionModule(
                feature.rows, device, policy, interval
            )
            # It starts full too. Its last row is for all unknown ids.
            held = modules[name].state_dict()["_mch_sorted_raw_ids"]
            held[:-1] = scattered(torch.arange(feature.rows - 1, device=device)).sort().values
        self.collisions = collisions.ManagedCollisionCollection(modules, configs)
        rule = import_or_leave_out("torchrec.optim").RowWiseAdagrad
        self.tables = fused.FusedEmbeddingBagCollection(configs, rule, {"lr": LR}, device=device)

    def training(self, batches: list[Batch]) -> Step:
        def keyed(batch: Batch) -> Any:
            ids, offsets, _ = join_inputs(batch)
            return self.torchrec.KeyedJaggedTensor(
                self.names, ids, lengths=offsets.diff(), offsets=offsets
            )

        def forward(features: Any) -> list[Tensor]:
            return [self.tables(self.collisions(features)).values()]

        return training(forward, [(keyed(b), [_gradient(self.workload, b)]) for b in batches])
