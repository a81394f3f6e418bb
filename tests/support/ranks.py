"""Runs a function on several ranks, which talk over loopback only."""

import atexit
import datetime
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

import dense_emb
from dense_emb._runtime import simulator

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

NCCL_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

TIMEOUT = 120

_context = multiprocessing.get_context("forkserver")
_preloaded = []
_idle = {}  # by size


def preload(*modules):
    """Imports installed `modules` once for all ranks. Call it at the top of a test file."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload("pytest", "dense_emb", "torch._dynamo", "torch.distributed.checkpoint")


def run(size, function, *arguments, device_type="cpu", fresh=False):
    """Calls a module-level `function(*arguments)` on `size` ranks, and returns what each returned.

    The first rank that fails ends the others, and its traceback is raised here. The ranks use gloo;
    or for "cuda", NCCL and a card each.

    Ranks on the CPU that succeed serve the next call too. A function that changes its process,
    beyond the seed, the simulator and the compiler, must ask for `fresh` ones.
    """
    reused = device_type == "cpu" and not fresh
    ranks = _idle.pop(size) if reused and size in _idle else _Ranks(size, device_type)
    try:
        results = ranks.call(function, arguments)
    except BaseException:
        ranks.end()
        raise
    if reused:
        _idle[size] = ranks
    else:
        ranks.end()
    return results


@atexit.register
def _end_idle_ranks():
    for ranks in _idle.values():
        ranks.end()


class _Ranks:
    def __init__(self, size, device_type):
        # A forked process cannot use CUDA if an import has started it.
        context = _context if device_type == "cpu" else multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        self.processes, self.pipes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, size, f"{self.folder.name}/store", device_type
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[rank].start()
            self.pipes.append(ours)
            theirs.close()

    def call(self, function, arguments):
        for pipe in self.pipes:
            _send(pipe, (function, arguments))
        deadline = time.monotonic() + TIMEOUT
        running = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results, failures = [None] * len(running), []
        while running and not failures:
            ready = multiprocessing.connection.wait(running, max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError(f"ranks {list(running.values())} still ran after {TIMEOUT} s")
            for rank in map(running.pop, ready):
                try:
                    results[rank], failure = _receive(self.pipes[rank])
                except (EOFError, ConnectionError):
                    self.processes[rank].join()
                    failure = f"exited with {self.processes[rank].exitcode}"
                if failure:
                    failures.append(f"--- rank {rank} ---\n{failure}")
        if failures:
            raise AssertionError("\n".join(failures))
        return results

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _send(pipe, value):
    """By value: the pipe's own pickler would move tensors into shared memory."""
    torch.save(value, file := io.BytesIO())
    pipe.send_bytes(file.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(pipe, rank, size, store, device_type):
    gc.freeze()  # or the first collection would copy every page that the fork shares
    gc.set_threshold(50_000)
    os.environ.update(LOOPBACK | NCCL_LOOPBACK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    try:
        card = torch.device("cuda", rank) if device_type == "cuda" else None
        if card is not None:
            torch.cuda.set_device(card)
        dist.init_process_group(
            "gloo" if card is None else "nccl",
            device_id=card,
            store=dist.FileStore(store, size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=TIMEOUT),
        )
        while True:
            function, arguments = _receive(pipe)
            torch.manual_seed(0)
            result = function(*arguments)
            dense_emb.check_errors()
            dist.barrier()
            if card is not None:
                dist.destroy_process_group()
            _send(pipe, (result, None))
            simulator.simulate(None)
            torch.compiler.reset()
    except BaseException:
        _send(pipe, (None, traceback.format_exc()))
        # To exit would fail the other ranks, whose tracebacks could then come first.
        pipe.poll(TIMEOUT)
    finally:
        os._exit(1)
