"""Times a step on a table in a file, of which a quarter may be in memory, beside one in memory.

A memory cgroup needs privileges, so `PageCap` does its work from inside the process. The files go
into a temporary folder, which `TMPDIR` should put on the disk that is to be measured.
"""

import ctypes
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import dense_emb

from ..harness import Run
from ..inputs import Bags, make_batches
from ..memory import peak_bytes
from ..reference import WrongResult
from ..report import Row
from ..timing import in_turn
from ..workloads import Workload

PAGE = mmap.PAGESIZE
HEADER = 4096
BATCHES = 200
_libc = ctypes.CDLL(None)


class PageCap:
    """Keeps at most `limit` pages of a table in memory, by evicting those unused for longest."""

    def __init__(self, table: Tensor, path: Path, limit: int) -> None:
        self.table, self.path, self.limit = table, path, limit
        self.address = table.data_ptr() - HEADER
        self.last_use = torch.zeros(-(-(HEADER + table.nbytes) // PAGE), dtype=torch.int64)
        self.now = self.misses = 0

    def admit(self, ids: Tensor) -> list[int]:
        """Notes that a step will use these rows, and returns the pages that must make way."""
        starts = HEADER + ids * self.table[0].nbytes
        pages = torch.cat([starts, starts + self.table[0].nbytes - 1]).floor_divide(PAGE).unique()
        self.misses = int((self.last_use[pages] == 0).sum())
        self.now += 1
        self.last_use[pages] = self.now
        held = self.last_use.nonzero().squeeze(1)
        if len(held) <= self.limit:
            return []
        count = max(len(held) - self.limit, self.limit // 16)
        victims = held[self.last_use[held].argsort(stable=True)[:count]]
        self.last_use[victims] = 0
        return victims.sort().values.tolist()

    def evict(self, pages: list[int]) -> None:
        """Linux drops only pages that are unmapped and clean, so all changed ones are written."""
        if pages:
            self._advise(pages, mmap.MADV_DONTNEED)
            with self.path.open("rb") as file:
                os.fdatasync(file.fileno())
                for page in pages:
                    os.posix_fadvise(file.fileno(), page * PAGE, PAGE, os.POSIX_FADV_DONTNEED)

    def read_in(self) -> None:
        """The pages that would be in memory, had the admitted steps run."""
        with self.path.open("rb") as file:  # what came with the header
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        pages = self.last_use.nonzero().squeeze(1)
        self._advise(pages.tolist(), mmap.MADV_WILLNEED)
        self.table.view(-1)[(pages * PAGE - HEADER).clamp(0) // self.table.itemsize]

    def cached_bytes(self) -> int:
        """As Linux counts them."""
        flags = torch.empty(len(self.last_use), dtype=torch.uint8)
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(len(flags) * PAGE)
        if _libc.mincore(*span, ctypes.c_void_p(flags.data_ptr())):
            raise OSError("mincore failed")
        return int((flags & 1).sum()) * PAGE

    def _advise(self, pages: list[int], advice: int) -> None:
        for page in pages:
            _libc.madvise(
                ctypes.c_void_p(self.address + page * PAGE), ctypes.c_size_t(PAGE), advice
            )


def stepper(module: dense_emb.EmbeddingBags) -> Callable[[Bags], None]:
    optimizer = dense_emb.optim.RowwiseAdagrad(module.parameters())

    def step(bags: Bags) -> None:
        module(bags.ids, bags.offsets).backward(bags.output_gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(run: Run, workload: Workload) -> Iterator[Row]:
    (feature,) = workload.features
    batches = [bags for (bags,) in make_batches(workload, run.device, BATCHES)]
    tables = {"t": dense_emb.Table(feature.rows, feature.width)}
    in_memory, in_file = (
        dense_emb.EmbeddingBags(tables),
        dense_emb.EmbeddingBags(tables, device="meta"),
    )
    in_file.load_state_dict(in_memory.state_dict(), assign=True)  # so both start alike
    with tempfile.TemporaryDirectory() as folder, dense_emb.TableFiles(in_file, folder, "x"):
        table, step = in_file.weights["t"].detach(), stepper(in_file)
        sums = 4 * feature.rows  # the optimizer's, which always count as in memory
        cap = PageCap(
            table, Path(folder, "t_weight.safetensors"), (table.nbytes // 4 - sums) // PAGE
        )
        while len(batches) > BATCHES // 4 and not cap.admit(batches.pop().ids):
            pass
        capped: list[tuple[float, int, int]] = []  # each step's seconds, misses and cached bytes
        evicting: list[float] = []

        def train() -> None:
            cap.read_in()
            for bags in batches:
                victims, start = cap.admit(bags.ids), time.perf_counter()
                cap.evict(victims)
                evicting.append(time.perf_counter() - start)
                step(bags)
                capped.append((time.perf_counter() - start, cap.misses, cap.cached_bytes()))
                # It ends as it began, just after an eviction.
                if victims and sum(each[0] for each in capped) >= run.stopwatch.budget:
                    break

        peak = peak_bytes(lambda _: train, run.device)
        seconds, misses, cached = zip(*capped, strict=True)
        if max(cached) > cap.limit * PAGE:
            run.note("the cap did not hold, as on a file system that is in memory")
        timed, twins_step = batches[: len(capped)], stepper(in_memory)
        for bags in timed:
            twins_step(bags)
        used = torch.cat([bags.ids for bags in timed]).unique()
        if not table[used].equal(in_memory.weights["t"][used]):
            raise WrongResult("The table in the file differs from the one in memory")

        for bags in timed:  # their pages are now all in memory, and changed
            step(bags)
        turns = [[bags] for bags in timed]
        steps = {"memory": in_turn(twins_step, turns), "cached": in_turn(step, turns)}
        warm = run.stopwatch.medians(steps)
        figures = {
            "memory ms": warm["memory"] * 1e3,
            "cached / memory": warm["cached"] / warm["memory"],
            "capped ms": statistics.mean(seconds) * 1e3,
            "writing and evicting ms": statistics.mean(evicting) * 1e3,
            "capped / memory": statistics.mean(seconds) / warm["memory"],
            "steps": len(timed),
            "pages read a step": sum(misses) // len(timed),
            "table MiB": table.nbytes >> 20,
            "peak cached MiB": (max(cached) + sums) >> 20,
        }
    added = {} if peak is None else {"peak resident growth MiB": peak >> 20}
    yield Row("A step of row-wise Adagrad", workload.name, figures | added)
