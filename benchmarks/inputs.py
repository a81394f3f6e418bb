"""Seeded tables and batches for a workload, generated on the device that will read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from .workloads import Feature, Workload

ZIPF_EXPONENT = 1.05
# Tables repeat this many values. It is a prime, so only rows that are so far apart are equal.
DRAWN_VALUES = 1_000_003


@dataclass(frozen=True)
class Bags:
    """One feature's part of a batch. `offsets` has its closing entry."""

    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    output_gradient: Tensor


Batch = list[Bags]
Sample = tuple[Tensor, Tensor, Tensor]  # a batch's ids, lengths and output gradient


def make_weights(workload: Workload, device: torch.device) -> Tensor:
    """All tables end to end, so that every contender can read the same memory."""
    size = sum(feature.rows * feature.width for feature in workload.features)
    weights = torch.empty(size, dtype=workload.dtype, device=device)
    drawn = weights[:DRAWN_VALUES].uniform_(-1, 1, generator=torch.Generator(device).manual_seed(0))
    for part in weights.split(DRAWN_VALUES)[1:]:
        part.copy_(drawn[: len(part)])
    return weights


@contextmanager
def undrawn() -> Iterator[None]:
    """Modules that are made inside it allocate their tables as usual, but draw no first values.

    A normal draw gives zeros, and any other leaves the memory as it is.
    """
    with (
        mock.patch.object(Tensor, "normal_", lambda table, *_, **__: table.zero_()),
        mock.patch.object(Tensor, "uniform_", lambda table, *_, **__: table),
        mock.patch.object(torch, "randn", torch.empty),
    ):
        yield


def split_tables(workload: Workload, flat: Tensor) -> list[Tensor]:
    """Each table's `[rows, width]` view of the flat weights, or of their gradient."""
    features = workload.features
    parts = flat.split([feature.rows * feature.width for feature in features])
    return [part.view(f.rows, f.width) for part, f in zip(parts, features, strict=True)]


def make_batches(workload: Workload, device: torch.device, count: int) -> list[Batch]:
    """Batches that differ in their ids, but agree on which rows are popular."""
    generator = torch.Generator(device).manual_seed(1)
    columns = [_make_bags(workload, feature, generator, count) for feature in workload.features]
    return [list(batch) for batch in zip(*columns, strict=True)]


def _make_bags(
    workload: Workload, feature: Feature, generator: torch.Generator, count: int
) -> list[Bags]:
    device = generator.device

    def empty(*size: int, dtype: torch.dtype = workload.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    cumulative = torch.arange(1, feature.rows + 1, dtype=torch.float64, device=device)
    cumulative.pow_(0 if workload.uniform else -ZIPF_EXPONENT).cumsum_(0)
    row_of_rank = torch.randperm(feature.rows, generator=generator, device=device)

    def draw() -> Bags:
        lengths = empty(feature.batch_size, dtype=torch.float64).fill_(feature.bag_length)
        if workload.poisson:
            lengths = torch.poisson(lengths, generator)
        offsets = torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))
        size = int(offsets[-1])
        quantiles = empty(size, dtype=torch.float64).uniform_(generator=generator)
        ids = row_of_rank[torch.searchsorted(cumulative, quantiles * cumulative[-1])]
        weights = empty(size).uniform_(generator=generator) if workload.weighted else None
        gradient = empty(feature.batch_size, feature.width).normal_(generator=generator)
        return Bags(ids, offsets, weights, gradient)

    return [draw() for _ in range(count)]


def without_ids(bags: Bags) -> Bags:
    weights = None if bags.sample_weights is None else bags.sample_weights[:0]
    return Bags(bags.ids[:0], torch.zeros_like(bags.offsets), weights, bags.output_gradient)


def join_inputs(batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
    """A batch as one call's `indices`, `offsets` and `per_sample_weights`."""
    lengths = torch.cat([bags.offsets.diff() for bags in batch])
    weights = [bags.sample_weights for bags in batch if bags.sample_weights is not None]
    return (
        torch.cat([bags.ids for bags in batch]),
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
        torch.cat(weights) if weights else None,
    )


def join_outputs(workload: Workload, blocks: list[Tensor]) -> Tensor:
    """The features' `[batch, width]` blocks in the layout of one call's output."""
    if workload.batch_sizes:
        return torch.cat([block.flatten() for block in blocks])
    return torch.cat(blocks, dim=1)


def own_samples(workload: Workload) -> list[Sample]:
    """Four batches that no other rank has."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    samples = []
    for batch in make_batches(workload, torch.device("cpu"), 4 * ranks)[rank::ranks]:
        ids, offsets, _ = join_inputs(batch)
        gradient = join_outputs(workload, [bags.output_gradient for bags in batch])
        samples.append((ids, offsets.diff(), gradient))
    return samples
