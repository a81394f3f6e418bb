"""Full disks, damaged files, second writers and crashes."""

import os
import resource
import shutil

import pytest
import torch
from processes import run_script
from table_files import (
    WITH_OPTIMIZERS,
    assert_same,
    build,
    contents,
    make_saved,
    optimizer_for,
    state_of,
    train,
)

import dense_emb
from dense_emb import TableFiles

TABLE, STATE = "bags.items_weight.safetensors", "bags.items_weight.optimizer.safetensors"


def assert_refused(folder, error, words, model=None, modes=("r", "r+")):
    model, before = model or build(), contents(folder)
    for mode in modes:
        with pytest.raises(error, match=words):
            TableFiles(model, folder, mode)
        assert all(table.is_meta for table in model.bags.parameters())
        assert contents(folder) == before


def test_a_table_larger_than_the_disk_is_refused_and_leaves_nothing(tmp_path):
    width = 2 * shutil.disk_usage(tmp_path).total // 2**20
    bags = dense_emb.EmbeddingBags({"t": dense_emb.Table(2**20, width)}, device="meta")
    with pytest.raises(OSError, match=r"needs [\d,]+ bytes, but the disk has"):
        TableFiles(bags, tmp_path / "new", "x")
    assert not list(tmp_path.iterdir())
    assert bags.t_weight.is_meta


def test_blocks_are_reserved_and_a_reservation_that_fails_leaves_nothing(tmp_path):
    tables = {"small": dense_emb.Table(4, 4), "large": dense_emb.Table(1000, 64)}
    bags = dense_emb.EmbeddingBags(tables, device="meta")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def refused(call):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot reserve"):
                call()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    refused(lambda: TableFiles(bags, tmp_path, "x"))
    assert not list(tmp_path.iterdir())
    with TableFiles(bags, tmp_path, "x"):
        before = contents(tmp_path)
        refused(lambda: dense_emb.optim.Adagrad([{"params": p} for p in bags.parameters()]))
        assert contents(tmp_path) == before

    path = tmp_path / "large_weight.safetensors"
    size = path.stat().st_size
    os.truncate(path, 4096)
    os.truncate(path, size)  # a hole, as a copy may have
    with TableFiles(bags, tmp_path, "r+"):
        assert path.stat().st_blocks * 512 >= size


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"0", "truncated or damaged"),
        (lambda data: data[:100], "damaged"),
        (lambda data: b"", "half made"),
        (lambda data: bytes(4096) + data[4096:], "half made"),
        (lambda data: b"some other file" * 1000, "not made by"),
        (lambda data: data.replace(b'"dense_emb": "1"', b'"dense_emb": "2"'), "this version"),
    ],
)
def test_damaged_files_are_refused(tmp_path, damage, words):
    make_saved(tmp_path)
    (tmp_path / STATE).write_bytes(damage((tmp_path / STATE).read_bytes()))
    model, before = build(), contents(tmp_path)
    with TableFiles(model, tmp_path, "r+"), pytest.raises(ValueError, match=words):
        optimizer_for(model)
    assert contents(tmp_path) == before
    (tmp_path / TABLE).write_bytes(damage((tmp_path / TABLE).read_bytes()))
    assert_refused(tmp_path, ValueError, words)


def test_files_of_another_model_are_refused(tmp_path):
    make_saved(tmp_path)
    assert_refused(tmp_path, ValueError, r"shape=\[301, 8\], but .*\[300, 8\]", build(rows=300))
    assert_refused(tmp_path, ValueError, "dtype=torch.float16", build(dtype=torch.float16))
    assert_refused(tmp_path, ValueError, "hashed=False, but", build(hashed=True))
    assert_refused(tmp_path, ValueError, "padding_idx=2, but", build(padding_idx=None))
    assert_refused(tmp_path, FileExistsError, "mode 'r", modes=["x"])
    assert_refused(tmp_path, ValueError, "mode is 'w'", modes=["w"])
    with pytest.raises(FileNotFoundError, match="same module"):
        TableFiles(build().bags, tmp_path, "r+")
    (tmp_path / "bags.a%2Fb_weight.safetensors").replace(tmp_path / TABLE)
    assert_refused(tmp_path, ValueError, "must hold 'bags.items_weight'")


def test_another_rule_needs_the_old_state_deleted(tmp_path):
    make_saved(tmp_path, "Adagrad")
    model = build()
    with TableFiles(model, tmp_path, "r+"):
        before = contents(tmp_path)
        with pytest.raises(ValueError, match=r"state of Adagrad, but .* delete the file"):
            optimizer_for(model, "SparseAdam")
        assert contents(tmp_path) == before
        for path in tmp_path.glob("*.optimizer.*"):
            path.unlink()
        assert optimizer_for(model, "SparseAdam").state[model.bags.items_weight]["step"] == 0


