"""Drop-ins for `torch.nn.Embedding` and `torch.nn.functional.embedding`: bags of one id.

TorchScript compiles this file, so it keeps to that subset of Python.
"""

from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torch.jit import is_scripting

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import one_table_layout, padding_row, require_tensor
from dense_emb._core.dtypes import FLOAT_DTYPES
from dense_emb._core.torch_private import is_exporting, parameter_of, view_as_new_tensor
from dense_emb._modules.embedding_bag import (
    jagged_parts,
    reset_one_table,
    shrink_rows,
    to_torchs_class,
)
from dense_emb._modules.exact_class import notice_attribute, notice_tracer
from dense_emb._modules.registry import CONVERT_UNPOOLED, TO_TORCH, Change, LeftAlone, to_class
from dense_emb._ops.inputs import Inputs, check_readable
from dense_emb._ops.torch_lookup import torch_rows
from dense_emb._tables.loading import CheckedLoading
from dense_emb._tables.rows import is_dtensor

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

    def reset_parameters(self) -> None:
        """As in torch, and right for a distributed table too."""
        reset_one_table(self)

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
            ids, offsets = jagged_parts(input)
            return torch.nested.nested_tensor_from_jagged(embedding(ids, weight, *options), offsets)
    shape = list(weight.shape)
    layout = one_table_layout(shape, "sum", None)
    padding = -1 if padding_idx is None else padding_row(padding_idx, shape[0])
    if not weight.is_floating_point() and max_norm is None:  # an array, such as a map of ids
        return torch.embedding(weight, input, padding, scale_grad_by_freq, sparse)
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if is_dtensor(input):
            return _dtensor_embedding(input, weight, padding, *options[1:])
    inputs = one_id_bags(input)
    ids = inputs.indices
    if max_norm is not None:
        shrink_rows(weight.detach(), ids, max_norm, norm_type)
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if is_exporting() and torch.onnx.is_in_onnx_export():
            return torch_rows(input, weight)

    # A recorded lookup has one padding id for both directions, and gives zeros for it.
    patches_padding = padding >= 0 and (is_scripting() or torch.compiler.is_compiling())
    if not is_scripting():
        patches_padding = patches_padding and not is_dtensor(weight)  # which is not recorded
    if patches_padding:
        layout = one_table_layout(shape, "sum", padding)
    rows = lookup(
        inputs,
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
    return rows.view(output_shape) if is_scripting() else view_as_new_tensor(rows, output_shape)


def _dtensor_embedding(*arguments: Any) -> Tensor:
    """Apart, since TorchScript cannot parse an import."""
    from dense_emb._modules.dtensor_embedding import dtensor_embedding

    return dtensor_embedding(*arguments)


def one_id_bags(input: Tensor) -> Inputs:
    """With `[ids, 1]`, from ids of any shape."""
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
        if not torch.compiler.is_compiling() and not input.is_contiguous():
            check_readable(input, None, False, [])
    return Inputs(input.reshape(-1, 1), None, None)


@CONVERT_UNPOOLED.register(nn.Embedding)
def _convert(module: Any) -> Change:
    table = dict(module.named_parameters(recurse=False)).get("weight")
    # nn.Embedding also serves as a plain array, of integers for one.
    if table is not None and (table.dtype not in FLOAT_DTYPES or module.embedding_dim == 0):
        raise LeftAlone(
            f"there are no kernels for a {table.dtype} table of shape {list(table.shape)}"
        )
    return to_class(Embedding)


TO_TORCH.register(Embedding)(to_torchs_class)
