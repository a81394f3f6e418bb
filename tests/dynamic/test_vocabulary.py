"""Which id gets which row, against Python dicts, and the same bits on every back end."""

import random
from statistics import NormalDist

import pytest
import torch
from dynamic import (
    DictVocabulary,
    assert_same_bits,
    batch_of,
    dynamic_bags,
    rows_by_id,
    snapshot,
)

import dense_emb
from dense_emb import Table
from dense_emb._ops import vocabulary as operators
from dense_emb._runtime import simulator

EDGE_IDS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**32 - 1, 2**32 - 2]


def pooled_by_hand(rows, mode, scales):
    if not rows:
        return None
    terms = torch.stack([row * scale for row, scale in zip(rows, scales, strict=True)])
    return {"sum": terms.sum(0), "mean": terms.mean(0), "max": terms.amax(0)}[mode]


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_agree_with_dicts(backend, small_heap, seed):
    """Every row is also kept by id in float64, and trained there by hand."""
    rng, weighted = random.Random(seed), seed % 2 == 1
    modes = ["sum", "mean"] if weighted else ["sum", "mean", "max"]
    tables = {
        "a": Table(
            rng.choice([0, 1, 5]), 3, rng.choice(modes), dynamic=True, min_count=1 + seed % 3
        ),
        "plain": Table(7, 2, padding_idx=1),
        "b": Table(
            rng.choice([3, 40]), 4, modes[seed % len(modes)], dynamic=True, max_embeddings=40
        ),
    }
    features = {"a": "a", "b1": "b", "plain": "plain", "b2": "b"}
    bags = dense_emb.EmbeddingBags(tables, features, device=backend.device)
    optimizer = dense_emb.optim.SGD(bags.parameters(), lr=0.125)
    models = {name: DictVocabulary(tables[name]) for name in ("a", "b")}
    values = {name: {} for name in models}
    known = EDGE_IDS + [rng.getrandbits(64) - 2**63 for _ in range(80)]
    for _ in range(12):
        ids = {
            feature: [
                [
                    rng.randrange(7) if table == "plain" else rng.choice(known)
                    for _ in range(rng.randrange(5))
                ]
                for _ in range(rng.randrange(6))
            ]
            for feature, table in features.items()
        }
        scales = {f: [[rng.random() for _ in bag] for bag in own] for f, own in ids.items()}
        batch = bags.pack(ids, scales if weighted else None, variable_batch=True).to(backend.device)
        if rng.random() < 0.8:
            bags.admit(batch, optimizer)
            for name, model in models.items():
                own = [i for f in features if features[f] == name for bag in ids[f] for i in bag]
                for id in model.admit(own):
                    values[name][id] = bags.weights[name][model.rows[id]].detach().cpu().double()
        for name, model in models.items():
            assert rows_by_id(bags, name) == model.rows and len(bags.weights[name]) == model.size
        if not models["a"].clock:
            continue

        output = bags.split(bags(*batch), batch.batch_sizes)
        leaves = {n: {i: values[n][i].requires_grad_() for i in m.rows} for n, m in models.items()}
        total = torch.zeros((), dtype=torch.float64, requires_grad=True)
        for feature in "a", "b1", "b2":
            table = features[feature]
            for got, bag, of_bag in zip(
                output[feature], ids[feature], scales[feature], strict=True
            ):
                held = [
                    (i, s if weighted else 1)
                    for i, s in zip(bag, of_bag, strict=True)
                    if i in leaves[table]
                ]
                expected = pooled_by_hand(
                    [leaves[table][i] for i, _ in held], tables[table].mode, [s for _, s in held]
                )
                expected = (
                    torch.zeros(len(got), dtype=torch.float64) if expected is None else expected
                )
                torch.testing.assert_close(got.cpu().double(), expected, rtol=1e-5, atol=1e-5)
                total = total + expected.sum()
        total.backward()
        sum(part.sum() for part in output.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, own in leaves.items():
            for id, row in own.items():
                values[name][id] = (row if row.grad is None else row - 0.125 * row.grad).detach()


def stream_of_ids(device):
    """Enough ids for several tasks and blocks, long probes, growth and eviction."""
    torch.manual_seed(1)
    bags = dynamic_bags(64, 5, device=device, min_count=2, max_embeddings=3000)
    for step in range(4):
        ids = torch.randint(5000, (5000,), device="cpu") + 3000 * step << 32
        bags.admit(bags.pack({"t": ids}).to(device))
    return bags.state_dict()


@pytest.fixture(scope="module")
def stream_on_one_thread():
    simulator.simulate(None)
    return stream_of_ids("cpu")


def test_every_back_end_gives_the_same_state(
    stream_on_one_thread, backend, set_threads, small_heap
):
    set_threads(3 if backend.name.startswith("cpu") else 1)
    assert_same_bits(stream_of_ids(backend.device), stream_on_one_thread)


@pytest.mark.parametrize("misled", [False, True])
def test_a_large_table_evicts_exactly_the_oldest(small_heap, misled):
    """A sample of the slots guides the choice. It misleads if it has just the oldest ids."""
    table = Table(8000, 1, dynamic=True, max_embeddings=8000)
    bags, model = dense_emb.EmbeddingBags({"t": table}), DictVocabulary(table)

    def admit(ids):
        bags.admit(batch_of(bags, ids))
        model.admit(ids)
        assert rows_by_id(bags) == model.rows

    admit(range(8000))
    sampled = bags.t_vocabulary.slots[operators.HEADER :: 63, 0].tolist()
    admit(set(range(8000)) - set(sampled) if misled else range(0, 8000, 3))
    admit(range(-100, 0))


def test_first_values_follow_from_the_seed_and_the_id(backend, small_heap):
    def first_rows(seed, *batches, **options):
        torch.manual_seed(seed)
        bags = dynamic_bags(1, 7, device=backend.device, init_std=0.5, **options)
        generator = torch.get_rng_state()
        for ids in batches:
            bags.admit(batch_of(bags, ids))
        assert torch.equal(torch.get_rng_state(), generator)
        return bags(*batch_of(bags, [5, -9])).detach()

    rows = first_rows(0, [5, -9])
    assert_same_bits(first_rows(0, [3, 5], [1, 2], [4], [-9, 5], max_embeddings=2), rows)
    assert_same_bits(first_rows(0, [5, -9], dtype=torch.bfloat16), rows.bfloat16())
    assert (first_rows(1, [5, -9]) != rows).all()


def test_the_stored_layout_and_the_hashes_stay_as_they_are(backend):
    """Saved vocabularies depend on every bit of them. Here they are in Python's integers."""

    def mixed(bits):
        bits %= 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    bags = dynamic_bags(8, 2, device=backend.device)
    bags.admit(batch_of(bags, EDGE_IDS))
    seed, slots = bags.t_vocabulary.seed, [[0, 0]] * 16
    for row, id in enumerate(sorted(EDGE_IDS)):
        place = (mixed(id ^ seed) * (seed | 1) % 2**64 >> 32) * 4 >> 32 << 2
        while slots[place][1]:
            place = (place + 1) % 16
        slots[place] = [id, 1 << 32 | row + 1]
        choices = mixed(mixed(mixed(id ^ ~seed) + seed) + 0x9E3779B97F4A7C15)
        normal = [
            NormalDist().inv_cdf(((choices >> n) % 4096 + 0.5) / 4096) for n in range(0, 64, 16)
        ]
        expected = [sum(normal[:2]) / 2**0.5, sum(normal[2:]) / 2**0.5]
        assert bags.t_weight[row].tolist() == pytest.approx(expected, abs=1e-3)
    assert bags.t_vocabulary.slots.tolist() == [[seed, 1], [8, 0], [0, 0], [0, 0], *slots]


def test_first_values_are_normal_and_independent():
    bags = dynamic_bags(4096, 64, init_std=0.25)
    bags.admit(batch_of(bags, range(4096)))
    values = bags.t_weight.detach().double() / 0.25
    ordered = values.flatten().sort().values
    evenly = (torch.arange(len(ordered)) + 0.5) / len(ordered)
    assert (torch.special.ndtr(ordered) - evenly).abs().max() < 1.95 / len(ordered) ** 0.5
    assert (values.T.corrcoef() - torch.eye(64)).abs().max() < 5 / 4096**0.5
    assert (values[1:] * values[:-1]).mean().abs() < 4 / len(ordered) ** 0.5


@pytest.mark.parametrize(
    "pattern",
    [
        lambda n: n,
        lambda n: n << 32,
        lambda n: n << 50 | 77,
        lambda n: n << 20 ^ n << 50,
        lambda n: n * 0x10001,
    ],
)
def test_ids_with_a_pattern_are_spread_like_random_ones(pattern):
    for _ in range(5):
        bags = dynamic_bags(8192, 1)
        bags.admit(bags.pack({"t": pattern(torch.arange(8192))}))
        buckets = (bags.t_vocabulary.slots[operators.HEADER :, 1] != 0).view(-1, 4)
        # For random ids in a table that is half full, 17.8% of the buckets fill up.
        assert 0.15 < buckets.all(1).float().mean() < 0.21


def test_ids_that_collide_under_one_seed_do_not_under_another():
    ids, first, second = torch.arange(200_000), dynamic_bags(1024, 1), dynamic_bags(1024, 1)
    crowd = ids[operators._probe(first.t_vocabulary.slots, ids) == operators.HEADER]
    assert len(crowd) > 300
    assert operators._probe(second.t_vocabulary.slots, crowd).bincount().max() < 10


def test_counts_are_exact_while_few_wait_however_many_have_passed(small_heap):
    bags = dynamic_bags(4, 1, min_count=3, max_embeddings=2000)
    waiting = range(-499, 0)
    bags.admit(batch_of(bags, waiting))
    for step in range(70):  # each leaves a used slot among the counts
        passing = list(range(500 * step, 500 * step + 500))
        bags.admit(batch_of(bags, passing))
        bags.admit(batch_of(bags, passing * 2))
        assert rows_by_id(bags).keys() >= set(passing)
    for has_row in False, True:
        bags.admit(batch_of(bags, waiting))
        assert {id in rows_by_id(bags) for id in waiting[::20]} == {has_row}


@pytest.mark.parametrize("min_count", [2, 3])
def test_ids_that_come_round_slowly_still_get_in(small_heap, min_count):
    """They are three times as many as can wait."""
    bags = dynamic_bags(1024, 1, min_count=min_count)
    for epoch in range(1, 9):
        for ids in torch.arange(100_000).split(10_000):
            bags.admit(bags.pack({"t": ids}))
        assert epoch >= min_count or len(bags.vocabulary("t")[0]) == 0
    assert len(bags.vocabulary("t")[0]) > 20_000


@pytest.mark.parametrize("rows", [1000, 100_000])
def test_memory_is_48_bytes_a_row_and_a_constant(rows):
    bags = dynamic_bags(rows, 1, min_count=2)
    bags.admit(bags.pack({"t": torch.arange(50_000)}))
    assert sum(buffer.nbytes for buffer in bags.buffers()) <= 48 * rows + 2**20 + 256
    assert len(bags.vocabulary("t")[0]) == 0


def test_the_order_of_eviction_outlives_the_clock(backend, small_heap):
    bags = dynamic_bags(4, device=backend.device, max_embeddings=4, min_count=2)
    for id in 3, 1, 4, 2:
        bags.t_vocabulary.slots[0, 1] += operators.LATE_CLOCK // 4 - 1
        bags.admit(batch_of(bags, [id, id, 7] if id == 1 else [id, id]))
    assert bags.t_vocabulary.header().clock == operators.LATE_CLOCK // 2
    bags.admit(batch_of(bags, [7, 8, 8]))
    assert rows_by_id(bags).keys() == {4, 2, 7, 8}
    bags.load_state_dict(bags.state_dict())  # which checks the stamps


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 4, 3], [0, 2, 2], [0, -1, 3], [0]])
def test_bad_offsets_change_nothing(backend, offsets):
    bags = dynamic_bags(device=backend.device)
    bags.admit(batch_of(bags, [5]))
    before, bad = snapshot(bags), (backend.tensor([5, 6, 7]), backend.tensor(offsets))
    with pytest.raises(ValueError, match="offsets"):
        bags.admit(bad)
    assert_same_bits(snapshot(bags), before)
    with pytest.raises(ValueError, match="offsets"):
        bags(*bad)
        dense_emb.check_errors()


