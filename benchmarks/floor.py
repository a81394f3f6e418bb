"""The streaming time: the bytes that a step must move, over the bandwidth measured in the same run.

It is a floor for main memory. A workload that fits in a cache can beat it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from .inputs import Batch
from .timing import Stopwatch, in_turn
from .workloads import Workload


@dataclass(frozen=True)
class Traffic:
    """Bytes that are only read, only written, and moved by an update in place, such as `a += b`."""

    read: int
    written: int
    updated: int = 0

    @property
    def total(self) -> int:
        return self.read + self.written + self.updated


@dataclass(frozen=True)
class Bandwidth:
    """Bytes a second. A copy moves each byte twice, and an update three times."""

    copy: float
    read: float
    fill: float
    update: float

    def seconds(self, traffic: Traffic) -> float:
        return (
            traffic.read / max(self.read, self.copy)
            + traffic.written / max(self.fill, self.copy)
            + traffic.updated / max(self.update, self.copy)
        )


def measure_bandwidth(stopwatch: Stopwatch, size: int) -> Bandwidth:
    source, target = torch.ones(2, size // 4, device=stopwatch.device)
    times = stopwatch.medians(
        {
            "copy": in_turn(target.copy_, [[source]]),
            "read": in_turn(source.sum),
            "fill": in_turn(target.zero_),
            "update": in_turn(target.add_, [[source]]),
        }
    )
    passes = {"copy": 2, "read": 1, "fill": 1, "update": 3}
    return Bandwidth(**{name: passes[name] * source.nbytes / times[name] for name in times})


def least_update_traffic(
    workload: Workload, batch: Batch, state_bytes: Callable[[int], int]
) -> Traffic:
    """A step that makes no gradient. Its update reads and writes each used row and its state."""
    used_rows = state = 0
    for feature, bags in zip(workload.features, batch, strict=True):
        rows = len(bags.ids.unique())
        used_rows += rows * feature.width * workload.dtype.itemsize
        state += rows * state_bytes(feature.width)
    backward = least_traffic(replace(workload, sparse=True), batch)["backward"]
    return Traffic(backward.read, backward.written - used_rows, updated=2 * (used_rows + state))


def least_traffic(workload: Workload, batch: Batch) -> dict[str, Traffic]:
    """For each phase. A row counts once, however many ids name it."""
    used_rows = tables = inputs = sample_weights = 0
    for feature, bags in zip(workload.features, batch, strict=True):
        row = feature.width * workload.dtype.itemsize
        used_rows += len(bags.ids.unique()) * row
        tables += feature.rows * row
        inputs += bags.ids.nbytes + bags.offsets.nbytes
        sample_weights += 0 if bags.sample_weights is None else bags.sample_weights.nbytes
    inputs += sample_weights
    output = sum(workload.output_sizes) * workload.dtype.itemsize
    gradient = used_rows if workload.sparse else tables

    forward = Traffic(read=inputs + used_rows, written=output)
    # The backward reads the inputs again, and the rows too for the sample weights' gradient.
    read = forward.read + inputs + output + (used_rows if workload.weighted else 0)
    written = forward.written + gradient + sample_weights
    return {
        "forward": forward,
        "backward": Traffic(read, written),
        "step": Traffic(read, written, updated=3 * gradient),
    }
