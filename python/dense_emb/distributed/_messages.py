"""Sends each rank some tensors and their description, in two collectives."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dense_emb._core.dtypes import dtype_named
from dense_emb._runtime.memory import prefer_huge_pages

_ALIGNMENT = 64  # bytes, so that a kernel reads a tensor alike wherever in a message it lies
_FAILED = -1


class OtherRankError(RuntimeError):
    """Another rank has failed, or is doing something else."""


class Scaled(NamedTuple):
    """A tensor to be multiplied on its way into the message, which copies it anyway."""

    tensor: Tensor
    factor: float


class Message(NamedTuple):
    facts: Any  # plain values, for JSON
    tensors: Sequence[Any] = ()  # each a tensor, None or, to be sent, a `Scaled`


def exchange(messages: list[Message], mesh: DeviceMesh, purpose: str) -> list[Message]:
    """Takes a message for each rank, and returns one from each. The host waits twice.

    `purpose` completes "this rank is ...". Ranks whose purposes differ raise.
    """
    rank, ranks = mesh.get_local_rank(), mesh.size()
    texts = [json.dumps([m.facts, list(map(_describe, m.tensors))]).encode() for m in messages]
    sizes = [
        _padded(len(text)) + sum([_padded(_plain(t).nbytes) for t in m.tensors if t is not None])
        for text, m in zip(texts, messages, strict=True)
    ]
    headers = _meet([[len(t), n] for t, n in zip(texts, sizes, strict=True)], mesh, purpose)

    # This rank's own message comes last, and stays out of the collective.
    sent = [0 if to == rank else size for to, size in enumerate(sizes)]
    received = [0 if source == rank else header[2] for source, header in enumerate(headers)]
    outbox, inbox = new_buffer(sum(sizes), mesh), new_buffer(sum(received), mesh)
    *parts, own = outbox.split([*sent, sizes[rank]])
    for to in range(ranks):
        _write(own if to == rank else parts[to], texts[to], messages[to].tensors)
    if ranks > 1:
        dist.all_to_all_single(inbox, outbox[: sum(sent)], received, sent, mesh.get_group())
    arrived = [own if source == rank else p for source, p in enumerate(inbox.split(received))]
    lengths = [header[1] for header in headers]
    all_texts = torch.cat([part[:length] for part, length in zip(arrived, lengths, strict=True)])
    return list(map(_read, arrived, _to_host(all_texts, lengths)))


def agree(mesh: DeviceMesh, purpose: str) -> None:
    """An `exchange` of nothing, in one collective."""
    _meet([[0, 0]] * mesh.size(), mesh, purpose)


def report_failure(mesh: DeviceMesh) -> None:
    """Takes the place of an `exchange`, in which the other ranks then raise."""
    _exchange_headers([[_FAILED, 0, 0]] * mesh.size(), mesh)


def new_buffer(size: int, mesh: DeviceMesh, dtype: torch.dtype = torch.uint8) -> Tensor:
    buffer = torch.empty(size, dtype=dtype, device=mesh.device_type)
    prefer_huge_pages(nn.Parameter(buffer, requires_grad=False))  # for fewer page faults
    return buffer


def _meet(sizes: list[list[int]], mesh: DeviceMesh, purpose: str) -> list[list[int]]:
    """Each rank's header: its purpose's tag, and the sizes of its text and its whole message."""
    tag = zlib.crc32(purpose.encode())
    headers = _exchange_headers([[tag, *own] for own in sizes], mesh)
    _check_purposes([header[0] for header in headers], tag, purpose)
    return headers


def _exchange_headers(headers: list[list[int]], mesh: DeviceMesh) -> list[list[int]]:
    if mesh.size() == 1:
        return headers
    sent = torch.tensor(headers, dtype=torch.int64, device=mesh.device_type)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=mesh.get_group())
    return received.tolist()


def _check_purposes(tags: list[int], own: int, purpose: str) -> None:
    if _FAILED in tags:
        raise OtherRankError(
            f"dense_emb was {purpose}, but rank {tags.index(_FAILED)} raised an error in that call"
        )
    if others := [rank for rank, tag in enumerate(tags) if tag != own]:
        raise OtherRankError(
            f"dense_emb is {purpose} on this rank, but not on rank {others[0]}. After "
            "distribute_tables, every rank must run the same backward passes, calls of admit "
            "and lookups in sharded tables, if only with an empty batch"
        )


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _plain(given: Tensor | Scaled) -> Tensor:
    return given.tensor if isinstance(given, Scaled) else given


def _describe(given: Any) -> Any:
    return None if given is None else [str(_plain(given).dtype), *_plain(given).shape]


def _places(buffer: Tensor, text_size: int, descriptions: list[Any]) -> list[Any]:
    places: list[Tensor | None] = []
    start = _padded(text_size)
    for description in descriptions:
        if description is None:
            places.append(None)
            continue
        dtype, shape = dtype_named(description[0]), description[1:]
        end = start + math.prod(shape) * dtype.itemsize
        places.append(buffer[start:end].view(dtype).view(shape))
        start = _padded(end)
    return places


def _write(buffer: Tensor, text: bytes, tensors: Sequence[Any]) -> None:
    buffer[: len(text)] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    places = _places(buffer, len(text), list(map(_describe, tensors)))
    for place, given in zip(places, tensors, strict=True):
        if isinstance(given, Scaled):
            torch.mul(*given, out=place)
        elif given is not None:
            place.copy_(given)


def _to_host(texts: Tensor, lengths: list[int]) -> list[bytearray]:
    data = bytearray(len(texts))
    torch.frombuffer(data, dtype=torch.uint8).copy_(texts)
    return [data[sum(lengths[:n]) : sum(lengths[: n + 1])] for n in range(len(lengths))]


def _read(buffer: Tensor, text: bytearray) -> Message:
    facts, descriptions = json.loads(text)
    return Message(facts, _places(buffer, len(text), descriptions))
