"""One small module with batches of several sizes, for the tests of PyTorch's own machinery."""

import pytest
import torch
from lookups import Lookup, assert_matches_reference, differentiate, offsets_of, random_like

import dense_emb

# Tracing is slow, and knows nothing of instruction sets or warp widths.
ONE_OF_EACH_BACKEND = pytest.mark.backends("cpu-baseline", "sim32", "gpu")
# Nor do Python code and argument checks, but they do know the portable path.
ONE_OF_EACH_AND_PORTABLE = pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")


def make_bags(device, modes=("sum", "mean"), **options):
    """Three features on two tables, of one shape so that they can be tied."""
    tables = {name: dense_emb.Table(11, 4, mode, 3) for name, mode in zip("ab", modes, strict=True)}
    return dense_emb.EmbeddingBags(tables, {"x": "a", "y": "b", "z": "b"}, device=device, **options)


def make_batch(device, size=2, weighted=False):
    """`size` is every feature's batch size, or the `batch_sizes` of a variable batch."""
    bags = 3 * size if isinstance(size, int) else torch.tensor(size).sum()
    offsets = offsets_of([(2, 0, 4, 1, 3)[bag % 5] for bag in range(bags)])
    indices = torch.randint(11, (offsets[-1],))
    weights = torch.randn(len(indices), device=device, requires_grad=True) if weighted else None
    sizes = None if isinstance(size, int) else size
    return dense_emb.Batch(indices.to(device), offsets.to(device), weights, sizes)


def lookup_of(bags, batch, modes=("sum", "mean"), **options):
    """What `bags(*batch)` means, for the reference."""
    return Lookup(
        weights=[bags.a_weight, bags.b_weight],
        mode=list(modes),
        feature_table_map=[0, 1, 1],
        padding_idx=3,
        **batch._asdict(),
        **options,
    )


def assert_right(output, lookup):
    """The output and, by a backward through it, every gradient."""
    gradient = random_like(output)
    assert_matches_reference(differentiate(lookup, output, gradient), lookup, gradient)
