"""Refuses a state dict that torch would load, but whose rows would then mean something else.

A table's options travel in the state dict's `_metadata`, as plain values. So the keys stay as they
are, and a file without the options still loads.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._autograd.distribution import distribution_of, refuse_to_save
from dense_emb._core.commits import Commit
from dense_emb._core.torch_private import registered_tensor, saved_metadata
from dense_emb._files.file_table import converting, load_tables
from dense_emb._tables.rows import is_dtensor

# Any of "hashed", "dynamic", "padding_idx", "bits" and "embedding_dim".
Options = dict[str, int | None]

_ENTRY = "dense_emb"  # in a module's metadata


class CheckedLoading(nn.Module):
    """A module of tables. One that refuses a state dict has loaded none of them."""

    def _table_options(self) -> dict[str, Options]:
        """For each table's key in the state dict, the options that give its rows their meaning."""
        return {"weight": {}}

    def _prepare_loading(self, state: dict[str, Any], prefix: str) -> Commit:
        """Checks what is particular to a kind of module, and returns the change that it needs."""
        return lambda: None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        options = self._table_options()
        if any(options.values()):
            saved_metadata(destination, prefix)[_ENTRY] = options

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = super().state_dict(*arguments, **options)
        for key in self._table_options() if distribution_of(self) else ():
            if is_dtensor(table := state.get(options.get("prefix", "") + key)):
                # As a framework would, on rank 0 alone: with `torch.save`, or with safetensors.
                table.__reduce_ex__ = table.storage = refuse_to_save
        return state

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with converting(self, fn):
            super()._apply(fn, recurse)
        if distribution := distribution_of(self):  # `to_empty` replaces the parameters
            distribution.follow_tables()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        # After the user's own hooks, which may resize a table or change the state dict.
        with (
            ExitStack() as stack,
            self.register_load_state_dict_pre_hook(_check),
            self.register_load_state_dict_pre_hook(partial(load_tables, stack)),
        ):
            super()._load_from_state_dict(*arguments, **options)


def _check(
    module: CheckedLoading, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    for key, options in module._table_options().items():
        path, _dot, name = key.rpartition(".")
        table, given = registered_tensor(module.get_submodule(path), name), state.get(prefix + key)
        saved = metadata.get(_ENTRY, {}).get(key, {})
        why = _other_options(saved, options)
        if table is not None:  # a parametrized or pruned one has other keys, and the same options
            if not isinstance(given, Tensor):
                continue
            _check_dtype(prefix + key, given, table)
            if (
                "hashed" in options
                and "dynamic" not in options
                and table.dim() == 2
                and given.shape != table.shape
            ):
                may_grow = not options["hashed"] and not saved.get("hashed")
                why = _other_rows(name, given, table, may_grow) or why
        if why:
            fits = table is None or given is None or given.shape == table.shape
            raise RuntimeError(f"{'' if fits else 'size '}mismatch for {prefix + key}: {why}")
    module._prepare_loading(state, prefix)()


def _check_dtype(key: str, given: Tensor, table: Tensor) -> None:
    """torch would cast it, and at 4 bits and width 8 both forms have one shape."""
    if table.dtype == torch.uint8 and given.dtype != torch.uint8:
        raise TypeError(
            f"{key} is {given.dtype}, but a quantized table must be torch.uint8. Load float tables "
            "before dense_emb.quantize"
        )
    if table.is_floating_point() and given.dtype == torch.uint8:
        raise TypeError(
            f"{key} is torch.uint8, as a quantized table is, but the module's is {table.dtype}. "
            "Load quantized tables into dense_emb.quantize(model, bits)"
        )


def _other_rows(name: str, given: Tensor, table: Tensor, may_grow: bool) -> str | None:
    if given.shape[1:] != table.shape[1:]:
        return None
    sizes = f"the checkpoint has {len(given)} rows, and the module {len(table)}"
    if not may_grow:
        return f"{sizes}. A hashed table must keep its size"
    return (
        f"{sizes}. If the table has grown, build the model as at first, and call "
        f"resize({name.removesuffix('_weight')!r}, {len(given)}) on its EmbeddingBags before you "
        + ("quantize it" if table.dtype == torch.uint8 else "load")
    )


def _other_options(saved: Options, options: Options) -> str | None:
    differing = [name for name, value in options.items() if saved.get(name, value) != value]
    if not differing:
        return None
    theirs, ours = (", ".join(f"{n}={of[n]}" for n in differing) for of in (saved, options))
    return (
        f"it was saved with {theirs}, but the module has {ours}, so its rows would mean something "
        "else. Build the module with the saved options. To load the values anyway, pass "
        "dict(state_dict)"
    )
