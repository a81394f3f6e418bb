"""Memory follows the ids and bags that there are, and does not grow from step to step."""

import gc
import random
import re
import resource
import weakref
from functools import partial
from pathlib import Path

import layouts
import pytest
import torch
from lookups import MODES, Lookup, bytes_allocated_by, random_lengths, random_lookup

import dense_emb

pytestmark = pytest.mark.backends("cpu", "sim", "gpu")


def step(lookup):
    output = lookup()
    torch.autograd.grad(output, lookup.floats, torch.ones_like(output))


def cost_of_a_step(backend, lookup, layout=layouts.packed):
    """The most bytes that a step holds at once, beyond its output and gradients."""
    placed = lookup.on(backend.device, layout)
    outputs = []
    calls = [bytes_allocated_by(lambda: outputs.append(placed()))]
    # A call frees its workspace as it returns, so each gradient is measured on its own.
    for trained in (placed.weights, placed.floats[len(placed.weights) :]):
        for tensor in placed.floats:
            tensor.requires_grad_(any(tensor is other for other in trained))
        if trained:
            output = placed()
            calls.append(bytes_allocated_by(partial(output.backward, torch.ones_like(output))))
    results = sum(tensor.nbytes for tensor in outputs + placed.floats)
    saved = sum(call["results"] + call["gradient_copy"] for call in calls) - results
    assert saved >= 0
    return saved + max(call["workspace"] for call in calls)


def allowance(lookup):
    return 48 * len(lookup.indices) + 16 * (len(lookup.offsets) - 1)


def even_lookup(rows, width, bags, length, **options):
    ids = bags * length
    return Lookup(
        torch.randint(rows, (ids,)),
        [torch.ones(rows, width)],
        torch.arange(bags + 1) * length,
        **({"per_sample_weights": torch.ones(ids), "mode": "mean"} | options),
    )


@pytest.mark.parametrize(
    ("rows", "width", "bags", "length"),
    # The first two have enough ids for the CPU to group them, which is what takes memory.
    [(3, 1, 35_000, 1), (5000, 16, 2000, 20), (3, 512, 1, 4000), (3, 4, 20_000, 0)],
    ids=["one-id-bags", "ordinary", "one-wide-long-bag", "empty-bags"],
)
def test_more_work_costs_at_most_48_bytes_an_id_and_16_a_bag(backend, rows, width, bags, length):
    small = even_lookup(rows, width, bags, length)
    large = even_lookup(rows, width, *((1, 2 * length) if bags == 1 else (2 * bags, length)))
    costs = [cost_of_a_step(backend, lookup) for lookup in (small, large)]
    assert costs[1] <= allowance(large) + (32 << 20)
    # Wide rows may spend the fixed 32 MiB on partial sums; narrow ones have no such excuse.
    if width <= 16:
        assert costs[1] - costs[0] <= allowance(large) - allowance(small)


@pytest.mark.backends("cpu-baseline")
@pytest.mark.parametrize("threads", [64, 256])
def test_the_bound_holds_on_many_threads(backend, set_threads, threads):
    # Each thread has slots for narrow rows: 256 KiB of them, or its share of 16 MiB.
    lookup = random_lookup([(8, 32)] * 300, [[2100]] * 300, sparse=True)
    set_threads(threads)
    assert cost_of_a_step(backend, lookup) <= allowance(lookup) + (32 << 20)


@pytest.mark.large
@pytest.mark.backends("cpu-baseline", "sim64", "gpu")
@pytest.mark.parametrize(
    ("rows", "width", "bags", "length"),
    [(1000, 1, 2**15, 64), (3, 2048, 16, 4096)],
    ids=["many-ids", "wide-hot-rows"],
)
def test_the_bound_holds_where_the_fixed_part_is_used_up(backend, rows, width, bags, length):
    lookup = even_lookup(rows, width, bags, length)
    assert cost_of_a_step(backend, lookup) <= allowance(lookup) + (32 << 20)


@pytest.mark.parametrize("mode", MODES)
def test_one_feature_with_10000_times_the_batch_of_the_others(backend, mode):
    sizes = [1] * 25 + [10_000] + [1] * 25
    lookup = random_lookup([(4, 4)] * 51, [[1] * size for size in sizes], batch_sizes=sizes)
    saved_positions = 4 * 4 * sum(sizes) * (mode == "max")
    # A single byte for each feature and each bag of the largest batch would be 510,000.
    assert cost_of_a_step(backend, lookup.but(mode=mode)) <= (
        allowance(lookup) + saved_positions + 100_000
    )


