"""The optimizers' rules in float64, and a model with its twin in torch's own operators."""

import itertools
import math

import torch
from torch import nn

import dense_emb
from dense_emb import optim

OPTIMIZERS = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.SparseAdam]


class Reference(torch.optim.Optimizer):
    """Any of `OPTIMIZERS`, row by row, for float64 parameters with dense gradients."""

    def __init__(self, kind, params, **options):
        self.name = kind.__name__
        eps = 1e-8 if self.name == "SparseAdam" else 1e-10
        defaults = {"eps": eps, "betas": (0.9, 0.999), "lr_decay": 0, "weight_decay": 0}
        defaults |= {"initial_accumulator_value": 0, "decoupled_weight_decay": False}
        super().__init__(params, defaults | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    step = state["step"] = state.get("step", 0) + 1
                    rows = zip(*map(torch.atleast_1d, (parameter, parameter.grad)), strict=True)
                    for row, (weight, gradient) in enumerate(rows):
                        if gradient.any():
                            self._update(weight, gradient, state.setdefault(row, {}), step, group)

    def _update(self, w, g, state, step, options):
        lr, decay, eps = options["lr"], options["weight_decay"], options["eps"]
        if options["decoupled_weight_decay"]:
            w *= 1 - lr * decay
        else:
            g = g + decay * w
        if self.name == "SGD":
            w -= lr * g
        elif self.name == "SparseAdam":
            b1, b2 = options["betas"]
            state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
            state["v"] = b2 * state.get("v", 0) + (1 - b2) * g * g
            correction = math.sqrt(1 - b2**step) / (1 - b1**step)
            w -= lr * correction * state["m"] / (state["v"].sqrt() + eps)
        else:
            squares = g * g if self.name == "Adagrad" else (g * g).mean()
            state["s"] = state.get("s", options["initial_accumulator_value"]) + squares
            w -= lr / (1 + (step - 1) * options["lr_decay"]) * g / (state["s"].sqrt() + eps)


MODES = {"a": "sum", "b": "mean", "c": "max"}
FEATURES = {"x": "a", "y": "b", "z": "c", "again": "a"}
ROWS, WIDTH, PADDING, BATCH = 23, 5, 3, 4


class Model(nn.Module):
    """Three tables, one read twice, and a linear head. Its output is a loss."""

    def __init__(self, device="cpu", **options):
        super().__init__()
        tables = {name: dense_emb.Table(ROWS, WIDTH, mode, PADDING) for name, mode in MODES.items()}
        self.bags = dense_emb.EmbeddingBags(tables, FEATURES, **options)
        self.head = nn.Linear(WIDTH * len(FEATURES), 2)
        self.to(device)

    def pool(self, indices, offsets):
        return self.bags(indices, offsets)

    def forward(self, indices, offsets):
        return self.head(self.pool(indices, offsets)).square().mean()

    def batch(self, seed):
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.tensor([2, 0, 3, 1] * len(FEATURES))
        indices = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        return indices.to(self.head.weight.device), offsets.to(self.head.weight.device)


class Twin(Model):
    """`model` in float64 on the CPU, with plain indexing and dense gradients."""

    def __init__(self, model):
        super().__init__()
        self.double().load_state_dict(model.state_dict())

    def pool(self, indices, offsets):
        bags = iter(indices.split(offsets.diff().tolist()))
        pooled = []
        for table in FEATURES.values():
            reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[MODES[table]]
            for ids in itertools.islice(bags, BATCH):
                rows = self.bags.weights[table][ids[ids != PADDING]]
                pooled.append(reduce(rows, 0) if len(rows) else rows.sum(0))
        return torch.stack(pooled).view(len(FEATURES), BATCH, WIDTH).transpose(0, 1).flatten(1)


def assert_close(actual, expected):
    """To the rounding of a few float32 steps on values near 1."""
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=1e-5, atol=2e-6)


def assert_same_parameters(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs)


def is_lazy(gradient):
    return type(gradient) is not torch.Tensor and repr(gradient).startswith("LazyGradient(")
