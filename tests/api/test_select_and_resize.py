"""`EmbeddingBags.select` and `resize`."""

import copy
import functools
import pickle

import pytest
import torch
from compiling import reset_compiler_on_torch_2_11
from lookups import assert_equal
from models import ONE_OF_EACH_AND_PORTABLE
from torch import optim as torch_optim

from dense_emb import EmbeddingBags, Table, optim

pytestmark = [ONE_OF_EACH_AND_PORTABLE, pytest.mark.usefixtures("small_heap")]

TABLES = {"user": Table(5, 2, hashed=True), "items": Table(4, 3, "mean", -1, init_std=0.1)}
FEATURES = {"user": "user", "history": "items", "item": "items"}
IDS = {"user": ["ann", "bo"], "history": [[0, 1, 3], []], "item": [2, 0]}


def pooled(bags, ids):
    batch = bags.pack({name: ids[name] for name in bags.pack.features})
    return bags.split(bags(*batch.to(next(bags.parameters()).device)))


@pytest.mark.parametrize("features", [["item", "user"], ["history"], list(FEATURES)], ids=str)
def test_a_selection_gives_its_features_in_its_order(backend, features):
    bags = EmbeddingBags(TABLES, FEATURES, output_dtype=torch.float16, device=backend.device)
    tower = bags.select(features)
    whole, part = pooled(bags, IDS), pooled(tower, IDS)
    assert list(part) == features
    assert set(tower.weights) == {FEATURES[name] for name in features}
    for name in features:
        assert part[name].dtype == torch.float16
        assert_equal(part[name], whole[name])
        assert tower.weights[FEATURES[name]] is bags.weights[FEATURES[name]]


def test_selecting_keeps_the_options_and_draws_no_random_number():
    bags = EmbeddingBags(TABLES, FEATURES, sparse=True, spare_indices=True).eval()
    before = torch.get_rng_state()
    tower = bags.select(["user", "item"]).select(["item"])
    assert torch.equal(torch.get_rng_state(), before)
    assert tower.sparse and tower.spare_indices and not tower.training


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_towers_still_share_their_table(clone):
    bags = EmbeddingBags(TABLES, FEATURES)
    towers = clone(torch.nn.ModuleList([bags.select(["history"]), bags.select(["item"])]))
    towers.double()[0].resize("items", 6)
    assert [tuple(weight.shape) for weight in towers.parameters()] == [(6, 3)]
    assert len(bags.items_weight) == 4


@pytest.mark.parametrize(
    ("features", "error", "named"),
    [
        (["items"], ValueError, "'items'"),
        ([], ValueError, "one or more"),
        (["item", "item"], ValueError, "each once"),
        ("item", TypeError, "list"),
        ({"item", "user"}, TypeError, "in order"),
    ],
)
def test_a_bad_selection_is_refused(features, error, named):
    with pytest.raises(error, match=named):
        EmbeddingBags(TABLES, FEATURES).select(features)


def test_a_parametrized_table_is_neither_shared_nor_resized():
    bags = EmbeddingBags(TABLES, FEATURES)
    torch.nn.utils.parametrizations.weight_norm(bags, "items_weight")
    assert list(bags.select(["user"]).weights) == ["user"]
    for call in lambda: bags.select(["item"]), lambda: bags.resize("items", 9):
        with pytest.raises(ValueError, match=r"'items'.*parametrization"):
            call()


def test_growing_keeps_the_old_rows_and_the_padding_row(backend):
    bags = EmbeddingBags(TABLES, FEATURES, device=backend.device)
    tower, weight, old = bags.select(["item"]), bags.items_weight, bags.items_weight.clone()
    pooled(tower, IDS)
    bags.resize("items", 30_000)
    assert bags.items_weight is weight and weight.requires_grad
    assert_equal(weight[:4], old)
    assert weight[4:].std().item() == pytest.approx(0.1, rel=0.015)  # six standard errors
    assert_equal(pooled(tower, {"item": [[3, 29_999]]})["item"], weight[-1:])
    assert "num_embeddings=30000, embedding_dim=3, mode='mean', padding_idx=3" in repr(tower)
    tower.reset_parameters()
    assert (~weight.any(dim=1)).nonzero().tolist() == [[3]]


def train(bags, optimizer, ids):
    """Returns the loss, whose graph remembers the table's shape for as long as it lives."""
    optimizer.zero_grad()
    loss = (pooled(bags, {"a": ids})["a"].float() - torch.arange(3)).square().sum()
    loss.backward()
    optimizer.step()
    return loss


def with_options(kind, **options):
    return pytest.param(functools.partial(kind, **options), id=f"{kind.__module__}.{kind.__name__}")


ADAGRAD = {"initial_accumulator_value": 0.5, "lr_decay": 0.1}
OPTIMIZERS = [
    with_options(torch_optim.SGD, momentum=0.9),
    with_options(torch_optim.Adagrad, **ADAGRAD),
    with_options(torch_optim.Adam, amsgrad=True),
    with_options(torch_optim.RMSprop, momentum=0.5, centered=True),
    with_options(torch_optim.Adadelta),
    with_options(torch_optim.NAdam),
    with_options(torch_optim.Rprop),
    with_options(torch_optim.ASGD, lambd=0, t0=0),
    with_options(optim.SGD),
    with_options(optim.Adagrad, **ADAGRAD),
    with_options(optim.RowwiseAdagrad, **ADAGRAD),
    with_options(optim.SparseAdam),
]


