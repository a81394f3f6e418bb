"""What was last published of some rows or of a vocabulary, and how they differ from that now."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dense_emb._ops.row_checksums import changed_rows, digest, row_checksums
from dense_emb._tables.vocabulary import Vocabulary


class Difference(NamedTuple):
    tensors: dict[str, Tensor]  # to publish
    digest: int  # of the new contents
    added: int  # to the digest, by the rows that are published
    commit: Callable[[], None]  # has the tracker take them as published. It allocates nothing


class RowTracker:
    """It keeps 8 bytes a row."""

    def __init__(self, rows: Tensor) -> None:
        self._shape, self._checksums = rows.shape, row_checksums(rows)
        self.digest = _digest_of_all(self._checksums)

    def compare(self, rows: Tensor) -> Difference:
        shape, known, total = rows.shape, self._checksums.to(rows.device), self.digest
        if shape != self._shape:  # a copy's new rows start as zeros
            kept = known[: len(rows) if shape[1:] == self._shape[1:] else 0]
            zeros = row_checksums(rows.new_zeros(1, *shape[1:]))
            known = torch.cat([kept, zeros.expand(len(rows) - len(kept))])
            total = _digest_of_all(known)
        changed, tensors = changed_rows(rows, known), {}
        total = (total + changed.added) % 2**64
        if count := changed.numbers.numel():
            tensors["values"] = changed.values
            if count < shape[0]:
                tensors["rows"] = _narrowed(changed.numbers, shape[0])

        def commit() -> None:
            known.index_copy_(0, changed.numbers, changed.checksums)
            self._shape, self._checksums, self.digest = shape, known, total

        return Difference(tensors, total, changed.added, commit)


class VocabularyTracker:
    """It keeps 9 bytes a row."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids, self._has_id = vocabulary.ids.clone(), vocabulary.has_id()
        self._seed = vocabulary.seed
        rows = self._has_id.nonzero().squeeze(1)
        self.digest = digest(rows, self._ids[rows]) % 2**64

    def compare(self, vocabulary: Vocabulary) -> Difference:
        ids, has_id, total = vocabulary.ids, vocabulary.has_id(), self.digest
        known, had_id, size = self._ids.to(ids.device), self._has_id.to(ids.device), len(ids)
        if (seed := vocabulary.seed) != self._seed:  # a copy starts again with no ids
            known, had_id, total = torch.zeros_like(ids), torch.zeros_like(has_id), 0
        elif len(known) != size:
            lost = had_id[size:].nonzero().squeeze(1) + size
            total -= digest(lost, known[lost])
            more = [0, size - len(known)]
            known, had_id = (torch.nn.functional.pad(old, more) for old in (known, had_id))
        changed = (ids != known).logical_or_(has_id != had_id).nonzero().squeeze(1)
        new_ids, has, had = ids[changed], has_id[changed], had_id[changed]
        given, taken = changed[has], changed[had]
        tensors = {"rows": _narrowed(given, size), "ids": new_ids[has]}
        tensors["freed"] = _narrowed(changed[had & ~has], size)
        tensors["seed"] = ids.new_tensor([seed] if seed != self._seed else [])
        added = digest(given, tensors["ids"]) - digest(taken, known[taken])
        total = (total + added) % 2**64

        def commit() -> None:
            self._ids, self._has_id = known.index_copy_(0, changed, new_ids), has_id
            self._seed, self.digest = seed, total

        return Difference({k: t for k, t in tensors.items() if len(t)}, total, added, commit)


def _digest_of_all(checksums: Tensor) -> int:
    return digest(torch.arange(len(checksums), device=checksums.device), checksums) % 2**64


def _narrowed(rows: Tensor, size: int) -> Tensor:
    return rows.int() if size <= 2**31 else rows