@pytest.mark.parametrize("loads_first", [False, True])
def test_lost_state_is_not_replaced_by_fresh_state_unnoticed(tmp_path, loads_first):
    make_saved(tmp_path)
    (tmp_path / STATE).unlink()
    model = build()
    with TableFiles(model, tmp_path, "r+") as files:
        saved = files.load() if loads_first else None
        optimizer = optimizer_for(model)
        with pytest.raises(ValueError, match="no longer holds"):
            optimizer.load_state_dict((saved or files.load())["optimizer"])


def test_a_writer_has_the_folder_alone(tmp_path):
    make_saved(tmp_path)
    with TableFiles(build(), tmp_path, "r+"):
        assert_refused(tmp_path, BlockingIOError, "another TableFiles")
    with TableFiles(build(), tmp_path, "r"):
        assert_refused(tmp_path, BlockingIOError, "another TableFiles", modes=["r+"])


def test_a_fork_neither_steps_nor_closes_and_exit_closes(tmp_path):
    run_script(
        f"""
        import os, unittest
        raises = unittest.TestCase().assertRaisesRegex
        torch.set_num_threads(1)
        table = dense_emb.Embedding(4, 4)
        files = dense_emb.TableFiles(table, {str(tmp_path)!r}, "x")
        optimizer = dense_emb.optim.SGD(table.parameters())
        table(torch.tensor([1])).sum().backward()
        if os.fork() == 0:
            with raises(ValueError, "forked"):
                optimizer.step()
            files.close()
            os._exit(0)
        assert os.wait()[1] == 0
        with raises(BlockingIOError, "another"):
            dense_emb.TableFiles(dense_emb.Embedding(4, 4), {str(tmp_path)!r})
        optimizer.step()
        files.save("last")
    """,
        imported=WITH_OPTIMIZERS,
    )
    with TableFiles(dense_emb.Embedding(4, 4), tmp_path) as files:
        assert files.load() == "last"


