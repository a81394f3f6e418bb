"""The benchmark runs, counts honestly and notices wrong results. No test here judges a time."""

import dataclasses
import json
import math
import shutil
import sys
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from processes import environment_for, fresh_python, python

import dense_emb

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import bare_loop, inputs, loss, skeleton, workloads
from benchmarks.commands import dense, step
from benchmarks.contenders import DenseEmb, TorchLoop
from benchmarks.floor import Traffic, least_traffic, least_update_traffic
from benchmarks.harness import PUBLISHED
from benchmarks.inputs import Bags, make_batches, make_weights
from benchmarks.main import main
from benchmarks.memory import peak_bytes
from benchmarks.options import parse_options
from benchmarks.report import OVER_PEER, Row, brief_tables, describe_processor
from benchmarks.timing import Stopwatch, in_turn
from benchmarks.workloads import Feature, Workload

CPU = torch.device("cpu")
WEIGHTED = "--tables 2,500,4,3,8 --weighted --scale 1"


@pytest.fixture(autouse=True)
def in_checkout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.fixture
def command(tmp_path):
    def run(arguments, *more):
        path = tmp_path / "results.json"
        main([*arguments.split(), *map(str, more), "--quick", "--json", str(path)])
        return json.loads(path.read_text())

    return run


def milliseconds(row):
    times = {name[:-3]: time for name, time in row["figures"].items() if name.endswith(" ms")}
    del times["streaming"]
    return times


def test_every_workload_is_checked_timed_and_summarized(command):
    results = command("dense standard other growth")
    sets = workloads.standard, workloads.other, workloads.growth
    for title in dense.TITLES.values():
        rows = [row for row in results["rows"] if row["table"] == title]
        assert [row["workload"] for row in rows] == [w.name for make in sets for w in make(False)]
        ratios = [
            min(times["torch"], times.get("fbgemm", math.inf)) / times["dense_emb"]
            for times in map(milliseconds, rows)
        ]
        assert [row["figures"][OVER_PEER] for row in rows] == pytest.approx(ratios)
        assert results["summary"][title][OVER_PEER] == pytest.approx(
            {"geometric_mean": math.prod(ratios) ** (1 / len(ratios)), "worst": min(ratios)}
        )


def test_whole_steps_are_checked_and_timed_beside_the_peers_that_have_the_rule(command):
    rows = command("step many fp16 max sparse 1x257-zipf")["rows"]
    assert len(rows) == 20
    fbgemm = {"fbgemm"} if find_spec("fbgemm_gpu") else set()
    peers = [{"torch", *fbgemm}, {"torch", *fbgemm}, fbgemm, {"torch"}]
    for row, own in zip(rows[:4], peers, strict=True):
        assert milliseconds(row).keys() == {"dense_emb", "clipped", *own}


def test_a_wrong_update_of_ours_ends_the_run_and_a_peers_is_left_out(command, monkeypatch):
    def measure_with(**changes):
        monkeypatch.setitem(step.RULES, "sgd", dataclasses.replace(sgd, **changes))
        return command(f"step {WEIGHTED} --peers torch --optimizers sgd")

    def too_fast(tables):
        return torch.optim.SGD(tables, 1.001 * step.LR)

    sgd = step.RULES["sgd"]
    with pytest.raises(SystemExit, match="dense_emb's update is off"):
        measure_with(ours=too_fast)
    results = measure_with(torchs=too_fast)
    assert OVER_PEER not in results["rows"][0]["figures"]
    assert "torch is left out: torch's update is off" in results["notes"][0]


@pytest.mark.backends("sim32", "gpu")
def test_whole_steps_run_through_the_gpu_code(backend, command):
    rows = command("step text --device", backend.device.type)["rows"]
    assert ["graph ms" in row["figures"] for row in rows] == 4 * [backend.name == "gpu"]


@pytest.mark.backends("sim32", "gpu")
def test_runs_through_the_gpu_code(backend, tmp_path):
    arguments = ["--quick", "--device", backend.device.type, "--json", tmp_path / "results.json"]
    environment = environment_for(backend)
    process = python("-m", "benchmarks", "dense", "vbe", "bf16", *arguments, **environment)
    assert process.returncode == 0, process.stderr
    assert ("simulator" in process.stdout) == bool(backend.warp_width)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert ["graph ms" in row["figures"] for row in rows] == 6 * [backend.name == "gpu"]


