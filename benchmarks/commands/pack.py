"""Times `pack` on each form of ids, beside a plain copy of as many int64 values."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import pandas
import pyarrow
import torch

import dense_emb

from ..harness import Contest, Run
from ..reference import WrongResult
from ..timing import in_turn
from ..workloads import Workload


def as_arrow(values: Any, lengths: Any) -> Any:
    offsets = numpy.concatenate([[0], lengths.cumsum()])
    return pyarrow.ListArray.from_arrays(offsets, values)


def as_chunks(values: Any, lengths: Any) -> Any:
    whole = as_arrow(values, lengths)
    return pyarrow.chunked_array([whole[: len(whole) // 2], whole[len(whole) // 2 :]])


def as_series(values: Any, lengths: Any) -> Any:
    return pandas.Series(pandas.arrays.ArrowExtensionArray(as_arrow(values, lengths)))


def as_lists(values: Any, lengths: Any) -> Any:
    return as_arrow(values, lengths).to_pylist()


def of_strings(form: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda values, lengths: form([f"item-{value:07}" for value in values], lengths)


# Each form's name, whether its table is hashed, and how to make it from values and lengths.
FORMS: list[tuple[str, bool, Callable[[Any, Any], Any]]] = [
    ("NumPy, 1-D", False, lambda values, _: values),
    ("NumPy, 2-D", False, lambda values, lengths: values.reshape(len(lengths), -1)),
    ("NumPy, (values, lengths)", False, lambda *pair: pair),
    ("Arrow, integers", False, lambda values, _: pyarrow.array(values)),
    ("Arrow, lists", False, as_arrow),
    ("Arrow, lists in two chunks", False, as_chunks),
    ("pandas, integers", False, lambda values, _: pandas.Series(values)),
    ("pandas, Arrow lists", False, as_series),
    ("Tensors, (values, lengths)", False, lambda *pair: tuple(map(torch.tensor, pair))),
    ("List of arrays", False, lambda values, lengths: numpy.split(values, lengths.cumsum()[:-1])),
    ("Nested lists", False, as_lists),
    ("Hashed: Arrow, lists of integers", True, as_arrow),
    ("Hashed: nested lists of integers", True, as_lists),
    ("Hashed: Arrow, lists of 12-byte strings", True, of_strings(as_arrow)),
    ("Hashed: nested lists of 12-byte strings", True, of_strings(as_lists)),
]


def pack_with_torch(ids: dict[str, list[list[int]]]) -> tuple[torch.Tensor, torch.Tensor]:
    bags = list(itertools.chain(*ids.values()))
    return torch.tensor(list(itertools.chain(*bags))), torch.tensor([0, *map(len, bags)]).cumsum(0)


def measure(run: Run, workload: Workload) -> Iterator[Contest]:
    rng, features, rows = numpy.random.default_rng(0), {}, {}
    for number, feature in enumerate(workload.features):
        bags, count = feature.batch_size, feature.batch_size * feature.bag_length
        lengths = rng.multinomial(count, [1 / bags] * bags)
        features[f"t{number}"] = rng.integers(feature.rows, size=count), lengths
        rows[f"t{number}"] = feature.rows
    all_ids = numpy.concatenate([values for values, _ in features.values()])

    def contest(case: str, pack: Callable[[Any], Any], form: Callable[[Any, Any], Any]) -> Contest:
        ids = {feature: form(*pair) for feature, pair in features.items()}
        if len(pack(ids)[0]) != len(all_ids):
            raise WrongResult(f"{case} lost some ids")
        step, beside = in_turn(pack, [[ids]]), {"copy": in_turn(all_ids.copy)}
        return Contest(workload.name, step, beside=beside, name="pack", case=case, ids=len(all_ids))

    for case, hashed, form in FORMS:
        tables = {name: dense_emb.Table(size, 1, hashed=hashed) for name, size in rows.items()}
        yield contest(case, dense_emb.EmbeddingBags(tables, device="meta").pack, form)
    yield contest("Nested lists, by `torch.tensor` in place of `pack`", pack_with_torch, as_lists)
