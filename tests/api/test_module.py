"""`Table` and `EmbeddingBags`: parameters, options and `split`."""

import pytest
import torch
from lookups import (
    assert_equal,
    assert_matches_reference,
    differentiate,
    random_lengths,
    random_like,
    random_lookup,
)
from models import ONE_OF_EACH_AND_PORTABLE
from torch.nn.utils import parametrize

import dense_emb
from dense_emb import EmbeddingBags, Table

pytestmark = ONE_OF_EACH_AND_PORTABLE

TABLES = {"user": Table(671, 16), "items": Table(9125, 16, mode="mean")}
FEATURES = {"user": "user", "history": "items", "item": "items"}


def test_pack_forward_and_split(backend):
    bags = EmbeddingBags(TABLES, features=FEATURES, device=backend.device)
    ids = {"user": [[3]], "history": [[7, 8]], "item": [[1], [2]]}
    batch = bags.pack(ids, variable_batch=True).to(backend.device)
    pooled = bags.split(bags(*batch), batch.batch_sizes)
    items = bags.weights["items"]
    assert list(pooled) == list(FEATURES)
    assert_equal(pooled["user"], bags.weights["user"][3:4])
    assert_equal(pooled["history"], (items[7:8] + items[8:9]) / 2)
    assert_equal(pooled["item"], items[1:3])


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("batch_sizes", [None, [[1, 2], [4, 0], [2, 3]]], ids=["fixed", "variable"])
def test_every_option_reaches_the_lookup(backend, sparse, batch_sizes):
    options = {"output_dtype": torch.float32, "spare_indices": True, "sparse": sparse}
    tables = {"a": Table(4, 8, padding_idx=-1), "unread": Table(2, 2), "b": Table(3, 5, "mean", 0)}
    features = {"x": "b", "y": "a", "z": "b"}
    bags = EmbeddingBags(
        tables, features=features, device=backend.device, dtype=torch.bfloat16, **options
    )
    lookup = random_lookup(
        [(4, 8), (2, 2), (3, 5)],
        [random_lengths(count, 5) for count in ([4] * 3 if batch_sizes is None else [3, 4, 5])],
        mode=["sum", "sum", "mean"],
        padding_idx=[3, None, 0],
        feature_table_map=[2, 0, 2],
        batch_sizes=batch_sizes,
        **options,
    )
    lookup.indices = torch.cat([lookup.indices, torch.tensor([99])])
    lookup = lookup.but(per_sample_weights=torch.randn(len(lookup.indices))).on(backend.device)
    lookup.weights = [bags.weights[name] for name in tables]
    assert {weight.dtype for weight in lookup.weights} == {torch.bfloat16}
    output = bags(
        indices=lookup.indices,
        offsets=lookup.offsets,
        per_sample_weights=lookup.per_sample_weights,
        batch_sizes=batch_sizes,
    )
    gradient = random_like(output)
    assert_matches_reference(differentiate(lookup, output, gradient), lookup, gradient)


def test_by_default_each_table_has_a_feature_of_its_name():
    bags = EmbeddingBags(TABLES)
    pooled = bags.split(bags(*bags.pack({"items": [[5]], "user": [[6]]})))
    assert list(pooled) == ["user", "items"]
    assert_equal(pooled["items"], bags.weights["items"][5:6])


def test_the_tables_are_ordinary_parameters_and_the_whole_state():
    bags = EmbeddingBags(TABLES, features=FEATURES)
    assert list(bags.state_dict()) == ["user_weight", "items_weight"]
    assert list(bags.weights) == ["user", "items"]
    assert not list(bags.buffers())
    for name, table in TABLES.items():
        weight = bags.weights[name]
        assert type(weight) is torch.nn.Parameter
        assert weight is bags.get_parameter(f"{name}_weight")
        assert weight.shape == (table.num_embeddings, table.embedding_dim)
        assert weight.dtype == torch.float32


@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_state_is_used(assign):
    source, target = EmbeddingBags(TABLES), EmbeddingBags(TABLES)
    batch = source.pack({"user": [[1, 2]], "items": [[3]]})
    assert not torch.equal(target(*batch), source(*batch))
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_equal(target(*batch), source(*batch))


