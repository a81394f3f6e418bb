"""The measured floor of a step on the CPU: a prefetched loop, compiled when it is first needed.

It reads the forward's rows, and then reads and writes each distinct row once. It leaves out the
output, its gradient and the optimizer's state, and is told the distinct rows for free.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .inputs import Batch
from .timing import Step, in_turn


@functools.cache
def _compiled() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/bare_loop.so"
        flags = ["-O2", "-std=c++17", "-fopenmp", "-fPIC", "-shared"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        touch_rows = ctypes.CDLL(library).touch_rows
    rows, count = ctypes.c_void_p, ctypes.c_int64
    touch_rows.argtypes = [rows, count, rows, count, ctypes.c_int]
    return touch_rows


def row_spans(tables: list[Tensor], ids: list[Tensor]) -> Tensor:
    """For each id, the addresses at which its row begins and ends."""
    pairs = zip(tables, ids, strict=True)
    return torch.cat([t.data_ptr() + t[0].nbytes * torch.stack([i, i + 1], 1) for t, i in pairs])


def bare_loop(tables: list[Tensor], batches: list[Batch], *, updates: bool) -> Step:
    """It writes back what it read, so the tables stay as they are."""
    touch_rows, threads = _compiled(), torch.get_num_threads()

    def work(read: Tensor, updated: Tensor, _kept_alive: list[Tensor]) -> None:
        touch_rows(read.data_ptr(), len(read), updated.data_ptr(), len(updated), threads)

    def arguments(batch: Batch) -> tuple[Any, ...]:
        distinct = [bags.ids.unique() if updates else bags.ids[:0] for bags in batch]
        return row_spans(tables, [bags.ids for bags in batch]), row_spans(tables, distinct), tables

    return in_turn(work, [*map(arguments, batches)])
