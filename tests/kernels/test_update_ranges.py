"""Norms and steps of gradients, and with scales, far from 1."""

import math

import pytest
import torch
from lookups import assert_equal, from_bags
from steps import (
    NORM_ORDERS,
    RULE_NAMES,
    RULES,
    check_step,
    gradient_norms,
    gradient_source,
    lookup_term,
    new_table,
    tensor_term,
    update_tables,
)

from dense_emb._core.rules import Rule

# With both sides of where the kernels rescale, and of where a square leaves float32's range.
EXPONENTS = [-149, -140, -127, -100, -76, -63, -45, -41, -40, 0, 39, 40, 60, 64, 100, 126]
EPS = torch.finfo(torch.float32).eps


def around(exponent, shape):
    """Magnitudes from 2^exponent to twice that."""
    signs = torch.randint(2, shape) * 2 - 1
    return (signs * (1 + torch.rand(shape, dtype=torch.float64)) * 2.0**exponent).float()


def as_scale(backend, value):
    return None if value is None else torch.tensor(value, dtype=torch.float64).to(backend.device)


def check_scaled_norms(backend, gradients, scales):
    sources = [tensor_term(backend, gradient, t).source for t, gradient in enumerate(gradients)]
    weights = [gradient.to(backend.device) for gradient in gradients]
    for order in NORM_ORDERS:
        norms = gradient_norms(sources, weights, order, scales)
        for t, (norm, gradient) in enumerate(zip(norms, gradients, strict=True)):
            scale = 1 if scales is None or scales[t] is None else float(scales[t])
            exact = torch.linalg.vector_norm(gradient.double() * scale, order).to(gradient.dtype)
            torch.testing.assert_close(norm.cpu(), exact, rtol=16 * EPS, atol=2.0**-149)


@pytest.mark.parametrize("width", [1, 13, 64, 300])
def test_the_norm_of_any_finite_gradient(backend, width):
    gradients = [around(exponent, (20, width)) for exponent in EXPONENTS]
    check_scaled_norms(backend, gradients, None)
    check_scaled_norms(backend, gradients, [as_scale(backend, -0.3 * 2.0**-e) for e in EXPONENTS])


@pytest.mark.parametrize("shape", [(64, 1), (1, 520), (8, 8)], ids=str)
def test_the_norm_of_sizes_that_lie_side_by_side(backend, shape):
    gradients = []
    for boundary in (-40, 40, 62):
        gradients.append(around(boundary - 1, shape))
        gradients[-1].view(-1)[0] *= 2
    gradients.append(around(-149, shape))
    gradients[-1].view(-1)[-1] = torch.finfo(torch.float32).max
    check_scaled_norms(backend, gradients, None)


def test_the_norm_of_a_huge_row_with_thousands_of_ids(backend):
    lookup = from_bags([[1] * 4096], [torch.ones(2, 4, device=backend.device)])
    term = lookup_term(backend, lookup, gradient=torch.full((1, 4), 2.0**115))
    (norm,) = gradient_norms([term.source], lookup.weights, 2, [as_scale(backend, 2**-128)])
    assert_equal(norm, 1)


def test_tables_may_share_a_scale_or_have_none(backend):
    gradients = [around(100, (3, 5)), around(100, (3, 5)).double(), around(101, (2, 2))]
    shared = as_scale(backend, -(2.0**-200))
    check_scaled_norms(backend, gradients, [shared] * 3)
    check_scaled_norms(backend, gradients, [None, shared, backend.tensor(2.0**-90)])


@pytest.mark.parametrize("exponent", [-1060, -600, 600, 1022])
def test_the_norm_of_a_float64_gradient_whose_squares_are_out_of_range(exponent):
    gradient = torch.tensor([[0.75, 1.0]], dtype=torch.float64) * 2.0**exponent
    (norm,) = gradient_norms([gradient_source(gradient, 0)], [gradient], 2)
    assert float(norm) == 1.25 * 2.0**exponent


@pytest.mark.parametrize("exponent", [-149, 126])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_shows_among_extreme_ones(backend, value, exponent):
    gradient = around(exponent, (3, 40)).to(backend.device)
    gradient[1, 7] = value
    sources, scales = [gradient_source(gradient, 0)], [as_scale(backend, 2.0**-200)]
    for order in NORM_ORDERS:
        assert_equal(gradient_norms(sources, [gradient], order, scales)[0], abs(value))


@pytest.mark.parametrize("width", [5, 300])
def test_a_step_applies_a_scale_of_any_size(backend, width):
    """From zeros, and at a rate of 1, the table becomes the scaled gradient."""
    exponents = [(126, -250), (126, -140), (100, -127), (100, -126), (0, 0), (-100, 127)]
    exponents += [(-100, 128), (-149, 128), (-149, 200), (-140, 250)]
    gradients = [around(exponent, (3, width)) for exponent, _ in exponents]
    scales = [as_scale(backend, (-1) ** t * 1.1 * 2.0**e) for t, (_, e) in enumerate(exponents)]
    tables = [
        new_table(backend, Rule.SGD, torch.zeros(3, width), lr=1, gradient_scale=scale)
        for scale in scales
    ]
    sources = [tensor_term(backend, gradient, t).source for t, gradient in enumerate(gradients)]
    update_tables(Rule.SGD, sources, tables)
    for table, gradient, scale in zip(tables, gradients, scales, strict=True):
        exact = -gradient.double() * float(scale)
        torch.testing.assert_close(table.weight.cpu().double(), exact, rtol=EPS, atol=0)


@pytest.mark.parametrize("rule", RULES, ids=RULE_NAMES)
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_every_rule_takes_a_scale_that_no_float32_holds(backend, rule, weight_decay):
    terms, tables = [], []
    for exponent, width in [(126, 9), (126, 300), (-135, 9), (-135, 300)]:
        gradient = around(exponent, (4, width))
        gradient[1], gradient[2, 0] = 0, 0
        terms.append(tensor_term(backend, gradient, len(tables)))
        scale = as_scale(backend, 0.01 * 2.0**-exponent if exponent > 0 else 2.0**-exponent)
        settings = {"gradient_scale": scale, "weight_decay": weight_decay}
        tables.append(new_table(backend, rule, torch.randn(4, width), trained=True, **settings))
    check_step(rule, terms, tables)
