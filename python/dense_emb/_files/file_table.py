"""What a parameter in a file carries, so that nothing takes it out or makes its gradient dense."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._core.torch_private import registered_tensor, replace_tensor
from dense_emb._files.folder import Folder
from dense_emb._files.tensor_file import refuse_to_copy, refuse_to_share
from dense_emb._lazy import marks
from dense_emb._lazy.gradient import is_lazy

_FILE_TABLE = "_dense_emb_file"


class FileTable(marks.Transient):
    """Opens the table `name`, and makes the `parameter` that takes the place of `replaced`."""

    @torch.inference_mode(False)
    def __init__(self, folder: Folder, name: str, replaced: Tensor) -> None:
        earlier = file_table(replaced)
        self.trains: bool = replaced.requires_grad
        if earlier and not earlier.folder.writable:  # which froze it
            self.trains = earlier.trains
        self.folder: Folder = folder
        self.name, self.file = name, folder.open(name)
        table = self.file.tensors[name]
        self.parameter: Any = nn.Parameter(table, requires_grad=table.is_floating_point())
        vars(self.parameter).update(
            {_FILE_TABLE: self, "__deepcopy__": refuse_to_copy, "__reduce_ex__": refuse_to_copy}
        )
        if table.is_floating_point():
            # Lazy even without an optimizer, so that the error comes before the allocation.
            self._lazy = marks.LazyTables()
            self._lazy.add([self.parameter])
            self.parameter.register_hook(self._check_gradient)
            self.parameter.register_post_accumulate_grad_hook(_keep_lazy)
        self.parameter.requires_grad_(self.trains and folder.writable)

    def require_in_file(self, parameter: Tensor | None) -> None:
        if not self.file.holds(self.name, parameter):
            raise ValueError(
                f"{self.name!r} has been replaced or given other memory, so its updates would not "
                f"reach {self.file.path}. Change a table in place, or with load_state_dict"
            )

    def _check_gradient(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if getattr(self.parameter, marks.LAZY).holders == 1:
            raise RuntimeError(
                f"{self.name!r} is in a file, so only an optimizer of dense_emb.optim can train "
                "it, and none holds it. Make one after TableFiles, or call requires_grad_(False)"
            )
        if not (is_lazy(gradient) or gradient.is_sparse):
            raise RuntimeError(
                f"{self.name!r} is in a file, but was given a dense gradient, as by a penalty, "
                "weight[ids] or create_graph=True. To read rows, use dense_emb.embedding(ids, "
                "weight), and for a penalty, the optimizer's weight_decay"
            )


def _keep_lazy(parameter: Any) -> None:
    if is_lazy(parameter.grad):
        parameter.grad.deferred.is_of_file = True


def file_table(parameter: Any) -> FileTable | None:
    found = getattr(parameter, _FILE_TABLE, None)
    return found if isinstance(found, FileTable) else None


def _tables_of(module: nn.Module) -> dict[str, FileTable]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return {key: table for key, parameter in parameters if (table := file_table(parameter))}


@contextmanager
def _hidden(module: nn.Module, keys: Iterable[str]) -> Iterator[None]:
    """From torch, which has several ways to replace a parameter even where nothing changes."""
    held: dict[str, Any] = {key: registered_tensor(module, key) for key in keys}
    for key in held:
        replace_tensor(module, key, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for key, parameter in held.items():
            replace_tensor(module, key, parameter)


@contextmanager
def converting(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Around `_apply`. So `to_empty` gives memory to the rest of a model, and leaves the tables."""
    tables = _tables_of(module)
    for table in tables.values():
        dtype = table.parameter.dtype
        probe = convert(torch.zeros(1, 1, dtype=dtype, device="cpu"))
        if probe.dtype != dtype or not probe.is_cpu:
            raise ValueError(
                f"{table.name!r} is in a file, so it stays {dtype} on the CPU, and cannot become "
                f"{probe.dtype} on {probe.device}. Convert the model's other modules one by one, "
                "or load the state dict into a model with files of the other dtype"
            )
        if probe.is_shared():
            refuse_to_share()
    with _hidden(module, tables):
        yield


def load_tables(
    stack: ExitStack, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Writes a state dict's tables into their files, even with `assign`.

    torch sees neither them nor their keys until `stack` ends. It still reports what does not fit.
    """
    tables = {}
    for key, table in _tables_of(module).items():
        given = state.get(prefix + key)
        if isinstance(given, Tensor) and given.is_meta:
            raise ValueError(f"{prefix + key} is a meta tensor, so it has no values for its file")
        if isinstance(given, Tensor) and given.shape == table.parameter.shape:
            table.require_in_file(table.parameter)
            if not table.file.holds(table.name, given):
                table.folder.require_writable()
            tables[key] = table
    for key, table in tables.items():
        table.file.load(table.name, state.pop(prefix + key))
    stack.enter_context(_hidden(module, tables))
