"""Predicts the movie that a user watches next, with a small attention model. Needs Lightning.

One call of an `EmbeddingSequences` reads each user's movies, the stars that they gave, and the
movies to choose from. `Combined` gives Lightning one optimizer for the tables and the layers.

MovieLens is by GroupLens Research (https://grouplens.org/datasets/movielens/): Harper and Konstan,
"The MovieLens Datasets: History and Context", 2015.
"""

import argparse
import functools
import random
from collections.abc import Callable
from pathlib import Path

import lightning
import torch
from next_movie_data import STARS, Rating, generate_histories, read_histories
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dense_emb
from dense_emb import Batch, Table

WIDTH = 64
LENGTH = 30  # the model sees at most this many ratings
TESTED_PER_USER = 5
FEATURES = {"history": "movies", "stars": "stars", "candidates": "movies"}

Pack = Callable[..., Batch]


class NextMovie(lightning.LightningModule):
    def __init__(self, counts: Tensor) -> None:
        """`counts` says how often each movie is in the training data."""
        super().__init__()
        tables = {
            "movies": Table(len(counts), WIDTH, init_std=0.02),
            "stars": Table(STARS, WIDTH, init_std=0.02),
        }
        self.sequences = dense_emb.EmbeddingSequences(tables, FEATURES)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.attention = nn.TransformerEncoderLayer(
            WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True
        )
        self.dropout = nn.Dropout(0.3)
        self.counts = nn.Buffer(counts)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A guess after each rating, `[ratings, width]`, and the candidates' rows."""
        rows = self.sequences.split(self.sequences(*batch), batch)
        history = rows["history"].to_padded_tensor(0.0) + rows["stars"].to_padded_tensor(0.0)
        length = history.size(1)
        # A rating attends only to earlier ones, so the padding at the end needs no mask.
        mask = nn.Transformer.generate_square_subsequent_mask(length, self.device)
        inputs = self.dropout(history + self.positions[:length]) * WIDTH**0.5
        guesses = self.attention(inputs, mask, is_causal=True)
        is_rating = torch.arange(length, device=self.device) < lengths_of(batch)[:, None]
        return guesses[is_rating], rows["candidates"].values()

    def training_step(self, sample: tuple[Batch, Tensor]) -> Tensor:
        """The candidates are the batch's own next movies, so a step touches few rows."""
        batch, answers = sample
        guesses, candidates = self(batch)
        # A popular movie is a candidate more often, which must not count against it.
        shares = self.counts[batch.indices[-len(candidates) :]] / self.counts.sum()
        chances = 1 - (1 - shares) ** len(answers)
        return nn.functional.cross_entropy(guesses @ candidates.T - chances.log(), answers)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        tables, others = dense_emb.split_parameters(self)
        return dense_emb.optim.Combined(
            dense_emb.optim.RowwiseAdagrad(tables, lr=0.03), torch.optim.AdamW(others, lr=0.002)
        )


def lengths_of(batch: Batch) -> Tensor:
    """Of the histories, which are the first feature."""
    assert batch.batch_sizes is not None
    return batch.offsets[: batch.batch_sizes[0] + 1].diff()


def pack_histories(pack: Pack, histories: list[list[Rating]], candidates: Tensor) -> Batch:
    ids = {
        "history": [[rating.movie for rating in history] for history in histories],
        "stars": [[rating.stars for rating in history] for history in histories],
        "candidates": [candidates],
    }
    return pack(ids, variable_batch=True)


def collate(pack: Pack, histories: list[list[Rating]]) -> tuple[Batch, Tensor]:
    """Takes a random window of each history. Each rating's answer is the movie after it."""
    starts = [random.randint(0, max(len(history) - LENGTH - 1, 0)) for history in histories]
    windows = [h[start : start + LENGTH + 1] for h, start in zip(histories, starts, strict=True)]
    following = torch.tensor([rating.movie for window in windows for rating in window[1:]])
    candidates, answers = following.unique(return_inverse=True)
    return pack_histories(pack, [window[:-1] for window in windows], candidates), answers


def hit_rate(histories: list[list[Rating]], score: Callable[[list[list[Rating]]], Tensor]) -> float:
    """How often one of a user's last movies is among the 10 best that they had not yet rated."""
    hits = 0
    for back in range(1, TESTED_PER_USER + 1):
        scores = score([history[:-back] for history in histories])
        for row, history in zip(scores, histories, strict=True):
            row[[rating.movie for rating in history[:-back]]] = -torch.inf
            hits += history[-back].movie in row.topk(10).indices
    return hits / (TESTED_PER_USER * len(histories))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated histories")
    parser.add_argument("--accelerator", default="cpu", help="as Lightning names it")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    lightning.seed_everything(0, verbose=False)
    histories = read_histories(options.folder) if options.folder else generate_histories()
    movies = 1 + max(rating.movie for history in histories for rating in history)
    histories = [history for history in histories if len(history) >= TESTED_PER_USER + 2]
    if not histories or movies < 10:
        raise SystemExit(
            f"Too few ratings: it takes 10 movies, and {TESTED_PER_USER + 2} by a user."
        )
    train = [history[:-TESTED_PER_USER] for history in histories]
    counts = torch.tensor([r.movie for history in train for r in history]).bincount(
        minlength=movies
    )

    model = NextMovie(counts)
    # An epoch takes about as many ratings of a user as they have given.
    samples = [history for history in train for _ in range(-(-len(history) // LENGTH))]
    collate_fn = functools.partial(collate, model.sequences.pack)
    loader = DataLoader(samples, batch_size=32, shuffle=True, collate_fn=collate_fn)  # type: ignore[arg-type, var-annotated]
    trainer = lightning.Trainer(
        accelerator=options.accelerator,
        devices=1,
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)

    @torch.no_grad()
    def score(earlier: list[list[Rating]]) -> Tensor:
        recent = [history[-LENGTH:] for history in earlier]
        batch = pack_histories(model.sequences.pack, recent, torch.arange(movies))
        guesses, candidates = model.eval()(batch.to(model.device))
        return guesses[lengths_of(batch).cumsum(0) - 1] @ candidates.T

    print(f"Hit rate at 10, on {TESTED_PER_USER * len(histories):,} held-out ratings:")
    print(f"  attention     {hit_rate(histories, score):.4f}")
    popular = hit_rate(histories, lambda earlier: counts.float().repeat(len(earlier), 1))
    print(f"  most popular  {popular:.4f}")


if __name__ == "__main__":
    main()