def test_weights_start_as_a_standard_normal_with_a_zero_padding_row():
    bags = EmbeddingBags({"a": Table(1000, 100, padding_idx=-2), "b": Table(1000, 100)})
    for weight in bags.weights.values():  # six standard errors each
        assert abs(weight.mean()) < 0.02
        assert abs(weight.std() - 1) < 0.014
        assert abs((weight.abs() < 1).float().mean() - 0.6827) < 0.009
    assert (~bags.weights["a"].any(dim=1)).nonzero().tolist() == [[998]]
    assert bags.weights["b"].any(dim=1).all()


def test_each_table_is_drawn_with_its_own_deviation():
    deviations = {"a": 0.01, "b": 3, "c": 0}
    bags = EmbeddingBags({name: Table(1000, 100, init_std=s) for name, s in deviations.items()})
    for _ in range(2):
        for name, deviation in deviations.items():
            assert bags.weights[name].std().item() == pytest.approx(deviation, rel=0.014)
            torch.nn.init.ones_(bags.weights[name])
        bags.reset_parameters()


def test_finding_one_table_touches_no_other():
    reads = []

    class Watched(torch.nn.Module):
        def forward(self, weight):
            reads.append(weight)
            return weight

    bags = EmbeddingBags(TABLES)
    parametrize.register_parametrization(bags, "user_weight", Watched())
    reads.clear()
    assert bags.weights["items"] is bags.items_weight
    assert not reads
    assert len(bags.weights) == 2 and "other" not in bags.weights
    with pytest.raises(TypeError):
        bags.weights["items"] = None


def test_tables_can_be_frozen_tied_and_given_their_own_learning_rate(backend):
    names = ["frozen", "slow", "fast", "tied"]
    bags = EmbeddingBags(dict.fromkeys(names, Table(2, 3)), device=backend.device)
    bags.weights["frozen"].requires_grad_(False)
    bags.tied_weight = bags.fast_weight
    assert bags.weights["tied"] is bags.weights["fast"]
    for weight in bags.parameters():
        torch.nn.init.zeros_(weight)
    groups = [{"params": [bags.slow_weight], "lr": 1}, {"params": [bags.fast_weight], "lr": 10}]
    bags(*bags.pack({name: [[1]] for name in names}).to(backend.device)).sum().backward()
    torch.optim.SGD(groups).step()
    assert bags.frozen_weight.grad is None
    assert_equal(bags.slow_weight, [[0] * 3, [-1] * 3])
    assert_equal(bags.tied_weight, [[0] * 3, [-20] * 3])


@pytest.mark.parametrize("name", ["items", "type", "weights", "forward", "0", "two words", "é"])
def test_a_table_may_have_a_name_that_a_module_uses(name):
    bags = EmbeddingBags({name: Table(3, 2)})
    assert list(bags.state_dict()) == [f"{name}_weight"]
    assert_equal(bags(*bags.pack({name: [[2]]})), bags.weights[name][2:])


@pytest.mark.parametrize("name", ["user.id", "", "a\nb", "a\0b", "\ud800"], ids=ascii)
def test_a_feature_may_have_any_name(name):
    bags = EmbeddingBags({"table": Table(3, 2)}, features={name: "table"})
    assert_equal(bags.split(bags(*bags.pack({name: [[2]]})))[name], bags.table_weight[2:])


@pytest.mark.parametrize(
    ("build", "error", "named"),
    [
        (lambda: EmbeddingBags({"user.id": Table(3, 2)}), ValueError, r"user\.id"),
        (lambda: EmbeddingBags({}), ValueError, "table"),
        (lambda: EmbeddingBags(TABLES, features={}), ValueError, "feature"),
        (lambda: EmbeddingBags(TABLES, features={"item": "itmes"}), ValueError, "itmes"),
        (lambda: EmbeddingBags(TABLES, dtype=torch.int64), TypeError, "int64"),
        (lambda: EmbeddingBags(TABLES, output_dtype=torch.int8), TypeError, "int8"),
        (lambda: EmbeddingBags({"user": (3, 2)}), TypeError, "Table"),
        (lambda: Table(-1, 2), ValueError, "num_embeddings"),
        (lambda: Table(3, 0), ValueError, "embedding_dim"),
        (lambda: Table(3, 2, mode="median"), ValueError, "median"),
        (lambda: Table(3, 2, padding_idx=False), ValueError, "padding_idx"),
        (lambda: Table(3, 2, padding_idx=3), ValueError, "padding_idx"),
        (lambda: Table(3, 2, padding_idx=-4), ValueError, "padding_idx"),
        (lambda: Table(3, 2, init_std=-1), ValueError, "init_std"),
        (lambda: Table(3, 2, init_std=float("nan")), ValueError, "init_std"),
        (lambda: Table(3, 2, init_std="0.1"), ValueError, "init_std"),
        (lambda: Table(3, 2, hashed="no"), TypeError, "hashed"),
        (lambda: Table(0, 2, hashed=True), ValueError, "hashed"),
        (lambda: Table(1, 2, padding_idx=0, hashed=True), ValueError, "hashed"),
    ],
)
def test_a_bad_description_is_refused_when_it_is_made(build, error, named):
    with pytest.raises(error, match=named):
        build()


