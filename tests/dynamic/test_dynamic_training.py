"""What growth and eviction do to gradients and optimizers, and what `admit` refuses."""

import copy
import functools
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dynamic import assert_same_bits, batch_of, dynamic_bags, rows_by_id, snapshot, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dense_emb
from dense_emb import Table, optim
from dense_emb._lazy.gradient import is_lazy

pytestmark = pytest.mark.usefixtures("small_heap")

OPTIMIZERS = {
    "Adagrad": functools.partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5),
    "RowwiseAdagrad": functools.partial(optim.RowwiseAdagrad, lr=0.1),
    "SparseAdam": functools.partial(optim.SparseAdam, lr=0.1),
    "Combined": lambda tables: optim.Combined(optim.Adagrad(tables, lr=0.1)),
    "torch-Adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
    "torch-Adam": functools.partial(torch.optim.Adam, lr=0.1, weight_decay=0.1, fused=True),
    "torch-momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "torch-sparse-momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "torch-Rprop": torch.optim.Rprop,
}


def state_by_row(bags, optimizer):
    state = optimizer.state[bags.t_weight]
    return {k: v.to_dense().clone() for k, v in state.items() if torch.is_tensor(v) and v.dim()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_kept_rows_keep_their_state_and_new_ones_start_afresh(name):
    bags = dynamic_bags(2, max_embeddings=4, sparse="sparse" in name)
    weight, optimizer = bags.t_weight, OPTIMIZERS[name](bags.parameters())
    first = {"sum": 0.5 if name.endswith(("Adagrad", "-Adagrad")) else 0, "step_size": 0.01}
    first["sum"] *= name != "RowwiseAdagrad"
    train(bags, optimizer, [10, 20])
    for new, evicted in ([30], []), ([40, 50], [10]), ([60], [20]):
        before, rows = state_by_row(bags, optimizer), rows_by_id(bags)
        bags.admit(batch_of(bags, new), optimizer)
        assert bags.t_weight is weight and rows.keys() - rows_by_id(bags).keys() == set(evicted)
        assert before
        for key, state in state_by_row(bags, optimizer).items():
            for id, row in rows_by_id(bags).items():
                fresh = torch.full_like(state[row], first.get(key, 0))
                assert_same_bits(state[row], fresh if id in new else before[key][row])
        train(bags, optimizer, new)


def test_a_gradient_stays_lazy_and_right_when_its_table_grows(backend):
    """Also one whose forward ran before the growth."""
    results = []
    for rows in 2, 16:
        torch.manual_seed(0)
        tables = {"t": Table(rows, 4, dynamic=True), "u": Table(rows, 2, dynamic=True)}
        bags = dense_emb.EmbeddingBags(tables, device=backend.device)
        optimizer, losses = optim.RowwiseAdagrad(bags.parameters(), lr=0.1), []
        for ids in [1, 2], [2, 3, 4], [5, 6, 7, 8, 9]:
            batch = bags.pack({"t": ids, "u": [1] * len(ids)}).to(backend.device)
            bags.admit(batch, optimizer)
            losses.append(bags(*batch).square().sum())
            if len(ids) == 2:
                losses.pop().backward()
                torch.nn.utils.clip_grad_norm_(bags.parameters(), 0.5)
        sum(losses).backward()
        assert is_lazy(bags.t_weight.grad) and is_lazy(bags.u_weight.grad)
        optimizer.step()
        results.append([bags.t_weight.detach(), bags.u_weight.detach()[:2]])
    torch.testing.assert_close(*results)


def look_up(bags, ids):
    return bags(*batch_of(bags, ids)).sum()


def on_cpu_copies(bags, ids):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return look_up(bags, ids)


@pytest.mark.parametrize("kind", ["lazy", "dense", "sparse"])
@pytest.mark.parametrize(
    "forward",
    [look_up, on_cpu_copies, functools.partial(checkpoint, look_up, use_reentrant=False)],
)
def test_an_id_with_a_gradient_to_come_is_not_evicted(kind, forward):
    bags = dynamic_bags(3, max_embeddings=3, sparse=kind == "sparse")
    optimizer = (optim.SGD if kind == "lazy" else torch.optim.SGD)(bags.parameters(), lr=0.1)
    for id in 1, 2, 3:
        bags.admit(batch_of(bags, [id]), optimizer)
    loss = forward(bags, [1, 99])  # the oldest, and never given to admit again
    for newcomer in 4, 5:
        bags.admit(batch_of(bags, [newcomer]), optimizer)
        assert 1 in rows_by_id(bags)
        before = snapshot(bags)
        with pytest.raises(RuntimeError, match="max_embeddings=3, which is 1 too few"):
            bags.admit(batch_of(bags, [newcomer, 7, 8]), optimizer)
        assert_same_bits(snapshot(bags), before)
        if newcomer == 4:
            loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    bags.admit(batch_of(bags, [6, 7, 8]), optimizer)
    assert rows_by_id(bags).keys() == {6, 7, 8}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_on_the_same_rows_or_raises(reentrant):
    bags, scale = dynamic_bags(8, min_count=2), torch.ones((), requires_grad=True)

    def forward(ids):
        return checkpoint(lambda s: s * look_up(bags, ids), scale, use_reentrant=reentrant)

    bags.admit(batch_of(bags, [1, 1, 2]))
    unharmed, harmed = forward([1, 9]), forward([1, 2])
    bags.admit(batch_of(bags, [2, 3, 3]))
    (unharmed + forward([2, 3])).backward()
    assert bags.t_weight.grad[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    with pytest.raises(RuntimeError, match="before its first forward"):
        harmed.backward()

    def with_admit(s):
        bags.admit(batch_of(bags, [4]))
        return s * look_up(bags, [1])

    with pytest.raises(RuntimeError, match="count the ids twice"):
        checkpoint(with_admit, scale, use_reentrant=reentrant).backward()


def test_trainable_sample_weights_say_when_to_admit():
    bags, weights = dynamic_bags(), torch.ones(1, requires_grad=True)
    bags.admit(batch := batch_of(bags, [1]))
    output = bags(*batch[:2], weights)
    output.sum().backward(retain_graph=True)
    torch.testing.assert_close(weights.grad[0], bags.t_weight[0].sum())
    bags.admit(batch_of(bags, [2]))
    with pytest.raises(RuntimeError, match="before its first forward"):
        output.sum().backward()


@pytest.mark.parametrize("in_backward", [False, True])
def test_every_optimizer_of_a_table_follows_it(in_backward):
    """A fused one would write past its state."""
    bags = dynamic_bags(2, max_embeddings=4)
    other, given = torch.optim.Adam(bags.parameters(), fused=True), optim.Adagrad(bags.parameters())
    train(bags, other, [1, 2])
    if in_backward:
        bags.t_weight.register_post_accumulate_grad_hook(lambda _: other.step())
    bags.admit(batch_of(bags, [3, 4]), None if in_backward else given)
    assert state_by_row(bags, other)["exp_avg"].any(1).tolist() == [True, True, False, False]
    bags.admit(batch_of(bags, [5]), None if in_backward else given)
    assert state_by_row(bags, other)["exp_avg"].any(1).tolist() == [False, True, False, False]


def test_a_row_that_a_load_has_freed_needs_the_optimizer():
    bags = dynamic_bags(4)
    optimizer, earlier = optim.Adagrad(bags.parameters()), copy.deepcopy(bags.state_dict())
    train(bags, optimizer, [1])
    bags.load_state_dict(earlier)
    with pytest.raises(ValueError, match="stale"):
        bags.admit(batch_of(bags, [2]))


def test_threads_may_admit_at_once():
    bags = dynamic_bags(4096, 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ids: bags.admit(bags.pack({"t": ids})), torch.arange(4000).split(20)))
    assert sorted(rows_by_id(bags)) == sorted(rows_by_id(bags).values()) == list(range(4000))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_to_empty_leaves_an_empty_vocabulary(device):
    bags = dynamic_bags(device=device).to_empty(device="cpu")
    bags.admit(batch_of(bags, [7, 8]))
    assert rows_by_id(bags) == {7: 0, 8: 1}


def test_a_batch_that_does_not_fit_changes_no_table(backend):
    tables = {
        "a": Table(1, 2, dynamic=True, min_count=2),
        "b": Table(2, 2, dynamic=True, max_embeddings=2),
    }
    bags = dense_emb.EmbeddingBags(tables, device=backend.device)
    optimizer = optim.Adagrad(bags.parameters())
    bags.admit(bags.pack({"a": [[1, 1, 2]], "b": [[1]]}).to(backend.device), optimizer)
    before = snapshot(bags, optimizer)
    batch = bags.pack({"a": [[1, 1, 2, 3]], "b": [[1, 1, 2, 3]]}).to(backend.device)
    with pytest.raises(RuntimeError, match="table 'b'"):
        bags.admit(batch, optimizer)
    assert_same_bits(snapshot(bags, optimizer), before)


class FailingAllocation(TorchDispatchMode):
    def __init__(self, successes):
        super().__init__()
        self.left = successes

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        allocates = any(result.alias_info is None for result in operator._schema.returns)
        if allocates and "Tensor" in str(operator._schema).partition("->")[2]:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return operator(*arguments, **(keywords or {}))


def test_running_out_of_memory_at_any_point_changes_nothing():
    tables = {
        "grows": Table(2, 2, dynamic=True, min_count=2),
        "evicts": Table(2, 2, dynamic=True, max_embeddings=2),
    }
    bags = dense_emb.EmbeddingBags(tables)
    optimizer = optim.SparseAdam(bags.parameters())
    batch = bags.pack({"grows": [[1, 1, 2, 2, 3]], "evicts": [[1, 2]]})
    bags.admit(batch, optimizer)
    bags(*batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    before, batch = snapshot(bags, optimizer), bags.pack({"grows": [[1, 3, 4]], "evicts": [[2, 3]]})
    for successes in range(1000):
        try:
            with FailingAllocation(successes):
                bags.admit(batch, optimizer)
            break
        except torch.OutOfMemoryError:
            assert_same_bits(snapshot(bags, optimizer), before)
    assert successes > 50
    assert [rows_by_id(bags, name).keys() for name in tables] == [{1, 2, 3}, {2, 3}]


@pytest.mark.parametrize("max_embeddings", [2, None])
def test_admit_refuses_to_leave_an_optimizer_stale(max_embeddings):
    bags = dynamic_bags(2, max_embeddings=max_embeddings)
    optimizer = optim.Adagrad(bags.parameters())
    train(bags, optimizer, [1])
    bags.admit(batch_of(bags, [2]))  # its row has never had state
    before = snapshot(bags, optimizer)
    for given in None, torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]):
        with pytest.raises(ValueError, match="state of its Adagrad stale"):
            bags.admit(batch_of(bags, [1, 3]), given)
        assert_same_bits(snapshot(bags, optimizer), before)
    del optimizer
    gc.collect()
    bags.admit(batch_of(bags, [1, 3]))
    assert 3 in rows_by_id(bags)
    optimizer = torch.optim.Adam(bags.parameters(), fused=True)
    train(bags, optimizer, [1])
    with pytest.raises(ValueError, match="state of its Adam stale"):
        bags.admit(batch_of(bags, [4, 5] if max_embeddings else [4, 5, 6]))


