"""Ids sorted by their owners, against plain loops."""

import itertools
import random

import pytest
import torch

from dense_emb._core.layout import MAX, MEAN, SUM, Layout
from dense_emb._core.options import LookupOptions
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.route_ids import Routes, route_ids


def by_loops(features, bags_by_feature, ranks, by_id):
    """A feature is its rows, mode and padding id."""
    segments, bags, sizes, position = [], [], [], 0
    for feature, ((rows, mode, padding), own) in enumerate(
        zip(features, bags_by_feature, strict=True)
    ):
        shard = max(-(-rows // ranks), 1)
        for bag in own:
            found = {}
            for place, id_ in enumerate(bag, position):
                if 0 <= id_ < rows and id_ != padding:
                    key = place if by_id or mode == MAX else id_ // shard
                    found.setdefault(key, (id_ // shard, feature, place, []))[3].append(id_ % shard)
            position += len(bag)
            bags.append(list(found.values()))
            sizes.append(sum(len(segment[3]) for segment in found.values()))
            segments += found.values()
    ordered, counters = sorted(segments), [itertools.count() for _ in features]
    numbers = {place: next(counters[feature]) for _, feature, place, _ in ordered}
    counts, id_counts = [[0] * len(features) for _ in range(ranks)], [0] * ranks
    for owner, feature, _, ids in ordered:
        counts[owner][feature] += 1
        id_counts[owner] += len(ids)
    return Routes(
        [id_ for segment in ordered for id_ in segment[3]],
        [len(segment[3]) for segment in ordered],
        counts,
        id_counts,
        [numbers[segment[2]] for segment in segments],
        [0, *itertools.accumulate(map(len, bags))],
        [segment[2] for segment in segments],
        sizes,
    )


def routed(backend, features, batch_sizes, ids, offsets, ranks, by_id, dtype=torch.int64):
    rows, modes, padding = map(list, zip(*features, strict=True))
    shapes, tables = [n for height in rows for n in (height, 1)], list(range(len(rows)))
    layout = Layout(shapes, tables, modes, padding, batch_sizes, [], False, False)
    tensors = [
        torch.tensor(values, dtype=dtype, device=backend.device) for values in (ids, offsets)
    ]
    options = LookupOptions(layout, torch.float32, torch.float32)
    routes = route_ids(options, Inputs(*tensors, None), ranks, by_id)
    return Routes(*[part if isinstance(part, list) else part.tolist() for part in routes])


def check(backend, features, bags_by_feature, ranks, by_id=False, dtype=torch.int64):
    bags = [bag for own in bags_by_feature for bag in own]
    batch = [id_ for bag in bags for id_ in bag], [0, *itertools.accumulate(map(len, bags))]
    sizes = list(map(len, bags_by_feature))
    routes = routed(backend, features, sizes, *batch, ranks, by_id, dtype)
    assert routes == by_loops(features, bags_by_feature, ranks, by_id)
    return routes


def test_the_documented_example(backend):
    routes = check(backend, [(10, SUM, -1)], [[[7, 1, 8], [2], [9]]], 2)
    assert routes[:4] == ([1, 2, 2, 3, 4], [1, 1, 2, 1], [[2], [2]], [2, 3])
    assert routes[4:6] == ([2, 0, 1, 3], [0, 2, 3, 4])


def test_random_batches_with_padding_bad_ids_and_empty_parts(backend):
    draw = random.Random(0)
    for count, ranks in itertools.product([1, 3, 32, 33], [1, 2, 3, 255, 256]):
        heights = draw.choices([1, 2, 7, 1000], k=count)
        features = [(n, draw.choice([SUM, MEAN, MAX]), draw.randrange(-1, n)) for n in heights]
        bags = [
            [draw.choices(range(-1, n + 1), k=draw.randrange(9)) for _ in range(draw.randrange(5))]
            for n in heights
        ]
        dtype = draw.choice([torch.int32, torch.int64])
        check(backend, features, bags, ranks, draw.random() < 0.3, dtype)


@pytest.mark.parametrize("count", [0, 256, 257, 65_537])
def test_ids_on_either_side_of_a_block_and_of_a_block_of_blocks(backend, count):
    ids = random.Random(count).choices(range(2**32 - 9), k=count)
    bags = [ids[first : first + 5] for first in range(0, count, 5)]
    check(backend, [(2**32 - 9, SUM, -1), (5, SUM, -1)], [bags, []], 3)


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
@pytest.mark.parametrize("offsets", [[0, 3, 1, 4], [0, -9, 99, 4], [2, 2, 3, 3]])
def test_bad_offsets_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(backend, offsets):
    arguments = backend, [(10, SUM, -1)] * 3, [], [9, 1, 8, 2], offsets, 2, False
    if backend.name.startswith("cpu"):
        with pytest.raises(ValueError, match="offsets"):
            routed(*arguments)
    else:
        routes = routed(*arguments)
        assert sum(routes.lengths) == len(routes.ids) == sum(routes.bag_sizes) <= 4
        assert set(routes.ids) <= {4, 1, 3, 2}