def test_a_table_keeps_its_sizes_as_plain_ints(integer):
    table = Table(integer(100), integer(100), padding_idx=integer(-1))
    assert repr(table) == repr(Table(100, 100, padding_idx=-1))
    assert EmbeddingBags({"a": table}).split(torch.zeros(200), [2])["a"].shape == (2, 100)


def two_widths():
    return EmbeddingBags({"wide": Table(3, 2), "narrow": Table(3, 1)})


@pytest.mark.parametrize(
    ("shape", "batch_sizes", "wide", "narrow"),
    [
        ((2, 3), None, [[0, 1], [3, 4]], [[2], [5]]),
        ((6,), [1, 4], [[0, 1]], [[2], [3], [4], [5]]),
        ((6,), [[1], [4]], [[0, 1]], [[2], [3], [4], [5]]),
        ((6,), [3, 0], [[0, 1], [2, 3], [4, 5]], torch.empty(0, 1)),
    ],
    ids=["fixed", "flat", "one-rank", "no-bags"],
)
def test_split_gives_views(shape, batch_sizes, wide, narrow):
    output = torch.zeros(shape)
    pooled = two_widths().split(output, batch_sizes)
    output.view(-1).copy_(torch.arange(6))
    assert_equal(pooled["wide"], wide)
    assert_equal(pooled["narrow"], narrow)


def test_split_follows_tables_that_were_replaced():
    bags = two_widths()
    bags.wide_weight, bags.narrow_weight = bags.narrow_weight, bags.wide_weight
    pooled = bags.split(bags(*bags.pack({"wide": [[0]], "narrow": [[1]]})))
    assert_equal(pooled["wide"], bags.wide_weight[:1])
    assert_equal(pooled["narrow"], bags.narrow_weight[1:2])


def test_a_parametrized_table_is_looked_up_and_split():
    bags = two_widths()
    torch.nn.utils.parametrizations.weight_norm(bags, "wide_weight")
    pooled = bags.split(bags(*bags.pack({"wide": [[0]], "narrow": [[1]]})))
    assert_equal(pooled["wide"], bags.wide_weight[:1])


def test_split_joins_the_blocks_of_several_ranks():
    output = torch.arange(9.0, requires_grad=True)
    pooled = two_widths().split(output, [[2, 0, 1], [1, 2, 0]])
    assert_equal(pooled["wide"], [[0, 1], [2, 3], [7, 8]])
    assert_equal(pooled["narrow"], [[4], [5], [6]])
    pooled["narrow"].sum().backward()
    assert_equal(output.grad, [0, 0, 0, 0, 1, 1, 1, 0, 0])


@pytest.mark.parametrize(
    ("shape", "batch_sizes"),
    [((3,), None), ((2, 4), None), ((2, 3), [2, 2]), ((7,), [2, 2]), ((6,), [3]), ((6,), [4, -2])],
    ids=str,
)
def test_split_refuses_an_output_of_another_layout(shape, batch_sizes):
    with pytest.raises(ValueError, match=r"output|batch_sizes"):
        two_widths().split(torch.zeros(shape), batch_sizes)


def test_the_promised_names_are_public():
    promised = {"embedding_bags", "Table", "EmbeddingBags", "Batch", "check_errors", "empty_cache"}
    assert promised <= set(dense_emb.__all__)
    assert all(getattr(dense_emb, name).__doc__ for name in promised)
