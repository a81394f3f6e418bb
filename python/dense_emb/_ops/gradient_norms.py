"""The norm of each table's gradient, straight from its terms. It is never traced."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dense_emb._ops import fast_path
from dense_emb._ops import sources as terms

NORM_ORDERS = (1, 2, math.inf)

_planned = fast_path.planned_overload("gradient_norms")


@torch.no_grad()
def gradient_norms(
    sources: list[terms.GradientSource],
    weights: Sequence[Tensor],
    order: float,
    scales: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """Each is a 0-D float32 (or float64) tensor on its table's device.

    Only the shape, dtype and device of the 2-D `weights` are read. A table's scale is a 0-D tensor
    on its device, which multiplies its gradient. Only the scaled norm need fit the result's dtype.
    """
    if order not in NORM_ORDERS:
        raise ValueError(f"order is {order}, but must be 1, 2 or inf")
    norms: dict[int, Tensor] = {}
    all_scales = scales or [None] * len(weights)
    for numbers in terms.by_dtype_and_device(weights):
        tables, factors = [weights[n] for n in numbers], [all_scales[n] for n in numbers]
        own = terms.sources_for(sources, numbers, len(weights))
        if terms.can_use_kernels(own, tables):
            unscaled = _planned(*terms.source_arguments(own, tables[0]), tables, order)
            found = list(_scaled(unscaled, factors).float().unbind())
        else:
            sums = zip(terms.sum_in_torch(own, tables), factors, strict=True)
            found = [_portable(gradient, order, scale) for (_, gradient), scale in sums]
        norms.update(zip(numbers, found, strict=True))
    return [norms[number] for number in range(len(weights))]


def _scaled(norms: Tensor, scales: list[Tensor | None]) -> Tensor:
    first = scales[0]
    if all([scale is first for scale in scales]):
        return norms if first is None else norms.mul_(first).abs_()
    one = norms.new_ones(())
    return norms.mul_(torch.stack([one if scale is None else scale for scale in scales])).abs_()


def _portable(gradient: Tensor, order: float, scale: Tensor | None) -> Tensor:
    """The gradient is brought near 1 first, and Python's floats take its norm back."""
    value, factors = 0.0, (1.0, 1.0)
    if gradient.numel() > 0:
        _, exponent = math.frexp(float(gradient.abs().max()))
        factors = 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)
        sizes = gradient.abs() / factors[0] / factors[1]
        value = float(sizes.max() if order == math.inf else sizes.pow(order).sum() ** (1 / order))
    value = value * factors[0] * (1 if scale is None else abs(float(scale))) * factors[1]
    return torch.tensor(value, dtype=gradient.dtype, device="cpu").to(gradient.device)
