"""A safetensors file whose tensors are used where they lie. docs/reference.md has the format."""

import ctypes
import errno
import json
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from dense_emb._core.torch_private import intercept_sharing
from dense_emb._runtime.memory import IN_FILE, is_in_file, read_ahead

# In the file's order. Meta tensors will do, since only shapes and dtypes count.
Contents = Mapping[str, Tensor]
# Fills a piece of a tensor, given the number of its first row.
Fill = Callable[[Tensor, int], object]

_FORMAT = {"format": "pt", "dense_emb": "1"}
_DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float64: "F64",
    torch.uint8: "U8",
    torch.int64: "I64",
}
_ALIGNMENT = 4096  # of the first tensor that has rows
_PIECE_BYTES = 1 << 22
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Python lacks them
# Without a reservation, a private mapping may be larger than memory.
_PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE

_made: ContextVar[list[Path] | None] = ContextVar("made", default=None)


@contextmanager
def all_or_nothing() -> Iterator[list[Path]]:
    """Lists the files and folders that are made inside it, and removes them if it raises."""
    made = _made.get()
    token = _made.set(made := [] if made is None else made)
    earlier = len(made)
    try:
        yield made
    except BaseException:
        while len(made) > earlier:
            path = made.pop()
            path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        raise
    finally:
        _made.reset(token)


def require_space(folder: Path, size: int) -> None:
    """Asks first, since a reservation that fails has filled the disk for a moment."""
    if size > (free := shutil.disk_usage(folder).free):
        why = f"dense_emb needs {size:,} bytes, but the disk has {free:,} free"
        raise OSError(errno.ENOSPC, why, str(folder))


def create(path: Path, contents: Contents, options: Mapping[str, Any], fill: Fill) -> None:
    """The header is written last, so a half-made file has none. A 0-D tensor starts as 0."""
    header = _header(contents, options)
    size = len(header) + sum([tensor.nbytes for tensor in contents.values()])
    require_space(path.parent, size)
    with all_or_nothing() as made, path.open("xb") as file:
        made.append(path)
        _reserve(file, size)
        file.seek(len(header))
        for tensor in contents.values():
            _write(file, tensor, fill) if tensor.ndim else file.write(bytes(tensor.nbytes))
        _settle(file)
        file.seek(0)
        file.write(header)
        _settle(file)


