"""The streaming example learns from raw ids, and resumes bit for bit."""

import sys

import torch
from example_runs import CHECKOUT, figures, run_example

sys.path.append(str(CHECKOUT / "examples"))

from streaming_data import Rating, read_ratings


def test_a_run_that_stops_and_resumes_ends_with_the_same_bits(tmp_path):
    whole, parts = (["--checkpoint", tmp_path / name] for name in ("whole", "parts"))
    output = run_example("streaming.py", *whole)
    dynamic, hashed = figures("AUC", output)
    assert min(dynamic, hashed) > 0.65
    assert "Stopped after period 4" in run_example("streaming.py", *parts, "--stop-after", "4")
    resumed = run_example("streaming.py", *parts)
    assert "period 4:" not in resumed
    assert "Final version" in resumed
    assert output.endswith(resumed)

    first, second = torch.load(whole[1]), torch.load(parts[1])
    for saved in first, second:
        saved["optimizer"] = saved["optimizer"]["state"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_ratings_come_in_time_order_with_their_raw_ids(tmp_path):
    (tmp_path / "movies.csv").write_text("movieId,title,genres\n50,Fifty,Comedy|Drama\n")
    (tmp_path / "ratings.csv").write_text(
        "userId,movieId,rating,timestamp\n3,50,3.5,100\n3,9,4.0,20\n8,50,5,50\n"
    )
    genres = ["comedy", "drama"]
    expected = [Rating(3, 9, [], True), Rating(8, 50, genres, True), Rating(3, 50, genres, False)]
    assert read_ratings(tmp_path) == expected
