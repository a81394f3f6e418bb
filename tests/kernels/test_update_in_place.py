"""What a step owes to PyTorch as an operator in place, and what it refuses."""

import contextlib
import dataclasses
import itertools
import resource
from pathlib import Path

import pytest
import torch
from lookups import Lookup, bytes_allocated_by, random_lookup, same_bits
from steps import (
    RULE_NAMES,
    RULES,
    assert_same_tables,
    check_step,
    copies_of,
    gradient_norms,
    lookup_term,
    new_table,
    step,
    tensor_term,
    tensors_of,
    update_tables,
)

import dense_emb
from dense_emb._core.rules import Rule
from dense_emb._runtime import simulator

ADAGRAD = Rule.ADAGRAD


def two_tables(backend, rule=ADAGRAD, dtypes=(torch.float32, torch.float32)):
    lookups = [random_lookup([(5, 4)], [[2, 3]], dtype=dtype) for dtype in dtypes]
    terms = [lookup_term(backend, lookup, [t]) for t, lookup in enumerate(lookups)]
    return terms, [new_table(backend, rule, each.weights[0], trained=True) for each in lookups]


def test_a_backward_that_saved_the_table_notices_the_step(backend):
    terms, tables = two_tables(backend)
    loss = tables[0].weight.requires_grad_().square().sum()
    versions = [tensor._version for tensor in tensors_of(tables)]
    step(ADAGRAD, terms, tables)
    assert all(t._version > old for t, old in zip(tensors_of(tables), versions, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_schema_declares_what_is_written():
    arguments = torch.ops.dense_emb.update_tables.planned._schema.arguments
    assert [argument.name for argument in arguments if argument.is_write] == [
        "weights",
        "state",
        "steps",
    ]


def test_a_copy_on_write_clone_keeps_its_values(backend):
    terms, tables = two_tables(backend)
    before = tensors_of(copies_of(tables))
    clones = [tensor._lazy_clone() for tensor in tensors_of(tables)]
    check_step(ADAGRAD, terms, tables)
    assert all(map(same_bits, clones, before))


def test_tables_may_be_columns_of_one_buffer(backend):
    terms, tables = two_tables(backend)
    buffer = torch.randn(5, 8, device=backend.device)
    tables[0].weight, tables[1].weight = buffer[:, ::2], buffer[:, 1::2]
    check_step(ADAGRAD, terms, tables)


def test_interleaved_rows_are_taken_unless_they_overlap(backend):
    terms, tables = two_tables(backend)
    buffer = torch.randn(40, device=backend.device)
    tables[0].weight = buffer.as_strided((5, 4), (4, 3))
    with pytest.raises(ValueError, match="share their memory"):
        step(
            ADAGRAD,
            terms,
            [dataclasses.replace(tables[0], weight=buffer.as_strided((5, 4), (3, 4))), tables[1]],
        )
    check_step(ADAGRAD, terms, tables)


def spoil(name, change):
    def apply(source, table):
        owner = source if hasattr(source, name) else table
        setattr(owner, name, change(getattr(owner, name)))

    return apply


REFUSALS = {
    "integer table": (spoil("weight", torch.Tensor.long), TypeError, "torch.int64"),
    "broadcast table": (spoil("weight", lambda w: w[:1].expand(5, 4)), ValueError, "share their"),
    "3-D table": (spoil("weight", lambda w: w[None]), ValueError, "must be 2-D"),
    "no state": (spoil("state", lambda s: []), ValueError, "state tensors"),
    "short state": (spoil("state", lambda s: [s[0][:4]]), ValueError, r"state.*\[4, 4\]"),
    "16-bit state": (spoil("state", lambda s: [s[0].half()]), TypeError, "state.*float16"),
    "strided state": (spoil("state", lambda s: [s[0].T.contiguous().T]), ValueError, "contiguous"),
    "float step": (spoil("step", torch.Tensor.float), TypeError, "step.*int64"),
    "two steps": (spoil("step", lambda step: step.repeat(2)), ValueError, "step.*2 elements"),
    "two scales": (spoil("gradient_scale", lambda _: torch.ones(2)), ValueError, "2 elements"),
    "another table": (spoil("tables", lambda _: [2]), ValueError, "a gradient is for"),
    "another shape": (
        spoil(
            "options",
            lambda options: dataclasses.replace(
                options, layout=options.layout._replace(table_shapes=[6, 4])
            ),
        ),
        ValueError,
        r"its gradient has \[6, 4\]",
    ),
}


@pytest.mark.backends("cpu-baseline", "portable", "gpu")
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refused_step_changes_nothing(backend, refusal):
    change, error, words = REFUSALS[refusal]
    for first in (torch.float32, torch.bfloat16, torch.float64):
        terms, tables = two_tables(backend, dtypes=(first, torch.float32))
        change(terms[1].source, tables[1])
        before = copies_of(tables)
        with pytest.raises(error, match=words):
            step(ADAGRAD, terms, tables)
        assert_same_tables(tables, before)


@pytest.mark.backends("cpu-baseline", "gpu")
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_kernels_refuse_memory_that_they_cannot_write(backend, first):
    terms, tables = two_tables(backend, dtypes=(first, torch.float32))
    before = copies_of(tables)

    def refuses(words, **changes):
        with pytest.raises(ValueError, match=words):
            step(ADAGRAD, terms, [tables[0], dataclasses.replace(tables[1], **changes)])
        assert_same_tables(tables, before)

    refuses("share their memory", state=[tables[1].weight])
    freed = torch.ones(220, device=backend.device)[200:].view(5, 4)
    freed.untyped_storage().resize_(0)
    refuses("freed", weight=freed)
    if backend.device.type == "cpu":
        misaligned = torch.frombuffer(bytearray(81), dtype=torch.float32, offset=1)
        refuses("middle of an element", weight=misaligned.view(5, 4))
    terms[1].source.output_gradient = terms[1].source.output_gradient[:, :3]
    refuses("output_gradient has shape")


DTYPE_PAIRS = list(itertools.permutations([torch.float32, torch.bfloat16, torch.float64], 2))


@contextlib.contextmanager
def little_memory(device, spare=200 << 20):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + spare) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    dense_emb.empty_cache()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("hungry", [0, 1, 2])
@pytest.mark.parametrize("dtypes", DTYPE_PAIRS, ids=str)
def test_a_step_that_runs_out_of_memory_changes_no_table(backend, dtypes, hungry):
    terms, tables = two_tables(backend, dtypes=(*dtypes, torch.float16))
    source = terms[hungry].source
    # Never written, so they take no memory. Sorting them would take gigabytes.
    ids = torch.empty((2, 2**26), dtype=torch.int32, device=backend.device)
    sources = [term.source for term in terms]
    sources[hungry] = dataclasses.replace(source, indices=ids, offsets=None)
    before = copies_of(tables)
    with little_memory(backend.device), pytest.raises(RuntimeError, match=r"of memory|allocate"):
        update_tables(ADAGRAD, sources, tables)
    assert_same_tables(tables, before)
    check_step(ADAGRAD, terms, tables)


@pytest.mark.parametrize("rule", RULES[1:], ids=RULE_NAMES[1:])
@pytest.mark.parametrize("first", [torch.bfloat16, torch.float64], ids=str)
def test_nor_does_one_that_fails_in_the_portable_rule(backend, rule, first, monkeypatch):
    terms, tables = two_tables(backend, rule, (first, torch.float64))
    tables[1].options.eps = failing = 0.125
    add = torch.Tensor.__add__

    def add_or_fail(tensor, other):
        if other is failing:
            raise torch.OutOfMemoryError
        return add(tensor, other)

    before = copies_of(tables)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch.Tensor, "__add__", add_or_fail)
        step(rule, terms, tables)
    assert_same_tables(tables, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_two_tables_in_one_memory_are_refused(backend, dtype):
    terms, tables = two_tables(backend, dtypes=(dtype, dtype))
    tables[1].weight = tables[0].weight.detach()
    with pytest.raises(ValueError, match="share their memory"):
        step(ADAGRAD, terms, tables)


def test_only_three_norms_are_offered():
    with pytest.raises(ValueError, match="order is 3"):
        gradient_norms([], [torch.ones(2, 2)], 3)


@pytest.mark.backends("cpu-baseline", "sim32", "gpu")
def test_workspace_follows_the_ids_and_not_the_rows_or_the_width(backend):
    def workspace(rows, width, bags):
        ids = torch.randint(rows, (bags * 10,))
        lookup = Lookup(ids, [torch.ones(rows, width)], torch.arange(bags + 1) * 10)
        terms = [lookup_term(backend, lookup)]
        tables = [new_table(backend, Rule.ROWWISE_ADAGRAD, lookup.weights[0])]
        used = bytes_allocated_by(lambda: step(Rule.ROWWISE_ADAGRAD, terms, tables))
        assert used["results"] == used["gradient_copy"] == 0
        return used["workspace"]

    small = workspace(1000, 16, 500)
    assert workspace(100_000, 16, 500) < small + 100_000
    assert workspace(1000, 64, 500) < small + 5000 * 48  # a byte for each id and new column
    assert workspace(1000, 16, 1000) <= small + 48 * 5000 + 16 * 500


@pytest.mark.backends("sim")
@pytest.mark.parametrize("rule", RULES, ids=RULE_NAMES)
def test_neither_a_step_nor_a_norm_waits_for_the_device(backend, rule):
    terms, tables = two_tables(backend, rule)
    terms.append(tensor_term(backend, torch.ones(5, 4).to_sparse(1)))
    simulator.simulate(backend.warp_width, counting=True, capturing=True)
    simulator.take_simulator_events()
    gradient_norms([term.source for term in terms], [table.weight for table in tables], 2)
    step(rule, terms, tables)
    names = [event.name for event in simulator.take_simulator_events()]
    assert names
    assert "wait" not in names


@pytest.mark.gpu
@pytest.mark.backends("gpu")
@pytest.mark.parametrize("rule", RULES, ids=RULE_NAMES)
def test_a_captured_step_reads_the_rate_and_counts_at_each_replay(backend, rule):
    terms, tables = two_tables(backend, rule, (torch.float32, torch.bfloat16))
    terms += terms
    lr = backend.tensor(0.1)
    for table in tables:
        table.options.lr = lr
    step(rule, terms, tables)
    eager = copies_of(tables)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(rule, terms, tables)
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        graph.replay()
        step(rule, terms, eager)
    assert_same_tables(tables, eager)
