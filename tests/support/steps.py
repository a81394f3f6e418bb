"""Builds optimizer steps, and says in float64 what they mean. The reference shares no code with the
package."""

import dataclasses
import math

import layouts
import reference
import torch
from lookups import MODES, random_like, same_bits

from dense_emb._autograd.functions import Pool
from dense_emb._core.layout import NO_PADDING, Layout
from dense_emb._core.options import LookupOptions
from dense_emb._core.rules import Rule, TableSettings, UpdateOptions
from dense_emb._ops import gradient_norms as norms_operator
from dense_emb._ops import sources as operator_sources
from dense_emb._ops.inputs import Inputs
from dense_emb._ops.sources import NO_TABLE
from dense_emb._ops.update_tables import StepTensors, UpdatePlan

NORM_ORDERS = 1, 2, math.inf
RULES = list(Rule)
RULE_NAMES = [rule.name.lower() for rule in Rule]


@dataclasses.dataclass
class Source:
    """A `GradientSource`, with every part where a test can change it."""

    options: LookupOptions
    indices: torch.Tensor
    offsets: torch.Tensor | None
    sample_weights: torch.Tensor | None
    output_gradient: torch.Tensor
    max_indices: torch.Tensor | None
    tables: list

    def for_operator(self):
        options, *inputs, gradient, max_indices, tables = vars(self).values()
        backward = operator_sources.Backward(options, Inputs(*inputs), gradient, max_indices)
        return operator_sources.GradientSource(backward, tables)


@dataclasses.dataclass
class TableUpdate:
    """All that a step takes for one table."""

    weight: torch.Tensor
    state: list
    step: torch.Tensor
    options: UpdateOptions
    seed: int = 0
    gradient_scale: torch.Tensor | None = None
    first_row: int = 0
    first_column: int = 0


def gradient_source(gradient, table):
    backward, tables = operator_sources.gradient_source(gradient, table)
    return Source(backward.options, *backward.tensors(), tables)


@torch.no_grad()
def update_tables(rule, sources, tables):
    settings = [TableSettings(n, t.seed, t.first_row, t.first_column) for n, t in enumerate(tables)]
    names = "weight", "step", "gradient_scale", "options"
    weights, steps, scales, options = ([getattr(t, name) for t in tables] for name in names)
    state = [list(column) for column in zip(*[table.state for table in tables], strict=False)]
    sources = [source.for_operator() for source in sources]
    UpdatePlan(rule, settings, weights).run(
        options, sources, StepTensors(weights, steps, scales, state)
    )


def gradient_norms(sources, *arguments):
    return norms_operator.gradient_norms([source.for_operator() for source in sources], *arguments)


@dataclasses.dataclass
class Term:
    """A source, and for each table of the step that it concerns, what the reference needs."""

    source: Source
    exact: dict  # the float64 gradient
    error: dict  # how far a float32 sum may be from it, in units of one rounding


def _per_table(option, count):
    return option if isinstance(option, list) else [option] * count


def lookup_term(backend, lookup, tables=None, gradient=None, gradient_layout=layouts.packed):
    """The backward of a `lookups.Lookup`, whose weights are `tables` of the step."""
    count, features = len(lookup.weights), list(lookup.tables_of_features)
    tables = list(range(count)) if tables is None else tables
    modes, padding = _per_table(lookup.mode, count), _per_table(lookup.padding_idx, count)
    sizes = [_per_table(size, 1) for size in lookup.batch_sizes or []]
    layout = Layout(
        [size for weight in lookup.weights for size in weight.shape],
        features,
        [MODES.index(modes[table]) for table in features],
        [NO_PADDING if padding[table] is None else padding[table] for table in features],
        [size for ranks in sizes for size in ranks],
        [],
        False,
        lookup.spare_indices,
    )
    dtype = lookup.weights[0].dtype
    options = LookupOptions(layout, dtype, lookup.output_dtype or dtype)
    placed = lookup.on(backend.device)
    inputs = placed.indices, placed.offsets, placed.per_sample_weights
    with torch.no_grad():
        output, max_indices = Pool.run(options, Inputs(*inputs), *placed.weights)
    gradient = random_like(output) if gradient is None else torch.as_tensor(gradient).to(output)
    gradient = gradient_layout(gradient)
    exact, magnitudes, counts = (r.table_gradients for r in reference.results(lookup, gradient))
    own = {table: n for n, table in enumerate(tables) if table != NO_TABLE}
    return Term(
        Source(options, *inputs, gradient, max_indices, tables),
        {table: exact[n] for table, n in own.items()},
        {table: (counts[n] + 5) * magnitudes[n] for table, n in own.items()},
    )


def tensor_term(backend, gradient, table=0):
    """A dense or sparse gradient."""
    exact = gradient.double().to_dense()
    error = exact.abs()
    if gradient.is_sparse:
        rows = gradient._indices()[0]
        error = torch.zeros_like(exact).index_add(0, rows, gradient._values().double().abs())
        error *= len(rows)
    source = gradient_source(gradient.to(backend.device), table)
    return Term(source, {table: exact}, {table: error})


