"""Controls for the memory of tables, outputs and gradients."""

import ctypes
import mmap
import os
import sys

import torch

from dense_emb import _C
from dense_emb._runtime.memory_share import memory_share

IN_FILE = "_dense_emb_in_file"  # an attribute of a storage that `TableFiles` has mapped
_REQUEST_BYTES = 1 << 17  # Linux cuts a longer request to what the disk takes at once


def empty_cache() -> None:
    """Returns to the system the freed CPU memory that is kept for gradients and workspace."""
    _C.empty_cache()


def prefer_huge_pages(table: torch.Tensor) -> None:
    """For a table not yet written. With small pages, most random row reads also miss the TLB."""
    if type(table) is torch.nn.Parameter and table.is_cpu and table.is_contiguous():
        _C.prefer_huge_pages(table.data_ptr(), table.nbytes)


def is_in_file(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and hasattr(tensor.untyped_storage(), IN_FILE)


def read_ahead(rows: torch.Tensor) -> None:
    """Before each piece of a pass over a table. One in a file would come a page at a time."""
    if is_in_file(rows) and rows.is_contiguous():
        start, advise = rows.data_ptr(), ctypes.CDLL(None).madvise
        for at in range(start - start % mmap.PAGESIZE, start + rows.nbytes, _REQUEST_BYTES):
            size = min(_REQUEST_BYTES, start + rows.nbytes - at)
            advise(ctypes.c_void_p(at), ctypes.c_size_t(size), mmap.MADV_WILLNEED)


def _diagnose_allocation(size: int, device: str) -> tuple[bool, str]:
    """Repeats an allocation that has just failed: whether memory ran out, and torch's message.

    An earlier kernel's error fails allocations too, and a smaller batch would not cure that.
    """
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        on_cpu = "DefaultCPUAllocator" in str(error)  # which raises a plain RuntimeError
        return on_cpu or isinstance(error, torch.OutOfMemoryError), str(error)
    return True, ""  # memory has come free in between


def cache_limit() -> int:
    """In bytes. The cache itself watches the rlimits, which may change at any time."""
    if megabytes := os.environ.get("DENSE_EMB_CPU_CACHE_MB"):
        if not megabytes.isdecimal():
            raise ValueError(f"DENSE_EMB_CPU_CACHE_MB is {megabytes!r}, but must be a whole number")
        return min(int(megabytes) << 20, sys.maxsize)
    return memory_share() // 4


_C.set_allocation_diagnosis(_diagnose_allocation)
_C.set_cache_limit(cache_limit())
