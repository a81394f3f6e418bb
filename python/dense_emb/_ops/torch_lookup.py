"""A lookup in torch's own operators, for `to_torch` and for ONNX. TorchScript compiles this file.

Unlike the portable path it can be traced, and uses only operators that ONNX has. ONNX has no
assertions, so bad input becomes an index past the end of a tensor, which makes a gather fail. For a
runtime whose gather does not check, the whole output also becomes NaN.
"""

import torch
from torch import Tensor, nn

from dense_emb._core.arguments import mode_number
from dense_emb._core.dtypes import sum_dtype
from dense_emb._core.layout import Layout, first_bags, join_output, unpooled_modes
from dense_emb._ops.inputs import Inputs


def torch_lookup(
    inputs: Inputs, layout: Layout, tables: list[Tensor], dtype: torch.dtype | None, sparse: bool
) -> Tensor:
    """What `lookup` returns, for whole `[rows, width]` tables."""
    indices, offsets, sample_weights = inputs
    assert offsets is not None
    _check_arguments(indices, offsets, layout, sample_weights)
    indices, offsets, count = indices.long(), offsets.long(), indices.size(0)
    firsts = first_bags(offsets.size(0) - 1, len(layout.feature_tables), layout.batch_sizes)
    starts = torch.stack([offsets.new_full([], bag) for bag in firsts])
    faults = _count_bad_offsets(offsets, count, starts[-1], layout.spare_indices)
    if not torch.compiler.is_compiling() and bool(faults != 0):
        raise ValueError(
            f"offsets must have an entry for each of the {firsts[-1]} bags and a closing one, "
            f"start at 0, never fall, and end at the number of ids, {count}"
        )
    sound = (faults == 0).long()
    bounds = offsets.index_select(0, torch.where(faults == 0, starts, offsets.size(0))) * sound

    # A piece for each feature, and a last one of spare ids.
    lengths: list[int] = (torch.cat([bounds[1:], bounds.new_full([1], count)]) - bounds).tolist()
    dtype = tables[0].dtype if dtype is None else dtype
    if layout.feature_modes[:1] == unpooled_modes(1):
        spare = lengths.pop()  # 0, unless the offsets are bad
        lengths[-1] += spare
        return _unpooled_rows(indices.split(lengths), layout, tables, faults, sparse).to(dtype)
    all_ids = indices.split(lengths)
    all_bags = _bag_of_each_id(offsets * sound, count).split(lengths)
    all_scales: list[Tensor] = []
    if sample_weights is not None:
        all_scales = list(sample_weights.split(lengths))

    pooled: list[Tensor] = []
    for feature, number in enumerate(layout.feature_tables):
        table, ids, padding = tables[number], all_ids[feature], layout.feature_padding[feature]
        batch = firsts[feature + 1] - firsts[feature]
        rows, bad_ids = _gather(ids, table, padding, sparse)
        rows, faults = rows.to(sum_dtype(table.dtype)), faults + bad_ids
        if sample_weights is not None:
            rows = rows * all_scales[feature].to(rows.dtype).unsqueeze(1)
        bags = all_bags[feature] - firsts[feature]
        if padding >= 0:
            bags = torch.where(ids == padding, batch, bags)  # one more bag, which is dropped
        pooled.append(_pool(rows, bags, batch + 1, layout.feature_modes[feature])[:-1])
    output = join_output(pooled, layout.batch_sizes)
    return output.masked_fill(faults != 0, float("nan")).to(dtype)


def _unpooled_rows(
    all_ids: list[Tensor], layout: Layout, tables: list[Tensor], faults: Tensor, sparse: bool
) -> Tensor:
    pieces: list[Tensor] = []
    for feature, number in enumerate(layout.feature_tables):
        ids, padding = all_ids[feature], layout.feature_padding[feature]
        rows, bad_ids = _gather(ids, tables[number], padding, sparse)
        pieces.append(rows.masked_fill((ids == padding).unsqueeze(1), 0) if padding >= 0 else rows)
        faults = faults + bad_ids
    return torch.cat(pieces).masked_fill(faults != 0, float("nan"))


def torch_rows(ids: Tensor, table: Tensor) -> Tensor:
    """What `embedding` returns. For ONNX, where pooling bags of one id would cost far more."""
    _check_integers(ids, "input")
    rows, faults = _gather(ids.long(), table, -1, False)
    return rows.masked_fill(faults != 0, float("nan"))