def test_drop_ins_are_timed_beside_what_they_replace(command):
    pytest.importorskip("torchrec", reason="needs TorchRec and FBGEMM")
    rows = command("dense small vbe --drop-ins --phases step")["rows"]
    assert [[*milliseconds(row)] for row in rows] == [
        ["dense_emb", "torch", "fbgemm"],
        ["EmbeddingBag", "torch"],
        ["compat", "fbgemm"],
        ["EmbeddingBagCollection", "torchrec"],
        ["dense_emb", "torch"],
        ["EmbeddingBag", "torch"],
        ["compat"],
    ]


def test_own_shape_with_huge_pages_needs_only_torch():
    absent = "sys.modules.update(numpy=None, matplotlib=None, fbgemm_gpu=None)"
    source = f"import runpy, sys; {absent}; runpy.run_module('benchmarks', run_name='__main__')"
    shape = ["--tables", "2,100,5,3,4096", "1,7,3,1,2048", "--mode", "mean", "--dtype", "float16"]
    process = fresh_python(
        "-c", source, "dense", *shape, "--quick", "--huge-pages", "--phases", "step"
    )
    assert process.returncode == 0, process.stderr
    assert "huge pages for torch" in process.stdout
    assert "| custom" in process.stdout
    assert "fbgemm is left out: it cannot be imported" in process.stdout


def test_another_build_takes_its_turns_and_is_checked_too(command, tmp_path, capfd):
    """The other build is this one, with the wrong rule for Adagrad."""
    copy = tmp_path / "python/dense_emb"
    shutil.copytree(Path(dense_emb.__file__).parent, copy)
    with (copy / "__init__.py").open("a") as file:
        file.write("from dense_emb import optim\noptim.Adagrad = optim.RowwiseAdagrad\n")
    with pytest.raises(SystemExit, match="failed, with the error above"):
        command("step small --peers --optimizers sgd adagrad --against", copy.parent)
    errors = capfd.readouterr().err
    assert errors.count("over other build") == 1
    assert "dense_emb's update is off" in errors


def test_the_published_times_stand_only_beside_the_published_shape(command, monkeypatch):
    (h100,) = parse_options(["step", "h100"]).workloads
    assert sum(feature.batch_size * feature.bag_length for feature in h100.features) == 1_048_570
    arguments = "step h100 --peers --optimizers sgd adagrad"
    assert PUBLISHED not in command(arguments)["rows"][0]["figures"]

    tiny = dataclasses.replace(h100, features=[Feature(10, 4, 1, 2)])
    monkeypatch.setattr(Workload, "scaled", lambda self, scale: tiny)
    assert [row["figures"].get(PUBLISHED) for row in command(arguments)["rows"]] == [0.96, None]
    assert h100.published.keys() <= {
        *dense.TITLES.values(),
        *(r.title for r in step.RULES.values()),
    }


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_bare_loop_finds_its_rows_and_leaves_them_as_they_are(command):
    workload = Workload("odd", [Feature(50, 33, 3, 7), Feature(9, 1, 2, 7)])
    tables = [torch.randn(feature.rows, feature.width) for feature in workload.features]
    spans = bare_loop.row_spans(tables, [torch.tensor([48]), torch.tensor([0])])
    rows = tables[0][48], tables[1][0]
    assert spans.tolist() == [[row.data_ptr(), row.data_ptr() + row.nbytes] for row in rows]
    before = [table.clone() for table in tables]
    bare_loop.bare_loop(tables, make_batches(workload, CPU, 1), tables)(0)()
    assert all(map(torch.equal, tables, before))
    for arguments in ("step small --optimizers rowwise", "dense small --phases forward"):
        assert "bare loop" in milliseconds(command(arguments, "--floor", "--peers")["rows"][0])


