"""A call leaves nothing behind. Even a few bytes would pin a freed output's place in the heap."""

import contextlib
import ctypes
import gc
import os
import re
import sys

import layouts
import pytest
import torch
from lookups import random_lookup

import dense_emb
from dense_emb._ops import fast_path

CALLS = 50
SMALLEST_BLOCK = 32
LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", 4 * ctypes.c_size_t),
        ("mapped", ctypes.c_size_t),
        ("between", 2 * ctypes.c_size_t),
        ("in_heap", ctypes.c_size_t),
        ("after", 2 * ctypes.c_size_t),
    )


def blocks_in_use():
    """Python's blocks, and the most that malloc's bytes in use could be."""
    mallinfo = getattr(LIBC, "mallinfo2", None)
    if mallinfo is None or re.search("malloc|asan", os.environ.get("LD_PRELOAD", "")):
        pytest.skip("needs the malloc of glibc 2.33 or later")
    mallinfo.restype = MallocInfo
    gc.collect()  # also empties Python's free lists
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    info = mallinfo()
    return sys.getallocatedblocks() + (info.mapped + info.in_heap) / SMALLEST_BLOCK


def leaks(action):
    """A cache stops growing, but a leak adds a block with each call, in every round."""
    for _ in range(12):  # glibc's cache, which counts as in use, keeps 7 blocks of each size
        before = blocks_in_use()
        for _ in range(CALLS):
            action()
        if blocks_in_use() - before < CALLS / 2:
            return False
    return True


@pytest.fixture(params=["fast", "general"])
def either_path(request, monkeypatch):
    if request.param == "general":
        monkeypatch.setattr(fast_path, "can_use_fast_path", lambda *_: False)


def a_lookup(width=4, **options):
    return random_lookup([(7, width), (9, 3)], [[2, 0, 3], [1, 4, 0]], **options)


def test_the_smallest_leak_is_seen():
    kept = []
    assert leaks(lambda: kept.append(object()))
    assert leaks(lambda: LIBC.malloc(1))


@pytest.mark.parametrize("layout", [layouts.packed, layouts.stride_two])
@pytest.mark.parametrize(
    "options",
    [
        {"weighted": True, "batch_sizes": [3, 3]},
        {"mode": ["max", "mean"], "dtype": torch.bfloat16},
        {"sparse": True},
    ],
    ids=["weighted", "max", "sparse"],
)
def test_a_step_leaks_nothing(backend, either_path, options, layout):
    lookup = a_lookup(**options).on(backend.device, layout)
    assert not leaks(lambda: torch.autograd.grad(lookup().sum(), lookup.floats))


def test_a_step_of_the_drop_in_leaks_nothing(backend):
    bag, ids = dense_emb.EmbeddingBag(3, 2, device=backend.device), backend.tensor([[0, 2]])
    assert not leaks(lambda: torch.autograd.grad(bag(ids).sum(), bag.weight))


@pytest.mark.backends("cpu")
def test_a_result_from_the_block_cache_leaks_nothing(backend, either_path):
    lookup = a_lookup(width=2**13).on(backend.device)
    assert not leaks(lambda: torch.autograd.grad(lookup().sum(), lookup.floats))


@pytest.mark.parametrize("fault", ["id", "offset", "dtype"])
def test_an_error_leaks_nothing(backend, either_path, fault):
    bags = dense_emb.EmbeddingBags({"a long name": dense_emb.Table(3, 2)}, device=backend.device)
    ids = backend.tensor([{"id": 3, "offset": 0, "dtype": 0.0}[fault]])
    offsets = backend.tensor([0, 2 if fault == "offset" else 1])

    def fail():
        with contextlib.suppress(IndexError, ValueError, TypeError):
            bags(ids, offsets)
            dense_emb.check_errors()
            pytest.fail("nothing was raised")

    assert not leaks(fail)
