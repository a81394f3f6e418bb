"""Checks that all ranks of a mesh were given one batch, and give its output one gradient.

What is compared has a fixed size. The batch goes before any output travels, since outputs of
unequal sizes would hang or corrupt their collective. The steps are operators, for compiled graphs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._core.torch_private import assert_on_device
from dense_emb.distributed._collectives import all_gather

_PARTS = "batch sizes", "offsets", "indices", "per_sample_weights"
_RULE = "dense_emb's EmbeddingBagsParallel needs the same batch on every rank of its mesh"
_GRADIENT_RULE = (
    "the output's gradient differs from rank to rank, but dense_emb's EmbeddingBagsParallel needs "
    "the same on every rank of its mesh. Seed the ranks alike, and do not slice the output by rank"
)
_SAMPLED_ELEMENTS = 256
_TOLERANCE = 1 / 16  # of the largest of them: the layers above may round differently on each rank
_ODD_NUMBERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def compare_batches(inputs: Any, batch_sizes: list[int], mesh: DeviceMesh, *, wait: bool) -> Tensor:
    """Returns a 1, which a compiled graph must use. Precondition: a lookup took the batch.

    Args:
        wait: whether the host may wait for a GPU. If not, a difference is a device-side assertion.
    """
    indices, offsets, sample_weights = inputs
    weights = None if sample_weights is None else sample_weights.detach()
    return _require_equal(
        all_gather(_checksums(indices, offsets, weights, batch_sizes), mesh), wait
    )


class JoinedOutput(torch.autograd.Function):
    """`torch.cat` of columns, whose backward compares a sample of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, *pieces: Tensor) -> Tensor:
        ctx.mesh, ctx.widths = mesh, [piece.shape[-1] for piece in pieces]
        return torch.cat(pieces, dim=-1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        if gradient.numel() > 0:
            one = _require_close(all_gather(_sample(gradient.detach()), ctx.mesh))
            if torch.compiler.is_compiling():
                gradient = gradient * one
        return None, *gradient.split(ctx.widths, dim=-1)


def _sample(gradient: Tensor) -> Tensor:
    places = torch.arange(_SAMPLED_ELEMENTS, device=gradient.device) * (2**31 - 1)
    return gradient.take(places % gradient.numel())


@torch.library.custom_op("dense_emb::require_close_gradients", mutates_args=())
def _require_close(by_rank: Tensor) -> Tensor:
    """An overflow passes, since `GradScaler` expects some."""
    differ = (by_rank - by_rank[0]).abs().max() > by_rank.abs().max() * _TOLERANCE
    if not by_rank.is_cpu:
        assert_on_device(~differ, _GRADIENT_RULE)
    elif differ:
        raise ValueError(_GRADIENT_RULE)
    return by_rank.new_ones(())


@torch.library.custom_op("dense_emb::batch_checksums", mutates_args=())
def _checksums(
    indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, batch_sizes: list[int]
) -> Tensor:
    """One for each of `_PARTS`. Spare indices and their weights do not count."""
    positions = torch.arange(max(indices.numel(), len(offsets)), device=indices.device)
    is_spare = positions[: indices.numel()] >= offsets[-1]
    sizes = positions.new_full((), hash((len(offsets), *batch_sizes)))
    of_weights = torch.zeros_like(sizes)
    if sample_weights is not None:
        as_integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[sample_weights.itemsize]
        bits = sample_weights.view(as_integer)
        of_weights = _mixed(bits, positions).masked_fill_(is_spare, 0).sum()
    of_indices = _mixed(indices, positions).masked_fill_(is_spare, 0).sum()
    return torch.stack([sizes, _mixed(offsets, positions).sum(), of_indices, of_weights])


def _mixed(numbers: Tensor, positions: Tensor) -> Tensor:
    """Not linear, so that changes to two numbers do not cancel in the sum."""
    mixed = numbers.flatten().add(positions[: numbers.numel()], alpha=_ODD_NUMBERS[0])
    mixed.mul_(_ODD_NUMBERS[1])
    return mixed.bitwise_xor_(mixed >> 29).mul_(mixed | 1)


@torch.library.custom_op("dense_emb::require_equal_checksums", mutates_args=())
def _require_equal(by_rank: Tensor, wait: bool) -> Tensor:
    agree = (by_rank == by_rank[0]).all(0)
    if not (wait or by_rank.is_cpu):
        assert_on_device(agree.all(), _RULE)
    elif parts := [part for part, same in zip(_PARTS, agree.tolist(), strict=True) if not same]:
        raise ValueError(f"the ranks' {' and '.join(parts)} differ, but {_RULE}")
    return by_rank.new_ones(())


_checksums.register_fake(lambda indices, *_: indices.new_empty(len(_PARTS), dtype=torch.int64))
_require_close.register_fake(lambda by_rank: by_rank.new_empty(()))
_require_equal.register_fake(lambda by_rank, _: by_rank.new_empty(()))
