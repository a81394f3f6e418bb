"""`admit`: gives new ids their rows. All is checked and allocated before anything is written."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dense_emb._autograd import raw_ids
from dense_emb._autograd.distribution import Distribution
from dense_emb._core.commits import Commit, in_turn
from dense_emb._core.torch_private import uncoalesced_parts
from dense_emb._lazy.gradient import is_lazy
from dense_emb._lazy.marks import Transient
from dense_emb._lazy.sparse_rows import sum_rows
from dense_emb._ops.vocabulary import LATE_CLOCK, Search, draw_rows, mark_ids, unmark_ids
from dense_emb._tables import growth, row_state
from dense_emb._tables.table import MAX_DYNAMIC_ROWS, Table
from dense_emb._tables.vocabulary import Vocabulary

_AHEAD = 16  # an eviction also frees one row in so many, since it costs a pass over the table
_LOCK = threading.Lock()  # two calls at once would give out the same rows
_OWNER = "_dense_emb_vocabulary"

OptimizerSearch = Callable[[], Iterable[Optimizer]]


class DynamicTable(NamedTuple):
    name: str
    table: Table
    weight: Tensor
    vocabulary: Vocabulary


class _Owner(Transient):
    """On a parameter, which may have only one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = weakref.ref(vocabulary)
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that hold it
        self.counts: tuple[int, int] | None = None  # at the last search

    def find_optimizers(self, weight: Tensor, search: OptimizerSearch) -> None:
        """A search goes through all objects. A new optimizer would add references to `weight`."""
        references = sys.getrefcount(weight)
        if self.counts != (references, len(self.optimizers)):
            self.optimizers = weakref.WeakSet(row_state.holders_of(weight, search()))
            self.counts = references, len(self.optimizers)

    def states(self, weight: Tensor) -> list[tuple[Optimizer, Any]]:
        """The optimizers that have state for its rows, each with the group that it is in."""
        groups = [(o, row_state.groups_by_parameter(o).get(weight)) for o in self.optimizers]
        return [(o, group) for o, group in groups if group and row_state.entries(o, weight)]


def admit(
    search: Search,
    describe_tables: Callable[[], list[DynamicTable]],
    optimizer: Optimizer | None,
    distribution: Distribution | None,
) -> None:
    """A batch of known ids takes one operator, and never asks for the tables."""
    with _LOCK:
        entries, has_new_ids, has_late_clock = mark_ids(search)
        if not (has_new_ids or has_late_clock):
            return
        with torch.inference_mode(search.vocabularies[0].is_inference()), torch.no_grad():
            try:
                tables = describe_tables()
                prepare = partial(_prepare_all, tables, search, entries, optimizer, distribution)
                commit = prepare() if distribution is None else distribution.on_all_or_none(prepare)
            except BaseException:
                unmark_ids(search, entries)
                raise
            commit()
            for vocabulary in [table.vocabulary for table in tables] if has_late_clock else ():
                if vocabulary.header().clock >= LATE_CLOCK:
                    vocabulary.halve_stamps()


def _prepare_all(
    tables: list[DynamicTable],
    search: Search,
    entries: Tensor,
    optimizer: Optimizer | None,
    distribution: Distribution | None,
) -> Commit:
    positions = (entries == 0).nonzero().squeeze(1)
    numbers, spans = zip(*search.spans(), strict=True)
    bounds = positions.new_tensor([[span.start, span.stop] for span in spans])
    new_ids, by_table = search.indices[positions].long(), [[] for _ in tables]  # type: ignore[var-annotated]
    for number, (start, stop) in zip(
        numbers, torch.searchsorted(positions, bounds).tolist(), strict=True
    ):
        if start < stop:
            by_table[number].append(new_ids[start:stop])
    groups = row_state.groups_by_parameter(optimizer)
    find_all = cache(lambda: weakref.WeakSet(row_state.live_optimizers()))  # once for all tables
    commits = []
    for table, ids in zip(tables, by_table, strict=True):
        if ids:
            trainer = optimizer if table.weight in groups else None
            admission = _Admission(table, trainer, groups.get(table.weight), find_all, distribution)
            commits.append(admission.prepare(torch.cat(ids)))
    return in_turn(commits)


