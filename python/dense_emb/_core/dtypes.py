"""The float dtypes: which are taken, which holds the sums, and how those are rounded."""

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)


def dtype_named(name: str) -> torch.dtype:
    """The inverse of `str`."""
    return getattr(torch, name.removeprefix("torch."))


def check_float_dtype(dtype: torch.dtype | None, name: str) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {dtype}, but must be torch.float32, float16, bfloat16 or float64"
        )


def sum_dtype(table_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if table_dtype == torch.float64 else torch.float32


def scale_dtype(device: torch.device) -> torch.dtype:
    """A gradient's scale may pass float32's range. Other devices need not have float64."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def round_once(sums: Tensor, dtype: torch.dtype) -> Tensor:
    if sums.dtype != torch.float64 or dtype.itemsize > 2:
        return sums.to(dtype)
    # torch goes from float64 to 16 bits by way of float32, and so rounds twice. Rounding to odd at
    # the first step makes the second one right.
    nearest = sums.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > sums.abs()).int()
    return (toward_zero | (nearest != sums).int()).view(torch.float32).to(dtype)