def test_a_backward_needs_admit_but_a_forward_does_not():
    tables = {"t": Table(4, 2, dynamic=True), "u": Table(4, 2, dynamic=True)}
    bags = dense_emb.EmbeddingBags(tables)
    batch, tower = bags.pack({"t": [1], "u": [2]}), bags.select(["t"])
    assert not bags(*batch).any()
    tower.admit(batch_of(tower, [1]))
    with pytest.raises(RuntimeError, match="table 'u' is dynamic, and was never given to admit"):
        bags(*batch).sum().backward()
    bags.u_weight.requires_grad_(False)
    bags(*batch).sum().backward()
    assert bags.t_weight.grad.sum() == 2

    filled = dynamic_bags(4, 2)  # in place, as a distributed checkpoint does it
    for target, source in zip(
        filled.state_dict().values(), tower.state_dict().values(), strict=True
    ):
        target.copy_(source)
    look_up(filled, [1]).backward()
    assert filled.t_weight.grad.sum() == 2


def test_selections_share_the_vocabulary_through_growth_and_copies():
    tables = {"t": Table(1, 2, dynamic=True), "hashed": Table(4, 2, hashed=True)}
    bags = dense_emb.EmbeddingBags(tables)
    for source, tower in (both := (bags, bags.select(["t"]))), copy.deepcopy(both):
        source.double().admit(source.pack({"t": ["x", "y", "z"], "hashed": ["a", "b", "c"]}))
        tower.admit(batch_of(tower, ["w"]))
        assert rows_by_id(tower) == rows_by_id(source) and len(rows_by_id(tower)) == 4
        assert tower(*batch_of(tower, ["y"])).all()