def read_header(path: Path) -> tuple[Contents, dict[str, Any]]:
    """The contents and the options of a file that is whole."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, 1 << 20))
    if not length:
        raise ValueError(f"{path} is half made: whatever was making it stopped. Delete it")
    dtypes = {name: dtype for dtype, name in _DTYPES.items()}
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__")
        options = {k: json.loads(v) for k, v in metadata.items() if k not in _FORMAT}
        contents = {
            name: torch.empty(entry["shape"], dtype=dtypes[entry["dtype"]], device="meta")
            for name, entry in header.items()
        }
        is_ours = _header(contents, options)[8:] == text
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} is damaged, or was not made by this version of dense_emb")
    expected = 8 + length + sum([tensor.nbytes for tensor in contents.values()])
    if (size := path.stat().st_size) != expected:
        raise ValueError(
            f"{path} has {size:,} bytes, but must have {expected:,}. It is truncated or damaged"
        )
    return contents, options


class TensorFile:
    """Writes to `tensors` reach the file only if it is `writable`. Otherwise they stay private."""

    @torch.inference_mode(False)
    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self.writable = path, writable
        contents, self.options = read_header(path)
        with path.open("r+b" if writable else "rb") as file:
            size = path.stat().st_size
            if writable:
                _reserve(file, size)  # a copy may have holes
            self._map = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED if writable else _PRIVATE)
        self._advise()
        self.tensors: dict[str, Tensor] = {}
        self._offsets: dict[str, int] = {}
        end = size
        for name, like in reversed(list(contents.items())):
            self._offsets[name] = end = end - like.nbytes
            flat = torch.frombuffer(self._map, dtype=like.dtype, count=like.numel(), offset=end)
            self.tensors[name] = flat.view(like.shape).detach()
            storage = flat.untyped_storage()
            vars(storage).update({IN_FILE: True, "__deepcopy__": refuse_to_copy})
            intercept_sharing(storage, refuse_to_share)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def _advise(self) -> None:
        # Read-ahead and huge pages would read and write back many rows for each that is used.
        self._map.madvise(mmap.MADV_RANDOM)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            self._map.madvise(mmap.MADV_NOHUGEPAGE)

    def holds(self, name: str, tensor: Any) -> bool:
        """Whether `tensor` is all of that one, in place."""
        own = self.tensors[name]
        return (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.is_contiguous()
            and tensor.data_ptr() == self._address + self._offsets[name]
            and (tensor.shape, tensor.dtype) == (own.shape, own.dtype)
        )

    def overlaps(self, tensor: Tensor) -> bool:
        return is_in_file(tensor) and 0 <= tensor.data_ptr() - self._address < len(self._map)

    def load(self, name: str, values: Tensor) -> None:
        """`copy_`, which would first read every page that it replaces."""
        if not self.holds(name, values):
            with self.path.open("r+b") as file:
                file.seek(self._offsets[name])
                _write(file, self.tensors[name], copy_of(values))
                _settle(file)
            torch.autograd.graph.increment_version(self.tensors[name])

    def flush(self) -> None:
        self._map.flush()

    def stop_writing(self) -> None:
        """Tensors outlive their folder's lock, so from here on their writes stay private."""
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        with self.path.open("rb") as file:
            place = ctypes.c_void_p(self._address), ctypes.c_size_t(len(self._map))
            access = mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE | _MAP_FIXED
            if libc.mmap(*place, *access, file.fileno(), ctypes.c_long(0)) != self._address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        self.writable = False
        self._advise()


def copy_of(values: Tensor) -> Fill:
    def fill(piece: Tensor, first: int) -> None:
        read_ahead(rows := values.detach()[first : first + len(piece)])
        piece.copy_(rows)

    return fill


def refuse_to_copy(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a deep copy or a pickle would read all of a tensor that is in a file. Use "
        "TableFiles.save(state, copy_to=...), or to_torch(model, share=True). To have it in "
        "memory, load the state dict into another model"
    )


def refuse_to_share(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "shared memory would take a tensor out of its file. Let each process open the folder "
        "itself, with TableFiles(model, folder, 'r')"
    )


def _header(contents: Contents, options: Mapping[str, Any]) -> bytes:
    entries: dict[str, Any] = {
        "__metadata__": _FORMAT | {name: json.dumps(value) for name, value in options.items()}
    }
    end = 0
    for name, tensor in contents.items():
        span = [end, end := end + tensor.nbytes]
        entries[name] = dict(dtype=_DTYPES[tensor.dtype], shape=tensor.shape, data_offsets=span)
    text = json.dumps(entries).encode()
    scalars = sum([tensor.nbytes for tensor in contents.values() if not tensor.ndim])
    text += b" " * (-(8 + len(text) + scalars) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _reserve(file: Any, size: int) -> None:
    """A write through a mapping that finds the disk full is a SIGBUS."""
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        why = f"dense_emb cannot reserve {size:,} bytes ({error.strerror})"
        raise OSError(error.errno, why, file.name) from None


def _write(file: Any, like: Tensor, fill: Fill) -> None:
    row_bytes = like.itemsize * math.prod(like.shape[1:])
    rows = min(max(_PIECE_BYTES // row_bytes, 1), len(like))
    memory = memoryview(bytearray(rows * row_bytes))
    piece = torch.frombuffer(memory, dtype=like.dtype).view(rows, *like.shape[1:])
    for first in range(0, len(like), rows):
        count = min(rows, len(like) - first)
        fill(piece[:count], first)
        file.write(memory[: count * row_bytes])


def _settle(file: Any) -> None:
    """Long writes leave large pages in the cache, of which one changed row dirties the whole."""
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
