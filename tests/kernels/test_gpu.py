"""What only a real GPU can show: graphs, streams, waits and devices."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import layouts
import pytest
import torch
from lookups import (
    MODES,
    Lookup,
    assert_equal,
    assert_matches_reference,
    assert_same_bits,
    differentiate,
    from_bags,
    random_like,
    random_lookup,
)
from processes import run_script

import dense_emb
from dense_emb import _C

HIP_7_0 = (torch.version.hip or "").startswith("7.0.")

pytestmark = pytest.mark.gpu
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
GRAPHS = pytest.mark.skipif(HIP_7_0, reason="capture is refused under ROCm 7.0")
SPIN_CYCLES = 500_000_000  # a few tenths of a second


def step(lookup, gradient):
    return differentiate(lookup, lookup(), gradient)


def small_lookup(**options):
    return random_lookup([(50, 16), (9, 5)], [[3, 0, 8], [1, 40, 2]], **options)


def gradient_for(lookup):
    with torch.no_grad():
        return random_like(lookup())


def capture(action):
    """A graph of `action`, and what `action` returned, which each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, action()


def warm_up(action):
    """torch asks for this, on a side stream, before a backward is captured."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
    torch.cuda.synchronize()


@contextlib.contextmanager
def host_never_waits():
    """torch's check sees only torch's own waits, so the device must also still be busy after."""
    busy = torch.cuda.Event()
    torch.cuda._sleep(4 * SPIN_CYCLES)
    busy.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query(), "the host has waited for the device"


@GRAPHS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch_sizes", [None, [[3, 7], [0, 10]]], ids=["fixed", "variable"])
@pytest.mark.parametrize("capacity", [100, 10_000])
def test_a_graph_replays_a_step_with_new_values(mode, batch_sizes, capacity):
    def draw():
        cuts = torch.randint(capacity + 1, (20,)).sort().values
        return Lookup(
            torch.randint(30, (capacity,)),
            [torch.randn(30, 16), torch.randn(500, 5)],
            torch.cat([torch.tensor([0]), cuts]),
            mode=mode,
            per_sample_weights=None if mode == "max" else torch.randn(capacity),
            batch_sizes=batch_sizes,
            spare_indices=True,
        ).on("cuda")

    static = draw()
    gradient = gradient_for(static)
    warm_up(lambda: step(static, gradient))
    graph, replayed = capture(lambda: step(static, gradient))
    for _ in range(3):
        fresh = draw()
        with torch.no_grad():
            for target, source in zip(static.tensors, fresh.tensors, strict=True):
                target.copy_(source)
        gradient.normal_()
        eager = step(fresh, gradient)  # also reuses any host memory that the capture relied on
        graph.replay()
        assert_same_bits(replayed, eager)
        assert_matches_reference(replayed, fresh, gradient)
    dense_emb.check_errors()


@GRAPHS
def test_a_graph_of_a_thousand_features_outlives_its_descriptors():
    static = random_lookup([(5, 4)] * 1000, [[2, 1]] * 1000, weighted=True).on("cuda")
    gradient = gradient_for(static)
    warm_up(lambda: step(static, gradient))
    graph, replayed = capture(lambda: step(static, gradient))
    other = random_lookup([(7, 4)] * 1000, [[1, 3]] * 1000).on("cuda")
    step(other, gradient)
    graph.replay()
    assert_matches_reference(replayed, static, gradient)


def test_the_first_call_of_a_process_can_be_captured():
    run_script(
        """
        ids, offsets = torch.tensor([1, 2], device="cuda"), torch.tensor([0, 2], device="cuda")
        table = torch.ones(3, 4, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = dense_emb.embedding_bags(ids, [table], offsets)
        graph.replay()
        assert output.tolist() == [[2] * 4]
        """
    )


@pytest.mark.skipif(not HIP_7_0, reason="concerns ROCm 7.0")
def test_rocm_7_0_refuses_to_capture_a_memset():
    lookup = random_lookup([(5, 4)], [[10_000]]).on("cuda")
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"ROCm 7\.0"):
        capture(lookup)


def test_each_bad_replay_is_reported_by_check_errors():
    lookup = from_bags([[1, 2]], [torch.ones(3, 4)]).on("cuda")
    with torch.no_grad():
        graph, output = capture(lookup)
    for bad_id in (3, 4):
        lookup.indices[0] = bad_id
        graph.replay()
        with pytest.raises(IndexError, match=f"id {bad_id} "):
            dense_emb.check_errors()
        assert_equal(output, [[1] * 4])
    lookup.indices[0] = 0
    graph.replay()
    dense_emb.check_errors()
    assert_equal(output, [[2] * 4])


def test_a_recorded_fault_is_not_raised_during_capture():
    good, bad = (from_bags([[id_]], [torch.ones(3, 4)]).on("cuda") for id_ in (1, 3))
    with torch.no_grad():
        bad()
        torch.cuda.synchronize()
        graph, output = capture(good)
    with pytest.raises(IndexError, match="earlier call"):
        dense_emb.check_errors()
    graph.replay()
    assert_equal(output, [[1] * 4])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", [layouts.packed, layouts.stride_two, layouts.broadcast_element])
def test_variable_batch_steps_never_make_the_host_wait(mode, layout):
    lookups = [
        small_lookup(mode=mode, weighted=mode != "max", batch_sizes=sizes).on("cuda")
        for sizes in ([[1, 2], [3, 0]], [[2, 1], [1, 2]])
    ]
    gradients = [layout(gradient_for(lookup)) for lookup in lookups]

    def steps():
        return list(map(step, lookups, gradients))

    steps()  # the driver may wait as it loads a kernel, and torch as it grows its pool
    with host_never_waits():
        results = steps()
    for arguments in zip(results, lookups, gradients, strict=True):
        assert_matches_reference(*arguments)


def test_queued_steps_of_a_thousand_features_keep_their_own_descriptors():
    lookups = [
        random_lookup([(rows, 4)] * 1000, [[2, 1]] * 1000).on("cuda") for rows in range(3, 9)
    ]
    gradient = gradient_for(lookups[0])

    def steps():
        return [step(lookup, gradient) for lookup in lookups]

    _C.poison_fresh_memory(False)  # a launch for each gradient would fill the stream's queue
    torch.cuda._sleep(SPIN_CYCLES)  # so that the warm-up needs as many staging buffers
    steps()
    with host_never_waits():
        results = steps()
    for result, lookup in zip(results[::5], lookups[::5], strict=True):
        assert_matches_reference(result, lookup, gradient)


def test_scaling_a_lazy_gradient_by_a_cpu_tensor_does_not_make_the_host_wait():
    table = torch.zeros(3, 4, device="cuda", requires_grad=True)
    optimizer, ids = dense_emb.optim.SGD([table], lr=1), torch.tensor([1], device="cuda")

    def train():
        dense_emb.embedding(ids, table).sum().backward()
        table.grad.div_(torch.tensor(4))
        optimizer.step()
        optimizer.zero_grad()

    train()
    with host_never_waits():
        train()
    assert table[:, 0].tolist() == [0, -0.5, 0]


def test_check_errors_waits_for_a_fault_still_to_come_on_a_side_stream():
    bad = from_bags([[3]], [torch.ones(3, 4)]).on("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SPIN_CYCLES)
        bad()
    with pytest.raises(IndexError, match="id 3 "):
        dense_emb.check_errors()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_work_goes_to_the_current_stream(sparse):
    lookup = small_lookup(weighted=True, sparse=sparse).on("cuda")
    gradient = gradient_for(lookup)
    stream = torch.cuda.Stream()

    def late_step():
        """Each input changes behind a sleep, so a kernel on another stream reads old values."""
        asleep = torch.cuda.Event()
        torch.cuda._sleep(SPIN_CYCLES)
        asleep.record()
        lookup.indices.floor_divide_(2)
        output = lookup()
        was_queued = not asleep.query()
        torch.cuda._sleep(SPIN_CYCLES)
        asleep.record()
        gradient.add_(1)
        was_queued &= not asleep.query()
        results = differentiate(lookup, output, gradient)
        return results, was_queued and (sparse or not asleep.query())  # a sparse backward waits

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late_step()  # loading a kernel, or growing torch's pool, may wait out the sleep
        results, was_queued = late_step()
    torch.cuda.synchronize()
    assert was_queued, "the sleep ended early, so the test shows nothing"
    assert_matches_reference(results, lookup, gradient)


@pytest.mark.skipif(bool(torch.version.hip), reason="green contexts are CUDA's")
def test_a_green_context_stays_current():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not getattr(green_contexts, "SUPPORTED", False):
        pytest.skip("this torch does not say that it has green contexts")

    def current_context():
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    lookup = small_lookup().on("cuda")
    expected, primary = lookup(), current_context()
    green = green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        before = current_context()
        output = lookup()
        assert current_context() == before != primary
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert_equal(output, expected)


def test_a_fresh_thread_needs_no_set_up():
    lookup = small_lookup(weighted=True).on("cuda")
    gradient = gradient_for(lookup)
    with ThreadPoolExecutor(1) as pool:
        assert_matches_reference(pool.submit(step, lookup, gradient).result(), lookup, gradient)


@TWO_GPUS
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_tensors_on_a_device_that_is_not_current(sparse):
    lookup = small_lookup(weighted=True, sparse=sparse).on("cuda:1")
    with torch.cuda.device(0):
        gradient = gradient_for(lookup)
        results = step(lookup, gradient)
        assert torch.cuda.current_device() == 0
    assert {t.device.index for t in (results.output, *results.table_gradients)} == {1}
    assert_matches_reference(results, lookup, gradient)


@TWO_GPUS
def test_a_fault_belongs_to_its_device():
    from_bags([[3]], [torch.ones(3, 4)]).on("cuda:1")()
    torch.cuda.synchronize(1)
    with torch.cuda.device(0):
        small_lookup().on("cuda:0")()
        with pytest.raises(IndexError, match="id 3 "):
            dense_emb.check_errors()
        assert torch.cuda.current_device() == 0


@TWO_GPUS
def test_tensors_on_two_gpus_are_refused():
    lookup = small_lookup().on("cuda:0")
    with pytest.raises(ValueError, match="cuda:1"):
        lookup.but(offsets=lookup.offsets.to("cuda:1"))()
