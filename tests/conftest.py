"""The `backend` fixture, which runs a test once on every back end that this machine has.

`@pytest.mark.backends("cpu", "sim")` narrows one test and `--backends cpu,sim` narrows a run. Both
match the start of a back end's name.
"""

import dataclasses
import gc

import hypothesis
import pytest
import reference_cache
import torch

import dense_emb
from dense_emb import _C
from dense_emb._ops import fast_path, vocabulary
from dense_emb._ops.pool import POOL
from dense_emb._ops.sample_weight_gradient import SAMPLE_WEIGHT_GRADIENT
from dense_emb._ops.table_gradient import SPARSE_TABLE_GRADIENT, TABLE_GRADIENT
from dense_emb._runtime import libraries, simulator

pytest.register_assert_rewrite("example_runs", "faults", "lookups", "processes", "steps")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    # The back end stays the same from one example to the next, as it should.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda", 0) if self.name == "gpu" else torch.device("cpu")

    @property
    def warp_width(self):
        """The simulated warp width, or None outside the simulator."""
        return int(self.name.removeprefix("sim")) if self.name.startswith("sim") else None

    @property
    def defers_errors(self):
        """Whether bad ids and offsets are raised later instead of by the call itself."""
        return self.name.startswith(("sim", "gpu"))

    def tensor(self, data, **options):
        return torch.tensor(data, device=self.device, **options)


def available_backends():
    built = libraries.built()
    names = [f"cpu-{name}" for name in _C.cpu_instruction_sets()] if "cpu" in built else []
    if "sim" in built:
        names += ["sim32", "sim64"]
    names.append("portable")
    if torch.cuda.is_available() and ("hip" if torch.version.hip else "cuda") in built:
        if not libraries.gpu_in_use:  # or the portable path would pass in its name
            raise pytest.UsageError(libraries.why_no_gpu_backend())
        names.append("gpu")
    return names


def selected_backends(config):
    available = available_backends()
    prefixes = tuple(config.getoption("backends").split(","))
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in available):
            raise pytest.UsageError(f"--backends names {prefix!r}, but there are only {available}")
    return [name for name in available if name.startswith(prefixes)]


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="",
        help="the back ends to test, such as cpu-avx2,sim,portable,gpu (default: all)",
    )
    parser.addoption(
        "--only-backend-tests",
        action="store_true",
        help="leaves out the tests that neither take a back end nor need a GPU",
    )
    parser.addoption("--sim-seed", type=int, default=0, help="shuffles the simulator's threads")
    parser.addoption("--sim-max-grid", type=int, default=0, help="caps the simulator's grid")
    parser.addoption(
        "--no-poison",
        action="store_true",
        help="leaves fresh memory uninitialised, for a tool that looks for reads of it",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and its back end")
    config.addinivalue_line("markers", "backends(*prefixes): runs on these back ends only")
    selected_backends(config)
    # Idle OpenMP threads spin, which makes small tests crawl on a busy machine. See `set_threads`.
    torch.set_num_threads(1)


def pytest_report_header(config):
    return f"torch {torch.__version__}, back ends: {', '.join(selected_backends(config))}"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects that stay, so looking for garbage is time lost."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        prefixes = marker.args if marker else ""
        names = [name for name in selected_backends(metafunc.config) if name.startswith(prefixes)]
        metafunc.parametrize("backend", names, indirect=True)


def without_backend(item):
    """The name of a test with its other parameters."""
    if "backend" not in item.fixturenames:
        return item.nodeid
    return item.nodeid.replace(f"[{item.callspec.params['backend']}", "[")


def pytest_collection_modifyitems(config, items):
    if config.getoption("only_backend_tests"):
        items[:] = [i for i in items if "backend" in i.fixturenames or i.get_closest_marker("gpu")]
    # A case's back ends run one after another, and so can share its reference.
    places = {}
    items.sort(key=lambda item: places.setdefault(without_backend(item), len(places)))


def pytest_runtest_setup(item):
    reference_cache.begin(without_backend(item))
    if item.get_closest_marker("gpu") and "gpu" not in available_backends():
        pytest.skip("needs a GPU and its back end")


@pytest.fixture
def backend(request, monkeypatch):
    chosen = Backend(request.param)
    instruction_set = _C.cpu_instruction_set()
    option = request.config.getoption
    simulator.simulate(chosen.warp_width, seed=option("sim_seed"), max_grid=option("sim_max_grid"))
    if chosen.name.startswith("cpu-"):
        _C.use_cpu_instruction_set(chosen.name.removeprefix("cpu-"))
    elif chosen.name == "portable":
        for operator in POOL, TABLE_GRADIENT, SPARSE_TABLE_GRADIENT, SAMPLE_WEIGHT_GRADIENT:
            monkeypatch.setattr(operator, "overload", operator.float64_overload)
        for name, portable in vocabulary.PORTABLE.items():
            monkeypatch.setattr(vocabulary, f"_{name}", portable)
        monkeypatch.setattr(fast_path, "can_use_fast_path", lambda *_: False)
    yield chosen
    try:
        # A fault that the test did not expect fails that test, not the next one.
        dense_emb.check_errors()
    finally:
        simulator.simulate(None)
        _C.use_cpu_instruction_set(instruction_set)


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collections():
    """Hides what earlier files have left, or each `gc.collect()` would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def small_heap(monkeypatch):
    """`resize` searches all objects for optimizers. This leaves it those of the test's own file."""
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)


@pytest.fixture(autouse=True)
def seeded_and_poisoned(pytestconfig):
    """Fills fresh memory with NaN, so that whatever a kernel forgets to write shows."""
    # `torch.manual_seed` formats a traceback for each absent device, which outlasts most tests.
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)
    _C.poison_fresh_memory(not pytestconfig.getoption("no_poison"))


@pytest.fixture(params=["numpy", "tensor"])
def integer(request):
    """Makes an integer that is not an `int`. scripts/gpu-check must work without numpy."""
    return pytest.importorskip("numpy").int8 if request.param == "numpy" else torch.tensor


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
