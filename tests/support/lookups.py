"""Builds lookups, runs them on a back end, and holds the results against the reference."""

import dataclasses
import itertools

import layouts
import reference
import torch

import dense_emb
from dense_emb import _C

HALF_DTYPES = [torch.float16, torch.bfloat16]
KERNEL_DTYPES = [torch.float32, *HALF_DTYPES]
FLOAT_DTYPES = [*KERNEL_DTYPES, torch.float64]
MODES = ["sum", "mean", "max"]


@dataclasses.dataclass
class Lookup:
    """The arguments of `dense_emb.embedding_bags`. Calling it makes the call."""

    indices: torch.Tensor
    weights: list
    offsets: torch.Tensor
    mode: str | list = "sum"
    feature_table_map: list | None = None
    per_sample_weights: torch.Tensor | None = None
    batch_sizes: list | None = None
    padding_idx: int | list | None = None
    output_dtype: torch.dtype | None = None
    spare_indices: bool = False
    sparse: bool = False

    def __call__(self):
        return dense_emb.embedding_bags(**vars(self))

    @property
    def tables_of_features(self):
        return self.feature_table_map or range(len(self.weights))

    @property
    def floats(self):
        """The tables, then the sample weights if there are any."""
        return self.weights + [self.per_sample_weights] * (self.per_sample_weights is not None)

    @property
    def tensors(self):
        return [self.indices, self.offsets, *self.floats]

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def map_floats(self, change):
        """Changes the tables and sample weights. A table listed twice stays one tensor."""
        changed = {id(tensor): change(tensor) for tensor in self.floats}
        return self.but(
            weights=[changed[id(table)] for table in self.weights],
            per_sample_weights=changed.get(id(self.per_sample_weights)),
        )

    def on(self, device, layout=layouts.packed):
        """A copy on `device`, whose tables and sample weights ask for gradients."""
        moved = self.map_floats(lambda t: layout(t.detach().to(device)).requires_grad_())
        return moved.but(
            indices=layout(self.indices.to(device)), offsets=layout(self.offsets.to(device))
        )


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def from_bags(bags, weights, **options):
    """A lookup of the given lists of ids, feature after feature."""
    indices = torch.tensor([id_ for bag in bags for id_ in bag], dtype=torch.int64)
    return Lookup(indices, weights, offsets_of(map(len, bags)), **options)


def random_lookup(shapes, lengths, *, dtype=torch.float32, weighted=False, **options):
    """Random tables of the given shapes, and for each feature random bags of the given lengths."""
    weights = [torch.randn(shape, dtype=torch.float64).to(dtype) for shape in shapes]
    tables = options.get("feature_table_map") or range(len(shapes))
    indices = torch.cat(
        [
            torch.randint(max(shapes[table][0], 1), (sum(feature),))
            for table, feature in zip(tables, lengths, strict=True)
        ]
    )
    if weighted:
        options["per_sample_weights"] = torch.randn(len(indices))
    return Lookup(indices, weights, offsets_of(itertools.chain(*lengths)), **options)


def random_lengths(bags, longest):
    return torch.randint(longest + 1, (bags,)).tolist()


def random_like(output):
    """The same values on every device, for a given seed."""
    return torch.randn(output.shape, dtype=torch.float64).to(output)


def differentiate(lookup, output, gradient):
    gradients = list(torch.autograd.grad(output, lookup.floats, gradient))
    of_sample_weights = None if lookup.per_sample_weights is None else gradients.pop()
    return reference.Results(output.detach(), gradients, of_sample_weights)


def run(backend, lookup, make_gradient=torch.ones_like):
    """The output and every gradient."""
    placed = lookup.on(backend.device)
    output = placed()
    return differentiate(placed, output, make_gradient(output))


def named(results):
    """Each tensor of `results`, dense and on the CPU."""
    tensors = {"the output": results.output}
    for table, gradient in enumerate(results.table_gradients):
        tensors[f"the gradient of table {table}"] = gradient
    if results.sample_weight_gradient is not None:
        tensors["the sample weights' gradient"] = results.sample_weight_gradient
    return {name: tensor.detach().cpu().to_dense() for name, tensor in tensors.items()}


def assert_equal(actual, expected):
    """Equal shapes and values, NaN included. `expected` may be a list."""
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    actual = actual.detach().cpu().to_dense().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def same_bits(left, right):
    left, right = (layouts.packed(t.detach().cpu()).view(-1) for t in (left, right))
    return left.dtype == right.dtype and left.view(torch.uint8).equal(right.view(torch.uint8))


def assert_same_bits(actual, expected):
    for (name, left), right in zip(named(actual).items(), named(expected).values(), strict=True):
        assert same_bits(left, right), f"{name} differs"


def _assert_within_rounding(name, actual, exact, magnitude, terms, accumulator):
    assert actual.shape == exact.shape, name
    # Each term is rounded a few times on its way in (two inputs, the reciprocal, two products), and
    # once by each addition. The reference makes the same errors, in float64.
    unit = (torch.finfo(accumulator).eps + torch.finfo(torch.float64).eps) / 2
    summation = (terms + 5) * unit * magnitude
    stored = torch.finfo(actual.dtype)
    rounding = stored.eps / 2 * (exact.abs() + summation).clamp(min=stored.smallest_normal)
    allowed = (summation + rounding).where(terms > 0, 0)
    actual = actual.double()
    same = (actual == exact) | (actual.isnan() & exact.isnan())
    wrong = ~(same | (exact.isfinite() & ((actual - exact).abs() <= allowed)))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {wrong.sum()} of {wrong.numel()} places; at {first} it is "
            f"{actual[first]}, not {exact[first]} ± {allowed[first]:.2g}"
        )


def assert_matches_reference(actual, lookup, gradient, *, exact_sums=False):
    """`actual` errs by no more than float32 summation (float64 for such tables) and one rounding.

    `exact_sums` says that the inputs are small integers, whose additions make no error.
    """
    dtype = lookup.weights[0].dtype
    assert [tensor.dtype for tensor in named(actual).values()] == [
        lookup.output_dtype or dtype,
        *(tensor.dtype for tensor in lookup.floats),
    ]
    for table_gradient in actual.table_gradients:
        assert table_gradient.is_sparse == lookup.sparse
        if lookup.sparse:
            assert (table_gradient._indices().diff() > 0).all(), "rows must be sorted and unique"
    exact, magnitude, terms = map(named, reference.results(lookup, gradient))
    accumulator = torch.promote_types(dtype, torch.float32)
    for name, tensor in named(actual).items():
        if exact_sums:
            terms[name] = terms[name].clamp(max=1)
        _assert_within_rounding(
            name, tensor, exact[name], magnitude[name], terms[name], accumulator
        )


def check(
    backend, lookup, *, layout=layouts.packed, gradient_layout=layouts.packed, exact_sums=False
):
    """Runs forward and backward: the results match the reference, and no input has changed."""
    placed = lookup.on(backend.device, layout)
    inputs = placed.tensors
    copies = [tensor.detach().clone() for tensor in inputs]
    output = placed()
    assert output.device == backend.device
    gradient = gradient_layout(random_like(output))
    inputs.append(gradient)
    copies.append(gradient.clone())
    results = differentiate(placed, output, gradient)
    assert all(map(same_bits, inputs, copies)), "an input has changed"
    assert_matches_reference(results, placed, gradient, exact_sums=exact_sums)
    return results


def bytes_allocated_by(action):
    """How much `action` adds to the totals of "results", "workspace" and "gradient_copy"."""
    before = _C.allocated_bytes()
    action()
    return {kind: total - before[kind] for kind, total in _C.allocated_bytes().items()}
