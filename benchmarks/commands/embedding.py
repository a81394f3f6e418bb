"""Times `dense_emb.Embedding` beside `nn.Embedding`: the forward, the backward and a whole step.

The backward makes dense gradients. The step is SparseAdam's, with `sparse=True` for torch.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import dense_emb

from ..harness import Contest, Run
from ..inputs import Batch, make_weights, split_tables, undrawn
from ..loss import training
from ..reference import gradient_error, require_close
from ..skeleton import together
from ..timing import Step, in_turn
from ..workloads import Workload


class Model:
    """One module for each table, with tables of its own."""

    def __init__(
        self, kind: type[nn.Embedding], tables: list[Tensor], batches: list[Batch]
    ) -> None:
        device = tables[0].device
        with undrawn():
            self.modules = [kind(len(table), table.size(1), device=device) for table in tables]
        for module, table in zip(self.modules, tables, strict=True):
            module.load_state_dict({"weight": table})
        self.weights = [module.weight for module in self.modules]
        self.ids = [[bags.ids.view(len(bags.offsets) - 1, -1) for bags in b] for b in batches]
        generator = torch.Generator(device).manual_seed(2)
        outputs = self.forward(self.ids[0])
        self.gradients = [output.detach().normal_(generator=generator) for output in outputs]
        self.check()

    def forward(self, ids: list[Tensor]) -> list[Tensor]:
        return [module(each) for module, each in zip(self.modules, ids, strict=True)]

    def step(self, phase: str) -> Step:
        if phase == "forward":
            return in_turn(self.forward, [[ids] for ids in self.ids])
        if phase == "backward":
            return self.training(lambda: None)
        if isinstance(self.modules[0], dense_emb.Embedding):
            return self.training(dense_emb.optim.SparseAdam(self.weights).step)
        for module in self.modules:
            module.sparse = True
        return self.training(torch.optim.SparseAdam(self.weights).step)

    def floors(self) -> dict[str, Step]:
        """Writing the outputs; and that with our calls, which then read a single id each."""
        outputs = in_turn(lambda: [*map(torch.zeros_like, self.gradients)])
        calls = in_turn(self.forward, [[[ids[:1, :1].clone() for ids in self.ids[0]]]])
        return {"output alone": outputs, "output and calls": together(outputs, calls)}

    def training(self, update: Callable[[], object]) -> Step:
        def finish(_: object) -> None:
            update()
            for weight in self.weights:
                weight.grad = None

        return training(self.forward, [(ids, self.gradients) for ids in self.ids], finish)

    def check(self) -> None:
        """Against float64."""
        outputs = self.forward(self.ids[0])
        gradients = torch.autograd.grad(outputs, self.weights, self.gradients)
        for number, ids in enumerate(self.ids[0]):
            weight, terms = self.weights[number], self.gradients[number].flatten(0, 1).double()
            rows, row_of_id = ids.flatten().unique(return_inverse=True)
            right = terms.new_zeros(len(rows), weight.size(1)).index_add_(0, row_of_id, terms)
            error = gradient_error(gradients[number], rows, right, weight.dtype)
            is_copy = outputs[number].equal(weight[ids])
            require_close(f"{type(self.modules[number])}", error if is_copy else math.inf)


# In this order, since the step changes the kind of gradient for good.
TITLES = {"forward": "Forward", "backward": "Forward and backward", "step": "SparseAdam step"}


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    tables, batches = split_tables(workload, make_weights(workload, run.device)), run.batches()
    ours = Model(dense_emb.Embedding, tables, batches)
    torchs = Model(nn.Embedding, tables, batches) if "torch" in run.options.peers else None
    for phase, title in TITLES.items():
        if phase in run.options.phases:
            peers = {"torch": torchs.step(phase)} if torchs else {}
            beside = ours.floors() if run.options.floor and phase == "forward" else {}
            yield Contest(title, ours.step(phase), peers, beside, trains=phase != "forward")
