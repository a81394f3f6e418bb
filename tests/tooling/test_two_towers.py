"""The two-tower example learns, never sees what it is tested on, and never misreads its files."""

import sys

import pytest
from example_runs import CHECKOUT, data_folder, figures, run_example

pytest.importorskip("numpy")
pytest.importorskip("pyarrow")
sys.path.append(str(CHECKOUT / "examples"))

from two_towers_data import make_samples, read_log

RATINGS = [(7, 10 * movie, 100 - movie) for movie in range(30)] + [(2**63 - 1, 290, 500)]
FILES = {
    "ratings.csv": "userId,movieId,timestamp\n" + "".join(f"{u},{m},{t}\n" for u, m, t in RATINGS),
    "movies.csv": "movieId,title,genres\n280,Two,Drama\n290,One,Comedy|Drama\n",
    "tags.csv": "movieId,tag\n290,Café noir\n290,NA\n",
}


def read(folder, change=str, delimiter=",", encoding="utf-8"):
    for name, text in FILES.items():
        (folder / name).write_bytes(change(text).encode(encoding))
    return [table.to_pylist() for table in make_samples(read_log(folder, delimiter))]


@pytest.mark.parametrize("data", [None, "ml-latest-small"])
def test_it_beats_popularity(data):
    folder = [data_folder(data)] if data else []
    output = run_example("two_towers.py", *folder, "--epochs", "1")
    (towers,), (popular,) = figures("two towers", output), figures("most popular", output)
    assert towers > 1.5 * popular > 0


def test_a_history_holds_only_earlier_movies_of_its_user(tmp_path):
    catalogue, train, test = read(tmp_path)
    assert catalogue[:3] == [
        {"movie": 0, "genres": ["comedy", "drama"], "tags": ["cafe\u0301 noir", "na"]},
        {"movie": 1, "genres": ["drama"], "tags": None},
        {"movie": 2, "genres": None, "tags": None},
    ]
    assert [sample["movie"] for sample in train] == list(range(25))
    assert [sample["movie"] for sample in test] == [*range(25, 30), 0]
    for sample in train + test:
        assert sample["history"] == list(range(sample["movie"]))[-20:]


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "change": lambda text: text.replace("\n", "\r\n\r\n")},
        {"delimiter": ";", "change": lambda text: text.replace(",", ";")},
        {"change": lambda text: text.upper().replace(",", ", ") + "  \n"},
        {"change": lambda text: text + "," * text.split("\n")[0].count(",")},
        {"change": lambda text: text.replace("Café noir", '"Cafe\u0301\xa0noir"')},
        {"change": lambda text: text.replace(",Café noir", ', "Café noir"')},
        {"change": lambda text: text.replace("290,NA", "290,NA\n280,")},
        {"change": lambda text: text.replace("7,10,", "7.0,10.0,")},
    ],
    ids=[
        "windows",
        "semicolons",
        "capitals-and-spaces",
        "empty-row",
        "unicode",
        "space-before-quote",
        "blank-tag",
        "whole-floats",
    ],
)
def test_files_may_be_saved_in_other_ways(tmp_path, options):
    assert read(tmp_path, **options) == read(tmp_path)


def test_curly_quotes_make_no_other_tag(tmp_path):
    catalogue, _, _ = read(tmp_path, lambda text: text.replace("NA", "It\u2019s \u201cnew\u201d"))
    assert catalogue[0]["tags"][1] == 'it\'s "new"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda text: text.replace(",", ";")}, "ratings.csv.*separated by ','"),
        (
            {"change": lambda text: text.replace("7,10,", "7,,")},
            "ratings.csv, line 3: movieId is empty",
        ),
        ({"change": lambda text: text.replace("7,10,", "7,1.5,")}, "ratings.csv.*1.5"),
        ({"change": lambda text: text.replace("7,10,", "7,1.2E+18,")}, r"ratings.csv.*1.2E\+18"),
        ({"change": lambda text: text.split("\n")[0] + "\n"}, "ratings.csv: no rows"),
        ({"change": lambda text: "\n".join(text.split("\n")[:4])}, "Too few ratings"),
        ({"change": lambda text: ""}, "ratings.csv: the file is empty"),
        ({"change": lambda text: text.replace("7,10,", f"7,{2**63},")}, "line 3.*too large"),
        ({"change": lambda text: text.replace("7,10,", f"7,{2**53}.0,")}, "line 3.*too large"),
        ({"encoding": "latin-1"}, "tags.csv.*UTF-8"),
    ],
    ids=[
        "semicolons",
        "empty-cell",
        "fraction",
        "rounded-id",
        "no-rows",
        "few-rows",
        "empty-file",
        "huge-id",
        "inexact-float",
        "latin-1",
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path, **options)
