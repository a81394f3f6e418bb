"""The report of GPU counts runs, and agrees with what can be counted by hand."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import dense_emb

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import private
from benchmarks.commands import gpu_counts
from benchmarks.main import main
from benchmarks.workloads import Feature, Workload, h100

pytestmark = pytest.mark.skipif(not private.has_simulator(), reason="needs the simulator")


@pytest.mark.parametrize(("warp_width", "idle_share"), [(32, 0), (64, 0.5)])
def test_one_bag_of_32_vectors_a_row(warp_width, idle_share):
    workload = Workload("one", [Feature(rows=1000, width=128, bag_length=8, batch_size=1)])
    before = private.simulated_warp_width()
    counts = gpu_counts.count(workload, warp_width)
    assert private.simulated_warp_width() == before
    forward = counts["forward"]
    assert (forward.busiest_loads, forward.mean_loads, forward.idle_share) == (8, 8, idle_share)
    assert 1 <= forward.bytes_over_minimum < 1.1
    assert 1 <= counts["backward"].bytes_over_minimum < 1.1


@pytest.mark.parametrize(
    ("features", "batch_size", "forward", "backward"),
    [(1, 800, 1, 3), (32, 25, 1, 3), (32, 26, 3, 5), (33, 26, 4, 6), (1000, 2, 4, 6)],
)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_stream_operations(features, batch_size, forward, backward, mode):
    feature = Feature(rows=50, width=8, bag_length=5, batch_size=batch_size)
    counts = gpu_counts.count(Workload("some", features * [feature], mode=mode), 32)
    assert (counts["forward"].operations, counts["backward"].operations) == (forward, backward)
    assert (counts["backward"].sort_operations == 0) == (backward == 3)


@pytest.mark.parametrize(
    ("mode", "shape", "forward", "backward"),
    [
        ("sum", (4096, 1), ["PoolBags"], ["SortFewIds"]),
        ("sum", (4097, 1), ["PoolBags"], ["FindKeys"]),
        ("max", (20, 256), ["PoolBags"], ["FindKeys"]),
        ("mean", (20, 256), ["PoolBags"], ["memset", "FindKeys"]),
        ("sum", (20, 257), ["memset", "PoolBags", "PoolLongBags"], ["FindKeys"]),
    ],
)
def test_stream_operations_where_the_lengths_are_implied(mode, shape, forward, backward):
    bags = dense_emb.EmbeddingBag(50, 8, mode=mode)
    with private.counting(32) as take_events:
        output = bags(torch.randint(50, shape))
        assert operations(take_events()) == forward
        output.backward(torch.ones_like(output))
        assert operations(take_events()) == [*backward, "SumRuns", "JoinRuns"]


def operations(events):
    """Ours, by the name of each kernel's struct."""
    names = [event.name for event in events if not event.name.startswith("sort:")]
    return [re.findall(r"\w+(?=[<,]|$)", name.partition("Grid<")[2] or name)[0] for name in names]


def step_events(optimizer, widths, dtype=torch.float32, **options):
    tables = {f"t{n}": dense_emb.Table(50, width) for n, width in enumerate(widths)}
    bags = dense_emb.EmbeddingBags(tables, dtype=dtype)
    optimizer = getattr(dense_emb.optim, optimizer)(bags.parameters(), lr=0.1, **options)
    output = bags(torch.randint(50, (200 * len(widths),)), torch.arange(len(widths) + 1) * 200)
    with private.counting(32) as take_events:
        output.backward(torch.ones_like(output))
        optimizer.step()
        return take_events()


ONE_SUM = ["SumRuns", "JoinRuns"]


@pytest.mark.parametrize(
    ("optimizer", "options", "for_wide_rows"),
    [
        ("SGD", {}, ONE_SUM),
        ("Adagrad", {}, ONE_SUM),
        ("SGD", {"weight_decay": 0.1}, [*ONE_SUM, "UpdateSkippedColumns"]),
        ("SparseAdam", {}, [*ONE_SUM, "UpdateSkippedColumns"]),
        ("RowwiseAdagrad", {}, 2 * ONE_SUM),
    ],
)
def test_only_the_row_wise_rule_sums_a_wide_row_twice(optimizer, options, for_wide_rows):
    for width, expected in (128, ONE_SUM), (132, for_wide_rows), (33, for_wide_rows):
        events = step_events(optimizer, [width], **options)
        assert operations(events) == ["SortFewIds", "BeginStep", *expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"])
def test_widths_in_fours_get_the_kernel_of_their_rule(optimizer, dtype):
    for widths, step in ([4, 128, 12], "AlignedStep"), ([4, 6], "AnyStep"):
        events = step_events(optimizer, widths, dtype)
        (summing,) = [event.name for event in events if "SumRuns" in event.name]
        assert step in summing


def test_a_step_uploads_its_descriptors_once():
    assert operations(step_events("SGD", 40 * [4])).count("CopyPages") == 1


@pytest.mark.parametrize("rule", ["sgd", "rowwise", "adam"])
def test_a_step_on_the_published_shape(rule):
    (workload,) = h100(True)
    counts = gpu_counts.count_step(workload.scaled(1 / 200), rule, 32)
    assert (counts.operations, counts.sort_operations) == (9, 10)


def test_the_backward_spreads_many_small_tables_over_blocks():
    workload = Workload("wide", 200 * [Feature(rows=2, width=4, bag_length=1, batch_size=1)])
    assert gpu_counts.count(workload, 32)["backward"].busiest_loads == 4  # a window


def test_the_report_has_both_passes_of_each_workload(tmp_path):
    main(["gpu-counts", "--elements", "4e5", "--json", str(tmp_path / "counts.json")])
    rows = json.loads((tmp_path / "counts.json").read_text())["rows"]
    assert len({row["workload"] for row in rows}) == 11
    assert [row["table"] for row in rows] == 11 * ["Forward", "Backward"]


def test_the_report_adds_the_steps_that_are_asked_for(tmp_path):
    main(["gpu-counts", "small", "--steps", "sgd", "--json", str(tmp_path / "counts.json")])
    rows = json.loads((tmp_path / "counts.json").read_text())["rows"]
    assert [row["table"] for row in rows] == ["Forward", "Backward", "SGD step"]
