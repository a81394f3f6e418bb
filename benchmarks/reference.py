"""Checks a contender's output and gradients against plain float64 arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .contenders import Call, Contender
from .inputs import Bags, Batch, join_outputs
from .workloads import Workload

# Room for float32 sums of a million terms, as a share of a tensor's largest value.
TOLERANCE = 1e-4
# The peers add half-precision gradients in half precision. That is inexact, yet worth timing.
HALF_PRECISION_PEER_TOLERANCE = 0.25


class WrongResult(Exception):
    """A contender disagrees with the reference."""


def require_close(result: str, error: float, contender: Contender | None = None) -> None:
    lenient = contender and not contender.rivals and contender.workload.dtype.itemsize == 2
    if error > (HALF_PRECISION_PEER_TOLERANCE if lenient else TOLERANCE):
        raise WrongResult(f"{result} is off by {error:.2g} of the largest value")


@dataclass(frozen=True)
class Expected:
    """One feature's right results. The table's gradient is zero outside `rows`."""

    output: Tensor
    rows: Tensor
    row_gradients: Tensor
    sample_weight_gradient: Tensor | None


def expected_results(workload: Workload, tables: list[Tensor], batch: Batch) -> list[Expected]:
    return [_expect(workload.mode, *pair) for pair in zip(tables, batch, strict=True)]


def _expect(mode: str, table: Tensor, bags: Bags) -> Expected:
    rows, row_of_id = bags.ids.unique(return_inverse=True)
    lengths = bags.offsets.diff()
    bag_of_id = torch.repeat_interleave(lengths)
    used_rows = table.detach()[rows].double().requires_grad_()
    terms = used_rows.index_select(0, row_of_id)
    weights = None
    if bags.sample_weights is not None:
        weights = bags.sample_weights.double().detach().requires_grad_()
        terms = terms * weights[:, None]
    if mode == "max":
        terms = terms * _is_first_maximum(terms.detach(), bag_of_id, len(lengths))
    output = terms.new_zeros(len(lengths), table.size(1)).index_add(0, bag_of_id, terms)
    if mode == "mean":
        output = output / lengths.clamp(min=1)[:, None]
    output.backward(bags.output_gradient.double())
    assert used_rows.grad is not None
    return Expected(
        output.detach().float(),
        rows,
        used_rows.grad.float(),
        None if weights is None else weights.grad,
    )


def _is_first_maximum(terms: Tensor, bag_of_id: Tensor, bag_count: int) -> Tensor:
    def bag_maximum(values: Tensor) -> Tensor:
        index = bag_of_id[:, None].expand_as(values)
        maxima = values.new_zeros(bag_count, values.size(1))
        return maxima.scatter_reduce(0, index, values, "amax", include_self=False)[bag_of_id]

    earliness = torch.arange(len(terms), 0, -1, device=terms.device)[:, None]
    return earliness == bag_maximum(earliness * (terms == bag_maximum(terms)))


def worst_error(contender: Contender, call: Call, expected: list[Expected]) -> tuple[float, str]:
    """Runs forward and backward, and gives the largest error and the result that has it."""
    workload = contender.workload

    def error(pieces: list[Tensor | None], right: Tensor) -> float:
        flat = [piece.detach().flatten() for piece in pieces if piece is not None]
        if not flat or sum(map(len, flat)) != right.numel():
            return math.inf
        return relative_error(torch.cat(flat), right.flatten(), workload.dtype)

    def table_error(gradient: Tensor | None, right: Expected) -> float:
        return gradient_error(gradient, right.rows, right.row_gradients, workload.dtype)

    right_output = join_outputs(workload, [right.output for right in expected])
    with torch.no_grad():
        errors = {"output under no_grad": error([*contender.forward(call)], right_output)}
    outputs = contender.forward(call)
    errors["output"] = error([*outputs], right_output)
    torch.autograd.backward(outputs, call.output_gradients)
    errors["table gradient"] = max(map(table_error, contender.table_gradients(), expected))
    right_weights = [e.sample_weight_gradient for e in expected]
    if call.sample_weights:
        errors["sample-weight gradient"] = error(
            [leaf.grad for leaf in call.sample_weights],
            torch.cat([right for right in right_weights if right is not None]),
        )
    contender.drop_gradients(call)
    worst = max(errors, key=errors.__getitem__)
    return errors[worst], worst


def gradient_error(
    gradient: Tensor | None, rows: Tensor, right: Tensor, dtype: torch.dtype
) -> float:
    """`right` is for `rows`. Every other row must be zeros."""
    if gradient is None:
        return math.inf
    gradient = gradient.to_dense()
    used = gradient[rows]
    if used.shape != right.shape or gradient.count_nonzero() != used.count_nonzero():
        return math.inf
    return relative_error(used, right, dtype)


def update_error(
    contender: Contender, expected: list[Expected], change: Callable[[Tensor], Tensor]
) -> float:
    """The largest error in rows that were zeros, and should now be `change` of their gradient."""

    def error(table: Tensor, right: Expected) -> float:
        gradient = right.row_gradients
        changed = change(gradient)
        # Adagrad and Adam magnify the rounding of a long sum where it happens to be near zero.
        rounding = TOLERANCE * gradient.abs().amax(1, keepdim=True)
        room = (change(gradient + rounding) - changed).abs()
        return relative_error(table.detach()[right.rows], changed, contender.workload.dtype, room)

    return max(error(*pair) for pair in zip(contender.tables(), expected, strict=True))


def relative_error(
    got: Tensor, right: Tensor, dtype: torch.dtype, room: Tensor | float = 0
) -> float:
    """The largest difference beyond `room` and one rounding, over the largest right value."""
    if not right.numel():
        return 0.0
    excess = float(((got - right).abs() - torch.finfo(dtype).eps * right.abs() - room).max())
    if math.isnan(excess):
        return math.inf
    return max(excess, 0.0) / (float(right.abs().max()) or 1.0)
