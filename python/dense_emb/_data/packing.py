"""Turns ids given by feature into a lookup's flat arguments."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, wraps
from types import GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._C import Column
from dense_emb._data.forms import (
    IDS,
    MAX_COUNT,
    RAW_IDS,
    WEIGHTS,
    Jagged,
    Target,
    from_bytes,
    read,
    to_tensors,
)


class Batch(NamedTuple):
    """The arguments of `EmbeddingBags.forward`, so that `bags(*batch)` looks it up.

    Attributes:
        indices: `[ids]`, feature after feature.
        offsets: `[bags + 1]`, from 0 to `ids`.
        per_sample_weights: `[ids]`, or None.
        batch_sizes: each feature's number of bags, or None for a fixed batch.
    """

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None = None
    batch_sizes: list[int] | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The same batch on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"Batch.to takes a device, not {device}: its ids must stay integers")
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """The same batch in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return self._map(Tensor.pin_memory)

    def _map(self, function: Any) -> "Batch":
        return Batch(*(function(part) if isinstance(part, Tensor) else part for part in self))  # type: ignore[arg-type]


def _refuse_dispatch(self: Batch, indices: Any = None, *others: Any, **named: Any) -> None:
    # Before it cuts a batch, Accelerate rebuilds it with its own descriptions of the tensors.
    if type(indices).__name__ == "TensorInformation":
        raise TypeError(
            "Accelerate would cut each tensor of this dense_emb.Batch as if it had a row for each "
            "sample, and so lose bags. Pass dataloader_config=DataLoaderConfiguration("
            "dispatch_batches=False) to the Accelerator"
        )


def _new(cls: type[Batch], indices: Any, *others: Any, **named: Any) -> Batch:
    # Hugging Face's Trainer moves any tuple to a device as `type(batch)(generator)`.
    first = indices if isinstance(indices, GeneratorType) else [indices]
    return _from_fields(cls, *first, *others, **named)


_from_fields: Any = Batch.__new__
# Not in the class, where NamedTuple forbids it, nor in a subclass, which torch.compile would not
# take for a named tuple.
Batch.__new__ = wraps(_from_fields)(_new)  # type: ignore[assignment, method-assign]
Batch.__init__ = _refuse_dispatch  # type: ignore[assignment, method-assign]


