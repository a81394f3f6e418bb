"""Which code serves a call, and what `python -m dense_emb` says about it."""

import pytest
import torch
from lookups import MODES, bytes_allocated_by, random_lookup, run
from processes import fresh_python, python

import dense_emb
from dense_emb import _C
from dense_emb._runtime import libraries


@pytest.mark.parametrize("mode", MODES)
def test_the_kernels_serve_every_back_end_but_the_portable_one(backend, mode):
    lookup = random_lookup([(5, 4)], [[2, 3]], mode=mode, weighted=mode != "max")
    allocated = bytes_allocated_by(lambda: run(backend, lookup))
    assert (allocated["results"] > 0) == (backend.name != "portable")


@pytest.mark.backends("cpu")
def test_the_instruction_set_asked_for_is_in_use(backend):
    assert backend.name == f"cpu-{_C.cpu_instruction_set()}"
    with pytest.raises(ValueError, match="avx9000"):
        _C.use_cpu_instruction_set("avx9000")


def test_the_best_instruction_set_is_the_default():
    usable = _C.cpu_instruction_sets()
    assert usable == ["baseline", "avx2", "avx512"][: len(usable)]
    assert _C.cpu_instruction_set() == usable[-1]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert "avx2" in usable


def test_the_report_gives_versions_and_back_ends_and_checks_a_lookup():
    process = fresh_python("-m", "dense_emb")
    assert process.returncode == 0, process.stdout + process.stderr
    for fact in (
        dense_emb.__version__,
        torch.__version__,
        _C.cpu_instruction_set(),
        *libraries.built(),
    ):
        assert fact in process.stdout
    assert "simulator" not in process.stdout


@pytest.mark.backends("sim64")
def test_the_report_says_when_the_simulator_is_in_use(backend):
    process = python("-m", "dense_emb", DENSE_EMB_SIMULATE="64")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "simulator" in process.stdout
    assert "64" in process.stdout


def test_a_warp_width_that_does_not_exist_is_an_error():
    process = python("-c", "import dense_emb", DENSE_EMB_SIMULATE="48")
    assert process.returncode != 0
    assert "DENSE_EMB_SIMULATE" in process.stderr.splitlines()[-1]
