"""Times `EmbeddingSequences` beside an `nn.Embedding` for each table and FBGEMM's unpooled module.

That is its fused module with `PoolingMode.NONE`. In a step, torch's tables have `sparse=True`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dense_emb

from ..contenders import Unsupported, import_or_leave_out
from ..harness import Contest, Run
from ..inputs import Batch, join_inputs
from ..loss import training
from ..memory import release_caches
from ..reference import relative_error, require_close
from ..timing import Step, in_turn
from ..workloads import Workload
from .step import EPS, LR, RULES, Rule


class Model:
    """Gives one output for all features, unless a subclass says otherwise."""

    name: str
    module: Any
    tables: list[Tensor]
    optimizer: torch.optim.Optimizer | None = None

    def inputs(self, batch: Batch) -> Any:
        return join_inputs(batch)[:2]

    def forward(self, inputs: Any) -> list[Tensor]:
        return [self.module(*inputs)]

    def gradients(self, by_feature: list[Tensor]) -> list[Tensor]:
        return [torch.cat(by_feature)]

    def finish(self, _: object) -> None:
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def checked_forward(self, batches: list[Batch]) -> Step:
        for table in self.tables:
            table.uniform_(-1, 1)
        right = [table[bags.ids] for table, bags in zip(self.tables, batches[0], strict=True)]
        is_copy = torch.cat(self.forward(self.inputs(batches[0]))).equal(torch.cat(right))
        require_close(f"{self.name}'s output", 0 if is_copy else math.inf)
        return in_turn(self.forward, [[self.inputs(batch)] for batch in batches])

    def checked_step(self, rule: Rule, batches: list[Batch], gradients: list[Any]) -> Step:
        """Against float64. The rows start as zeros, so that no rounding hides their change."""
        samples = zip(map(self.inputs, batches), map(self.gradients, gradients), strict=True)
        step = training(self.forward, list(samples), self.finish)
        for table in self.tables:
            table.detach().zero_()
        step(0)()
        for table, bags, terms in zip(self.tables, batches[0], gradients[0], strict=True):
            rows, places = bags.ids.unique(return_inverse=True)
            sums = terms.new_zeros(len(rows), terms.size(1), dtype=torch.float64)
            right = -LR * rule.first_change(sums.index_add_(0, places, terms.double()))
            error = relative_error(table.detach()[rows], right, table.dtype)
            require_close(f"{self.name}'s update", error)
        return step


class Ours(Model):
    name = "dense_emb"

    def __init__(self, workload: Workload, device: torch.device, rule: Rule) -> None:
        tables = {
            f"t{n}": dense_emb.Table(f.rows, f.width) for n, f in enumerate(workload.features)
        }
        self.module = dense_emb.EmbeddingSequences(tables, device=device)
        self.tables = list(self.module.parameters())
        self.optimizer = rule.ours(list(self.module.parameters()))


class Torch(Model):
    name = "torch"

    def __init__(self, workload: Workload, device: torch.device, rule: Rule) -> None:
        self.module = nn.ModuleList(
            nn.Embedding(f.rows, f.width, sparse=True, device=device) for f in workload.features
        )
        self.tables = list(self.module.parameters())
        if rule.torchs is None:
            raise Unsupported(f"it has no {rule.title}")
        self.optimizer = rule.torchs(list(self.module.parameters()))

    def inputs(self, batch: Batch) -> Any:
        return [bags.ids for bags in batch]

    def forward(self, inputs: Any) -> list[Tensor]:
        return [table(ids) for table, ids in zip(self.module, inputs, strict=True)]

    def gradients(self, by_feature: list[Tensor]) -> list[Tensor]:
        return by_feature


class Fbgemm(Model):
    name = "fbgemm"

    def __init__(self, workload: Workload, device: torch.device, rule: Rule) -> None:
        fbgemm = import_or_leave_out("fbgemm_gpu.split_table_batched_embeddings_ops_training")
        if rule.fbgemms is None:
            raise Unsupported(f"it has no {rule.title}")
        place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
        if device.type == "cpu":
            place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(feature.rows, feature.width, *place) for feature in workload.features],
            optimizer=fbgemm.OptimType[rule.fbgemms],
            pooling_mode=fbgemm.PoolingMode.NONE,
            device=device,
            learning_rate=LR,
            eps=EPS,
        )
        self.tables = self.module.split_embedding_weights()


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    # torch's optimizers warn of the sparse tensors that they make themselves.
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    torch.manual_seed(0)
    batches, width = run.batches(), workload.features[0].width
    gradients = [
        [torch.randn(len(bags.ids), width, device=run.device) for bags in batch]
        for batch in batches
    ]

    def contest(title: str, rule: Rule, make: Callable[[Model], Step]) -> Contest:
        release_caches(run.device)
        ours, peers = make(Ours(workload, run.device, rule)), {}
        for kind in Torch, Fbgemm:
            if kind.name in run.options.peers:
                with run.admitting(kind.name):
                    peers[kind.name] = make(kind(workload, run.device, rule))
        return Contest(title, ours, peers, trains=title != "Forward")

    def step_contest(rule: Rule) -> Contest:
        return contest(rule.title, rule, lambda model: model.checked_step(rule, batches, gradients))

    yield contest("Forward", RULES["sgd"], lambda model: model.checked_forward(batches))
    for name in run.options.optimizers:
        yield step_contest(RULES[name])
