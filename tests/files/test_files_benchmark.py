"""The benchmark of tables in files runs, and checks its result. No test here judges a time."""

import json
import sys

import pytest
from example_runs import CHECKOUT

from dense_emb._files import tensor_file

sys.path.append(str(CHECKOUT))

from benchmarks.main import main


def test_steps_in_a_file_are_timed_only_if_they_are_right(tmp_path, monkeypatch):
    main(["files", "--quick", "--json", str(tmp_path / "figures.json")])
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["workload"] for row in rows] == ["zipf", "uniform"]
    assert all(row["figures"]["capped / memory"] > 0 for row in rows)

    monkeypatch.setattr(tensor_file, "copy_of", lambda _: lambda piece, _: piece.zero_())
    with pytest.raises(SystemExit, match="Wrong result"):
        main(["files", "--quick", "zipf"])
