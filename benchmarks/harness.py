"""What every subcommand shares: who may enter a contest, and how a contest becomes a row."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module

import torch

import dense_emb

from .contenders import Unsupported
from .floor import Bandwidth, Traffic, measure_bandwidth
from .inputs import Batch, make_batches
from .memory import peak_bytes, release_caches
from .reference import WrongResult
from .report import OVER_PEER, Row
from .timing import Burst, Step, Stopwatch
from .workloads import Workload

AGAINST = "other build"
PUBLISHED = "FBGEMM on an H100, as published, ms"


@dataclass(frozen=True)
class Contest:
    """Steps that take turns. They make one row of the table `title`."""

    title: str
    ours: Step
    peers: dict[str, Step] = field(default_factory=dict)  # we are compared with the fastest
    beside: dict[str, Step] = field(default_factory=dict)  # and with each of these
    name: str = "dense_emb"
    case: str | None = None  # the row's name, if not the workload's
    trains: bool = True  # otherwise it runs under `no_grad`
    traffic: Traffic | None = None  # adds the streaming time, peak memory and a graph replay
    ids: int | None = None  # adds the time for each


class Run:
    workload: Workload  # the one that is being measured

    def __init__(self, options: Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)
        if self.device.index is not None:
            torch.cuda.set_device(self.device)
        gpu = self.device.type == "cuda"
        budget = options.seconds or (0 if options.quick else 0.5 if gpu else 3)
        self.stopwatch = Stopwatch(self.device, budget, rounds=1 if options.quick else 6)
        # dense_emb refuses to be captured under ROCm 7.0.
        self.graphs = gpu and not (options.no_graph or (torch.version.hip or "").startswith("7.0."))
        self.notes: dict[str, set[str]] = {}  # each with the workloads that it is about

    def entries(self) -> Iterator[Contest | Row]:
        command = import_module(f".commands.{self.options.command.replace('-', '_')}", __package__)
        for workload in self.options.workloads:
            self.workload = workload
            release_caches(self.device)
            yield from command.measure(self, workload)

    def batches(self) -> list[Batch]:
        return make_batches(self.workload, self.device, self.batch_count())

    def batch_count(self) -> int:
        """On a GPU, enough for the ids to overflow the L2 cache twice, unless they are tiny."""
        if self.device.type == "cpu":
            return 5
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        id_bytes = 8 * sum(f.batch_size * (f.bag_length + 1) for f in self.workload.features)
        return min(max(math.ceil(2 * cache / id_bytes), 3), 32)

    def note(self, text: str) -> None:
        self.notes.setdefault(text, set()).add(self.workload.name)

    @contextmanager
    def admitting(self, name: str, *, is_peer: bool = True) -> Iterator[None]:
        """Leaves out a peer that fails or is wrong. If one of ours does, the run ends."""
        failures = (WrongResult, RuntimeError, AssertionError) if is_peer else ()
        try:
            yield
        except (Unsupported, *failures) as failure:
            self.note(f"{name} is left out: {(str(failure) or repr(failure)).splitlines()[0]}")

    @cached_property
    def bandwidth(self) -> Bandwidth:
        bandwidth = measure_bandwidth(self.stopwatch, 2**24 if self.options.quick else 2**29)
        rates = ", ".join(f"{name} {rate / 1e9:.1f}" for name, rate in vars(bandwidth).items())
        self.notes[f"Bandwidth in GB/s: {rates}"] = set()
        return bandwidth

    def time(self, contest: Contest, other: Callable[[Contest], Burst] | None = None) -> Row:
        steps = {contest.name: contest.ours} | contest.peers | contest.beside
        bursts: dict[str, Burst] = {n: partial(self.stopwatch.burst, s) for n, s in steps.items()}
        if other:
            bursts[AGAINST] = other(contest)
        with torch.set_grad_enabled(contest.trains):
            seconds = self.stopwatch.take_turns(bursts)
            ours = seconds[contest.name]
            figures = {f"{name} ms": time * 1e3 for name, time in seconds.items()}
            if contest.title in self.workload.published:
                figures[PUBLISHED] = self.workload.published[contest.title]
            if contest.peers:
                figures[OVER_PEER] = min(seconds[peer] for peer in contest.peers) / ours
            for name in [*contest.beside, *([AGAINST] if other else [])]:
                figures[f"over {name}"] = seconds[name] / ours
            if contest.ids:
                figures["ns an id"] = ours * 1e9 / contest.ids
            if contest.traffic:
                figures["streaming ms"] = self.bandwidth.seconds(contest.traffic) * 1e3
                for name in (contest.name, *contest.peers):
                    if (peak := peak_bytes(steps[name], self.device)) is not None:
                        figures[f"{name} MiB"] = peak / 2**20
                if self.graphs and not self.workload.sparse:  # that waits for the device
                    replay = self.stopwatch.graph_replay(contest.ours, self.batch_count())
                    figures["graph ms"] = replay * 1e3
        dense_emb.check_errors()
        return Row(contest.title, contest.case or self.workload.name, figures)
