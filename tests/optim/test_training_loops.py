"""Training loops on lazy gradients give what torch's dense gradients do."""

import contextlib
import copy
import io

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training import Model, Reference, Twin, assert_close, assert_same_parameters, is_lazy

from dense_emb import optim
from dense_emb._lazy.deferred_sum import DeferredSum
from dense_emb._lazy.sparse_rows import SparseRows
from dense_emb._ops.table_gradient import TABLE_GRADIENT

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")

LAZY, DENSE = [], []


def stays_lazy(loop):
    LAZY.append(loop)
    return loop


def goes_dense(loop):
    DENSE.append(loop)
    return loop


def backward(model, seed=0):
    model(*model.batch(seed)).backward()


@stays_lazy
def plain(model, optimizer):
    backward(model)
    optimizer.step()


@stays_lazy
def accumulation(model, optimizer):
    for seed in range(3):
        backward(model, seed)
    optimizer.step()


@stays_lazy
def two_lookups(model, optimizer):
    (model(*model.batch(0)) * model(*model.batch(1))).backward()
    optimizer.step()


@stays_lazy
def one_graph_twice(model, optimizer):
    loss = model(*model.batch(0))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()


@stays_lazy
def every_zero_grad(model, optimizer):
    for owner in model, optimizer:
        for set_to_none in True, False:
            backward(model, 1)
            owner.zero_grad(set_to_none)
            optimizer.step()
            plain(model, optimizer)


@stays_lazy
def clipping(model, optimizer):
    norms = []
    for seed, (order, foreach) in enumerate([(2, None), (1, None), ("inf", None), (2, False)]):
        backward(model, seed)
        norms.append(clip_grad_norm_(model.parameters(), 0.05, order, foreach=foreach))
        norms.append(clip_grad_norm_(model.parameters(), 100.0, order, foreach=foreach))
        optimizer.step()
        optimizer.zero_grad()
    return norms


@stays_lazy
def clipping_between_backward_passes(model, optimizer):
    norms = []
    for seed in range(3):
        backward(model, seed)
        norms.append(clip_grad_norm_(model.parameters(), 0.5))
    backward(model)
    optimizer.step()
    return norms


def scaled(model, optimizer, unscale):
    scaler = torch.amp.GradScaler(model.head.weight.device.type)
    for factor in 1.0, torch.inf, torch.nan, 1.0:
        optimizer.zero_grad()
        # Only the tables' gradient is spoilt, so that nothing else can give it away.
        pooled = model.pool(*model.batch(0))
        pooled.register_hook(lambda gradient, factor=factor: gradient * factor)
        scaler.scale(model.head(pooled).square().mean()).backward()
        if unscale:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**14


@stays_lazy
def grad_scaler(model, optimizer):
    scaled(model, optimizer, unscale=False)


@stays_lazy
def grad_scaler_with_clipping(model, optimizer):
    scaled(model, optimizer, unscale=True)


@stays_lazy
def scalars(model, optimizer):
    backward(model)
    factor = torch.tensor(3.0)
    for p in model.parameters():
        p.grad *= 0.5
        p.grad.div_(factor)
        p.grad = -2 * p.grad / 3
        p.grad = factor * p.grad
        p.grad.data.mul_(torch.tensor([1.5], device=p.device))
        p.grad.detach().div_(7)
        p.grad.data = p.grad.data * 2
    gradients = [p.grad for p in model.parameters()]
    torch._foreach_div_(gradients, 0.25)
    torch._foreach_mul_(gradients, factor)
    factor.zero_()
    optimizer.step()
    return [gradient.norm() for gradient in gradients]


@stays_lazy
def added_to_itself(model, optimizer):
    backward(model)
    for p in model.parameters():
        p.grad += p.grad
    optimizer.step()


@stays_lazy
def checkpointing(model, optimizer):
    def two_lookups(one):
        return model(*model.batch(0)) * model(*model.batch(1)) * one

    for reentrant in False, True:
        one = torch.ones((), requires_grad=True)
        checkpoint(two_lookups, one, use_reentrant=reentrant).backward()
        optimizer.step()


@stays_lazy
def step_from_a_hook(model, optimizer):
    def step(parameter):
        optimizer.step()
        parameter.grad = None

    hooks = [p.register_post_accumulate_grad_hook(step) for p in model.bags.parameters()]
    model.head.requires_grad_(False)
    backward(model)
    for hook in hooks:
        hook.remove()


@stays_lazy
def a_hook_keeps_the_gradient(model, optimizer):
    kept = []
    with model.bags.a_weight.register_hook(kept.append):
        backward(model)
    kept[0].mul_(100)  # autograd has copied it
    optimizer.step()


@stays_lazy
def refilled_inputs(model, optimizer):
    indices, offsets = model.batch(0)
    model(indices, offsets).backward()
    indices.fill_(1)
    offsets.fill_(0)
    optimizer.step()


@stays_lazy
def autograd_grad(model, optimizer):
    tables = list(model.bags.parameters())[1:]
    for p, gradient in zip(
        tables, torch.autograd.grad(model(*model.batch(0)), tables), strict=True
    ):
        p.grad = gradient
    optimizer.step()