def test_tied_dynamic_tables_need_one_vocabulary():
    first, second = dynamic_bags(), dynamic_bags()
    second.t_weight = first.t_weight
    first.admit(batch_of(first, [1]))
    with pytest.raises(ValueError, match="tie t_vocabulary as well"):
        second.admit(batch_of(second, [2]))
    second.t_vocabulary = first.t_vocabulary
    second.admit(batch_of(second, range(2, 9)))
    assert len(rows_by_id(first)) == 8

    bags = dense_emb.EmbeddingBags({"t": Table(4, 2, dynamic=True), "u": Table(4, 2)})
    bags.u_weight = bags.t_weight
    with pytest.raises(ValueError, match="cannot be tied"):
        bags.admit(bags.pack({"t": [1], "u": [1]}))


def test_resize_makes_room_ahead():
    bags = dynamic_bags(2, max_embeddings=9, min_count=2)
    bags.admit(batch_of(bags, [1, 1, 2]))
    bags.resize("t", 7)
    bags.admit(batch_of(bags, [2]))
    assert rows_by_id(bags) == {1: 0, 2: 1} and not bags.t_weight[2:].any()
    with pytest.raises(ValueError, match="to at most 9"):
        bags.resize("t", 10)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["RowwiseAdagrad", "SparseAdam", "Combined", "torch-Adam"])
