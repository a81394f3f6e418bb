"""Arrow tables of who watched what, from a MovieLens folder or generated in the same form."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from csv_reader import integer, read_csv, word, words

HISTORY_LENGTH = 20
TESTED_PER_USER = 5
SCHEMAS = {
    "ratings": pa.schema(dict.fromkeys(["userId", "movieId", "timestamp"], pa.int64())),
    "movies": pa.schema({"movieId": pa.int64(), "genres": pa.list_(pa.string())}),
    "tags": pa.schema({"movieId": pa.int64(), "tag": pa.string()}),
}


def read_log(folder: Path, delimiter: str = ",") -> dict[str, pa.Table]:
    def read(name: str, **columns: Any) -> pa.Table:
        rows = read_csv(folder / f"{name}.csv", delimiter, **columns)
        schema = SCHEMAS[name]
        return pa.table([[row[i] for row in rows] for i in range(len(schema))], schema=schema)

    return {
        "ratings": read("ratings", userId=integer, movieId=integer, timestamp=integer),
        "movies": read("movies", optional="genres", movieId=integer, genres=words),
        "tags": read("tags", optional="tag", movieId=integer, tag=word),
    }


def generate_log(users: int = 400, movies: int = 1000, genres: int = 20) -> dict[str, pa.Table]:
    """Each user favours one genre, and popular movies. A movie is watched only once it is out."""
    rng = np.random.default_rng(0)
    user_ids, movie_ids = rng.integers(2**63, size=users), rng.integers(2**63, size=movies)
    genre, release = rng.integers(genres, size=movies), rng.integers(-500, 1000, size=movies)
    popularity = rng.lognormal(size=movies)
    ratings = []
    for user in user_ids:
        time = rng.integers(1000)
        odds = popularity * (release <= time) * np.where(genre == rng.integers(genres), 30, 1)
        watched = rng.permutation(rng.choice(movie_ids, 30, replace=False, p=odds / odds.sum()))
        ratings += [(user, movie, 100 * time + n) for n, movie in enumerate(watched)]
    tagged = rng.integers(movies, size=movies)
    tags = [f"theme {genre[movie]}.{rng.integers(3)}" for movie in tagged]
    return {
        "ratings": pa.table(list(np.transpose(ratings)), schema=SCHEMAS["ratings"]),
        "movies": pa.table({"movieId": movie_ids, "genres": [[f"genre {g}"] for g in genre]}),
        "tags": pa.table({"movieId": movie_ids[tagged], "tag": tags}),
    }


def make_samples(log: dict[str, pa.Table]) -> tuple[pa.Table, pa.Table, pa.Table]:
    """The catalogue; then samples to train on, oldest first; then each user's last, to test on.

    Movies are numbered as they are first watched, so newer ones are later rows of the catalogue.
    """
    ratings = log["ratings"].sort_by([(c, "ascending") for c in ("timestamp", "userId", "movieId")])
    numbered = ratings["movieId"].combine_chunks().dictionary_encode()
    samples = pa.table(
        {"user": ratings["userId"], "movie": numbered.indices, "time": np.arange(len(ratings))}
    ).sort_by("user")

    # A history is a window on the movies that the user watched just before.
    users, rows = samples["user"].to_numpy(), np.arange(len(samples))
    starts = np.maximum(np.searchsorted(users, users), rows - HISTORY_LENGTH)
    history = pa.ListViewArray.from_arrays(starts, rows - starts, samples["movie"].combine_chunks())
    samples = samples.append_column("history", history)
    tested = rows >= np.searchsorted(users, users, side="right") - TESTED_PER_USER
    if tested.all():
        raise SystemExit(f"Too few ratings: no user has more than {TESTED_PER_USER}.")
    train, test = samples.filter(~tested).sort_by("time"), samples.filter(tested)
    return make_catalogue(log, numbered.dictionary), train, test


def make_catalogue(log: dict[str, pa.Table], movie_ids: pa.Array) -> pa.Table:
    """A movie that movies.csv or tags.csv does not list gets a null, which is an empty bag."""
    movies, tags = log["movies"], log["tags"]
    tags = tags.group_by("movieId", use_threads=False).aggregate([("tag", "list")])
    return pa.table(
        {
            "movie": np.arange(len(movie_ids)),
            "genres": movies["genres"].take(pc.index_in(movie_ids, movies["movieId"])),
            "tags": tags["tag_list"].take(pc.index_in(movie_ids, tags["movieId"])),
        }
    )
