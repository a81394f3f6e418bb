"""Tables, and their optimizer state, as the `ShardedTensor`s of TorchRec's state dicts."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torchrec.distributed.types import Shard, ShardedTensor, ShardMetadata

from dense_emb._lazy.shard_gradient import local_part

# For each parameter that holds a rank's shards, its table as the model's state dict gives it.
table_of: Any = WeakIdKeyDictionary()


def whole_shape(table: Tensor) -> list[int]:
    return list(table.metadata().size if isinstance(table, ShardedTensor) else table.shape)


def local_windows(table: Tensor) -> list[tuple[list[int], list[int]]] | None:
    """Where each shard on this rank starts, and its shape."""
    if not isinstance(table, ShardedTensor):
        return None
    return [(s.metadata.shard_offsets, s.metadata.shard_sizes) for s in table.local_shards()]


def is_split(table: Tensor) -> bool:
    return not isinstance(table, ShardedTensor) or len(table.metadata().shards_metadata) > 1


def sharded_like(table: ShardedTensor, state: Tensor, *, by_row: bool) -> ShardedTensor:
    """`state`, which has a value for each element or each row of this rank's shards of `table`.

    The result shares its memory.
    """

    def cut_shape(shape: Any) -> list[int]:
        return [shape[0], *state.shape[1:]] if by_row else list(shape)

    def cut(place: ShardMetadata) -> ShardMetadata:
        offsets = place.shard_offsets[: state.dim()]
        return ShardMetadata(offsets, cut_shape(place.shard_sizes), place.placement)

    places = [cut(shard.metadata) for shard in table.local_shards()]
    pieces = state.split([place.shard_sizes[0] for place in places]) if places else []
    whole = copy.deepcopy(table.metadata())
    whole.shards_metadata = list(map(cut, whole.shards_metadata))
    whole.size = torch.Size(cut_shape(whole.size))
    whole.tensor_properties.dtype = state.dtype
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        list(map(Shard, pieces, places)), whole, process_group=table._process_group
    )


def as_saved(value: Any, parameter: Tensor, name: str) -> Any:
    """Optimizer state as a checkpoint needs it: sharded, if it is one rank's part.

    A plain tensor would pass for a replica, and all but one rank's would be lost.
    """
    if parameter not in table_of:
        return value
    if isinstance(value, dict):
        return {key: as_saved(item, parameter, f"{key} of {name}") for key, item in value.items()}
    if isinstance(value, list):
        return [as_saved(item, parameter, name) for item in value]
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    table, value = table_of[parameter], local_part(value)
    if not isinstance(table, ShardedTensor):
        raise NotImplementedError(
            "dense_emb saves an optimizer's state only without output_dtensor"
        )
    if value.shape == parameter.shape:
        return sharded_like(table, value, by_row=False)
    has_whole_rows = all(s.shard_offsets[1] == 0 for s in table.metadata().shards_metadata)
    if has_whole_rows and value.shape in ((len(parameter),), (len(parameter), 1)):
        return sharded_like(table, value, by_row=True)
    if is_split(table):
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but dense_emb can save the optimizer's state "
            "for a sharded table only if it is a scalar, has the shape of its shard, "
            f"{list(parameter.shape)}, or has one value for each whole row"
        )
    return value


def as_held(value: Any, parameter: Tensor, name: str) -> Any:
    """The inverse of `as_saved`. It also takes this rank's part of a whole table's state."""
    if parameter not in table_of:
        return value
    if isinstance(value, dict):
        return {key: as_held(item, parameter, f"{key} of {name}") for key, item in value.items()}
    if isinstance(value, list):
        return [as_held(item, parameter, name) for item in value]
    table = table_of[parameter]
    if not isinstance(value, Tensor) or (windows := local_windows(table)) is None:
        return value
    shape, (rows, width) = whole_shape(value), whole_shape(table)
    fits = shape in ([rows, width], [rows, 1], [rows])
    if isinstance(value, ShardedTensor):
        dims = 2 if shape == [rows, width] else 1
        ours, given = (
            [(start[:dims], size[:dims]) for start, size in of or []]
            for of in (windows, local_windows(value))
        )
        if not fits or ours != given:
            raise ValueError(
                f"{name} was sharded under another plan than dense_emb's sharder was given; load "
                "it through torch.distributed.checkpoint"
            )
        pieces = [shard.tensor for shard in value.local_shards()]
        if len(pieces) == 1:
            return pieces[0]
    elif fits and shape != list(parameter.shape):
        pieces = [value[top : top + size[0]] for (top, _), size in windows]
        if shape == [rows, width]:
            pieces = [p.narrow(1, at[1], n[1]) for p, (at, n) in zip(pieces, windows, strict=True)]
    else:
        return value
    return torch.cat(pieces) if pieces else parameter.new_empty([0, *shape[1:]], dtype=value.dtype)
