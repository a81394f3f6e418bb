"""`admit`: gives new ids their rows. All is checked and allocated before anything is written."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dense_emb._autograd.distribution import Distribution
from dense_emb._autograd.raw_ids import rows_awaiting_backward
from dense_emb._core.torch_private import uncoalesced_parts, version_of
from dense_emb._lazy.gradient import is_lazy
from dense_emb._lazy.marks import Transient
from dense_emb._lazy.sparse_rows import sum_rows
from dense_emb._ops.vocabulary import LATE_CLOCK, Commit, Search, draw_rows, mark_ids, unmark_ids
from dense_emb._tables import growth, row_state
from dense_emb._tables.table import MAX_DYNAMIC_ROWS, Table
from dense_emb._tables.vocabulary import Vocabulary, in_turn

_AHEAD = 16  # an eviction also frees one row in so many, since it costs a pass over the table
_OWNER = "_dense_emb_vocabulary"


class DynamicTable(NamedTuple):
    name: str
    table: Table
    weight: Tensor
    vocabulary: Vocabulary


class _Owner(Transient):
    """On a parameter, which may have only one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = weakref.ref(vocabulary)
        self.stateless_version = -1  # at which no optimizer had state for it


def admit(
    search: Search,
    describe_tables: Callable[[], list[DynamicTable]],
    optimizer: Optimizer | None,
    distribution: Distribution | None,
) -> None:
    """A batch of known ids takes one operator, and never asks for the tables."""
    entries, has_new_ids, has_late_clock = mark_ids(search)
    if not (has_new_ids or has_late_clock):
        return
    with torch.inference_mode(False), torch.no_grad():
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
    commits = []
    for table, ids in zip(tables, by_table, strict=True):
        if ids:
            trainer = optimizer if table.weight in groups else None
            admission = _Admission(table, trainer, groups.get(table.weight), distribution)
            commits.append(admission.prepare(torch.cat(ids)))
    return in_turn(commits)


class _Admission:
    """Of one table's new ids. `optimizer` is None unless it holds the table, in `group`."""

    def __init__(
        self, of: DynamicTable, optimizer: Any, group: Any, distribution: Distribution | None
    ) -> None:
        self.name, self.table, self.weight, self.vocabulary = of
        self.optimizer, self.group, self.distribution = optimizer, group, distribution
        self.owner = _owner_of(of)

    def prepare(self, unknown: Tensor) -> Commit:
        """Ids take the free rows in the order of their values, wherever they are in the batch."""
        table, weight, vocabulary = self.table, self.weight, self.vocabulary
        ids, counts = unknown.unique(return_counts=True)
        waiting = None
        if table.min_count > 1:
            ids, waiting = vocabulary.count(ids, counts, table.min_count)
        seed, _, used = vocabulary.header()
        size, rows = len(weight), vocabulary.free_rows[used : used + len(ids)].long()
        commits: list[Commit] = []
        evicted, states = rows[:0], []
        if len(rows) < len(ids):
            size = self._size_for(used + len(ids))
            added = torch.arange(len(weight), min(size, used + len(ids)), device=rows.device)
            if size < used + len(ids):
                evicted = self._evict(used + len(ids) - size, size // _AHEAD)
            rows = torch.cat([rows, added, evicted])
            states = self._every_state(grows=size > len(weight))
            if size > len(weight):
                optimizers = [optimizer for optimizer, _ in states]
                commits.append(growth.prepare(self.name, weight, size, None, optimizers))
        elif self.optimizer is not None:
            states = [(self.optimizer, self.group)]
        rows, freed = rows[: len(ids)], rows[len(ids) :]
        values = draw_rows(ids, weight.shape[1], seed, table.init_std).to(weight.dtype)
        commits += [partial(weight.index_copy_, 0, rows, values)] if len(ids) else []
        for optimizer, group in states:
            commits.append(partial(row_state.reset, optimizer, group, weight, rows, values))
            if len(freed):  # a later call may give them out without the optimizer
                commits.append(partial(row_state.reset, optimizer, group, weight, freed, 0))
        commits.append(vocabulary.prepare(size, rows, ids, freed, waiting))
        if self.owner.stateless_version == version_of(weight):
            commits.append(self._note_stateless)  # our own writes train nothing
        return in_turn(commits)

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
        awaiting = rows_awaiting_backward(self.vocabulary.slots)
        protected = torch.cat([_rows_with_gradient(self.weight), *awaiting])
        if self.distribution is not None:
            protected = self.distribution.gather(protected, "choosing the ids to evict")
        protected = protected[(protected >= 0) & (protected < len(self.weight))]
        rows = self.vocabulary.least_recent(needed + ahead, protected)
        if len(rows) < needed:
            raise RuntimeError(
                f"table {self.name!r} has max_embeddings={self.table.max_embeddings}, which is "
                f"{needed - len(rows)} too few for the ids of this batch and those whose gradient "
                "is still to be applied. Raise max_embeddings, use smaller batches, or call admit "
                "after the step and zero_grad"
            )
        return rows

    def _every_state(self, grows: bool) -> list[tuple[Optimizer, Any]]:
        """The optimizers and groups whose state must follow a growth or an eviction."""
        weight = self.weight
        if self.optimizer is not None:
            growth.check_optimizer(weight, self.optimizer)
            is_plain = type(self.optimizer).__module__.startswith(("torch.optim.", "dense_emb."))
            if is_plain or weight in self.optimizer.state:
                return [(self.optimizer, self.group)]
            return row_state.holders_of(weight)  # a wrapper may hide the one that has the state
        # The search takes long. A table that has not changed since the last has no state to reset.
        may_be_stale = grows or self.owner.stateless_version != version_of(weight)
        if may_be_stale and row_state.holders_of(weight):
            gc.collect()
            if holders := [
                type(optimizer).__name__ for optimizer, _ in row_state.holders_of(weight)
            ]:
                raise ValueError(
                    f"table {self.name!r} must grow or evict ids, which would leave the state of "
                    f"its {holders[0]} stale. Call admit(batch, optimizer) with that optimizer, or "
                    "with a dense_emb.optim.Combined of several"
                )
        self._note_stateless()
        return []

    def _note_stateless(self) -> None:
        self.owner.stateless_version = version_of(self.weight)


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
