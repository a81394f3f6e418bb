"""Drop-ins for `torch.nn.Embedding` and `torch.nn.functional.embedding`: bags of one id.

TorchScript compiles this file, so it keeps to that subset of Python.
"""

from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torch.jit import is_scripting

from dense_emb._arguments import one_table_layout, padding_row, require_tensor
from dense_emb._embedding_bag import require_jagged, shrink_rows
from dense_emb._exact_class import notice_attribute, notice_tracer
from dense_emb._loading import CheckedLoading
from dense_emb._ops.call import check_readable
from dense_emb._ops.lookup import lookup
from dense_emb._ops.torch_private import is_exporting, parameter_of, reshaped_for_good
from dense_emb._serving.torch_lookup import torch_rows

torch.fx.wrap("embedding")  # as for `embedding_bag`


class Embedding(nn.Embedding, CheckedLoading):
    """`torch.nn.Embedding` on dense_emb's kernels: the same arguments, attributes and state.

    It is a subclass, so code that looks for torch's module finds it.
    """

    def forward(self, input: Tensor) -> Tensor:
        """The row of each id: `[*input.shape, embedding_dim]`. See `embedding`."""
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
            if isinstance(input, torch.fx.Proxy):
                notice_tracer(self, input)
        return embedding(
            input,
            self.weight if is_scripting() else parameter_of(self, "weight"),
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        notice_attribute(self, name)
        super().__setattr__(name, value)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding` on dense_emb's kernels.

    Args:
        input: int32 or int64 ids of any shape, or a jagged nested tensor of them.
        weight: the table, `[rows, width]`. It may also be one of an `EmbeddingBags`. torch itself
            reads a table of integers.
        padding_idx: an id whose row is returned like any other, but gets no gradient.
        max_norm, norm_type: first shrinks to this norm, in place, the longer rows that are read.
        scale_grad_by_freq: divides each row's gradient by how often its id is in `input`.
        sparse: gives the table a sparse COO gradient, with sorted, unique rows.

    Returns:
        `[*input.shape, width]`.
    """
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if not is_scripting():
        # The tracer cannot record our operators, but can copy a script.
        if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
            return torch.jit.script(embedding)(input, weight, *options)
        if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
            require_tensor(input, "input")
            require_tensor(weight, "weight")
        if input.is_nested:
            require_jagged(input)
            input = input.contiguous()  # which closes the gaps of a narrowed one
            rows = embedding(input.values(), weight, *options)
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets())  # type: ignore[attr-defined]
    shape = list(weight.shape)
    layout = one_table_layout(shape, "sum", None)
    padding = -1 if padding_idx is None else padding_row(padding_idx, shape[0])
    if not weight.is_floating_point() and max_norm is None:  # an array, such as a map of ids
        return torch.embedding(weight, input, padding, scale_grad_by_freq, sparse)
    ids = one_id_bags(input)
    if max_norm is not None:
        shrink_rows(weight.detach(), ids, max_norm, norm_type)
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if is_exporting() and torch.onnx.is_in_onnx_export():
            return torch_rows(input, weight)

    # A recorded lookup has one padding id for both directions, and gives zeros for it.
    patches_padding = padding >= 0 and (is_scripting() or torch.compiler.is_compiling())
    if patches_padding:
        layout = one_table_layout(shape, "sum", padding)
    rows = lookup(
        ids,
        None,
        layout,
        [weight],
        sparse=sparse,
        include_last_offset=False,
        scale_grad_by_freq=scale_grad_by_freq,
        gradient_padding=-1 if patches_padding else padding,
    )
    if patches_padding:
        rows = torch.where(ids == padding, weight.detach()[padding], rows)
    output_shape = list(input.shape) + shape[1:]
    return rows.view(output_shape) if is_scripting() else reshaped_for_good(rows, output_shape)


def one_id_bags(input: Tensor) -> Tensor:
    """`[ids, 1]`, from ids of any shape."""
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if not torch.compiler.is_compiling() and not input.is_contiguous():
            check_readable(input, None, False, [])
    return input.reshape(-1, 1)
