"""Reads one feature's ids or sample weights, in any of the forms that `pack` takes.

Tensors are read with torch's operators, and so keep their device and gradient. All else is read by
csrc/python into a `Column`. NumPy, pandas and Polars are used only if the caller has imported them.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import UUID

import torch
from torch import Tensor

from dense_emb._C import Column, join_columns
from dense_emb._core.layout import NO_PADDING

MAX_COUNT = 2**31 - 1  # of ids, and of bags
_FORMS = (
    "pack takes a list of values or of bags; a 1-D or 2-D tensor or NumPy array; a jagged nested "
    "tensor; a pandas or Polars Series or an Arrow array, of values or of lists; or "
    "(values, lengths)"
)
_UNSIGNED_DTYPES = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, *_UNSIGNED_DTYPES)


class Target(NamedTuple):
    """What the values are for."""

    weights: bool = False
    hashed_rows: int = 0  # 0 unless they are ids of a hashed table
    padding: int = NO_PADDING
    dynamic: bool = False


IDS, RAW_IDS, WEIGHTS = Target(), Target(dynamic=True), Target(weights=True)


class Jagged(NamedTuple):
    """Bags in tensors. `size` and `bags` mean what they do in a `Column`."""

    values: Tensor
    lengths: Tensor  # int64

    @property
    def size(self) -> int:
        return self.values.shape[0]

    @property
    def bags(self) -> int:
        return self.lengths.shape[0]


def read(form: Any, target: Target, argument: str, feature: str) -> Jagged | Column:
    try:
        if isinstance(form, tuple) and any(map(_is_array, form)):
            return _read_pair(form, target)
        return _read(form, target)
    except UnicodeError as error:
        raise ValueError(f"{argument}[{feature!r}] holds invalid Unicode: {error}") from None
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{argument}[{feature!r}] ({_describe(form)}) {error}.\n{_FORMS}.") from None


def to_tensors(columns: list[Column], dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """The values and the offsets of all the columns' bags, on the CPU."""
    joined = memoryview(join_columns(columns))
    end = 8 * sum([column.size for column in columns])
    return from_bytes(joined[:end], dtype), from_bytes(joined[end:])


def from_bytes(data: bytearray | memoryview, dtype: torch.dtype = torch.int64) -> Tensor:
    if not data:  # which `frombuffer` refuses
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype)


def _describe(form: Any) -> str:
    kind = type(form).__name__
    if isinstance(form, tuple) and len(form) == 2 and any(map(_is_array, form)):
        return ", ".join(map(_describe, form))
    dtype = getattr(form, "dtype", getattr(form, "type", None))
    return kind if dtype is None else f"{kind} of {dtype}"


def _is_array(form: Any) -> bool:
    # Not `__array__` alone, which NumPy's scalars have too.
    return hasattr(form, "__array__") and hasattr(form, "__len__") and not _is_text(form)


def _is_text(form: Any) -> bool:
    return isinstance(form, str | bytes | bytearray)


def _read(form: Any, target: Target) -> Jagged | Column:
    if isinstance(form, Tensor):
        return _read_tensor(form, target)
    if isinstance(form, list) and _holds_tensor_bags(form):
        return _read_tensor_bags(form, target)
    return _read_column(form, target)


def _read_pair(form: tuple[Any, ...], target: Target) -> Jagged | Column:
    if len(form) != 2 or not all(map(_is_array, form)):
        raise ValueError(
            "holds arrays, so it must be two of them: (values, lengths). Put bags in a list"
        )
    values, lengths = form
    if getattr(values, "ndim", 1) != 1 or getattr(lengths, "ndim", 1) != 1:
        raise ValueError("needs 1-D values and 1-D lengths")
    if isinstance(lengths, Tensor):
        if isinstance(values, Tensor) and values.device != lengths.device:
            raise ValueError(f"has values on {values.device}, but lengths on {lengths.device}")
        counts = _copy_to_column(_integers(lengths), IDS)  # waits for a GPU
    else:
        counts = _read_column(lengths, IDS)

    if isinstance(values, Tensor):
        checked = from_bytes(counts.as_lengths(len(values)))
        return Jagged(_convert(values, target), checked.to(values.device))
    column = _read_column(values, target)
    if column.nested:
        raise ValueError("needs 1-D values, not lists")
    column.regroup(counts)
    return column