def test_spare_ids_are_not_admitted_and_int32_ids_are_the_same_ids(backend):
    tables = {"t": Table(4, 2, dynamic=True)}
    bags = dense_emb.EmbeddingBags(tables, spare_indices=True, device=backend.device)
    batch = backend.tensor([-5, 0, 6, 0, 7, 0], dtype=torch.int32)[::2], backend.tensor([0, 2])
    bags.admit(batch)
    assert rows_by_id(bags) == {-5: 0, 6: 1}
    assert_same_bits(bags(*batch)[0], bags.t_weight[:2].sum(0))


def test_only_a_dynamic_table_takes_the_id_that_means_no_row(backend):
    tables = {"t": Table(4, 2, dynamic=True), "plain": Table(4, 2)}
    bags = dense_emb.EmbeddingBags(tables, device=backend.device)
    for id in 2**32 - 2, 2**32 - 1:
        with pytest.raises(IndexError, match=f"{id}"):
            bags(*bags.pack({"t": [id], "plain": [id]}).to(backend.device))
            dense_emb.check_errors()


@pytest.mark.parametrize("length", [1, 3, 1500])
@pytest.mark.parametrize("width", [4, 200])
def test_an_id_without_a_row_is_left_out_of_any_bag(backend, length, width):
    bags = dynamic_bags(8, width, mode="mean", device=backend.device)
    bags.admit(batch_of(bags, range(8)))
    ids = torch.randint(16, (3000 // length if length < 9 else 2, length))[:80]
    known = (ids < 8).double()
    table = bags.t_weight.detach().cpu().double().requires_grad_()
    expected = (table[ids % 8] * known[..., None]).sum(1) / known.sum(1, keepdim=True).clamp(min=1)
    output = bags(*bags.pack({"t": ids}).to(backend.device))
    output.sum().backward()
    expected.sum().backward()
    for got, wanted in (output, expected), (bags.t_weight.grad, table.grad):
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=1e-5, atol=1e-5)


def test_a_vocabulary_damaged_in_place_is_never_read_out_of_bounds(backend):
    bags = dynamic_bags(8, device=backend.device)
    slots = bags.t_vocabulary.slots
    slots[operators.HEADER :] = backend.tensor([7, 1 << 32 | 1000])  # full, and of no row
    with torch.no_grad():
        assert not bags(*batch_of(bags, [5, 6])).any()
        with pytest.raises(IndexError, match="999"):
            bags(*batch_of(bags, [7]))
            dense_emb.check_errors()
    for damaged in slots[:3], slots[:-1], slots.float(), slots[:, :1], slots.flatten():
        bags.t_vocabulary.slots = damaged
        if backend.name != "portable":
            with pytest.raises(ValueError, match="damaged"):
                bags(*batch_of(bags, [5]))


def test_pack_passes_on_64_bits_and_hashes_strings():
    pack = dynamic_bags().pack
    assert pack({"t": [2**64 - 1, -1, 0, 2**63]}).indices.tolist() == [-1, -1, 0, -(2**63)]
    unsigned = torch.tensor([2**64 - 1, 5], dtype=torch.uint64)
    assert pack({"t": unsigned}).indices.tolist() == [-1, 5]
    # XXH64's published value for "abc".
    assert pack({"t": [["abc", None], [b"abc"]]}).indices.tolist() == [0x44BC2CF5AD770999] * 2
    with pytest.raises(ValueError, match="mixes numbers with strings"):
        pack({"t": [5, "5"]})
    with pytest.raises(ValueError, match="64"):
        pack({"t": [2**64]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": True, "hashed": True}, "neither hashed"),
        ({"dynamic": True, "padding_idx": 0}, "padding_idx"),
        ({"min_count": 2}, "need dynamic=True"),
        ({"max_embeddings": 8}, "need dynamic=True"),
        ({"dynamic": True, "min_count": 0}, "min_count is 0"),
        ({"dynamic": True, "max_embeddings": 3}, "max_embeddings is 3"),
        ({"dynamic": True, "max_embeddings": 10**9 + 1}, "to 1000000000"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Table(4, 2, **options)
