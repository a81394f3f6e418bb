"""What torch and TorchRec must know of our shards, and have no hook for.

The first sharding wraps a few of their functions. Without shards, each acts as before.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import default_planner
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torchrec.distributed.types import ShardedTensor
from torchrec.optim import KeyedOptimizer, clipping

from dense_emb._core.torch_private import LISTS_SHARDED_TENSORS
from dense_emb._lazy.shard_gradient import ShardGradient
from dense_emb.torchrec import _hooks
from dense_emb.torchrec._in_backward import note_scaled_loss
from dense_emb.torchrec._sharded_state import as_held, as_saved, is_split, table_of

_NEED_WHOLE_TABLES = torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS


@functools.cache
def install() -> None:
    for kind in Optimizer, KeyedOptimizer:
        _wrap(kind, "state_dict", _state_dict)
        _wrap(kind, "load_state_dict", _load_state_dict)
    _wrap(default_planner, LISTS_SHARDED_TENSORS, _with_tables_held_elsewhere)
    _wrap(clipping, "_batch_cal_norm", _norm_over_groups)
    _wrap(torch.amp.GradScaler, "scale", _scale)
    register_optimizer_step_pre_hook(_check_optimizer)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    _hooks.require(owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _state_dict(original: Any, optimizer: Any) -> Any:
    return _with_converted_state(as_saved, optimizer, original(optimizer))


def _load_state_dict(original: Any, optimizer: Any, state_dict: Any) -> Any:
    def held(state: dict[str, Any], parameter: Tensor, name: str) -> Any:
        state = as_held(state, parameter, name)
        if parameter in table_of and len(parameter) == 0:  # a stored empty tensor may be 1-D
            current = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == (0,):
                    state[key] = value.view(current.get(key, parameter).shape)
        return state

    return original(optimizer, _with_converted_state(held, optimizer, state_dict))


def _with_converted_state(convert: Callable[..., Any], optimizer: Any, saved: Any) -> Any:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(parameter in table_of for parameter in parameters):
        return saved
    if isinstance(optimizer, KeyedOptimizer):
        by_key = optimizer.params
    else:  # torch reports groups of other sizes
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        by_key = dict(zip(keys, parameters, strict=True)) if len(keys) == len(parameters) else {}
    state = dict(saved["state"])
    for key in state.keys() & by_key.keys():
        # A checkpoint loads what is not a tensor, such as a step count, under "0" instead of 0.
        beside = state.pop(str(key), {}) if isinstance(key, int) else {}
        state[key] = convert({**state[key], **beside}, by_key[key], f"parameter {key}")
    return {**saved, "state": state}


def _with_tables_held_elsewhere(original: Any, state_dict: dict[str, Any]) -> Any:
    """torch drops them, then takes the gap for an old format, and cannot find `param_groups`."""
    listed = original(state_dict)
    values, paths = default_planner.flatten_state_dict(state_dict)
    for key, value in values.items():
        if isinstance(value, ShardedTensor) and not value.local_shards():
            default_planner.set_element(listed, paths[key], value)
    return listed


def _norm_over_groups(
    original: Any, grad_list: list[Tensor], max_norm: float, norm_type: float = 2.0, **options: Any
) -> Tensor:
    """TorchRec's `enable_global_grad_clip` would add up norms that already count every rank."""
    ours = [gradient for gradient in grad_list if type(gradient) is ShardGradient]
    if not ours:
        return original(grad_list, max_norm, norm_type, **options)
    total = original(ours, max_norm, norm_type)
    if others := [gradient for gradient in grad_list if type(gradient) is not ShardGradient]:
        rest = original(others, max_norm, norm_type, **options)
        return total.maximum(rest) if norm_type == math.inf else total + rest
    return total


def _scale(original: Any, scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaler.is_enabled() and not torch.compiler.is_compiling():
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(note_scaled_loss)
    return scaled


def _check_optimizer(optimizer: Any, *_: Any) -> None:
    if not isinstance(optimizer, _NEED_WHOLE_TABLES):
        return
    shards = [p for group in optimizer.param_groups for p in group["params"] if p in table_of]
    if any(isinstance(optimizer, torch.optim.LBFGS) or is_split(table_of[p]) for p in shards):
        raise ValueError(
            f"{type(optimizer).__name__} would see only this rank's part of what dense_emb has "
            "sharded. Give the tables to an optimizer of dense_emb.optim"
        )
    for shard in shards:
        if shard.numel() == 0:  # these optimizers divide by the size
            shard.grad = None
