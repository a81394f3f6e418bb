"""`EmbeddingSequences` under `distribute_tables` gives what one process does on all batches."""

import pytest
import ranks
import torch
import torch.distributed as dist
from distributed_tables import OPTIONS, assert_same_on_every_rank, whole, whole_state
from lookups import assert_equal
from sequences import (
    LENGTHS,
    VARIABLE,
    float64_copies,
    make_sequence_batch,
    make_sequences,
    rows_of,
)
from torch.nn.utils import clip_grad_norm_
from training import Reference, assert_close, is_lazy

from dense_emb import EmbeddingSequences, Table, optim
from dense_emb.distributed import distribute_tables

SHARDS = [], ["a_weight"], ["a_weight", "b_weight"]
BATCHES = [*LENGTHS.values(), VARIABLE]


def train(shard):
    sequences = make_sequences()
    copies = float64_copies(sequences)
    distribute_tables(sequences, shard)
    optimizer = optim.RowwiseAdagrad(sequences.parameters(), **OPTIONS)
    reference = Reference(optim.RowwiseAdagrad, copies.values(), **OPTIONS)
    for step, lengths in enumerate(zip(BATCHES, BATCHES[::-1], strict=True)):
        batches = [make_sequence_batch(sequences, own, seed) for seed, own in enumerate(lengths)]
        own = batches[dist.get_rank()]
        output = sequences(*own)
        assert_equal(output, rows_of({n: whole(w) for n, w in sequences.weights.items()}, own))
        output.sin().sum().backward()
        (sum(rows_of(copies, batch).sin().sum() for batch in batches) / 2).backward()
        if step % 2:
            continue
        norm = clip_grad_norm_(sequences.parameters(), 2.0)
        assert_close(norm, clip_grad_norm_(copies.values(), 2.0))
        assert all(is_lazy(table.grad) for table in sequences.parameters())
        for each in optimizer, reference:
            each.step()
            each.zero_grad()
    for name, table in sequences.weights.items():
        assert_close(whole(table), copies[name])
    assert_same_on_every_rank(whole_state(sequences))
    return sequences


def train_under_every_plan():
    for shard in SHARDS:
        torch.manual_seed(0)
        sequences = train(shard)
        with pytest.raises(IndexError, match="feature 'y' has id 99 at position 2"):
            sequences(*sequences.pack({"x": [[1, 2]], "y": [[99]], "z": [[]]}))
        indices, offsets, *_ = make_sequence_batch(sequences)
        with pytest.raises(ValueError, match="without pooling"):
            sequences(indices, offsets, torch.ones(len(indices)))


def test_replicated_and_sharded_sequences():
    ranks.run(2, train_under_every_plan)


def train_a_dynamic_table_beside_a_sharded_one():
    sequences = EmbeddingSequences({"raw": Table(2, 3, dynamic=True), "plain": Table(4, 3)})
    distribute_tables(sequences, ["plain_weight"])
    optimizer, rank = optim.SGD(sequences.parameters(), lr=2), dist.get_rank()
    sequences.admit(sequences.pack({"raw": [[10 + rank, 12]], "plain": [[]]}), optimizer)
    rows = dict(zip(*[part.tolist() for part in sequences.vocabulary("raw")], strict=True))
    raw, plain = [whole(table).clone() for table in sequences.weights.values()]
    output = sequences(*sequences.pack({"raw": [[11 - rank, 99]], "plain": [[3 * rank]]}))
    assert_equal(output, torch.stack([raw[rows[11 - rank]], torch.zeros(3), plain[3 * rank]]))
    output.sum().backward()
    optimizer.step()
    raw[[rows[10], rows[11]]] -= 1
    plain[[0, 3]] -= 1
    assert_close(torch.cat(list(map(whole, sequences.weights.values()))), torch.cat([raw, plain]))


def test_a_dynamic_table_beside_a_sharded_one():
    ranks.run(2, train_a_dynamic_table_beside_a_sharded_one)
