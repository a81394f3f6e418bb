"""A folder of tensor files: who may use it, and whether it is as it was last saved."""

import atexit
import copy
import errno
import fcntl
import gc
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor

from dense_emb._core.torch_private import version_of
from dense_emb._files.tensor_file import TensorFile, all_or_nothing, require_space

_CHECKPOINT = "checkpoint.pt"
_UNSAVED = "unsaved"  # there from before a writer's first change, until it closes with none unsaved
_REFERENCE = "dense_emb.file"  # in the checkpoint, the key of a dict that stands for a tensor


_writers: weakref.WeakSet["Folder"] = weakref.WeakSet()


@atexit.register
def _close_writers() -> None:
    for folder in list(_writers):
        folder.close()


def make_folder(path: Path, way_out: str) -> None:
    """An empty one that exists will do."""
    with all_or_nothing() as made:
        if not path.exists():
            path.mkdir()
            made.append(path)
            _sync(path.parent)
        elif any(entry.name != "lost+found" for entry in path.iterdir()):
            raise FileExistsError(f"{path} is not empty. {way_out}")


class Folder:
    """One writer has it to itself. Readers share it. It closes when its last table is dropped."""

    is_open = False  # until `begin`
    _descriptor = -1

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self.writable = path, writable
        self.files: dict[str, TensorFile] = {}
        self._saved: dict[str, Any] | None = {}  # each file's `_changes`, unless it came unsaved
        self._loaded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._process = os.getpid()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        if not self._lock():
            gc.collect()  # a table refers to itself, so a dropped one may still hold the lock
        if not self._lock():
            raise BlockingIOError(
                errno.EAGAIN,
                "another TableFiles has this folder open, here or in another process, and a writer "
                "must have it alone. Close that one, or use a copy from save(state, copy_to=...)",
                str(path),
            )

    def __del__(self, close_descriptor: Callable[[int], None] = os.close) -> None:
        try:
            if self.writable:
                self.close()
        finally:
            if self._descriptor >= 0:
                close_descriptor(self._descriptor)

    def _lock(self) -> bool:
        kind = fcntl.LOCK_EX if self.writable else fcntl.LOCK_SH
        try:
            fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def path_of(self, name: str) -> Path:
        return self.path / f"{quote(name, safe='')}.safetensors"

    def open(self, name: str) -> TensorFile:
        self.files[name] = file = TensorFile(self.path_of(name), self.writable)
        if self._saved is not None:
            self._saved[name] = _changes(file)
        return file

    def begin(self, allow_unsaved: bool) -> None:
        """Before the first change."""
        if (self.path / _UNSAVED).exists():
            if not allow_unsaved:
                raise RuntimeError(
                    f"{self.path} was not saved and closed: its writer crashed, or changed the "
                    "tables after its last save. So rows may be newer than the checkpoint, or half "
                    "updated. Go back to a copy, or pass allow_unsaved=True to accept that"
                )
            self._saved = None
        if self.writable:
            (self.path / _UNSAVED).touch()
            os.fsync(self._descriptor)
            _writers.add(self)
        self.is_open = True

    def require_writable(self) -> None:
        if not self.is_open:
            raise ValueError(f"the TableFiles of {self.path} is closed. Open it with mode 'r+'")
        if not self.writable:
            raise ValueError(f"{self.path} is open for reading only. Open it with mode 'r+'")
        if os.getpid() != self._process:
            raise ValueError(f"{self.path} has one writer, the process that this was forked from")

    def save(self, state: Any) -> None:
        files = self._present_files()
        changes = {name: _changes(file) for name, file in files.items()}
        with all_or_nothing() as made:
            made.append(partial := self.path / f"{_CHECKPOINT}.partial")
            with partial.open("wb") as stream:
                torch.save(_mapped(state, self._to_reference), stream)
            _sync(partial)
            for file in files.values():
                file.flush()
            partial.replace(self.path / _CHECKPOINT)
        os.fsync(self._descriptor)
        self._saved = changes

    def copy_to(self, target: Path) -> None:
        """Precondition: it has just been saved, and `target` is an empty folder."""
        sources = [self.path / _CHECKPOINT, *self.path.glob("*.safetensors")]
        require_space(target, sum([source.stat().st_size for source in sources]))
        with all_or_nothing() as made:
            (target / _UNSAVED).touch(exist_ok=False)
            made.append(target / _UNSAVED)
            _sync(target)
            for source in sources:
                made.append(target / source.name)
                _sync(shutil.copyfile(source, target / source.name))
            (target / _UNSAVED).unlink()
            _sync(target)

    def load(self, weights_only: bool) -> Any:
        if not self.is_open:
            raise ValueError(f"the TableFiles of {self.path} is closed")
        if not (self.path / _CHECKPOINT).exists():
            raise FileNotFoundError(
                f"{self.path} has no {_CHECKPOINT}, which save(state) writes. The tables need no "
                "load: they are already those in the files"
            )
        state = torch.load(self.path / _CHECKPOINT, weights_only=weights_only)
        return _mapped(state, self._from_reference)

    def came_from_load(self, value: Any) -> bool:
        return id(value) in self._loaded

    def close(self) -> None:
        if not self.is_open or os.getpid() != self._process:  # a fork shares its parent's lock
            return
        self.is_open = False
        if self.writable:
            files = self._present_files()
            for file in files.values():
                file.stop_writing()
            saved = self._saved
            if saved is not None and all([saved.get(n) == _changes(f) for n, f in files.items()]):
                (self.path / _UNSAVED).unlink(missing_ok=True)
                os.fsync(self._descriptor)
        self.unlock()

    def unlock(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _present_files(self) -> dict[str, TensorFile]:
        """Deleting an optimizer's file is how one starts afresh."""
        return {name: file for name, file in self.files.items() if file.path.exists()}

    def _to_reference(self, value: Any) -> Any:
        for name, file in self.files.items() if isinstance(value, Tensor) else ():
            if file.overlaps(value):
                for key in file.tensors:
                    if file.holds(key, value):
                        file.path.stat()  # raises if it was deleted or moved
                        return {_REFERENCE: name, "tensor": key}
                return value.detach().clone()  # torch would save all that a view is a part of
        return value

    def _from_reference(self, value: Any) -> Any:
        """A tensor that is gone is a meta tensor, which only whoever needs it refuses."""
        if not (type(value) is dict and _REFERENCE in value):
            return value
        name = value[_REFERENCE]
        if self.path_of(name).exists():
            file = self.files.get(name) or self.open(name)
            if self._saved is not None and self._saved.get(name) != _changes(file):
                raise RuntimeError(
                    f"{file.path} has changed since it was saved, and the files keep no older "
                    "values. To go back, load a copy from save(state, copy_to=...). To go on with "
                    "the rows as they are, open the folder again with allow_unsaved=True"
                )
            if value["tensor"] in file.tensors:
                tensor = file.tensors[value["tensor"]].detach()
                self._loaded[id(tensor)] = tensor
                return tensor
        return torch.empty(0, device="meta")


def _changes(file: TensorFile) -> Any:
    """Versions miss a write through `.data` or NumPy, and some file systems' times miss any."""
    return file.path.stat().st_mtime_ns, [version_of(tensor) for tensor in file.tensors.values()]


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Through dicts, lists and tuples. A state dict keeps its `_metadata`."""
    if (result := function(value)) is not value:
        return result
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _mapped(item, function)
    elif type(value) in (list, tuple):
        result = type(value)([_mapped(item, function) for item in value])
    return result


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
