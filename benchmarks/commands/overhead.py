"""Splits a tiny step into its stages, beside what autograd alone costs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import dense_emb

from ..contenders import Call, DenseEmb
from ..harness import Contest, Run
from ..inputs import make_weights
from ..timing import in_turn
from ..workloads import Workload


class Nothing(torch.autograd.Function):
    """Only allocates an output, and a gradient for each leaf."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        return torch.empty_like(output)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.empty_like, ctx.leaves)


class AutogradAlone(DenseEmb):
    def forward(self, call: Call) -> list[Tensor]:
        return [Nothing.apply(*call.output_gradients, *self.parameters, *call.sample_weights)]


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    weights = make_weights(workload, run.device)
    ours, nothing = DenseEmb(workload, weights), AutogradAlone(workload, weights)
    calls = [ours.prepare(batch) for batch in run.batches()]
    stages = {
        "autograd alone": nothing.training(calls, nothing.zero_grad),
        "forward": in_turn(ours.forward, [[call] for call in calls]),
    }
    yield Contest("With a dense backward", ours.training(calls, ours.zero_grad), beside=stages)

    optimizer = dense_emb.optim.RowwiseAdagrad(ours.parameters, 0.01)  # makes the gradients lazy
    stages["forward and backward"] = ours.training(calls, ours.zero_grad)
    step = ours.training(calls, optimizer.step, optimizer.zero_grad)
    yield Contest("A lazy step of row-wise Adagrad", step, beside=stages)
