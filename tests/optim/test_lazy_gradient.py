"""A lazy gradient means what a dense one does: at any scale, whoever holds what, for any time."""

import contextlib
import gc
import threading
import warnings

import pytest
import torch
from lookups import assert_equal
from processes import run_script
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from training import Model, Reference, Twin, assert_close, assert_same_parameters, is_lazy

import dense_emb
from dense_emb import compat, optim
from dense_emb._lazy.deferred_sum import DeferredSum
from dense_emb._ops.update_tables import UpdatePlan

pytestmark = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
ON_KERNELS = pytest.mark.backends("cpu-baseline", "gpu")


def lazy_table(backend, *shape, **options):
    """Zeros, and their SGD optimizer at a rate of 1, which must be kept."""
    table = nn.Parameter(torch.zeros(shape, device=backend.device, **options))
    return table, optim.SGD([table], lr=1)


def look_up(table, ids):
    return dense_emb.embedding_bag(torch.tensor(ids, device=table.device).view(-1, 1), table)


def held_tensors(gradient):
    return {t for backward, _, _ in gradient.deferred.terms for t in backward.tensors()} - {None}


def held_bytes(*gradients):
    dense = {gradient.deferred.dense for gradient in gradients} - {None}
    tensors = dense.union(*map(held_tensors, gradients))
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


# Scales.


@pytest.mark.parametrize("exponent", [-100, 16, 63, 64, 70, 124])
def test_grad_scaler_with_clipping_at_any_scale(backend, exponent):
    model = Model(backend.device)
    twin = Twin(model)
    optimizer = optim.SGD(model.bags.parameters(), lr=0.5)
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=2.0**exponent)
    scaler.scale(model(*model.batch(0))).backward()
    scaler.unscale_(optimizer)
    norm = clip_grad_norm_(model.bags.parameters(), 1e-3)
    scaler.step(optimizer)
    twin(*twin.batch(0)).backward()
    assert_close(norm, clip_grad_norm_(twin.bags.parameters(), 1e-3))
    Reference(optim.SGD, twin.bags.parameters(), lr=0.5).step()
    assert_same_parameters(model, twin)
    assert all(is_lazy(table.grad) for table in model.bags.parameters())


