"""Runs a function on several ranks, which talk over loopback only."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

NCCL_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

_context = multiprocessing.get_context("forkserver")
_preloaded = []


def preload(*modules):
    """Imports `modules` once for all ranks of all tests. Call it at the top of a test file."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload("pytest", "dense_emb", "torch._dynamo", "torch.distributed.checkpoint")


def run(size, function, *arguments, timeout=120, device_type="cpu"):
    """Calls a module-level `function(*arguments)` on `size` ranks, and returns what each returned.

    The first rank that fails ends the others, and its traceback is raised here. The ranks use gloo;
    or for "cuda", NCCL and a card each.
    """
    # A forked process cannot use CUDA if an import has started it.
    context = _context if device_type == "cpu" else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = size, folder, timeout, device_type, function, arguments
        processes = [context.Process(target=_main, args=(rank, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            _wait(processes, folder, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


def _wait(processes, folder, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = multiprocessing.connection.wait(running, max(0, deadline - time.monotonic()))
        if not ended:
            raise TimeoutError(f"ranks {list(running.values())} still ran after {timeout} s")
        for rank in map(running.pop, ended):
            processes[rank].join()
            if code := processes[rank].exitcode:
                tracebacks = [file.read_text() for file in sorted(folder.glob("*.error"))]
                raise AssertionError("\n".join([f"rank {rank} exited with {code}", *tracebacks]))


def _main(rank, size, folder, timeout, device_type, function, arguments):
    os.environ.update(LOOPBACK | NCCL_LOOPBACK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        card = torch.device("cuda", rank) if device_type == "cuda" else None
        if card is not None:
            torch.cuda.set_device(card)
        dist.init_process_group(
            "gloo" if card is None else "nccl",
            device_id=card,
            store=dist.FileStore(str(folder / "store"), size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=timeout),
        )
        torch.save(function(*arguments), folder / f"{rank}.pt")
        dist.barrier()
        if card is not None and dist.is_initialized():
            dist.destroy_process_group()  # or NCCL may hang at exit
    except BaseException:
        (folder / f"{rank}.error").write_text(f"--- rank {rank} ---\n{traceback.format_exc()}")
        os._exit(1)
