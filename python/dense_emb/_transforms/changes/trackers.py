"""What was last published of some rows or of a vocabulary, and how they differ from that now."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dense_emb._ops.row_checksums import ChangedRows, changed_rows, digest, row_checksums
from dense_emb._ops.vocabulary import LOW_WORD, find_entries
from dense_emb._tables.vocabulary import Vocabulary

_BLOCK = 8  # ids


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
    """It keeps 9 bytes a row: the ids, and a checksum of each block, which spares reading them.

    A free row's id is 0, so only the row of the id 0 needs telling apart from those.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids, self._seed = vocabulary.ids.clone(), vocabulary.seed
        self._checksums, self._zero_row = row_checksums(_blocks(self._ids)), _zero_row(vocabulary)
        self.digest = _digest_of_ids(self._ids, self._zero_row, 0) % 2**64

    def compare(self, vocabulary: Vocabulary) -> Difference:
        ids, seed, zero_row = vocabulary.ids, vocabulary.seed, _zero_row(vocabulary)
        known, checksums = self._ids.to(ids.device), self._checksums.to(ids.device)
        size, old_zero_row, total = len(ids), self._zero_row, self.digest
        if seed != self._seed or size != len(known):
            kept = size if seed == self._seed else 0  # with a new seed, a copy forgets its ids
            total -= _digest_of_ids(known, old_zero_row, kept)
            old_zero_row = old_zero_row if old_zero_row < kept else -1
            known = torch.nn.functional.pad(known[:kept], [0, size - len(known[:kept])])
            checksums = row_checksums(_blocks(known))

        blocks = changed_rows(_blocks(ids), checksums)
        changed = _rows_that_differ(ids, known, blocks)
        if zero_row != old_zero_row:
            moved = [row for row in (zero_row, old_zero_row) if row >= 0]
            changed = torch.cat([changed, ids.new_tensor(moved)]).unique()
        new_ids, old_ids = ids[changed], known[changed]
        has = (new_ids != 0) | (changed == zero_row)
        had = (old_ids != 0) | (changed == old_zero_row)
        given = changed[has]
        tensors = {"rows": _narrowed(given, size), "ids": new_ids[has]}
        tensors["freed"] = _narrowed(changed[~has], size)
        tensors["seed"] = ids.new_tensor([seed] if seed != self._seed else [])
        added = digest(given, tensors["ids"]) - digest(changed[had], old_ids[had])
        total = (total + added) % 2**64

        def commit() -> None:
            self._ids = known.index_copy_(0, changed, new_ids)
            self._checksums = checksums.index_copy_(0, blocks.numbers, blocks.checksums)
            self._seed, self._zero_row, self.digest = seed, zero_row, total

        return Difference({k: t for k, t in tensors.items() if len(t)}, total, added, commit)


def _blocks(ids: Tensor) -> Tensor:
    """All but the last few."""
    return ids[: len(ids) // _BLOCK * _BLOCK].view(len(ids) // _BLOCK, _BLOCK)


def _rows_that_differ(ids: Tensor, known: Tensor, blocks: ChangedRows) -> Tensor:
    differs = blocks.values != _blocks(known).index_select(0, blocks.numbers)
    (block, place), rest = differs.nonzero(as_tuple=True), len(ids) // _BLOCK * _BLOCK
    last = (ids[rest:] != known[rest:]).nonzero().squeeze(1)
    return torch.cat([blocks.numbers[block] * _BLOCK + place, last + rest])


def _zero_row(vocabulary: Vocabulary) -> int:
    """The row of the id 0, or -1."""
    return (int(find_entries(vocabulary.slots, vocabulary.ids.new_zeros(1))) & LOW_WORD) - 1


def _digest_of_ids(ids: Tensor, zero_row: int, first: int) -> int:
    """Of the rows from `first` on."""
    rows = ids[first:].nonzero().squeeze(1) + first
    if zero_row >= first:
        rows = torch.cat([rows, rows.new_tensor([zero_row])])
    return digest(rows, ids[rows])


def _digest_of_all(checksums: Tensor) -> int:
    return digest(torch.arange(len(checksums), device=checksums.device), checksums) % 2**64


def _narrowed(rows: Tensor, size: int) -> Tensor:
    return rows.int() if size <= 2**31 else rows
