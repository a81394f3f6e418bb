"""Times `dense_emb.Embedding` beside `nn.Embedding`: the forward, the backward and a whole step.

python -m benchmarks.sequences
python -m benchmarks.sequences --device cuda

The backward makes dense gradients. The step is SparseAdam's, with `sparse=True` for torch.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import dense_emb

from .inputs import Batch, make_batches, make_weights, split_tables
from .loss import backward, fresh
from .measure import batch_count
from .options import positive
from .reference import TOLERANCE
from .report import describe_machine
from .timing import Step, Stopwatch
from .workloads import MLPERF_ROWS, Feature, Workload

# A bag's length is a sequence's here, and nothing is pooled.
WORKLOADS = [
    Workload("history", [Feature(1_000_000, 64, 50, 256)]),
    Workload("long history", [Feature(200_000, 128, 512, 128)]),
    Workload("language model", [Feature(50_257, 768, 1_024, 8)]),
    Workload("characters", [Feature(256, 32, 512, 64)]),
    Workload("one id", [Feature(min(rows, 1_000_000), 16, 1, 4_096) for rows in MLPERF_ROWS]),
]
PHASES = ["Forward", "With backward", "SparseAdam step"]


class Model:
    """One module for each table, with tables of its own."""

    def __init__(self, kind: type[nn.Embedding], workload: Workload, batches: list[Batch]) -> None:
        device = batches[0][0].ids.device
        self.modules = [kind(f.rows, f.width, device=device) for f in workload.features]
        tables = split_tables(workload, make_weights(workload, device))
        for module, table in zip(self.modules, tables, strict=True):
            module.load_state_dict({"weight": table})
        self.weights = [module.weight for module in self.modules]
        self.ids = [[bags.ids.view(len(bags.offsets) - 1, -1) for bags in b] for b in batches]
        generator = torch.Generator(device).manual_seed(2)
        self.gradients = [out.detach().normal_(generator=generator) for out in self.forward(0)]

    def forward(self, turn: int) -> list[Tensor]:
        ids = self.ids[turn % len(self.ids)]
        return [module(each) for module, each in zip(self.modules, ids, strict=True)]

    def training(self, update: Callable[[], object] = lambda: None) -> Step:
        def step(turn: int) -> None:
            backward(self.forward(turn), fresh(self.gradients))
            update()
            for weight in self.weights:
                weight.grad = None

        return step

    def check(self) -> None:
        """Against float64."""
        outputs = self.forward(0)
        gradients = torch.autograd.grad(outputs, self.weights, self.gradients)
        for number, ids in enumerate(self.ids[0]):
            weight, terms = self.weights[number], self.gradients[number].flatten(0, 1).double()
            right = terms.new_zeros(weight.shape).index_add_(0, ids.flatten(), terms)
            error = (gradients[number] - right).abs().max() / right.abs().max()
            if not (outputs[number].equal(weight[ids]) and error < TOLERANCE):
                raise SystemExit(f"Wrong result from {type(self.modules[number])}")


def measure(workload: Workload, stopwatch: Stopwatch) -> list[dict[str, float]]:
    """For each phase, both contenders' seconds."""
    batches = make_batches(workload, stopwatch.device, batch_count(workload, stopwatch.device))
    ours, torchs = (Model(kind, workload, batches) for kind in (dense_emb.Embedding, nn.Embedding))
    for model in ours, torchs:
        model.check()
    with torch.no_grad():
        forward = stopwatch.medians({"ours": ours.forward, "torch": torchs.forward})
    dense = stopwatch.medians({"ours": ours.training(), "torch": torchs.training()})
    for module in torchs.modules:
        module.sparse = True
    step = stopwatch.medians(
        {
            "ours": ours.training(dense_emb.optim.SparseAdam(ours.weights).step),
            "torch": torchs.training(torch.optim.SparseAdam(torchs.weights).step),
        }
    )
    dense_emb.check_errors()
    return [forward, dense, step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=positive, default=1.0, help="for each figure")
    parser.add_argument("--scale", type=positive, default=1.0, help="of the rows and the batch")
    options = parser.parse_args()
    stopwatch = Stopwatch(options.device, options.seconds, rounds=4)

    print(describe_machine(options.device), end="\n\n")
    print("| Workload | " + " | ".join(f"{phase}: ms | speed-up" for phase in PHASES) + " |")
    print("|---|" + "--:|--:|" * len(PHASES))
    speedups = []
    for workload in WORKLOADS:
        times = measure(workload.scaled(options.scale), stopwatch)
        speedups.append([each["torch"] / each["ours"] for each in times])
        cells = [f"{t['ours'] * 1e3:.2f} | {t['torch'] / t['ours']:.2f}" for t in times]
        print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print("| Geometric mean | " + " | ".join(f"| {mean:.2f}" for mean in means) + " |")


if __name__ == "__main__":
    main()