@dataclass(frozen=True)
class Packer:
    """`EmbeddingBags.pack`. It holds no table, so it is cheap to send to a DataLoader worker."""

    features: tuple[str, ...]
    hashed: tuple[tuple[str, int, int], ...] = ()  # a feature, its table's rows and padding row
    dynamic: tuple[str, ...] = ()  # the features of dynamic tables

    def __call__(
        self,
        ids: Mapping[str, Any],
        per_sample_weights: Mapping[str, Any] | None = None,
        *,
        variable_batch: bool = False,
    ) -> Batch:
        """Packs each feature's bags into one `Batch`.

        Args:
            ids: for each feature, its bags: a list of lists, arrays or 1-D tensors; a
                `[batch, length]` tensor or array; a jagged nested tensor; a pandas or Polars
                Series or an Arrow array of lists; or `(values, lengths)`. Anything flat, of shape
                `[batch]`, has one id a bag. None, NaN or a null is an empty bag, and inside a bag
                is left out.
            per_sample_weights: by feature, in the same forms. A feature without them gets 1.
            variable_batch: lets the features have different batch sizes; the output is then 1-D.

        Example:
            >>> batch = bags.pack({"user": [3, 5], "history": [[7, 8, 9], None]})
            >>> output = bags(*batch)
        """
        weights = {} if per_sample_weights is None else per_sample_weights
        self._check_names(ids, weights)
        targets = {name: Target(False, rows, padding) for name, rows, padding in self.hashed}
        targets |= dict.fromkeys(self.dynamic, RAW_IDS)
        bags = {
            name: read(ids[name], targets.get(name, IDS), "ids", name) for name in self.features
        }
        for name in targets:
            if isinstance(column := bags[name], Column) and column.holds_empty_string:
                self._warn_of_empty_string(name)
        given = {name: read(weights[name], WEIGHTS, "per_sample_weights", name) for name in weights}
        device = _one_device([*bags.values(), *given.values()])

        sizes = [feature.bags for feature in bags.values()]
        if not variable_batch and any([size != sizes[0] for size in sizes]):
            raise ValueError(
                f"the features' batch sizes differ: {dict(zip(bags, sizes, strict=True))}. "
                "If that is meant, pass variable_batch=True"
            )
        id_count = sum([feature.size for feature in bags.values()])
        if id_count > MAX_COUNT or sum(sizes) > MAX_COUNT:
            raise ValueError(
                f"there are {id_count} ids in {sum(sizes)} bags, but a batch takes at most "
                "2^31 - 1 of each"
            )
        indices, offsets = _join(list(bags.values()), device)
        packed_weights = _join_weights(given, bags, device) if given else None
        return Batch(indices, offsets, packed_weights, sizes if variable_batch else None)

    @cached_property
    def _warned_features(self) -> set[str]:
        return set()

    def _warn_of_empty_string(self, feature: str) -> None:
        if feature not in self._warned_features:
            warnings.warn(
                f"ids[{feature!r}] holds an empty string, which is hashed like any other id. If it "
                "is a blank cell of a CSV file, pandas and Polars read a null there, which is an "
                "empty bag. pyarrow does so with ConvertOptions(strings_can_be_null=True)",
                stacklevel=3,
            )
            self._warned_features.add(feature)

    def _check_names(self, ids: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        if not isinstance(ids, Mapping) or not isinstance(weights, Mapping):
            raise TypeError(
                "ids and per_sample_weights must be dicts, keyed by feature. From a data frame, "
                "pass {name: frame[name] for name in names}"
            )
        if missing := [name for name in self.features if name not in ids]:
            raise ValueError(f"ids lacks the features {missing}")
        known = set(self.features)
        for argument, names in (("ids", ids), ("per_sample_weights", weights)):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{argument} has {unknown}, but the features are {self.features}")


def _one_device(features: list[Jagged | Column]) -> torch.device | None:
    devices = list(dict.fromkeys([f.values.device for f in features if isinstance(f, Jagged)]))
    if len(devices) > 1:
        raise ValueError(f"the features are on {devices[0]} and {devices[1]}; use one device")
    return devices[0] if devices else None


def _join(features: list[Jagged | Column], device: torch.device | None) -> tuple[Tensor, Tensor]:
    """The indices and the offsets. With no `device`, they go to torch's default one."""
    columns = [feature for feature in features if not isinstance(feature, Jagged)]
    if len(columns) == len(features):
        indices, offsets = to_tensors(columns)
        return torch.as_tensor(indices), torch.as_tensor(offsets)
    values, lengths = zip(*[_ids_on(device, feature) for feature in features], strict=True)
    return torch.cat(values), torch.cat([lengths[0].new_zeros(1), *lengths]).cumsum(0)


def _ids_on(device: torch.device | None, ids: Jagged | Column) -> Jagged:
    if isinstance(ids, Jagged):
        return ids
    values, offsets = _join([ids], None)
    return Jagged(values.to(device), offsets.diff().to(device))


def _join_weights(
    weights: dict[str, Jagged | Column],
    bags: dict[str, Jagged | Column],
    device: torch.device | None,
) -> Tensor:
    given = {name: _weights_for(bags[name], weights[name], name, device) for name in weights}
    like = next(iter(given.values()))
    return torch.cat([given[n] if n in given else like.new_ones(f.size) for n, f in bags.items()])


def _weights_for(
    ids: Jagged | Column, weights: Jagged | Column, name: str, device: torch.device | None
) -> Tensor:
    """The weight at each id's place in its bag. One at the place of a null id is left out."""
    label = f"per_sample_weights[{name!r}]"
    id_lengths, id_nulls = _ids_on(device, ids).lengths, _nulls(ids)
    values, lengths = weights if isinstance(weights, Jagged) else _floats_on(device, weights, label)
    nulls = _nulls(weights)
    if nulls == id_nulls or len(lengths) != len(id_lengths):
        matches = torch.equal(lengths, id_lengths)
    else:
        places = _places(lengths, nulls)
        kept = ~torch.isin(places, from_bytes(id_nulls).to(places.device), assume_unique=True)
        matches = torch.equal(places[kept], _places(id_lengths, id_nulls))
        values = values[kept]
    if not matches:
        raise ValueError(
            f"{label} must have the bag lengths of ids[{name!r}], and no null in place of an id"
        )
    return values


def _floats_on(device: torch.device | None, weights: Column, label: str) -> Jagged:
    exact, offsets = to_tensors([weights], torch.float64)
    # As in torch, an array keeps its precision, and Python's floats get the default dtype.
    dtypes = {2: torch.float16, 4: torch.float32, 8: torch.float64}
    dtype = torch.get_default_dtype()
    values = exact.to(torch.promote_types(dtype, dtypes.get(weights.float_bytes, dtype)))
    if not values.sum().isfinite() and (lost := exact[values.isinf() & exact.isfinite()]).numel():
        raise ValueError(f"{label} holds {float(lost[0])}, which does not fit in {values.dtype}")
    return Jagged(*[torch.as_tensor(part, device=device) for part in (values, offsets.diff())])


def _nulls(feature: Jagged | Column) -> bytearray:
    return bytearray() if isinstance(feature, Jagged) else feature.nulls


def _places(lengths: Tensor, nulls: bytearray) -> Tensor:
    """`bag << 32 | place` for each value, where the nulls of a bag have places too."""
    null_places = from_bytes(nulls).to(lengths.device)
    entries = lengths + torch.bincount(null_places >> 32, minlength=len(lengths))
    bags = torch.repeat_interleave(entries)
    starts = (entries.cumsum(0) - entries)[bags]
    places = (bags << 32) + torch.arange(len(bags), device=bags.device) - starts
    return places[~torch.isin(places, null_places, assume_unique=True)]
