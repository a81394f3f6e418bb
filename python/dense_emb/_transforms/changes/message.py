"""The dict that `take` gives. Checksums guard all of it against accidents, not against forgery.

"header"           uint8: compressed JSON, then its CRC-32
"<part>:values"    the changed rows of a tensor, or of one table in a flat parameter
"<part>:rows"      their numbers, unless all rows have changed
"<name>:ids"       the ids that a vocabulary's "<name>:rows" now have
"<name>:freed"     its rows that no longer have one
"<name>:seed"      its new seed, if it has one. It then forgets all ids first
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._ops.row_checksums import checksum

_FORMAT = 1


class Entry(NamedTuple):
    """Describes one name of a tensor or of a vocabulary."""

    source: str  # the first of its names, under which its changes are listed
    dtype: str
    options: dict[str, Any]  # a vocabulary's hold the seed that it had before
    old_shape: list[int]
    shape: list[int]


class Message(NamedTuple):
    old_version: int
    version: int
    entries: dict[str, Entry]
    added: dict[str, int]  # to each part's digest, by the rows that are written
    tensors: dict[str, Tensor]  # contiguous, and on the CPU


def encode(message: Message) -> dict[str, Tensor]:
    seals = {key: _seal(tensor) for key, tensor in message.tensors.items()}
    packed = zlib.compress(json.dumps([_FORMAT, *message[:4], seals]).encode(), level=1)
    header = torch.frombuffer(bytearray(packed + _crc(packed)), dtype=torch.uint8).clone()
    return {"header": header, **message.tensors}


def decode(changes: Mapping[str, Tensor]) -> Message:
    if not isinstance(changes, Mapping):
        raise TypeError(f"changes is a {type(changes).__name__}, but must be a dict from take()")
    tensors = {key: _on_cpu(key, value) for key, value in changes.items()}
    old_version, version, entries, added, seals = _read_header(tensors.pop("header", None))
    if missing := [key for key in seals if key not in tensors]:
        raise _damaged(f"they lack {missing}")
    if unexpected := [key for key in tensors if key not in seals]:
        raise _damaged(f"take() did not give {unexpected}")
    for key, tensor in tensors.items():
        sealed, found = seals[key], _seal(tensor)
        if found[:2] != sealed[:2]:
            raise _damaged(f"{key!r} is {found[:2]}, but take() gave {sealed[:2]}")
        if found != sealed:
            raise _damaged(f"{key!r} does not hold what take() gave")
    entries = {name: Entry(*entry) for name, entry in entries.items()}
    return Message(old_version, version, entries, added, tensors)


def _read_header(header: Tensor | None) -> list[Any]:
    if header is None:
        raise _damaged("they lack ['header']")
    data = bytes(header.tolist()) if header.dtype == torch.uint8 and header.dim() == 1 else b""
    if len(data) <= 4 or _crc(data[:-4]) != data[-4:]:
        raise _damaged("'header' does not hold what take() gave")
    format_, *fields = json.loads(zlib.decompress(data[:-4]))
    if format_ != _FORMAT:
        raise ValueError(
            f"the changes have format {format_}, but this dense_emb reads format {_FORMAT}. Use "
            "the same release on both sides"
        )
    return fields


def _on_cpu(key: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise _damaged(f"{key!r} is not a dense tensor with values")
    return value.detach().cpu().contiguous()


def _seal(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.shape), checksum(tensor)]


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _damaged(why: str) -> ValueError:
    return ValueError(f"the changes are damaged: {why}. Fetch them again, or make a fresh copy")
