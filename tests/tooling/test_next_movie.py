"""The sequence example learns, and reads its ratings in order."""

import sys

import pytest
from example_runs import CHECKOUT, figures, run_example

sys.path.append(str(CHECKOUT / "examples"))

from next_movie_data import Rating, read_histories


def test_it_beats_the_most_popular_movies():
    pytest.importorskip("lightning")
    output = run_example("next_movie.py", "--epochs", "2")
    (attention,), (popular,) = figures("attention", output), figures("most popular", output)
    assert attention >= 2 * popular > 0


def test_ratings_are_ordered_by_time(tmp_path):
    lines = "userId,movieId,rating,timestamp\n3,5,3.5,100\n3,9,5.0,20\n1,9,0.5,50\n"
    (tmp_path / "ratings.csv").write_text(lines)
    assert read_histories(tmp_path) == [[Rating(0, 0)], [Rating(0, 9), Rating(1, 6)]]
