"""Tables in files are made, trained, saved and reopened, and give the bits of tables in memory."""

import json
import re
import struct
from pathlib import Path

import pytest
import torch
from processes import run_script
from table_files import (
    RULES,
    WITH_OPTIMIZERS,
    assert_same,
    build,
    contents,
    loss_of,
    make_saved,
    optimizer_for,
    state_of,
    train,
    twin_of,
)
from torch import nn

import dense_emb
from dense_emb import TableFiles
from dense_emb._files import tensor_file


@pytest.mark.backends("cpu-baseline", "portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_reopened_run_goes_on_as_one_in_memory_does(backend, tmp_path, rule, dtype):
    options = {"lr_decay": 0.1, "initial_accumulator_value": 0.5} if "grad" in rule else {}
    model = build(dtype=dtype)
    with TableFiles(model, tmp_path, "x") as files:
        twin = twin_of(model)
        optimizer, twins = (optimizer_for(m, rule, seed=7, **options) for m in (model, twin))
        train(model, optimizer, range(3))
        files.save(state_of(model, optimizer) | {"epoch": (1, [2])})

    model = build(dtype=dtype)
    with TableFiles(model, tmp_path, "r+") as files:
        optimizer, saved = optimizer_for(model, rule), files.load()
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, range(3, 6))
        train(twin, twins, range(6))
        assert_same(model, twin)
        assert_same(optimizer, twins)
        assert saved["epoch"] == (1, [2])


def test_the_state_and_its_count_of_steps_belong_to_the_folder(tmp_path):
    make_saved(tmp_path, "SparseAdam")
    model = build()
    with TableFiles(model, tmp_path, "r+"):
        state = optimizer_for(model, "SparseAdam").state[model.bags.items_weight]
        assert state["step"] == 2
        assert state["exp_avg"].any()


@pytest.mark.parametrize("piece_rows", [1, 100, 301, 302])
def test_first_values_are_drawn_or_kept_piece_by_piece(tmp_path, monkeypatch, piece_rows):
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", piece_rows * 32)
    drawn, kept = build(padding_idx=-1), build("cpu")
    twin = twin_of(kept)
    with TableFiles(drawn, tmp_path / "drawn", "x"), TableFiles(kept, tmp_path / "kept", "x"):
        table = drawn.bags.items_weight.detach()
        assert table.any(1).tolist() == [True] * 300 + [False]
        assert len(table.unique(dim=0)) == 301
        assert abs(table.std() - 0.5) < 0.03
        assert_same(kept, twin)


def test_the_format_is_as_documented(tmp_path):
    twin = make_saved(tmp_path)
    files = contents(tmp_path)
    names = [f"bags.{t}_weight{end}" for t in ("items", "a%2Fb") for end in ("", ".optimizer")]
    assert set(files) == {"checkpoint.pt", *[f"{name}.safetensors" for name in names]}
    assert len(files["checkpoint.pt"]) < twin.bags.items_weight.nbytes / 2

    table, state = files[f"{names[0]}.safetensors"], files[f"{names[1]}.safetensors"]
    ours = {"format": "pt", "dense_emb": "1"}
    assert struct.unpack("<Q", table[:8]) == (4088,)
    assert json.loads(table[8:4096]) == {
        "__metadata__": ours | {"hashed": "false", "padding_idx": "2"},
        "bags.items_weight": {"dtype": "F32", "shape": [301, 8], "data_offsets": [0, 9632]},
    }
    assert [*struct.unpack("<2408f", table[4096:])] == twin.bags.items_weight.flatten().tolist()
    assert json.loads(state[8:4088]) == {
        "__metadata__": ours | {"rule": '"RowwiseAdagrad"'},
        "step": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
        "sum": {"dtype": "F32", "shape": [301], "data_offsets": [8, 1212]},
    }
    assert struct.unpack("<q", state[4088:4096]) == (2,)