def new_table(backend, rule, weight, *, layout=layouts.packed, trained=False, **settings):
    """With `trained`, the state is random and the table has had a few steps."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    shapes = {
        Rule.SGD: [],
        Rule.ADAGRAD: [weight.shape],
        Rule.ROWWISE_ADAGRAD: [weight.shape[:1]],
        Rule.SPARSE_ADAM: [weight.shape] * 2,
    }[rule]
    state = [((torch.rand(shape) + 0.5) * trained).to(backend.device, dtype) for shape in shapes]
    fields = {field.name for field in dataclasses.fields(UpdateOptions)}
    options = {"lr": 0.1, "eps": 1e-8} | {k: settings.pop(k) for k in fields & settings.keys()}
    step = backend.tensor(3 * trained)
    weight = layout(weight.detach().to(backend.device))
    return TableUpdate(weight, state, step, UpdateOptions(**options), **settings)


def tensors_of(tables):
    return [tensor for table in tables for tensor in (table.weight, table.step, *table.state)]


def copies_of(tables):
    return [
        dataclasses.replace(
            table,
            weight=table.weight.clone(),
            state=[tensor.clone() for tensor in table.state],
            step=table.step.clone(),
        )
        for table in tables
    ]


def assert_same_tables(actual, expected):
    assert all(map(same_bits, tensors_of(actual), tensors_of(expected)))


def step(rule, terms, tables):
    update_tables(rule, [term.source for term in terms], tables)


def summed(terms, number, weight):
    """A table's float64 gradient, and a bound on the error of summing it."""
    zeros = torch.zeros(weight.shape, dtype=torch.float64)
    exact = sum((term.exact.get(number, zeros) for term in terms), zeros)
    error = sum((term.error.get(number, zeros) for term in terms), zeros)
    unit = torch.finfo(torch.promote_types(weight.dtype, torch.float32)).eps
    return exact, error * len(terms) * unit


def expected_step(rule, table, gradient):
    """The weight, then each state, if every row were in use."""
    options, count = table.options, int(table.step) + 1
    weight, *state = (tensor.cpu().double() for tensor in (table.weight, *table.state))
    lr = float(options.lr)
    if options.decoupled_weight_decay:
        weight = weight - lr * options.weight_decay * weight
    else:
        gradient = gradient + options.weight_decay * weight
    lr /= 1 + (count - 1) * options.lr_decay
    if rule == Rule.SGD:
        return [weight - lr * gradient]
    if rule == Rule.ADAGRAD:
        total = state[0] + gradient**2
        return [weight - lr * gradient / (total**0.5 + options.eps), total]
    if rule == Rule.ROWWISE_ADAGRAD:
        total = state[0] + (gradient**2).mean(1)
        return [weight - lr * gradient / (total[:, None] ** 0.5 + options.eps), total]
    beta1, beta2 = options.betas
    mean = beta1 * state[0] + (1 - beta1) * gradient
    square = beta2 * state[1] + (1 - beta2) * gradient**2
    lr *= math.sqrt(1 - beta2**count) / (1 - beta1**count)
    return [weight - lr * mean / (square**0.5 + options.eps), mean, square]


def check_step(rule, terms, tables):
    """Takes a step, and holds it against the reference. The tables should be `trained`, since from
    a state of zeros Adagrad and Adam magnify the error of a sum that is nearly zero."""
    before = copies_of(tables)
    step(rule, terms, tables)
    for number, (old, new) in enumerate(zip(before, tables, strict=True)):
        assert new.step == old.step + 1
        gradient, error = summed(terms, number, old.weight)
        if old.gradient_scale is not None:
            gradient, error = (
                gradient * float(old.gradient_scale),
                error * float(old.gradient_scale),
            )
        used = (gradient != 0).any(1)
        nudged = [gradient + error * sign for sign in (1, -1, gradient.sign())]
        results = zip(*(expected_step(rule, old, g) for g in (gradient, *nudged)), strict=True)
        pairs = zip((old.weight, *old.state), (new.weight, *new.state), results, strict=True)
        for was, actual, (exact, *others) in pairs:
            was, actual = was.cpu(), actual.cpu()
            assert same_bits(actual[~used], was[~used]), f"an unused row of table {number} changed"
            unit = torch.finfo(torch.promote_types(was.dtype, torch.float32)).eps
            allowed = sum((other - exact).abs() for other in others)
            allowed += 8 * unit * (was.double().abs() + exact.abs())
            if was.dtype.itemsize == 2:
                stored = torch.finfo(was.dtype)
                spacing = stored.eps * (exact.abs() + allowed).clamp(min=stored.smallest_normal)
                allowed += spacing if old.options.stochastic_rounding else spacing / 2
            wrong = ~((actual.double() - exact).abs() <= allowed)[used]
            assert not wrong.any(), (
                f"table {number} has {actual[used][wrong][:4]}, not {exact[used][wrong][:4]}"
            )


def check_norms(terms, weights):
    for order in NORM_ORDERS:
        norms = gradient_norms([term.source for term in terms], weights, order)
        for number, (norm, weight) in enumerate(zip(norms, weights, strict=True)):
            dtype = torch.promote_types(weight.dtype, torch.float32)
            assert (norm.shape, norm.dtype, norm.device) == ((), dtype, weight.device)
            exact, error = (
                torch.linalg.vector_norm(tensor, order) if tensor.numel() else 0
                for tensor in summed(terms, number, weight)
            )
            allowed = error + 16 * torch.finfo(dtype).eps * exact
            assert abs(float(norm) - exact) <= allowed, f"table {number}, order {order}"
