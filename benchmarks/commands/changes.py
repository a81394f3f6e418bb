"""Times `Changes.take` after one step's rows have changed, beside one read of the tables."""

from collections.abc import Callable, Iterator

import torch

import dense_emb

from ..contenders import DenseEmb
from ..harness import Run
from ..inputs import make_weights
from ..reference import WrongResult
from ..report import Row
from ..timing import in_turn
from ..workloads import Workload


def measure(run: Run, workload: Workload) -> Iterator[Row]:
    bags = DenseEmb(workload, make_weights(workload, run.device)).module
    tables = [table.detach() for table in bags.parameters()]
    steps = [[feature.ids.unique() for feature in batch] for batch in run.batches()]
    changes, served = dense_emb.Changes(bags), dense_emb.quantize(bags)

    def after_a_step(turn: int) -> Callable[[], dict[str, torch.Tensor]]:
        for table, rows in zip(tables, steps[turn % len(steps)], strict=True):
            table[rows] = -table[rows]
        return changes.take

    version, taken = changes.version, after_a_step(0)()
    dense_emb.apply_changes(served, taken, version)
    if not all(map(torch.equal, served.parameters(), dense_emb.quantize(bags).parameters())):
        raise WrongResult("the copy differs from a fresh one")
    del served

    read = in_turn(lambda: [table.sum() for table in tables])
    seconds = run.stopwatch.medians({"take": after_a_step, "read": read})
    changed = [(len(rows), table[0].nbytes) for table, rows in zip(tables, steps[0], strict=True)]
    shipped = sum(tensor.nbytes for tensor in taken.values())
    figures = {
        "tables, MB": sum(table.nbytes for table in tables) / 1e6,
        "changed rows, %": 100 * sum(rows for rows, _ in changed) / sum(map(len, tables)),
        "take ms": seconds["take"] * 1e3,
        "read ms": seconds["read"] * 1e3,
        "take / read": seconds["take"] / seconds["read"],
        "shipped, MB": shipped / 1e6,
        "shipped / rows and ids": shipped / sum(rows * (size + 8) for rows, size in changed),
    }
    yield Row("take", workload.name, figures)
