"""Stochastic rounding of 16-bit tables."""

import math

import pytest
import torch
from lookups import HALF_DTYPES, assert_equal, same_bits
from steps import new_table, step, tensor_term

from dense_emb._core.rules import Rule
from dense_emb._ops import fast_path

pytestmark = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)


def added(backend, weight, change, *, steps=1, first_step=0, **settings):
    """`weight` after `steps` steps that each add the float32 `change`."""
    table = new_table(backend, Rule.SGD, weight, lr=1, **settings)
    table.step += first_step
    term = tensor_term(backend, -torch.as_tensor(change).expand(weight.shape).contiguous())
    for _ in range(steps):
        step(Rule.SGD, [term], [table])
    return table.weight.cpu()


def test_small_updates_add_up(backend, dtype):
    spacing = torch.finfo(dtype).eps
    weight = torch.ones(8, 131, dtype=dtype)
    moved = (added(backend, weight, spacing / 8, steps=32).double() - 1) / spacing
    # Each element is binomial, with mean 4 and variance 3.5. The bounds are five deviations.
    assert abs(moved.mean() - 4) < 0.3
    assert abs(moved.var() - 3.5) < 0.8
    nearest = added(backend, weight, spacing / 8, steps=2, stochastic_rounding=False)
    assert same_bits(nearest, weight)


@pytest.mark.parametrize("start", [1.0, -3.0, 0.0, 2.0**-20, -(2.0**-14)])
@pytest.mark.parametrize("share", [0.25, 0.875])
def test_the_nearer_neighbour_is_chosen_more_often(backend, dtype, start, share):
    weight = torch.full((64, 67), start, dtype=dtype)
    neighbour = weight.nextafter(torch.tensor(math.inf, dtype=dtype))
    result = added(backend, weight, share * (neighbour.float() - weight.float()))
    assert ((result == weight) | (result == neighbour)).all()
    assert abs((result == neighbour).double().mean() - share) < 0.035  # five deviations


def test_a_value_that_needs_no_rounding_is_kept(backend, dtype):
    values = torch.arange(-(2**15), 2**15, 7).short().view(dtype)[: 97 * 96].view(97, 96)
    values[0, :2] = torch.tensor([math.inf, -math.inf])
    assert_equal(added(backend, torch.zeros_like(values), values.float()), values)


def test_the_bits_follow_from_the_seed_step_row_and_column(backend, dtype):
    weight, change = torch.ones(40, 61, dtype=dtype), torch.finfo(dtype).eps / 2
    first = added(backend, weight, change, seed=5)
    torch.manual_seed(1)
    assert same_bits(added(backend, weight, change, seed=5), first)
    others = [
        added(backend, weight, change, seed=6),
        added(backend, weight, change, seed=5 + 2**32),
        added(backend, weight, change, seed=5 + 2**63),
        added(backend, weight, change, seed=5, first_step=1),
        first.roll(1, 0),
        first.roll(1, 1),
    ]
    for other in others:
        assert abs((other == first).double().mean() - 0.5) < 0.05  # five deviations


def test_a_shard_is_rounded_as_its_part_of_the_whole(backend, dtype):
    weight, change = torch.randn(9, 45).to(dtype), torch.randn(9, 45) / 100
    whole = added(backend, weight, change)
    shard = added(backend, weight[3:8, 5:27], change[3:8, 5:27], first_row=3, first_column=5)
    assert same_bits(shard, whole[3:8, 5:27])


@pytest.mark.backends("cpu", "sim", "gpu")
def test_every_back_end_draws_the_same_bits(backend, dtype, monkeypatch):
    weight, change = torch.randn(9, 45).to(dtype), torch.randn(9, 45) / 100
    weight[0], change[0] = 0, change[0] / 1000  # subnormal in float16
    settings = {"seed": 2**64 - 3, "first_row": 2**31, "first_column": 7, "steps": 2}
    kernels = added(backend, weight, change, **settings)
    monkeypatch.setattr(fast_path, "can_use_fast_path", lambda *_: False)
    assert same_bits(kernels, added(backend, weight, change, **settings))
