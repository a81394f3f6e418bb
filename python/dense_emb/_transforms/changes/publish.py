"""`Changes`: the side of the model that trains."""

import hashlib
import json
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._transforms.changes.contents import Contents, contents_of, parts_of
from dense_emb._transforms.changes.message import Entry, Message, encode
from dense_emb._transforms.changes.trackers import RowTracker, VocabularyTracker

_live: "weakref.WeakSet[Changes]" = weakref.WeakSet()


class Changes:
    """Finds what has changed in `model`, for `apply_changes` to bring a copy up to date.

    It compares a 64-bit checksum of each row, so it finds a change however that was made, and adds
    nothing to a training step. The checksums take 8 bytes a row, on the model's device.

    Raises:
        ValueError: for a model that is sharded or on the meta device, or has a sparse tensor.

    Example:
        >>> changes = dense_emb.Changes(model)
        >>> served, version = dense_emb.quantize(model), changes.version
        >>> train(model)
        >>> version = dense_emb.apply_changes(served, changes.take(), version)
    """

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module) -> None:
        self._model, contents = model, contents_of(model)
        self._entries = _entries_of(contents)
        self._trackers: dict[str, dict[str, Any]] = {
            name: {
                part: RowTracker(held) if isinstance(held, Tensor) else VocabularyTracker(held)
                for part, held in parts.items()
            }
            for name, parts in _parts_of(contents, self._entries).items()
        }
        self._version = _version_of(self._entries, self._trackers)
        _live.add(self)

    @property
    def version(self) -> int:
        """Follows from the model's contents at the last `take`, or else when this was made.

        So it is that of a copy only if the model has not changed between then and the copying.
        It is below 2**63, and the same in any process and on any device. Versions have no order.
        """
        return self._version

    @torch.inference_mode(False)
    def take(self) -> dict[str, Tensor]:
        """What has changed since the last call: CPU tensors, fit for `torch.save` or safetensors.

        That is rows of parameters and buffers, their new sizes, and the ids that dynamic tables
        have admitted or evicted. Call it between steps. It waits for the device. If it fails, the
        next call gives those changes too.

        Raises:
            ValueError: if a tensor was added, removed, tied, untied or given another dtype.
        """
        contents = contents_of(self._model)
        entries = _entries_of(contents)
        followed = _follow(self._entries, entries)
        differences = {
            name: {part: self._trackers[name][part].compare(held) for part, held in parts.items()}
            for name, parts in _parts_of(contents, entries).items()
        }
        by_part = [pair for parts in differences.values() for pair in parts.items()]
        tensors = {f"{part}:{k}": t.cpu() for part, d in by_part for k, t in d.tensors.items()}
        version = _version_of(entries, differences)
        added = {part: d.added for part, d in by_part if d.tensors}
        changes = encode(Message(self._version, version, followed, added, tensors))
        for _, difference in by_part:
            difference.commit()
        self._entries, self._version = entries, version
        return changes


def published_models() -> list[nn.Module]:
    return [changes._model for changes in list(_live)]


def _entries_of(contents: Contents) -> dict[str, Entry]:
    entries, sources = {}, dict[int, str]()

    def add(name: str, held: Any, dtype: str, options: dict[str, Any], shape: list[int]) -> None:
        entries[name] = Entry(sources.setdefault(id(held), name), dtype, options, shape, shape)

    for name, (tensor, _, options) in sorted(contents.tensors.items()):
        add(name, tensor, str(tensor.dtype), options, list(tensor.shape))
    for name, vocabulary in sorted(contents.vocabularies.items()):
        add(name, vocabulary, "vocabulary", {"seed": vocabulary.seed}, [len(vocabulary.ids)])
    return entries


def _parts_of(contents: Contents, entries: dict[str, Entry]) -> dict[str, dict[str, Any]]:
    """Under the first name of each tensor and vocabulary."""
    return {
        name: parts_of(name, contents.tensors[name].tensor, entry.options)
        if name in contents.tensors
        else {name: contents.vocabularies[name]}
        for name, entry in entries.items()
        if entry.source == name
    }


def _follow(old: dict[str, Entry], new: dict[str, Entry]) -> dict[str, Entry]:
    """`old`, with the new shapes. Only they and seeds may differ: no copy could follow more."""
    for name in sorted(old.keys() | new.keys()):
        before, now = old.get(name), new.get(name)
        if before is None or now is None or _lasting(before) != _lasting(now):
            raise ValueError(
                f"{name} was {_described(name, before)}, and is now {_described(name, now)}, which "
                "a copy cannot follow. Make a new Changes and a fresh copy"
            )
    return {name: Entry(*entry[:4], new[name].shape) for name, entry in old.items()}


def _lasting(entry: Entry) -> tuple[Any, ...]:
    return entry[:2] if entry.dtype == "vocabulary" else entry[:3]


def _described(name: str, entry: Entry | None) -> str:
    if entry is None:
        return "absent"
    tie = "" if entry.source == name else f", tied to {entry.source}"
    return entry.dtype + (f" with {entry.options}" if entry.options else "") + tie


def _version_of(entries: dict[str, Entry], parts: dict[str, dict[str, Any]]) -> int:
    """Each part has a `digest`. Ties do not count, since loading with `assign=True` undoes them."""
    contents = [
        [name, e.dtype, e.options, e.shape, [part.digest for part in parts[e.source].values()]]
        for name, e in entries.items()
    ]
    digest = hashlib.blake2b(json.dumps(contents, sort_keys=True).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
