"""Trains on ratings in time order, from raw ids, and publishes its changes to a quantized copy.

No vocabulary is made beforehand: users, movies and genres get rows as they arrive. Each period is
scored on the copy before the model trains on it, so every score is of ratings that it has not seen.
The same run with hashed tables of the same memory follows, for comparison.

With --checkpoint, a run that stops goes on where it was, and ends with the same bits.

MovieLens is by GroupLens Research (https://grouplens.org/datasets/movielens/): Harper and Konstan,
"The MovieLens Datasets: History and Context", 2015.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from movielens import auc_of
from streaming_data import Rating, generate_ratings, read_ratings
from torch import Tensor, nn

import dense_emb
from dense_emb import Table

WIDTH = 16
BATCH_SIZE = 50
FEATURES = "user", "movie", "genres"


class Ranker(nn.Module):
    def __init__(self, tables: dict[str, Table]) -> None:
        super().__init__()
        self.bags = dense_emb.EmbeddingBags(tables)
        self.mlp = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def pack(self, ratings: list[Rating]) -> dense_emb.Batch:
        return self.bags.pack({name: [getattr(r, name) for r in ratings] for name in FEATURES})

    def forward(self, batch: dense_emb.Batch) -> Tensor:
        return self.mlp(self.bags(*batch)).squeeze(1)


class Trainer:
    def __init__(self, tables: dict[str, Table], saved: dict[str, Any] | None) -> None:
        self.model = Ranker(tables)
        self.optimizer = dense_emb.optim.Combined(
            dense_emb.optim.RowwiseAdagrad(self.model.bags.parameters(), lr=0.05),
            torch.optim.Adam(self.model.mlp.parameters(), lr=1e-3),
        )
        if saved:
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        self.changes = dense_emb.Changes(self.model)

    def train(self, ratings: list[Rating]) -> None:
        for start in range(0, len(ratings), BATCH_SIZE):
            group = ratings[start : start + BATCH_SIZE]
            batch, labels = self.model.pack(group), torch.tensor([float(r.liked) for r in group])
            self.model.bags.admit(batch, self.optimizer)
            nn.functional.binary_cross_entropy_with_logits(self.model(batch), labels).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class Stream:
    """A trainer, and the 8-bit copy that a server would hold. Only changes pass between them."""

    def __init__(self, tables: dict[str, Table], seed: int, saved: dict[str, Any] | None) -> None:
        torch.manual_seed(seed)
        self.trainer = Trainer(tables, saved)
        self.served = dense_emb.quantize(self.trainer.model)
        self.version = self.trainer.changes.version
        self.scores: list[Tensor] = []  # by period
        if saved:  # the server, too, restarts from what it had
            self.served.load_state_dict(saved["served"])
            self.version, self.scores = saved["version"], saved["scores"]

    def advance(self, period: list[Rating]) -> int:
        """Returns the number of bytes that were published."""
        with torch.inference_mode():
            self.scores.append(self.served(self.served.pack(period)))
        self.trainer.train(period)
        changes = self.trainer.changes.take()
        self.version = dense_emb.apply_changes(self.served, changes, self.version)
        return sum(tensor.nbytes for tensor in changes.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.trainer.model.state_dict(),
            "optimizer": self.trainer.optimizer.state_dict(),
            "served": self.served.state_dict(),
            "version": self.version,
            "scores": self.scores,
        }


def bytes_of(module: nn.Module, prefix: str = "") -> int:
    return sum(t.nbytes for name, t in module.state_dict().items() if name.startswith(prefix))


def hashed_like(bags: nn.Module) -> dict[str, Table]:
    """Each table gets the memory of a dynamic table and its vocabulary."""
    rows = {name: bytes_of(bags, f"{name}_") // (4 * WIDTH) for name in FEATURES}
    return {name: Table(rows[name], WIDTH, "mean", hashed=True, init_std=0.01) for name in rows}


def save(path: Path, state: dict[str, Any]) -> None:
    """A crash leaves the earlier file whole."""
    torch.save(state, partial := path.with_name(f"{path.name}.partial"))
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated ratings")
    parser.add_argument("--period", type=int, default=500, help="ratings between two updates")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--stop-after", type=int, metavar="N", help="periods, in all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.period < 1 or (options.stop_after is not None and options.stop_after < 1):
        parser.error("--period and --stop-after must be 1 or more")
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        parser.error("--checkpoint must name a file in a folder that exists")
    torch.set_num_threads(1)  # the batches are small, and torch's sums may depend on this number

    ratings = read_ratings(options.folder) if options.folder else generate_ratings()
    if len({rating.liked for rating in ratings}) < 2:
        raise SystemExit("Too few ratings: the AUC needs likes and dislikes.")
    periods = [ratings[at : at + options.period] for at in range(0, len(ratings), options.period)]
    run = {"ratings": len(ratings), "period": options.period, "seed": options.seed}
    resumes = options.checkpoint and options.checkpoint.exists()
    saved = torch.load(options.checkpoint) if resumes else None
    if saved and saved["run"] != run:
        raise SystemExit(f"{options.checkpoint} is of a run with {saved['run']}, not {run}")

    table = Table(16, WIDTH, "mean", dynamic=True, init_std=0.01)
    dynamic = Stream(dict.fromkeys(FEATURES, table), options.seed, saved)
    model = dynamic.trainer.model
    for number in range(len(dynamic.scores) + 1, len(periods) + 1):
        if options.stop_after and number > options.stop_after:
            return print(f"Stopped after period {number - 1}, at version {dynamic.version}")
        published = dynamic.advance(periods[number - 1])
        if options.checkpoint:
            save(options.checkpoint, dynamic.state_dict() | {"run": run})
        if number % max(len(periods) // 10, 1) == 0:
            known = ", ".join(f"{len(model.bags.vocabulary(n)[0]):,} {n} ids" for n in FEATURES)
            print(f"period {number}: {known}; published {published:,} of {bytes_of(model):,} bytes")
    print(f"Final version: {dynamic.version}")

    hashed = Stream(hashed_like(model.bags), options.seed, None)
    for period in periods:
        hashed.advance(period)
    liked = torch.tensor([rating.liked for rating in ratings])
    for name, stream in ("Dynamic", dynamic), ("Hashed", hashed):
        auc, size = auc_of(torch.cat(stream.scores), liked), bytes_of(stream.trainer.model.bags)
        print(f"{name} tables of {size:,} bytes: AUC {auc:.4f}")


if __name__ == "__main__":
    main()