def test_autograd_alone_gives_each_table_a_gradient_and_frees_it():
    workload = Workload("two", [Feature(50, 3, 2, 7), Feature(9, 1, 2, 7)])
    ours, seen = DenseEmb(workload, make_weights(workload, CPU)), []
    for table in ours.parameters:
        table.register_post_accumulate_grad_hook(
            lambda t: seen.append((type(t.grad), t.grad.shape))
        )
    call = ours.prepare(*make_batches(workload, CPU, 1))
    skeleton.autograd_alone(ours, call, skeleton.EmptyGradient.like)(0)()
    assert seen == [(skeleton.EmptyGradient, (50, 3)), (skeleton.EmptyGradient, (9, 1))]
    assert ours.table_gradients() == [None, None]


def test_no_two_rows_of_the_tables_are_equal_though_their_values_repeat(monkeypatch):
    monkeypatch.setattr(inputs, "DRAWN_VALUES", 101)
    rows = make_weights(Workload("long", [Feature(101, 8, 1, 1)]), CPU).view(101, 8)
    assert len(rows.unique()) == len(rows.unique(dim=0)) == 101


def test_each_backward_gets_a_gradient_that_is_freed_with_it():
    leaf, gradient, seen = torch.zeros(3, requires_grad=True), torch.arange(3.0), []

    def forward(_):
        output = 2 * leaf
        output.register_hook(lambda given: seen.append(weakref.ref(given)))
        return [output]

    work = loss.training(forward, [(None, [gradient])])(0)
    work()
    assert leaf.grad.tolist() == [0, 2, 4]
    assert seen[0]() is None


def test_getting_a_batch_ready_is_off_the_clock(monkeypatch):
    clock = [0.0]

    def wait(seconds):
        clock[0] += seconds

    def slow_to_get_ready(turn):
        wait(100)
        return lambda: wait(1)

    monkeypatch.setattr(Stopwatch, "_now", lambda self: clock[0])
    steps = {"one": slow_to_get_ready, "two": in_turn(wait, [[2]])}
    assert Stopwatch(CPU, budget=0, rounds=3).medians(steps) == {"one": 1, "two": 2}


def test_only_short_calls_are_warmed_up_in_every_round():
    warmed = {"short": [], "long": []}

    def burst(name, seconds):
        return lambda turn, calls, warms_up: warmed[name].append(warms_up) or seconds

    bursts = {"short": burst("short", 0.09), "long": burst("long", 0.11)}
    Stopwatch(CPU, budget=0, rounds=2).take_turns(bursts)
    assert warmed == {"short": [True, True, True], "long": [True, False, False]}


def test_the_brief_report_has_a_column_for_each_workload_and_marks_losses():
    forward = [
        Row("Forward", "a", {"ours ms": 0.5, "torch ms": 0.25, OVER_PEER: 0.5}),
        Row("Forward", "b", {"ours ms": 128.0, "torch ms": 1024.0, OVER_PEER: 8.0}),
    ]
    tables = {"Forward": forward, "Step": [Row("Step", "b", {"ours ms": 2.0, "over floor": 0.5})]}
    assert [table.replace(" ", "").split("\n")[2:] for table in brief_tables(tables)] == [
        ["|Forward|0.50|128|8.0|", "|Step|-|2.0|2.0|"],
        ["|Forward|**0.50**|8.00|2.00|"],
        ["|Step|-|0.50|0.50|"],
    ]


def test_the_processor_is_named_with_its_numbers():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\npower management:\n"
    assert describe_processor(2 * cpuinfo) == "AMD EPYC (family 25, model 17)"


@pytest.mark.parametrize(("name", "start"), [("chart.svg", b"<?xml"), ("chart.png", b"\x89PNG")])
def test_chart(command, tmp_path, name, start):
    pytest.importorskip("matplotlib")
    command("dense small --peers torch --chart", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dlmr", "no workload dlmr"),
        ("--device cuda:99", "no device cuda:99"),
        ("--tables 8,100,0,1,4", "five positive integers"),
        ("--scale 0", "a positive number"),
        ("--weighted", "needs --tables"),
        ("--tables 1,9,4,2,8 --mode max --weighted", "MAX takes no sample weights"),
        ("--json absent/results.json", "a folder that exists"),
        ("--drop-ins", "unrecognized arguments"),
        ("--against absent", "the python/ folder"),
        ("--chart chart.gif", ".svg or a .png"),
    ],
)
def test_bad_options_are_refused_before_any_work(capsys, arguments, message):
    with pytest.raises(SystemExit):
        parse_options(["step", *arguments.split()])
    assert message in capsys.readouterr().err


