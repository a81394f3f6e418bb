"""Dynamic tables for tests, and a vocabulary kept in Python dicts to judge them by."""

import collections
import copy

import torch

import dense_emb


def dynamic_bags(rows=4, width=3, *, device=None, dtype=None, mode="sum", sparse=False, **options):
    table = dense_emb.Table(rows, width, mode, dynamic=True, **options)
    return dense_emb.EmbeddingBags({"t": table}, device=device, dtype=dtype, sparse=sparse)


def batch_of(bags, ids):
    return bags.pack({"t": list(ids)}).to(bags.t_weight.device)


def rows_by_id(bags, table="t"):
    ids, rows = bags.vocabulary(table)
    return dict(zip(ids.tolist(), rows.tolist(), strict=True))


def train(bags, optimizer, ids):
    batch = batch_of(bags, ids)
    bags.admit(batch, optimizer)
    bags(*batch).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def snapshot(bags, optimizer=None):
    return copy.deepcopy([bags.state_dict(), optimizer and optimizer.state_dict()["state"]])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class DictVocabulary:
    """What docs/dynamic-tables.md promises, while few ids wait."""

    def __init__(self, table):
        self.table, self.size, self.clock = table, table.num_embeddings, 0
        self.rows, self.seen, self.counts = {}, {}, collections.Counter()

    def admit(self, ids):
        """Returns the ids that got a row, or None if there is no room and nothing has changed."""
        counts = self.counts + collections.Counter(id for id in ids if id not in self.rows)
        new = sorted(id for id, count in counts.items() if count >= self.table.min_count)
        size, most = self.size, self.table.max_embeddings or 2**30
        while size < len(self.rows) + len(new) and size < most:
            size = min(max(2 * size, 1), most)
        free = sorted(set(range(size)) - set(self.rows.values()))
        if len(free) < len(new):
            idle = sorted(self.rows.keys() - set(ids), key=lambda i: (self.seen[i], self.rows[i]))
            if len(free) + len(idle) < len(new):
                return None
            free += sorted(map(self.rows.pop, idle[: len(new) - len(free) + size // 16]))
        self.size, self.clock = size, self.clock + 1
        self.rows.update(zip(new, free, strict=False))
        self.seen.update(dict.fromkeys(ids, self.clock))
        self.counts = collections.Counter({i: n for i, n in counts.items() if i not in self.rows})
        return new
