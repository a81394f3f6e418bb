"""What `Combined` adds to a step, over stepping its members one after the other."""

from collections.abc import Iterator

import torch

from dense_emb import optim

from ..contenders import DenseEmb
from ..harness import Contest, Run
from ..inputs import make_weights
from ..timing import in_turn
from ..workloads import Workload

LAYER_PARAMETERS = 20  # they get no gradient, so that AdamW's work hides nothing


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    ours = DenseEmb(workload, make_weights(workload, run.device))
    layers = [torch.nn.Parameter(torch.zeros(1)) for _ in range(LAYER_PARAMETERS)]
    members = optim.RowwiseAdagrad(ours.parameters, 0.01), torch.optim.AdamW(layers)
    combined = optim.Combined(*members)

    def together() -> None:
        combined.step()
        combined.zero_grad()

    def apart() -> None:
        for member in members:
            member.step()
        for member in members:
            member.zero_grad()

    calls = [ours.prepare(batch) for batch in run.batches()]
    whole = {"its members": ours.training(calls, apart)}
    yield Contest("A whole step", ours.training(calls, together), beside=whole, name="Combined")
    # The difference is far below a large step's noise, so it is also timed alone.
    idle = {"its members": in_turn(apart, [[]])}
    yield Contest("With no gradients", in_turn(together, [[]]), beside=idle, name="Combined")
