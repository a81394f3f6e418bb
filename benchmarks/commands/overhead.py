"""Splits a tiny step into its stages, beside what autograd alone costs."""

from collections.abc import Iterator

import torch

import dense_emb

from ..contenders import DenseEmb
from ..harness import Contest, Run
from ..inputs import make_weights
from ..skeleton import EmptyGradient, autograd_alone
from ..timing import in_turn
from ..workloads import Workload


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    ours = DenseEmb(workload, make_weights(workload, run.device))
    calls = [ours.prepare(batch) for batch in run.batches()]
    stages = {
        "autograd alone": autograd_alone(ours, calls[0], torch.empty_like),
        "forward": in_turn(ours.forward, [[call] for call in calls]),
    }
    yield Contest("With a dense backward", ours.training(calls, ours.zero_grad), beside=stages)

    optimizer = dense_emb.optim.RowwiseAdagrad(ours.parameters, 0.01)  # makes the gradients lazy
    stages["autograd alone"] = autograd_alone(ours, calls[0], EmptyGradient.like)
    stages["forward and backward"] = ours.training(calls, ours.zero_grad)
    step = ours.training(calls, optimizer.step, optimizer.zero_grad)
    yield Contest("A lazy step of row-wise Adagrad", step, beside=stages)