class WrongOutput(DenseEmb):
    def forward(self, call):
        return [output + 0.01 for output in super().forward(call)]


class NanOutput(DenseEmb):
    def forward(self, call):
        return [output + math.nan for output in super().forward(call)]


class GradientInUnusedRows(DenseEmb):
    def table_gradients(self):
        return [gradient + 1e-20 for gradient in super().table_gradients()]


class WrongTableGradient(DenseEmb):
    def table_gradients(self):
        return [gradient * 1.01 for gradient in super().table_gradients()]


class NoSampleWeightGradient(DenseEmb):
    def forward(self, call):
        indices, offsets, weights, _ = call.arguments
        return [self.module(indices, offsets, weights.detach())]


@pytest.mark.parametrize(
    ("contender", "result"),
    [
        (WrongOutput, "output"),
        (NanOutput, "output"),
        (GradientInUnusedRows, "table gradient"),
        (WrongTableGradient, "table gradient"),
        (NoSampleWeightGradient, "sample-weight gradient"),
    ],
)
def test_a_wrong_result_of_ours_ends_the_run(command, monkeypatch, contender, result):
    monkeypatch.setattr(dense, "CONTENDERS", [contender])
    with pytest.raises(SystemExit, match=f"dense_emb's {result}"):
        command(f"dense {WEIGHTED}")


def test_a_wrong_peer_is_left_out(command, monkeypatch):
    class WrongPeer(WrongOutput):
        name, rivals = "fbgemm", ()

    monkeypatch.setattr(dense, "CONTENDERS", [DenseEmb, TorchLoop, WrongPeer])
    results = command(f"dense {WEIGHTED} --phases forward")
    assert [*milliseconds(results["rows"][0])] == ["dense_emb", "torch"]
    assert "fbgemm is left out: fbgemm's output" in results["notes"][0]


def test_the_floor_counts_a_repeated_row_once():
    workload = Workload("tiny", [Feature(rows=10, width=4, bag_length=2, batch_size=2)])
    bags = Bags(torch.tensor([7, 7, 7, 2]), torch.tensor([0, 2, 4]), None, torch.ones(2, 4))
    inputs, used_rows, output, table = (4 + 3) * 8, 2 * 16, 2 * 16, 10 * 16
    backward = 2 * inputs + used_rows + output, output + table
    assert least_traffic(workload, [bags]) == {
        "forward": Traffic(inputs + used_rows, output),
        "backward": Traffic(*backward),
        "step": Traffic(*backward, updated=3 * table),
    }
    assert least_update_traffic(workload, [bags], lambda width: width) == Traffic(
        backward[0], output, updated=2 * (used_rows + 2 * 4)
    )


@pytest.mark.parametrize("uniform", [False, True])
def test_ids_and_bag_lengths_follow_their_distributions(uniform):
    workload = Workload("ids", [Feature(100, 1, 10, 20_000)], poisson=True, uniform=uniform)
    (first,), (second,) = make_batches(workload, CPU, 2)
    popularity = torch.arange(1, 101) ** (0.0 if uniform else -1.05)
    shares = first.ids.bincount().sort(descending=True).values / len(first.ids)
    torch.testing.assert_close(shares, popularity / popularity.sum(), rtol=0.15, atol=0)
    lengths = first.offsets.diff().double()
    assert [lengths.mean().item(), lengths.var().item()] == pytest.approx([10, 10], rel=0.05)
    assert not torch.equal(first.ids[:100], second.ids[:100])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_sees_what_a_step_has_already_freed():
    assert peak_bytes(in_turn(lambda: torch.ones(2**24).sum()), CPU) == pytest.approx(
        2**26, rel=0.1
    )
