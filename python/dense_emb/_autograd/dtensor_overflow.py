"""Makes `GradScaler` decide alike on every rank, however the tables are placed.

torch shares an overflow only among the ranks over which the first gradient is sharded. So after a
replicated table, only the rank that holds the overflowing rows would skip the step.
"""

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from dense_emb._core.torch_private import UNSCALE, dtensor_handlers


@functools.cache
def check_each_placement() -> None:
    """Has torch check the gradients of each placement by themselves, and plain ones too."""
    original = dtensor_handlers()[UNSCALE]

    def handler(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        alike: dict[Any, list[Tensor]] = {}
        for g in args[0]:
            placing = (g.device_mesh, g.placements) if isinstance(g, DTensor) else None
            alike.setdefault(placing, []).append(g)
        if plain := alike.pop(None, None):
            op(plain, *args[1:], **kwargs)
        for gradients in alike.values():
            original(op, (gradients, *args[1:]), kwargs)

    dtensor_handlers()[UNSCALE] = handler
