"""A lookup's arguments other than its tensors."""

import functools
from dataclasses import dataclass, field, replace

import torch

from dense_emb import _C
from dense_emb._core.dtypes import KERNEL_DTYPES
from dense_emb._core.layout import MAX, NO_PADDING, Layout

_SMALL_LOOKUP = 1 << 20  # elements in its tables
_DENSE_PASSES = 31


@dataclass
class LookupOptions:
    """`lookup` says what each means. Calls that are alike share them, as do their backward passes.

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
    passes: int = field(default=0, init=False, compare=False)  # of the backward, so far
    last_dense_pass: int = field(default=-1, init=False, compare=False)

    def note_dense_use(self) -> None:
        """This pass's lazy gradient was added to a dense one, as under a penalty on the table.

        Putting off a small table's gradient then only costs time. So after two such passes in a
        row, the next ones are dense from the start, until one is tried again.
        """
        if self.last_dense_pass < self.passes and self.layout.flat_size() <= _SMALL_LOOKUP:
            is_repeated = self.last_dense_pass == self.passes - 1 and self.lazy == [True]
            self.last_dense_pass = self.passes + _DENSE_PASSES * is_repeated

    def start_pass(self) -> bool:
        """Whether its gradient is worth putting off."""
        self.passes += 1
        return self.passes > self.last_dense_pass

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
