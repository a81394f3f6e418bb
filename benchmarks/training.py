"""Checks and times a whole training step on one workload, with each of `dense_emb.optim`'s rules.

A step is the forward, the backward, the optimizer's step and `zero_grad`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import dense_emb
from dense_emb import optim

from .contenders import Contender, DenseEmb, Fbgemm, FusedFbgemm, TorchLoop, Unsupported
from .floor import Bandwidth, least_update_traffic
from .inputs import Batch, make_batches, make_weights
from .loss import backward, fresh
from .measure import (
    HALF_PRECISION_PEER_TOLERANCE,
    Measurement,
    WrongResult,
    batch_count,
    note_on_leaving_out,
)
from .memory import peak_bytes, release_caches
from .reference import TOLERANCE, Expected, expected_results, update_error
from .timing import Step, Stopwatch
from .workloads import Workload

CLIPPED = "clipped"  # our step with `clip_grad_norm_`
LR = 0.01
# With the usual tiny `eps`, a first step shows only the gradient's sign, which is a poor check.
EPS = 1.0

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Rule:
    ours: MakeOptimizer
    torchs: MakeOptimizer | None
    fbgemms: str | None  # its `OptimType`
    first_change: Callable[[Tensor], Tensor]  # of rows with this gradient, in units of -LR
    state_bytes: Callable[[int], int]  # of a row of this width


RULES = {
    "sgd": Rule(
        lambda tables: optim.SGD(tables, LR),
        lambda tables: torch.optim.SGD(tables, LR),
        "EXACT_SGD",
        lambda g: g,
        lambda width: 0,
    ),
    "adagrad": Rule(
        lambda tables: optim.Adagrad(tables, LR, eps=EPS),
        lambda tables: torch.optim.Adagrad(tables, LR, eps=EPS),
        "EXACT_ADAGRAD",
        lambda g: g / (g.abs() + EPS),
        lambda width: 4 * width,
    ),
    "rowwise": Rule(
        lambda tables: optim.RowwiseAdagrad(tables, LR, eps=EPS),
        None,
        "EXACT_ROWWISE_ADAGRAD",
        lambda g: g / (g.square().mean(1, keepdim=True).sqrt() + EPS),
        lambda width: 4,
    ),
    "adam": Rule(
        lambda tables: optim.SparseAdam(tables, LR, eps=EPS),
        lambda tables: torch.optim.SparseAdam(tables, LR, eps=EPS),
        None,
        lambda g: g / (g.abs() + EPS / 0.001**0.5),
        lambda width: 8 * width,
    ),
}


class Trainer:
    """A contender with its optimizer, unless its backward makes the update."""

    def __init__(
        self, contender: Contender, batches: list[Batch], optimizer: MakeOptimizer | None
    ) -> None:
        self.contender = contender
        self.calls = [contender.prepare(batch) for batch in batches]
        self.optimizer = optimizer(contender.parameters) if optimizer else None

    def step(self, turn: int, max_norm: float | None = None) -> None:
        call = self.calls[turn % len(self.calls)]
        backward(self.contender.forward(call), fresh(call.output_gradients))
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.contender.parameters, max_norm)
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        for leaf in call.sample_weights:
            leaf.grad = None


@dataclass(frozen=True)
class TrainingBench:
    peers: list[str]
    rules: list[str]
    stopwatch: Stopwatch
    bandwidth: Bandwidth
    graphs: bool
    progress: Callable[[str], None]

    def measure(self, workload: Workload) -> tuple[list[Measurement], list[str]]:
        """A measurement for each rule, and notes on peers that are absent."""
        # torch's optimizers warn of the sparse tensors that they make themselves.
        warnings.filterwarnings("ignore", "Sparse invariant checks")
        device = self.stopwatch.device
        release_caches(device)
        batches = make_batches(workload, device, batch_count(workload, device))
        ours = DenseEmb(workload, make_weights(workload, device))
        _zero_rows(ours, [bags.ids for bags in batches[0]])
        expected = expected_results(workload, ours.tables(), batches[0])
        measurements, notes = [], list[str]()
        for name in self.rules:
            rule = RULES[name]
            trainer = Trainer(ours, batches, rule.ours)
            _check_first_step(trainer, rule, expected)
            steps = self._peer_steps(workload, rule, batches, expected, notes)
            measurements.append(self._time(name, trainer, steps, batches))
            self.progress(f"  {measurements[-1]}")
            del trainer, steps  # before the next rule's state is made
            release_caches(device)
        return measurements, list(dict.fromkeys(notes))

    def _peer_steps(
        self,
        workload: Workload,
        rule: Rule,
        batches: list[Batch],
        expected: list[Expected],
        notes: list[str],
    ) -> dict[str, Step]:
        """Leaves out a peer that lacks the rule, fails or is wrong."""
        device, steps = self.stopwatch.device, dict[str, Step]()
        for name in self.peers:
            try:
                if name == TorchLoop.name and rule.torchs:
                    if workload.mode == "max":
                        raise Unsupported("it has no sparse gradient with MAX")
                    loop = TorchLoop(replace(workload, sparse=True), _zeros(workload, device))
                    trainer = Trainer(loop, batches, rule.torchs)
                elif name == Fbgemm.name and rule.fbgemms:
                    fused = FusedFbgemm(workload, device, rule.fbgemms, lr=LR, eps=EPS)
                    trainer = Trainer(fused, batches, None)
                else:
                    continue
                _check_first_step(trainer, rule, expected)
                steps[name] = trainer.step
            except (Unsupported, WrongResult, RuntimeError, AssertionError) as failure:
                notes.append(note_on_leaving_out(name, failure))
        return steps

    def _time(
        self, rule: str, ours: Trainer, peers: dict[str, Step], batches: list[Batch]
    ) -> Measurement:
        name, workload = DenseEmb.name, ours.contender.workload
        steps: dict[str, Step] = {name: ours.step, **peers}
        if not workload.sparse:  # torch cannot clip a sparse gradient
            steps[CLIPPED] = lambda turn: ours.step(turn, max_norm=1)
        seconds = self.stopwatch.medians(steps)
        speedup = {name: min(seconds[peer] for peer in peers) / seconds[name]} if peers else {}
        peaks = {who: peak_bytes(step, self.stopwatch.device) for who, step in steps.items()}
        graph_seconds = {}
        if self.graphs and not workload.sparse:  # a sparse gradient waits for the device
            graph_seconds[name] = self.stopwatch.graph_replay(ours.step, len(batches))
        dense_emb.check_errors()
        traffic = least_update_traffic(workload, batches[0], RULES[rule].state_bytes)
        floor = traffic.total, self.bandwidth.seconds(traffic)
        return Measurement(
            workload.name, rule, seconds, {name: seconds}, speedup, graph_seconds, peaks, *floor
        )


def _zeros(workload: Workload, device: torch.device) -> Tensor:
    size = sum(feature.rows * feature.width for feature in workload.features)
    return torch.zeros(size, dtype=workload.dtype, device=device)


@torch.no_grad()
def _zero_rows(contender: Contender, rows: list[Tensor]) -> None:
    for table, used in zip(contender.tables(), rows, strict=True):
        table.index_fill_(0, used, 0)


def _check_first_step(trainer: Trainer, rule: Rule, expected: list[Expected]) -> None:
    """The rows start as zeros, so that no rounding of theirs hides the change."""
    contender = trainer.contender
    _zero_rows(contender, [right.rows for right in expected])
    trainer.step(0)
    error = update_error(contender, expected, lambda gradient: -LR * rule.first_change(gradient))
    lenient = not contender.rivals and contender.workload.dtype.itemsize == 2
    if error > (HALF_PRECISION_PEER_TOLERANCE if lenient else TOLERANCE):
        raise WrongResult(f"its update is off by {error:.2g} of the largest value")
