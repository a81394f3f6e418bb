"""TorchRec's `fused_optimizer`: `dense_emb.optim`, stepping as soon as the backward has ended."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.fused import FusedOptimizer

from dense_emb._core.torch_private import after_backward, running_backward
from dense_emb.optim._base import RowOptimizer
from dense_emb.torchrec._recipes import Recipe
from dense_emb.torchrec._sharded_state import sharded_like

_TORCHRECS_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "exp_avg_sq"}

_scaled_backward: int | None = None


def note_scaled_loss(_: Tensor) -> None:
    """A hook for what `GradScaler.scale` returns."""
    global _scaled_backward
    _scaled_backward = running_backward()


class InBackward:
    """Trains a collection's tables, in one step for all that have the same class of optimizer."""

    def __init__(self) -> None:
        self._optimizers: dict[type[RowOptimizer], RowOptimizer] = {}
        self._tables: list[TableOptimizer] = []
        self._is_due = False

    def add(
        self, name: str, weight: nn.Parameter, table: ShardedTensor, recipe: Recipe
    ) -> "TableOptimizer":
        """`weight` holds this rank's shards of `table`. Precondition: it requires a gradient."""
        group = {"params": [weight], **recipe.options}
        if recipe.kind in self._optimizers:
            self._optimizers[recipe.kind].add_param_group(group)
        else:
            self._optimizers[recipe.kind] = recipe.kind([group])
        fused = TableOptimizer(name, table, self._optimizers[recipe.kind], recipe.eps_as_in_adam)
        self._tables.append(fused)
        weight._in_backward_optimizers = [fused]  # type: ignore[attr-defined]
        weight.register_post_accumulate_grad_hook(self._on_gradient)
        return fused

    def _on_gradient(self, _: Tensor) -> None:
        # Each table asks, since a backward that fails forgets what it was asked.
        self._is_due = True
        after_backward(self._step)

    def _step(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        try:
            if _scaled_backward == running_backward():
                raise RuntimeError(
                    "GradScaler has scaled this loss, and dense_emb's optimizer in the backward "
                    "would apply the scaled gradient. Give the tables to an optimizer of "
                    "dense_emb.optim, and let the scaler step it"
                )
            for optimizer in self._optimizers.values():
                tables = [table for table in self._tables if table.is_due(optimizer)]
                for table in tables:
                    table.prepare_step()
                optimizer.step()
                for table in tables:
                    table.count_step()
        finally:
            for optimizer in self._optimizers.values():
                optimizer.zero_grad()


class TableOptimizer(FusedOptimizer):
    """One table's options and state, as TorchRec's schedulers and checkpoints expect them."""

    def __init__(
        self, name: str, table: ShardedTensor, optimizer: RowOptimizer, eps_as_in_adam: bool
    ) -> None:
        """The table is the last parameter group of `optimizer`."""
        self._optimizer, self._group = optimizer, optimizer.param_groups[-1]
        (self._weight,) = self._group["params"]
        self._eps_as_in_adam = eps_as_in_adam
        # The steps are also counted on the host, where a checkpoint may overwrite them in place.
        self._steps, self._steps_on_device = torch.zeros((), dtype=torch.int64, device="cpu"), 0

        state: dict[str, Tensor] = {f"{name}.step": self._steps}
        for key, value in optimizer.state[self._weight].items():
            if key != "step" and table.local_shards():
                sharded = sharded_like(table, value, by_row=value.dim() == 1)
                state[f"{name}.{_TORCHRECS_NAMES[key]}"] = sharded
        super().__init__(
            {f"embedding_bags.{name}.weight": table},
            {table: state} if table.local_shards() else {},
            [self._group | {"params": [table]}],
        )

    def step(self, closure: Any = None) -> None:
        """Does nothing: the backward has already updated the table."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Drops what a backward that failed has left."""
        self._weight.grad = None

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of steps taken so far."""
        self._steps.fill_(step)

    def is_due(self, optimizer: RowOptimizer) -> bool:
        return optimizer is self._optimizer and self._weight.grad is not None

    def prepare_step(self) -> None:
        (shown,) = self.param_groups
        self._group.update(shown, params=[self._weight])
        steps = int(self._steps)
        if steps != self._steps_on_device:
            self._optimizer.state[self._weight]["step"].fill_(steps)
            self._steps_on_device = steps
        if self._eps_as_in_adam:  # SparseAdam adds it before the bias correction, and Adam after
            self._group["eps"] *= math.sqrt(1 - shown["betas"][1] ** (steps + 1))

    def count_step(self) -> None:
        self._steps_on_device += 1
        self._steps.fill_(self._steps_on_device)
