"""The benchmark's smaller subcommands run. No test here judges a time."""

import functools
import json
import sys

import pytest
import torch
from example_runs import CHECKOUT

import dense_emb

sys.path.append(str(CHECKOUT))

from benchmarks import workloads
from benchmarks.main import main


def test_every_form_of_ids_is_timed(capsys):
    pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    from benchmarks.commands import pack

    main(["pack", "--quick"])
    output = capsys.readouterr().out
    assert all(f"| {name} " in output for name, *_ in pack.FORMS)


def test_unpooled_lookups_are_timed_only_if_they_are_right(monkeypatch, capsys):
    main(["embedding", "--quick", "--floor"])
    output = capsys.readouterr().out
    assert output.count("Speed-up over output and calls") == 1
    assert all(output.count(f"| {each.name} ") == 3 for each in workloads.unpooled(False))

    monkeypatch.setattr(dense_emb.Embedding, "forward", lambda self, ids: self.weight[ids.flip(0)])
    with pytest.raises(SystemExit, match="Wrong result"):
        main(["embedding", "--quick"])


def test_sequences_are_timed_only_if_they_are_right(monkeypatch, capsys):
    main(["sequences", "--quick", "narrow"])
    output = capsys.readouterr().out
    assert output.count("| narrow ") == 5
    assert "is off by" not in output  # a peer would be left out

    monkeypatch.setattr(dense_emb.optim.SGD, "step", lambda self: None)
    with pytest.raises(SystemExit, match=r"Wrong result.*update"):
        main(["sequences", "--quick", "narrow"])


def test_quantized_tables_are_timed_only_if_they_are_right(monkeypatch, capsys):
    main(["quantized", "--quick", "many", "text"])
    output = capsys.readouterr().out
    assert output.count("| text ") == output.count("Speed-up over the faster peer") == 2
    assert "is off by" not in output  # a peer would be left out

    inexact = functools.partial(dense_emb.quantize, output_dtype=torch.bfloat16)
    monkeypatch.setattr(dense_emb, "quantize", inexact)
    with pytest.raises(SystemExit, match="Wrong result"):
        main(["quantized", "--quick", "many"])


def test_the_stages_of_a_dense_and_of_a_lazy_step_are_timed(capsys):
    main(["overhead", "--quick"])
    dense, lazy = capsys.readouterr().out.split("### A lazy step")
    assert "autograd alone ms" in dense
    assert "forward and backward ms" in lazy


def test_a_combined_optimizer_is_timed_beside_its_members(capsys):
    main(["combined", "--quick", "small"])
    assert capsys.readouterr().out.count("| Combined ms | its members ms |") == 2


def test_distributed_steps_agree_and_their_traffic_is_counted(tmp_path):
    path = tmp_path / "figures.json"
    shape = "--tables", "1,5000,4,2,8", "1,5,4,2,8"
    main(["distributed", "--quick", "--scale", "1", "--json", str(path), *shape])
    times, sent = (row["figures"] for row in json.loads(path.read_text())["rows"])
    assert times["sharded / alone"] == times["sharded ms"] / times["alone ms"]
    assert (sent["replicated collectives"], sent["sharded collectives"]) == (2, 5)
    assert 8 * 4 * 4 < sent["replicated MiB"] * 2**20 < 2000


def test_sharded_steps_agree_with_torchrecs_and_are_timed(capfd):
    pytest.importorskip("torchrec")
    main(["sharded", "small", "--quick", "--fused", "sgd", "rowwise"])
    output = capfd.readouterr().out
    assert "2 ranks on gloo" in output
    assert output.count("| small ") == output.count("| torchrec ms |") == 2


def test_changes_are_timed_only_if_they_are_right(monkeypatch, capsys):
    main(["changes", "--quick", "small"])
    output = capsys.readouterr().out
    assert "| small " in output and "| dynamic " in output
    monkeypatch.setattr(dense_emb, "apply_changes", lambda *_: 0)
    with pytest.raises(SystemExit, match="Wrong result"):
        main(["changes", "--quick", "small"])
