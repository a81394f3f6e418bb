"""A dynamic table takes the size that it was saved with."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from dense_emb._core.commits import Commit, in_turn
from dense_emb._core.torch_private import registered_tensor
from dense_emb._tables import growth, row_state
from dense_emb._tables.table import Table


def prepare_loading(
    module: nn.Module, tables: Mapping[str, Table], state: MutableMapping[str, Any], prefix: str
) -> Commit:
    """Checks the saved vocabularies. `state` is torch's copy of the state dict, and is adjusted."""
    sizes = {}
    for name, table in tables.items():
        key, path = f"{prefix}{name}_weight", f"{prefix}{name}_vocabulary."
        names = ("slots", "ids", "free_rows", "waiting")
        saved = {own: state[path + own] for own in names if path + own in state}
        if not table.dynamic:
            if saved:
                raise _mismatch(key, "it was saved with dynamic=True, but the module's is not")
            continue
        weight, given = registered_tensor(module, f"{name}_weight"), state.get(key)
        if weight is None:  # it is parametrized, and so keeps its size
            weight = given = getattr(module, f"{name}_weight")
        elif given is None and not saved:
            continue
        if not saved or not isinstance(given, Tensor):
            raise _mismatch(key, "a dynamic table's rows and its vocabulary load only together")
        if given.dim() != 2 or given.shape[1] != weight.shape[1]:
            shapes = f"{list(given.shape)}, and the module {list(weight.shape)}"
            raise _mismatch(key, f"the checkpoint has shape {shapes}")
        try:
            buffers = getattr(module, f"{name}_vocabulary").fitted(saved, len(given))
        except ValueError as why:
            raise _mismatch(key, f"its vocabulary {why}") from None
        state.pop(path + "waiting", None)
        state.update({path + own: buffer for own, buffer in buffers.items()})
        sizes[name] = len(given)
    return prepare_sizes(module, tables, sizes)


def prepare_sizes(module: nn.Module, tables: Mapping[str, Table], sizes: dict[str, int]) -> Commit:
    """For a load. A table whose size changes is left without ids. Optimizers' state follows."""
    commits, optimizers = [], None
    for name, size in sizes.items():
        if size > (most := tables[name].max_embeddings or size):
            raise _mismatch(f"{name}_weight", f"it has {size} rows, but max_embeddings is {most}")
        if size < most == tables[name].num_embeddings == tables[name].max_embeddings:
            why = f"it has {size} rows, but a table whose num_embeddings is its max_embeddings"
            raise _mismatch(f"{name}_weight", f"{why} keeps its size. Lower num_embeddings")
        weight, vocabulary = (
            getattr(module, f"{name}_weight"),
            getattr(module, f"{name}_vocabulary"),
        )
        if size != len(weight):
            optimizers = row_state.live_optimizers() if optimizers is None else optimizers
            commits.append(growth.prepare(name, weight, size, None, optimizers))
        if size != len(vocabulary.ids):
            commits.append(vocabulary.prepare_fresh(size))
    return in_turn(commits)


def _mismatch(key: str, why: str) -> RuntimeError:
    return RuntimeError(f"mismatch for {key}: {why}")
