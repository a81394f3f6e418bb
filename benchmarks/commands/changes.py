"""Times `Changes.take` after one step's rows have changed, beside one read of the tables."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import dense_emb

from ..contenders import DenseEmb
from ..harness import Run
from ..inputs import make_weights
from ..reference import WrongResult
from ..report import Row
from ..timing import in_turn
from ..workloads import Workload

DYNAMIC_ROWS, DYNAMIC_WIDTH = 2_000_000, 16  # narrow rows, beside which the ids cost most


def measure(run: Run, workload: Workload) -> Iterator[Row]:
    bags = DenseEmb(workload, make_weights(workload, run.device)).module
    steps = [[feature.ids.unique() for feature in batch] for batch in run.batches()]
    yield _take(run, workload.name, bags, steps)
    del bags
    if workload is run.options.workloads[-1]:
        yield _dynamic(run)


def _dynamic(run: Run) -> Row:
    """The table is three quarters full, and a step changes 1% of its rows."""
    rows = max(int(DYNAMIC_ROWS * run.options.scale), 100)
    table, used = dense_emb.Table(rows, DYNAMIC_WIDTH, dynamic=True), rows * 3 // 4
    bags = dense_emb.EmbeddingBags({"user": table}, device=run.device)
    bags.admit(bags.pack({"user": torch.arange(used) << 32}).to(run.device))
    order = torch.randperm(used, generator=torch.Generator().manual_seed(0)).to(run.device)
    return _take(run, "dynamic", bags, [[step] for step in order.split(rows // 100)[:5]])


def _take(run: Run, name: str, bags: torch.nn.Module, steps: list[list[Tensor]]) -> Row:
    """Each step has the rows that it changes in each table."""
    tables = [table.detach() for table in bags.parameters()]
    changes, served = dense_emb.Changes(bags), dense_emb.quantize(bags)

    def after_a_step(turn: int) -> Callable[[], dict[str, Tensor]]:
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
    return Row("take", name, figures)
