"""Lookups without pooling, through `EmbeddingSequences`: rows, gradients, faults and steps."""

import pytest
import torch
from faults import BAD_OFFSETS, error_from
from lookups import assert_equal
from quantized import decode
from sequences import (
    LENGTHS,
    ROWS,
    VARIABLE,
    float64_copies,
    make_sequence_batch,
    make_sequences,
    rows_of,
    whole_numbers_like,
)
from torch.nn.utils import clip_grad_norm_
from training import OPTIMIZERS, Reference, assert_close, is_lazy

import dense_emb
from dense_emb import Table, optim
from dense_emb._runtime import simulator


def check(sequences, batch, make_gradient=whole_numbers_like):
    output, copies = sequences(*batch), float64_copies(sequences)
    expected = rows_of(copies, batch)
    assert_equal(output, expected.to(output.dtype))
    gradient = make_gradient(output)
    ours = torch.autograd.grad(output, list(sequences.weights.values()), gradient)
    theirs = torch.autograd.grad(expected, list(copies.values()), gradient.cpu().double())
    for found, right in zip(ours, theirs, strict=True):
        assert_equal(found, right)


def test_each_id_gets_its_row_and_padding_zeros(backend):
    sequences = make_sequences(backend.device)
    for lengths in *LENGTHS.values(), VARIABLE:
        batch = make_sequence_batch(sequences, lengths)
        check(sequences, batch)
        check(sequences, batch._replace(indices=batch.indices.int(), offsets=batch.offsets.int()))


@pytest.mark.parametrize("width", [1, 16, 300])
def test_every_dtype_and_width(backend, width):
    for dtype, output_dtype in [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, None),
        (torch.float16, torch.float32),
        (torch.float64, None),
    ]:
        sequences = make_sequences(backend.device, width, dtype=dtype, output_dtype=output_dtype)
        batch = make_sequence_batch(sequences, LENGTHS["a feature without ids"])
        assert sequences(*batch).dtype == (output_dtype or dtype)
        check(sequences, batch)


def test_long_sequences_beside_short_ones(backend):
    sequences = make_sequences(backend.device, 4)
    check(sequences, make_sequence_batch(sequences, [[1, 0], [3000, 1500], [0, 2]]))


def test_gradients_of_any_layout(backend):
    sequences = make_sequences(backend.device)
    batch = make_sequence_batch(sequences)
    for make_gradient in (
        lambda output: output.new_ones(()).expand_as(output),
        lambda output: whole_numbers_like(output[0]).expand_as(output),
        lambda output: whole_numbers_like(output.T).contiguous().T,
        lambda output: whole_numbers_like(output.repeat(1, 2))[:, 5:],
    ):
        check(sequences, batch, make_gradient)


