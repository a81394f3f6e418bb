"""Runs a subcommand on its workloads, then prints, saves and draws the results."""

import os
import sys
import tempfile
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from . import report
from .against import other_build
from .harness import Run
from .options import parse_options
from .reference import WrongResult


def run_and_report(options: Namespace, rank: int = 0) -> None:
    run, rows = Run(options), []
    with other_build(options) if options.against else nullcontext() as other:
        try:
            for entry in run.entries():
                rows.append(entry if isinstance(entry, report.Row) else run.time(entry, other))
                del entry  # and its tables, before the next ones are made
                if rank == 0:  # so that a run that is cut short still has its figures
                    print(rows[-1], file=sys.stderr, flush=True)
        except WrongResult as error:
            sys.exit(f"Wrong result on {run.workload.name}. {error}")
    if rank == 0:
        report.publish(options, rows, run.notes)


def _run_rank(rank: int, options: Namespace, store: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(options.ranks))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=options.ranks)
    run_and_report(options, rank)
    dist.destroy_process_group()


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    if options.huge_pages and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        # torch reads the variable only once, so start again with it set.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"THP_MEM_ALLOC_ENABLE": "1"})
    if options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_run_rank, (options, Path(folder) / "store"), options.ranks)
    else:
        run_and_report(options)
