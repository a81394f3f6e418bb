"""`EmbeddingSequences` as a module: its arguments, `split`, copies, compilers and export."""

import copy
import io
import pickle

import pytest
import torch
from lookups import assert_equal
from sequences import (
    FEATURES,
    LENGTHS,
    PADDING,
    ROWS,
    VARIABLE,
    float64_copies,
    ids_by_feature,
    make_sequence_batch,
    make_sequences,
    rows_of,
)
from serving import ANY, BAD_IDS, BAD_OFFSETS, spoiled
from torch import nn
from training import assert_close, is_lazy

import dense_emb
from dense_emb import EmbeddingSequences, Table, optim

FORMS = pytest.mark.parametrize(
    "form", [lambda m: m, dense_emb.quantize, dense_emb.to_torch], ids=["float", "8 bits", "torch"]
)


def test_tables_must_have_one_width():
    with pytest.raises(ValueError, match=r"widths \{'a': 2, 'b': 3\}"):
        EmbeddingSequences({"a": Table(4, 2), "b": Table(4, 3)})
    sequences = make_sequences()
    sequences.b_weight = nn.Parameter(torch.zeros(ROWS, 2))
    with pytest.raises(ValueError, match="widths 5 and 2"):
        sequences(*make_sequence_batch(sequences))


@FORMS
def test_sample_weights_are_refused(form):
    sequences = form(make_sequences())
    indices, offsets, *_ = make_sequence_batch(sequences)
    with pytest.raises(ValueError, match="per_sample_weights cannot be used without pooling"):
        sequences(indices, offsets, torch.ones(len(indices)))


@pytest.mark.parametrize("lengths", [LENGTHS["mixed"], VARIABLE])
def test_the_host_never_reads_a_tensor(lengths):
    """Reading a meta tensor fails, where reading a GPU tensor would wait."""
    sequences = make_sequences("meta")
    batch = make_sequence_batch(sequences, lengths)
    output = sequences(*batch)
    output.sum().backward()
    assert output.shape == (len(batch.indices), 5)


@pytest.mark.parametrize("lengths", [*LENGTHS.values(), VARIABLE])
def test_split_gives_jagged_views(lengths):
    sequences = make_sequences()
    batch = make_sequence_batch(sequences, lengths)
    output = sequences(*batch)
    parts = sequences.split(output, batch)
    assert list(parts) == list(FEATURES)
    assert_equal(torch.cat([part.values() for part in parts.values()]), output)
    for part, own in zip(parts.values(), lengths, strict=True):
        assert part.offsets().diff().tolist() == own
        assert part.values().untyped_storage().data_ptr() == output.untyped_storage().data_ptr()
        if sum(own):
            assert part.to_padded_tensor(0.0).shape == (len(own), max(own), 5)


def test_gradients_pass_through_split():
    sequences = make_sequences()
    batch = make_sequence_batch(sequences)
    parts = sequences.split(sequences(*batch), batch)
    parts["y"].to_padded_tensor(0.0).sum().backward()
    assert_equal(sequences.b_weight.grad[:, 0], ids_by_feature(batch)["y"].bincount(minlength=ROWS))
    assert not sequences.a_weight.grad.any()


def test_split_refuses_what_does_not_fit():
    sequences = make_sequences()
    batch = spoiled({})
    output = sequences(*batch)
    with pytest.raises(ValueError, match="a row for each of the batch's 6 ids"):
        sequences.split(output[1:], batch)
    with pytest.raises(TypeError, match="what pack returned"):
        sequences.split(output, batch.offsets)
    for change in BAD_OFFSETS.values():
        with pytest.raises(ValueError, match=r"offsets must|does not fit"):
            sequences.split(output, spoiled(change))


@FORMS
def test_selections_and_copies(form):
    sequences = form(make_sequences())
    batch = make_sequence_batch(sequences)
    output = sequences(*batch)
    for other in copy.deepcopy(sequences), pickle.loads(pickle.dumps(sequences)):
        assert_equal(other(*batch), output)
    selection = sequences.select(["z", "x"])
    assert type(selection) is type(sequences)
    assert selection.a_weight is sequences.a_weight
    ids = {name: [ids_by_feature(batch)[name]] for name in "zx"}
    parts = sequences.split(output, batch)
    assert_equal(selection(*selection.pack(ids)), torch.cat([parts[n].values() for n in "zx"]))


def test_the_state_dict_pack_and_resize_are_those_of_bags():
    tables = {"words": Table(50, 3, hashed=True), "items": Table(4, 3, padding_idx=0)}
    bags, sequences = dense_emb.EmbeddingBags(tables), EmbeddingSequences(tables)
    for module in bags, sequences:
        module.resize("items", 9)
    sequences.load_state_dict(bags.state_dict())
    batch = sequences.pack({"words": ["an", "id"], "items": [8, 0]})
    assert_equal(sequences(*batch), torch.cat(list(bags.split(bags(*batch)).values())))


def test_second_derivatives():
    sequences = make_sequences(dtype=torch.float64, width=2)
    batch = make_sequence_batch(sequences)

    def call(a, b):
        return torch.func.functional_call(sequences, {"a_weight": a, "b_weight": b}, batch).sin()

    assert torch.autograd.gradgradcheck(call, list(sequences.parameters()), fast_mode=True)


