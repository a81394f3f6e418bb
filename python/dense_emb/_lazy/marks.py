"""How optimizers tell lookups to make a table's gradient lazy.

The mark is an attribute of the parameter, since `torch.compile` guards a graph on those.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dense_emb._core import torch_private

LAZY = "_dense_emb_lazy"


class Transient:
    """An attribute that a copy or a pickle of its holder leaves behind."""

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # which loads anywhere, even with `weights_only`


class LazyMark(Transient):
    """A table has one for as long as some optimizer wants its gradient lazy."""

    holders = 0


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
                setattr(table, LAZY, LazyMark())
            mark = getattr(table, LAZY)
            mark.holders += 1
            self._marked.append((table, mark))

    def clear(self) -> None:
        while self._marked:
            table, mark = self._marked.pop()
            mark.holders -= 1
            if mark.holders == 0 and getattr(table, LAZY, None) is mark:
                delattr(table, LAZY)

    __del__ = clear


def share_lazy_mark(table: Tensor, stand_in: Tensor) -> None:
    """For a tensor that takes the place of `table` in one lookup, such as a DTensor's shard."""
    if is_marked_lazy(table):
        setattr(stand_in, LAZY, getattr(table, LAZY))


def is_marked_lazy(table: Tensor) -> bool:
    return isinstance(getattr(table, LAZY, None), LazyMark)


def which_are_lazy(weights: Sequence[Tensor]) -> list[bool] | None:
    """`is_marked_lazy` of each, or None if none is."""
    lazy = [type(getattr(weight, LAZY, None)) is LazyMark for weight in weights]
    return lazy if any(lazy) and torch_private.has_wrappers else None
