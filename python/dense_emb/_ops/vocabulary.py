"""The operators on a dynamic table's hash table, which is one int64 tensor of `[4 + slots, 2]`.

    [seed, clock], [ids held, 0], [0, 0], [0, 0]       the header
    [id, stamp << 32 | row + 1]                        a slot in use; that number is its **entry**
    [0, 0]                                             an empty slot

An id's **stamp** is the clock's value when it was last marked. csrc/core/vocabulary.h has the
hashes. Every back end gives the same bits, in the tensor too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dense_emb._core import torch_private
from dense_emb._core.commits import Commit
from dense_emb._core.layout import NO_ROW, first_bags
from dense_emb._ops import fast_path
from dense_emb._ops.portable import check_offsets
from dense_emb._runtime import libraries

HEADER = 4  # slots
BUCKET = 4
LOW_WORD = 2**32 - 1
LATE_CLOCK = 2**30
NOT_DYNAMIC = -1
_QUANTILES = 4096


class Search(NamedTuple):
    """A batch, and where its ids are to be found. The operators' arguments, in their order."""

    indices: Tensor
    offsets: Tensor
    feature_vocabularies: list[int]  # a place in `vocabularies`, or NOT_DYNAMIC
    batch_sizes: list[int] | None
    spare_indices: bool
    vocabularies: list[Tensor]

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each dynamic feature's vocabulary, and the positions of its ids. The host waits."""
        features = self.feature_vocabularies
        firsts = first_bags(len(self.offsets) - 1, len(features), self.batch_sizes or [])
        bounds = self.offsets[firsts].clamp(min=0).tolist()
        for feature, vocabulary in enumerate(features):
            if vocabulary != NOT_DYNAMIC:
                yield vocabulary, slice(bounds[feature], bounds[feature + 1])

    def check(self) -> None:
        """The host waits."""
        torch.ops.dense_emb.check_search(*self)
        check_offsets(self.offsets.long(), len(self.indices), self.spare_indices)


def _operator(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes the operator's portable form, and returns the operator."""

    def register(portable: Callable[..., Any]) -> Callable[..., Any]:
        PORTABLE[name] = portable
        fast_path.library.impl(name, portable, "CompositeExplicitAutograd")
        return fast_path.planned_overload(name, "default")

    return register


PORTABLE: dict[str, Callable[..., Any]] = {}


def find_rows(search: Search) -> Tensor:
    """`indices`, with each raw id replaced by its row or by NO_ROW."""
    if fast_path.can_use_fast_path(torch.float32, search[:2]):
        return _find_rows(*search)
    return torch.ops.dense_emb.find_rows(*search)


def find_entries(vocabulary: Tensor, ids: Tensor) -> Tensor:
    """Each id's entry, or 0."""
    return _find_entries(ids, ids.new_tensor([0, len(ids)]), [0], None, False, [vocabulary])


def mark_ids(search: Search) -> tuple[Tensor, bool, bool]:
    """Advances the clocks, and stamps the ids that are known. The host waits.

    Returns:
        Each id's earlier entry, or 0, or -1 if its table is not dynamic; whether any is 0; and
        whether a clock has reached LATE_CLOCK.
    """
    entries, status = _mark_ids(*search)
    has_new_ids, has_bad_offsets, has_late_clock = status.tolist()
    if has_bad_offsets:
        search.check()
    return entries, has_new_ids, has_late_clock


def unmark_ids(search: Search, entries: Tensor) -> None:
    """Takes back `mark_ids`."""
    _unmark_ids(*search, entries)


def prepare_insertion(vocabulary: Tensor, pairs: Tensor) -> Commit:
    """Of `[n, 2]` distinct ids and their entries, in order. An entry of 0 is passed over."""
    if fast_path.has_kernels(pairs):
        return functools.partial(_insert_ids, vocabulary, pairs)
    return _prepare_insertion_in_torch(vocabulary, pairs)


def draw_rows(ids: Tensor, width: int, seed: int, std: float) -> Tensor:
    """`[ids, width]` float32 values from N(0, std²), which follow from the seed and the id."""
    return _draw_rows(ids, width, seed, _quantiles(ids.device), std)


@functools.cache
def _quantiles(device: torch.device) -> Tensor:
    """Of N(0, 1/2). They are rounded coarsely, so that every platform has the same."""
    middles = (torch.arange(_QUANTILES, dtype=torch.float64, device="cpu") + 0.5) / _QUANTILES
    exact = torch.special.ndtri(middles)
    exact /= (2 * exact.square().mean()).sqrt()
    return ((exact * 2**16).round() / 2**16).to(device, torch.float32)


# The portable forms. torch has no unsigned 64-bit arithmetic, but its signed one wraps alike.


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, by: int) -> Tensor:
    return bits >> by & 2 ** (64 - by) - 1


def mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shifted(bits, 31)


