"""The state that any optimizer keeps for each row of a table, and its first values."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from dense_emb._core.torch_private import uncoalesced_parts

T = TypeVar("T")
Group = dict[str, Any]


def live(kind: type[T]) -> list[T]:
    """Every object of this class. A parameter does not know who holds it."""
    kinds = [kind]
    for parent in kinds:
        kinds += parent.__subclasses__()
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    # Not `get_objects`, whose list would hold what other threads are still building.
    found = [value for value in gc.get_referrers(*set(kinds)) if issubclass(type(value), kind)]
    if was_frozen:
        gc.freeze()
    return found


def live_optimizers() -> list[Optimizer]:
    """Those with groups of their own, which wrappers only show."""
    return [optimizer for optimizer in live(Optimizer) if "param_groups" in vars(optimizer)]


def groups_by_parameter(optimizer: Optimizer | None) -> dict[Tensor, Group]:
    groups = [] if optimizer is None else optimizer.param_groups
    return {parameter: group for group in groups for parameter in group["params"]}


def holders_of(weight: Tensor, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    return [optimizer for optimizer in optimizers if weight in groups_by_parameter(optimizer)]


def entries(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    # Adafactor's `col_var` is `[1, width]`, which a table of one row would pass for.
    return {
        name: value
        for name, value in (optimizer.state.get(weight) or {}).items()
        if isinstance(value, Tensor) and value.shape[:1] == weight.shape[:1] and name != "col_var"
    }


def first_value(name: str, group: Group, new_rows: Tensor | float) -> Tensor | float:
    if name == "sum":  # Adagrad
        return group.get("initial_accumulator_value", 0)
    if name == "step_size":  # Rprop
        return float(group["lr"])
    if name == "ax":  # ASGD's average of the parameter
        return new_rows
    return 0


def is_fresh(
    optimizer: Optimizer, group: Group, weight: Tensor, rows: Tensor, values: Tensor
) -> bool:
    """Whether `reset` would change nothing."""
    return all(
        (state.index_select(0, rows).to_dense() == first_value(name, group, values)).all()
        for name, state in entries(optimizer, weight).items()
    )


def reset(
    optimizer: Optimizer, group: Group, weight: Tensor, rows: Tensor, values: Tensor | float
) -> None:
    """Of rows that start again, from `values`."""
    for name, state in entries(optimizer, weight).items():
        first = first_value(name, group, values)
        if state.is_sparse:  # SGD's momentum, under sparse gradients
            indices, parts = uncoalesced_parts(state)
            parts[torch.isin(indices[0], rows)] = 0
        elif isinstance(first, Tensor):
            state.index_copy_(0, rows, first)
        else:
            state.index_fill_(0, rows, first)
