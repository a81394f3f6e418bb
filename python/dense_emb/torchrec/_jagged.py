"""From a `KeyedJaggedTensor` to our lookups, for the whole collection and for a rank's shards."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import table_shapes
from dense_emb._core.layout import join_output, plain_layout, split_output
from dense_emb._ops.inputs import Inputs


class Reads(NamedTuple):
    """What each block of the output is made of."""

    keys: list[str]
    tables: list[int]
    modes: list[int]
    names: str  # from `join_names`
    weighted: bool


def find_keys(wanted: list[str], keys: list[str], holder: str) -> list[int] | None:
    """The position in `keys` of each wanted key, or None if the two lists are equal."""
    if wanted == keys:
        return None
    positions = {key: position for position, key in enumerate(keys)}
    if missing := [key for key in wanted if key not in positions]:
        raise KeyError(f"{holder} has the keys {keys}, but the tables also read {missing}")
    return [positions[key] for key in wanted]


def batch_sizes_of(features: KeyedJaggedTensor, positions: list[int] | None) -> list[int]:
    sizes = features.stride_per_key()
    bags = features.offsets().numel() - 1
    if sum(sizes) != bags:
        raise ValueError(f"features has {bags} bags, but its keys have the batch sizes {sizes}")
    return sizes if positions is None else [sizes[position] for position in positions]


def require_one_batch_size(keys: list[str], sizes: list[int]) -> None:
    if any(size != sizes[0] for size in sizes):
        raise ValueError(
            f"features has the batch sizes {dict(zip(keys, sizes, strict=True))}, but without "
            "inverse_indices they must be equal"
        )


def inverse_indices_of(features: KeyedJaggedTensor, keys: list[str]) -> Tensor | None:
    """`[keys, batch]`: for each sample, which of a key's bags it takes."""
    if features.inverse_indices_or_none() is None:
        return None
    given, inverse = features.inverse_indices()
    if inverse.dim() != 2 or len(inverse) != len(given):
        raise ValueError(
            f"inverse_indices has shape {list(inverse.shape)}, but must have [{len(given)}, batch]"
        )
    positions = find_keys(keys, given, "inverse_indices")
    return inverse if positions is None else torch.stack([inverse[p] for p in positions])


def names_of_inverse_indices(keys: list[str]) -> str:
    return "\n".join([f"{key!r} of inverse_indices" for key in keys])


def ids_per_key(features: KeyedJaggedTensor) -> list[int]:
    """The host waits for a GPU, unless `features` already knows them."""
    counts = features.length_per_key()
    if torch.compiler.is_compiling():  # the graph checks them, where it splits the ids
        return counts
    ids = len(features.values())
    if sum(counts) != ids or min(counts) < 0 or len(counts) != len(features.keys()):
        raise ValueError(f"features has {ids} values, but its keys' lengths add up to {counts}")
    return counts


def select(features: KeyedJaggedTensor, positions: list[int] | None, weighted: bool) -> Inputs:
    """The ids, offsets and sample weights of the keys at `positions`.

    `KeyedJaggedTensor.permute` trusts the lengths, and reads outside the ids if they are wrong.
    """
    ids, offsets = features.values(), features.offsets()
    sample_weights = features.weights_or_none() if weighted else None
    if weighted and sample_weights is None:
        raise ValueError("features has no weights, but the collection has is_weighted=True")
    if sample_weights is not None and sample_weights.shape != ids.shape:
        raise ValueError(
            f"features has weights of shape {list(sample_weights.shape)}, but values of shape "
            f"{list(ids.shape)}"
        )
    if positions is None:
        return Inputs(ids, offsets, sample_weights)

    lengths = features.lengths().split(batch_sizes_of(features, None))
    counts = ids_per_key(features)

    def of_keys(values: Tensor) -> Tensor:
        pieces = values.split(counts)
        return torch.cat([pieces[position] for position in positions])

    steps = torch.cat([offsets[:1], *(lengths[position] for position in positions)])
    offsets = steps.cumsum(0, dtype=offsets.dtype)
    return Inputs(
        of_keys(ids), offsets, None if sample_weights is None else of_keys(sample_weights)
    )


def pool(
    features: KeyedJaggedTensor,
    positions: list[int] | None,
    reads: Reads,
    weights: list[Tensor],
    batch_sizes: list[int],
) -> Tensor:
    """One lookup for each dtype. The result is float32, laid out as one lookup's would be."""
    layout = plain_layout(table_shapes(weights), reads.tables, reads.modes, batch_sizes)
    dtypes = {weight.dtype: None for weight in weights}
    if len(dtypes) == 1:
        inputs = select(features, positions, reads.weighted)
        return lookup(inputs, layout, weights, torch.float32, feature_names=reads.names)

    ranks = len(batch_sizes) // len(reads.keys)
    names, widths = reads.names.split("\n"), layout.feature_widths()
    blocks: dict[int, Tensor] = {}
    for dtype in dtypes:
        tables = [table for table, weight in enumerate(weights) if weight.dtype == dtype]
        numbers = {table: number for number, table in enumerate(tables)}
        chosen = [block for block, table in enumerate(reads.tables) if table in numbers]
        part = Reads(
            [reads.keys[block] for block in chosen],
            [numbers[reads.tables[block]] for block in chosen],
            [reads.modes[block] for block in chosen],
            "\n".join([names[block] for block in chosen]),
            reads.weighted,
        )
        sizes = [batch_sizes[block * ranks + rank] for block in chosen for rank in range(ranks)]
        places = chosen if positions is None else [positions[block] for block in chosen]
        output = pool(features, places, part, [weights[table] for table in tables], sizes)
        pieces = split_output(output, [widths[block] for block in chosen], sizes)
        blocks.update(zip(chosen, pieces, strict=True))
    return join_output([blocks[block] for block in range(len(reads.keys))], batch_sizes)
