"""Ranking requests, from a MovieLens folder or from a generated click log of the same form."""

import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from csv_reader import integer, read_csv, word, words

HISTORY_LENGTH = 100
MOVIES_PER_REQUEST = 16


class Click(NamedTuple):
    movie: int
    liked: bool


@dataclass
class ClickLog:
    """Users, movies, genres and tags are each numbered from 0."""

    clicks: list[list[Click]]  # by user, oldest first
    genres: list[list[int]]  # by movie
    tags: list[list[int]]  # by movie


@dataclass
class Request:
    """One user, the movies that they liked before, and the movies to score."""

    user: int
    history: list[int]
    clicks: list[Click]


def stars(text: str) -> float:
    if not 0.5 <= float(text) <= 5:
        raise ValueError("expected 0.5 to 5 stars")
    return float(text)


def read_movielens(folder: Path) -> ClickLog:
    """Reads movies.csv, tags.csv and ratings.csv. Four stars or more count as a like."""
    movies: dict[int, int] = {}

    def new_movie(text: str) -> int:
        if integer(text) in movies:
            raise ValueError("listed twice")
        return movies.setdefault(integer(text), len(movies))

    def known_movie(text: str) -> int:
        if integer(text) not in movies:
            raise ValueError("not in movies.csv")
        return movies[integer(text)]

    listing = read_csv(folder / "movies.csv", movieId=new_movie, genres=words)
    tags: list[list[str]] = [[] for _ in movies]
    for movie, tag in read_csv(folder / "tags.csv", optional="tag", movieId=known_movie, tag=word):
        tags[movie].append(tag)
    ratings = read_csv(
        folder / "ratings.csv", userId=integer, timestamp=integer, movieId=known_movie, rating=stars
    )
    clicks = defaultdict(list)
    for user, _, movie, rating in sorted(ratings):
        clicks[user].append(Click(movie, rating >= 4))
    genres = [names for _, names in listing]
    return ClickLog([*clicks.values()], _numbered(genres), _numbered(tags))


def _numbered(bags: list[list[str]]) -> list[list[int]]:
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(word, len(numbers)) for word in bag] for bag in bags]


def generate_log(user_count: int = 600, movie_count: int = 3000) -> ClickLog:
    """A like depends on the movie's quality, the user's mood and taste in genres, and luck."""
    rng = random.Random(0)
    movies, all_genres, all_tags = range(movie_count), range(20), range(500)
    genres = [rng.sample(all_genres, rng.randint(1, 3)) for _ in movies]
    tags = [rng.sample(all_tags, rng.randint(0, 3)) for _ in movies]
    quality = [rng.gauss(0, 1) for _ in movies]
    popularity = [1 / (movie + 20) for movie in movies]

    def one_user() -> list[Click]:
        mood = rng.gauss(0, 1)
        taste = [rng.gauss(0, 0.5) for _ in all_genres]
        seen = dict.fromkeys(rng.choices(movies, popularity, k=rng.randint(20, 300)))
        appeal = {m: mood + quality[m] + sum(taste[g] for g in genres[m]) for m in seen}
        return [Click(movie, appeal[movie] > rng.gauss(0, 1)) for movie in seen]

    return ClickLog([one_user() for _ in range(user_count)], genres, tags)


def make_requests(log: ClickLog) -> tuple[list[Request], list[Request]]:
    """Of each user's clicks, the first 50% give the history, 30% train and the last 20% test."""
    train: list[Request] = []
    test: list[Request] = []
    for user, clicks in enumerate(log.clicks):
        half, most = len(clicks) // 2, len(clicks) * 4 // 5
        history = [click.movie for click in clicks[:half] if click.liked][-HISTORY_LENGTH:]
        for requests, part in (train, clicks[half:most]), (test, clicks[most:]):
            for start in range(0, len(part), MOVIES_PER_REQUEST):
                requests.append(Request(user, history, part[start : start + MOVIES_PER_REQUEST]))
    if not train or len({click.liked for request in test for click in request.clicks}) < 2:
        raise SystemExit("Too few ratings: some must train, and the test needs likes and dislikes.")
    return train, test
