"""What a lookup means, in float64 and plain indexing. It shares no code with the package.

Every function takes a `lookups.Lookup`. Gradients come from autograd.
"""

from typing import NamedTuple

import torch
from reference_cache import once_for_all_backends


class Results(NamedTuple):
    output: torch.Tensor
    table_gradients: list
    sample_weight_gradient: torch.Tensor | None


class Feature(NamedTuple):
    """The ids of one feature that are not padding."""

    table: int
    bags_per_rank: list
    positions: torch.Tensor  # [ids], in `indices`
    ids: torch.Tensor  # [ids]
    bags: torch.Tensor  # [ids], counted from the feature's first bag
    divisors: torch.Tensor  # [ids]
    taken: torch.Tensor  # [ids, width]: MAX takes one id a column, the others take all


def _of_table(option, table):
    return option[table] if isinstance(option, list | tuple) else option


def _bags_per_rank(lookup):
    if lookup.batch_sizes is None:
        features = len(lookup.tables_of_features)
        return [[(len(lookup.offsets) - 1) // features]] * features
    return [sizes if isinstance(sizes, list | tuple) else [sizes] for sizes in lookup.batch_sizes]


def _first_maxima(rows, bags, count):
    """In each column of each bag, marks the first NaN, or else the first of the largest values."""

    def over_own_bag(values, reduction):
        result = values.new_zeros(count, values.shape[1])
        index = bags[:, None].expand_as(values)
        return result.scatter_reduce(0, index, values, reduction, include_self=False)[bags]

    order = torch.arange(len(rows))[:, None]
    largest = rows.isnan() | (rows == over_own_bag(rows, "amax"))
    return order == over_own_bag(order.where(largest, len(rows)), "amin")


def _features(lookup):
    indices, offsets = lookup.indices.cpu().long(), lookup.offsets.cpu().long()
    first = 0
    for table, bags_per_rank in zip(lookup.tables_of_features, _bags_per_rank(lookup), strict=True):
        weight, count = lookup.weights[table].detach().cpu(), sum(bags_per_rank)
        bounds = offsets[first : first + count + 1]
        first += count
        positions = torch.arange(bounds[0], bounds[-1])
        bags = torch.arange(count).repeat_interleave(bounds.diff())
        padding = _of_table(lookup.padding_idx, table)
        if padding is not None:
            present = indices[positions] != padding % len(weight)
            positions, bags = positions[present], bags[present]
        ids, lengths = indices[positions], bags.bincount(minlength=count)
        mode = _of_table(lookup.mode, table)
        divisors = lengths[bags] if mode == "mean" else torch.ones_like(bags)
        if mode == "max":
            taken = _first_maxima(weight[ids].double(), bags, count)
        else:
            taken = torch.tensor(True).expand(len(ids), weight.shape[1])
        yield Feature(table, bags_per_rank, positions, ids, bags, divisors, taken)


def _pool(lookup, features, tables, sample_weights):
    blocks = []
    for feature in features:
        terms = tables[feature.table][feature.ids] / feature.divisors[:, None]
        if sample_weights is not None:
            terms = terms * sample_weights[feature.positions, None]
        zeros = terms.new_zeros(sum(feature.bags_per_rank), terms.shape[1])
        pooled = zeros.index_add(0, feature.bags, terms.where(feature.taken, 0))
        blocks.append(pooled.split(feature.bags_per_rank))
    ranks = list(zip(*blocks, strict=True))
    if lookup.batch_sizes is None:
        return torch.cat(ranks[0], dim=1)
    return torch.cat([block.flatten() for rank in ranks for block in rank])


def output(lookup):
    """The float64 output, on the CPU. It can be differentiated any number of times."""
    exact = lookup.map_floats(lambda tensor: tensor.cpu().double())
    return _pool(lookup, _features(lookup), exact.weights, exact.per_sample_weights)


def _results(lookup, features, gradient, change):
    leaves = lookup.map_floats(lambda t: change(t.detach().cpu().double()).requires_grad_())
    pooled = _pool(lookup, features, leaves.weights, leaves.per_sample_weights)
    pooled.backward(change(gradient.cpu().double()))

    def gradient_of(leaf):
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    weighted = lookup.per_sample_weights is not None
    return Results(
        pooled.detach(),
        [gradient_of(table) for table in leaves.weights],
        gradient_of(leaves.per_sample_weights) if weighted else None,
    )


@once_for_all_backends
def results(lookup, gradient):
    """Three `Results`: each element's exact value, the sum of its terms' magnitudes, and the number
    of those terms. The last two bound the error of a floating-point sum."""
    features = list(_features(lookup))
    undivided = [f._replace(divisors=torch.ones_like(f.divisors)) for f in features]
    return (
        _results(lookup, features, gradient, torch.clone),
        _results(lookup, features, gradient, torch.abs),
        _results(lookup, undivided, gradient, torch.ones_like),
    )