# Tensors


def _read_tensor(tensor: Any, target: Target) -> Jagged:
    if tensor.layout == torch.jagged and tensor.dim() == 2:
        # A narrowed nested tensor may leave gaps between its bags, and before the first.
        starts = tensor.offsets().long()
        lengths = starts.diff() if tensor.lengths() is None else tensor.lengths().long()
        shifts = (starts[:-1] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        positions = shifts + torch.arange(len(shifts), device=shifts.device)
        return Jagged(_convert(tensor.values()[positions], target), lengths)
    if tensor.is_nested or tensor.layout != torch.strided or tensor.dim() not in (1, 2):
        raise ValueError(f"has {tensor.dim()} dimensions and layout {tensor.layout}")
    _require_within_limit(tensor.numel())
    _require_within_limit(tensor.shape[0])
    length = tensor.shape[1] if tensor.dim() == 2 else 1
    lengths = tensor.new_full([tensor.shape[0]], length, dtype=torch.int64)
    return Jagged(_convert(tensor.flatten(), target), lengths)


def _holds_tensor_bags(bags: list[Any]) -> bool:
    return all(
        bag.dim() == 1 if isinstance(bag, Tensor) else bag is None or _is_empty_list(bag)
        for bag in bags
    ) and any(isinstance(bag, Tensor) for bag in bags)


def _is_empty_list(bag: Any) -> bool:
    return isinstance(bag, list | tuple) and not bag


def _read_tensor_bags(bags: list[Any], target: Target) -> Jagged:
    tensors = [bag for bag in bags if isinstance(bag, Tensor)]
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"holds tensors on {sorted(map(str, devices))}; use one device")
    lengths = [bag.shape[0] if isinstance(bag, Tensor) else 0 for bag in bags]
    _require_within_limit(sum(lengths))
    if len({tensor.dtype for tensor in tensors}) == 1:
        values = _convert(torch.cat(tensors), target)
    else:  # torch's promotion would hide a bool, and has no rule for uint64
        values = torch.cat([_convert(tensor, target) for tensor in tensors])
    return Jagged(values, torch.tensor(lengths, device=values.device))


def _require_within_limit(count: int) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"has {count} ids or bags, but a batch takes at most 2^31 - 1")


def _convert(values: Tensor, target: Target) -> Tensor:
    """1-D `values` as floats for sample weights, or else as int32 or int64 row numbers."""
    if target.weights:
        if values.is_floating_point():
            return values
        return _integers(values).to(torch.get_default_dtype())
    values = _integers(values)
    if target.dynamic and values.dtype == torch.uint64:
        return values.view(torch.int64)
    if target.hashed_rows or values.dtype == torch.uint64:
        rows, _ = to_tensors([_copy_to_column(values, target)])
        return rows.to(values.device)
    return values if values.dtype == torch.int32 else values.long()


def _integers(values: Tensor) -> Tensor:
    if values.dtype in _INTEGER_DTYPES:
        return values
    if values.shape[0] == 0 and values.is_floating_point():  # as `torch.tensor([])` is
        return values.long()
    raise TypeError(f"holds {values.dtype} in place of integers")


def _copy_to_column(integers: Tensor, target: Target) -> Column:
    _require_within_limit(len(integers))
    unsigned = integers.dtype == torch.uint64
    # Not `Tensor.numpy`, which needs NumPy.
    data = bytearray(8 * len(integers))
    from_bytes(data, torch.uint64 if unsigned else torch.int64).copy_(integers)
    column = Column(*target)
    column.read_array(memoryview(data).cast("Q" if unsigned else "q"), None)
    return column


# Everything else


