"""Turns raw ids into rows for a lookup that will have a backward, and keeps track of those rows."""

import weakref
from typing import Any

import torch
from torch import Tensor

from dense_emb._core.torch_private import running_ddp
from dense_emb._ops import fast_path
from dense_emb._ops.vocabulary import Search, fake_rows, find_rows

# By the memory of the rows, which autograd holds until the backward has run, also in a compiled
# graph. A value holds no ids.
_awaiting_backward: weakref.WeakKeyDictionary[Any, Search] = weakref.WeakKeyDictionary()


def find_rows_to_train(search: Search, is_distributed: bool) -> Tensor:
    if fast_path.can_use_fast_path(torch.float32, search[:2]):
        return _find_rows_to_train(*search, is_distributed)
    return torch.ops.dense_emb.find_rows_to_train(*search, is_distributed)


def _find_rows_to_train(*arguments: Any) -> Tensor:
    if not arguments[-1] and running_ddp() is not None:
        raise RuntimeError(
            "under DistributedDataParallel alone, each rank would give a dynamic table's rows to "
            "other ids. Call dense_emb.distributed.distribute_tables(model) before DDP wraps it"
        )
    rows = find_rows(Search(*arguments[:-1]))
    _awaiting_backward[rows.untyped_storage()] = Search(arguments[1], *arguments[1:-1])
    return rows


def hold_until_backward(rows: Tensor, output: Tensor) -> None:
    """Under a hook on saved tensors, as in activation checkpointing, autograd does not."""
    if not torch.compiler.is_compiling() and output.grad_fn is not None:
        held = [rows]
        output.grad_fn.register_prehook(lambda _: held.clear())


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
        return (
            gradient * torch.ops.dense_emb.require_admitted(*ctx.saved_tensors, ctx.table),
            None,
            None,
        )


def _require_admitted(clock: Tensor, table: str) -> Tensor:
    """Gives 1. As a factor of the gradient, no compiler drops it."""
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
