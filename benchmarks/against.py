"""Lets another build of dense_emb take its turns, in a process of its own.

Two builds cannot share a process. The other one makes and checks the same contests, and only ever
works while this one waits for its answer.
"""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

import dense_emb

from .harness import Contest, Run
from .timing import Burst

PAUSE_SECONDS = 0.05  # OpenMP's threads spin for a while after their work


@contextmanager
def other_build(options: Namespace) -> Iterator[Callable[[Contest], Burst]]:
    """Gives a function that moves the other build on to a contest."""
    connection, far_end = Pipe()
    path = [options.against.resolve(), Path(__file__).parents[1]]
    worker = subprocess.Popen(
        [sys.executable, "-m", __name__, str(far_end.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        pass_fds=[far_end.fileno()],
    )
    far_end.close()

    def ask(request: object) -> Any:
        try:
            connection.send(request)
            return connection.recv()
        except (EOFError, ConnectionError):
            sys.exit(f"The build in {options.against} failed, with the error above.")

    def burst(turn: int, calls: int, warms_up: bool) -> float:
        time.sleep(PAUSE_SECONDS)
        seconds = ask((turn, calls, warms_up))
        time.sleep(PAUSE_SECONDS)
        return seconds

    def enter(contest: Contest) -> Burst:
        if ask(None) != (contest.title, contest.case):
            sys.exit(f"The build in {options.against} cannot run {contest.title}.")
        return burst

    try:
        imported = ask(Namespace(**vars(options) | {"peers": [], "floor": False}))
        if imported != (options.against / "dense_emb").resolve():
            sys.exit(f"Python imports the dense_emb in {imported}, not that in {options.against}.")
        yield enter
    finally:
        worker.kill()
        worker.wait()
        connection.close()


def serve(connection: Connection) -> None:
    """A request is None for the next contest, or the arguments of a burst."""
    run = Run(connection.recv())
    connection.send(Path(dense_emb.__file__).parent.resolve())
    connection.recv()
    for contest in run.entries():
        assert isinstance(contest, Contest)
        connection.send((contest.title, contest.case))
        with torch.set_grad_enabled(contest.trains):
            while request := connection.recv():
                connection.send(run.stopwatch.burst(contest.ours, *request))
        del contest  # and its tables, before the next ones are made


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
