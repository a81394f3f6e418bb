"""A lookup's arguments other than its tensors."""

import functools
from dataclasses import dataclass, replace

import torch

from dense_emb import _C
from dense_emb._core.dtypes import KERNEL_DTYPES
from dense_emb._core.layout import MAX, NO_PADDING, Layout


@dataclass
class LookupOptions:
    """`lookup` says what each means. A forward and its backward share them, and never change them.

    It is not a tuple, because `torch.func` would take that apart.
    """

    layout: Layout
    table_dtype: torch.dtype
    output_dtype: torch.dtype
    sparse: bool = False
    include_last_offset: bool = True
    report_faults: bool = True
    feature_names: str = ""
    scale_grad_by_freq: bool = False
    gradient_padding: int = NO_PADDING
    bits: int = 0
    lazy: list[bool] | None = None  # for each weight tensor: whether its gradient may be lazy
    compiled: bool = False  # whether `lazy` was set inside `torch.compile`

    @functools.cached_property
    def plan(self) -> int:
        """The handle of their checked, native form (csrc/torch/plan.h), valid while they live."""
        dtypes = KERNEL_DTYPES.index(self.table_dtype), KERNEL_DTYPES.index(self.output_dtype)
        flags = self.include_last_offset, self.report_faults
        native = _C.Plan(*self.layout, *dtypes, self.bits, *flags, self.feature_names)
        return vars(self).setdefault("_native", native).handle  # another thread may be first

    @functools.cached_property
    def uses_max(self) -> bool:
        return MAX in self.layout.feature_modes

    @functools.cached_property
    def for_table_gradient(self) -> "LookupOptions":
        """In which `gradient_padding` is padding."""
        return replace(self, layout=self.layout._replace(feature_padding=[self.gradient_padding]))
