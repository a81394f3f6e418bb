"""An optimizer's state in `torch.distributed.checkpoint`, by parameter name."""

import os
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer
from torchrec.distributed.types import ShardedTensor
from torchrec.optim import KeyedOptimizer

from dense_emb.torchrec._sharded_state import as_saved, whole_shape


def optimizer_state_dict(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The state of `optimizer` by parameter name, for `torch.distributed.checkpoint.save`.

    Args:
        model: a `DistributedModelParallel`, or the unsharded model.
        optimizer: one of `dense_emb.optim`. Or one of torch's whose state for a sharded table has
            that table's shape, or is a scalar: SGD, Adagrad, Adam, AdamW and RMSprop, for example.
    """
    state = {
        name: as_saved(dict(optimizer.state.get(parameter, {})), parameter, name)
        for name, parameter in _held_parameters(model, optimizer)
    }
    settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    # A tuple is saved whole, so that loading need not know what is in it.
    return {"state": {k: v for k, v in state.items() if v}, "param_groups": tuple(settings)}


def load_optimizer_state(
    model: nn.Module, optimizer: Optimizer, path: str | os.PathLike[str], key: str = "optimizer"
) -> None:
    """Loads the `optimizer_state_dict` that was saved under `key` in the checkpoint at `path`.

    Every rank calls it. The plan and the number of ranks may differ from those that saved it.
    """
    metadata = dcp.FileSystemReader(path).read_metadata()
    saved: dict[str, dict[str, Any]] = {}
    for flat_name, steps in metadata.planner_data.items():
        if steps[:2] == (key, "state"):
            saved.setdefault(steps[2], {})[steps[3]] = metadata.state_dict_metadata[flat_name]
    tables = model.state_dict()
    if unknown := sorted(saved.keys() - tables.keys()):
        raise ValueError(f"the checkpoint has optimizer state for {unknown}, which model lacks")

    held = dict(_held_parameters(model, optimizer))
    state: dict[str, dict[str, Any]] = {}
    targets: dict[str, dict[str, Any]] = {}
    for name in held.keys() & saved.keys():
        parameter, table = held[name], tables[name]
        state[name] = {k: _room_for(entry, parameter, table) for k, entry in saved[name].items()}
        targets[name] = as_saved(dict(state[name]), parameter, name)
    loaded: dict[str, Any] = {"state": targets, "param_groups": ()}
    dcp.load({key: loaded}, checkpoint_id=path)

    numbered = optimizer.state_dict()["param_groups"]
    if len(loaded["param_groups"]) != len(numbered):
        raise ValueError(
            f"the checkpoint has {len(loaded['param_groups'])} parameter groups, but optimizer has "
            f"{len(numbered)}"
        )
    numbers = {
        parameter: number
        for group, same in zip(optimizer.param_groups, numbered, strict=True)
        for parameter, number in zip(group["params"], same["params"], strict=True)
    }
    groups = zip(loaded["param_groups"], numbered, strict=True)
    optimizer.load_state_dict(
        {
            # Tensors were filled in place. Anything else was replaced in `targets`.
            "state": {
                numbers[held[name]]: {k: targets[name][k] if v is None else v for k, v in s.items()}
                for name, s in state.items()
            },
            "param_groups": [group | {"params": same["params"]} for group, same in groups],
        }
    )


def _held_parameters(model: nn.Module, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
    if isinstance(optimizer, KeyedOptimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, but must be the optimizer inside it. "
            "Save a fused_optimizer's own state_dict() instead"
        )
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(parameter in names for parameter in parameters):
        raise ValueError("optimizer holds parameters that model lacks; make it after sharding")
    return [(names[parameter], parameter) for parameter in parameters]


def _room_for(entry: Any, parameter: Tensor, table: Tensor) -> Tensor | None:
    if not isinstance(entry, TensorStorageMetadata):
        return None
    if list(entry.size) == whole_shape(table):
        return torch.zeros_like(parameter, dtype=entry.properties.dtype)
    rows = whole_shape(table)[:1]
    if isinstance(table, ShardedTensor) and list(entry.size) in (rows, [*rows, 1]):
        return parameter.new_zeros([len(parameter), *entry.size[1:]], dtype=entry.properties.dtype)
    return torch.zeros(entry.size, dtype=entry.properties.dtype)
