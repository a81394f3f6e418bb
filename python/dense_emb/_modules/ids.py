"""What the drop-ins need to know of ids before they look them up. TorchScript compiles this."""

import torch
from torch import Tensor

from dense_emb._autograd.router import lookup
from dense_emb._core.layout import Layout, first_bags
from dense_emb._ops.inputs import Inputs


def check_ids(
    inputs: Inputs,
    rows: list[int],
    sizes: list[int],
    like: Tensor,
    names: str,
    spare_ids: bool = False,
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
    features = list(range(count)), [0] * count, [-1] * count
    layout = Layout([0, 1] * count, *features, sizes, shards, True, spare_ids)
    return lookup(inputs, layout, [like.new_empty([0])], torch.float32, feature_names=names)


def feature_of_each_id(ids: int, offsets: Tensor, features: int, batch_sizes: list[int]) -> Tensor:
    """Two features with offsets [0, 2, 3, 3, 5] -> [0, 0, 0, 1, 1]. The host does not wait.

    The result names a feature whatever `offsets` holds, since a slice cannot fail.
    """
    if len(batch_sizes) == 0:
        batch = max((offsets.numel() - 1) // features, 1)
        starts = offsets[batch::batch][: features - 1].contiguous()
    else:
        bags = first_bags(0, features, batch_sizes)[1:-1]
        starts = torch.cat([offsets[:0]] + [offsets[bag : bag + 1] for bag in bags])
    positions = torch.arange(ids, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(starts, positions, right=True)