@pytest.mark.parametrize("start", ["fresh", "meta", "empty", "larger"])
def test_a_resumed_run_matches_bit_for_bit(name, start, dtype):
    def new(device=None):
        return dynamic_bags(2, min_count=2, max_embeddings=48, dtype=dtype, device=device)

    batches = (torch.randint(30, (12, 25)) + 6 * torch.arange(12)[:, None]).tolist()
    bags = new()
    optimizer = OPTIMIZERS[name](bags.parameters())
    for ids in batches[:2]:
        train(bags, optimizer, ids)
    saved = saved_and_loaded([bags.state_dict(), optimizer.state_dict()])

    resumed = new("meta" if start in ("meta", "empty") else None)
    if start == "empty":
        for buffer in resumed.to_empty(device="cpu").buffers():
            buffer.fill_(-77)
    if start == "meta":
        resumed.load_state_dict(saved[0], assign=True)
    its_optimizer = OPTIMIZERS[name](resumed.parameters())
    if start == "larger":
        train(resumed, its_optimizer, list(range(40)) * 2)
    if start != "meta":
        resumed.load_state_dict(saved[0])
    its_optimizer.load_state_dict(saved[1])
    for ids in batches[2:]:
        train(bags, optimizer, ids)
        train(resumed, its_optimizer, ids)
    assert len(bags.t_weight) == 48
    assert_same_bits(snapshot(resumed, its_optimizer), snapshot(bags, optimizer))


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_a_table_takes_any_size_under_inference_mode(made_in_inference_mode):
    saved = dynamic_bags(2)
    saved.admit(batch := batch_of(saved, range(5)))
    with torch.inference_mode(made_in_inference_mode):
        bags, served = dynamic_bags(2), dense_emb.quantize(dynamic_bags(2))
    with torch.inference_mode():
        served.load_state_dict(dense_emb.quantize(saved).state_dict())
        bags.load_state_dict(saved.state_dict())
        bags.resize("t", 9)
        bags.admit(batch_of(bags, range(20)))
        assert_same_bits(bags(*batch), saved(*batch))
        assert rows_by_id(served) == rows_by_id(saved) and len(rows_by_id(bags)) == 20
    bags.admit(batch_of(bags, range(50)))
    assert len(rows_by_id(bags)) == 50


