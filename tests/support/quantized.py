"""Quantized tables, written and read with `struct`. The format shares no code with the package."""

import struct

import layouts
import reference
import torch
from lookups import _assert_within_rounding, random_lookup
from reference_cache import once_for_all_backends

from dense_emb._autograd import router
from dense_emb._core.arguments import flatten_batch_sizes, mode_number, per_table
from dense_emb._core.layout import Layout
from dense_emb._ops.inputs import Inputs

FACTORS = {8: struct.Struct("<ff"), 4: struct.Struct("<ee")}


def encode(codes, factors, bits):
    """uint8 rows, from lists of codes and a (scale, bias) for each."""
    rows = []
    for row, pair in zip(codes, factors, strict=True):
        number = sum(code << bits * column for column, code in enumerate(row))
        rows.append([*number.to_bytes(-(-len(row) * bits // 8), "little")])
        rows[-1] += FACTORS[bits].pack(*pair)
    return torch.tensor(rows, dtype=torch.uint8)


def terms_of(stored, width, bits):
    """`scale * code` and `bias`, in float64."""
    products, biases = [], []
    for row in map(bytes, stored.tolist()):
        scale, bias = FACTORS[bits].unpack(row[-FACTORS[bits].size :])
        number = int.from_bytes(row, "little")
        products.append([scale * ((number >> bits * c) % 2**bits) for c in range(width)])
        biases.append([bias] * width)
    return [torch.tensor(x, dtype=torch.float64).view(-1, width) for x in (products, biases)]


def decode(stored, width, bits):
    return sum(terms_of(stored, width, bits))


def random_table(rows, width, bits):
    """Random codes, an odd width's spare one too, with scales and biases of either sign."""
    padded = width + (width % 2 if bits == 4 else 0)
    codes = torch.randint(2**bits, (max(rows, 1), padded)).tolist()
    factors = (torch.randn(len(codes), 2) * torch.tensor([2.0**-bits, 1])).tolist()
    return encode(codes, factors, bits)[:rows]


def random_case(shapes, lengths, bits, **options):
    """Stored tables, and a `Lookup` whose float64 tables are what they decode to."""
    tables = [random_table(rows, width, bits) for rows, width in shapes]
    decoded = [decode(table, shape[1], bits) for table, shape in zip(tables, shapes, strict=True)]
    return tables, random_lookup(shapes, lengths, **options).but(weights=decoded)


def pool(lookup, tables, bits):
    """`lookup`, on the stored tables and their device."""
    read, count, device = list(lookup.tables_of_features), len(tables), tables[0].device
    modes, paddings = (per_table(x, count, "") for x in (lookup.mode, lookup.padding_idx))
    layout = Layout(
        [size for weight in lookup.weights for size in weight.shape],
        read,
        [mode_number(modes[table]) for table in read],
        [-1 if paddings[table] is None else paddings[table] for table in read],
        flatten_batch_sizes(lookup.batch_sizes, len(read)),
        row_shards=[],
        flat=False,
        spare_indices=lookup.spare_indices,
    )
    weights = lookup.per_sample_weights
    weights = None if weights is None else weights.to(device)
    inputs = Inputs(lookup.indices.to(device), lookup.offsets.to(device), weights)
    return router.lookup(inputs, layout, tables, lookup.output_dtype, bits=bits)


@once_for_all_backends
def _exact_magnitude_and_terms(lookup, tables, bits):
    magnitudes = [
        sum(map(torch.abs, terms_of(table, weight.shape[1], bits)))
        for table, weight in zip(tables, lookup.weights, strict=True)
    ]
    positive = lookup.but(weights=magnitudes).map_floats(torch.abs)
    ones = lookup.but(mode="sum").map_floats(torch.ones_like)
    return [reference.output(each) for each in (lookup, positive, ones)]


def assert_right(output, lookup, tables, bits):
    """Within float32 summation of the products and of the biases, and one rounding."""
    assert output.dtype == (lookup.output_dtype or torch.float32)
    exact, magnitude, terms = _exact_magnitude_and_terms(lookup, tables, bits)
    _assert_within_rounding("the output", output.cpu(), exact, magnitude, terms, torch.float32)


def check(backend, tables, lookup, bits, place=layouts.packed):
    output = pool(lookup, [place(table.to(backend.device)) for table in tables], bits)
    assert output.device == backend.device
    assert_right(output, lookup, tables, bits)
    return output
