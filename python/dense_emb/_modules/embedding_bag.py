"""Drop-ins for `torch.nn.EmbeddingBag` and `torch.nn.functional.embedding_bag`.

TorchScript compiles this file, so it keeps to that subset of Python.
"""

from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torch.jit import is_scripting

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import one_table_layout, require_tensor
from dense_emb._core.torch_private import parameter_of
from dense_emb._modules.exact_class import notice_attribute, notice_tracer
from dense_emb._modules.registry import CONVERT, TO_TORCH, Change, LeftAlone, kind_of, to_class
from dense_emb._ops.inputs import Inputs, check_readable
from dense_emb._tables.loading import CheckedLoading
from dense_emb._tables.rows import TableRows

# torch.fx takes torch's module whole. It cannot trace branches on shapes, so it takes ours whole.
torch.fx.wrap("embedding_bag")


class EmbeddingBag(nn.EmbeddingBag, CheckedLoading):
    """`torch.nn.EmbeddingBag` on dense_emb's kernels: the same arguments, attributes and state.

    It is a subclass, so code that looks for torch's module finds it, as DDP does to learn that a
    gradient will be sparse.
    """

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pools each bag into a row of `[bags, embedding_dim]`. See `embedding_bag`."""
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
            if isinstance(input, torch.fx.Proxy):
                notice_tracer(self, input)
        return embedding_bag(
            input,
            self.weight if is_scripting() else parameter_of(self, "weight"),
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )

    def reset_parameters(self) -> None:
        """As in torch, and right for a distributed table too."""
        reset_one_table(self)

    def __setattr__(self, name: str, value: Any) -> None:
        notice_attribute(self, name)
        super().__setattr__(name, value)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag` on dense_emb's kernels.

    Args:
        input: `[ids]` with `offsets`; or without, `[bags, length]` or a jagged nested tensor.
        weight: the table, `[rows, width]`.
        offsets: `[bags]`, where each bag starts. With `include_last_offset`, `[bags + 1]`, ending
            at `ids`.
        max_norm, norm_type: first shrinks to this norm, in place, the longer rows that are read.
        scale_grad_by_freq: divides each row's gradient by how often its id is in `input`; not
            with "max".
        mode: "sum", "mean" or "max".
        sparse: gives the table a sparse COO gradient, with sorted, unique rows.
        per_sample_weights: of the shape of `input`. Scales each row; not with "max".
        padding_idx: an id that is not summed or counted, and gets no gradient.

    Returns:
        `[bags, width]`. An empty bag gives zeros.
    """
    before = max_norm, norm_type, scale_grad_by_freq, mode, sparse
    after = per_sample_weights, include_last_offset, padding_idx
    if not is_scripting():
        # The tracer cannot record our operators, but can copy a script.
        if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
            return torch.jit.script(embedding_bag)(input, weight, offsets, *before, *after)
        if not isinstance(weight, Tensor):
            require_tensor(weight, "weight")
    inputs, has_last_offset = bag_inputs(input, offsets, per_sample_weights, include_last_offset)
    layout = one_table_layout(list(weight.shape), mode, padding_idx)
    if scale_grad_by_freq and mode == "max":
        raise ValueError("scale_grad_by_freq cannot be used with mode 'max'; use 'sum' or 'mean'")
    if max_norm is not None:
        shrink_rows(weight.detach(), inputs.indices, max_norm, norm_type)
    return lookup(
        inputs,
        layout,
        [weight],
        None,
        sparse,
        has_last_offset,
        scale_grad_by_freq=scale_grad_by_freq,
    )


def bag_inputs(
    input: Tensor, offsets: Tensor | None, sample_weights: Tensor | None, include_last_offset: bool
) -> tuple[Inputs, bool]:
    """From any form that `nn.EmbeddingBag` takes to one that `lookup` does."""
    if not is_scripting():
        if not isinstance(input, Tensor):
            require_tensor(input, "input")
        if offsets is not None and not isinstance(offsets, Tensor):
            require_tensor(offsets, "offsets")
    if input.dtype != torch.int64:
        input = _widen(input, input, offsets, include_last_offset)
    if offsets is None:
        _check_rows_as_bags(input, sample_weights)
        include_last_offset = False
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
            if input.is_nested:
                if sample_weights is not None:
                    sample_weights = jagged_parts(sample_weights)[0]
                return Inputs(*jagged_parts(input), sample_weights), True
    elif input.ndim != 1 or offsets.ndim != 1:
        _refuse_dimensions(input, offsets)
    elif offsets.dtype != torch.int64:
        offsets = _widen(offsets, input, offsets, include_last_offset)
    return Inputs(input, offsets, sample_weights), bool(include_last_offset)