def test_min_count_may_change_between_runs():
    for saved_with, loaded_with in (1, 2), (2, 1):
        saved, loaded = (
            dynamic_bags(2, min_count=saved_with),
            dynamic_bags(2, min_count=loaded_with),
        )
        saved.admit(batch_of(saved, [1, 2, 3] * 2))
        loaded.load_state_dict(saved.state_dict())
        loaded.admit(batch_of(loaded, [4, 5, 5]))
        assert rows_by_id(loaded).keys() == {1, 2, 3, 5} | ({4} if loaded_with == 1 else set())


def first_used(table):
    return table[4:][table[4:, 1].nonzero()[0, 0]]


DAMAGE = {
    "seed": lambda s: s["t_vocabulary.slots"][0, 0].add_(2),
    "clock": lambda s: s["t_vocabulary.slots"][0, 1].zero_(),
    "count": lambda s: s["t_vocabulary.slots"][1, 0].add_(1),
    "id": lambda s: first_used(s["t_vocabulary.slots"])[0].add_(1),
    "row": lambda s: first_used(s["t_vocabulary.slots"])[1].add_(1),
    "far row": lambda s: first_used(s["t_vocabulary.slots"])[1].add_(1 << 20),
    "full": lambda s: s["t_vocabulary.slots"][4:].fill_(1 << 32 | 1),
    "ids": lambda s: s["t_vocabulary.ids"][0].add_(1),
    "a free row's id": lambda s: s["t_vocabulary.ids"][-1].add_(1),
    "free row": lambda s: s["t_vocabulary.free_rows"][-1].zero_(),
    "waiting": lambda s: first_used(s["t_vocabulary.waiting"])[1].neg_(),
    "dtype": lambda s: s.update({"t_vocabulary.slots": s["t_vocabulary.slots"].double()}),
    "short table": lambda s: s.update(t_weight=s["t_weight"][:-1]),
    "narrow table": lambda s: s.update(t_weight=s["t_weight"][:, 1:]),
    "no slots": lambda s: s.pop("t_vocabulary.slots"),
    "no table": lambda s: s.pop("t_weight"),
    "no vocabulary": lambda s: [s.pop(key) for key in list(s) if "vocabulary" in key],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_state_dict_is_refused_and_changes_nothing(damage):
    saved, bags = dynamic_bags(2, min_count=2), dynamic_bags(2, min_count=2)
    saved.admit(batch_of(saved, [*range(20), *range(25)]))
    state, before = copy.deepcopy(saved.state_dict()), snapshot(bags)
    DAMAGE[damage](state)
    with pytest.raises(RuntimeError, match="mismatch for t_weight"):
        bags.load_state_dict(state, strict=False)
    assert_same_bits(snapshot(bags), before)


def test_a_state_dict_of_another_kind_of_table_is_refused():
    saved = dynamic_bags(4)
    with pytest.raises(RuntimeError, match="saved with dynamic=True"):
        dense_emb.EmbeddingBags({"t": Table(4, 3)}).load_state_dict(
            saved.state_dict(), strict=False
        )
    with pytest.raises(RuntimeError, match="keeps its size"):
        dynamic_bags(8, max_embeddings=8).load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match="4 rows, but max_embeddings is 3"):
        dynamic_bags(2, max_embeddings=3).load_state_dict(saved.state_dict())


def test_bad_arguments():
    bags = dynamic_bags()
    with pytest.raises(TypeError, match="what pack returns"):
        bags.admit({"t": [1]})
    with pytest.raises(TypeError, match="must be an Optimizer"):
        bags.admit(batch_of(bags, [1]), bags)
    with pytest.raises(TypeError, match="indices is"):
        bags.admit((torch.ones(1), torch.tensor([0, 1])))
    with pytest.raises(ValueError, match="meta"):
        dynamic_bags(device="meta").admit(batch_of(bags, [1]))
    with pytest.raises(ValueError, match=r"the dynamic tables are \['t'\]"):
        bags.vocabulary("u")
    with torch.inference_mode():
        bags.admit(batch_of(bags, range(9)))
    train(bags, optim.Adagrad(bags.parameters()), range(20))