@stays_lazy
def frozen_table(model, optimizer):
    model.bags.b_weight.requires_grad_(False)
    plain(model, optimizer)


@stays_lazy
def counting_flops(model, optimizer):
    with FlopCounterMode(display=False):
        backward(model)
    optimizer.step()


@stays_lazy
def inference_mode(model, optimizer):
    backward(model)
    with torch.inference_mode():
        norms = [p.grad.detach().norm() for p in model.parameters()]
    optimizer.step()
    return norms


@goes_dense
def penalty(model, optimizer):
    (model(*model.batch(0)) + model.bags.a_weight.square().mean()).backward()
    optimizer.step()


@goes_dense
def penalty_in_another_backward(model, optimizer):
    backward(model)
    model.bags.a_weight.square().mean().backward()
    backward(model, 1)
    optimizer.step()


@goes_dense
def tied_output_layer(model, optimizer):
    logits = model.pool(*model.batch(0))[:, :5] @ model.bags.a_weight.T
    logits.logsumexp(1).mean().backward()
    optimizer.step()


@goes_dense
def sparse_term(model, optimizer):
    backward(model)
    ids = torch.tensor([1, 1, 7], device=model.head.weight.device)
    torch.nn.functional.embedding(ids, model.bags.a_weight, sparse=True).sum().backward()
    optimizer.step()


@goes_dense
def torchs_optimizer(model, optimizer):
    for foreach in False, True:
        plain(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, foreach=foreach))


@goes_dense
def clipping_by_value_and_by_another_norm(model, optimizer):
    backward(model)
    clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    backward(model, 1)
    norm = clip_grad_norm_(model.parameters(), 0.05, 3)
    optimizer.step()
    return [norm]


@goes_dense
def aliases_share_every_change(model, optimizer):
    backward(model)
    a, b, c = (p.grad for p in model.bags.parameters())
    alias, row, columns = a.detach(), b[5], c.T
    alias[2:9] = 1
    a.mul_(2)
    row.fill_(3)
    b.data.div_(2)
    c.zero_()
    backward(model, 1)
    columns[1].zero_()
    optimizer.step()
    return [alias, row, columns]


@goes_dense
def replaced_data(model, optimizer):
    backward(model)
    for p in model.parameters():
        p.grad.data = p.grad.data.clamp(-0.01, 0.01)
    optimizer.step()


@goes_dense
def change_of_dtype(model, optimizer):
    backward(model)
    model.double()
    assert model.bags.a_weight.grad.dtype == torch.float64
    plain(model, optimizer)


@goes_dense
def change_of_shape(model, optimizer):
    backward(model)
    turned = model.bags.a_weight.grad.detach().t_()
    turned[0] = 1
    optimizer.step()
    return [turned]


@goes_dense
def saving_and_copying(model, optimizer):
    backward(model)
    a, b, c = (p.grad for p in model.bags.parameters())
    file = io.BytesIO()
    torch.save(a, file)
    file.seek(0)
    copies = [torch.load(file), copy.deepcopy(b), torch.tensor(c.tolist()), c.clone()]
    assert all(type(tensor) is torch.Tensor for tensor in copies)
    clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    return copies


@goes_dense
def create_graph(model, optimizer):
    gradients = torch.autograd.grad(model(*model.batch(0)), model.bags.a_weight, create_graph=True)
    gradients[0].square().sum().backward()
    optimizer.step()


@goes_dense
def torch_func(model, optimizer):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, model.batch(0))

    for name, gradient in torch.func.grad(loss)(dict(model.named_parameters())).items():
        model.get_parameter(name).grad = gradient.detach()
    optimizer.step()


@contextlib.contextmanager
def counting_dense_gradients(monkeypatch):
    calls = []

    def counting(function):
        return lambda *arguments: calls.append(function) or function(*arguments)

    with monkeypatch.context() as patch:
        for path in "fast", "traced":
            patch.setattr(TABLE_GRADIENT, path, counting(getattr(TABLE_GRADIENT, path)))
        patch.setattr(DeferredSum, "add_to", counting(DeferredSum.add_to))
        patch.setattr(SparseRows, "make_dense", counting(SparseRows.make_dense))
        yield calls


@pytest.mark.parametrize("loop", LAZY + DENSE)
def test_matches_torch(backend, loop, monkeypatch):
    model = Model(backend.device)
    twin, before = Twin(model), model.bags.c_weight.detach().clone()
    # A large eps keeps the size of a gradient in its update, so that a wrong scale shows.
    options = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.01}
    optimizer = optim.RowwiseAdagrad(model.parameters(), **options)
    with counting_dense_gradients(monkeypatch) as dense_gradients:
        results = loop(model, optimizer)
    if loop in LAZY:
        assert not dense_gradients
        assert all(p.grad is None or is_lazy(p.grad) for p in model.bags.parameters())
    else:
        assert dense_gradients
    expected = loop(twin, Reference(optim.RowwiseAdagrad, twin.parameters(), **options))
    assert_same_parameters(model, twin)
    assert loop is tied_output_layer or not model.bags.c_weight.equal(
        before.to(model.bags.c_weight)
    )
    for ours, theirs in zip(results or [], expected or [], strict=True):
        assert_close(ours, theirs)
