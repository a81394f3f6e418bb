"""Random training programs, run with lazy gradients and with torch's dense ones in float64."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from training import OPTIMIZERS, ROWS, Model, Reference, Twin, is_lazy

from dense_emb._lazy import deferred_sum

OPTIONS = {"lr": 0.05, "weight_decay": 0.01}


class Run:
    """One side. Every gradient is kept at 2^exponent times its true size, as under GradScaler."""

    def __init__(self, model, kind):
        self.model, self.kind, self.exponent, self.seen = model, kind, 0, []
        self.is_twin = isinstance(model, Twin)
        self.optimizer = self.new_optimizer()
        self.buffers = model.batch(0)
        self.means = {}

    def new_optimizer(self):
        # A large eps keeps the size of a gradient in its update, so that a wrong scale shows.
        options = OPTIONS | ({} if self.kind.__name__ == "SGD" else {"eps": 0.1})
        if self.is_twin:
            return Reference(self.kind, self.tables, **options)
        return self.kind(self.tables, **options)

    @property
    def tables(self):
        return list(self.model.bags.parameters())

    @property
    def gradients(self):
        return [table.grad for table in self.tables if table.grad is not None]

    def pooled(self, rng):
        self.buffers[0].copy_(self.model.batch(rng.randrange(100))[0])
        return self.model.pool(*self.buffers)

    def loss(self, pooled):
        return self.model.head(pooled).square().mean() * 2.0**self.exponent

    def see(self, value, power=1):
        self.seen.append(value.detach().cpu().double() / (2.0**self.exponent) ** power)

    def set_exponent(self, exponent, foreach=True):
        for factor in 2.0**-self.exponent, 2.0**exponent:  # each fits in a float32
            if foreach and self.gradients:
                torch._foreach_mul_(self.gradients, torch.tensor(factor))
            else:
                for gradient in self.gradients:
                    gradient.div_(1 / factor)
        self.exponent = exponent


ACTIONS = []


def action(weight=1):
    def register(function):
        ACTIONS.extend([function] * weight)
        return function

    return register


@action(4)
def backward(run, rng):
    run.loss(run.pooled(rng)).backward()


@action()
def two_lookups(run, rng):
    other = run.model.pool(*run.model.batch(rng.randrange(100)))
    run.loss(run.pooled(rng) + other).backward()


@action()
def checkpointed(run, rng):
    batch, one = run.model.batch(rng.randrange(100)), torch.ones((), requires_grad=True)
    reentrant = rng.random() < 0.5
    pooled = checkpoint(lambda x: run.model.pool(*batch) * x, one, use_reentrant=reentrant)
    run.loss(pooled).backward()


@action()
def refilled_output_gradient(run, rng):
    pooled = run.pooled(rng)
    leaf = pooled.detach().requires_grad_()
    run.loss(leaf).backward()
    pooled.backward(leaf.grad)
    leaf.grad.data.fill_(torch.nan)


@action()
def hook_keeps_the_output_gradient(run, rng):
    pooled, kept = run.pooled(rng), []
    keep = rng.choice([lambda g: g, torch.Tensor.detach, lambda g: g[1:], lambda g: g.data])
    pooled.register_hook(lambda gradient: kept.append(keep(gradient)))
    run.loss(pooled).backward()
    kept[0].data.fill_(torch.nan)


@action()
def parameter_shares_the_output_gradient(run, rng):
    pooled = run.pooled(rng)
    shift = torch.zeros_like(pooled, requires_grad=True)
    run.loss(pooled + shift).backward()
    shift.grad.data.fill_(torch.nan)


@action()
def hook_on_a_table(run, rng):
    limit = 0.01 * 2.0**run.exponent
    hook = rng.choice([lambda g: g * 0.5, lambda g: -g, lambda g: g.clamp(-limit, limit)])
    with rng.choice(run.tables).register_hook(hook):
        backward(run, rng)


@action()
def assigned_gradients(run, rng):
    for table, new in zip(
        run.tables, torch.autograd.grad(run.loss(run.pooled(rng)), run.tables), strict=True
    ):
        table.grad = new if table.grad is None else table.grad.sub(new, alpha=0.25)


@action()
def penalty(run, rng):
    extra = rng.choice(run.tables)[[1, 5]].square().sum() * 0.01 * 2.0**run.exponent
    (run.loss(run.pooled(rng)) + extra).backward()


@action(3)
def rescale(run, rng):
    run.set_exponent(rng.choice([-100, -70, -20, 0, 16, 70, 100]), rng.random() < 0.5)


@action()
def scale_one_through_an_alias(run, rng):
    for gradient in run.gradients[: rng.randrange(3)]:
        rng.choice([gradient, gradient.data, gradient.detach()]).mul_(rng.choice([0.5, -1.5]))


@action(2)
def clip(run, rng):
    run.set_exponent(0)
    order, foreach = rng.choice([1, 2, 2, 3, "inf"]), rng.choice([None, False])
    run.see(nn.utils.clip_grad_norm_(run.tables, rng.choice([0.1, 100]), order, foreach=foreach))


READS = [
    lambda g: g.abs().max(),
    lambda g: g.min(),
    lambda g: g.sum(),
    lambda g: g.abs().mean(1),
    lambda g: g.norm(1),
    lambda g: g.to_sparse(1).to_dense(),
    lambda g: g[torch.tensor([0, 7, -1], device=g.device)],
    lambda g: g.nan_to_num().double(),
    lambda g: g * g.isfinite().all(),
    lambda g: g.clone(),
    copy.deepcopy,
]


@action(3)
def read(run, rng):
    for gradient in run.gradients:
        run.see(rng.choice(READS)(gradient))


@action()
def running_mean(run, rng):
    for number, table in enumerate(run.tables):
        if table.grad is not None:
            new = table.grad * 2.0**-run.exponent
            mean = run.means.get(number)
            is_kept = mean is not None and mean.shape == new.shape
            run.means[number] = 0.9 * mean + 0.1 * new if is_kept else new


@action()
def write(run, rng):
    for gradient in run.gradients[: rng.randrange(2)]:
        rng.choice([gradient, gradient.data])[rng.randrange(ROWS)] = 0.1 * 2.0**run.exponent


@action()
def share_data(run, rng):
    first, second, _ = run.tables
    if first.grad is not None and second.grad is not None and first.shape == second.shape:
        first.grad.data = (second.grad * 2).data


@action(3)
def step(run, rng):
    exponent = run.exponent
    run.set_exponent(0)
    run.optimizer.step()
    run.set_exponent(exponent)
    if rng.random() < 0.8:
        run.optimizer.zero_grad(set_to_none=rng.random() < 0.7)


@action()
def save_and_load(run, rng):
    if run.is_twin:
        return
    file = io.BytesIO()
    gradients = [table.grad for table in run.tables]
    torch.save([run.model.state_dict(), run.optimizer.state_dict(), gradients], file)
    file.seek(0)
    weights, state, gradients = torch.load(file)
    run.model = Model(run.tables[0].device)
    run.optimizer = run.new_optimizer()
    run.model.bags.resize("a", len(weights["bags.a_weight"]), run.optimizer)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    for table, gradient in zip(run.tables, gradients, strict=True):
        table.grad = gradient


@action()
def grow(run, rng):
    table = run.model.bags.a_weight
    rows = len(table)
    if not run.is_twin:
        run.model.bags.resize("a", rows + 2, run.optimizer)
        table.detach()[rows:] = 0.25
        return
    grown = nn.Parameter(pad(table.detach(), (0, 0, 0, 2), value=0.25))
    grown.grad = None if table.grad is None else pad(table.grad, (0, 0, 0, 2))
    run.model.bags.a_weight = run.optimizer.param_groups[0]["params"][0] = grown
    run.optimizer.state[grown] = run.optimizer.state.pop(table, {})


def run_program(run, seed):
    """Returns how many actions left some gradient lazy."""
    rng, lazy = random.Random(seed), 0
    for chosen in [*rng.choices(ACTIONS, k=25), step]:
        chosen(run, rng)
        lazy += any(map(is_lazy, run.gradients))
    run.exponent = 0
    for tensor in *run.tables, *run.means.values():
        run.see(tensor)
    return lazy


@pytest.mark.backends("cpu-avx2", "cpu-baseline", "sim32", "portable", "gpu")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_random_program_gives_torchs_results(backend, kind, monkeypatch):
    lazy, programs = 0, 12 if backend.name.startswith(("cpu", "gpu")) else 3
    for number in range(programs):
        seed = f"{backend.name} {kind.__name__} {number}"
        if number == programs // 2:  # a few passes are then folded
            monkeypatch.setattr(deferred_sum, "_SPARE_BYTES", 6000)
        model = Model(backend.device)
        ours, torchs = Run(model, kind), Run(Twin(model), kind)
        lazy += run_program(ours, seed)
        run_program(torchs, seed)
        torch.testing.assert_close(
            ours.seen, torchs.seen, rtol=1e-4, atol=1e-5, msg=lambda m, seed=seed: f"{seed}: {m}"
        )
    assert lazy > 5 * programs
