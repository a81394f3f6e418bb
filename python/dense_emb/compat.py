"""A drop-in for FBGEMM's dense table-batched module. It does not need FBGEMM."""

import enum
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Final

import torch
from torch import Tensor, nn

from dense_emb._autograd.router import lookup
from dense_emb._core.arguments import (
    feature_tables,
    flatten_any_batch_sizes,
    require_tensor,
)
from dense_emb._core.layout import plain_layout, split_flat, unpooled_modes
from dense_emb._core.torch_private import parameter_of, scripted_version_of
from dense_emb._modules.registry import CONVERT, TO_TORCH, Change, LeftAlone, become, to_drop_in
from dense_emb._ops.inputs import Inputs, feature_of_each_id
from dense_emb._tables.loading import CheckedLoading, Options
from dense_emb._tables.rows import TableRows
from dense_emb._tables.table import Table

__all__ = ["DenseTableBatchedEmbeddingBagsCodegen", "PoolingMode", "SparseType"]

_FBGEMMS_CLASS = f"fbgemm_gpu.split_table_batched_embeddings_ops_training.{__all__[0]}"


class PoolingMode(enum.IntEnum):
    """How a bag becomes a row. NONE does not pool: it gives a row for each id."""

    SUM = 0
    MEAN = 1
    NONE = 2