class _Admission:
    """Of one table's new ids. `optimizer` is None unless it holds the table, in `group`."""

    def __init__(
        self,
        of: DynamicTable,
        optimizer: Any,
        group: Any,
        search: OptimizerSearch,
        distribution: Distribution | None,
    ) -> None:
        self.name, self.table, self.weight, self.vocabulary = of
        self.optimizer, self.group, self.distribution = optimizer, group, distribution
        self.owner, self.search = _owner_of(of), search

    def prepare(self, unknown: Tensor) -> Commit:
        """Ids take the free rows in the order of their values, wherever they are in the batch."""
        table, weight, vocabulary = self.table, self.weight, self.vocabulary
        ids, counts = unknown.unique(return_counts=True)
        waiting = None
        if table.min_count > 1:
            ids, waiting = vocabulary.count(ids, counts, table.min_count)
        seed, _, used = vocabulary.header()
        size, rows = len(weight), vocabulary.free_rows[used : used + len(ids)].long()
        evicted = rows[:0]
        if len(rows) < len(ids):
            size = self._size_for(used + len(ids))
            added = torch.arange(len(weight), min(size, used + len(ids)), device=rows.device)
            if size < used + len(ids):
                evicted = self._evict(used + len(ids) - size, size // _AHEAD)
            rows = torch.cat([rows, added, evicted])
        rows, freed = rows[: len(ids)], rows[len(ids) :]
        commits = [vocabulary.prepare(size, rows, ids, freed, waiting)]
        if len(ids) == 0:
            return commits[0]

        values = draw_rows(ids, weight.shape[1], seed, table.init_std).to(weight.dtype)
        states = self._states(rows, values, grows=size > len(weight), evicts=len(evicted) > 0)
        commits.insert(0, partial(weight.index_copy_, 0, rows, values))
        if size > len(weight):
            commits.insert(0, growth.prepare(self.name, weight, size, None, [o for o, _ in states]))
        for optimizer, group in states:
            commits.append(partial(row_state.reset, optimizer, group, weight, rows, values))
            if len(freed):  # a later call may give them out without the optimizer
                commits.append(partial(row_state.reset, optimizer, group, weight, freed, 0))
        gone = vocabulary.ids[evicted] if len(evicted) else evicted
        return in_turn([*commits, partial(raw_ids.note_change, vocabulary.slots, ids, gone)])

    def _size_for(self, needed: int) -> int:
        size, most = len(self.weight), self.table.max_embeddings
        if most is None and needed > MAX_DYNAMIC_ROWS:
            raise RuntimeError(
                f"table {self.name!r} would need {needed} rows, but a dynamic table has at most "
                f"{MAX_DYNAMIC_ROWS}. Give it max_embeddings"
            )
        while size < needed:
            size = max(2 * size, 1)
        return max(min(size, most or MAX_DYNAMIC_ROWS), len(self.weight))

    def _evict(self, needed: int, ahead: int) -> Tensor:
        awaiting = raw_ids.rows_awaiting_backward(self.vocabulary.slots)
        protected = torch.cat([_rows_with_gradient(self.weight), *awaiting])
        if self.distribution is not None:
            protected = self.distribution.gather(protected, "choosing the ids to evict")
        protected = protected[(protected >= 0) & (protected < len(self.weight))]
        rows = self.vocabulary.least_recent(needed + ahead, protected)
        if len(rows) < needed:
            raise RuntimeError(
                f"table {self.name!r} has max_embeddings={self.table.max_embeddings}, which is "
                f"{needed - len(rows)} too few for the ids of this batch and those whose gradient "
                "is still to be applied: in the table's .grad, or in an output that has had no "
                "backward. Raise max_embeddings, use smaller batches, clear .grad before admit, "
                "and evaluate under no_grad"
            )
        return rows

    def _states(self, rows: Tensor, values: Tensor, grows: bool, evicts: bool) -> list[Any]:
        """The optimizers and groups whose state must follow. Others may hold the table too."""
        weight, owner, given = self.weight, self.owner, self.optimizer
        if given is not None and not (grows or evicts):
            return [(given, self.group)]
        if grows or evicts or owner.counts is None:
            owner.find_optimizers(weight, self.search)
        if given is not None:
            growth.check_optimizer(weight, given)
            return owner.states(weight)
        if self.distribution is None and growth.has_hooks(weight):  # it steps in the backward
            return owner.states(weight)

        def stale() -> list[str]:
            return [
                type(optimizer).__name__
                for optimizer, group in owner.states(weight)
                if grows or evicts or not row_state.is_fresh(optimizer, group, weight, rows, values)
            ]

        if stale():
            gc.collect()
            if names := stale():
                raise ValueError(
                    f"new ids in table {self.name!r} would leave the state of its {names[0]} "
                    "stale. Call admit(batch, optimizer) with that optimizer, or with a "
                    "dense_emb.optim.Combined that has it"
                )
        return []


def _owner_of(table: DynamicTable) -> _Owner:
    name, _, weight, vocabulary = table
    if len(weight) != len(vocabulary.ids):
        raise ValueError(
            f"table {name!r} has {len(weight)} rows, but its vocabulary {len(vocabulary.ids)}. "
            "Change a dynamic table's size only with its own module's resize or load_state_dict"
        )
    owner = getattr(weight, _OWNER, None)
    if type(owner) is not _Owner or owner.vocabulary() is None:
        setattr(weight, _OWNER, owner := _Owner(vocabulary))
    if owner.vocabulary() is not vocabulary:
        raise ValueError(
            f"table {name!r} is tied to another dynamic table, whose ids would get the same rows. "
            f"Let several features read one table, or tie {name}_vocabulary as well"
        )
    return owner


def _rows_with_gradient(weight: Tensor) -> Tensor:
    gradient: Any = weight.grad
    if gradient is None:
        return torch.empty(0, dtype=torch.int64, device=weight.device)
    if is_lazy(gradient):
        summed = sum_rows(gradient.deferred, gradient)
        return summed.rows if summed.unused else summed.rows[summed.values.any(1)]
    if gradient.is_sparse:
        return uncoalesced_parts(gradient)[0][0]
    return gradient.any(1).nonzero().squeeze(1)
