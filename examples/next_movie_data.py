"""Each user's ratings in order, from a MovieLens folder or generated in the same form."""

import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from csv_reader import integer, read_csv
from movielens_data import stars

STARS = 10  # from half a star to five


class Rating(NamedTuple):
    """Both are numbered from 0."""

    movie: int
    stars: int


def read_histories(folder: Path) -> list[list[Rating]]:
    """Reads ratings.csv."""
    ratings = read_csv(
        folder / "ratings.csv", userId=integer, timestamp=integer, movieId=integer, rating=stars
    )
    # Many ratings share their second. In the file's order, by movie, they would be easy to guess.
    ratings = random.Random(0).sample(sorted(ratings), len(ratings))
    movies: dict[int, int] = {}
    histories = defaultdict(list)
    for user, _, movie, given in sorted(ratings, key=lambda rating: rating[:2]):
        histories[user].append(Rating(movies.setdefault(movie, len(movies)), round(2 * given) - 1))
    return list(histories.values())


def generate_histories(users: int = 400, movies: int = 600, genres: int = 20) -> list[list[Rating]]:
    """A user favours popular movies, and stays with a genre until one gets a star or less."""
    rng = random.Random(0)

    def one_user() -> list[Rating]:
        genre = rng.randrange(genres)
        given: dict[int, int] = {}
        for _ in range(60):
            of_genre = range(genre, movies, genres)
            (movie,) = rng.choices(of_genre, [1 / (movie + 100) for movie in of_genre])
            if given.setdefault(movie, rng.randrange(STARS)) < 2:
                genre = rng.randrange(genres)
        return [Rating(*rating) for rating in given.items()]

    return [one_user() for _ in range(users)]
