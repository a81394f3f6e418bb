"""Counts what the GPU kernels do on each workload, in the simulator. These are not timings.

docs/contributing/gpu-counts.md explains the figures.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import dense_emb

from .. import private
from ..contenders import DenseEmb
from ..floor import least_traffic, least_update_traffic
from ..harness import Run
from ..inputs import join_inputs, join_outputs, make_batches, make_weights, split_tables
from ..report import Row
from ..workloads import Workload
from .step import RULES


@dataclass(frozen=True)
class Counts:
    operations: int
    sort_operations: int
    bytes_over_minimum: float
    idle_share: float
    busiest_loads: int
    mean_loads: float

    @classmethod
    def of(cls, events: list[Any], least_bytes: int) -> "Counts":
        loads = sum(event.row_loads for event in events)
        of_sort = sum(event.name.startswith("sort:") for event in events)
        return cls(
            operations=len(events) - of_sort,
            sort_operations=of_sort,
            bytes_over_minimum=sum(event.bytes for event in events) / least_bytes,
            idle_share=1 - loads / sum(event.lane_slots for event in events),
            busiest_loads=max(event.most_row_loads for event in events),
            mean_loads=loads / sum(event.loading_threads for event in events),
        )

    def figures(self) -> dict[str, float]:
        return {
            "Our operations": self.operations,
            "The sort's": self.sort_operations,
            "Bytes / minimum": self.bytes_over_minimum,
            "Idle lanes, %": round(100 * self.idle_share),
            "Busiest lane's loads": self.busiest_loads,
            "Busiest / mean": self.busiest_loads / self.mean_loads,
        }


def divisor_to_fit(workload: Workload, elements: float) -> int:
    """The least power of two that brings the tables and the gathered rows down to `elements`."""
    size = sum((f.rows + f.batch_size * f.bag_length) * f.width for f in workload.features)
    divisor = 1
    while size > divisor * max(elements, 1):
        divisor *= 2
    return divisor


def count(workload: Workload, warp_width: int) -> dict[str, Counts]:
    """For the forward, and for the backward alone."""
    cpu = torch.device("cpu")
    (batch,) = make_batches(workload, cpu, 1)
    tables = [each.requires_grad_() for each in split_tables(workload, make_weights(workload, cpu))]
    indices, offsets, sample_weights = join_inputs(batch)
    trained = tables if sample_weights is None else [*tables, sample_weights.requires_grad_()]
    gradient = join_outputs(workload, [bags.output_gradient for bags in batch])
    least = {phase: traffic.total for phase, traffic in least_traffic(workload, batch).items()}

    with private.counting(warp_width) as take_events:
        output = dense_emb.embedding_bags(
            indices,
            tables,
            offsets,
            mode=workload.mode,
            per_sample_weights=sample_weights,
            batch_sizes=workload.batch_sizes,
        )
        forward = Counts.of(take_events(), least["forward"])
        torch.autograd.grad(output, trained, gradient)
        events = take_events()
    return {"forward": forward, "backward": Counts.of(events, least["backward"] - least["forward"])}


def count_step(workload: Workload, rule: str, warp_width: int) -> Counts:
    """For the forward, the backward and the optimizer's step together."""
    cpu = torch.device("cpu")
    (batch,) = make_batches(workload, cpu, 1)
    ours = DenseEmb(workload, make_weights(workload, cpu))
    optimizer, call = RULES[rule].ours(ours.parameters), ours.prepare(batch)
    least = least_update_traffic(workload, batch, RULES[rule].state_bytes).total
    with private.counting(warp_width) as take_events:
        torch.autograd.backward(ours.forward(call), call.output_gradients)
        optimizer.step()
        return Counts.of(take_events(), least)


def measure(run: Run, workload: Workload) -> Iterator[Row]:
    if not private.has_simulator():
        raise SystemExit("The simulator was not built. Reinstall with DENSE_EMB_BUILD=cpu,sim")
    divisor = divisor_to_fit(workload, run.options.elements)
    scaled, warp_width = workload.scaled(1 / divisor), run.options.warp_width
    tables = {phase.capitalize(): counts for phase, counts in count(scaled, warp_width).items()}
    for rule in run.options.steps:
        tables[f"{RULES[rule].title} step"] = count_step(scaled, rule, warp_width)
    for title, counts in tables.items():
        yield Row(title, workload.name, {"Divided by": divisor} | counts.figures())
