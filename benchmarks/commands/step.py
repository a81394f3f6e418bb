"""Checks and times a whole training step on one workload, with each of `dense_emb.optim`'s rules.

A step is the forward, the backward, the optimizer's step and `zero_grad`.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from dense_emb import optim

from ..bare_loop import bare_loop
from ..contenders import Contender, DenseEmb, Fbgemm, FusedFbgemm, TorchLoop, Unsupported
from ..floor import least_update_traffic
from ..harness import Contest, Run
from ..inputs import Batch, make_weights, without_ids
from ..memory import release_caches
from ..reference import Expected, expected_results, require_close, update_error
from ..skeleton import EmptyGradient, autograd_alone, together
from ..timing import Step
from ..workloads import Workload

LR = 0.01
# With the usual tiny `eps`, a first step shows only the gradient's sign, which is a poor check.
EPS = 1.0

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Rule:
    title: str
    ours: MakeOptimizer
    torchs: MakeOptimizer | None
    fbgemms: str | None  # its `OptimType`
    first_change: Callable[[Tensor], Tensor]  # of rows with this gradient, in units of -LR
    state_bytes: Callable[[int], int]  # of a row of this width


RULES = {
    "sgd": Rule(
        "SGD",
        lambda tables: optim.SGD(tables, LR),
        lambda tables: torch.optim.SGD(tables, LR),
        "EXACT_SGD",
        lambda g: g,
        lambda width: 0,
    ),
    "adagrad": Rule(
        "Adagrad",
        lambda tables: optim.Adagrad(tables, LR, eps=EPS),
        lambda tables: torch.optim.Adagrad(tables, LR, eps=EPS),
        "EXACT_ADAGRAD",
        lambda g: g / (g.abs() + EPS),
        lambda width: 4 * width,
    ),
    "rowwise": Rule(
        "Row-wise Adagrad",
        lambda tables: optim.RowwiseAdagrad(tables, LR, eps=EPS),
        None,
        "EXACT_ROWWISE_ADAGRAD",
        lambda g: g / (g.square().mean(1, keepdim=True).sqrt() + EPS),
        lambda width: 4,
    ),
    "adam": Rule(
        "SparseAdam",
        lambda tables: optim.SparseAdam(tables, LR, eps=EPS),
        lambda tables: torch.optim.SparseAdam(tables, LR, eps=EPS),
        None,
        lambda g: g / (g.abs() + EPS / 0.001**0.5),
        lambda width: 8 * width,
    ),
}


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    # torch's optimizers warn of the sparse tensors that they make themselves.
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    weights, batches = make_weights(workload, run.device), run.batches()
    ours = DenseEmb(workload, weights)
    _zero_rows(ours, [bags.ids for bags in batches[0]])
    expected = expected_results(workload, ours.tables(), batches[0])
    # torch's tables serve every rule. Ours are a copy only on the CPU.
    torchs_weights = weights if weights.is_cpu else weights.clone()
    for name in run.options.optimizers:
        yield _contest(run, RULES[name], ours, torchs_weights, batches, expected)
        release_caches(run.device)


def _contest(
    run: Run,
    rule: Rule,
    ours: Contender,
    torchs_weights: Tensor,
    batches: list[Batch],
    expected: list[Expected],
) -> Contest:
    def checked(contender: Contender, *after_backward: Callable[[], object]) -> Step:
        """The rows start as zeros, so that no rounding of theirs hides the change."""
        step = contender.training([*map(contender.prepare, batches)], *after_backward)
        _zero_rows(contender, [right.rows for right in expected])
        step(0)()
        error = update_error(contender, expected, lambda g: -LR * rule.first_change(g))
        require_close(f"{contender.name}'s update", error, contender)
        return step

    workload, peers, beside = run.workload, {}, {}
    optimizer = rule.ours(ours.parameters)
    step = checked(ours, optimizer.step, optimizer.zero_grad)
    if rule.torchs and TorchLoop.name in run.options.peers:
        with run.admitting(TorchLoop.name):
            if workload.mode == "max":
                raise Unsupported("it has no sparse gradient with MAX")
            loop = TorchLoop(replace(workload, sparse=True), torchs_weights)
            torchs = rule.torchs(loop.parameters)
            peers[loop.name] = checked(loop, torchs.step, torchs.zero_grad)
    if rule.fbgemms and Fbgemm.name in run.options.peers:
        with run.admitting(Fbgemm.name):
            peers[Fbgemm.name] = checked(FusedFbgemm(workload, run.device, rule.fbgemms, LR, EPS))
    if not workload.sparse:  # torch cannot clip a sparse gradient
        clip = partial(nn.utils.clip_grad_norm_, ours.parameters, 1)
        calls = [*map(ours.prepare, batches)]
        beside["clipped"] = ours.training(calls, clip, optimizer.step, optimizer.zero_grad)
    if run.options.floor:
        beside |= _floors(ours, optimizer, batches)
    traffic = least_update_traffic(workload, batches[0], rule.state_bytes)
    return Contest(rule.title, step, peers, beside, traffic=traffic)


def _floors(
    ours: Contender, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> dict[str, Step]:
    states = [optimizer.state[table] for table in ours.parameters]
    updated = [[state[name] for state in states] for name in states[0] if name != "step"]
    rows = bare_loop(ours.tables(), batches, ours.tables(), *updated)
    around = autograd_alone(ours, ours.prepare(batches[0]), EmptyGradient.like)
    empty = ours.prepare([*map(without_ids, batches[0])])
    return {
        "bare loop": rows,
        "floor": together(rows, around),
        "empty bags": ours.training([empty], optimizer.step, optimizer.zero_grad),
    }


@torch.no_grad()
def _zero_rows(contender: Contender, rows: list[Tensor]) -> None:
    for table, used in zip(contender.tables(), rows, strict=True):
        table.index_fill_(0, used, 0)
