"""The lookup in one rank's shards of one sharding type."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import embedding_kernel
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig

from dense_emb._core.arguments import join_names
from dense_emb._core.layout import SUM
from dense_emb._ops.inputs import feature_of_each_id
from dense_emb._runtime.memory import prefer_huge_pages
from dense_emb.torchrec import _jagged
from dense_emb.torchrec._collection import DTYPES, mode_of


class LocalShards(nn.Module):
    """Stands where TorchRec's `GroupedPooledEmbeddingsLookup` would.

    That class hands variable batch sizes only to FBGEMM's modules, and joins several dense groups
    group by group where the ranks expect them rank by rank. Here all groups are one lookup.

    A table's shards on this rank lie one below the other in one parameter, as TorchRec's loading
    of a state dict expects. The lookup reads that parameter as one table, since views of it would
    make its gradient dense.
    """

    def __init__(
        self,
        groups: list[GroupedEmbeddingConfig],
        row_wise: bool,
        weighted: bool,
        device: torch.device | None,
        process_group: Any,
    ) -> None:
        super().__init__()
        self._shards = [shard for group in groups for shard in group.embedding_tables]
        self._process_group = process_group
        self._numbers: dict[str, list[int]] = {}  # of each table's shards
        for number, shard in enumerate(self._shards):
            self._numbers.setdefault(shard.name, []).append(number)
        self.stand_ins: list[Tensor] = []  # for this sharding's tables that lie on other ranks
        self.weights = nn.ParameterList()
        for numbers in self._numbers.values():
            shard = self._shards[numbers[0]]
            shape = len(numbers) * shard.local_rows, shard.local_cols
            self.weights.append(torch.empty(shape, dtype=DTYPES[shard.data_type], device=device))
            prefer_huge_pages(self.weights[-1])

        tables = {name: table for table, name in enumerate(self._numbers)}
        read = [(n, shard) for n, shard in enumerate(self._shards) for _ in shard.feature_names]
        # For each feature: where its shard starts in the parameter, and the rows that it has.
        windows = [(self._numbers[s.name].index(n) * s.local_rows, s.local_rows) for n, s in read]
        is_stacked = len(self._numbers) < len(self._shards)
        self._windows = torch.tensor(windows, device=device) if is_stacked else None
        self._reads = _jagged.Reads(
            keys=[key for shard in self._shards for key in shard.feature_names],
            tables=[tables[shard.name] for _, shard in read],
            # A rank sees only part of a row-wise bag, so MEAN divides once the parts are added.
            modes=[SUM if row_wise else mode_of(shard) for _, shard in read],
            names=join_names([name for shard in self._shards for name in shard.embedding_names]),
            weighted=weighted,
        )

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        variable = features.variable_stride_per_key()
        if self._shards:
            by_key = features.stride_per_key_per_rank() if variable else []
            sizes = [size for by_rank in by_key for size in by_rank]
            if self._windows is not None:
                features = _with_stacked_ids(features, sizes, self._windows)
            output = _jagged.pool(features, None, self._reads, list(self.weights), sizes)
        else:
            shape = [0] if variable else [features.stride(), 0]
            output = features.values().new_empty(shape, dtype=torch.float32)
        if self.stand_ins:
            output = _WithStandIns.apply(output, *self.stand_ins)
        # A rank with nothing to train must still take part in the backward's collectives.
        return output if output.requires_grad else output.requires_grad_(torch.is_grad_enabled())

    def starts_by_table(self) -> dict[str, list[tuple[int, int]]]:
        """The first row and column of each shard, in its whole table."""
        return {
            name: [tuple(self._shards[n].local_metadata.shard_offsets) for n in numbers]
            for name, numbers in self._numbers.items()
        }

    def _views(self) -> list[Tensor]:
        views: dict[int, Tensor] = {}
        for numbers, weight in zip(self._numbers.values(), self.weights, strict=True):
            pieces = weight.chunk(len(numbers)) if len(numbers) > 1 else [weight]
            views.update(zip(numbers, pieces, strict=True))
        return [views[number] for number in range(len(views))]

    # TorchRec calls the rest.

    def named_parameters_by_table(self) -> Iterator[tuple[str, nn.Parameter]]:
        return zip(self._numbers, self.weights, strict=True)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        views = [view.detach() for view in self._views()]
        return embedding_kernel.get_state_dict(
            self._shards, views, self._process_group, destination, prefix
        )

    def flush(self, *_: Any, **__: Any) -> None:
        """There is no cache."""

    purge = prefetch = flush


class _WithStandIns(torch.autograd.Function):
    """Gives empty parameters a gradient, so that every rank clips and steps the same tables."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *stand_ins: Tensor) -> Tensor:
        ctx.kinds = [(stand_in.shape, stand_in.dtype) for stand_in in stand_ins]
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (gradient,) = gradients
        return gradient, *[gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.kinds]


def _with_stacked_ids(
    features: KeyedJaggedTensor, batch_sizes: list[int], windows: Tensor
) -> KeyedJaggedTensor:
    """Moves each id down to its shard's rows. A bad one stays bad, and reaches no other shard."""
    ids, offsets, keys = features.values(), features.offsets(), features.keys()
    first, rows = windows[feature_of_each_id(len(ids), offsets, len(keys), batch_sizes)].unbind(1)
    is_good = (ids >= 0) & (ids < rows)
    return KeyedJaggedTensor(
        keys,
        (ids + first).where(is_good, -1),
        features.weights_or_none(),
        features.lengths(),
        offsets,
        stride_per_key_per_rank=features.stride_per_key_per_rank() if batch_sizes else None,
        length_per_key=features.length_per_key_or_none(),
    )