def test_one_compiled_graph_takes_any_lengths_and_keeps_gradients_lazy():
    torch.compiler.reset()
    sequences = make_sequences()
    optimizer, copies = optim.SGD(sequences.parameters(), lr=1), float64_copies(sequences)
    compiled = torch.compile(
        lambda *batch: sequences(*batch).sin().sum(), fullgraph=True, backend="aot_eager"
    )
    for number, lengths in enumerate([LENGTHS["mixed"], LENGTHS["a feature without ids"]]):
        batch = make_sequence_batch(sequences, lengths)
        for tensor in batch[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            compiled(*batch).backward()
        rows_of(copies, batch).sin().sum().backward()
    assert is_lazy(sequences.a_weight.grad)
    optimizer.step()
    for name, table in sequences.weights.items():
        assert_close(table, copies[name] - copies[name].grad)
    with pytest.raises(IndexError, match="feature 'z' has id 11"):
        compiled(*spoiled(BAD_IDS["an id past the end"]))


class Padded(nn.Module):
    def __init__(self, sequences):
        super().__init__()
        self.sequences = sequences

    def forward(self, *batch):
        return self.sequences.split(self.sequences(*batch), batch)["z"].to_padded_tensor(0.0)


def test_split_in_a_compiled_model():
    torch.compiler.reset()
    model = Padded(make_sequences())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for lengths in LENGTHS["mixed"], LENGTHS["a feature without ids"]:
        batch = make_sequence_batch(model.sequences, lengths)
        assert_equal(compiled(*batch), model(*batch))
    with pytest.raises(NotImplementedError, match="cannot record the nested tensors"):
        torch.export.export(model, batch[:2])


@FORMS
def test_an_exported_program_takes_any_lengths(form):
    sequences = form(make_sequences())
    example = make_sequence_batch(sequences)[:2]
    program = torch.export.export(sequences, example, dynamic_shapes=([ANY], [ANY]))
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module(check_guards=False)
    for lengths in LENGTHS.values():
        if lengths[0] or form is not dense_emb.to_torch:  # torch's own operators need a sample
            batch = make_sequence_batch(sequences, lengths)
            assert_equal(loaded(*batch[:2]), sequences(*batch))
    for change in (BAD_IDS | BAD_OFFSETS).values():
        with pytest.raises((IndexError, ValueError, RuntimeError)):
            loaded(*spoiled(change)[:2])


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_to_torch_trains_and_can_be_scripted():
    plain = dense_emb.to_torch(make_sequences())
    scripted, copies = torch.jit.script(plain), float64_copies(plain)
    for lengths in LENGTHS["mixed"], VARIABLE:
        batch = make_sequence_batch(plain, lengths)
        assert_equal(scripted(*batch), rows_of(copies, batch))
        plain(*batch).sum().backward()
        rows_of(copies, batch).sum().backward()
    assert not plain.a_weight.grad[PADDING].any()
    for name, table in plain.weights.items():
        assert_equal(table.grad, copies[name].grad)


def dynamic_and_plain(device="cpu"):
    tables = {"raw": Table(2, 4, dynamic=True), "plain": Table(3, 4)}
    return EmbeddingSequences(tables, {"p": "plain", "r": "raw", "again": "raw"}, device=device)


@pytest.mark.backends("cpu-baseline", "sim32", "portable", "gpu")
def test_a_dynamic_table_gives_zeros_for_an_id_without_a_row(backend):
    sequences = dynamic_and_plain(backend.device)
    optimizer = optim.SGD(sequences.parameters(), lr=1)
    seen = sequences.pack({"p": [[2]], "r": [[-1, 2**40, 0]], "again": [[7]]}).to(backend.device)
    sequences.admit(seen, optimizer)
    rows = dict(zip(*[part.tolist() for part in sequences.vocabulary("raw")], strict=True))
    batch = sequences.pack({"p": [[], [1]], "r": [[5, -1], [0]], "again": [[-1], [6]]})
    output, before = sequences(*batch.to(backend.device)), sequences.raw_weight.detach().clone()
    zeros, known = before[0] * 0, before[[rows[-1], rows[0], rows[-1]]]
    assert_equal(output, torch.stack([sequences.plain_weight[1], zeros, *known, zeros]))
    assert_equal(dense_emb.quantize(sequences)(*batch.to(backend.device)).any(1), output.any(1))
    output.sum().backward()
    optimizer.step()
    before[rows[-1]] -= 2
    before[rows[0]] -= 1
    assert_equal(sequences.raw_weight, before)


def test_an_exported_program_takes_raw_ids():
    sequences = dynamic_and_plain()
    example = sequences.pack({"p": [[2], []], "r": [["a", "b"], ["c"]], "again": [["d"], []]})
    sequences.admit(example)
    program = torch.export.export(sequences, example[:2], dynamic_shapes=([ANY], [ANY]))
    batch = sequences.pack({"p": [[0, 1]], "r": [["new", "d"]], "again": [["a", "a", "b"]]})
    assert_equal(program.module()(*batch[:2]), sequences(*batch))


@pytest.mark.parametrize("copy_of", [copy.deepcopy, dense_emb.quantize])
def test_a_served_copy_follows_the_changes(copy_of):
    sequences = dynamic_and_plain()
    optimizer, changes = optim.SGD(sequences.parameters(), lr=1), dense_emb.Changes(sequences)
    served, version = copy_of(sequences), changes.version
    for ids in ["a"], ["b", "a", "c", "d", "e"]:  # which makes the table grow
        batch = sequences.pack({"p": [[1]], "r": [ids], "again": [["a"]]})
        sequences.admit(batch, optimizer)
        sequences(*batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        version = dense_emb.apply_changes(served, changes.take(), version)
        assert served(*batch).any(1).all()
        assert_equal(served(*batch), copy_of(sequences)(*batch))
