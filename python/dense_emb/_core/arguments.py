"""Checks a user's arguments, and puts them in the form that a `Layout` holds.

What a tensor holds, and where it lies, is checked by the operators.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import torch
import torch.fx
from torch import Tensor

from dense_emb._core.layout import Layout

BatchSizes = Sequence[int] | Sequence[Sequence[int]]


def join_names(names: Sequence[str]) -> str:
    """Features' names as error messages take them: quoted, one a line."""
    return "\n".join([repr(name) for name in names])


def table_shapes(weights: Sequence[Tensor]) -> list[int]:
    shapes = [size for weight in weights for size in weight.shape]
    if len(shapes) != 2 * len(weights):
        table, shape = next((t, list(w.shape)) for t, w in enumerate(weights) if w.dim() != 2)
        raise ValueError(f"weights[{table}] has shape {shape}, but must be 2-D: [rows, width]")
    return shapes


def require_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        message = f"{name} is a {type(value).__name__}, but must be a tensor"
        if isinstance(value, torch.fx.Proxy):
            message += (
                ". torch.fx cannot trace into this call: make its module a leaf, call it from a "
                "function given to torch.fx.wrap, or use torch.export"
            )
        raise TypeError(message)


def per_table(value: Any, tables: int, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * tables
    if len(value) != tables:
        raise ValueError(f"{name} has {len(value)} entries, but there are {tables} tables")
    return value


def feature_tables(feature_table_map: Sequence[int] | None, tables: int) -> list[int]:
    if feature_table_map is None:
        return list(range(tables))
    # Iterating over a dict would give its keys, which may well pass for table numbers.
    if type(feature_table_map) is not list and (
        isinstance(feature_table_map, (Mapping, Set)) or not isinstance(feature_table_map, Iterable)
    ):
        raise ValueError(
            f"feature_table_map is {feature_table_map!r}, but must be a list, in feature order"
        )
    numbers = [as_int(table, "feature_table_map") for table in feature_table_map]
    if not numbers or min(numbers) < 0 or max(numbers) >= tables:
        raise ValueError(
            f"feature_table_map is {numbers}, but must give one or more features a table number "
            f"from 0 to {tables - 1}"
        )
    return numbers


def as_int(value: Any, name: str) -> int:
    """Takes numpy's integers and 0-D CPU tensors too. Not a bool: False would mean row 0."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    number: Any = value
    if isinstance(value, Tensor):
        number = value.item() if value.is_cpu and value.dim() == 0 else None
    # Not `numbers.Integral`: under torch.compile, numpy's integers are 0-D arrays.
    is_scalar = getattr(number, "ndim", 0) == 0
    if isinstance(number, bool) or not is_scalar or not hasattr(number, "__index__"):
        raise ValueError(f"{name} holds {value!r}, but must hold integers")
    # torch 2.11 cannot compile `operator.index` of such an array.
    return as_int(number.item(), name) if hasattr(number, "item") else operator.index(number)


def as_flag(value: Any, name: str) -> bool:
    if value not in (None, False, True):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


# TorchScript compiles the next four functions, and cannot read this file's constants.


def mode_number(mode: str) -> int:
    if mode == "sum":
        return 0
    if mode == "mean":
        return 1
    if mode == "max":
        return 2
    raise ValueError(f"mode is '{mode}', but must be 'sum', 'mean' or 'max'")


def padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return -1  # NO_PADDING
    if not torch.jit.is_scripting():
        padding_idx = as_int(padding_idx, "padding_idx")
    if padding_idx < -rows or padding_idx >= rows:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {rows} rows")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def one_table_layout(shape: list[int], mode: str, padding_idx: int | None) -> Layout:
    if len(shape) != 2:
        raise ValueError(f"weight has shape {shape}, but must be 2-D: [rows, width]")
    padding = -1 if padding_idx is None else padding_row(padding_idx, shape[0])
    none: list[int] = []
    return Layout(shape, [0], [mode_number(mode)], [padding], none, none, False, False)


def flatten_any_batch_sizes(sizes: list[int] | list[list[int]] | None, features: int) -> list[int]:
    """`flatten_batch_sizes`, which a script cannot call, since it takes any type."""
    if not torch.jit.is_scripting():
        return flatten_batch_sizes(sizes, features)
    flat: list[int] = []
    by_rank: list[list[int]] = []
    if sizes is None:
        return flat
    if torch.jit.isinstance(sizes, list[int]):
        by_rank = [[size] for size in sizes]  # type: ignore[list-item]
    elif torch.jit.isinstance(sizes, list[list[int]]):
        by_rank = sizes  # type: ignore[assignment]
    ranks = [len(own) for own in by_rank]
    if len(ranks) != features or min(ranks) != max(ranks) or ranks[0] == 0:
        raise ValueError(f"batch_sizes is {by_rank}, but must be [{features}][ranks]")
    for own in by_rank:
        flat += own
    return flat


def flatten_batch_sizes(batch_sizes: Any, features: int) -> list[int]:
    if batch_sizes is None:
        return []
    if not isinstance(batch_sizes, list | tuple) or len(batch_sizes) != features:
        raise ValueError(
            f"batch_sizes is {batch_sizes!r}, but must be a list with an entry for each of the "
            f"{features} features"
        )
    by_rank = [sizes if isinstance(sizes, list | tuple) else [sizes] for sizes in batch_sizes]
    if any(len(sizes) != len(by_rank[0]) or not sizes for sizes in by_rank):
        raise ValueError(
            f"batch_sizes is {batch_sizes!r}, but every feature must have the same number of "
            "ranks, and at least one"
        )
    return [as_int(size, "batch_sizes") for sizes in by_rank for size in sizes]
