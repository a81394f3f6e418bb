"""`ShardGradient`: the `.grad` of one rank's shard, whose norm is that of the whole table.

With it, torch's clipping and `GradScaler` decide alike on every rank. All other operators act on
the rank's own gradient, which may be lazy or dense.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.dtypes import sum_dtype
from dense_emb._lazy.wrapper import GradientWrapper

aten = torch.ops.aten
_COPIES = (
    aten.detach.default,
    aten.alias.default,
    aten.clone.default,
    torch_private.aten("_to_copy"),
)
_EACH_NORM = torch_private.aten("_foreach_norm.Scalar")
NORMS = _EACH_NORM, aten.linalg_vector_norm.default
_FLATTENINGS = aten.view.default, torch_private.aten("_unsafe_view")


class ShardGradient(GradientWrapper):
    """Has the shard's shape. Every rank of `group` has one for the table, if only an empty one."""

    local: Tensor
    group: Any

    @staticmethod
    def __new__(cls, local: Tensor, group: Any) -> "ShardGradient":
        with torch.inference_mode(local.is_inference()):  # an alias shares the version counter
            gradient = cls.empty(local.shape, local.stride(), local.dtype, local.device)
        gradient.local, gradient.group = local, group
        return gradient

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def numel(self) -> int:
        """Never 0. Code that clips skips empty gradients, and the other ranks would wait for it."""
        return max(1, self.local.numel())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.local.data = local_part(value)

    def as_plain(self, cause: object) -> Tensor:
        return self.local.as_plain(cause) if isinstance(self.local, GradientWrapper) else self.local

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.local)


def keep_gradient_sharded(shard: Tensor, group: Any) -> None:
    """From now on, each backward pass leaves a `ShardGradient` in `shard.grad`."""

    def wrap(parameter: Tensor) -> None:
        if parameter.grad is not None and type(parameter.grad) is not ShardGradient:
            parameter.grad = ShardGradient(parameter.grad, group)

    trained = shard.requires_grad  # a frozen one takes no hook, but may be trained later
    shard.requires_grad_().register_post_accumulate_grad_hook(wrap)
    shard.requires_grad_(trained)


def local_part(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [local_part(item) for item in value]
    return value.local if isinstance(value, ShardGradient) else value


@torch_private.never_compiled
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is _EACH_NORM:
        return _whole_norms(*args, **kwargs)
    if op is aten.linalg_vector_norm.default and isinstance(args[0], ShardGradient):
        norm = _vector_norm(*args, **kwargs)
        if norm is not None:
            return norm
    result = op(*local_part(args), **{name: local_part(value) for name, value in kwargs.items()})
    if op is torch_private.UNSCALE:
        for group in _by_group(args[0]):
            dist.all_reduce(args[1], dist.ReduceOp.MAX, group)
    elif not torch_private.only_reads(op) and not op.is_view:
        return args[0] if result is local_part(args[0]) else result
    elif op in _COPIES or op in _FLATTENINGS or torch.Tag.pointwise in op.tags:
        # The likes of `grad / 2` may be assigned to `.grad`, or have their norm taken.
        first = next((given for given in args if type(given) is ShardGradient), None)
        if first is not None and isinstance(result, Tensor) and result.is_floating_point():
            return ShardGradient(result, first.group)
    return result


def _by_group(gradients: list[Any]) -> dict[Any, list[int]]:
    numbers: dict[Any, list[int]] = {}
    for number, gradient in enumerate(gradients):
        if isinstance(gradient, ShardGradient):
            numbers.setdefault(gradient.group, []).append(number)
    return numbers


def _vector_norm(
    gradient: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    """None for the norms of rows or columns, which stay on their rank."""
    if dim and len(dim) < gradient.dim():
        return None
    (norm,) = _whole_norms([gradient], order, dtype)
    return norm.view([1] * gradient.dim()) if keepdim else norm


def _whole_norms(gradients: list[Any], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    parts, known = local_part(gradients), dict[int, Tensor]()
    for of_shards in False, True:  # apart, so that replicas get the same bits on every rank
        held = [n for n, g in enumerate(gradients) if isinstance(g, ShardGradient) == of_shards]
        if held := [number for number in held if parts[number].numel()]:
            known.update(zip(held, _EACH_NORM([parts[n] for n in held], order, dtype), strict=True))
    of_nothing = math.inf if order < 0 else 0
    norms = [
        known[number]
        if number in known
        else torch.full((), of_nothing, dtype=dtype or part.dtype, device=part.device)
        for number, part in enumerate(parts)
    ]
    for group, numbers in _by_group(gradients).items():
        # Gathered, since a reduction of maxima may drop a NaN, and one of squares may overflow.
        own = torch.stack([norms[n].to(sum_dtype(norms[n].dtype)) for n in numbers])
        by_rank = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(by_rank, own, group)
        whole = torch.linalg.vector_norm(torch.stack(by_rank), order or 1, 0, dtype=torch.float64)
        for number, norm in zip(numbers, whole.unbind(), strict=True):
            norms[number] = norm.to(norms[number].dtype)
    return norms
