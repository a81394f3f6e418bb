"""When a call may take an operator's `planned` overload.

torch takes longer to convert a layout's lists than a small lookup takes, so those overloads take
only the handle of a plan. They also take offsets in any of `nn.EmbeddingBag`'s forms.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dense_emb._core.dtypes import KERNEL_DTYPES
from dense_emb._core.torch_private import bare_operator, is_traced
from dense_emb._runtime import libraries

PLAIN_TYPES = frozenset([Tensor, nn.Parameter, type(None), list, torch.dtype])

library = torch.library.Library("dense_emb", "FRAGMENT")


def planned_overload(name: str, overload: str = "planned") -> Callable[..., Any]:
    found = getattr(getattr(torch.ops.dense_emb, name), overload)
    library.impl(found, torch.library.fallthrough_kernel, "Autograd")
    return bare_operator(found)


def can_use_fast_path(table_dtype: torch.dtype, arguments: Sequence[Any]) -> bool:
    """Whether nothing needs to see the operator, and it has kernels. The first is a tensor."""
    if is_traced() or table_dtype not in KERNEL_DTYPES:
        return False
    return PLAIN_TYPES.issuperset(map(type, arguments)) and has_kernels(arguments[0])


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and libraries.gpu_in_use is not None)
