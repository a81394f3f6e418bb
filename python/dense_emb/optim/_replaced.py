"""Sharding replaces a table's parameter. An optimizer that holds the old one trains nothing."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

_successors: Any = WeakIdKeyDictionary()


def note_replacement(old: Tensor, new: Tensor) -> None:
    _successors[old] = weakref.ref(new)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _successors:
        return
    for group in optimizer.param_groups:
        for old in group["params"]:
            new = _successors[old]() if old in _successors else None
            if new is not None and new.grad is not None and old.grad is None:
                raise ValueError(
                    "the optimizer holds a table that dense_emb has since replaced by its shards, "
                    "so it would not train it. Make the optimizer after sharding"
                )
