"""What lookups and optimizers tell each other through a parameter.

The marks are attributes of the parameter, since `torch.compile` guards a graph on those.
"""

from collections import OrderedDict
from collections.abc import Sequence
from operator import mul
from typing import Any

from torch import Tensor

from dense_emb._ops import torch_private

_LAZY = "_dense_emb_lazy"
_SEED = "_dense_emb_seed"
_TABLE_SHAPES = "_dense_emb_table_shapes"


class LazyMark:
    """A table has one for as long as some optimizer wants its gradient lazy."""

    def __init__(self) -> None:
        self.holders = 0

    def __reduce__(self) -> Any:
        # No optimizer holds a copy of the table. This stand-in loads anywhere, even `weights_only`.
        return OrderedDict, ()


class LazyTables:
    """Keeps tables marked for as long as it lives.

    `weakref.finalize` would keep alive a table that holds its optimizer, and `swap_tensors`
    refuses a table that has a weak reference.
    """

    def __init__(self) -> None:
        self._marked: list[tuple[Tensor, LazyMark]] = []

    def add(self, tables: Sequence[Tensor]) -> None:
        for table in tables:
            if not is_marked_lazy(table):
                setattr(table, _LAZY, LazyMark())
            mark = getattr(table, _LAZY)
            mark.holders += 1
            self._marked.append((table, mark))

    def clear(self) -> None:
        while self._marked:
            table, mark = self._marked.pop()
            mark.holders -= 1
            if mark.holders == 0 and getattr(table, _LAZY, None) is mark:
                delattr(table, _LAZY)

    __del__ = clear


def share_lazy_mark(table: Tensor, stand_in: Tensor) -> None:
    """For a tensor that takes the place of `table` in one lookup, such as a DTensor's shard."""
    if is_marked_lazy(table):
        setattr(stand_in, _LAZY, getattr(table, _LAZY))


def is_marked_lazy(table: Tensor) -> bool:
    return isinstance(getattr(table, _LAZY, None), LazyMark)


def which_are_lazy(weights: Sequence[Tensor]) -> list[bool] | None:
    """`is_marked_lazy` of each, or None if none is."""
    lazy = [isinstance(getattr(weight, _LAZY, None), LazyMark) for weight in weights]
    return lazy if any(lazy) and torch_private.has_wrappers else None


def mark_seed(table: Tensor, seed: int) -> None:
    """Says that an optimizer rounds the table with this seed."""
    setattr(table, _SEED, seed)


def last_seed(table: Tensor) -> int | None:
    return getattr(table, _SEED, None)


def mark_flat(weights: Tensor, table_shapes: list[int]) -> None:
    """Says that a 1-D parameter holds these tables back to back, as in a flat `Layout`."""
    setattr(weights, _TABLE_SHAPES, table_shapes)


def flat_table_shapes(parameter: Tensor) -> list[int] | None:
    shapes = getattr(parameter, _TABLE_SHAPES, None)
    if shapes and torch_private.is_in_fsdp_flat_parameter(parameter):  # it may be only a part
        return shapes if parameter.numel() == sum(map(mul, shapes[::2], shapes[1::2])) else None
    return shapes
