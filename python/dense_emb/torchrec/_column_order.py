"""Joins what the shards sent, in the unsharded module's order of columns, with one copy."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torchrec import KeyedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionAwaitable


class Matrix(NamedTuple):
    """What arrives from a sharding, or from one of its ranks: blocks of columns, side by side."""

    firsts: list[int]  # each block's first column in the output
    widths: list[int]


def matrix_of(firsts: list[int], widths: list[int]) -> Matrix:
    """Neighbours in both orders become one block."""
    matrix = Matrix([], [])
    for first, width in zip(firsts, widths, strict=True):
        if matrix.firsts and matrix.firsts[-1] + matrix.widths[-1] == first:
            matrix.widths[-1] += width
        else:
            matrix.firsts.append(first)
            matrix.widths.append(width)
    return matrix


class ColumnOrder:
    """Where the columns of each of TorchRec's shardings belong."""

    def __init__(self, keys: list[str], widths: list[int], shardings: list[Any]) -> None:
        self.keys, self.widths = keys, widths
        self._firsts = dict(zip(keys, itertools.accumulate([0, *widths]), strict=False))
        self._joined = [
            matrix_of([self._firsts[key] for key in s.embedding_names()], s.embedding_dims())
            for s in shardings
        ]
        self._by_rank: dict[int, list[Matrix]] = {}

    def expect_by_rank(self, number: int, sharding: Any) -> list[int]:
        """That sharding's output may come 1-D, rank by rank. Returns each rank's width."""
        shards = sharding.uncombined_embedding_names(), sharding.embedding_shard_metadata()
        firsts = (self._firsts[key] + at.shard_offsets[1] for key, at in zip(*shards, strict=True))
        self._by_rank[number] = [
            matrix_of(list(itertools.islice(firsts, len(widths))), widths)
            for widths in sharding._emb_dim_per_rank_per_feature()
        ]
        return [sum(matrix.widths) for matrix in self._by_rank[number]]

    def join(self, outputs: list[Tensor]) -> KeyedTensor:
        """Takes an output from each sharding."""
        matrices = [
            self._by_rank[number] if output.dim() == 1 else [self._joined[number]]
            for number, output in enumerate(outputs)
        ]
        if outputs[0].dim() == 2 and matrices == [[Matrix([0], [sum(self.widths)])]]:
            return KeyedTensor(self.keys, self.widths, outputs[0])
        return KeyedTensor(self.keys, self.widths, _Join.apply(matrices, *outputs))


class InOrder(EmbeddingBagCollectionAwaitable):
    """Takes the place of TorchRec's awaitable of a fixed batch."""

    def __init__(self, torchrecs: EmbeddingBagCollectionAwaitable, order: ColumnOrder) -> None:
        super().__init__(
            torchrecs._awaitables, order.widths, order.keys, None, torchrecs._sharding_types
        )
        self._order = order

    def _wait_impl(self) -> KeyedTensor:
        return self._order.join([awaitable.wait() for awaitable in self._awaitables])


class _Join(torch.autograd.Function):
    """Autograd would make each matrix's gradient, and then copy those of a sharding together."""

    @staticmethod
    def forward(ctx: Any, matrices: list[list[Matrix]], *outputs: Tensor) -> Tensor:
        ctx.matrices, ctx.shapes = matrices, [output.shape for output in outputs]
        blocks: dict[int, Tensor] = {}
        for output, held in zip(outputs, matrices, strict=True):
            for matrix, values in _views(output, held):
                blocks.update(zip(matrix.firsts, values.split(matrix.widths, 1), strict=True))
        ctx.widths = {first: blocks[first].shape[1] for first in sorted(blocks)}
        return torch.cat([blocks[first] for first in ctx.widths], 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        blocks = dict(zip(ctx.widths, gradient.split(list(ctx.widths.values()), 1), strict=True))
        gradients = [gradient.new_empty(shape) for shape in ctx.shapes]
        for of_output, held in zip(gradients, ctx.matrices, strict=True):
            for matrix, values in _views(of_output, held):
                torch.cat([blocks[first] for first in matrix.firsts], 1, out=values)
        return None, *gradients


def _views(output: Tensor, matrices: list[Matrix]) -> list[tuple[Matrix, Tensor]]:
    """Leaves out the ranks that hold no shard."""
    if output.dim() == 2:
        return [(matrices[0], output)]
    widths = [sum(matrix.widths) for matrix in matrices]
    batch = len(output) // sum(widths)
    parts = zip(matrices, output.split([batch * width for width in widths]), widths, strict=True)
    return [(matrix, part.view(batch, width)) for matrix, part, width in parts if width]
