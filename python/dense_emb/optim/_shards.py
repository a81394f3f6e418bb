"""All that the optimizers know of sharded tables. A step works on each rank's own shards.

A sharded parameter is a DTensor, or a plain one that `mark_shards` has placed in its whole table.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from dense_emb._initialization import is_dtensor
from dense_emb._ops.deferred_backward import Backward
from dense_emb._ops.lazy_gradient import is_lazy, wrap
from dense_emb._ops.shard_gradient import local_part
from dense_emb._ops.torch_private import local_shape_and_offset
from dense_emb._ops.update import Rule, TableUpdate

_SHARDS = "_dense_emb_shards"


def mark_shards(parameter: Tensor, starts: list[tuple[int, int]], *, by_columns: bool) -> None:
    """Says that `parameter` holds shards of one shape, one below the other.

    Args:
        starts: each shard's first row and column in the whole table.
        by_columns: whether any rank holds only a part of a row.
    """
    setattr(parameter, _SHARDS, (starts, by_columns))


def is_sharded(parameter: Tensor) -> bool:
    return is_dtensor(type(parameter)) or hasattr(parameter, _SHARDS)


def needs_whole_rows(rule: Rule, weight_decay: float) -> str | None:
    """The name of what would give other results on a column shard than in one process, if any.

    A rank cannot see a row's mean square. Nor can it see whether a row whose gradient is zero in
    its own columns is left alone, which matters only if a zero gradient changes something.
    """
    if rule == Rule.ROWWISE_ADAGRAD:
        return "RowwiseAdagrad"
    if rule == Rule.SPARSE_ADAM:
        return "SparseAdam"
    return "weight_decay" if weight_decay else None


def check_rule(rule: Rule, parameter: Tensor, weight_decay: float) -> None:
    """Every rank decides alike, whatever it holds."""
    if (what := needs_whole_rows(rule, weight_decay)) and _is_sharded_by_columns(parameter):
        raise ValueError(
            f"a parameter is sharded by columns, but {what} needs whole rows. Shard it by rows, or "
            "use SGD or Adagrad without weight_decay"
        )


def _is_sharded_by_columns(parameter: Any) -> bool:
    if is_dtensor(type(parameter)):
        return any([getattr(placement, "dim", 0) != 0 for placement in parameter.placements])
    return getattr(parameter, _SHARDS, ([], False))[1]


def new_state(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Not initialised, and placed as the DTensor `parameter` is."""
    from torch.distributed.tensor import empty

    mesh, placements = parameter.device_mesh, parameter.placements
    return empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def check_state(name: str, state: Tensor, parameter: Tensor) -> None:
    ours, given = _placing(parameter), _placing(state)
    if given != ours:
        raise ValueError(
            f"the state {name!r} is {given}, but its parameter is {ours}. Load it through "
            "torch.distributed.checkpoint"
        )


def _placing(tensor: Any) -> str:
    if not is_dtensor(type(tensor)):
        return "a plain tensor"
    return f"placed as {tensor.placements} on ranks {tensor.device_mesh.mesh.tolist()}"


def local_gradient(parameter: Any, gradient: Any) -> Tensor:
    if not is_dtensor(type(parameter)):
        return local_part(gradient)
    if gradient.placements != parameter.placements:  # such as a partial sum
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.to_local()


def local_updates(update: TableUpdate, gradient: Tensor) -> list[tuple[TableUpdate, Tensor]]:
    """For each shard on this rank, its update and its gradient. Takes the `local_gradient`."""
    parameter: Any = update.weight
    if is_dtensor(type(parameter)):
        _, offset = local_shape_and_offset(parameter)
        column = sum([n * math.prod(parameter.shape[d + 1 :]) for d, n in enumerate(offset) if d])
        starts = [(offset[0] if offset else 0, column)]
        update.weight = parameter.to_local()
        update.state = [state.to_local() for state in update.state]  # type: ignore[attr-defined]
    else:
        starts, _ = getattr(parameter, _SHARDS)
    if len(starts) < 2:
        update.first_row, update.first_column = starts[0] if starts else (0, 0)
        return [(update, gradient)]

    height = len(parameter) // len(starts)
    updates = []
    for number, (first_row, first_column) in enumerate(starts):
        rows = slice(number * height, (number + 1) * height)
        shard = dataclasses.replace(
            update,
            weight=parameter[rows],
            state=[state[rows] for state in update.state],
            step=update.step.clone() if number else update.step,  # the kernels count for each
            first_row=first_row,
            first_column=first_column,
        )
        updates.append((shard, _gradient_of_rows(gradient, rows, shard.weight)))
    return updates


def _gradient_of_rows(gradient: Any, rows: slice, like: Tensor) -> Tensor:
    """`gradient[rows]`, but lazy if `gradient` is."""
    if not is_lazy(gradient):
        return gradient.to_dense()[rows]
    terms = [
        (_narrowed(b, table, rows), table, scale) for b, table, scale in gradient.deferred.terms
    ]
    return wrap(like, gradient.deferred.with_terms(tuple(terms)))


def _narrowed(backward: Backward, table: int, rows: slice) -> Backward:
    """As if the lookup had held only these rows of `table`, as a row shard."""
    layout = backward.call.layout
    shapes = list(layout.table_shapes)
    shards = [n for height in shapes[::2] for n in (0, height)]
    shapes[2 * table], shards[2 * table] = rows.stop - rows.start, rows.start
    layout = layout._replace(table_shapes=shapes, row_shards=shards)
    call = dataclasses.replace(backward.call, layout=layout, plan=None)
    return dataclasses.replace(backward, call=call)
