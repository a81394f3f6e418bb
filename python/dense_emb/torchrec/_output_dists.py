"""Wrappers of the modules with which TorchRec sends the shards' outputs to their samples' ranks."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import comm_ops
from torchrec.distributed.dist_data import PooledEmbeddingsAwaitable
from torchrec.distributed.sharding.tw_sharding import TwPooledEmbeddingDist


class FlatAllToAll(nn.Module):
    """Sends a fixed batch as it lies, and leaves what arrives 1-D: a matrix from each rank.

    TorchRec's own all-to-all copies the output twice, and its gradient twice, to join the matrices
    in an order that is not ours.
    """

    def __init__(self, torchrecs: nn.Module, widths: list[int], group: Any) -> None:
        """`widths` are those of each rank's output."""
        super().__init__()
        self._torchrecs, self._widths, self._group = torchrecs, widths, group

    def forward(self, local: Tensor, context: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or comm_ops.get_use_sync_collectives()
        if context.variable_batch_per_feature or is_traced:
            return self._torchrecs(local, context)
        return self._send(local, context.batch_size_per_rank)

    def _send(self, local: Tensor, batch_sizes: list[int]) -> Any:
        splits = comm_ops.VariableBatchAll2AllPooledInfo(
            [],
            [],
            [],
            input_splits=[size * local.shape[1] for size in batch_sizes],
            output_splits=[batch_sizes[self._group.rank()] * width for width in self._widths],
        )
        request = comm_ops.Request(self._group, local.device)
        _Send.apply(self._group, request, splits, local.flatten(), None)
        return PooledEmbeddingsAwaitable(request)


class SumOnArrival(FlatAllToAll):
    """For row shards on gloo, whose reduce-scatter is an all-reduce, and so sends twice as much."""

    def _send(self, local: Tensor, batch_sizes: list[int]) -> Any:
        shape = len(batch_sizes), batch_sizes[self._group.rank()], local.shape[1]
        arrival = super()._send(local, batch_sizes)
        arrival.callbacks.append(lambda parts: parts.view(shape).sum(0))
        return arrival


class _Send(comm_ops.Variable_Batch_All2All_Pooled_Req):
    """Less the copy of what it sends. The wait and both backward halves are TorchRec's."""

    @staticmethod
    def forward(ctx: Any, group: Any, request: Any, splits: Any, sent: Tensor, _: None) -> Tensor:
        ctx.pg, ctx.myreq = group, request
        request.a2ai, request.wait_function = splits, comm_ops.Variable_Batch_All2All_Pooled_Wait
        request.tensor = sent.new_empty(sum(splits.output_splits))
        request.req = dist.all_to_all_single(
            request.tensor, sent, splits.output_splits, splits.input_splits, group, async_op=True
        )
        return request.dummy_tensor


class UnevenSum(nn.Module):
    """Wraps TorchRec's reduce-scatter, whose backward is an all-gather that gloo needs even.

    An uneven batch goes as if every rank held its own copy of each table, and is added on arrival.
    """

    def __init__(
        self, reduce_scatter: nn.Module, widths: list[int], group: Any, device: torch.device | None
    ) -> None:
        super().__init__()
        self._ranks, self._widths = group.size(), widths
        self._reduce_scatter = reduce_scatter
        self._all_to_all = TwPooledEmbeddingDist(
            group, [sum(widths)] * self._ranks, [widths] * self._ranks, device
        )

    def forward(self, parts: Tensor, context: Any) -> Any:
        if context.variable_batch_per_feature:
            shares = {
                sum(size * width for size, width in zip(sizes, self._widths, strict=True))
                for sizes in context.batch_size_per_rank_per_feature
            }
        else:
            shares = set(context.batch_size_per_rank)
        if len(shares) <= 1:
            return self._reduce_scatter(parts, context)
        sizes = context.batch_size_per_feature_pre_a2a * self._ranks
        arrival = self._all_to_all(
            parts, dataclasses.replace(context, batch_size_per_feature_pre_a2a=sizes)
        )
        arrival.callbacks.append(self._add)
        return arrival

    def _add(self, parts: Tensor) -> Tensor:
        return parts.unflatten(-1, (self._ranks, parts.size(-1) // self._ranks)).sum(-2)
