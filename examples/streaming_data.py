"""Ratings in time order, with raw ids, from a MovieLens folder or generated in the same form."""

from pathlib import Path
from typing import NamedTuple

from csv_reader import integer, read_csv, words
from movielens_data import generate_log, stars


class Rating(NamedTuple):
    user: int
    movie: int
    genres: list[str]
    liked: bool


def read_ratings(folder: Path) -> list[Rating]:
    """Reads movies.csv and ratings.csv. A movie that is not listed has no genres."""
    genres = dict(read_csv(folder / "movies.csv", movieId=integer, genres=words))
    ratings = read_csv(
        folder / "ratings.csv", timestamp=integer, userId=integer, movieId=integer, rating=stars
    )
    return [
        Rating(user, movie, genres.get(movie, []), given >= 4)
        for _, user, movie, given in sorted(ratings)
    ]


def generate_ratings() -> list[Rating]:
    """Users join one after another, and each stays for a while."""
    log = generate_log(user_count=40, movie_count=1000)
    timed = [
        (5 * user + place, user, click)
        for user, clicks in enumerate(log.clicks)
        for place, click in enumerate(clicks)
    ]
    return [
        Rating(user << 40, movie << 40, [f"genre {genre}" for genre in log.genres[movie]], liked)
        for _, user, (movie, liked) in sorted(timed)
    ]