def test_safetensors_reads_the_files(tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    twin = make_saved(tmp_path, "SparseAdam")
    table = load_file(tmp_path / "bags.items_weight.safetensors")
    assert table["bags.items_weight"].equal(twin.bags.items_weight)
    assert load_file(tmp_path / "bags.items_weight.optimizer.safetensors")["step"] == 2


@pytest.mark.parametrize("way", ["assign", "to_empty"])
def test_a_meta_model_serves_from_files_that_it_cannot_change(tmp_path, way):
    twin = make_saved(tmp_path)
    for state_file in tmp_path.glob("*.optimizer.*"):
        state_file.unlink()
    before, model = contents(tmp_path), build().to("meta")
    with TableFiles(model, tmp_path) as files, TableFiles(build(), tmp_path):
        table = model.bags.items_weight
        if way == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(files.load()["model"], assign=way == "assign")
        assert model.bags.items_weight is table
        assert not table.requires_grad
        assert loss_of(model) == loss_of(twin)
        table[5] = 1
        for refused in (
            lambda: files.save({}),
            lambda: model.load_state_dict(twin.state_dict()),
            lambda: optimizer_for(model.requires_grad_()),
        ):
            with pytest.raises(ValueError, match="reading only"):
                refused()
    assert contents(tmp_path) == before


def test_a_table_is_frozen_only_while_it_is_open_for_reading(tmp_path):
    model = build()
    model.bags.weights["a/b"].requires_grad_(False)
    for mode in "x", "r", "r+":
        with TableFiles(model, tmp_path, mode):
            assert [p.requires_grad for p in model.bags.parameters()] == [mode != "r", False]


def test_sequences_train_through_a_combined_optimizer(tmp_path):
    tables = {"t": dense_emb.Table(9, 4)}
    for mode, steps in ("x", 1), ("r+", 2):
        model = nn.Sequential(dense_emb.EmbeddingSequences(tables, device="meta"), nn.Linear(4, 1))
        with TableFiles(model, tmp_path, mode) as files:
            ours, others = dense_emb.split_parameters(model)
            members = dense_emb.optim.SparseAdam(ours), torch.optim.Adam(others)
            optimizer = dense_emb.optim.Combined(*members)
            if mode == "r+":
                optimizer.load_state_dict(files.load())
            model[1](model[0](*model[0].pack({"t": [[3, 4]]}))).sum().backward()
            optimizer.step()
            files.save(optimizer.state_dict())
            assert [state["step"] for state in optimizer.state.values()] == [steps] * 3
            assert files.load()["state"][0]["exp_avg"].any(1).nonzero().tolist() == [[3], [4]]


def test_drop_ins_ties_and_selections_share_one_file(tmp_path):
    with torch.device("meta"):
        bags = build().bags
        model = nn.ModuleList([dense_emb.Embedding(9, 4, 1), dense_emb.EmbeddingBag(9, 4), bags])
        model[1].weight, tower = model[0].weight, bags.select(["items"])
        files = TableFiles(model, tmp_path, "x")
    with files:
        assert model[1].weight is model[0].weight
        assert tower.items_weight is bags.items_weight
        before = model[0].weight.detach().clone()
        assert before.any(1).tolist() == [row != 1 for row in range(9)]
        optimizer = dense_emb.optim.SGD(model.parameters(), lr=1)
        (model[0](torch.tensor([3])) + model[1](torch.tensor([[3]]))).sum().backward()
        optimizer.step()
        assert model[0].weight[3].equal(before[3] - 2)
        assert len(list(tmp_path.glob("*weight.safetensors"))) == 3


def test_a_table_is_quantized_from_its_file_and_served_from_another(tmp_path):
    expected, model = dense_emb.quantize(make_saved(tmp_path / "float")), build()
    with TableFiles(model, tmp_path / "float") as files:
        model.load_state_dict(files.load()["model"])
        quantized = dense_emb.quantize(model)
    with TableFiles(quantized, tmp_path / "int8", "x") as files:
        files.save(quantized.state_dict())
    served = dense_emb.quantize(build())
    with TableFiles(served, tmp_path / "int8") as files:
        served.load_state_dict(files.load())
        assert_same(served, expected)
        assert loss_of(served) == loss_of(expected)


def test_a_copy_stays_as_it_was_saved(tmp_path):
    model, restored = build(), build()
    with TableFiles(model, tmp_path / "live", "x") as files:
        optimizer = optimizer_for(model)
        train(model, optimizer)
        files.save(state_of(model, optimizer), copy_to=tmp_path / "copy")
        train(model, optimizer, [2])
        with pytest.raises(FileExistsError):
            files.save({}, copy_to=tmp_path / "copy")
    with TableFiles(restored, tmp_path / "copy", "r+") as files:
        restored.load_state_dict(files.load()["model"])
        train(restored, optimizer_for(restored), [2])
        assert_same(restored.bags, model.bags)


def test_a_view_of_a_table_is_saved_without_the_table(tmp_path):
    model = build(rows=10_000)
    with TableFiles(model, tmp_path, "x") as files:
        files.save(model.bags.items_weight[3:5])
        assert files.load().equal(model.bags.items_weight[3:5])
        assert (tmp_path / "checkpoint.pt").stat().st_size < 10_000


def test_the_mapping_has_no_read_ahead_and_no_huge_pages(tmp_path):
    model = build()
    with TableFiles(model, tmp_path, "x"):
        optimizer_for(model)
        maps = Path("/proc/self/smaps").read_text()
    flags = re.findall(rf"{re.escape(str(tmp_path))}/.*?VmFlags:(.*?)\n", maps, re.DOTALL)
    assert len(flags) == 4
    assert all("rr" in each.split() and "hg" not in each.split() for each in flags)


def test_no_stage_holds_a_table_in_memory(tmp_path):
    run_script(
        f"""
        import re

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        def run(folder, rows):
            for mode in "x", "r+":
                bags = dense_emb.EmbeddingBags({{"t": dense_emb.Table(rows, 64)}}, device="meta")
                with dense_emb.TableFiles(bags, folder, mode) as files:
                    optimizer = dense_emb.optim.Adagrad(bags.parameters())
                    if mode == "r+":
                        bags.load_state_dict(files.load()[0], assign=True)
                        optimizer.load_state_dict(files.load()[1])
                    bags(*bags.pack({{"t": torch.randint(rows, (50,))}})).sum().backward()
                    optimizer.step()
                    files.save([bags.state_dict(), optimizer.state_dict()])

        run({str(tmp_path / "small")!r}, 2**14)
        before = peak()
        run({str(tmp_path / "large")!r}, 2**18)
        assert peak() - before < 2**24, peak() - before  # a quarter of the table
    """,
        imported=WITH_OPTIMIZERS,
    )
    for path in tmp_path.glob("large/*"):
        path.unlink()
