"""The report of GPU counts runs, and agrees with what can be counted by hand."""

import json
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import private
from benchmarks.commands import gpu_counts
from benchmarks.main import main
from benchmarks.workloads import Feature, Workload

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


def test_the_backward_spreads_many_small_tables_over_blocks():
    workload = Workload("wide", 200 * [Feature(rows=2, width=4, bag_length=1, batch_size=1)])
    assert gpu_counts.count(workload, 32)["backward"].busiest_loads == 4  # a window


def test_the_report_has_both_passes_of_ten_workloads(tmp_path):
    main(["gpu-counts", "--elements", "4e5", "--json", str(tmp_path / "counts.json")])
    rows = json.loads((tmp_path / "counts.json").read_text())["rows"]
    assert len({row["workload"] for row in rows}) == 10
    assert [row["table"] for row in rows] == 10 * ["Forward", "Backward"]
