"""The `.grad` of a table that `distribute_tables` has sharded.

torch's clipping and `GradScaler` cannot mix a DTensor with plain tensors, so it is none. It has the
whole table's shape and norm. Beside a DTensor, and in whatever else reads it, it acts as one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dense_emb._core import torch_private
from dense_emb._lazy.shard_gradient import NORMS, ShardGradient, local_part

_SAME_KIND = ("detach", "alias", "mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar")
_KEEPS_KIND = list(map(torch_private.aten, _SAME_KIND))


class ShardedTableGradient(ShardGradient):
    device_mesh: Any
    placements: Any

    @staticmethod
    def __new__(cls, local: Tensor, like: Any) -> "ShardedTableGradient":
        with torch.inference_mode(local.is_inference()):  # an alias shares the version counter
            gradient = cls.empty(like.shape, like.stride(), local.dtype, local.device)
        gradient.local, gradient.group = local, like.device_mesh.get_group()
        gradient.device_mesh, gradient.placements = like.device_mesh, like.placements
        return gradient

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # As in an optimizer of torch's. The DTensor would get the operator first, and refuse it.
        kwargs = kwargs or {}
        if _has_dtensor([*args, *kwargs.values()]):
            args, kwargs = _as_dtensors(args), {k: _as_dtensors(v) for k, v in kwargs.items()}
        return torch_private.no_torch_function(function, types, tuple(args), kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [given for given in args if isinstance(given, Tensor) and given.dim() > 0]
        if op in _KEEPS_KIND and all([type(tensor) is cls for tensor in tensors]):
            return cls(op(*local_part(args), **kwargs), tensors[0])
        is_whole_norm = op in NORMS and (op is NORMS[0] or len(args) < 3 or not args[2])
        if is_whole_norm or not (op.is_view or torch_private.only_reads(op, 0)):
            return super().__torch_dispatch__(op, types, args, kwargs)
        return op(*_as_dtensors(args), **{k: _as_dtensors(v) for k, v in kwargs.items()})

    numel = Tensor.numel

    def to_local(self) -> Tensor:
        """This rank's rows."""
        return self.local

    def full_tensor(self) -> Tensor:
        """The whole dense gradient. Every rank calls it."""
        return _as_dtensors(self).clone().full_tensor()

    def as_plain(self, cause: object) -> Tensor:
        raise RuntimeError(
            f"{cause} would see only this rank's rows of a gradient that dense_emb has sharded. "
            "Take grad.to_local(), or on every rank grad.full_tensor()"
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _has_dtensor(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_has_dtensor, values))
    return isinstance(values, DTensor)


def _as_dtensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_dtensors, value)) if type(value) in (list, tuple) else value
    if type(value) is not ShardedTableGradient:
        return value
    placing = value.device_mesh, value.placements
    return DTensor.from_local(value.local, *placing, shape=value.shape, stride=value.stride())
