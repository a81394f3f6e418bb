"""The examples learn, on every back end alike, and never misread their data."""

import re
import sys

import pytest
from example_runs import CHECKOUT, data_folder, figures, run_example
from processes import environment_for

sys.path.append(str(CHECKOUT / "examples"))

from movielens_data import Click, ClickLog, make_requests, read_movielens

FILES = {
    "movies.csv": 'movieId,title,genres\n5,"Café, The",Comedy|Drama\n9,Two,Drama\n',
    "tags.csv": 'userId,movieId,tag,timestamp\n1,9,"Slow, long",7\n2,9,"slow, long",8\n',
    "ratings.csv": "userId,movieId,rating,timestamp\n3,5,3.5,100\n3,9,4.0,20\n1,9,0.5,50\n",
}


def test_movielens_auc_at_32_8_and_4_bits():
    output = run_example("movielens_serving.py", data_folder("ml-latest-small"), "--runtimes")
    full, eight, four = figures("AUC", output)
    assert full >= 0.755
    assert full - eight <= 0.002
    assert full - four <= 0.002


def test_generated_click_log_is_learned():
    output = run_example("movielens.py")
    (auc,) = figures("AUC", output)
    assert auc >= 0.8
    assert re.search(r"dense_emb +[\d.]+ ms\n +nn.EmbeddingBag +[\d.]+ ms", output)


def first_losses(*arguments, **environment):
    return figures("loss", run_example("movielens.py", "--steps", "5", *arguments, **environment))


@pytest.fixture(scope="module")
def cpu_losses():
    return first_losses()


@pytest.mark.backends("sim", "gpu")
def test_first_losses_match_the_cpu_kernels(backend, cpu_losses):
    losses = first_losses("--device", backend.device.type, **environment_for(backend))
    assert len(losses) == 5
    assert losses == pytest.approx(cpu_losses, abs=1e-6)


def test_banking77_accuracy():
    (accuracy,) = figures("accuracy", run_example("banking77.py", data_folder("banking77")))
    assert accuracy >= 0.88


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_movielens_files_are_read(tmp_path, encoding, newline):
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_movielens(tmp_path) == ClickLog(
        clicks=[[Click(1, False)], [Click(1, True), Click(0, False)]],
        genres=[[0, 1], [1]],
        tags=[[], [0, 0]],
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("ratings.csv", b",", b";", "line 1: expected the columns .* separated by ','"),
        ("ratings.csv", b"3.5", b"3,5", "line 2: expected 4 cells, not 5"),
        ("ratings.csv", b"3.5", b"nan", "line 2: bad rating 'nan'"),
        ("ratings.csv", b"3.5", b"", "line 2: rating is empty"),
        ("ratings.csv", b"1,9", b"1,8", "line 4: bad movieId '8': not in movies.csv"),
        ("movies.csv", b"9,", b"5,", "line 3: bad movieId '5': listed twice"),
        ("movies.csv", b'The"', b"The", "line 3: unexpected end of data"),
        ("movies.csv", "é".encode(), b"\xe9", "save it as UTF-8"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, name, old, new, message):
    for file, text in FILES.items():
        content = text.encode()
        (tmp_path / file).write_bytes(content.replace(old, new) if file == name else content)
    with pytest.raises(SystemExit, match=f"{name}.*{message}"):
        read_movielens(tmp_path)


def test_the_history_holds_no_click_that_is_scored():
    clicks = [Click(movie, liked=movie % 2 == 0) for movie in range(500)]
    train, test = make_requests(ClickLog([clicks], [], []))
    assert all(request.history == [*range(50, 250, 2)] for request in train + test)
    assert [click for request in train for click in request.clicks] == clicks[250:400]
    assert [click for request in test for click in request.clicks] == clicks[400:]