def _check_rows_as_bags(input: Tensor, sample_weights: Tensor | None) -> None:
    if input.dim() != 2:
        _refuse_dimensions(input, None)
    if not is_scripting():
        if input.is_nested:
            require_jagged(input)
        if sample_weights is not None:
            require_tensor(sample_weights, "per_sample_weights")
    if sample_weights is not None and sample_weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights has shape {list(sample_weights.shape)}, but must have that of "
            f"input, {list(input.shape)}"
        )


def require_jagged(nested: Tensor) -> None:
    if nested.layout != torch.jagged:
        raise ValueError(f"input is nested with layout {nested.layout}, but needs torch.jagged")


def _refuse_dimensions(input: Tensor, offsets: Tensor | None) -> None:
    if input.dim() == 2:
        raise ValueError("offsets must be None with a 2-D input, whose rows are the bags")
    if input.dim() != 1:
        raise ValueError(f"input is {input.dim()}-D, but must be 1-D or 2-D")
    if offsets is None:
        raise ValueError("offsets is None, but a 1-D input needs it")
    raise ValueError(f"offsets has shape {list(offsets.shape)}, but must be 1-D")


def jagged_parts(nested: Any) -> tuple[Tensor, Tensor]:
    """Its values and offsets, without the gaps that a narrowed one has between its bags."""
    require_jagged(nested)
    nested = nested.contiguous()
    return nested.values(), nested.offsets()


def _widen(integers: Tensor, ids: Tensor, offsets: Tensor | None, has_last_offset: bool) -> Tensor:
    """Ids or offsets. torch takes 8 and 16 bits too, though it does not say so."""
    if integers.element_size() >= 4:
        return integers
    if not is_scripting():
        check_readable(ids, offsets, bool(has_last_offset), [])
    narrow = integers.dtype in (torch.uint8, torch.int8, torch.int16)
    return integers.long() if narrow else integers


def shrink_rows(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """`max_norm`. Unlike torch's, it never waits for a GPU, and a bad id makes it change no row."""
    types_fit = table.is_floating_point() and ids.dtype in (torch.int32, torch.int64)
    if not types_fit or table.size(0) == 0 or table.device != ids.device:
        return  # the lookup will say what is wrong
    if not is_scripting():
        check_readable(ids, None, False, [table])
    ids = ids.flatten()
    if ids.is_cpu and not torch.compiler.is_compiling():
        ids = torch.unique(ids)  # elsewhere a repeated row is just written again
    held = ids.long().clamp(0, table.size(0) - 1)
    rows = table.index_select(0, held).to(torch.promote_types(table.dtype, torch.float32))
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    too_long = (norms > max_norm) & (held == ids).all()
    scales = torch.where(too_long, max_norm / (norms + 1e-7), 1.0)  # torch's margin
    table[held] = rows.mul_(scales).to(table.dtype)


def reset_one_table(module: Any) -> None:
    TableRows(module.weight).reset(1)
    if module.padding_idx is not None:
        TableRows(module.weight).zero_row(module.padding_idx)


def to_torchs_class(module: Any) -> Change:
    """For both drop-ins, whose first base is torch's class."""
    if module.sparse and (module.scale_grad_by_freq or getattr(module, "mode", None) == "max"):
        raise LeftAlone(
            "torch takes sparse=True neither with mode 'max' nor with scale_grad_by_freq"
        )
    return to_class(kind_of(module).__bases__[0])


CONVERT.register(nn.EmbeddingBag)(lambda _: to_class(EmbeddingBag))
TO_TORCH.register(EmbeddingBag)(to_torchs_class)
