"""An `EmbeddingSequences` whose first table is read twice, and its rows by plain indexing."""

import itertools

import torch

import dense_emb
from dense_emb import Table

FEATURES = {"x": "a", "y": "b", "z": "a"}
ROWS, PADDING = 11, 3
# Each feature's lengths.
LENGTHS = {
    "mixed": [[2, 0, 5], [1, 1, 1], [0, 7, 0]],
    "a feature without ids": [[1, 2], [0, 0], [3, 1]],
    "only the last feature": [[0], [0], [4]],
    "one id": [[1], [0], [0]],
    "no ids": [[0, 0], [0, 0], [0, 0]],
    "no samples": [[], [], []],
}
VARIABLE = [[2, 3, 0, 1], [], [4]]


def make_sequences(device="cpu", width=5, padding_idx=PADDING, **options):
    """Only table "a" has padding, whose row is not zeros. The modes must play no part."""
    tables = {"a": Table(ROWS, width, "max", padding_idx), "b": Table(ROWS, width, "mean")}
    sequences = dense_emb.EmbeddingSequences(tables, FEATURES, **options)
    torch.nn.init.normal_(sequences.weights["a"])
    return sequences.to(device)


def make_sequence_batch(sequences, lengths=LENGTHS["mixed"], seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = {
        name: [torch.randint(ROWS, (length,), generator=generator).tolist() for length in own]
        for name, own in zip(FEATURES, lengths, strict=True)
    }
    batch = sequences.pack(ids, variable_batch=len(set(map(len, lengths))) > 1)
    return batch.to(next(sequences.parameters()).device)


def ids_by_feature(batch):
    sizes = batch.batch_sizes or [(len(batch.offsets) - 1) // len(FEATURES)] * len(FEATURES)
    bounds = batch.offsets[[0, *itertools.accumulate(sizes)]]
    return dict(zip(FEATURES, batch.indices.cpu().split(bounds.diff().tolist()), strict=True))


def rows_of(weights, batch, padding_idx=PADDING):
    """In float64 on the CPU, and differentiable."""
    pieces = []
    for feature, ids in ids_by_feature(batch).items():
        rows = weights[FEATURES[feature]].cpu().double()[ids]
        is_padded = FEATURES[feature] == "a" and padding_idx is not None
        pieces.append(rows.where(ids[:, None] != padding_idx, 0) if is_padded else rows)
    return torch.cat(pieces)


def float64_copies(sequences):
    return {
        n: w.detach().cpu().double().clone().requires_grad_() for n, w in sequences.weights.items()
    }


def whole_numbers_like(output):
    """A gradient whose sums are exact in every dtype."""
    return torch.randint(-2, 3, output.shape).to(output)
