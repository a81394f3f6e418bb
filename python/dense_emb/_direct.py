"""A short cut from `embedding_bag` to the kernels, for eager calls that nothing watches.

A model makes one such call for each table, and on a small batch the general road's Python takes
longer than the kernel. This gives the same bits and the same errors in fewer steps.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from dense_emb import _backends
from dense_emb._arguments import one_table_layout
from dense_emb._autograd import MaybeTensors, densified, wanted_gradients
from dense_emb._C import pack_arguments
from dense_emb._dtypes import KERNEL_DTYPES
from dense_emb._layout import Layout
from dense_emb._operators import PACKED, pool_without_winners

_PLAIN_TYPES = (Tensor, nn.Parameter)


def takes(
    input: Any,
    weight: Any,
    offsets: Any,
    mode: Any,
    sparse: Any,
    sample_weights: Any,
    padding_idx: Any,
) -> bool:
    """Whether `pool` serves these arguments of `embedding_bag`."""
    return (
        _is_unwatched()
        and type(input) is Tensor
        and type(weight) in _PLAIN_TYPES
        and (offsets is None or type(offsets) is Tensor)
        and (sample_weights is None or _are_plain_and_constant(sample_weights))
        and type(mode) is str
        and type(sparse) is bool
        and not ((sparse or mode == "max") and is_grad_enabled())
        and (padding_idx is None or type(padding_idx) is int)
        and weight.dtype in KERNEL_DTYPES
        and (input.is_cpu or (input.is_cuda and _backends.gpu_in_use is not None))
    )


def pool(
    ids: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    weight: Tensor,
    mode: str,
    padding_idx: int | None,
) -> Tensor:
    """Takes 1-D ids, and offsets with a closing entry. The table's gradient is dense."""
    plan = _plan(weight.shape, weight.dtype, mode, padding_idx, sample_weights is not None)
    tensors = [ids, offsets, weight]
    if sample_weights is not None:
        tensors.append(sample_weights)
    if is_grad_enabled() and weight.requires_grad:
        # As `Function.apply` does, for a table that has outlived a `torch.func` transform.
        return _apply(plan, tensors, unwrap_if_dead(weight))
    return pool_without_winners(tensors, plan.pool_text)


@dataclass(frozen=True, slots=True)
class _Plan:
    """All but the tensors. The texts are those of csrc/torch/packed_arguments.h."""

    layout: Layout
    dtype: torch.dtype
    pool_text: str
    gradient_text: str


@functools.lru_cache(maxsize=4096)
def _plan(
    shape: torch.Size, dtype: torch.dtype, mode: str, padding_idx: int | None, weighted: bool
) -> _Plan:
    layout, tensor = one_table_layout(list(shape), mode, padding_idx), torch.empty(0)
    sample_weights = tensor if weighted else None

    def text(*arguments: object) -> str:
        packed: Any = pack_arguments(tensor, tensor, *layout, *arguments)
        return packed[1]

    pool_text = text([tensor], sample_weights, dtype, False, True, "")
    return _Plan(layout, dtype, pool_text, text(tensor, sample_weights, tensor, [0], dtype))


def _is_unwatched() -> bool:
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def _are_plain_and_constant(sample_weights: Any) -> bool:
    plain = type(sample_weights) in _PLAIN_TYPES and sample_weights.dtype in KERNEL_DTYPES
    return plain and not (is_grad_enabled() and sample_weights.requires_grad)


class _DirectPool(torch.autograd.Function):
    """Only the table is an input, since autograd spends time on each."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, tensors: list[Tensor], _table: Tensor) -> Tensor:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        # Just what the general road saves, since checkpointing may take that one the second time.
        ctx.save_for_backward(tensors[0], tensors[1], *tensors[3:])
        return pool_without_winners(tensors, plan.pool_text)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> MaybeTensors:
        if gradient is None:
            return None, None, None
        if gradient.is_sparse:
            gradient = densified(gradient)
        ids, offsets, *sample_weights = ctx.saved_tensors
        plan = ctx.plan
        if _is_unwatched() and type(gradient) is Tensor and not is_grad_enabled():
            tensors = [ids, offsets, gradient, *sample_weights, ids]  # the last stands for winners
            return None, None, PACKED["table_gradient"](tensors, plan.gradient_text)[0]
        rest = gradient, next(iter(sample_weights), None), None, [True], plan.dtype
        return None, None, *wanted_gradients((ids, offsets, plan.layout), *rest, sparse=False)


# `Function.apply`, less its search for default arguments, which costs as much as a lookup.
_apply = super(torch.autograd.Function, _DirectPool).apply