@pytest.mark.large
@pytest.mark.backends("cpu-baseline", "sim64", "gpu")
def test_a_bag_for_each_of_5000_features_and_256_ranks(backend):
    features = 5000 if backend.name != "sim64" else 8  # the simulator runs a block for each bag
    blocks = features * 256
    lookup = even_lookup(10, 1, blocks, 1).but(
        feature_table_map=[0] * features, batch_sizes=[[1] * 256] * features
    )
    if backend.name != "cpu-baseline":
        assert cost_of_a_step(backend, lookup) <= allowance(lookup) + 256 * blocks
        return
    # The descriptors are not workspace, so count resident pages.
    placed = lookup.on(backend.device)
    before = bytes_in_use(backend)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    step(placed)
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert 1024 * int(peak) - before <= allowance(lookup) + 256 * blocks + (32 << 20)


@pytest.mark.parametrize("layout", [layouts.packed, layouts.off_by_one, layouts.transposed])
def test_tables_are_never_copied(backend, layout):
    assert cost_of_a_step(backend, even_lookup(20_000, 16, 4, 2), layout) < 100_000


def test_max_saves_four_bytes_an_output_element(backend):
    lookup = even_lookup(5, 64, 1000, 1, mode="max", per_sample_weights=None)
    assert cost_of_a_step(backend, lookup) <= allowance(lookup) + 4 * 64_000 + 100_000


def test_a_step_keeps_no_tensor_alive(backend):
    gc.disable()  # reference counts alone must do it
    try:
        lookup = even_lookup(5, 4, 3, 2).on(backend.device)
        output = lookup()
        output.sum().backward()
        alive = [weakref.ref(t) for t in (output, *lookup.tensors)]
        del lookup, output
        assert [reference() for reference in alive] == [None] * 5
    finally:
        gc.enable()


def bytes_in_use(backend):
    gc.collect()
    if backend.name == "gpu":
        return torch.cuda.memory_allocated()
    if not Path("/proc/self/statm").exists():
        pytest.skip("needs /proc to read the resident size")
    if "asan" in Path("/proc/self/maps").read_text():
        pytest.skip("AddressSanitizer holds freed memory back")
    dense_emb.empty_cache()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.backends("cpu-baseline", "sim64", "gpu")
def test_a_thousand_steps_of_random_shapes_do_not_grow(backend):
    draw = random.Random(0)

    def steps(count):
        for _ in range(count):
            shapes = [(draw.randint(1, 4000), draw.randint(1, 24)) for _ in range(2)]
            sizes = [draw.randint(0, 12) for _ in shapes]
            lengths = [random_lengths(size, 4) for size in sizes]
            step(
                random_lookup(shapes, lengths, weighted=True, batch_sizes=sizes).on(backend.device)
            )

    steps(100)
    before = bytes_in_use(backend)
    allocated = sum(bytes_allocated_by(lambda: steps(1000)).values())
    assert bytes_in_use(backend) - before < allocated / 20


def test_running_out_of_memory_raises_what_training_loops_catch(backend):
    table = backend.tensor([[1.0]])
    indices, offsets = backend.tensor([0]), backend.tensor([0] + 2**20 * [1])
    with pytest.raises(torch.OutOfMemoryError, match=r"(CPU|CUDA) out of memory\. .*\[1048576, "):
        dense_emb.embedding_bags(indices, [table.expand(1, 2**30)], offsets)
    assert dense_emb.embedding_bags(indices, [table], offsets[:2]).item() == 1


def test_another_failure_of_the_allocator_is_not_called_out_of_memory(backend, monkeypatch):
    """A batch-size finder would retry on a dead device."""

    def fail(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    table = backend.tensor([[1.0]]).expand(1, 2**30)
    indices, offsets = backend.tensor([0]), backend.tensor([0] + 2**20 * [1])
    monkeypatch.setattr(torch, "empty", fail)  # the second try, which learns the reason
    with pytest.raises(RuntimeError, match="illegal memory access") as raised:
        dense_emb.embedding_bags(indices, [table], offsets)
    assert not isinstance(raised.value, torch.OutOfMemoryError)
    assert "out of memory" not in str(raised.value)
