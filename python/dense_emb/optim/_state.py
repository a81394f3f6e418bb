"""A parameter's optimizer state: its shape, its first values, and its form in a state dict."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.rules import Rule
from dense_emb._runtime.memory import prefer_huge_pages
from dense_emb._tables.rows import TableRows, is_dtensor, local_tensor

State = dict[str, Any]


def state_shape(rule: Rule, parameter: Tensor) -> tuple[int, ...]:
    if rule != Rule.ROWWISE_ADAGRAD:
        return parameter.shape
    shapes = TableRows(parameter).flat_shapes
    return (math.prod(parameter.shape[:1]) if shapes is None else sum(shapes[::2]),)


@torch.inference_mode(False)  # a checkpoint may be taken under it
def new_state(rule: Rule, names: Sequence[str], parameter: Any, value: float) -> State:
    shape, dtype = state_shape(rule, parameter), sum_dtype(parameter.dtype)
    state = {"step": torch.zeros((), dtype=torch.int64, device=parameter.device)}
    for name in names:
        if is_dtensor(parameter):
            from torch.distributed import tensor  # slow to import

            placing = {"device_mesh": parameter.device_mesh, "placements": parameter.placements}
            empty: Tensor = tensor.empty(shape, dtype=dtype, **placing)
        else:
            empty = torch.empty(shape, dtype=dtype, device=parameter.device)
            prefer_huge_pages(nn.Parameter(empty))
        state[name] = empty.fill_(value)
    return state


def fits(rule: Rule, names: Sequence[str], parameter: Tensor, state: State) -> bool:
    """Whether a step can take `state` as it is."""
    step, device = state.get("step"), parameter.device
    if not (_is_like(step, device, torch.int64) and state["step"].numel() == 1):
        return False
    for name in names:
        tensor: Any = state.get(name)
        if not (
            _is_like(tensor, device, sum_dtype(parameter.dtype))
            and tensor.shape == state_shape(rule, parameter)
            and tensor.is_contiguous()
            and is_dtensor(tensor) == is_dtensor(parameter)
        ):
            return False
    return True


def _is_like(value: Any, device: torch.device, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype and value.device == device


def is_unused(names: Sequence[str], state: State, value: float) -> bool:
    """Whether `state` holds no more than `new_state` would, whatever its shape."""
    tensors = [local_tensor(state[name]) for name in names if name in state]
    return not state.get("step") and all((tensor == value).all() for tensor in tensors)


@torch.inference_mode(False)
def fitted_state(rule: Rule, names: Sequence[str], parameter: Tensor, given: State) -> State:
    """`given` in the form that a step takes: from a state dict, a wrapper or another device."""
    if not {"step", *names} <= given.keys() and names:
        raise ValueError(f"a parameter's state has {list(given)}, but needs {['step', *names]}")
    shape, dtype = state_shape(rule, parameter), sum_dtype(parameter.dtype)
    step = _step_count(given.get("step", 0))  # torch's SGD has none
    state = {**given, "step": torch.full((), step, dtype=torch.int64, device=parameter.device)}
    for name in names:
        tensor = given[name]
        # TorchRec's row-wise sums are [rows, 1].
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"the state {name!r} has shape {list(tensor.shape)}, but a parameter of "
                f"shape {list(parameter.shape)} needs {list(shape)}. When you resize a table, "
                "pass the optimizer to resize. With a dynamic table, load the model first"
            )
        if _placing(tensor) != _placing(parameter):
            raise ValueError(
                f"the state {name!r} is {_placing(tensor)}, but its parameter is "
                f"{_placing(parameter)}. Load it through torch.distributed.checkpoint"
            )
        tensor = tensor.to(parameter.device, dtype).contiguous()
        state[name] = tensor if tensor.shape == shape else tensor.view(shape)
    return state


def _placing(tensor: Any) -> str:
    if not is_dtensor(tensor):
        return "a plain tensor"
    return f"placed as {tensor.placements} on ranks {tensor.device_mesh.mesh.tolist()}"


def _step_count(step: Any) -> int:
    count = step.item() if hasattr(step, "item") else step
    if not isinstance(count, int | float) or count < 0 or count % 1 != 0:
        raise ValueError(f"a parameter's step is {step!r}, but must be a whole number, 0 or more")
    return int(count)


def saved_state(rule: Rule, state: State) -> State:
    """With `step` as torch's optimizer of the same name keeps it."""
    if "step" not in state:
        return state
    step = _step_count(state["step"])
    if rule == Rule.SPARSE_ADAM:
        return {**state, "step": step}
    dtype = torch.float32 if step <= 2**24 else torch.float64
    return {**state, "step": torch.tensor(step, dtype=dtype, device="cpu")}
