"""Trains a movie ranker whose five features share one dense_emb lookup.

A request is one user and up to 16 movies. The batch is variable: `user` and `history` are looked
up once a request, and `item`, `genres` and `tags` once a movie. The tables train with row-wise
Adagrad, which touches only the rows in use, and the layers above them with torch's Adam.

Under `torchrun --nproc-per-node 2`, the ranks split each batch. They exchange the rows that it
used, and DDP reduces the other layers. With `--shard`, each holds only a part of the large tables.

MovieLens is by GroupLens Research (https://grouplens.org/datasets/movielens/): Harper and Konstan,
"The MovieLens Datasets: History and Context", 2015.
"""

import argparse
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from movielens_data import ClickLog, Request, generate_log, make_requests, read_movielens
from torch import Tensor, nn

import dense_emb
from dense_emb.distributed import distribute_tables

WIDTH = 16
REQUESTS_PER_BATCH = 16
EPOCHS = 2
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FEATURES = {
    "user": "users",
    "history": "movies",
    "item": "movies",
    "genres": "genres",
    "tags": "tags",
}


class Batch(NamedTuple):
    ids: dense_emb.Batch
    request_of_movie: Tensor
    labels: Tensor


class Ranker(nn.Module):
    def __init__(self, log: ClickLog) -> None:
        super().__init__()
        rows = {
            "users": len(log.clicks),
            "movies": len(log.genres),
            "genres": 1 + max(itertools.chain(*log.genres)),
            "tags": 1 + max(itertools.chain(*log.tags)),
        }
        tables = {name: dense_emb.Table(rows[name], WIDTH, "mean", init_std=0.05) for name in rows}
        self.bags = dense_emb.EmbeddingBags(tables, features=FEATURES)
        self.mlp = nn.Sequential(nn.Linear(6 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: Batch) -> Tensor:
        """A logit for each movie."""
        pooled = self.bags.split(self.bags(*batch.ids), batch.ids.batch_sizes)
        user = pooled["user"][batch.request_of_movie]
        history = pooled["history"][batch.request_of_movie]
        item = pooled["item"]
        inputs = [user, history, item, pooled["genres"], pooled["tags"], history * item]
        return self.mlp(torch.cat(inputs, dim=1)).squeeze(1)


def in_groups(requests: list[Request]) -> Iterator[list[Request]]:
    for start in range(0, len(requests), REQUESTS_PER_BATCH):
        yield requests[start : start + REQUESTS_PER_BATCH]


def make_batch(model: Ranker, log: ClickLog, group: list[Request]) -> Batch:
    device = model.bags.weights["users"].device
    clicks = [click for request in group for click in request.clicks]
    ids = {
        "user": [[request.user] for request in group],
        "history": [request.history for request in group],
        "item": [[click.movie] for click in clicks],
        "genres": [log.genres[click.movie] for click in clicks],
        "tags": [log.tags[click.movie] for click in clicks],
    }
    request_of_movie = [n for n, request in enumerate(group) for _ in request.clicks]
    return Batch(
        model.bags.pack(ids, variable_batch=True).to(device),
        torch.tensor(request_of_movie, dtype=torch.int64, device=device),
        torch.tensor([float(click.liked) for click in clicks], device=device),
    )


def train(model: Ranker, log: ClickLog, requests: list[Request]) -> Iterator[float]:
    """Takes a step each time that a loss is asked for."""
    optimizers = [
        dense_emb.optim.RowwiseAdagrad(model.bags.parameters(), lr=0.04),
        torch.optim.Adam(model.mlp.parameters(), lr=3e-3),
    ]
    replica = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    total_loss = nn.BCEWithLogitsLoss(reduction="sum")
    for _ in range(EPOCHS):
        for group in in_groups(random.sample(requests, len(requests))):
            batch = make_batch(model, log, group[RANK::RANKS])
            # DDP averages over ranks, whose batches differ in size. This weighs all movies alike.
            movies_per_rank = sum(len(request.clicks) for request in group) / RANKS
            loss = total_loss(replica(batch), batch.labels) / movies_per_rank
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if RANKS > 1:
                loss = loss.detach() / RANKS
                dist.all_reduce(loss)
            yield loss.item()


@torch.no_grad()
def area_under_curve(model: Ranker, batches: list[Batch]) -> float:
    scores = torch.cat([model(batch) for batch in batches])
    return auc_of(scores, torch.cat([batch.labels for batch in batches]).bool())


def auc_of(scores: Tensor, liked: Tensor) -> float:
    """The chance that a liked movie scores above one that was not. A tie counts half."""
    others = scores[~liked].sort().values
    below, up_to = (torch.searchsorted(others, scores[liked], right=r) for r in (False, True))
    return int((below + up_to).sum()) / (2 * len(below) * len(others))


def compare_lookups(bags: dense_emb.EmbeddingBags, ids: dense_emb.Batch) -> dict[str, float]:
    """Median seconds for one batch's lookup and its backward, here and with nn.EmbeddingBag."""
    peers = {
        table: nn.EmbeddingBag.from_pretrained(weight.detach().clone(), freeze=False, mode="mean")
        for table, weight in bags.weights.items()
    }
    sizes = [len(pooled) for pooled in bags.split(bags(*ids), ids.batch_sizes).values()]
    starts, ends = ids.offsets[:-1].split(sizes), ids.offsets[1:].split(sizes)
    peer_calls = [
        (peers[table], ids.indices[start[0] : end[-1]], start - start[0])
        for table, start, end in zip(FEATURES.values(), starts, ends, strict=True)
    ]

    def seconds(lookup: Callable[[], list[Tensor]], weights: Sequence[Tensor]) -> float:
        started = time.perf_counter()
        outputs = lookup()
        torch.autograd.grad(outputs, weights, [output.detach() for output in outputs])
        if ids.indices.device.type != "cpu":
            torch.accelerator.synchronize(ids.indices.device)
        return time.perf_counter() - started

    ours, theirs = [], []
    our_weights, their_weights = [*bags.parameters()], [peer.weight for peer in peers.values()]
    for _ in range(100):
        ours.append(seconds(lambda: [bags(*ids)], our_weights))
        theirs.append(seconds(lambda: [peer(*args) for peer, *args in peer_calls], their_weights))
    return {"dense_emb": statistics.median(ours), "nn.EmbeddingBag": statistics.median(theirs)}


def report(line: str) -> None:
    if RANK == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: a generated click log")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shard", action="store_true", help="the users' and movies' tables")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, metavar="N", help="print the first N losses and stop")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be 1 or more")
    if options.shard and RANKS == 1:
        parser.error("--shard needs torchrun, with two ranks or more")
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    if RANKS > 1:
        device = torch.device(options.device)
        if device.type != "cpu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(device))

    log = read_movielens(options.folder) if options.folder else generate_log()
    train_requests, test_requests = make_requests(log)
    source = options.folder or "Generated click log"
    report(f"{source}: {len(log.clicks):,} users, {len(log.genres):,} movies")
    model = Ranker(log).to(options.device)
    if RANKS > 1:
        large = ["bags.users_weight", "bags.movies_weight"]
        distribute_tables(model, shard=large if options.shard else [])

    losses = []
    for step, loss in enumerate(train(model, log, train_requests), 1):
        losses.append(loss)
        if options.steps:
            report(f"step {step}: loss {loss:.7f}")
        elif step % 40 == 0:
            report(f"step {step}: mean loss {statistics.mean(losses[-40:]):.4f}")
        if step == options.steps:
            return

    test_batches = [make_batch(model, log, group) for group in in_groups(test_requests)]
    report(f"Test AUC: {area_under_curve(model, test_batches):.4f}")  # shards need every rank
    if RANKS > 1:
        return
    print("One batch's lookup, forward and backward:")
    for name, seconds in compare_lookups(model.bags, test_batches[0].ids).items():
        print(f"  {name:<16}{seconds * 1e3:.3f} ms")


if __name__ == "__main__":
    main()
    if RANKS > 1:
        dist.destroy_process_group()
