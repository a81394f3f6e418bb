"""Notices that a framework has laid parameters end to end, which hides where their rows begin."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dense_emb._core.rules import Rule, needs_whole_rows
from dense_emb._core.torch_private import is_in_fsdp_flat_parameter
from dense_emb._tables.rows import TableRows, is_dtensor

Groups = list[dict[str, Any]]


class FlatteningCheck:
    """DeepSpeed leaves no sign on its flat buffers, so this recalls what they have replaced."""

    def __init__(self) -> None:
        self._given_without_rows: set[Tensor] = set()
        self._given_with_rows = 0

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if _has_rows(parameter):
                self._given_with_rows += 1
            else:
                self._given_without_rows.add(parameter)

    def check(self, rule: Rule, parameter: Tensor, weight_decay: float, groups: Groups) -> None:
        """`groups` are all of the optimizer's."""
        what = parameter.ndim == 1 and needs_whole_rows(rule, weight_decay)
        if what and self._is_flattened(parameter, groups):
            raise ValueError(
                f"dense_emb.optim's {what} needs whole rows, but a parameter has been flattened, "
                "as FullyShardedDataParallel and DeepSpeed do. Use SGD or Adagrad without "
                "weight_decay, keep the tables and their optimizer out of that framework, or "
                "give fully_shard or dense_emb.distributed a module with a parameter for each table"
            )

    def _is_flattened(self, parameter: Tensor, groups: Groups) -> bool:
        held = (p for group in groups for p in group["params"])
        if is_in_fsdp_flat_parameter(parameter):
            # With NO_SHARD and use_orig_params, all that share the buffer keep their shapes.
            memory = parameter.untyped_storage()
            return not any(p.ndim > 1 and p.untyped_storage() is memory for p in held)
        if TableRows(parameter).flat_shapes:
            return is_dtensor(parameter)
        if parameter in self._given_without_rows:
            return False
        if sum(map(_has_rows, held)) < self._given_with_rows:
            return True
        self._given_without_rows.add(parameter)  # it replaces one like it
        return False


def _has_rows(parameter: Tensor) -> bool:
    shape = getattr(parameter, "ds_shape", parameter.shape)  # DeepSpeed's `zero.Init` empties it
    return len(shape) > 1 or TableRows(parameter).flat_shapes is not None
