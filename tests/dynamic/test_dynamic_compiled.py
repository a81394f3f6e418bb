"""Dynamic tables in compiled, exported and quantized models."""

import copy
import io

import pytest
import torch
from dynamic import assert_same_bits, batch_of, dynamic_bags, rows_by_id
from torch._dynamo.testing import CompileCounterWithBackend

import dense_emb
from dense_emb import Table, optim
from dense_emb._lazy.gradient import is_lazy

pytestmark = pytest.mark.usefixtures("small_heap")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(dynamic_sources=""):
        yield


class Ranker(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        tables = {
            name: Table(2, 4, "mean", dynamic=True, **options) for name in ("user", "item id")
        }
        self.bags = dense_emb.EmbeddingBags(tables | {"day": Table(7, 2)})
        self.head = torch.nn.Linear(10, 1)

    def forward(self, indices, offsets):
        return self.head(self.bags(indices, offsets))

    def batch(self, users, items):
        return self.bags.pack({"user": users, "item id": items, "day": [3] * len(users)})


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
def test_a_compiled_model_survives_any_number_of_doublings(compiler):
    counter, model = CompileCounterWithBackend(compiler), Ranker()
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizers = [optim.RowwiseAdagrad(m.parameters(), lr=0.1) for m in (model, eager)]
    for step in range(20):
        sizes = 2 << step // 2, 2 << (step + 1) // 2  # the tables take turns
        for own, run, optimizer in zip((model, eager), (compiled, eager), optimizers, strict=True):
            own.bags.admit(own.batch(*[[list(range(size))] for size in sizes]), optimizer)
            run(
                *own.batch([0, sizes[0] - 1, -1], [1, sizes[1] - 1, 0])[:2]
            ).square().sum().backward()
            assert is_lazy(own.bags.user_weight.grad)
            optimizer.step()
            optimizer.zero_grad()
    assert len(model.bags.user_weight) == 1024 and counter.frame_count == 1
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    # The compiler's setting leaves an export its fixed sizes.
    for strict in False, True:
        arguments = model.batch([5, 6], [7, -1])[:2]
        exported = torch.export.export(model, arguments, strict=strict).module()
        assert_same_bits(exported(*arguments), model(*arguments))


def test_a_compiled_model_keeps_the_rules_of_admit():
    bags = dynamic_bags(2, max_embeddings=2)
    optimizer = optim.SGD(bags.parameters(), lr=0.1)  # for a lazy gradient
    compiled = torch.compile(bags, backend="aot_eager", fullgraph=True)
    loss = compiled(*batch_of(bags, [1])).sum()
    with pytest.raises(RuntimeError, match="never given to admit"):
        loss.backward()
    del loss

    @torch.compile(backend="eager")
    def admit(batch):
        bags.admit(batch)

    admit(batch_of(bags, [1]))
    admit(batch_of(bags, [2]))
    loss = compiled(*batch_of(bags, [1])).sum()
    admit(batch_of(bags, [3]))
    assert rows_by_id(bags) == {1: 0, 3: 1}
    loss.backward()
    optimizer.zero_grad()
    admit(batch_of(bags, [4, 5]))
    assert rows_by_id(bags).keys() == {4, 5}

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        losses = [compiled(*batch_of(bags, [4])).sum() for _ in range(2)]
    losses[0].backward()
    optimizer.zero_grad()
    admit(batch_of(bags, [6, 7]))
    with pytest.raises(RuntimeError, match="before its first forward"):
        losses[1].backward()


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_an_exported_model_takes_raw_ids(bits):
    model = Ranker()
    model.bags.admit(model.batch(["ann", "bob", "cy"], [2**40, -1, 0]))
    served = model if bits is None else dense_emb.quantize(model, bits)
    sizes = {0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.AUTO}
    program = torch.export.export(
        served, model.batch(["ann", "x"], [0, 1])[:2], dynamic_shapes=sizes
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    arguments = model.batch([["cy", "new", "bob"], []], [[2**40], [5]])[:2]
    assert_same_bits(loaded(*arguments), served(*arguments))
    torch.testing.assert_close(
        served(*arguments), model(*arguments), rtol=0, atol=0.3 if bits else 0
    )


def test_a_quantized_model_keeps_the_vocabulary_and_loads_at_any_size(backend):
    bags = dynamic_bags(2, 8, device=backend.device)
    bags.admit(batch_of(bags, range(0, 90, 10)))
    served, batch = dense_emb.quantize(bags), batch_of(bags, [80, 5, 0])
    torch.testing.assert_close(served(*batch), bags(*batch).detach(), rtol=0, atol=0.02)
    assert not served(*batch)[1].any() and rows_by_id(served.select(["t"])) == rows_by_id(bags)
    for device in backend.device, "meta":
        fresh = dense_emb.quantize(dynamic_bags(2, 8, device=device))
        fresh.load_state_dict(served.state_dict(), assign=device == "meta")
        assert_same_bits(fresh(*batch), served(*batch))
    bags.admit(batch_of(bags, [5]))
    assert 5 not in rows_by_id(served)


def test_a_table_of_fixed_size_keeps_its_memory():
    """As a CUDA graph needs it."""
    bags = dynamic_bags(4, max_embeddings=4, min_count=2)
    addresses = [tensor.data_ptr() for tensor in bags.state_dict().values()]
    for first in range(0, 80_000, 20_000):
        bags.admit(batch_of(bags, [first, first + 1, first + 2, *range(first, first + 20_000)]))
    assert rows_by_id(bags).keys() >= {60_000, 60_001, 60_002}
    assert [tensor.data_ptr() for tensor in bags.state_dict().values()] == addresses


def test_to_torch_and_onnx_say_why_not():
    model = Ranker()
    with pytest.raises(ValueError, match=r"bags.user_vocabulary: torch has no operator that"):
        dense_emb.to_torch(model)
    pytest.importorskip("onnxscript")
    with pytest.raises(Exception, match="dynamic tables cannot be exported to ONNX"):
        torch.onnx.export(model.eval(), model.batch([1], [2])[:2], dynamo=True, verbose=False)