CHANGES = {
    "a step": train,
    "by hand": lambda model, _: model.bags.items_weight.detach()[3].zero_(),
    "through data": lambda model, _: model.bags.items_weight.data[3].zero_(),
    "a load": lambda model, _: model.load_state_dict(build("cpu").state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_last_save_is_noticed_until_the_next(tmp_path, change):
    make_saved(tmp_path)
    os.utime(tmp_path / TABLE, (0, 0))  # a coarse clock may not have ticked since
    model = build()
    with TableFiles(model, tmp_path, "r+"):
        CHANGES[change](model, optimizer_for(model))
    assert_refused(tmp_path, RuntimeError, "allow_unsaved")
    TableFiles(build(), tmp_path, "r+", allow_unsaved=True).close()
    assert_refused(tmp_path, RuntimeError, "allow_unsaved")
    with TableFiles(build(), tmp_path, "r+", allow_unsaved=True) as files:
        files.save({})
    TableFiles(build(), tmp_path).close()


def test_loading_the_checkpoint_is_no_change_and_nor_is_anything_after_close(tmp_path):
    make_saved(tmp_path)
    model, before = build(), contents(tmp_path)
    with TableFiles(model, tmp_path, "r+") as files:
        optimizer = optimizer_for(model)
        model.load_state_dict(files.load()["model"])
        optimizer.load_state_dict(files.load()["optimizer"])
    model.bags.items_weight.detach().zero_()
    optimizer.state[model.bags.items_weight]["sum"].zero_()
    for refused in lambda: train(model, optimizer), lambda: files.save({}), files.load:
        with pytest.raises(ValueError, match="closed"):
            refused()
    assert contents(tmp_path) == before


def test_a_save_that_fails_keeps_the_last_checkpoint(tmp_path):
    make_saved(tmp_path)
    model = build()
    with TableFiles(model, tmp_path, "r+") as files:
        before = contents(tmp_path)
        with pytest.raises(Exception, match=r"pickle|local object"):
            files.save(state_of(model, optimizer_for(model)) | {"bad": lambda: 0})
        assert contents(tmp_path) == before


def test_a_kill_in_a_step_leaves_each_element_as_before_or_after_it(tmp_path):
    """Each step takes 1 from every element. The trainer is paused until it is caught within one."""
    run_script(
        f"""
        import os, signal, struct, time
        torch.set_num_threads(1)
        folder, rows = {str(tmp_path)!r}, 2**16
        ready, tell = os.pipe()
        if (trainer := os.fork()) == 0:
            signal.alarm(60)
            table = dense_emb.Embedding.from_pretrained(torch.zeros(rows, 32), freeze=False)
            files = dense_emb.TableFiles(table, folder, "x")
            optimizer = dense_emb.optim.SGD(table.parameters(), lr=1)
            files.save(optimizer.state_dict())
            os.write(tell, b"1")
            while True:
                table(torch.arange(rows)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        os.close(tell)
        try:
            assert os.read(ready, 1)
            file = os.open(folder + "/weight.safetensors", os.O_RDONLY)
            while os.pread(file, 4, 4096) == os.pread(file, 4, 4092 + rows * 128):
                os.kill(trainer, signal.SIGCONT)
                time.sleep(0.002)
                os.kill(trainer, signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(trainer, os.WUNTRACED)[1])
        finally:
            os.kill(trainer, signal.SIGKILL)
        os.wait()
        """,
        imported=WITH_OPTIMIZERS,
    )
    table = dense_emb.Embedding(2**16, 32, device="meta")
    for mode in "r", "r+":
        with pytest.raises(RuntimeError, match="crashed"):
            TableFiles(table, tmp_path, mode)
    with TableFiles(table, tmp_path, "r+", allow_unsaved=True) as files:
        after, before = table.weight.unique().tolist()
        assert after == before - 1
        steps = dense_emb.optim.SGD(table.parameters()).state[table.weight]["step"]
        assert steps in (-before, -after)
        assert files.load()["state"][0]["step"] == 0


@pytest.mark.parametrize("change", CHANGES)
def test_load_does_not_pass_changed_tables_off_as_the_saved_ones(tmp_path, change):
    make_saved(tmp_path)
    os.utime(tmp_path / TABLE, (0, 0))
    model = build()
    with TableFiles(model, tmp_path, "r+") as files:
        CHANGES[change](model, optimizer := optimizer_for(model))
        with pytest.raises(RuntimeError, match=r"changed since it was saved.*copy_to"):
            files.load()
        files.save(state_of(model, optimizer))
        assert files.load()["model"]["bags.items_weight"].equal(model.bags.items_weight)


def test_a_save_or_load_that_lacks_its_file_or_folder_says_so(tmp_path):
    model = build()
    with TableFiles(model, tmp_path, "x") as files:
        with pytest.raises(FileNotFoundError, match="tables need no load"):
            files.load()
        with pytest.raises(FileExistsError, match="each copy needs a new folder"):
            files.save("first", copy_to=tmp_path)
        optimizer = optimizer_for(model)
        (tmp_path / STATE).unlink()
        with pytest.raises(FileNotFoundError, match=STATE):
            files.save(state_of(model, optimizer))
        assert files.load() == "first"


@pytest.mark.parametrize("saves", [False, True])
def test_a_writer_frees_the_folder_when_its_last_table_is_dropped(tmp_path, saves):
    model = build()
    files = TableFiles(model, tmp_path, "x")
    train(model, optimizer_for(model))
    if saves:
        files.save({})
    del files
    assert_refused(tmp_path, BlockingIOError, "another TableFiles", modes=["r"])
    rows = model.bags.items_weight.detach()
    expected = rows.clone()
    del model
    with TableFiles(model := build(), tmp_path, allow_unsaved=not saves):
        rows.zero_()
        assert model.bags.items_weight.equal(expected)
    assert (tmp_path / "unsaved").exists() != saves


def test_an_optimizer_in_memory_takes_a_copy_of_the_files_state(tmp_path):
    twin, before = make_saved(tmp_path), contents(tmp_path)
    model, optimizer = build(), optimizer_for(twin)
    with TableFiles(model, tmp_path, "r+") as files:
        optimizer.load_state_dict(files.load()["optimizer"])
        train(twin, optimizer)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("steps", [0, 3])
def test_a_distributed_checkpoint_restores_the_count_of_steps(tmp_path, steps):
    import torch.distributed.checkpoint as dcp

    twin = build("cpu")
    train(twin, twins_optimizer := optimizer_for(twin, "SparseAdam"))
    dcp.save(state_of(twin, twins_optimizer), checkpoint_id=tmp_path / "checkpoint")
    model = build()
    with TableFiles(model, tmp_path / "files", "x"):
        train(model, optimizer := optimizer_for(model, "SparseAdam"), range(steps))
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path / "checkpoint")
        optimizer.load_state_dict(state["optimizer"])
        train(model, optimizer)
        train(twin, twins_optimizer)
        assert_same(model, twin)
        assert_same(optimizer, twins_optimizer)


def test_a_tie_to_a_module_that_was_left_out_is_not_broken_unnoticed(tmp_path):
    given, left_out = dense_emb.Embedding(4, 4), dense_emb.EmbeddingBag(4, 4)
    left_out.weight = given.weight
    with TableFiles(given, tmp_path, "x"):
        optimizer = dense_emb.optim.SGD([given.weight, left_out.weight])
        with pytest.raises(RuntimeError, match="a model that holds both"):
            left_out(torch.tensor([[1]])).sum().backward()
        optimizer.step()
        assert left_out.weight.equal(given.weight)