def check_against_a_table_that_was_always_large(make_optimizer, rows, **options):
    small, large = (EmbeddingBags({"a": Table(n, 3)}, **options) for n in (rows, 7))
    large.a_weight.detach()[:rows] = small.a_weight.detach()
    optimizers = [make_optimizer(bags.parameters(), lr=0.1) for bags in (small, large)]
    before, after = [[0, rows - 1], [0]], [[6, 0], [5, 6]]
    losses = [train(small, optimizers[0], before) for _ in range(2)]
    small.resize("a", 7, optimizers[0])
    large.a_weight.detach()[rows:] = small.a_weight.detach()[rows:]
    losses += [train(large, optimizers[1], before) for _ in range(2)]
    for bags, optimizer in zip((small, large), optimizers, strict=True):
        losses += [train(bags, optimizer, after) for _ in range(2)]
    torch.testing.assert_close(small.a_weight, large.a_weight)
    torch.testing.assert_close(*[optimizer.state_dict()["state"] for optimizer in optimizers])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_training_goes_on(make_optimizer, rows):
    check_against_a_table_that_was_always_large(make_optimizer, rows)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("make", [*OPTIMIZERS[:2], with_options(torch_optim.SparseAdam)])
def test_training_goes_on_with_sparse_gradients(make):
    check_against_a_table_that_was_always_large(make, 3, sparse=True)


def test_a_16_bit_table_keeps_its_float32_state():
    bags = EmbeddingBags({"a": Table(2, 3)}, dtype=torch.bfloat16)
    optimizer = optim.RowwiseAdagrad(bags.parameters())
    train(bags, optimizer, [1])
    sums = optimizer.state[bags.a_weight]["sum"].tolist()
    bags.resize("a", 3, optimizer)
    assert optimizer.state[bags.a_weight]["sum"].tolist() == [*sums, 0]
    assert bags.a_weight.dtype == torch.bfloat16


def test_adafactors_state_for_columns_does_not_grow():
    bags = EmbeddingBags({"a": Table(1, 3)})
    optimizer = torch_optim.Adafactor(bags.parameters())
    train(bags, optimizer, [0])
    bags.resize("a", 4, optimizer)
    train(bags, optimizer, [3])
    state = optimizer.state[bags.a_weight]
    assert (state["row_var"].shape, state["col_var"].shape) == ((4, 1), (1, 3))


@pytest.mark.parametrize("kind", [torch_optim.SGD, optim.SGD])
def test_an_accumulated_gradient_and_hooks_survive(kind):
    bags = EmbeddingBags({"a": Table(2, 1, init_std=0)})
    optimizer, calls = kind(bags.parameters(), lr=1), []
    bags.a_weight.register_post_accumulate_grad_hook(calls.append)
    bags(*bags.pack({"a": [1]})).backward()
    with torch.inference_mode():
        bags.resize("a", 3, optimizer)
    bags(*bags.pack({"a": [[1, 2]]})).backward()
    optimizer.step()
    assert_equal(bags.a_weight, [[0], [-2], [-1]])
    assert len(calls) == 2


def test_a_compiled_module_sees_the_new_rows():
    bags = EmbeddingBags({"a": Table(2, 3)})
    compiled = torch.compile(bags, fullgraph=True, backend="eager")
    compiled(*bags.pack({"a": [1]}))
    bags.resize("a", 5)
    reset_compiler_on_torch_2_11()
    assert_equal(compiled(*bags.pack({"a": [4]})), bags.a_weight[4:])


def test_a_forgotten_optimizer_refuses_to_step():
    bags = EmbeddingBags({"a": Table(2, 3)})
    optimizer = optim.Adagrad(bags.parameters())
    train(bags, optimizer, [1])
    bags.resize("a", 5)
    with pytest.raises(ValueError, match="resize"):
        train(bags, optimizer, [4])


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        (lambda _: ("items", 3), ValueError, "only grow"),
        (lambda _: ("items", 2**32 - 1), ValueError, "at most"),
        (lambda _: ("items", 5.0), ValueError, "num_embeddings"),
        (lambda _: ("item", 9), ValueError, "'item'"),
        (lambda _: ("user", 9), ValueError, "hashed"),
        (lambda _: ("tied", 9), ValueError, "hashed"),
        (lambda bags: ("items", 9, optim.SGD([bags.user_weight])), ValueError, "does not hold"),
        (lambda bags: ("items", 9, torch_optim.LBFGS(bags.parameters())), ValueError, "LBFGS"),
        (lambda bags: ("items", 9, [optim.SGD(bags.parameters())]), TypeError, "Optimizer"),
    ],
)
def test_a_refused_resize_changes_nothing(arguments, error, named):
    bags = EmbeddingBags(TABLES | {"tied": Table(5, 2)}, FEATURES)
    bags.tied_weight = bags.user_weight
    before = copy.deepcopy(bags.state_dict())
    with pytest.raises(error, match=named):
        bags.resize(*arguments(bags))
    bags.resize("items", 4)
    torch.testing.assert_close(bags.state_dict(), before, rtol=0, atol=0)
