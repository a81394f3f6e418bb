"""What the lower layers know of `distribute_tables`, whose modules and tables carry its object."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dense_emb._core.commits import Commit
from dense_emb._core.options import LookupOptions
from dense_emb._core.torch_private import remove_module_hooks, running_ddp
from dense_emb._lazy.marks import Transient
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.vocabulary import Search

DISTRIBUTION = "_dense_emb_distribution"


class Distribution(Transient):
    """A copy of the model leaves it behind, and so belongs to one rank."""

    def lookup(self, options: LookupOptions, inputs: Inputs, weights: list[Tensor]) -> Tensor:
        """In tables of which some are sharded."""
        raise NotImplementedError

    def follow_tables(self) -> None:
        """Takes over the parameters that have replaced its own. It needs no other rank."""
        raise NotImplementedError

    def share_rows(self, table: Tensor, first_row: int) -> None:
        """Gives every replica rank 0's rows, from this one on. Every rank calls it."""
        raise NotImplementedError

    def join_batches(self, own_search: Callable[[], Search]) -> Search:
        """The ids of all ranks' batches, in one bag for each vocabulary. Every rank calls it."""
        raise NotImplementedError

    def gather(self, tensor: Tensor, purpose: str) -> Tensor:
        """All ranks' 1-D tensors, end to end. Every rank calls it."""
        raise NotImplementedError

    def on_all_or_none(self, prepare: Callable[[], Commit]) -> Commit:
        """Raises on every rank if `prepare` does on one."""
        raise NotImplementedError

    def prepare_forward(self, module: nn.Module) -> None:
        raise NotImplementedError


def distribution_of(holder: Any) -> Distribution | None:
    found = getattr(holder, DISTRIBUTION, None)
    return found if isinstance(found, Distribution) else None


def before_forward(module: nn.Module, _: Any) -> None:
    """A hook of the model and of its modules of tables. A pickle of them names it."""
    if distribution := distribution_of(module):
        distribution.prepare_forward(module)
    elif any([hasattr(p, "placements") and DISTRIBUTION in vars(p) for p in _own(module)]):
        raise RuntimeError(
            "this model is a copy of one whose tables dense_emb has sharded, and cannot reach the "
            "other ranks. Build another, call distribute_tables on it, and load the state dict"
        )
    elif running_ddp() is not None and torch.is_grad_enabled():
        raise RuntimeError(
            "this model is a copy of one that was given to dense_emb's distribute_tables, so DDP "
            "ignores its tables, and nothing exchanges their gradients. Call distribute_tables "
            "on the copy"
        )


def _own(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def release(module: nn.Module) -> None:
    """For a copy that is to be exported or scripted."""
    if vars(module).pop(DISTRIBUTION, None) is not None:
        remove_module_hooks(module, before_forward)


def refuse_to_save(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this would save only this rank's rows of a table that dense_emb has sharded. Save "
        "with torch.distributed.checkpoint, or gather it: get_model_state_dict(model, "
        "options=StateDictOptions(full_state_dict=True))"
    )
