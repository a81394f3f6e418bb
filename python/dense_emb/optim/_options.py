"""Checks a parameter group's options, which a scheduler or a checkpoint may change at any time."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dense_emb._core.arguments import as_flag, as_int
from dense_emb._core.rules import UpdateOptions

Group = dict[str, Any]


def read_options(
    group: Group, defaults: Mapping[str, Any], torch_options: Mapping[str, Any]
) -> UpdateOptions:
    """`torch_options` are those that we lack, each with the value that turns it off.

    Any other key that `defaults` lacks is the user's own, even if another rule has such an option.
    """
    for name, off in torch_options.items():
        if group.get(name, off) != off:
            raise ValueError(f"{name} is {group[name]!r}, but dense_emb.optim has no such option")
    options = UpdateOptions(
        lr=read_lr(group["lr"]),
        weight_decay=_amount(group["weight_decay"], "weight_decay"),
        decoupled_weight_decay=as_flag(group["decoupled_weight_decay"], "decoupled_weight_decay"),
        stochastic_rounding=as_flag(group["stochastic_rounding"], "stochastic_rounding"),
    )
    if "eps" in defaults:
        options.eps = _amount(group["eps"], "eps")
    if "lr_decay" in defaults:
        options.lr_decay = _amount(group["lr_decay"], "lr_decay")
    if "betas" in defaults:
        options.betas = _betas(group["betas"])
    return options


def read_lr(lr: Any) -> float | Tensor:
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"lr has shape {list(lr.shape)}, but must be one number")
    # Reading one on a GPU would wait for it.
    return lr if isinstance(lr, Tensor) and not lr.is_cpu else _amount(lr, "lr")


def check_options(
    group: Group, defaults: Mapping[str, Any], torch_options: Mapping[str, Any]
) -> None:
    """`read_options`, and the options that the kernels do not read."""
    read_options(group, defaults, torch_options)
    _amount(group.get("initial_accumulator_value", 0), "initial_accumulator_value")
    as_int(group["seed"], "seed")
    as_flag(group["lazy"], "lazy")
    for name in "differentiable", "amsgrad":
        if group.get(name):
            raise ValueError(f"{name} is True, but dense_emb.optim has no such option")


def _amount(value: Any, name: str) -> float:
    if type(value) not in (float, int) and not isinstance(value, numbers.Real | Tensor):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} is {number}, but must be finite, and 0 or more")
    return number


def _betas(betas: Any) -> tuple[float, float]:
    if isinstance(betas, list | tuple) and len(betas) == 2:
        first, second = _amount(betas[0], "betas[0]"), _amount(betas[1], "betas[1]")
        if first < 1 and second < 1:
            return first, second
    raise ValueError(f"betas is {betas!r}, but must be two numbers, each at least 0 and below 1")
