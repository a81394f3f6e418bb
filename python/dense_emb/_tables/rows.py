"""`TableRows`: the one owner of what happens to a parameter's rows."""

import math
from dataclasses import dataclass
from operator import mul
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dense_emb._autograd.distribution import distribution_of
from dense_emb._core import torch_private
from dense_emb._core.commits import in_turn
from dense_emb._files.file_table import file_table
from dense_emb._runtime.memory import prefer_huge_pages
from dense_emb._tables import growth
from dense_emb._tables.table import MAX_DYNAMIC_ROWS, Table

MAX_ROWS = 2**32 - 2  # of one lookup, over all its tables

# Attributes of the parameter, which is all that an optimizer is given.
_TABLE_SHAPES, _SHARDS = MARKS = "_dense_emb_table_shapes", "_dense_emb_shards"
_SEED = "_dense_emb_seed"


def is_dtensor(tensor: Any) -> bool:
    # Not `isinstance`: DTensor is slow to import, and some builds of torch lack it.
    return type(tensor).__name__ == "DTensor"


class Window(NamedTuple):
    """A part of a parameter that is updated as one table, and where it lies in the whole."""

    rows: int
    width: int
    first_row: int = 0
    first_column: int = 0


@dataclass(frozen=True, slots=True)
class TableRows:
    """A parameter may hold one table, several back to back, or this rank's shards of one."""

    weight: Any

    def mark_flat(self, table_shapes: list[int]) -> None:
        """Says that a 1-D parameter holds these tables, as in a flat `Layout`."""
        setattr(self.weight, _TABLE_SHAPES, table_shapes)

    def mark_shards(self, starts: list[tuple[int, int]], *, by_columns: bool) -> None:
        """Says that it holds shards of one shape, one below the other.

        Args:
            starts: each shard's first row and column in the whole table.
            by_columns: whether any rank holds only a part of a row.
        """
        setattr(self.weight, _SHARDS, (starts, by_columns))

    def mark_seed(self, seed: int) -> None:
        """Says that an optimizer rounds the rows with this seed."""
        setattr(self.weight, _SEED, seed)

    @property
    def last_seed(self) -> int | None:
        return getattr(self.weight, _SEED, None)

    @property
    def flat_shapes(self) -> list[int] | None:
        shapes = getattr(self.weight, _TABLE_SHAPES, None)
        if shapes and torch_private.is_in_fsdp_flat_parameter(self.weight):  # it may be only a part
            is_whole = self.weight.numel() == sum(map(mul, shapes[::2], shapes[1::2]))
            return shapes if is_whole else None
        return shapes

    @property
    def is_column_sharded(self) -> bool:
        if is_dtensor(self.weight):
            return any([getattr(placement, "dim", 0) != 0 for placement in self.weight.placements])
        return getattr(self.weight, _SHARDS, ([], False))[1]

    def windows(self) -> list[Window]:
        """In the order of this rank's memory. A row is all that follows the first dimension.

        flat tables of [2, 3] and [4, 1]             ->  (2, 3, 0, 0), (4, 1, 2, 0)
        [10, 4] with shards at (0, 0) and (0, 8)     ->  (5, 4, 0, 0), (5, 4, 0, 8)
        """
        shape, starts = self.weight.shape, getattr(self.weight, _SHARDS, [[]])[0] or [(0, 0)]
        if is_dtensor(self.weight):
            local, offset = torch_private.local_shape_and_offset(self.weight)
            column = sum([n * math.prod(shape[d + 1 :]) for d, n in enumerate(offset) if d])
            shape, starts = local, [(offset[0] if offset else 0, column)]
        elif len(shape) == 1 and (sizes := self.flat_shapes):
            return [
                Window(sizes[n], sizes[n + 1], sum(sizes[:n:2])) for n in range(0, len(sizes), 2)
            ]
        rows, width = math.prod(shape[:1]) // len(starts), math.prod(shape[1:])
        return [Window(rows, width, *start) for start in starts]

    @torch.no_grad()
    def reset(self, std: float) -> None:
        """Draws every row from N(0, std²). If the table is distributed, every rank must call it."""
        weight = self.weight
        if weight.is_meta:  # where `normal_` would first import the compiler
            return
        if file_table(weight):
            raise ValueError(
                "a table in a file is drawn only when the file is made. Reset the model's other "
                "modules one by one, or make new files with TableFiles(model, folder, 'x')"
            )
        if not is_dtensor(weight):
            prefer_huge_pages(weight)
            nn.init.normal_(weight, std=std)
            return self._share_rows(0)
        # Shards differ and replicas agree. On the CPU, DTensor's own `normal_` promises neither.
        shard, mesh, shard_number = weight.to_local(), weight.device_mesh, 0
        seed = torch.randint(2**62, (1,), device="cpu").to(mesh.device_type)
        for dim, placement in enumerate(weight.placements):
            dist.broadcast(seed, group=mesh.get_group(dim), group_src=0)
            if not placement.is_replicate():
                shard_number = shard_number * mesh.size(dim) + mesh.get_local_rank(dim)
        generator = torch.Generator(shard.device).manual_seed(int(seed) + shard_number)
        prefer_huge_pages(nn.Parameter(shard))
        shard.normal_(std=std, generator=generator)

    @torch.no_grad()
    def zero_row(self, row: int) -> None:
        # Indexing a DTensor would gather the table, and change only that copy.
        (window,), local = self.windows(), local_tensor(self.weight)
        if 0 <= row - window.first_row < window.rows:
            local.detach()[row - window.first_row] = 0

    def grow(self, name: str, table: Table, rows: int, optimizer: Any, vocabulary: Any) -> None:
        """Also grows the gradient, the optimizers' state and a dynamic table's vocabulary."""
        if is_dtensor(self.weight):
            raise ValueError(f"table {name!r} is sharded. Resize it before it is sharded")
        first_new_row = len(self.weight)
        most = table.max_embeddings or MAX_DYNAMIC_ROWS if table.dynamic else MAX_ROWS
        if not first_new_row <= rows <= most:
            raise ValueError(
                f"num_embeddings is {rows}, but table {name!r} has {first_new_row} rows, and "
                f"can only grow, to at most {most}"
            )
        if optimizer is not None:
            growth.check_optimizer(self.weight, optimizer)
        if rows > first_new_row:
            optimizers = growth.optimizers_to_grow(self.weight, optimizer)
            std = None if table.dynamic else table.init_std
            commits = [growth.prepare(name, self.weight, rows, std, optimizers)]
            commits += [vocabulary.prepare_growth(rows)] if table.dynamic else []
            in_turn(commits)()
        self._share_rows(first_new_row)

    @torch.no_grad()
    def clear(self) -> None:
        """A dynamic table's rows are zeros until an id gets them. Every rank must call it."""
        if not self.weight.is_meta:
            prefer_huge_pages(self.weight)
            self.weight.zero_()
            self._share_rows(0)

    def _share_rows(self, first_row: int) -> None:
        """Each replica has drawn its own."""
        if distribution := distribution_of(self.weight):
            distribution.share_rows(self.weight, first_row)


def local_tensor(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor
