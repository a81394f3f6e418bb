"""Finds what would let the replicas of a table drift apart, with no error of its own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dense_emb.distributed._messages import Message, exchange

_SAMPLED_ROWS = 1024


def check_wrapper(ddp: Any, tables: list[Tensor], names: list[str], mesh: DeviceMesh) -> None:
    """`names` are those that `ddp` has been told to ignore."""
    theirs, ours = map(dist.get_process_group_ranks, (ddp.process_group, mesh.get_group()))
    if sorted(theirs) != sorted(ours):
        raise ValueError(
            f"DistributedDataParallel spans ranks {theirs}, but dense_emb's tables {ours}. Give "
            "distribute_tables the mesh of DDP's process_group"
        )
    known, held = set(tables), dict(ddp.module.named_parameters(remove_duplicate=False))
    if lost := [name for name in names if name in held and held[name] not in known]:
        raise RuntimeError(
            f"the module of {lost[0]!r} was replaced after dense_emb's distribute_tables, so "
            "nothing would exchange its gradient. Finish the model first"
        )


def check_equal_replicas(replicas: list[Tensor], mesh: DeviceMesh, purpose: str) -> None:
    """By a sample of their rows. Every rank calls it, and all raise or none."""
    samples = [table.detach()[:: len(table) // _SAMPLED_ROWS + 1] for table in replicas]
    sums = [int(rows.contiguous().view(torch.uint8).sum()) for rows in samples]
    if any(
        [theirs != sums for theirs, _ in exchange([Message(sums)] * mesh.size(), mesh, purpose)]
    ):
        raise RuntimeError(
            "a replicated table differs from rank to rank. Load or initialise it before "
            "dense_emb's distribute_tables, or alike on every rank"
        )
