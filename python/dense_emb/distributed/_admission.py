"""Replicas admit alike, because each is given the ids of all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._ops.vocabulary import Search
from dense_emb.distributed._messages import Message, OtherRankError, agree, exchange, report_failure

T = TypeVar("T")


def join_batches(own_search: Callable[[], Search], mesh: DeviceMesh, whose: str) -> Search:
    def own_message() -> tuple[Search, Message]:
        search = own_search()
        search.check()
        spans = sorted(search.spans(), key=lambda found: found[0])
        counts = [0] * len(search.vocabularies)
        for number, span in spans:
            counts[number] += span.stop - span.start
        headers = torch.stack([slots[:2] for slots in search.vocabularies]).tolist()
        states = [headers, list(map(len, search.vocabularies))]
        ids = torch.cat([search.indices[span] for _, span in spans]).long()
        return search, Message([states, counts], [ids])

    search, own = _reporting_failure(own_message, mesh)
    answers = exchange([own] * mesh.size(), mesh, f"admitting ids to the tables {whose}")
    if any([states != own.facts[0] for (states, _), _ in answers]):
        raise RuntimeError(
            "a dynamic table's vocabulary differs from rank to rank. Load it before dense_emb's "
            "distribute_tables, or alike on every rank, and call admit on every rank"
        )
    by_rank = [ids.split(counts) for (_, counts), (ids,) in answers]
    by_table = list(zip(*by_rank, strict=True))
    ids = torch.cat([part for parts in by_table for part in parts]).to(
        search.vocabularies[0].device
    )
    offsets = ids.new_tensor([0, *[sum(map(len, parts)) for parts in by_table]]).cumsum(0)
    return Search(ids, offsets, list(range(len(by_table))), None, False, search.vocabularies)


def gather(tensor: Tensor, mesh: DeviceMesh, purpose: str) -> Tensor:
    answers = exchange([Message(None, [tensor])] * mesh.size(), mesh, purpose)
    return torch.cat([part for _, (part,) in answers]).to(tensor.device)


def on_all_or_none(prepare: Callable[[], T], mesh: DeviceMesh) -> T:
    prepared = _reporting_failure(prepare, mesh)
    agree(mesh, "about to give new ids their rows")
    return prepared


def _reporting_failure(work: Callable[[], Any], mesh: DeviceMesh) -> Any:
    try:
        return work()
    except OtherRankError:
        raise  # which has told all ranks
    except Exception:
        report_failure(mesh)
        raise
