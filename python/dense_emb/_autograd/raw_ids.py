"""Keeps a backward on the rows that its forward read, whatever `admit` does in between.

Rows that autograd holds are not evicted. Where it holds none, or only copies, the backward finds
out from the table's `History` whether they have changed, and raises.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._lazy.marks import Transient
from dense_emb._ops import fast_path
from dense_emb._ops.vocabulary import Search, fake_rows, find_rows

ADMIT_FIRST = "Call admit for all of a step's batches before its first forward"
_HISTORY = "_dense_emb_history"
_REMEMBERED = 32  # calls of `admit`

# By the memory of the rows. A value holds no ids.
_awaiting_backward: weakref.WeakKeyDictionary[Any, Search] = weakref.WeakKeyDictionary()
_last_eviction = 0  # in any table, as a `next_node`


class _Change(NamedTuple):
    next_node: int  # autograd's number for the first node that was made after it
    admitted: Tensor
    evicted: Tensor


class History(Transient):
    """The last changes to a vocabulary. It is an attribute of the tensor that operators get."""

    def __init__(self) -> None:
        self.changes: deque[_Change] = deque(maxlen=_REMEMBERED)
        self.last_forgotten = 0  # its `next_node`


def note_change(vocabulary: Tensor, admitted: Tensor, evicted: Tensor) -> None:
    global _last_eviction
    history, now = _history_of(vocabulary), torch_private.next_node_number()
    if len(history.changes) == _REMEMBERED:
        history.last_forgotten = history.changes[0].next_node
    history.changes.append(_Change(now, admitted, evicted))
    _last_eviction = now if len(evicted) else _last_eviction


def _history_of(vocabulary: Tensor) -> History:
    if type(vars(vocabulary).get(_HISTORY)) is not History:
        vars(vocabulary)[_HISTORY] = History()
    return vars(vocabulary)[_HISTORY]


def refuse_data_parallel() -> None:
    if torch_private.running_ddp() is not None:
        raise RuntimeError(
            "under DistributedDataParallel alone, each rank would give a dynamic table's rows to "
            "other ids. Call dense_emb.distributed.distribute_tables(model) before DDP wraps it"
        )


def find_rows_to_train(search: Search, is_distributed: bool) -> Tensor:
    if fast_path.can_use_fast_path(torch.float32, search[:2]):
        return _find_rows_to_train(*search, is_distributed)
    return torch.ops.dense_emb.find_rows_to_train(*search, is_distributed)


def _find_rows_to_train(*arguments: Any) -> Tensor:
    search, is_distributed = Search(*arguments[:-1]), arguments[-1]
    if not is_distributed:
        refuse_data_parallel()
    rows = find_rows(search)
    if (node := torch_private.running_node_number()) is not None:
        _check_recomputation(search, node)
    _awaiting_backward[rows.untyped_storage()] = Search(search.offsets, *search[1:])
    return rows


def _check_recomputation(search: Search, node: int) -> None:
    """Activation checkpointing runs the lookup again, in the backward of `node`."""
    histories = list(map(_history_of, search.vocabularies))
    later = [[change for change in h.changes if change.next_node > node] for h in histories]
    for number, span in search.spans() if any(later) else ():
        changed = [ids for change in later[number] for ids in change[1:]]
        is_changed = changed and torch.isin(search.indices[span], torch.cat(changed)).any()
        if is_changed or histories[number].last_forgotten > node:
            raise RuntimeError(
                "activation checkpointing is running a lookup again, but admit has since given or "
                f"taken the rows of its ids. {ADMIT_FIRST}, or do not checkpoint the lookup"
            )


def hold_until_backward(rows: Tensor, output: Tensor) -> Tensor:
    """Autograd alone may keep just a copy, or under a hook on saved tensors nothing."""
    if torch.compiler.is_compiling():
        return _HoldRows.apply(output, rows)
    if output.grad_fn is not None:
        held = [rows]
        output.grad_fn.register_prehook(lambda _: held.clear())
    return output


class _HoldRows(torch.autograd.Function):
    """Makes a compiled graph save the rows themselves."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * torch.ops.dense_emb.require_rows_kept(*ctx.saved_tensors), None


def _require_rows_kept(rows: Tensor) -> Tensor:
    """Gives 1. As a factor of the gradient, no compiler drops it."""
    node = torch_private.running_node_number()
    is_copy = rows.untyped_storage() not in _awaiting_backward
    if is_copy and node is not None and _last_eviction > node:
        raise RuntimeError(
            "admit has evicted ids since this compiled forward, whose rows a hook on saved tensors "
            f"hid from it. {ADMIT_FIRST}"
        )
    return rows.new_ones(())


def rows_awaiting_backward(vocabulary: Tensor) -> list[Tensor]:
    """Of the lookups whose backward may still run. They include NO_ROW."""
    found = []
    for storage, search in list(_awaiting_backward.items()):
        if any([searched is vocabulary for searched in search.vocabularies]):
            rows = vocabulary.new_empty(0).set_(storage)
            found += [
                rows[span] for n, span in search.spans() if search.vocabularies[n] is vocabulary
            ]
    return found


class RequireAdmitted(torch.autograd.Function):
    """Copies a lookup's output. Its backward raises if the table was never given to `admit`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, vocabulary: Tensor, table: str) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[1][0, 1].clone())  # the clock, as the forward saw it
        ctx.table = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        one = torch.ops.dense_emb.require_admitted(*ctx.saved_tensors, ctx.table)
        return gradient * one, None, None


def _require_admitted(clock: Tensor, table: str) -> Tensor:
    """Gives 1, as `_require_rows_kept` does."""
    if clock == 0:
        raise RuntimeError(
            f"table {table!r} is dynamic, and was never given to admit, so it has no rows to "
            "train. Call admit(batch, optimizer) on its module before each forward"
        )
    return torch.ones_like(clock)


_library = fast_path.library
_library.define(
    "find_rows_to_train(Tensor indices, Tensor offsets, int[] feature_vocabularies, "
    "SymInt[]? batch_sizes, bool spare_indices, Tensor[] vocabularies, "
    "bool is_distributed) -> Tensor"
)
_library.impl("find_rows_to_train", _find_rows_to_train, "CompositeExplicitAutograd")
torch.library.register_fake("dense_emb::find_rows_to_train", fake_rows)
_library.define(
    "require_admitted(Tensor clock, str table) -> Tensor", tags=torch.Tag.cudagraph_unsafe
)
_library.impl("require_admitted", _require_admitted, "CompositeExplicitAutograd")
torch.library.register_fake("dense_emb::require_admitted", lambda clock, _: torch.empty_like(clock))
_library.define("require_rows_kept(Tensor rows) -> Tensor")
_library.impl("require_rows_kept", _require_rows_kept, "CompositeExplicitAutograd")
torch.library.register_fake("dense_emb::require_rows_kept", lambda rows: rows.new_empty(()))