@pytest.mark.parametrize("features", [32, 33, 300])
def test_many_features(backend, features):
    """On a GPU, slices travel as arguments up to 32, and share their blocks in sets of 256."""
    tables = {f"t{number}": Table(4, 2) for number in range(features)}
    sequences = dense_emb.EmbeddingSequences(tables, device=backend.device)
    ids = {name: [[n % 4] * (n % 3)] for n, name in enumerate(tables)}
    expected = torch.cat([sequences.weights[name][own[0]] for name, own in ids.items()])
    assert_equal(sequences(*sequences.pack(ids).to(backend.device)), expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_rows(backend, bits):
    sequences = dense_emb.quantize(make_sequences(backend.device), bits)
    decoded = {name: decode(table, 5, bits) for name, table in sequences.weights.items()}
    for lengths in LENGTHS["mixed"], VARIABLE:
        batch = make_sequence_batch(sequences, lengths)
        assert_close(sequences(*batch), rows_of(decoded, batch))


@pytest.mark.parametrize("bad", [ROWS, -1, 2**32 + 1])
def test_a_bad_id_is_named(backend, bad):
    sequences = make_sequences(backend.device)
    batch = sequences.pack({"x": [[1, 2]], "y": [[4, bad]], "z": [[5]]}).to(backend.device)

    def look_up():
        assert sequences(*batch).any(1).tolist() == [True, True, True, False, True]

    name = "1" if backend.defers_errors else "'y'"
    assert f"feature {name} has id {bad} at position 3" in error_from(backend, look_up, IndexError)


def test_bad_offsets_are_named_and_give_no_row(backend):
    sequences = make_sequences(backend.device).select(["x", "y"])
    optimizer = optim.SGD(sequences.parameters(), lr=1)
    for offsets, pattern, _ in BAD_OFFSETS.values():
        sizes = [len(offsets) // 2, (len(offsets) - 1) // 2]
        batch = backend.tensor([0, 1, 2, 4]), backend.tensor(offsets), None, sizes
        with pytest.raises(ValueError, match=pattern):
            output = sequences(*batch)
            assert not output.any()
            dense_emb.check_errors()
        if backend.defers_errors and len(offsets) > 1:  # a step must stay in bounds
            for _ in range(2):
                output.backward(torch.ones_like(output), retain_graph=True)
            optimizer.step()
            optimizer.zero_grad()
            assert all(table.isfinite().all() for table in sequences.parameters())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_steps_with_accumulation_and_clipping(backend, kind):
    sequences = make_sequences(backend.device)
    copies, options = float64_copies(sequences), {"lr": 0.1, "weight_decay": 0.01}
    optimizers = (
        kind(sequences.parameters(), **options),
        Reference(kind, copies.values(), **options),
    )
    for passes in [LENGTHS["mixed"]], [VARIABLE, LENGTHS["no ids"], LENGTHS["mixed"]]:
        for seed, lengths in enumerate(passes):
            batch = make_sequence_batch(sequences, lengths, seed)
            sequences(*batch).sin().sum().backward()
            rows_of(copies, batch).sin().sum().backward()
            for tables in sequences.weights, copies:
                tables["b"].grad.mul_(0.5)  # so that a lookup's tables differ in their scales
        norm = clip_grad_norm_(sequences.parameters(), 2.0)
        assert_close(norm, clip_grad_norm_(copies.values(), 2.0))
        assert all(is_lazy(table.grad) for table in sequences.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, table in sequences.weights.items():
        assert_close(table, copies[name])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_one_step_sums_sequences_and_bags_of_a_shared_table(backend, mode):
    sequences = make_sequences(backend.device)
    bags = dense_emb.EmbeddingBags({"b": Table(ROWS, 5, mode)}, spare_indices=True)
    bags.b_weight, copies = sequences.b_weight, float64_copies(sequences)
    optimizer = optim.SGD(sequences.parameters(), lr=1)
    ids, offsets = backend.tensor([1, 7, 2, 9, 5, 4]), backend.tensor([0, 3, 5])
    weights = None if mode == "max" else torch.full([6], 2.0, device=backend.device)
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[mode]
    for seed, lengths in enumerate([LENGTHS["mixed"], VARIABLE]):
        batch = make_sequence_batch(sequences, lengths, seed)
        sequences(*batch).sin().sum().backward()
        bags(ids, offsets, weights).sin().sum().backward()
        rows_of(copies, batch).sin().sum().backward()
        for bag in [1, 7, 2], [9, 5]:
            (reduce(copies["b"][bag], 0) * (1 if weights is None else 2)).sin().sum().backward()
    assert is_lazy(bags.b_weight.grad)
    optimizer.step()
    for name, table in sequences.weights.items():
        assert_close(table, copies[name] - copies[name].grad)


@pytest.mark.backends("sim")
def test_a_step_never_waits(backend):
    sequences = make_sequences()
    optimizer = optim.Adagrad(sequences.parameters())
    batch = make_sequence_batch(sequences)
    simulator.simulate(backend.warp_width, counting=True)
    simulator.take_simulator_events()
    sequences(*batch).sum().backward()
    optimizer.step()
    names = [event.name for event in simulator.take_simulator_events()]
    assert ["PoolBags" in name for name in names[:3]] == [False, False, True]
    assert "wait" not in names