class SparseType(enum.Enum):
    """The dtype of the tables or of the output. FBGEMM's quantized types are not supported."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    def as_dtype(self) -> torch.dtype:
        """The torch dtype of the same name."""
        return _DTYPES[self]

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        """The inverse of `as_dtype`."""
        for member in SparseType:
            if member.as_dtype() == dtype:
                return member
        raise TypeError(f"dtype is {dtype}, but must be torch.float32, float16 or bfloat16")


_DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
}


class DenseTableBatchedEmbeddingBagsCodegen(CheckedLoading):
    """Lookups in many tables, with the arguments and the state dict of FBGEMM's module.

    Args:
        embedding_specs: each table's `(rows, width)`.
        feature_table_map: the table that each feature reads. By default feature f reads table f.
        weights_precision, output_dtype: a `SparseType`, ours or FBGEMM's.
        pooling_mode: a `PoolingMode`, ours or FBGEMM's. NONE needs tables of one width.
        use_cpu: puts the tables on the CPU even where there is an accelerator.
        use_mtia: refused. Move the module with `.to()`.

    Attributes:
        weights: `[sum of rows * width]`, the tables back to back. It starts as N(0, 1).
    """

    embedding_specs: list[tuple[int, int]]
    feature_dims: Tensor
    hash_size_cumsum: Tensor
    # TorchScript holds `pooling_mode` as an int, and an enum's `value` is slow to read.
    _MEAN: Final[int] = PoolingMode.MEAN.value
    _NONE: Final[int] = PoolingMode.NONE.value

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        super().__init__()
        if use_mtia:
            raise ValueError("use_mtia is not supported; pass use_cpu=True, then call .to('mtia')")
        tables = [Table(rows, width) for rows, width in embedding_specs]
        if not tables:
            raise ValueError("embedding_specs is empty, but needs at least one table")
        self.embedding_specs = [(t.num_embeddings, t.embedding_dim) for t in tables]
        self.feature_table_map = feature_tables(feature_table_map, len(tables))
        self.weights_precision = _sparse_type(weights_precision, "weights_precision")
        self.pooling_mode = PoolingMode(pooling_mode)
        self._output_dtype = _sparse_type(output_dtype, "output_dtype").as_dtype()

        widths = [width for _, width in self.embedding_specs]
        self.max_D = max(widths)
        self.total_D = sum(widths[table] for table in self.feature_table_map)
        self.weights_physical_offsets = [0, *accumulate(r * w for r, w in self.embedding_specs)]
        self._table_shapes = [size for spec in self.embedding_specs for size in spec]
        if self.pooling_mode == PoolingMode.NONE and min(widths) != self.max_D:
            raise ValueError(
                f"embedding_specs is {self.embedding_specs}, but PoolingMode.NONE needs tables of "
                "one width"
            )

        device = _device(use_cpu)
        size, dtype = self.weights_physical_offsets[-1], self.weights_precision.as_dtype()
        self.weights = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self._write_buffers()
        self.reset_parameters()

    @classmethod
    def _from_fbgemm(cls, module: Any) -> "DenseTableBatchedEmbeddingBagsCodegen":
        """Holds `module`'s own Parameter."""
        from fbgemm_gpu.split_embedding_configs import SparseType as FbgemmType

        # FBGEMM does not keep its feature map, but a table's first row and width identify it.
        rows, widths = zip(*module.embedding_specs, strict=True)
        places = zip([0, *accumulate(rows)], widths, strict=False)
        tables = {place: table for table, place in enumerate(places)}
        read = zip(module.hash_size_cumsum[:-1].tolist(), module.feature_dims.tolist(), strict=True)
        with torch.device("meta"):
            ours = cls(
                module.embedding_specs,
                [tables[place] for place in read],
                module.weights_precision,
                module.pooling_mode,
                output_dtype=FbgemmType.from_int(module.output_dtype),
            )
        ours.weights = module.weights
        ours._write_buffers()
        return ours.train(module.training)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """Looks up a batch.

        Args:
            indices: `[ids]`. Table-local ids, feature after feature.
            offsets: `[bags + 1]`. Starts at 0, never falls, and ends at `ids`.
            per_sample_weights: `[ids]`. Scales each row; not with NONE.
            feature_requires_grad: `[features]`. Where it is 0, a feature's sample weights get a
                zero gradient. The tables' gradient does not change.
            batch_size_per_feature_per_rank: for a variable batch, `[features][ranks]`.

        Returns:
            `[batch, total_D]`. For a variable batch it is 1-D: for each rank, for each feature, a
            row-major `[batch size, width]` block. With NONE it is `[ids, width]`.
        """
        if torch.jit.is_scripting():
            self._check_loaded_layout()
        tables = self.feature_table_map
        batch_sizes = flatten_any_batch_sizes(batch_size_per_feature_per_rank, len(tables))
        if per_sample_weights is not None and feature_requires_grad is not None:
            per_sample_weights = self._mask_gradient(
                per_sample_weights, feature_requires_grad, offsets, batch_sizes
            )
        modes = [int(self.pooling_mode == self._MEAN)] * len(tables)
        if self.pooling_mode == self._NONE:
            if per_sample_weights is not None:
                raise ValueError("per_sample_weights cannot be used with PoolingMode.NONE")
            modes = unpooled_modes(len(tables))
        layout = plain_layout(self._table_shapes, tables, modes, batch_sizes, flat=True)
        weights = self.weights if torch.jit.is_scripting() else parameter_of(self, "weights")
        inputs = Inputs(indices, offsets, per_sample_weights)
        return lookup(inputs, layout, [weights], self._output_dtype)

    @torch.jit.export
    def split_embedding_weights(self) -> list[Tensor]:
        """Each table as a `[rows, width]` view of `weights`, without gradient."""
        return split_flat(self.weights.detach(), self._table_shapes)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Draws the tables from U(min_val, max_val)."""
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def reset_parameters(self) -> None:
        """Draws the tables from N(0, 1)."""
        TableRows(self.weights).reset(1)

    def extra_repr(self) -> str:
        return f"{self.embedding_specs}, {self.feature_table_map}, {self.pooling_mode.name}"

    def __prepare_scriptable__(self) -> "DenseTableBatchedEmbeddingBagsCodegen":
        layout = self._saved_layout()
        self._own_layout = layout["hash_size_cumsum"] + layout["feature_dims"]
        self._checked_version = -1
        return self

    def _check_loaded_layout(self) -> None:
        """A script loads any checkpoint of its size. Reading the buffers waits, so do it once."""
        buffer = self.hash_size_cumsum
        version = scripted_version_of(buffer)
        if version != self._checked_version:
            loaded: list[int] = torch.cat([buffer, self.feature_dims]).tolist()
            if loaded != self._own_layout:
                raise RuntimeError(
                    "this module has loaded a checkpoint with other embedding_specs or another "
                    "feature_table_map"
                )
            self._checked_version = version

    def _mask_gradient(
        self, sample_weights: Tensor, wanted: Tensor, offsets: Tensor, batch_sizes: list[int]
    ) -> Tensor:
        if not torch.jit.is_scripting():
            require_tensor(sample_weights, "per_sample_weights")
            require_tensor(wanted, "feature_requires_grad")
            require_tensor(offsets, "offsets")
        features = len(self.feature_table_map)
        if list(wanted.shape) != [features] or wanted.device != self.weights.device:
            raise ValueError(
                f"feature_requires_grad has shape {list(wanted.shape)} on {wanted.device}, but "
                f"must have [{features}] on {self.weights.device}"
            )
        if not sample_weights.requires_grad:
            return sample_weights
        if sample_weights.dim() != 1 or offsets.dim() != 1:
            return sample_weights  # for the lookup to refuse
        owners = feature_of_each_id(sample_weights.numel(), offsets, features, batch_sizes)
        return torch.where((wanted != 0)[owners], sample_weights, sample_weights.detach())

    def _saved_layout(self) -> dict[str, list[int]]:
        """The buffers in which FBGEMM's checkpoints describe their tables and features."""
        tables = self.feature_table_map
        rows, widths = zip(*self.embedding_specs, strict=True)
        first_rows = [0, *accumulate(rows)]
        return {
            "D_offsets": [0, *accumulate(widths[table] for table in tables)],
            "feature_dims": [widths[table] for table in tables],
            "hash_size_cumsum": [first_rows[table] for table in [*tables, -1]],
            "weights_offsets": [self.weights_physical_offsets[table] for table in tables],
        }

    def _write_buffers(self) -> None:
        device = self.weights.device
        for name, values in self._saved_layout().items():
            dtype = torch.int32 if name == "D_offsets" else torch.int64
            self.register_buffer(name, torch.tensor(values, dtype=dtype, device=device))

    def _mark_tables(self) -> None:
        """Tells the optimizers where the rows lie. A new or copied parameter lacks the mark."""
        weights = self._parameters.get("weights")
        if weights is not None:
            TableRows(weights).mark_flat(self._table_shapes)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_tables()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)  # without an override, FSDP2 skips `register_parameter`

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_tables()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.hash_size_cumsum
        super()._apply(fn, recurse)
        self._mark_tables()
        if self.hash_size_cumsum is not before:  # `to_empty` and `type` spoil the buffers
            self._write_buffers()
        return self

    def _table_options(self) -> dict[str, Options]:
        return {"weights": {}}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        error_msgs = rest[-1]
        for name, ours in self._saved_layout().items():
            saved = state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and not saved.is_meta and saved.tolist() != ours:
                error_msgs.append(
                    f"{prefix}{name} is {saved.tolist()} in the checkpoint, but {ours} in the "
                    "module: the checkpoint has other embedding_specs or another feature_table_map"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._mark_tables()
        if self.hash_size_cumsum.device != self.weights.device:  # after `assign=True`
            self._write_buffers()


def _sparse_type(given: Any, name: str) -> SparseType:
    if not isinstance(given, enum.Enum) or given.name not in SparseType.__members__:
        raise ValueError(f"{name} is {given!r}, but must be SparseType.FP32, FP16 or BF16")
    return SparseType[given.name]


def _device(use_cpu: bool) -> torch.device:
    default = torch.get_default_device()
    if default.type == "meta":
        return default
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    return accelerator or torch.device("cpu")


# The drop-in is no subclass of FBGEMM's module, but `convert` should count it as found.
@CONVERT.register(_FBGEMMS_CLASS, DenseTableBatchedEmbeddingBagsCodegen)
def _convert(module: Any) -> Change:
    return to_drop_in(module, DenseTableBatchedEmbeddingBagsCodegen._from_fbgemm)


@TO_TORCH.register(DenseTableBatchedEmbeddingBagsCodegen)
def _to_torch(module: Any) -> Change:
    if module.pooling_mode == PoolingMode.NONE:
        raise LeftAlone("FBGEMM's CPU build ignores PoolingMode.NONE")
    if module._output_dtype != module.weights.dtype:
        raise LeftAlone("FBGEMM's CPU build ignores an output_dtype that differs from the tables'")
    if module.weights.dtype not in (torch.float32, torch.float16):
        raise LeftAlone(f"FBGEMM cannot read {module.weights.dtype} tables")
    if len(module.feature_table_map) < len(module.embedding_specs):
        raise LeftAlone("FBGEMM needs at least as many features as tables")
    return _to_fbgemm


def _to_fbgemm(module: Any) -> None:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    weights = module.weights
    precision = fbgemm.SparseType.from_dtype(weights.dtype)
    with torch.random.fork_rng(devices=[]):  # it draws tables of its own
        peer = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(
            module.embedding_specs,
            module.feature_table_map,
            weights_precision=precision,
            pooling_mode=fbgemm.PoolingMode(module.pooling_mode),
            use_cpu=not weights.is_cuda,
            output_dtype=precision,
        )
    peer.weights = weights
    become(module, peer.to(weights.device))