def _gather(ids: Tensor, table: Tensor, padding: int, sparse: bool) -> tuple[Tensor, Tensor]:
    """The rows, and the number of bad ids."""
    bad = (ids < 0) | (ids >= table.size(0))  # ONNX would count a negative id from the end
    rows = nn.functional.embedding(
        torch.where(bad, table.size(0), ids),
        table,
        padding_idx=padding if padding >= 0 else None,
        sparse=sparse,
    )
    return rows, bad.long().sum()


def _check_integers(ids: Tensor, name: str) -> None:
    if ids.dtype != torch.int64 and ids.dtype != torch.int32:
        raise TypeError(f"{name} is {ids.dtype}, but must be torch.int32 or torch.int64")


def _check_arguments(
    indices: Tensor, offsets: Tensor, layout: Layout, sample_weights: Tensor | None
) -> None:
    """What is known before the values are."""
    for name, tensor in [("indices", indices), ("offsets", offsets)]:
        _check_integers(tensor, name)
        if tensor.dim() != 1:
            raise ValueError(f"{name} is {tensor.dim()}-D, but must be 1-D")
    if offsets.size(0) == 0:
        raise ValueError("offsets is empty, but needs one entry per bag and a closing one")
    for size in layout.batch_sizes:
        if size < 0:
            raise ValueError(f"batch_sizes holds {size}, but a size must be 0 or more")
    if sample_weights is not None:
        if not sample_weights.is_floating_point():
            raise TypeError(f"per_sample_weights is {sample_weights.dtype}, but must hold floats")
        if sample_weights.shape != indices.shape:
            raise ValueError("per_sample_weights must have the shape of indices")
        if mode_number("max") in layout.feature_modes:
            raise ValueError("per_sample_weights cannot be used with mode 'max'")
        if layout.feature_modes[:1] == unpooled_modes(1):
            raise ValueError("per_sample_weights cannot be used without pooling")


def _count_bad_offsets(offsets: Tensor, ids: int, bags: Tensor, spare_indices: bool) -> Tensor:
    last = offsets[-1]
    ends_wrong = last > ids if spare_indices else last != ids
    wrong = (offsets[0] != 0) | ends_wrong | (bags != offsets.size(0) - 1)
    return wrong.long() + (offsets[1:] < offsets[:-1]).long().sum()


def _bag_of_each_id(offsets: Tensor, ids: int) -> Tensor:
    """[0, 2, 2, 3] -> [0, 0, 2]. It counts the bags that have ended: ONNX has no `searchsorted`."""
    ended = offsets.new_zeros([ids + 1]).scatter_add(0, offsets, torch.ones_like(offsets))
    return ended.cumsum(0)[:-1] - 1  # the first offset ends no bag


def _pool(rows: Tensor, bags: Tensor, batch: int, mode: int) -> Tensor:
    """From `[ids, width]` to `[batch, width]`.

    Not `index_add`, which becomes ScatterND: ONNX Runtime's threads race there on a repeated index.
    """
    index = bags.unsqueeze(1).expand_as(rows)
    zeros = rows.new_zeros([batch, rows.size(1)])
    if mode == mode_number("max"):
        return torch.cat([rows, zeros[:1]]).gather(0, _max_indices(rows.detach(), index, batch))
    sums = zeros.scatter_add(0, index, rows)
    if mode == mode_number("sum"):
        return sums
    counts = bags.new_zeros([batch]).scatter_add(0, bags, torch.ones_like(bags))
    return sums / counts.clamp(min=1).to(rows.dtype).unsqueeze(1)


def _max_indices(rows: Tensor, index: Tensor, batch: int) -> Tensor:
    """The position of the first NaN, or else of the first largest value; `ids` for an empty bag.

    Runtimes differ in whether a maximum keeps NaN, so NaN gets a rank below every position.
    """
    ids, shape = rows.size(0), [batch, rows.size(1)]
    largest = rows.new_full(shape, float("-inf")).scatter_reduce(0, index, rows, "amax")
    positions = torch.arange(ids, device=rows.device).unsqueeze(1)
    ranks = torch.where(rows == largest.gather(0, index), positions, ids)
    ranks = torch.where(rows.isnan(), positions - ids, ranks)
    first = index.new_full(shape, ids).scatter_reduce(0, index, ranks, "amin")
    return torch.where(first < 0, first + ids, first)