def _probe(vocabulary: Tensor, ids: Tensor) -> Tensor:
    """The place in `vocabulary` of each id's slot, or else of the empty one that it meets first."""
    seed, count = vocabulary[0, 0], len(vocabulary) - HEADER
    hashes = _shifted(mixed(ids.long() ^ seed) * (seed | 1), 32)
    places = HEADER + (hashes * (count // BUCKET) >> 32) * BUCKET
    searching = torch.arange(len(ids), device=ids.device)
    for _ in range(count):
        held, entries = vocabulary[places[searching]].unbind(1)
        searching = searching[(entries & LOW_WORD != 0) & (held != ids[searching])]
        if len(searching) == 0:
            break
        places[searching] = _after(places[searching], vocabulary)
    return places


def _after(places: Tensor, vocabulary: Tensor) -> Tensor:
    return (places + 1).where(places + 1 < len(vocabulary), HEADER)


def _found(search: Search) -> Iterator[tuple[Tensor, slice, Tensor, Tensor]]:
    """For each dynamic feature: its vocabulary, its span, and its ids' places and entries."""
    for number, span in search.spans():
        vocabulary, ids = search.vocabularies[number], search.indices[span]
        places = _probe(vocabulary, ids)
        held, entries = vocabulary[places].unbind(1)
        yield vocabulary, span, places, entries.where(held == ids, 0)


@_operator("find_rows")
def _find_rows(*arguments: Any) -> Tensor:
    torch.ops.dense_emb.check_search(*arguments)
    search = Search(*arguments)
    rows = search.indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    for _, span, _, entries in _found(search):
        rows[span] = ((entries & LOW_WORD) - 1).where(entries & LOW_WORD != 0, NO_ROW)
    return rows


@_operator("find_entries")
def _find_entries(*arguments: Any) -> Tensor:
    search = Search(*arguments)
    found = search.indices.new_full(search.indices.shape, -1, dtype=torch.int64)
    for _, span, _, entries in _found(search):
        found[span] = entries
    return found


@_operator("mark_ids")
def _mark_ids(*arguments: Any) -> tuple[Tensor, Tensor]:
    search = Search(*arguments)
    search.check()
    earlier, writes = PORTABLE["find_entries"](*search), []
    for vocabulary, _, places, entries in _found(search):
        marked = vocabulary[0, 1] + 1 << 32 | entries & LOW_WORD
        writes.append((vocabulary[:, 1], places[entries != 0], marked[entries != 0]))
    is_late = any([int(vocabulary[0, 1]) + 1 >= LATE_CLOCK for vocabulary in search.vocabularies])
    status = earlier.new_tensor([bool((earlier == 0).any()), False, is_late])
    for column, places, marked in writes:
        column[places] = marked
    for vocabulary in search.vocabularies:
        vocabulary[0, 1] += 1
    return earlier, status


@_operator("unmark_ids")
def _unmark_ids(*arguments: Any) -> None:
    search, earlier = Search(*arguments[:-1]), arguments[-1]
    for vocabulary, span, places, entries in _found(search):
        vocabulary[places[entries != 0], 1] = earlier[span][entries != 0]
    for vocabulary in search.vocabularies:
        vocabulary[0, 1] -= 1


def _prepare_insertion_in_torch(vocabulary: Tensor, pairs: Tensor) -> Commit:
    """Of the ids that want one slot, the first stays and the others move on, until all have one."""
    pairs = pairs[pairs[:, 1] & LOW_WORD != 0]
    places = _probe(vocabulary, pairs[:, 0])
    new = (vocabulary[places, 1] == 0).nonzero().squeeze(1)
    for _ in range(len(vocabulary)):
        wanted, order = places[new].sort(stable=True)
        must_move = vocabulary[wanted, 1] != 0
        must_move[1:] |= wanted[1:] == wanted[:-1]
        if not must_move.any():
            break
        places[new[order[must_move]]] = _after(wanted[must_move], vocabulary)
    return functools.partial(vocabulary.__setitem__, places, pairs)


@_operator("insert_ids")
def _insert_ids(vocabulary: Tensor, pairs: Tensor) -> None:
    _prepare_insertion_in_torch(vocabulary, pairs)()


@_operator("draw_rows")
def _draw_rows(ids: Tensor, width: int, seed: int, quantiles: Tensor, std: float) -> Tensor:
    keys, columns = mixed(mixed(ids ^ ~seed) + seed), torch.arange(width, device=ids.device)
    choices = mixed(keys[:, None] + (columns // 2 + 1) * _signed(0x9E3779B97F4A7C15))
    choices >>= columns % 2 * 32
    return (quantiles[choices % _QUANTILES] + quantiles[(choices >> 16) % _QUANTILES]) * std


def fake_rows(indices: Tensor, *_: Any) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int64)


torch.library.register_fake(torch.ops.dense_emb.find_rows.default, fake_rows)
if libraries.gpu_backend_of_torch() and not libraries.gpu_in_use:
    torch_private.mark_waits_for_device(torch.ops.dense_emb.find_rows.default)
