"""`Vocabulary`: which row each id of a dynamic table has, in buffers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dense_emb._core.commits import Commit, in_turn
from dense_emb._ops.vocabulary import (
    BUCKET,
    HEADER,
    LOW_WORD,
    find_entries,
    mixed,
    prepare_insertion,
)
from dense_emb._runtime.memory import prefer_huge_pages

_LEAST_WAITING = 32768  # ids, and one more for every eight rows
_SAMPLED = 63  # one slot in so many. It is odd, since a bucket's first slots are fuller
_LONGEST_RUN = 1024  # of slots in use. In a table that is half empty, its chance is below 1e-70


class Header(NamedTuple):
    seed: int
    clock: int  # how many calls of `admit` there were
    used: int  # slots


class Vocabulary(nn.Module):
    """It is a module, so that selections can share it, and so follow it to another device.

    Attributes:
        slots: the hash table from ids to rows (`_ops/vocabulary.py`). 32 bytes a row.
        ids: each row's id, or 0 if it is free. 8 bytes a row.
        free_rows: from place `used` on, the free rows in the order of their use. 4 bytes a row.
        waiting: with a `min_count`, a hash table from ids without a row to their counts. A count of
            0 stays until the table is rebuilt. 4 bytes a row, and 1 MiB.
    """

    slots: Tensor
    ids: Tensor
    free_rows: Tensor
    waiting: Tensor | None
    was_admitted = False  # False may also mean that the buffers were filled in place

    def __init__(self, size: int, waits: bool, device: Any) -> None:
        super().__init__()
        self.register_buffer("waiting", None)
        for name, (shape, dtype) in _forms(size, waits).items():
            self.register_buffer(name, _empty(shape, dtype, device))

    def reset_parameters(self) -> None:
        """Forgets every id, and draws a new seed."""
        if not self.slots.is_meta:
            self._clear(int(torch.randint(-(2**63), 2**63 - 1, (), device="cpu")))

    def _clear(self, seed: int) -> None:
        self.was_admitted = False
        for table in self._hash_tables():
            table.zero_()[0, 0] = seed
        self.ids.zero_()
        torch.arange(len(self.ids), out=self.free_rows, device=self.ids.device)

    def extra_repr(self) -> str:
        return "" if self.slots.is_meta else f"{self.header().used} of {len(self.ids)} rows in use"

    def own_mode(self) -> AbstractContextManager[Any]:
        """In which to make new buffers, which must be inference tensors just if these are."""
        return torch.inference_mode(self.slots.is_inference())

    def header(self) -> Header:
        """The host waits."""
        return _header_of(self.slots)

    @property
    def seed(self) -> int:
        return self.header().seed

    def has_id(self) -> Tensor:
        """For each row."""
        has_id = torch.ones_like(self.ids, dtype=torch.bool)
        return has_id.index_fill_(0, self.free_rows[self.header().used :].long(), False)

    def count(self, ids: Tensor, counts: Tensor, min_count: int) -> tuple[Tensor, Tensor]:
        """Adds `counts` to those of distinct ids without a row, but changes nothing yet.

        Returns:
            The ids that have reached `min_count`, and the pairs to put into `waiting`.
        """
        assert self.waiting is not None
        entries = find_entries(self.waiting, ids)
        totals = ((entries & LOW_WORD) - 1).clamp(min=0) + counts
        waits = totals < min_count
        pairs = torch.stack([ids, self.slots[0, 1] << 32 | totals * waits + 1], 1)
        return ids[~waits], pairs[waits | (entries != 0)]

    def least_recent(self, count: int, protected: Tensor) -> Tensor:
        """At most `count` rows, in order. None is `protected`, or was marked by the last call."""
        # An entry orders by stamp, then by row. A sample gives a limit that nearly always leaves
        # enough of them, and so spares ranking all.
        entries, now = self.slots[HEADER:, 1], self.header().clock << 32
        sample = entries[::_SAMPLED].sort().values
        guess = sample[sample != 0][(count + len(protected)) * 5 // (4 * _SAMPLED) + 32 :][:1]
        for limit in *guess[guess < now].tolist(), now:
            oldest = entries[(entries < limit).logical_and_(entries.bool())]
            oldest = oldest[~torch.isin((oldest & LOW_WORD) - 1, protected)]
            if len(oldest) >= count:
                break
        entries = oldest.topk(min(count, len(oldest)), largest=False, sorted=False).values
        return (entries & LOW_WORD).sort().values - 1

    def halve_stamps(self) -> None:
        """Makes room for the clock. Their order stays, but neighbours may become equal."""
        for table in self._hash_tables():
            stamps = table.view(torch.int32)[HEADER:, 3]
            stamps.add_(1).bitwise_right_shift_(1)  # 0 alone becomes 0
        self.slots[0, 1].add_(1).bitwise_right_shift_(1)

    def prepare_changes(self, size: int, rows: Tensor, ids: Tensor, freed_rows: Tensor) -> Commit:
        """`prepare`, for changes from elsewhere, which it checks."""
        rows, ids, freed_rows = (t.to(self.ids.device) for t in (rows, ids, freed_rows))
        named = torch.cat([rows, freed_rows])
        if len(rows) != len(ids) or ((named < 0) | (named >= size)).any():
            raise ValueError(f"a vocabulary's changes must name a row below {size} for each id")
        held = (find_entries(self.slots, ids) & LOW_WORD) - 1
        stays = (held >= 0) & (held < size) & ~torch.isin(held, named)
        if stays.any() or len(ids.unique()) < len(ids) or len(named.unique()) < len(named):
            raise ValueError("a vocabulary's changes give an id two rows, or a row two ids")
        return self.prepare(size, rows, ids, freed_rows)

    def prepare_growth(self, size: int) -> Commit:
        none = self.ids[:0]
        with self.own_mode():
            return (
                self.prepare_fresh(size) if none.is_meta else self.prepare(size, none, none, none)
            )

    def prepare_fresh(self, size: int, seed: int = 0, changes: Sequence[Tensor] = ()) -> Commit:
        """To start again, with no ids but those of `changes`. It also works on the meta device."""
        with self.own_mode():
            fresh = Vocabulary(size, self.waiting is not None, self.slots.device)
            fresh._clear(seed)
            if changes:
                fresh.prepare_changes(size, *changes)()
        return in_turn([_replacing(getattr(self, n), new) for n, new in fresh.named_buffers()])

    def prepare(
        self, size: int, rows: Tensor, ids: Tensor, freed_rows: Tensor, counts: Tensor | None = None
    ) -> Commit:
        """To have `size` rows, free `freed_rows`, give `rows` these `ids`, and keep `counts`."""
        _, clock, used = self.header()
        pairs = torch.stack([ids, rows + (max(clock, 1) << 32 | 1)], 1)
        next_rows = self.free_rows[used : used + len(rows)].long()
        if size == len(self.ids) and len(freed_rows) == 0 and torch.equal(rows, next_rows):
            commits: list[Commit] = [
                _inserting(self.slots, pairs, used + len(rows)),
                partial(self.ids.index_copy_, 0, rows, ids),
            ]
        else:
            commits = self._prepare_rebuild(size, rows, pairs, freed_rows)
        if clock == 0 and len(rows):  # no stamp may be ahead of it
            commits.append(partial(self.slots.__setitem__, (0, 1), 1))
        if self.waiting is not None and (counts is not None or size != len(self.ids)):
            commits.append(self._prepare_counts(size, pairs[:0] if counts is None else counts))
        return in_turn(commits)

    def _prepare_rebuild(self, size: int, rows: Tensor, pairs: Tensor, freed: Tensor) -> list[Any]:
        """It leaves no tombstones, and is quick, since slots are in the order of their hashes."""
        shared, forms = min(size, len(self.ids)), _forms(size, False)
        has_id = self.ids.new_zeros(max(size, len(self.ids)) + 1, dtype=torch.bool)  # from place 1
        has_id[1 : shared + 1] = self.has_id()[:shared]
        has_id[torch.cat([freed, rows]) + 1] = False
        kept = self.slots[HEADER:].clone()
        kept[:, 1] *= has_id.index_select(0, kept.view(torch.int32)[:, 2])
        has_id = has_id[1 : size + 1].index_fill_(0, rows, True)

        free = (~has_id).nonzero().squeeze(1)
        free_rows = self.free_rows.new_zeros(size)
        free_rows[size - len(free) :] = free
        ids = self.ids.new_zeros(size)
        ids[:shared] = self.ids[:shared]
        ids.index_fill_(0, free, 0).index_copy_(0, rows, pairs[:, 0])
        slots = _filled(self.slots, forms["slots"][0], [kept, pairs], size - len(free))
        return list(
            map(_replacing, (self.ids, self.free_rows, self.slots), (ids, free_rows, slots))
        )

    def _prepare_counts(self, size: int, pairs: Tensor) -> Commit:
        """When too many ids wait, half of them lose their counts."""
        assert self.waiting is not None
        shape, is_known = (
            _forms(size, True)["waiting"][0],
            find_entries(self.waiting, pairs[:, 0]) != 0,
        )
        room, used = (
            (shape[0] - HEADER) // 2,
            _header_of(self.waiting).used + int((~is_known).sum()),
        )
        if used <= room and self.waiting.shape == shape:
            return _inserting(self.waiting, pairs, used)
        updated = self.waiting.clone()
        prepare_insertion(updated, pairs[is_known])()
        pairs = torch.cat([updated[HEADER:], pairs[~is_known]])
        pairs = pairs[pairs[:, 1] & LOW_WORD > 1]
        # An id's chance to stay falls with its age, and rises steeply with its count. If only the
        # youngest stayed, ids that come round slowly would never get in.
        stamps, counts = pairs[:, 1] >> 32, (pairs[:, 1] & LOW_WORD) - 1
        luck = mixed(mixed(pairs[:, 0] ^ self.slots[0, 0]) + stamps) & 2**24 - 1
        costs = (self.slots[0, 1] - stamps + 1) * luck // counts.clamp(max=64) ** 4
        pairs = pairs[costs.argsort(stable=True)[: room // 2]]
        return _replacing(self.waiting, _filled(self.waiting, shape, [pairs], len(pairs)))

    def _hash_tables(self) -> list[Tensor]:
        return [self.slots] if self.waiting is None else [self.slots, self.waiting]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        old = self.slots
        super()._apply(fn, recurse)
        has_new_memory = self.slots is not old and not self.slots.is_meta
        if has_new_memory and (old.is_meta or _header_of(old) != self.header()):
            self.reset_parameters()  # `to_empty` leaves any bits
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.note_contents()

    def note_contents(self) -> None:
        """After the buffers have been filled."""
        self.was_admitted = not self.slots.is_meta and self.header().clock > 0

    def fitted(self, saved: Mapping[str, Any], size: int) -> dict[str, Tensor]:
        """Saved buffers, checked, for this module and `size` rows. `min_count` may have changed.

        Raises:
            ValueError: whose text completes "it ...".
        """
        forms = _forms(size, "waiting" in saved)
        for name, (shape, dtype) in forms.items():
            given = saved.get(name)
            if not isinstance(given, Tensor):
                raise ValueError(f"lacks the tensor {name!r}")
            if given.shape != shape or given.dtype != dtype:
                raise ValueError(
                    f"has {name!r} as {given.dtype} of shape {list(given.shape)}, but a table of "
                    f"{size} rows needs {dtype} of shape {list(shape)}"
                )
        buffers = {name: saved[name].contiguous() for name in forms}
        if not buffers["slots"].is_meta and not _are_sound(**buffers):
            raise ValueError("is damaged: its ids, rows and counts do not agree")
        if self.waiting is None:
            buffers.pop("waiting", None)
        elif "waiting" not in buffers:
            buffers["waiting"] = _filled(buffers["slots"], _forms(size, True)["waiting"][0], [], 0)
        return buffers


def _forms(size: int, waits: bool) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    def hash_table(ids: int) -> tuple[tuple[int, ...], torch.dtype]:
        return (HEADER + max(-(-2 * ids // BUCKET), 1) * BUCKET, 2), torch.int64

    forms = {"slots": hash_table(size), "ids": ((size,), torch.int64)}
    forms["free_rows"] = (size,), torch.int32
    return forms | ({"waiting": hash_table(_LEAST_WAITING + size // 8)} if waits else {})


def _empty(shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    prefer_huge_pages(nn.Parameter(tensor, requires_grad=False))
    return tensor


def _header_of(table: Tensor) -> Header:
    (seed, clock), (used, _) = table[:2].tolist()
    return Header(seed, clock, used)


def _filled(like: Tensor, shape: Sequence[int], parts: list[Tensor], used: int) -> Tensor:
    """A new hash table, with the seed and clock of `like`."""
    table = _empty(shape, like.dtype, like.device).zero_()
    table[0] = like[0]
    for pairs in parts:
        _inserting(table, pairs, used)()
    return table


def _inserting(table: Tensor, pairs: Tensor, used: int) -> Commit:
    return in_turn([prepare_insertion(table, pairs), partial(table[1, 0].fill_, used)])


def _replacing(buffer: Tensor, new: Tensor) -> Commit:
    """In place if it can be, since CUDA graphs and exported programs hold the memory."""
    if buffer.shape == new.shape:
        return in_turn([partial(buffer.copy_, new)])
    return partial(setattr, buffer, "data", new)


def _are_sound(
    slots: Tensor, ids: Tensor, free_rows: Tensor, waiting: Tensor | None = None
) -> bool:
    _, clock, used = _header_of(slots)
    tables = [slots] if waiting is None else [slots, waiting]
    if not (0 <= clock < 2**31 and all([_can_be_searched(table, clock) for table in tables])):
        return False
    held, entries = slots[HEADER:][slots[HEADER:, 1] != 0].unbind(1)
    rows = (entries & LOW_WORD) - 1
    every_row = torch.cat([rows, free_rows[used:]])
    if len(every_row) != len(ids) or ((every_row < 0) | (every_row >= len(ids))).any():
        return False
    is_listed = torch.zeros_like(ids, dtype=torch.bool).index_fill_(0, every_row, True)
    expected_ids = torch.zeros_like(ids).index_copy_(0, rows, held)
    return bool(is_listed.all()) and torch.equal(ids, expected_ids)


def _can_be_searched(table: Tensor, clock: int) -> bool:
    slots = table[HEADER:]
    is_used = slots.any(1)
    held, entries = slots[is_used].unbind(1)
    if not len(held) == _header_of(table).used <= len(slots) // 2:
        return False
    is_valid = (entries & LOW_WORD != 0) & (entries >> 32 > 0) & (entries >> 32 <= clock)
    empty = (~is_used).nonzero().squeeze(1)
    if not is_valid.all() or empty.diff(append=empty[:1] + len(slots)).max() > _LONGEST_RUN:
        return False
    return torch.equal(find_entries(table, held), entries)
