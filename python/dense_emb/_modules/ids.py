"""What the drop-ins need to know of ids before they look them up. TorchScript compiles this."""

import torch
from torch import Tensor

from dense_emb._autograd.router import lookup
from dense_emb._core.layout import Layout
from dense_emb._ops.inputs import Inputs


def check_ids(
    inputs: Inputs,
    rows: list[int],
    sizes: list[int],
    like: Tensor,
    names: str,
    spare_ids: bool = False,
    padding: list[int] | None = None,
) -> Tensor:
    """Reports bad ids and offsets as a lookup in tables like `like` would, but reads no row.

    Each feature has a table of so many `rows`, of which this is a shard that holds none. So the
    forward's own checks run. Returns a zero for each bag; a compiler drops the check unless the
    caller uses them.
    """
    count = len(rows)
    shards: list[int] = []
    for limit in rows:
        shards += [0, limit]
    features = list(range(count)), [0] * count, [-1] * count if padding is None else padding
    layout = Layout([0, 1] * count, *features, sizes, shards, True, spare_ids)
    return lookup(inputs, layout, [like.new_empty([0])], torch.float32, feature_names=names)