def _read_column(form: Any, target: Target) -> Column:
    column = Column(*target)
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if isinstance(form, list | tuple):
        column.read_list(form, _to_builtin, _float_bytes_of)
    elif numpy and isinstance(form, numpy.ndarray):
        if type(form) is not numpy.ndarray and isinstance(form, numpy.ma.MaskedArray):
            _read_numpy(column, form.data, numpy.ma.getmaskarray(form))
        else:
            _read_numpy(column, form, None)
    elif pandas and isinstance(form, (pandas.Series, pandas.Index)):
        if numpy and isinstance(form.dtype, numpy.dtype) and form.dtype.kind in "iu":  # no nulls
            _read_numpy(column, form.values, None)
        else:
            _read_pandas(column, form.array)
    elif pandas and isinstance(form, pandas.api.extensions.ExtensionArray):
        _read_pandas(column, form)
    elif hasattr(form, "columns"):
        raise ValueError("is a whole table. Pass one of its columns")
    elif (polars := sys.modules.get("polars")) and _holds_objects(form, polars):
        column.read_list(form.to_list(), _to_builtin, _float_bytes_of)
    elif hasattr(form, "__arrow_c_array__") or hasattr(form, "__arrow_c_stream__"):
        column.read_arrow(form)
    elif isinstance(form, Sequence) and not _is_text(form):
        _require_within_limit(len(form))
        if not column.read_array(form, None):
            column.read_list(list(form), _to_builtin, _float_bytes_of)
    else:
        raise ValueError("is not a sequence of bags")
    return column


def _holds_objects(form: Any, polars: Any) -> bool:
    """Through Arrow, Polars gives the addresses of Python objects as if they were bytes."""
    return isinstance(form, polars.Series) and form.dtype == polars.Object


def _read_numpy(column: Column, array: Any, nulls: Any) -> None:
    if array.ndim not in (1, 2):
        raise ValueError(f"has {array.ndim} dimensions")
    if column.read_array(array, nulls):
        return
    _require_within_limit(array.size)
    if not array.dtype.isnative:
        return _read_numpy(column, array.astype(array.dtype.newbyteorder("=")), nulls)
    entries = _to_builtin(
        array if nulls is None else sys.modules["numpy"].ma.array(array, mask=nulls)
    )
    column.read_list(entries, _to_builtin, _float_bytes_of)


def _read_pandas(column: Column, array: Any) -> None:
    """By position: a Series' index plays no part."""
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return column.read_arrow(array.__arrow_array__())
    nulls = array.isna()
    if not nulls.any():
        return _read_numpy(column, numpy.asarray(array), None)
    # Converted together with the nulls, integers would turn into floats and lose their low bits.
    present = numpy.asarray(array[~nulls])
    values = numpy.zeros(len(array), present.dtype)
    values[~nulls] = present
    _read_numpy(column, values, nulls)


def _to_builtin(entry: Any) -> Any:
    """An entry that csrc/python does not know, as a list, a single value or None if it is one."""
    if isinstance(entry, Tensor):
        if entry.requires_grad and entry.dim() > 0:
            raise ValueError(
                "holds a tensor that needs a gradient, so all bags must be 1-D tensors"
            )
        return entry.tolist()
    if isinstance(entry, UUID):
        return entry.bytes
    if type(entry).__name__ == "NAType":  # pandas.NA
        return None
    if getattr(getattr(entry, "dtype", None), "kind", None) in ("m", "M", "V"):
        # `tolist` would pass some dates off as integers, and records as bags.
        raise TypeError(f"holds {entry.dtype}, which is neither a number nor a string")
    for method in "tolist", "to_pylist", "to_list", "as_py":
        if hasattr(entry, method):
            value = getattr(entry, method)()
            return value.bytes if isinstance(value, UUID) else value
    return list(entry) if isinstance(entry, Sequence) and not _is_text(entry) else entry


def _float_bytes_of(entry: Any) -> int:
    """How wide the floats of `entry` are. `_to_builtin` widens them, which hides a rounded id."""
    if isinstance(entry, Tensor):
        _integers(entry.flatten())  # which refuses them
    kinds = [getattr(entry, name, "") for name in ("dtype", "type", "typecode", "format")]
    kinds.append(getattr(getattr(kinds[0], "categories", None), "dtype", ""))
    names = " ".join(map(str, kinds)).lower()
    if re.search(r"\b(float16|halffloat|f2)\b", names):
        return 2
    return 4 if re.search(r"\b(float32|float|f4|f)\b", names) else 8