@pytest.mark.parametrize("exponent", [-140, -100, 100, 127])
@pytest.mark.parametrize("order", [1, 2])
def test_a_tiny_or_huge_gradient_has_its_norm_and_its_step(backend, exponent, order):
    table, optimizer = lazy_table(backend, 5, 4)
    output = look_up(table, [0, 1, 2, 3])
    output.backward(torch.full_like(output, 2.0**exponent))
    if exponent < 127:
        assert table.grad.norm(order).item() == 16 ** (1 / order) * 2.0**exponent
    table.grad.mul_(2.0 ** (-exponent // 2)).mul_(2.0 ** (-exponent - -exponent // 2))
    assert_equal(table.grad.norm(order), 16 ** (1 / order))
    table.grad.mul_(2.0**-100).mul_(2.0**100)
    optimizer.step()
    assert_equal(table[:, 0], [-1, -1, -1, -1, 0])


# Who else holds the output gradient.


def keeping(keep):
    def backward(output):
        kept = []
        output.register_hook(lambda gradient: kept.append(keep(gradient)))
        (output * 2).sum().backward()
        return kept[0]

    return backward


def given_to_backward(output):
    gradient = torch.full_like(output, 2)
    output.backward(gradient)
    return gradient


def broadcast_to_backward(output):
    gradient = output.new_full([], 2)
    output.sum().backward(gradient)
    return gradient


def added_parameter(output):
    shift = torch.zeros_like(output, requires_grad=True)
    ((output + shift) * 2).sum().backward()
    return shift.grad


def concatenated_parameter(output):
    other = torch.zeros_like(output[:1], requires_grad=True)
    gradients = []
    joined = torch.cat([output, other])
    joined.register_hook(gradients.append)
    (joined * 2).sum().backward()
    return gradients[0]


def base_of_a_view(output):
    return keeping(lambda gradient: gradient)(output.view(-1))


def retained(output):
    output.retain_grad()
    (output * 2).sum().backward()
    return output.grad


def buffer_of_a_function(output, over_bytes=False):
    buffer = bytearray(output.nbytes) if over_bytes else torch.empty_like(output)

    def as_tensor():
        if over_bytes:
            return torch.frombuffer(buffer, dtype=output.dtype).view_as(output).to(output.device)
        return buffer.detach()

    class Refills(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.sum())
        backward = staticmethod(lambda ctx, _: as_tensor().fill_(2))

    Refills.apply(output).backward()
    return as_tensor()


HOLDERS = {
    "hook": keeping(lambda gradient: gradient),
    "hook, detached": keeping(torch.Tensor.detach),
    "hook, a view": keeping(lambda gradient: gradient[:]),
    "hook, the storage": keeping(torch.Tensor.untyped_storage),
    "hook, a capsule": lambda o: torch.from_dlpack(keeping(torch.utils.dlpack.to_dlpack)(o)),
    "bytes": lambda output: buffer_of_a_function(output, over_bytes=True),
}
HOLDERS |= {
    holder.__name__: holder
    for holder in (
        given_to_backward,
        broadcast_to_backward,
        added_parameter,
        concatenated_parameter,
        base_of_a_view,
        retained,
        buffer_of_a_function,
    )
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("width", [3, 1 << 16])
def test_nothing_done_after_the_backward_changes_the_step(backend, holder, width):
    table, optimizer = lazy_table(backend, 3, width)
    held = HOLDERS[holder](look_up(table, [0, 2]))
    (held.data if isinstance(held, torch.Tensor) else held).fill_(0)
    assert is_lazy(table.grad)
    optimizer.step()
    assert_equal(table.mean(1), [-2, 0, -2])


@ON_KERNELS
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lookup", [dense_emb.embedding_bag, dense_emb.embedding])
def test_a_gradient_from_the_layers_above_is_not_copied(backend, lookup, compiled):
    table, _optimizer = lazy_table(backend, 3, 5)
    addresses, layer = [], nn.Linear(5, 2, device=backend.device)
    output = lookup(backend.tensor([[0], [2]]), table)
    output.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    (torch.compile(layer, backend="aot_eager") if compiled else layer)(output).sum().backward()
    assert addresses[0] in [tensor.data_ptr() for tensor in held_tensors(table.grad)]


def test_a_broadcast_gradient_is_held_as_one_number(backend):
    table, _optimizer = lazy_table(backend, 3, 1000)
    look_up(table, [0, 2]).sum().backward()
    assert held_bytes(table.grad) == 2 * 8 + 4


def test_assigned_gradients_of_a_table_and_of_a_parameter_added_to_its_output(backend):
    table, _ = lazy_table(backend, 1, 1 << 17)
    shift = torch.zeros_like(table, requires_grad=True)
    optimizer = optim.SGD([table, shift], lr=1)
    loss = ((look_up(table, [0]) + shift) * 64).sum()
    table.grad, shift.grad = torch.autograd.grad(loss, [table, shift])
    clip_grad_norm_([table, shift], 128)
    optimizer.step()
    assert_close(table.unique(), [-0.25])


def test_a_parameter_concatenated_inside_a_reentrant_checkpoint_and_outside(backend):
    table, optimizer = lazy_table(backend, 1, 1 << 17)
    token = torch.zeros_like(table, requires_grad=True)

    def joined(factor):
        return torch.cat([look_up(table, [0]), token]) * factor

    two = torch.tensor(2.0, requires_grad=True)
    (joined(3) + checkpoint(joined, two, use_reentrant=True)).sum().backward()
    optimizer.step()
    assert_equal(table.unique(), [-5])
    assert_equal(token.grad.unique(), [5])


def test_a_saved_tensor_hook_may_refill_its_buffers(backend):
    table, optimizer = lazy_table(backend, 2, 1)
    table.detach()[1] = 1
    buffers = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: buffers.append(tensor.clone()) or buffers[-1], lambda tensor: tensor
    ):
        output = dense_emb.embedding_bag(backend.tensor([[0, 1]]), table, mode="max")
    output.sum().backward()
    for buffer in buffers:
        buffer.zero_()
    optimizer.step()
    assert_equal(table, [[0], [0]])


@ON_KERNELS
def test_a_compiled_graph_may_write_its_outputs_again(backend):
    """As a CUDA graph does, under mode="reduce-overhead"."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def with_static_outputs(graph, _):
        static = []

        def run(*arguments):
            outputs = graph(*arguments)
            static.extend([] if static else [t if t is None else t.clone() for t in outputs])
            return [
                t if t is None else t.copy_(new) for t, new in zip(static, outputs, strict=True)
            ]

        return make_boxed_func(run)

    compiler = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=with_static_outputs
    )
    torch.compiler.reset()
    model = Model(backend.device)
    twin, optimizer = Twin(model), optim.SGD(model.bags.parameters(), lr=0.5)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for seed in range(3):
        compiled(*model.batch(seed)).backward()
        twin(*twin.batch(seed)).backward()
    assert is_lazy(model.bags.a_weight.grad)
    optimizer.step()
    Reference(optim.SGD, twin.bags.parameters(), lr=0.5).step()
    assert_same_parameters(model, twin)


@pytest.mark.parametrize("options", [{}, {"scale_grad_by_freq": True}])
def test_the_compiler_keeps_float64_lookups_out_of_its_cuda_graphs(options):
    from torch._inductor.utils import get_first_incompatible_cudagraph_node as first_that_waits

    def waits(dtype):
        bag = dense_emb.EmbeddingBag(3, 2, dtype=dtype, **options)
        graph = torch.export.export(bag, (torch.tensor([[1]]),)).graph_module
        with torch._inductor.config.patch(graph_partition=False):
            return first_that_waits(graph) is not None

    assert waits(torch.float64)
    assert options or not waits(torch.float32)


# How much is held.


@ON_KERNELS
@pytest.mark.parametrize("bags", [256, 4096], ids=["small passes", "large passes"])
def test_accumulation_holds_about_twice_the_dense_gradient_or_one_pass(backend, bags):
    table, optimizer = lazy_table(backend, 1024, 64)
    ids, most = list(range(256)) * (bags // 256), 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(20):
            (look_up(table, ids) * 2).sum().backward()
            most = max(most, held_bytes(table.grad))
        optimizer.step()
    assert most <= max(2.25 * table.nbytes, bags * (64 * 4 + 8))
    assert_equal(table[255:257, 0], [-40 * bags // 256, 0])


@ON_KERNELS
@pytest.mark.parametrize("zeroes_large", [False, True])
def test_a_small_table_is_folded_only_if_it_holds_its_lookups_alone(backend, zeroes_large):
    (small, _first), (large, second) = lazy_table(backend, 4, 64), lazy_table(backend, 1 << 16, 64)
    ids = torch.zeros(2048, dtype=torch.int64, device=backend.device)
    offsets = torch.arange(2049, device=backend.device)
    for _ in range(5):
        (dense_emb.embedding_bags(ids, [small, large], offsets) * 2).sum().backward()
        if zeroes_large:
            second.zero_grad()
    assert is_lazy(small.grad) != zeroes_large
    assert zeroes_large or is_lazy(large.grad)
    assert_equal(small.grad.sum(1), [5 * 1024 * 64 * 2, 0, 0, 0])


@ON_KERNELS
def test_a_running_mean_does_not_keep_every_step(backend):
    table, optimizer = lazy_table(backend, 1 << 16, 4)
    mean = None
    for step in range(100):
        look_up(table, [step]).sum().backward()
        mean = table.grad * 1 if mean is None else 0.5 * mean + 0.5 * table.grad
        assert not is_lazy(mean) or len(mean.deferred.terms) <= 65
        assert is_lazy(table.grad)
        optimizer.zero_grad()
    assert_equal(mean[97:101, 0], [0.125, 0.25, 0.5, 0])


@ON_KERNELS
def test_tables_scaled_one_by_one_between_passes_share_one_source(backend, monkeypatch):
    model, sources = Model(backend.device), []
    optimizer = optim.SGD(model.bags.parameters())
    for seed in range(2):
        model(*model.batch(seed)).backward()
        for table in model.bags.parameters():
            table.grad.mul_(0.5)
    monkeypatch.setattr(UpdatePlan, "run", lambda *given: sources.extend(given[2]))
    optimizer.step()
    assert len(sources) == 2


def test_zero_grad_frees_everything_without_the_garbage_collector(backend):
    table, optimizer = lazy_table(backend, 3, 2)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        for _ in range(3):
            look_up(table, [1]).sum().backward()
        references = [torch.utils.weak.TensorWeakRef(t) for t in held_tensors(table.grad)]
        optimizer.zero_grad()
        assert [reference() for reference in references] == [None] * 6


# Reading it.

READS = {
    "isnan().any()": lambda g: g.isnan().any(),
    "isinf().any()": lambda g: g.isinf().any(),
    "isfinite().all()": lambda g: g.isfinite().all(),
    "not isfinite": lambda g: (~torch.isfinite(g)).sum(),
    "abs().max()": lambda g: g.abs().max(),
    "abs().min()": lambda g: g.abs().min(),
    "max()": lambda g: g.max(),
    "amin()": lambda g: g.amin(),
    "sum()": lambda g: g.sum(),
    "mean()": lambda g: (g + 1).mean(),
    "pow(2).sum()": lambda g: g.pow(2).sum(),
    "(g * g).sum()": lambda g: (g * g).sum(),
    "zeros": lambda g: (g == 0).sum(),
    "count_nonzero()": lambda g: g.count_nonzero(),
    "norm(3)": lambda g: (g + 1).norm(3),
    "double().norm()": lambda g: g.double().norm(),
    "rows in use": lambda g: (g != 0).any(-1),
    "norm(dim=-1)": lambda g: g.norm(dim=-1, keepdim=True),
    "sum(-1)": lambda g: g.sum(-1),
    "g[ids]": lambda g: g[torch.tensor([[1, -1], [2, 0]], device=g.device)],
    "to_sparse(1)": lambda g: g.to_sparse(1),
    "to_sparse()": lambda g: g.to_sparse(),
}


@pytest.mark.parametrize("bad", [1.0, torch.inf, torch.nan])
@pytest.mark.parametrize("ids", [[1, 4, 1], [0, 1, 2, 3, 4, 5], []], ids=["some", "all", "none"])
@pytest.mark.parametrize("flat", [False, True])
def test_checks_and_statistics_are_torchs_and_leave_it_lazy(backend, flat, ids, bad):
    module = compat.DenseTableBatchedEmbeddingBagsCodegen([(2, 3), (6, 2)], [1], use_cpu=True)
    module = (module if flat else dense_emb.EmbeddingBag(6, 2, include_last_offset=True)).to(
        backend.device
    )
    (table,) = module.parameters()
    _optimizer, expected = optim.SGD([table]), torch.zeros(6, 2, dtype=torch.float64)
    for seed in range(2):
        gradient = torch.arange(2.0 * len(ids)).view(-1, 2) - 3 * seed
        gradient[:1, :1] *= bad
        indices = backend.tensor(ids, dtype=torch.int64)
        output = module(indices, torch.arange(len(ids) + 1, device=backend.device))
        output.backward(gradient.to(backend.device))
        table.grad.mul_(0.5)
        expected.index_add_(0, indices.cpu(), gradient.double()).mul_(0.5)
    expected = nn.functional.pad(expected.flatten(), (6, 0)) if flat else expected
    for name, read in READS.items():
        result = read(table.grad)
        torch.testing.assert_close(result.cpu(), read(expected.float()), equal_nan=True, msg=name)
        assert is_lazy(table.grad), name


@ON_KERNELS
def test_reading_costs_what_the_batch_does(backend):
    """The table has one row of memory, and its dense gradient would take 16 TB."""
    table = torch.zeros(1, 1000, device=backend.device).expand(4 * 10**9, -1).requires_grad_()
    _optimizer = optim.SGD([table])
    (gradient,) = torch.autograd.grad(look_up(table, [5, 3 * 10**9, 5]).sum(), table)
    assert not gradient.isnan().any()
    assert gradient.isfinite().all()
    assert gradient.abs().max() == 2
    assert (gradient == 0).sum() == table.numel() - 2000
    assert_equal(gradient.to_sparse(1).indices(), [[5, 3 * 10**9]])


def test_an_elementwise_result_is_a_tensor_of_its_own(backend):
    table, optimizer = lazy_table(backend, 3, 1)
    (-look_up(table, [1])).sum().backward()
    sizes = table.grad.abs()
    table.grad.mul_(5)
    sizes[0] = 7
    assert sizes.tolist() == [[7], [1], [0]]
    with pytest.raises(IndexError, match="out of bounds"):
        table.grad[backend.tensor([3])]
    table.grad = table.grad.clamp(-2, 2)
    optimizer.step()
    assert_equal(table, [[0], [2], [0]])


def test_a_gradient_made_dense_in_inference_mode_can_still_accumulate(backend):
    table, _optimizer = lazy_table(backend, 2, 1)
    look_up(table, [1]).sum().backward()
    with torch.inference_mode():
        assert table.grad.tolist() == [[0], [1]]
    look_up(table, [1]).sum().backward()
    assert_equal(table.grad.add_(1), [[1], [3]])


def test_what_takes_the_memory_without_an_operator_does_not_crash():
    run_script(
        """
        table, other = [torch.nn.Parameter(torch.zeros(3, 2)) for _ in range(2)]
        optimizer = dense_emb.optim.SGD([table, other], lr=1)
        dense_emb.embedding(torch.tensor([1]), table).sum().backward()
        for gradient in table.grad, table.grad.data, table.grad * 2, table.grad.abs():
            try:
                torch.utils.dlpack.to_dlpack(gradient)
            except RuntimeError:
                continue
            raise AssertionError("a null pointer was handed out")
        assert repr(table.grad.data).startswith("LazyGradient")

        other.grad = torch.ones(3, 2)
        other.grad.data = table.grad.data
        table.grad.mul_(3)
        optimizer.step()
        assert other.tolist() == table.tolist() == [[0, 0], [-3, -3], [0, 0]]
        assert torch.from_dlpack(table.grad).sum() == 6
        """
    )


# The warning.


def messages_of_steps(tables, spoil):
    optimizer, messages = optim.SGD(tables), []
    for _ in range(2):
        optimizer.zero_grad()
        spoil(sum(look_up(table, [1]).sum() for table in tables))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
        messages += [str(warning.message) for warning in caught]
    return messages


@pytest.mark.backends("cpu-baseline")
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda table: table[torch.tensor([0])].sum(), "weight[ids]"),
        (lambda table: table.square().sum(), "a penalty on a table"),
        (lambda table: table.exp().sum(), "a table's use in Exp"),
    ],
)
def test_the_warning_counts_all_tables_and_names_the_cause(backend, use, cause):
    def spoil(loss):
        (loss + sum(map(use, tables))).backward()

    tables = [nn.Parameter(torch.zeros(1 << 16, 16)) for _ in range(4)]
    (message,) = messages_of_steps(tables, spoil)
    assert f"4 table(s), with 4,194,304 elements in all, was made dense by {cause}." in message
    del tables[0]
    assert not messages_of_steps(tables, spoil)


@pytest.mark.backends("cpu-baseline")
def test_the_warning_names_what_read_the_gradient(backend):
    table = nn.Parameter(torch.zeros(1 << 18, 16))
    (message,) = messages_of_steps([table], lambda loss: (loss.backward(), table.grad.clone()))
    assert "made dense by aten.clone.default on .grad" in message


def test_a_hook_that_detaches_the_gradient_gets_another_tensor(backend):
    table, _optimizer = lazy_table(backend, 3, 2)
    shapes = []
    for detach in torch.Tensor.detach, torch.detach, lambda gradient: gradient.data:
        with table.register_hook(lambda g, detach=detach: shapes.append(detach(g).t_().shape)):
            look_up(table, [1]).sum().backward()
    assert shapes == [(2, 3)] * 3
    assert_equal(table.grad, [[0, 0], [3, 3], [0, 0]])


@ON_KERNELS
@pytest.mark.parametrize(("rows", "every"), [(1 << 20, 1), ((1 << 20) + 1, 1), (4, 2)])
def test_a_small_table_under_a_steady_penalty_is_dense_for_a_while(backend, rows, every):
    table, _optimizer = lazy_table(backend, rows, 1)
    for step in range(4):
        loss = look_up(table, [1]).sum()
        (loss if (step + 1) % every else loss + table[1].sum()).backward()
        assert table.grad[backend.tensor([1])] == (1 if (step + 1) % every else 2)
        table.grad = None
    lazy = [is_lazy(*torch.autograd.grad(look_up(table, [1]).sum(), table)) for _ in range(30)]
    assert lazy == [rows != 1 << 20] * 29 + [True]


@ON_KERNELS
def test_a_pass_that_ends_while_another_thread_reads_the_gradient_is_kept(backend, monkeypatch):
    table, _optimizer = lazy_table(backend, 5, 2)
    look_up(table, [1]).sum().backward()
    loss = look_up(table, [1]).sum()
    other, summed = threading.Thread(target=loss.backward), DeferredSum.summed

    def summed_while_the_other_runs(*arguments):
        total = summed(*arguments)
        other.start()
        other.join(0.2)  # it must wait for this read
        return total

    monkeypatch.setattr(DeferredSum, "summed", summed_while_the_other_runs)
    table.grad.make_dense()
    other.join()
    assert table.grad[1].tolist() == [2, 2]


@ON_KERNELS
@pytest.mark.parametrize("change", [torch._foreach_zero_, lambda g: torch._foreach_mul_(g, 3.0)])
def test_autograd_notices_a_foreach_change_to_a_gradient_that_it_saved(backend, change):
    table, _optimizer = lazy_table(backend, 5, 2)
    look_up(table, [1]).sum().backward()
    product = (table.grad * torch.ones((), device=table.device, requires_grad=True)).sum()
    change([table.grad])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
