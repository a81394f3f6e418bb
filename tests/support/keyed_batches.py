"""TorchRec's tables and batches for tests, and what they mean in float64."""

import dataclasses

import torch
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

# "both" is read by two tables, and "mean" serves two features.
TABLES = {
    "sum": (11, 8, PoolingType.SUM, ["a", "both"]),
    "mean": (10, 24, PoolingType.MEAN, ["b", "c"]),
    "tiny": (2, 12, PoolingType.SUM, ["d"]),
    "last": (13, 12, PoolingType.MEAN, ["both"]),
}
ROWS = {"a": 11, "both": 11, "b": 10, "c": 10, "d": 2, "unread": 1000}
OUTPUT_KEYS = ["a", "both@sum", "b", "c", "d", "both@last"]


def configs(**data_types):
    return [
        EmbeddingBagConfig(
            rows, width, name, data_types.get(name, DataType.FP32), list(keys), pooling=pooling
        )
        for name, (rows, width, pooling, keys) in TABLES.items()
    ]


@dataclasses.dataclass
class Batch:
    """By key: the bags, their sample weights, and the bag that each sample takes."""

    bags: dict
    weights: dict
    inverse: dict | None

    @classmethod
    def random(cls, size, variable=False, keys=ROWS):
        counts = {key: int(torch.randint(1, 6, ())) if variable else size for key in keys}
        bags = {
            key: [torch.randint(ROWS[key], (int(n),)) for n in torch.randint(4, (count,))]
            for key, count in counts.items()
        }
        weights = {key: [torch.randn(len(bag)) for bag in bags[key]] for key in keys}
        inverse = {key: torch.randint(counts[key], (size,)) for key in keys} if variable else None
        return cls(bags, weights, inverse)

    def jagged(self, keys=None):
        keys = list(keys or self.bags)
        bags = [bag for key in keys for bag in self.bags[key]]
        options = {}
        if self.inverse:
            order = keys[1:] + keys[:1]  # need not be the order of the keys
            options["inverse_indices"] = order, torch.stack([self.inverse[key] for key in order])
            options["stride_per_key_per_rank"] = [[len(self.bags[key])] for key in keys]
        return KeyedJaggedTensor(
            keys,
            torch.cat([torch.empty(0, dtype=torch.int64), *bags]),
            torch.cat([torch.empty(0), *(w for key in keys for w in self.weights[key])]),
            torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
            **options,
        )

    def pooled(self, tables, weighted):
        """The float64 output, from the tables by name, in plain indexing."""
        blocks = []
        for name, (_, width, pooling, keys) in TABLES.items():
            for key in keys:
                lengths = torch.tensor([len(bag) for bag in self.bags[key]], dtype=torch.int64)
                ids = torch.cat([lengths[:0], *self.bags[key]])
                terms = tables[name].double()[ids]
                if weighted:
                    terms = terms * torch.cat([torch.empty(0), *self.weights[key]])[:, None]
                bag_of_id = torch.arange(len(lengths)).repeat_interleave(lengths)
                rows = terms.new_zeros(len(lengths), width).index_add(0, bag_of_id, terms)
                if pooling == PoolingType.MEAN:
                    rows = rows / lengths.clamp(min=1)[:, None]
                blocks.append(rows[self.inverse[key] if self.inverse else slice(None)])
        return torch.cat(blocks, dim=1)
