"""The state of a table that is in a file. It lies in a file too, and outlives the optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.rules import Rule
from dense_emb._files import tensor_file
from dense_emb._files.file_table import FileTable
from dense_emb._files.tensor_file import TensorFile
from dense_emb._runtime.memory import is_in_file
from dense_emb.optim._state import State, state_shape

_RULES = {  # as the files name them
    Rule.SGD: "SGD",
    Rule.ADAGRAD: "Adagrad",
    Rule.ROWWISE_ADAGRAD: "RowwiseAdagrad",
    Rule.SPARSE_ADAM: "SparseAdam",
}
_postponed: ContextVar[list[tuple[FileTable, State]] | None] = ContextVar("loads", default=None)


def _name(table: FileTable) -> str:
    return f"{table.name}.optimizer"


def state_file(rule: Rule, names: Sequence[str], table: FileTable, value: float) -> TensorFile:
    """Opens it, or makes it with state that starts as `value`."""
    folder, name, parameter = table.folder, _name(table), table.parameter
    folder.require_writable()
    path, shape = folder.path_of(name), state_shape(rule, parameter)
    like = torch.empty(shape, dtype=sum_dtype(parameter.dtype), device="meta")
    contents = {"step": like.new_empty((), dtype=torch.int64), **dict.fromkeys(names, like)}
    if not path.exists():
        folder.files.pop(name, None)
        tensor_file.create(path, contents, {"rule": _RULES[rule]}, lambda p, _: p.fill_(value))
    found, options = tensor_file.read_header(path)
    if options.get("rule") != _RULES[rule]:
        raise ValueError(
            f"{path} holds the state of {options.get('rule')}, but the optimizer is "
            f"{_RULES[rule]}. Use that optimizer, or delete the file to start afresh"
        )
    if _kinds(found) != _kinds(contents):
        raise ValueError(f"{path} has {_kinds(found)}, but its table needs {_kinds(contents)}")
    return folder.files.get(name) or folder.open(name)


def _kinds(tensors: Mapping[str, Tensor]) -> list[tuple[str, torch.dtype, list[int]]]:
    return [(name, tensor.dtype, list(tensor.shape)) for name, tensor in tensors.items()]


def check_step(table: FileTable, parameter: Tensor, state: State) -> None:
    """That all that a step writes will reach the files."""
    table.folder.require_writable()
    table.require_in_file(parameter)
    file = table.folder.files.get(_name(table))
    if file is None or not all([file.holds(name, state.get(name)) for name in file.tensors]):
        raise ValueError(
            f"the optimizer's state for {table.name!r} has been replaced, so it is no longer in "
            "its file. Change it in place, or with load_state_dict"
        )


def check_given(table: FileTable, given: State) -> None:
    """What a state dict has for the table, if it came from `TableFiles.load`."""
    file = table.folder.files[_name(table)]
    is_gone = any([isinstance(value, Tensor) and value.is_meta for value in given.values()])
    if is_gone or (_is_checkpoint(table, given) and given["step"] > file.tensors["step"]):
        raise ValueError(
            f"the state dict refers to state that {table.folder.path_of(_name(table))} no longer "
            "holds. Put that file back, or start afresh by not loading the optimizer's state dict"
        )


def _is_checkpoint(table: FileTable, state: State) -> bool:
    """Whether it is from its own folder's `load`.

    To lie in the file is not enough: a distributed checkpoint loads into the tensors in place.
    """
    file = table.folder.files[_name(table)]
    own = [state[name] for name in file.tensors if file.holds(name, state.get(name))]
    return any(map(table.folder.came_from_load, own))


@torch.inference_mode(False)
def in_memory(state: State) -> State:
    """For a parameter that is in no file, whose steps must not change one."""
    return {
        name: value.clone() if isinstance(value, Tensor) and is_in_file(value) else value
        for name, value in state.items()
    }


@contextmanager
def loading_last() -> Iterator[None]:
    """What is loaded inside it reaches the files when it ends, and never if it raises."""
    loads: list[tuple[FileTable, State]] = []
    token = _postponed.set(loads)
    try:
        yield
    finally:
        _postponed.reset(token)
    for table, state in loads:
        loaded_state(table, state)


def loaded_state(table: FileTable, state: State) -> State:
    """Writes `state` into the file. If it is the folder's own, the file's count of steps holds."""
    file = table.folder.files[_name(table)]
    step = file.tensors["step"]
    if (postponed := _postponed.get()) is not None:
        postponed.append((table, state))
    elif not _is_checkpoint(table, state):
        for name in file.tensors.keys() - {"step"}:
            file.load(name, state[name])
        if step != state["step"]:
            step.copy_(state["step"])
    return state | file.tensors
