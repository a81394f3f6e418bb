"""A prefetched loop over a step's rows on the CPU, compiled when it is first needed.

It reads the forward's rows. Then it reads and writes each distinct row and its optimizer state
once, and is told those rows for free. `skeleton.py` adds the rest of a floor.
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


def bare_loop(tables: list[Tensor], batches: list[Batch], *updated: list[Tensor]) -> Step:
    """Each of `updated` has a tensor for each table. What is written to them is what was read."""
    touch_rows, threads = _compiled(), torch.get_num_threads()

    def work(read: Tensor, written: Tensor, _kept_alive: object) -> None:
        touch_rows(read.data_ptr(), len(read), written.data_ptr(), len(written), threads)

    def arguments(batch: Batch) -> tuple[Any, ...]:
        read, distinct = row_spans(tables, [b.ids for b in batch]), [b.ids.unique() for b in batch]
        # A row and its state stay together, so that each thread gets its share of both.
        spans = [row_spans(tensors, distinct) for tensors in updated] or [read[:0]]
        return read, torch.stack(spans, dim=1).flatten(0, 1), (tables, updated)

    return in_turn(work, [*map(arguments, batches)])
