"""Checks and times one workload."""

import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import dense_emb

from .contenders import Call, Contender, Unsupported
from .floor import Bandwidth, least_traffic
from .inputs import Batch, make_batches, make_weights, split_tables
from .loss import backward, fresh
from .memory import peak_bytes, release_caches
from .reference import TOLERANCE, expected_results, worst_error
from .timing import Step, Stopwatch
from .workloads import Workload

PHASES = {
    "forward": "Forward",
    "backward": "Forward and backward",
    "step": "Forward, backward and SGD step",
}
# Whole steps with `dense_emb.optim`, which training.py measures. Each is reported as a phase.
OPTIMIZERS = {
    "sgd": "SGD",
    "adagrad": "Adagrad",
    "rowwise": "Row-wise Adagrad",
    "adam": "SparseAdam",
}
TITLES = PHASES | OPTIMIZERS

# The peers add half-precision gradients in half precision. That is inexact, yet worth timing.
HALF_PRECISION_PEER_TOLERANCE = 0.25


class WrongResult(Exception):
    """A contender disagrees with the reference."""


@dataclass(frozen=True)
class Measurement:
    """One phase of one workload. The dictionaries go by contender."""

    workload: str
    phase: str
    seconds: dict[str, float]  # a peer's is from the first contest that it is in
    contests: dict[str, dict[str, float]]  # each of ours and its rivals, timed side by side
    speedup: dict[str, float]  # of each of ours, over its faster rival
    graph_seconds: dict[str, float]
    peak_bytes: dict[str, int | None]
    floor_bytes: int
    floor_seconds: float

    def __str__(self) -> str:
        """One line, so that a run that is cut short still has its figures."""
        graphs = {f"{name} in a graph": time for name, time in self.graph_seconds.items()}
        times = self.seconds | graphs | {"floor": self.floor_seconds}
        figures = ", ".join(f"{name} {time * 1e3:.3f}" for name, time in times.items())
        return f"{self.workload}, {self.phase}, in ms: {figures}"


@dataclass(frozen=True)
class Bench:
    contenders: list[type[Contender]]
    phases: list[str]
    stopwatch: Stopwatch
    bandwidth: Bandwidth
    graphs: bool
    progress: Callable[[str], None]

    def measure(self, workload: Workload) -> tuple[list[Measurement], list[str]]:
        """A measurement for each phase, and notes on peers that are absent or inexact."""
        device = self.stopwatch.device
        release_caches(device)
        self.progress("  checking results")
        weights = make_weights(workload, device)
        batches = make_batches(workload, device, batch_count(workload, device))
        entrants, notes = self._qualify(workload, weights, batches)
        ours = [contender for contender in entrants if contender.rivals]
        traffic = least_traffic(workload, batches[0])

        measurements = []
        for phase in self.phases:
            steps = {c.name: make_step(c, calls, phase) for c, calls in entrants.items()}
            graph_seconds = {}
            with torch.set_grad_enabled(phase != "forward"):
                # Apart, or each of ours would empty the others' cache of freed memory.
                contests = {
                    c.name: self.stopwatch.medians(
                        {name: steps[name] for name in (c.name, *c.rivals) if name in steps}
                    )
                    for c in ours
                }
                peaks = {name: peak_bytes(step, device) for name, step in steps.items()}
                if self.graphs and not workload.sparse:  # a sparse gradient waits for the device
                    for c in ours:
                        replay = self.stopwatch.graph_replay(steps[c.name], len(batches))
                        graph_seconds[c.name] = replay
            dense_emb.check_errors()
            seconds = dict(ChainMap(*contests.values()))
            speedup = {
                name: min(time for rival, time in times.items() if rival != name) / times[name]
                for name, times in contests.items()
                if len(times) > 1
            }
            floor = traffic[phase].total, self.bandwidth.seconds(traffic[phase])
            measurements.append(
                Measurement(
                    workload.name, phase, seconds, contests, speedup, graph_seconds, peaks, *floor
                )
            )
            self.progress(f"  {measurements[-1]}")
        return measurements, notes

    def _qualify(
        self, workload: Workload, weights: Tensor, batches: list[Batch]
    ) -> tuple[dict[Contender, list[Call]], list[str]]:
        """Leaves out a peer that fails or is wrong. If one of ours does, the run ends."""
        expected = expected_results(workload, split_tables(workload, weights), batches[0])
        entrants, notes = {}, []
        for kind in self.contenders:
            lenient = not kind.rivals and workload.dtype.itemsize == 2
            try:
                contender = kind(workload, weights)
                calls = [contender.prepare(batch) for batch in batches]
                try:
                    error, result = worst_error(contender, calls[0], expected)
                except RuntimeError:
                    if kind.rivals or not workload.weighted:
                        raise
                    # torch 2.11 has no such gradient for bfloat16 on CUDA.
                    contender.drop_gradients(calls[0])
                    calls = [call.with_frozen_sample_weights() for call in calls]
                    error, result = worst_error(contender, calls[0], expected)
                    notes.append(f"{kind.name} is timed without the sample weights' gradient")
                fault = f"its {result} is off by {error:.2g} of the largest value"
                if error > (HALF_PRECISION_PEER_TOLERANCE if lenient else TOLERANCE):
                    raise WrongResult(f"{kind.name}: {fault}" if kind.rivals else fault)
            except (Unsupported, WrongResult, RuntimeError, AssertionError) as failure:
                if kind.rivals and not isinstance(failure, Unsupported):
                    raise
                notes.append(note_on_leaving_out(kind.name, failure))
                continue
            if error > TOLERANCE:
                notes.append(f"{kind.name} is timed, though {fault}")
            entrants[contender] = calls
        return entrants, notes


def note_on_leaving_out(name: str, failure: Exception) -> str:
    return f"{name} is left out: {(str(failure) or repr(failure)).splitlines()[0]}"


def batch_count(workload: Workload, device: torch.device) -> int:
    """On a GPU, enough for the ids to overflow the L2 cache twice, unless they are tiny."""
    if device.type == "cpu":
        return 5
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    id_bytes = 8 * sum(f.batch_size * (f.bag_length + 1) for f in workload.features)
    return min(max(math.ceil(2 * cache / id_bytes), 3), 32)


def make_step(contender: Contender, calls: list[Call], phase: str) -> Step:
    """A step frees all that it allocates, so that the cost falls on nobody else."""
    if phase == "forward":
        return lambda turn: contender.forward(calls[turn % len(calls)])
    optimizer = torch.optim.SGD(contender.parameters, lr=1e-6) if phase == "step" else None

    def train(turn: int) -> None:
        call = calls[turn % len(calls)]
        backward(contender.forward(call), fresh(call.output_gradients))
        if optimizer:
            optimizer.step()
        contender.drop_gradients(call)

    return train
